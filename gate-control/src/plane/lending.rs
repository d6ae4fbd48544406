//! Lends slices of budgets to gates, recalls them, and says when a budget is exhausted.
//!
//! A loan is debited from every budgeted ancestor, and is in the log before its gate hears of it.
//! Only a gate's own word frees it again. So no crash, loss or repeat can lend a token twice.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use gate_core::protocol::Instant;
use gate_core::protocol::wire::{self, Recall};

use super::{Dismissal, Now, Plane};
use crate::api::types::Action;
use crate::ledger::{Account, Command, Entry, Event, GateId, Grant, GrantId};

/// Mere spending frees nothing, and gates repeat it after a restart, so it is logged only this often.
const USAGE_PERIOD: Duration = Duration::from_secs(5);

type Key = (GateId, GrantId);

#[derive(Debug)]
pub(super) struct Lending {
    asks: BTreeMap<Key, Ask>,
    next_place: u64,
    /// Slices that have been asked back since their last loan.
    recalled: BTreeSet<Key>,
    /// Accounts that are ahead of the log, and those of them that this step must log.
    unlogged: BTreeSet<Key>,
    urgent: BTreeSet<Key>,
    logged_at: Instant,
}

#[derive(Clone, Copy, Debug)]
struct Ask {
    place: u64,
    /// Zero if the gate only runs low.
    need: u64,
    want: u64,
}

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
    pub(super) fn new(now: Instant) -> Self {
        let (asks, recalled, unlogged, urgent) = Default::default();
        Self { asks, next_place: 0, recalled, unlogged, urgent, logged_at: now }
    }

    /// A gate asks again on its next stream.
    pub(super) fn forget(&mut self, gate: GateId) {
        self.asks.retain(|key, _| key.0 != gate);
        self.recalled.retain(|key| key.0 != gate);
    }
}

impl Plane {
    /// Logs every account that is ahead of the log.
    pub(crate) fn log_usage(&mut self, now: Now) {
        self.lending.logged_at = now.clock;
        self.lending.urgent.append(&mut self.lending.unlogged);
        self.log_urgent(now);
    }

    /// These commands build on usage, so a replay must find it in the log before them.
    pub(super) fn log_usage_before(&mut self, command: &Command, now: Now) {
        if let Command::Act {
            action: Action::SetBudget | Action::Archive | Action::Erase, ..
        } = command
        {
            self.log_usage(now);
        }
    }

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
        let before = self.ledger.account(gate, grant);
        let after = before.merged(Account { lent, returned, spent, unmetered });
        if lent > before.lent || after.returned.saturating_add(after.spent) > before.lent {
            return Err(Dismissal::Violation("it accounted for more than it was lent"));
        }
        if after != before && self.ledger.gate(gate).is_some() {
            self.ledger.account_for(gate, grant, after);
            let moves_a_budget = after.returned != before.returned
                || (after.unmetered != before.unmetered && self.ledger.tree().is_metered(grant));
            let lending = &mut self.lending;
            if moves_a_budget { &mut lending.urgent } else { &mut lending.unlogged }.insert(key);
            if after.unmetered != before.unmetered {
                self.recall_overdrafts(grant);
            }
        }

        let earlier = self.lending.asks.remove(&key).filter(|earlier| earlier.need > 0);
        // If a loan is still on its way, the gate will ask afresh when it lands.
        if want > 0 && lent == before.lent {
            self.lending.next_place += 1;
            let place = earlier.map_or(self.lending.next_place, |earlier| earlier.place);
            self.lending.asks.insert(key, Ask { place, need, want });
        }
        Ok(())
    }

    /// Answers the asks in order. One that must wait holds up those behind it on the same budget.
    pub(super) fn lend(&mut self, now: Now) {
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
                    self.lending.urgent.insert((gate, grant));
                    self.lending.recalled.remove(&(gate, grant));
                    self.tell(gate, grant, |_| {});
                }
                Answer::Exhausted { available } => {
                    self.tell(gate, grant, |slice| slice.available = Some(available))
                }
                Answer::Ignore => {}
            }
            self.lending.asks.remove(&(gate, grant));
        }
        self.recall_under(&contended, Recall::Idle);

        if now.clock.since(self.lending.logged_at) >= USAGE_PERIOD {
            self.log_usage(now);
        }
        self.log_urgent(now);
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
    fn recall_overdrafts(&mut self, grant: GrantId) {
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
        if self.ledger.state(grant).0.is_denied() {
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

    /// Queues word of a slice for its holder alone. A gate that is away settles on its return.
    fn tell(&mut self, gate: GateId, grant: GrantId, edit: impl FnOnce(&mut wire::Slice)) {
        let lent = self.ledger.account(gate, grant).lent;
        if let Some(session) = self.session_of(gate) {
            let slice = session.slices.entry(grant).or_default();
            (slice.grant, slice.lent) = (grant.0, lent);
            edit(slice);
        }
    }

    fn log_urgent(&mut self, now: Now) {
        let event = |(gate, grant)| Event::Accounted {
            gate,
            grant,
            account: self.ledger.account(gate, grant),
        };
        let events =
            Vec::from_iter(std::mem::take(&mut self.lending.urgent).into_iter().map(event));
        self.record(now, events);
    }
}
