//! Gates, and what each has borrowed and spent.
//!
//! A grant's usage is the sum of the accounts at and below it. Each change moves the difference up
//! the tree, so a repeated report changes nothing.

use gate_protocol::MAX_ACCOUNT_MODELS;
use jiff::{SignedDuration, Timestamp};
use model::problem::{Result, refuse};

use super::grant::Usage;
use super::{AccountBatch, GateId, GrantId, Ledger, ModelUsage, Reading, RowKey, Tokens, UsageKey};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gate {
    pub id: GateId,
    pub name: String,
    /// The name of its token, or empty if the first release enrolled it.
    pub token: String,
    pub standing: Standing,
    pub since: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// May be granted a lease.
    Enrolled,
    /// Gets no new lease, but may still hold one.
    StruckOff,
    /// Holds no lease.
    Lost,
}

/// One grant's tokens at one gate. Every count only grows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Account {
    pub lent: u64,
    pub returned: u64,
    pub spent: u64,
    pub unmetered: u64,
}

impl Gate {
    /// After a week, its slices keep no ended grant in memory.
    pub fn is_long_lost(&self, now: Timestamp) -> bool {
        self.standing == Standing::Lost
            && now.duration_since(self.since) >= SignedDuration::from_hours(7 * 24)
    }
}

impl Account {
    pub fn outstanding(self) -> u64 {
        self.lent.saturating_sub(self.returned).saturating_sub(self.spent)
    }

    /// The later of two readings, in whichever order they came.
    pub fn merged(self, other: Self) -> Self {
        Self {
            lent: self.lent.max(other.lent),
            returned: self.returned.max(other.returned),
            spent: self.spent.max(other.spent),
            unmetered: self.unmetered.max(other.unmetered),
        }
    }

    fn usage(self, standing: Standing) -> Usage {
        let (spent, out) = (self.spent.saturating_add(self.unmetered), self.outstanding());
        match standing {
            Standing::Lost => Usage { spent, unaccounted: out, ..Usage::default() },
            _ => Usage { spent, lent: out, ..Usage::default() },
        }
    }
}

impl Reading {
    /// For counts that came with no models: all that was spent is the output of an unnamed one.
    pub fn unnamed(gate: GateId, grant: GrantId, account: Account) -> Self {
        let tokens = Tokens { prompt: 0, output: account.spent.saturating_add(account.unmetered) };
        let models = (tokens.output > 0).then(|| ModelUsage { model: String::new(), tokens });
        Self { gate, grant, account, models: Vec::from_iter(models) }
    }

    /// Takes the later of each count for that model, and returns what that added, if anything.
    fn raise(&mut self, later: &ModelUsage) -> Option<Tokens> {
        let index = self.models.iter().position(|it| it.model == later.model);
        let before = index.map(|index| self.models[index].tokens).unwrap_or_default();
        let prompt = later.tokens.prompt.saturating_sub(before.prompt);
        let added = Tokens { prompt, output: later.tokens.output.saturating_sub(before.output) };
        match index {
            Some(index) => self.models[index].tokens += added,
            None if self.models.len() < MAX_ACCOUNT_MODELS => {
                self.models.reserve_exact(1);
                self.models.push(later.clone());
            }
            None => return None,
        }
        (added != Tokens::default()).then_some(added)
    }
}

impl Ledger {
    pub fn gate(&self, id: GateId) -> Option<&Gate> {
        self.gates.get(&id)
    }

    pub fn gates(&self) -> impl Iterator<Item = &Gate> {
        self.gates.values()
    }

    /// The gates that may hold a lease.
    pub fn leaseholders(&self) -> impl Iterator<Item = &Gate> {
        self.gates().filter(|gate| gate.standing != Standing::Lost)
    }

    pub fn lost_gates(&self) -> impl Iterator<Item = &Gate> {
        self.gates().filter(|gate| gate.standing == Standing::Lost)
    }

    /// Whether it enforces nothing.
    pub fn observes(&self, gate: &Gate) -> bool {
        self.is_observer_token(&gate.token)
    }

    /// The lost ones too, since an observer serves on without a lease.
    pub fn observers(&self) -> impl Iterator<Item = &Gate> {
        self.gates().filter(|gate| self.observes(gate))
    }

    pub fn is_enrolled(&self, id: GateId) -> bool {
        self.gate(id).is_some_and(|gate| gate.standing == Standing::Enrolled)
    }

    pub fn account(&self, gate: GateId, grant: GrantId) -> Account {
        self.accounts.get(&(grant, gate)).map(|it| it.account).unwrap_or_default()
    }

    /// The gates that have some of this very grant's tokens.
    pub fn holders_of(&self, grant: GrantId) -> impl Iterator<Item = GateId> {
        self.accounts_of(grant).filter(|it| it.account.outstanding() > 0).map(|it| it.gate)
    }

    /// Every account with tokens out.
    pub fn slices(&self) -> impl Iterator<Item = (GateId, GrantId)> {
        self.slices.iter().copied()
    }

    pub fn slices_of(&self, gate: GateId) -> impl Iterator<Item = GrantId> {
        self.slices.range((gate, GrantId::MIN)..=(gate, GrantId::MAX)).map(|(_, grant)| *grant)
    }

    /// Merges counts into an account. Since that is idempotent, it may run ahead of its batch.
    pub fn account_for(&mut self, gate: GateId, grant: GrantId, counts: Account) {
        let Some(standing) = self.gate(gate).map(|gate| gate.standing) else { return };
        let before = self.account(gate, grant);
        let after = before.merged(counts);
        if after != before && self.tree.get(grant).is_some_and(|grant| grant.is_current()) {
            let returned = after.returned - before.returned;
            let recovered = if standing == Standing::Lost { returned } else { 0 };
            self.shift(grant, before.usage(standing), Usage { recovered, ..after.usage(standing) });
            self.will_change(RowKey::Account(gate, grant));
            let new = || Reading { gate, grant, account: after, models: Vec::new() };
            self.accounts.entry((grant, gate)).or_insert_with(new).account = after;
            self.note_slice(gate, grant, after);
            let [from, to] = [before, after].map(|it| it.usage(standing).spent);
            self.spending.entry((grant, gate)).or_insert((from, to)).1 = to;
        }
    }

    /// The tokens that were spent with each grant's own key since the last call. A grant may repeat.
    pub fn take_spending(&mut self) -> Vec<(GrantId, u64)> {
        let moved =
            std::mem::take(&mut self.spending).into_iter().filter(|(_, (from, to))| to > from);
        moved.map(|((grant, _), (from, to))| (grant, to - from)).collect()
    }

    /// Call once the ledger is at the revision that the batch follows.
    pub fn apply_batch(&mut self, batch: &AccountBatch) {
        batch.readings.iter().for_each(|reading| self.apply_reading(reading, batch.at));
        batch.meters.iter().for_each(|&(grant, meter)| self.set_meter(grant, meter));
        self.tail.readings += batch.meters.len();
        self.meta.batches = batch.number;
    }

    /// Numbers the readings and meters that were applied since the entry with the revision `after`.
    pub fn seal_batch(
        &mut self,
        after: u64,
        at: Timestamp,
        readings: Vec<Reading>,
        meters: impl IntoIterator<Item = GrantId>,
    ) -> AccountBatch {
        let meters = meters.into_iter().filter_map(|id| Some((id, *self.meters.get(&id)?)));
        let meters = Vec::from_iter(meters);
        self.tail.readings += meters.len();
        self.meta.batches += 1;
        AccountBatch { number: self.meta.batches, after, at, readings, meters }
    }

    /// What is new in it by model counts towards the hour of `at`.
    pub fn apply_reading(&mut self, reading: &Reading, at: Timestamp) {
        let &Reading { gate, grant, account, ref models } = reading;
        self.tail.readings += 1;
        self.account_for(gate, grant, account);
        self.will_change(RowKey::Account(gate, grant));
        let Some(kept) = self.accounts.get_mut(&(grant, gate)) else { return };
        for (model, tokens) in models.iter().filter_map(|it| Some((&it.model, kept.raise(it)?))) {
            let key = UsageKey { hour: UsageKey::hour_of(at), grant, model: model.clone() };
            *self.derived.usage.entry(key).or_default() += tokens;
        }
    }

    pub(super) fn apply_accounted(&mut self, gate: GateId, grant: GrantId, account: Account) {
        self.account_for(gate, grant, account);
        self.will_change(RowKey::Account(gate, grant));
        if let Some(kept) = self.accounts.get_mut(&(grant, gate)) {
            *kept = Reading::unnamed(gate, grant, kept.account);
        }
    }

    /// For an operator who knows that it will not return. `wanted` is its name or its id.
    pub fn gate_to_forget(&self, wanted: &str) -> Result<GateId> {
        let named = || self.gates().filter(|it| it.name == wanted || it.id.to_string() == wanted);
        let lost = Vec::from_iter(named().filter(|it| it.standing == Standing::Lost));
        match (&lost[..], named().next()) {
            ([gate], _) => Ok(gate.id),
            ([], None) => {
                refuse!(NotFound, "no gate is named {wanted:?}; `haltgate gates` lists them")
            }
            ([], _) => refuse!(
                Conflict,
                "{wanted} is not lost, so it may still hold a lease; stop it first"
            ),
            _ => refuse!(Conflict, "several lost gates are named {wanted}; give the id of one"),
        }
    }

    pub(super) fn enrol(&mut self, id: GateId, name: &str, token: &str, at: Timestamp) {
        let (name, standing) = (name.to_owned(), Standing::Enrolled);
        self.will_change(RowKey::Gate(id));
        let new = Gate { id, name, token: String::new(), standing, since: at };
        token.clone_into(&mut self.gates.entry(id).or_insert(new).token);
        self.set_standing(id, Standing::Enrolled, at);
    }

    pub(super) fn set_standing(&mut self, id: GateId, standing: Standing, at: Timestamp) {
        self.will_change(RowKey::Gate(id));
        let Some(gate) = self.gates.get_mut(&id) else { return };
        let before = std::mem::replace(&mut gate.standing, standing);
        gate.since = at;
        for grant in self.slices_of(id).collect::<Vec<_>>() {
            let account = self.account(id, grant);
            self.reclassify(grant, account.usage(before), account.usage(standing));
        }
    }

    /// `settled` says that the gate has reported all that it spent.
    pub(super) fn remove_gate(&mut self, id: GateId, settled: bool) {
        let accounts = self.accounts.keys().filter(|(_, gate)| *gate == id);
        for grant in Vec::from_iter(accounts.map(|(grant, _)| *grant)) {
            self.close_account(id, grant, settled);
        }
        self.will_change(RowKey::Gate(id));
        self.gates.remove(&id);
    }

    /// Gates forget an archived grant, so whatever they still hold of it can never be settled.
    pub(super) fn close_accounts_of(&mut self, grant: GrantId) {
        for gate in Vec::from_iter(self.accounts_of(grant).map(|it| it.gate)) {
            self.close_account(gate, grant, false);
        }
    }

    pub(super) fn file(&mut self, reading: Reading) {
        self.note_slice(reading.gate, reading.grant, reading.account);
        self.accounts.insert((reading.grant, reading.gate), reading);
    }

    pub(super) fn unfile(&mut self, gate: GateId, grant: GrantId) {
        self.accounts.remove(&(grant, gate));
        self.slices.remove(&(gate, grant));
    }

    fn accounts_of(&self, grant: GrantId) -> impl Iterator<Item = &Reading> {
        self.accounts.range((grant, GateId::MIN)..=(grant, GateId::MAX)).map(|(_, it)| it)
    }

    fn note_slice(&mut self, gate: GateId, grant: GrantId, account: Account) {
        match account.outstanding() {
            0 => self.slices.remove(&(gate, grant)),
            _ => self.slices.insert((gate, grant)),
        };
    }

    /// Drops the account, and leaves its totals in the tree.
    fn close_account(&mut self, gate: GateId, grant: GrantId, settled: bool) {
        let standing = self.gate(gate).map(|gate| gate.standing);
        let Some((standing, &Reading { account, .. })) =
            standing.zip(self.accounts.get(&(grant, gate)))
        else {
            return;
        };
        let mut left = account.usage(Standing::Lost);
        if settled {
            left.unaccounted = 0;
        }
        self.reclassify(grant, account.usage(standing), left);
        self.will_change(RowKey::Account(gate, grant));
        self.unfile(gate, grant);
    }

    /// For an account whose counts stay as they are.
    fn reclassify(&mut self, grant: GrantId, from: Usage, to: Usage) {
        let recovered = from.unaccounted.saturating_sub(to.unaccounted);
        self.shift(grant, from, Usage { recovered, ..to });
    }

    fn shift(&mut self, grant: GrantId, from: Usage, to: Usage) {
        let mut next = Some(grant).filter(|_| from != to);
        while let Some(id) = next {
            next = self.tree.get(id).and_then(|grant| grant.parent);
            self.will_change(RowKey::Usage(id));
            let Some(usage) = self.tree.usage_mut(id) else { continue };
            usage.spent = usage.spent.saturating_add(to.spent - from.spent);
            usage.recovered = usage.recovered.saturating_add(to.recovered);
            usage.lent = usage.lent.saturating_sub(from.lent).saturating_add(to.lent);
            usage.unaccounted =
                usage.unaccounted.saturating_sub(from.unaccounted).saturating_add(to.unaccounted);
        }
    }
}
