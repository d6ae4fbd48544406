//! What a replica remembers of the log's end, so that a stop waits for no read of etcd.

use std::collections::{BTreeMap, VecDeque};

use state::ledger::Entry;
use state::plane::ReceiptRecord;

use crate::erasure::Erasures;
use crate::{Head, Sealed};

const ENTRIES: usize = 4096;
const BYTES: usize = 16 << 20;
const RECEIPTS: usize = 1024;

#[derive(Debug, Default)]
pub(super) struct Recent {
    /// The last that the driver was told of. It is shown nothing later.
    pub(super) head: Head,
    /// Hides erased text until a compactor has removed it.
    pub(super) erasures: Erasures,
    /// Up to the head, with no gap.
    entries: VecDeque<Sealed>,
    bytes: usize,
    /// Of this replica's own writes, where it knows best, even that there is none yet.
    receipts: BTreeMap<u64, Option<ReceiptRecord>>,
}

impl Recent {
    pub(super) fn push(&mut self, sealed: Sealed, entry: &Entry) {
        self.head = (sealed.revision, sealed.hash);
        self.erasures.note(entry);
        self.bytes += sealed.size();
        self.entries.push_back(sealed);
    }

    /// Call before an append, so that all of the last one is at hand however large it is.
    pub(super) fn trim(&mut self) {
        while (self.entries.len() > ENTRIES || self.bytes > BYTES)
            && let Some(oldest) = self.entries.pop_front()
        {
            self.bytes -= oldest.size();
        }
    }

    /// `None` unless the very next entry is remembered.
    pub(super) fn after(&self, revision: u64) -> Option<impl Iterator<Item = &Sealed>> {
        let skipped = revision.saturating_add(1).checked_sub(self.entries.front()?.revision)?;
        Some(self.entries.iter().skip(skipped.try_into().ok()?))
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
