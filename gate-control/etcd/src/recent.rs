//! What a replica remembers of the log's end, so that a stop waits for no read of etcd.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ledger::Entry;
use plane::ReceiptRecord;
use store::erasure::Erasures;
use store::{Head, Sealed};

const ENTRIES: usize = 4096;
const BYTES: usize = 16 << 20;
const RECEIPTS: usize = 1024;

/// Clones share it. Nobody holds its lock while asking etcd, or reading an entry.
#[derive(Clone, Debug, Default)]
pub(super) struct SharedRecent(Arc<Mutex<Recent>>);

#[derive(Debug, Default)]
pub(super) struct Recent {
    /// The last that the driver was told of. Readers are shown nothing later.
    pub(super) head: Head,
    /// Hides erased text until a compactor has removed it. A reader takes these before it asks etcd.
    pub(super) erasures: Arc<Erasures>,
    /// Up to the head, with no gap.
    entries: VecDeque<Arc<Sealed>>,
    bytes: usize,
    /// Of this replica's own writes, where it knows best, even that there is none yet.
    receipts: BTreeMap<u64, Option<ReceiptRecord>>,
}

impl SharedRecent {
    pub(super) fn lock(&self) -> MutexGuard<'_, Recent> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Recent {
    pub(super) fn push(&mut self, sealed: Sealed, entry: &Entry) {
        self.head = (sealed.revision, sealed.hash);
        if entry.changes.iter().any(|change| change.event.erases().is_some()) {
            Arc::make_mut(&mut self.erasures).note(entry);
        }
        self.bytes += sealed.size();
        self.entries.push_back(Arc::new(sealed));
    }

    /// Call before an append, so that all of the last one is at hand however large it is.
    /// etcd holds none of the text that was erased up to `scrubbed`.
    pub(super) fn trim(&mut self, scrubbed: u64) {
        // Nothing would hide the text in these any longer.
        let mut exposed = 0;
        if self.erasures.has_any_through(scrubbed) {
            exposed = Arc::make_mut(&mut self.erasures).forget_through(scrubbed);
        }
        while (self.entries.len() > ENTRIES
            || self.bytes > BYTES
            || self.entries.front().is_some_and(|oldest| oldest.revision < exposed))
            && let Some(oldest) = self.entries.pop_front()
        {
            self.bytes -= oldest.size();
        }
    }

    /// etcd has nothing up to `start` any longer, so no replica should show it.
    pub(super) fn prune(&mut self, start: u64) {
        while self.entries.front().is_some_and(|oldest| oldest.revision <= start)
            && let Some(oldest) = self.entries.pop_front()
        {
            self.bytes -= oldest.size();
        }
        self.receipts = self.receipts.split_off(&start.saturating_add(1));
    }

    /// `None` unless the very next entry is remembered.
    pub(super) fn after(&self, revision: u64) -> Option<impl Iterator<Item = &Arc<Sealed>>> {
        let skipped = revision.saturating_add(1).checked_sub(self.entries.front()?.revision)?;
        Some(self.entries.range(usize::try_from(skipped).ok()?.min(self.entries.len())..))
    }

    pub(super) fn expect_receipt(&mut self, revision: u64) {
        self.receipts.insert(revision, None);
        if self.receipts.len() > RECEIPTS {
            self.receipts.pop_first();
        }
    }

    pub(super) fn note_receipt(&mut self, revision: u64, record: &ReceiptRecord) {
        self.receipts.entry(revision).and_modify(|known| *known = Some(record.clone()));
    }

    pub(super) fn receipt(&self, revision: u64) -> Option<&Option<ReceiptRecord>> {
        self.receipts.get(&revision)
    }
}
