//! What a read can see between two steps. All of it is committed, and none of it can be changed.

use gate_protocol::Instant;
use jiff::Timestamp;
use ledger::{Entry, GrantId, Ledger};
use plane::{GateStatus, Now, Plane, ReceiptRecord};
use store::Head;

#[derive(Clone, Copy, Debug)]
pub struct View<'a> {
    pub ledger: &'a Ledger,
    pub head: Head,
    pub fleet: Fleet<'a>,
    pub now: Timestamp,
    pub is_stopping: bool,
}

/// The gates, as this replica sees them.
#[derive(Clone, Copy, Debug)]
pub struct Fleet<'a> {
    plane: &'a Plane,
    now: Instant,
}

impl<'a> View<'a> {
    pub(super) fn new(plane: &'a Plane, head: Head, now: Now, is_stopping: bool) -> Self {
        let fleet = Fleet { plane, now: now.clock };
        Self { ledger: plane.ledger(), head, fleet, now: now.wall, is_stopping }
    }
}

impl Fleet<'_> {
    pub fn gates(self) -> Vec<GateStatus> {
        self.plane.gates(self.now)
    }

    /// In tokens a second, for each grant whose own key has spent lately.
    pub fn spending(&self) -> impl Iterator<Item = (GrantId, f64)> {
        self.plane.spending().rates()
    }

    /// The receipt so far, of a write that waits for gates on this replica.
    pub fn unfinished(self, revision: u64) -> Option<ReceiptRecord> {
        self.plane.unfinished(revision)
    }

    /// Whether a write that does not wait here binds every gate.
    pub fn is_binding(self, entry: &Entry) -> bool {
        self.plane.is_binding(entry)
    }

    /// Writes that are committed, and wait for a gate.
    pub fn waiting_writes(self) -> usize {
        self.plane.waiting_writes()
    }
}
