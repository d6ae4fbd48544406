//! How far a gate's tables have got, read as one pair without a lock.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use arc_swap::ArcSwap;

/// A swap visits every thread of the process that has ever read an `ArcSwap`, so only a new history
/// pays for one.
#[derive(Default)]
pub(crate) struct AppliedRevision(ArcSwap<History>);

#[derive(Default)]
struct History {
    id: u64,
    revision: AtomicU64,
}

impl AppliedRevision {
    /// The history, and the revision in it.
    #[inline]
    pub(crate) fn get(&self) -> (u64, u64) {
        let history = self.0.load();
        // Acquire: pairs with `set`, so that the revision's grants are in the table.
        (history.id, history.revision.load(Acquire))
    }

    /// Only the link calls this.
    pub(crate) fn set(&self, history: u64, revision: u64) {
        let current = self.0.load();
        if current.id == history {
            // Release: pairs with `get`.
            current.revision.store(revision, Release);
        } else {
            self.0.store(Arc::new(History { id: history, revision: revision.into() }));
        }
    }
}
