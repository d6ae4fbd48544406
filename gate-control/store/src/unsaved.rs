//! Receipts that are not yet written. The driver adds them, readers see them, and a thread saves them.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use plane::ReceiptRecord;

/// Beyond this the oldest are dropped, and their writes read as incomplete.
const MOST: usize = 65_536;

/// By revision.
pub type Receipts = BTreeMap<u64, Arc<ReceiptRecord>>;

/// Clones share it.
#[derive(Clone, Debug, Default)]
pub struct UnsavedReceipts(Arc<Mutex<Receipts>>);

impl UnsavedReceipts {
    pub fn add(&self, receipts: BTreeMap<u64, ReceiptRecord>) {
        let mut unsaved = self.lock();
        unsaved.extend(receipts.into_iter().map(|(at, record)| (at, Arc::new(record))));
        while unsaved.len() > MOST {
            unsaved.pop_first();
        }
    }

    /// Look here before the store, since a receipt leaves only once it is there.
    pub fn get(&self, revision: u64) -> Option<ReceiptRecord> {
        self.lock().get(&revision).map(|record| ReceiptRecord::clone(record))
    }

    /// They stay until [`Self::mark_saved`].
    pub fn oldest(&self, most: usize) -> Receipts {
        self.lock().iter().take(most).map(|(at, record)| (*at, Arc::clone(record))).collect()
    }

    /// One that has been replaced meanwhile stays.
    pub fn mark_saved(&self, saved: &Receipts) {
        let mut unsaved = self.lock();
        for (at, record) in saved {
            if unsaved.get(at).is_some_and(|now| Arc::ptr_eq(now, record)) {
                unsaved.remove(at);
            }
        }
    }

    fn lock(&self) -> MutexGuard<'_, Receipts> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
