//! Lends slices of budgets to gates, recalls them, and says when a budget is exhausted.
//!
//! A loan is debited from every budgeted ancestor, and is in the log before its gate hears of it.
//! Only a gate's own word frees it again. So no crash, loss or repeat can lend a token twice.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use gate_core::protocol::Instant;
use gate_core::protocol::wire::{self, Recall};
use serde::{Deserialize, Serialize};

use super::{Dismissal, Plane};
use crate::ledger::{Account, Entry, Event, GateId, Grant, GrantId};

/// How long another replica's waiter keeps its place here. That replica repeats it several times.
const HEARSAY_LIFE: Duration = Duration::from_millis(500);

pub(super) type Key = (GateId, GrantId);

#[derive(Clone, Debug, Default)]
pub(super) struct Lending {
    asks: BTreeMap<Key, Ask>,
    next_place: u64,
    has_new_waiter: bool,
    /// Slices that have been asked back since their last loan.
    recalled: BTreeSet<Key>,
    /// What this step will tell each holder, once it is committed.
    words: BTreeMap<Key, wire::Slice>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Ask {
    place: u64,
    /// What the gate had been lent when it asked. Any loan since has answered it.
    lent: u64,
    /// Zero if the gate only runs low.
    need: u64,
    want: u64,
    /// Set if the gate is on another replica.
    #[serde(skip)]
    lapses_at: Option<Instant>,
}

/// Replicas share their waiters, so that there is one order, and each recalls its own gates' slices.
pub(super) type Waiter = (Key, Ask);

enum Answer {
    Lend(u64),
    Exhausted {
        available: u64,
    },
    /// Stay in the queue, and recall what is out under these budgets.
    Wait(Vec<GrantId>),
    Ignore,
}

impl Lending {
    /// A gate asks again on its next stream.
    pub(super) fn forget(&mut self, gate: GateId) {
        self.asks.retain(|key, _| key.0 != gate);
        self.recalled.retain(|key| key.0 != gate);
        self.words.retain(|key, _| key.0 != gate);
    }

    pub(super) fn own_waiters(&self) -> impl Iterator<Item = Waiter> {
        let own = self.asks.iter().filter(|(_, ask)| ask.need > 0 && ask.lapses_at.is_none());
        own.map(|(key, ask)| (*key, *ask))
    }

    pub(super) fn take_has_new_waiter(&mut self) -> bool {
        std::mem::take(&mut self.has_new_waiter)
    }

    pub(super) fn hear_of(&mut self, waiters: Vec<Waiter>, now: Instant) {
        for (key, ask) in waiters {
            self.next_place = self.next_place.max(ask.place);
            if self.asks.get(&key).is_none_or(|known| known.lapses_at.is_some()) {
                self.asks.insert(key, Ask { lapses_at: Some(now + HEARSAY_LIFE), ..ask });
            }
        }
    }
}

impl Plane {
    pub(super) fn take_statement(
        &mut self,
        gate: GateId,
        statement: &wire::Account,
    ) -> Result<(), Dismissal> {
        let wire::Account { grant, lent, returned, spent, unmetered, need, want } = *statement;
        let (grant, key) = (GrantId(grant), (gate, GrantId(grant)));
        if !self.ledger.tree().get(grant).is_some_and(Grant::is_current) {
            return Ok(());
        }
        let before = self.usage.account(&self.ledger, key);
        let after = before.merged(Account { lent, returned, spent, unmetered });
        if lent > before.lent || after.returned.saturating_add(after.spent) > before.lent {
            return Err(Dismissal::Violation("it accounted for more than it was lent"));
        }
        if after != before && self.ledger.gate(gate).is_some() {
            self.take_reading(key, before, after);
        }

        let earlier = self.lending.asks.remove(&key).filter(|earlier| earlier.need > 0);
        // If a loan is still on its way, the gate will ask afresh when it lands.
        if want > 0 && lent == before.lent {
            self.lending.next_place += 1;
            let place = earlier.map_or(self.lending.next_place, |earlier| earlier.place);
            self.lending.has_new_waiter |= need > 0 && earlier.is_none();
            self.lending.asks.insert(key, Ask { place, lent, need, want, lapses_at: None });
        }
        Ok(())
    }

    /// Answers the asks in order. One that must wait holds up those behind it on the same budget.
    pub(super) fn lend(&mut self, now: Instant) {
        self.lending.asks.retain(|_, ask| ask.lapses_at.is_none_or(|at| now < at));
        let mut asks = Vec::from_iter(self.lending.asks.iter().map(|(key, ask)| (*key, *ask)));
        asks.sort_by_key(|(_, ask)| (ask.need == 0, ask.place));
        let mut contended = BTreeSet::new();
        for ((gate, grant), ask) in asks {
            match self.answer(gate, grant, ask, &contended) {
                Answer::Wait(short) => {
                    contended.extend(short);
                    continue;
                }
                Answer::Lend(tokens) => {
                    let mut account = self.ledger.account(gate, grant);
                    account.lent = account.lent.saturating_add(tokens);
                    self.ledger.account_for(gate, grant, account);
                    self.usage.hurry((gate, grant));
                    self.announce_loan(gate, grant);
                }
                Answer::Exhausted { available } => {
                    self.tell(gate, grant, |slice| slice.available = Some(available))
                }
                Answer::Ignore => {}
            }
            self.lending.asks.remove(&(gate, grant));
        }
        self.recall_under(&contended, Recall::Idle);
    }

    pub(super) fn hand_out_slices(&mut self) {
        for ((gate, grant), word) in std::mem::take(&mut self.lending.words) {
            if let Some(session) = self.session_of(gate) {
                let unsent = session.slices.remove(&grant).unwrap_or_default();
                let recall = word.recall.max(unsent.recall);
                let available = word.available.or(unsent.available);
                session.slices.insert(grant, wire::Slice { recall, available, ..word });
            }
        }
    }

    /// The accounts that another replica's entry is about to change, as they are now.
    pub(super) fn accounts_before(&self, entry: &Entry) -> Vec<(Key, Account)> {
        let keys = entry.changes.iter().filter_map(|change| match change.event {
            Event::Accounted { gate, grant, .. } => Some((gate, grant)),
            _ => None,
        });
        keys.map(|key| (key, self.ledger.account(key.0, key.1))).collect()
    }

    /// Any replica may lend to any gate, and the gate hears of it from its own.
    pub(super) fn follow_accounts(&mut self, before: Vec<(Key, Account)>) {
        for ((gate, grant), before) in before {
            let after = self.ledger.account(gate, grant);
            if after.lent != before.lent {
                self.announce_loan(gate, grant);
            }
            if after.unmetered != before.unmetered {
                self.recall_overdrafts(grant);
            }
        }
    }

    /// A change of budget recalls first. So does an ending, which frees the slices for siblings.
    pub(super) fn recall_for(&mut self, entry: &Entry) {
        let tops = entry.changes.iter().filter_map(|change| match change.event {
            Event::BudgetSet { grant, .. }
            | Event::Revoked { grant }
            | Event::Completed { grant }
            | Event::Expired { grant } => Some(grant),
            _ => None,
        });
        self.recall_under(&tops.collect(), Recall::All);
    }

    pub(super) fn recall(&mut self, gate: GateId, grant: GrantId, recall: Recall) {
        self.tell(gate, grant, |slice| slice.set_recall(slice.recall().max(recall)));
    }

    /// A gate that was lost may report spending from before a budget, which has been lent since.
    pub(super) fn recall_overdrafts(&mut self, grant: GrantId) {
        let is_overdrawn = |it: &&Grant| it.available().is_some_and(|left| left < it.usage.lent);
        let tops = self.ledger.tree().lineage(grant).filter(is_overdrawn).map(|it| it.id).collect();
        self.recall_under(&tops, Recall::All);
    }

    fn recall_under(&mut self, tops: &BTreeSet<GrantId>, recall: Recall) {
        if tops.is_empty() {
            return;
        }
        let is_under =
            |grant| self.ledger.tree().lineage(grant).any(|above| tops.contains(&above.id));
        for (gate, grant) in
            self.ledger.slices().filter(|(_, grant)| is_under(*grant)).collect::<Vec<_>>()
        {
            if recall == Recall::All || self.lending.recalled.insert((gate, grant)) {
                self.recall(gate, grant, recall);
            }
        }
    }

    fn answer(
        &self,
        gate: GateId,
        grant: GrantId,
        ask: Ask,
        contended: &BTreeSet<GrantId>,
    ) -> Answer {
        let budgets = Vec::from_iter(
            self.ledger.tree().lineage(grant).filter(|above| above.budget.is_some()),
        );
        let least =
            |amount: fn(&Grant) -> Option<u64>| budgets.iter().copied().filter_map(amount).min();
        let Some((available, free)) = least(Grant::available).zip(least(Grant::free)) else {
            return Answer::Ignore;
        };
        if self.ledger.state(grant).0.is_denied()
            || self.ledger.account(gate, grant).lent != ask.lent
        {
            return Answer::Ignore;
        }
        // Until every gate knows of a new budget, some may still be spending without asking.
        let settled = budgets.iter().all(|budget| self.all_have_confirmed(budget.metered_at));
        if !settled || !self.ledger.is_enrolled(gate) {
            return Answer::Wait(Vec::new());
        }
        if ask.need > available {
            return Answer::Exhausted { available };
        }
        let queued = budgets.iter().any(|budget| contended.contains(&budget.id));
        if ask.need > free || (queued && ask.need > 0) {
            let short = budgets.iter().filter(|budget| budget.free() < Some(ask.need));
            return Answer::Wait(short.map(|budget| budget.id).collect());
        }

        // No gate holds more than half of an even share, so a budget's end needs few recalls.
        let holding = self.ledger.account(gate, grant).outstanding();
        let share =
            free.saturating_add(holding) / (2 * self.ledger.leaseholders().count().max(1) as u64);
        match ask.want.min(share.saturating_sub(holding)) {
            tokens if ask.need > 0 => Answer::Lend(tokens.max(ask.need)),
            // Each loan costs a sync of the log, so none is made for a trickle.
            tokens if !queued && tokens > holding / 4 => Answer::Lend(tokens),
            _ => Answer::Ignore,
        }
    }

    fn announce_loan(&mut self, gate: GateId, grant: GrantId) {
        self.lending.recalled.remove(&(gate, grant));
        self.tell(gate, grant, |_| {});
    }

    /// Queues word of a slice for its holder alone. A gate that is away settles on its return.
    fn tell(&mut self, gate: GateId, grant: GrantId, edit: impl FnOnce(&mut wire::Slice)) {
        if self.session_of(gate).is_some() {
            let slice = self.lending.words.entry((gate, grant)).or_default();
            (slice.grant, slice.lent) = (grant.0, self.ledger.account(gate, grant).lent);
            edit(slice);
        }
    }
}
