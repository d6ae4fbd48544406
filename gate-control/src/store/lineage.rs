//! Which store something is, and which of its histories.

use serde::{Deserialize, Serialize};

use crate::ledger::Ledger;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Lineage {
    origin: u64,
    history: u64,
}

impl Lineage {
    pub(crate) fn of(ledger: &Ledger) -> Self {
        Self { origin: ledger.meta().origin, history: ledger.meta().history }
    }

    /// Whether it is the same, or was restored from it.
    pub(crate) fn succeeds(self, earlier: Self) -> bool {
        self.origin == earlier.origin && self.history >= earlier.history
    }
}
