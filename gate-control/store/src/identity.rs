//! Which store something is, and which of its histories.

use ledger::Ledger;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoreIdentity {
    origin: u64,
    history: u64,
}

impl StoreIdentity {
    pub fn of(ledger: &Ledger) -> Self {
        Self { origin: ledger.meta().origin, history: ledger.meta().history }
    }

    /// Whether it is the same, or was restored from it.
    pub fn succeeds(self, earlier: Self) -> bool {
        self.origin == earlier.origin && self.history >= earlier.history
    }
}
