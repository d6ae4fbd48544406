//! What a read can see between two steps. All of it is committed, and none of it can be changed.

use gate_protocol::Instant;
use jiff::Timestamp;
use state::ledger::{Entry, Ledger};
use state::plane::{GateStatus, Now, Plane, ReceiptRecord};
use store::{Head, Sealed, Storage, StoreError};

#[derive(Clone, Copy, Debug)]
pub struct View<'a> {
    pub ledger: &'a Ledger,
    pub trail: Trail<'a>,
    pub fleet: Fleet<'a>,
    pub now: Timestamp,
    pub is_stopping: bool,
}

/// The log, and the receipts beside it.
#[derive(Clone, Copy, Debug)]
pub struct Trail<'a> {
    plane: &'a Plane,
    store: &'a dyn Storage,
    head: Head,
}

/// The gates, as this replica sees them.
#[derive(Clone, Copy, Debug)]
pub struct Fleet<'a> {
    plane: &'a Plane,
    now: Instant,
}

impl<'a> View<'a> {
    pub(super) fn new(
        plane: &'a Plane,
        store: &'a dyn Storage,
        head: Head,
        now: Now,
        is_stopping: bool,
    ) -> Self {
        let (trail, fleet) = (Trail { plane, store, head }, Fleet { plane, now: now.clock });
        Self { ledger: plane.ledger(), trail, fleet, now: now.wall, is_stopping }
    }
}

impl Trail<'_> {
    /// Where the log stood before the oldest entry that is still kept.
    pub fn start(self) -> Result<Head, StoreError> {
        self.store.start()
    }

    pub fn head(self) -> Head {
        self.head
    }

    pub fn entry(self, revision: u64) -> Result<Option<Entry>, StoreError> {
        self.store.entry(revision)
    }

    /// The next page of entries after that revision. Empty at the end.
    pub fn page(self, after: u64) -> Result<Vec<Sealed>, StoreError> {
        self.store.read(after)
    }

    /// Checks the page after `verified`, and moves that along as far as it is sound.
    pub fn verify_page(self, verified: &mut Head) -> Result<(), StoreError> {
        self.store.verify_page(verified, self.plane.ledger())
    }

    /// What gates have made of that write, whether or not it still waits for some.
    pub fn receipt(self, revision: u64) -> Result<Option<ReceiptRecord>, StoreError> {
        Ok(self.store.receipt(revision)?.or_else(|| self.plane.unfinished(revision)))
    }
}

impl Fleet<'_> {
    pub fn gates(self) -> Vec<GateStatus> {
        self.plane.gates(self.now)
    }

    /// Writes that are committed, and wait for a gate.
    pub fn waiting_writes(self) -> usize {
        self.plane.waiting_writes()
    }
}
