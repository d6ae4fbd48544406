//! What gates have reported and is not yet in the log.
//!
//! With a store of its own, the plane puts each reading into the ledger at once. With a shared one
//! the ledger must stay what the log says, so a reading waits here until its turn to be logged.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use gate_protocol::Instant;
use model::api::{Action, State};

use super::lending::AccountKey;
use super::{Now, Plane};
use crate::ledger::{Account, Command, Event, GateId, Grant, GrantId, Ledger};

/// Mere spending frees nothing, and gates repeat it on each new stream, so it is logged only this often.
const USAGE_PERIOD: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub(super) struct UnloggedUsage {
    unlogged: BTreeMap<AccountKey, Account>,
    pub(super) schedule: Schedule,
}

/// The part that an attempt changes.
#[derive(Clone, Debug)]
pub(super) struct Schedule {
    /// The accounts that this step must log.
    urgent: BTreeSet<AccountKey>,
    /// Those that it has logged.
    logged: BTreeSet<AccountKey>,
    logged_at: Instant,
}

impl UnloggedUsage {
    pub(super) fn new(now: Instant) -> Self {
        let (unlogged, urgent, logged) = Default::default();
        Self { unlogged, schedule: Schedule { urgent, logged, logged_at: now } }
    }

    /// The latest that is known of an account.
    pub(super) fn account(&self, ledger: &Ledger, key @ (gate, grant): AccountKey) -> Account {
        ledger.account(gate, grant).merged(self.unlogged.get(&key).copied().unwrap_or_default())
    }

    pub(super) fn mark_urgent(&mut self, key: AccountKey) {
        self.schedule.urgent.insert(key);
    }

    pub(super) fn committed(&mut self) {
        for key in std::mem::take(&mut self.schedule.logged) {
            self.unlogged.remove(&key);
        }
    }

    /// If the gate comes back, it counts from zero.
    pub(super) fn forget(&mut self, gate: GateId) {
        self.unlogged.retain(|key, _| key.0 != gate);
    }
}

impl Plane {
    /// Logs every reading.
    pub fn log_usage(&mut self, now: Now) {
        let UnloggedUsage { unlogged, schedule } = &mut self.usage;
        schedule.logged_at = now.clock;
        schedule.urgent.extend(unlogged.keys().filter(|key| !schedule.logged.contains(key)));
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

    pub(super) fn log_usage_due(&mut self, now: Now) {
        if now.clock.since(self.usage.schedule.logged_at) >= USAGE_PERIOD {
            self.log_usage(now);
        }
        self.log_urgent(now);
    }

    pub(super) fn take_reading(
        &mut self,
        key @ (_, grant): AccountKey,
        before: Account,
        after: Account,
    ) {
        self.usage.unlogged.insert(key, after);
        let moves_a_budget = after.returned != before.returned
            || (after.unmetered != before.unmetered && self.ledger.tree().is_metered(grant));
        if moves_a_budget || (self.is_shared() && matters_elsewhere(&self.ledger, grant)) {
            self.usage.mark_urgent(key);
        }
        if !self.is_shared() {
            self.apply_reading(key);
        }
    }

    /// Brings the ledger up to the readings that this step will log, so that loans can build on them.
    pub(super) fn apply_urgent_readings(&mut self) {
        for key in self.usage.schedule.urgent.clone() {
            self.apply_reading(key);
        }
    }

    /// Call when a stop or a budget has been committed to a shared store.
    pub(super) fn mark_readings_urgent(&mut self) {
        let UnloggedUsage { unlogged, schedule } = &mut self.usage;
        let waiting = unlogged.keys().filter(|(_, grant)| matters_elsewhere(&self.ledger, *grant));
        schedule.urgent.extend(waiting);
    }

    fn apply_reading(&mut self, key @ (gate, grant): AccountKey) {
        let (before, after) =
            (self.ledger.account(gate, grant), self.usage.account(&self.ledger, key));
        self.ledger.account_for(gate, grant, after);
        if after.unmetered != before.unmetered {
            self.recall_overdrafts(grant);
        }
    }

    fn log_urgent(&mut self, now: Now) {
        let urgent = std::mem::take(&mut self.usage.schedule.urgent);
        let is_open = |&&(gate, grant): &&AccountKey| {
            self.ledger.gate(gate).is_some()
                && self.ledger.tree().get(grant).is_some_and(Grant::is_current)
        };
        let event = |&key @ (gate, grant): &AccountKey| Event::Accounted {
            gate,
            grant,
            account: self.usage.account(&self.ledger, key),
        };
        let events = Vec::from_iter(urgent.iter().filter(is_open).map(event));
        self.usage.schedule.logged.extend(urgent);
        self.record(now, events);
    }
}

/// Whether another replica may be lending from this grant's budget, or writing its receipt.
fn matters_elsewhere(ledger: &Ledger, grant: GrantId) -> bool {
    ledger.tree().is_metered(grant) || ledger.state(grant).0 != State::Active
}
