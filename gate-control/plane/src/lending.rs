//! Takes gates' requests for slices, answers them as `loans` decides, and recalls slices.
//!
//! A loan is debited from every budgeted ancestor, and is in the store before its gate hears of it.
//! Only a gate's own report frees it again. So no crash, loss or repeat can lend a token twice.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use gate_protocol::wire::{self, Recall};
use gate_protocol::{Instant, MAX_ACCOUNT_MODELS, MAX_MODEL_BYTES};
use ledger::{
    Account, AccountBatch, Entry, Event, GateId, Grant, GrantId, ModelUsage, Reading, Tokens,
};
use model::secret;
use serde::{Deserialize, Serialize};

use super::loans::{LoanDecision, Queue};
use super::{Dismissal, Now, Plane};

/// How long another replica's waiter keeps its place here. That replica repeats it several times.
const PEER_WAITER_LIFETIME: Duration = Duration::from_millis(500);

/// Each loan costs a sync of the store, so those that nobody waits for gather for this long.
const LOAN_PERIOD: Duration = Duration::from_millis(25);

pub(super) type AccountKey = (GateId, GrantId);

#[derive(Clone, Debug, Default)]
pub(super) struct Lending {
    requests: BTreeMap<AccountKey, LoanRequest>,
    next_place: u64,
    has_new_waiter: bool,
    /// Since the requests were last looked at.
    has_new_request: bool,
    /// When loans that nobody waits for, and returns, are next posted.
    gathers_until: Instant,
    /// Slices that have been asked back since their last loan.
    recalled: BTreeSet<AccountKey>,
    /// When a bucket next has room for a waiter.
    refilled_at: Option<Instant>,
    /// What this step will tell each holder, once it is committed.
    pending_slice_updates: BTreeMap<AccountKey, wire::Slice>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct LoanRequest {
    place: u64,
    /// What the gate had been lent when it asked. Any loan since has answered it.
    pub(super) lent: u64,
    /// Zero if the gate only runs low.
    pub(super) need: u64,
    pub(super) want: u64,
    /// Whether it will wait for a rate in any case, so that it can gather with others.
    #[serde(skip)]
    can_gather: bool,
    /// Whether its gate has been told that it waits for one.
    #[serde(skip)]
    is_throttled: bool,
    /// Set if the gate is on another replica.
    #[serde(skip)]
    lapses_at: Option<Instant>,
}

/// Replicas share their waiters, so that there is one order, and each recalls its own gates' slices.
pub(super) type Waiter = (AccountKey, LoanRequest);

impl Lending {
    /// A gate asks again on its next stream.
    pub(super) fn forget(&mut self, gate: GateId) {
        self.requests.retain(|key, _| key.0 != gate);
        self.recalled.retain(|key| key.0 != gate);
        self.pending_slice_updates.retain(|key, _| key.0 != gate);
    }

    pub(super) fn own_waiters(&self) -> impl Iterator<Item = Waiter> {
        let own = self
            .requests
            .iter()
            .filter(|(_, request)| request.need > 0 && request.lapses_at.is_none());
        own.map(|(key, request)| (*key, *request))
    }

    pub(super) fn take_has_new_waiter(&mut self) -> bool {
        std::mem::take(&mut self.has_new_waiter)
    }

    pub(super) fn add_peer_waiters(&mut self, waiters: Vec<Waiter>, now: Instant) {
        for (key, request) in waiters {
            self.next_place = self.next_place.max(request.place);
            if self.requests.get(&key).is_none_or(|known| known.lapses_at.is_some()) {
                self.requests.insert(
                    key,
                    LoanRequest { lapses_at: Some(now + PEER_WAITER_LIFETIME), ..request },
                );
            }
        }
    }
}

impl Plane {
    pub(super) fn take_account(
        &mut self,
        gate: GateId,
        reported: wire::Account,
        names_models: bool,
        now: Now,
    ) -> Result<(), Dismissal> {
        let wire::Account { grant, lent, returned, spent, unmetered, need, want, models } =
            reported;
        let (grant, key) = (GrantId(grant), (gate, GrantId(grant)));
        if !self.ledger.tree().get(grant).is_some_and(Grant::is_current) {
            return Ok(());
        }
        let before = self.usage.account(&self.ledger, key);
        let after = before.merged(Account { lent, returned, spent, unmetered });
        if lent > before.lent || after.returned.saturating_add(after.spent) > before.lent {
            return Err(Dismissal::Violation("it accounted for more than it was lent"));
        }
        if models.len() > MAX_ACCOUNT_MODELS
            || models.iter().any(|it| it.model.len() > MAX_MODEL_BYTES)
        {
            return Err(Dismissal::Violation("it named too many models, or too long a one"));
        }
        // Even if it is no news: a snapshot can have its totals before any batch has its models.
        if after != Account::default() && self.ledger.gate(gate).is_some() {
            let usage = |wire::ModelUsage { model, prompt, output }| ModelUsage {
                model: secret::redact(model),
                tokens: Tokens { prompt, output },
            };
            let reading = match names_models {
                true => Reading {
                    gate,
                    grant,
                    account: after,
                    models: models.into_iter().map(usage).collect(),
                },
                false => Reading::unnamed(gate, grant, after),
            };
            self.take_reading(before, reading, now);
        }

        let earlier = self.lending.requests.remove(&key).filter(|earlier| earlier.need > 0);
        // If a loan is still on its way, the gate will ask afresh when it lands.
        if want > 0 && lent == before.lent {
            self.lending.next_place += 1;
            let place = earlier.map_or(self.lending.next_place, |earlier| earlier.place);
            self.lending.has_new_request = true;
            self.lending.has_new_waiter |= need > 0 && earlier.is_none();
            let is_throttled =
                need > 0 && earlier.is_some_and(|it| it.is_throttled && it.lent == lent);
            let is_at_rate = |it: &Grant| {
                it.limits.rate.is_some() && self.ledger.meter(it.id).is_throttled(now.wall)
            };
            let can_gather = self.ledger.tree().ancestors(grant).any(is_at_rate);
            let request =
                LoanRequest { place, lent, need, want, can_gather, is_throttled, lapses_at: None };
            self.lending.requests.insert(key, request);
        }
        Ok(())
    }

    /// When loans or returns that are gathering fall due.
    pub(super) fn next_loans_at(&self) -> Option<Instant> {
        let is_gathering = self.usage.has_urgent() || self.lending.has_new_request;
        let at = if is_gathering { Some(Instant::default()) } else { self.lending.refilled_at };
        at.map(|at| at.max(self.lending.gathers_until))
    }

    /// Answers the requests in order. One that must wait holds up those behind it under the same limit.
    pub(super) fn lend(&mut self, now: Now) {
        let is_due = self.is_shared()
            || now.clock >= self.lending.gathers_until
            || !self.readings.is_empty()
            || !self.journal.entries.is_empty()
            || !self.meters.changed.is_empty()
            || self.lending.requests.values().any(|it| it.need > 0 && !it.can_gather);
        if !is_due {
            return;
        }
        self.lending.has_new_request = false;
        self.lending
            .requests
            .retain(|_, request| request.lapses_at.is_none_or(|at| now.clock < at));
        let confirmed = if self.lending.requests.is_empty() { 0 } else { self.confirmed_by_all() };
        let mut requests =
            Vec::from_iter(self.lending.requests.iter().map(|(key, request)| (*key, *request)));
        requests.sort_by_key(|(_, request)| (request.need == 0, request.place));
        let mut queue = Queue::default();
        for (key @ (gate, grant), request) in requests {
            match self.decide_loan(key, request, confirmed, &mut queue, now) {
                LoanDecision::Wait => continue,
                LoanDecision::Throttled => {
                    self.throttle(key);
                    continue;
                }
                LoanDecision::Lend(tokens) => self.make_loan(key, tokens, request.need > 0, now),
                LoanDecision::Exhausted { available, resets_at } => {
                    let resets_at = resets_at.map_or(0, |it| it.as_second().max(0).cast_unsigned());
                    self.queue_slice_update(gate, grant, |slice| {
                        (slice.available, slice.resets_at) = (Some(available), resets_at);
                    });
                }
                LoanDecision::Ignore => {}
            }
            self.lending.requests.remove(&key);
        }
        self.recall_under(&queue.to_recall, Recall::Idle);
        self.lending.refilled_at = queue.shortest_wait.map(|wait| now.clock + wait);
        if (self.usage.has_urgent() || !queue.at_rate.is_empty()) && !self.is_shared() {
            self.lending.gathers_until = now.clock + LOAN_PERIOD;
        }
        for (grant, waiters) in queue.at_rate {
            self.buckets.note_waiters(grant, waiters);
            self.edit_meter(grant, now.wall, |meter| meter.note_throttled(now.wall));
        }
        self.post_urgent(now);
    }

    fn make_loan(&mut self, (gate, grant): AccountKey, tokens: u64, is_awaited: bool, now: Now) {
        self.open_periods_above(grant, now.wall);
        self.note_loan(grant, now.clock);
        let budgets =
            self.ledger.tree().ancestors(grant).filter(|it| is_awaited && it.budget.is_some());
        for above in Vec::from_iter(budgets.map(|it| it.id)) {
            self.edit_meter(above, now.wall, |meter| meter.refused = 0);
        }
        let mut account = self.ledger.account(gate, grant);
        account.lent = account.lent.saturating_add(tokens);
        self.ledger.account_for(gate, grant, account);
        self.usage.mark_urgent((gate, grant));
        self.queue_loan_update(gate, grant);
    }

    fn throttle(&mut self, key @ (gate, grant): AccountKey) {
        if let Some(request) = self.lending.requests.get_mut(&key).filter(|it| !it.is_throttled) {
            (request.is_throttled, request.can_gather) = (true, true);
            self.queue_slice_update(gate, grant, |slice| slice.throttled = true);
        }
    }

    pub(super) fn hand_out_slices(&mut self) {
        for ((gate, grant), update) in std::mem::take(&mut self.lending.pending_slice_updates) {
            if let Some(session) = self.session_of(gate) {
                let unsent = session.slices.remove(&grant).unwrap_or_default();
                let recall = update.recall.max(unsent.recall);
                let throttled =
                    update.throttled || (unsent.throttled && unsent.lent == update.lent);
                let refusal = if update.available.is_some() { update } else { unsent };
                let wire::Slice { available, resets_at, .. } = refusal;
                let merged = wire::Slice { recall, available, resets_at, throttled, ..update };
                session.slices.insert(grant, merged);
            }
        }
    }

    /// Any replica may lend to any gate, and the gate hears of it from its own.
    pub(super) fn follow_batch(&mut self, batch: &AccountBatch, now: Now) {
        let before = batch.readings.iter().map(|it| self.ledger.account(it.gate, it.grant));
        let before = Vec::from_iter(before);
        self.ledger.apply_batch(batch);
        self.check_ins.to_review.extend(batch.meters.iter().map(|(grant, _)| *grant));
        for (&Reading { gate, grant, .. }, before) in batch.readings.iter().zip(before) {
            let after = self.ledger.account(gate, grant);
            if after.lent != before.lent {
                self.watch_periods_above(grant);
                self.note_loan(grant, now.clock);
                self.queue_loan_update(gate, grant);
            }
            self.note_spending((gate, grant), before, after, now);
        }
    }

    /// A change of limits recalls first. So does an ending, which frees the slices for siblings.
    pub(super) fn recall_for(&mut self, entry: &Entry) {
        let tops = entry.changes.iter().filter_map(|change| match change.event {
            Event::BudgetSet { grant, .. }
            | Event::LimitsSet { grant, .. }
            | Event::Revoked { grant }
            | Event::Completed { grant }
            | Event::Expired { grant } => Some(grant),
            _ => None,
        });
        self.recall_under(&tops.collect(), Recall::All);
        // A lost gate's slices have been charged to that period, so it must not spend them in another.
        for change in &entry.changes {
            if let Event::GateLost { gate } = change.event {
                self.recall_all_of(gate);
            }
        }
    }

    pub(super) fn recall_all_of(&mut self, gate: GateId) {
        for grant in Vec::from_iter(self.ledger.slices_of(gate)) {
            self.recall(gate, grant, Recall::All);
        }
    }

    fn recall(&mut self, gate: GateId, grant: GrantId, recall: Recall) {
        self.queue_slice_update(gate, grant, |slice| slice.set_recall(slice.recall().max(recall)));
    }

    /// Call when the ledger has taken in an account's later counts. Returns the grants whose rates an
    /// observer has let it pass.
    pub(super) fn note_spending(
        &mut self,
        (gate, grant): AccountKey,
        before: Account,
        after: Account,
        now: Now,
    ) -> Vec<GrantId> {
        if after.unmetered != before.unmetered {
            self.recall_overdrafts(grant, now);
            if self.ledger.gate(gate).is_some_and(|it| self.ledger.observes(it)) {
                return self.note_observed_charge(grant, now.clock);
            }
        }
        if after.spent != before.spent || after.unmetered != before.unmetered {
            self.note_charge(grant, now.clock);
        }
        Vec::new()
    }

    /// A gate that was lost may report spending from before a budget, which has been lent since.
    fn recall_overdrafts(&mut self, grant: GrantId, now: Now) {
        let is_overdrawn = |it: &&Grant| {
            self.ledger.balance(it, now.wall).is_some_and(|left| left.available < it.usage.lent)
        };
        let tops =
            self.ledger.tree().ancestors(grant).filter(is_overdrawn).map(|it| it.id).collect();
        self.recall_under(&tops, Recall::All);
    }

    fn recall_under(&mut self, tops: &BTreeSet<GrantId>, recall: Recall) {
        let tree = self.ledger.tree();
        let has_slices = |top: &&Grant| top.usage.lent > 0 || top.usage.unaccounted > 0;
        let tops = tops.iter().filter_map(|top| tree.get(*top)).filter(has_slices);
        // Most are sub-agents that end, and then there is no need to look at every slice.
        let (leaves, trees): (BTreeSet<_>, BTreeSet<_>) =
            tops.map(|top| top.id).partition(|top| tree.children(*top).next().is_none());
        let own = |&grant: &GrantId| self.ledger.holders_of(grant).map(move |gate| (gate, grant));
        let below = (self.ledger.slices().take_while(|_| !trees.is_empty()))
            .filter(|(_, grant)| tree.ancestors(*grant).any(|above| trees.contains(&above.id)));
        for (gate, grant) in Vec::from_iter(leaves.iter().flat_map(own).chain(below)) {
            if recall == Recall::All || self.lending.recalled.insert((gate, grant)) {
                self.recall(gate, grant, recall);
            }
        }
    }

    fn queue_loan_update(&mut self, gate: GateId, grant: GrantId) {
        self.lending.recalled.remove(&(gate, grant));
        self.queue_slice_update(gate, grant, |_| {});
    }

    /// Queues an update about a slice for its holder alone. A gate that is away settles on its return.
    fn queue_slice_update(
        &mut self,
        gate: GateId,
        grant: GrantId,
        edit: impl FnOnce(&mut wire::Slice),
    ) {
        if self.session_of(gate).is_some() {
            let slice = self.lending.pending_slice_updates.entry((gate, grant)).or_default();
            (slice.grant, slice.lent) = (grant.0, self.ledger.account(gate, grant).lent);
            edit(slice);
        }
    }
}
