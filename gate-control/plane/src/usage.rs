//! What gates have reported and is not yet in the journal of accounts.
//!
//! With a store of its own, the plane puts each reading's totals into the ledger at once. With a shared
//! one the ledger must stay what the store says, so a reading waits here until it is posted.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use gate_protocol::Instant;
use ledger::{Account, Command, GateId, Grant, GrantId, Ledger, Reading};
use model::api::{Action, State};

use super::lending::AccountKey;
use super::{Now, Plane};

/// Mere spending frees nothing, and gates repeat it on each new stream, so it is posted only this often.
const USAGE_PERIOD: Duration = Duration::from_secs(5);
const READINGS_PER_STEP: usize = 512;
/// While a write is under way, which would wait for them at each of its steps.
const READINGS_BESIDE_A_WRITE: usize = 32;

#[derive(Debug)]
pub(super) struct UnpostedUsage {
    readings: BTreeMap<(GrantId, GateId), Reading>,
    pub(super) schedule: Schedule,
}

/// The part that an attempt changes.
#[derive(Clone, Debug)]
pub(super) struct Schedule {
    /// The accounts that must be posted before, or with, the next loan.
    urgent: BTreeSet<AccountKey>,
    /// Those that this step has posted.
    posted: BTreeSet<AccountKey>,
    /// Where the round of all readings goes on, while one is under way.
    round: Option<(GrantId, GateId)>,
    round_began_at: Instant,
}

impl UnpostedUsage {
    pub(super) fn new(now: Instant) -> Self {
        let (readings, urgent, posted) = Default::default();
        Self { readings, schedule: Schedule { urgent, posted, round: None, round_began_at: now } }
    }

    /// The latest that is known of an account.
    pub(super) fn account(&self, ledger: &Ledger, (gate, grant): AccountKey) -> Account {
        let unposted = self.readings.get(&(grant, gate)).map(|it| it.account);
        ledger.account(gate, grant).merged(unposted.unwrap_or_default())
    }

    pub(super) fn mark_urgent(&mut self, key: AccountKey) {
        self.schedule.urgent.insert(key);
    }

    pub(super) fn has_urgent(&self) -> bool {
        !self.schedule.urgent.is_empty()
    }

    pub(super) fn is_in_round(&self) -> bool {
        self.schedule.round.is_some()
    }

    pub(super) fn committed(&mut self) {
        for (gate, grant) in std::mem::take(&mut self.schedule.posted) {
            self.readings.remove(&(grant, gate));
        }
    }

    /// If the gate comes back, it counts from zero.
    pub(super) fn forget(&mut self, gate: GateId) {
        self.readings.retain(|key, _| key.1 != gate);
    }

    fn keys(&self) -> impl Iterator<Item = AccountKey> {
        self.readings.keys().map(|&(grant, gate)| (gate, grant))
    }
}

impl Plane {
    /// Posts every reading.
    pub fn post_usage(&mut self, now: Now) {
        self.post_where(now, |_, _| true);
    }

    /// These commands build on usage or close accounts, so the store must have that first.
    pub(super) fn post_usage_before(&mut self, command: &Command, now: Now) {
        let mut tops = self.ledger.limits_edited_by(command);
        match command {
            Command::Act { action: Action::Archive | Action::Erase, name, .. } => {
                tops.extend(self.ledger.tree().find(name).map(|grant| grant.id));
            }
            Command::ForgetGate { gate, .. } if let Ok(id) = self.ledger.gate_to_forget(gate) => {
                self.post_where(now, |_, (gate, _)| gate == id);
            }
            _ => {}
        }
        if !tops.is_empty() {
            self.post_where(now, |ledger, (_, grant)| {
                ledger.tree().ancestors(grant).any(|it| tops.contains(&it.id))
            });
        }
    }

    pub(super) fn post_usage_of(&mut self, grants: impl Iterator<Item = GrantId>, now: Now) {
        let of = |grant| self.usage.readings.range((grant, GateId::MIN)..=(grant, GateId::MAX));
        let keys = Vec::from_iter(grants.flat_map(of).map(|(&(grant, gate), _)| (gate, grant)));
        self.post(keys, now);
    }

    pub(super) fn post_where(&mut self, now: Now, wanted: impl Fn(&Ledger, AccountKey) -> bool) {
        let keys = Vec::from_iter(self.usage.keys().filter(|key| wanted(&self.ledger, *key)));
        self.post(keys, now);
    }

    pub(super) fn post_urgent(&mut self, now: Now) {
        let urgent = std::mem::take(&mut self.usage.schedule.urgent);
        self.post(urgent, now);
    }

    /// Once in each period, posts all the readings, a share in each step.
    pub(super) fn post_round(&mut self, now: Now) {
        let has_write = !self.waits.is_empty() || !self.journal.entries.is_empty();
        let most = if has_write { READINGS_BESIDE_A_WRITE } else { READINGS_PER_STEP };
        let UnpostedUsage { readings, schedule } = &mut self.usage;
        if schedule.round.is_none() && now.clock.since(schedule.round_began_at) >= USAGE_PERIOD {
            (schedule.round, schedule.round_began_at) =
                (Some((GrantId::MIN, GateId::MIN)), now.clock);
        }
        let Some(first) = schedule.round else { return };
        let mut rest = readings.range(first..).map(|(key, _)| *key);
        let share = rest.by_ref().take(most).map(|(grant, gate)| (gate, grant));
        let share = Vec::from_iter(share);
        schedule.round = rest.next();
        self.post(share, now);
    }

    /// `reading` has the latest of every count, and `before` is what was known until now.
    pub(super) fn take_reading(&mut self, before: Account, reading: Reading, now: Now) {
        let Reading { gate, grant, account: after, .. } = reading;
        self.usage.readings.insert((grant, gate), reading);
        let moves_a_budget = after.returned != before.returned
            || (after.unmetered != before.unmetered && self.ledger.tree().is_metered(grant));
        if moves_a_budget
            || (self.is_shared() && after != before && matters_elsewhere(&self.ledger, grant))
        {
            self.usage.mark_urgent((gate, grant));
        }
        if !self.is_shared() {
            self.open_periods(now.wall);
            self.apply_totals((gate, grant), after, now);
        }
    }

    /// Brings the ledger up to the readings that this step will post, so that loans can build on them.
    pub(super) fn apply_urgent_readings(&mut self, now: Now) {
        for key in self.usage.schedule.urgent.clone() {
            self.apply_totals(key, self.usage.account(&self.ledger, key), now);
        }
    }

    /// Call when a stop or a budget has been committed to a shared store.
    pub(super) fn mark_readings_urgent(&mut self, tops: &BTreeSet<GrantId>) {
        let is_reached = |&(_, grant): &AccountKey| {
            self.ledger.meta().fleet_paused
                || self.ledger.tree().ancestors(grant).any(|it| tops.contains(&it.id))
        };
        let reached = Vec::from_iter(self.usage.keys().filter(is_reached));
        self.usage.schedule.urgent.extend(reached);
    }

    fn apply_totals(&mut self, (gate, grant): AccountKey, after: Account, now: Now) {
        let before = self.ledger.account(gate, grant);
        self.ledger.account_for(gate, grant, after);
        for over_its_rate in self.note_spending((gate, grant), before, after, now) {
            self.edit_meter(over_its_rate, now.wall, |meter| meter.note_throttled(now.wall));
        }
    }

    /// A replay applies a step's readings before its entries. That gives the same state as long as
    /// each is posted before whatever closes its account.
    fn post(&mut self, keys: impl IntoIterator<Item = AccountKey>, now: Now) {
        for key @ (gate, grant) in keys {
            self.usage.schedule.posted.insert(key);
            if self.ledger.gate(gate).is_some()
                && self.ledger.tree().get(grant).is_some_and(Grant::is_current)
            {
                let unposted = self.usage.readings.get(&(grant, gate));
                let models = unposted.map(|it| it.models.clone()).unwrap_or_default();
                let account = self.usage.account(&self.ledger, key);
                let reading = Reading { gate, grant, account, models };
                self.apply_totals(key, account, now);
                self.ledger.apply_reading(&reading, now.wall);
                self.readings.push(reading);
            }
        }
    }
}

/// Whether another replica may be lending from this grant's budget, or writing its receipt.
fn matters_elsewhere(ledger: &Ledger, grant: GrantId) -> bool {
    ledger.tree().is_metered(grant) || ledger.state(grant).0 != State::Active
}
