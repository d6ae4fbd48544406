//! Ends the holds of stops that were pushed ahead of their commit.
//!
//! An operation is settled in the conclusion of an update, which is never behind the head. So the
//! gate has the stop, if there was one, before its hold ends.

use ledger::Event;

use super::{Now, Plane};

impl Plane {
    /// Each of these operations is in the ledger by now, or never will be.
    pub fn settle(&mut self, operations: &[u64]) {
        if operations.is_empty() {
            return;
        }
        for session in self.sessions.values_mut() {
            // A long first sync would gather them without bound.
            let may_hold =
                |operation: &&u64| session.is_synced || session.holds.contains(operation);
            session.settled.extend(operations.iter().filter(may_hold));
        }
    }

    /// Another replica may still be about to commit these, so the log must first rule that out.
    pub fn abandon(&mut self, operations: &[u64]) {
        self.orphans.extend(operations);
    }

    pub(super) fn settle_abandoned(&mut self, operation: u64) {
        self.orphans.remove(&operation);
        self.settle(&[operation]);
    }

    pub(super) fn record_orphans(&mut self, now: Now) {
        let orphans = self.orphans.iter().map(|&operation| Event::HoldAbandoned { operation });
        self.record(now, Vec::from_iter(orphans));
    }
}
