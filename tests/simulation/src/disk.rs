//! What a store keeps, in memory. Entries are sealed and chained by the real code.

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

use state::ledger::fixtures::founded;
use state::ledger::{Entry, Ledger, Row, RowKey};
use state::plane::ReceiptRecord;
use store::{Head, Sealed};

#[derive(Clone, Default)]
pub(super) struct Disk {
    /// Each entry beside its seal, since parsing would take much of a run's time.
    log: Vec<Rc<(Entry, Sealed)>>,
    rows: BTreeMap<RowKey, Row>,
    pub(super) receipts: BTreeMap<u64, ReceiptRecord>,
}

impl Disk {
    pub(super) fn founded() -> Self {
        let ((mut ledger, entry), mut disk) = (founded(), Self::default());
        disk.append(&entry);
        disk.snapshot(ledger.take_dirty_rows());
        disk
    }

    pub(super) fn head(&self) -> Head {
        self.log.last().map(|last| (last.1.revision, last.1.hash)).unwrap_or_default()
    }

    pub(super) fn get(&self, revision: u64) -> Option<&(Entry, Sealed)> {
        Some(self.log.get(usize::try_from(revision.checked_sub(1)?).ok()?)?)
    }

    pub(super) fn append(&mut self, entry: &Entry) {
        let (revision, hash) = self.head();
        assert_eq!(entry.header.revision, revision + 1, "the log would have a gap");
        self.log.push(Rc::new((entry.clone(), Sealed::new(entry, hash).unwrap())));
    }

    pub(super) fn snapshot(&mut self, rows: Vec<(RowKey, Option<Row>)>) {
        for (key, row) in rows {
            match row {
                Some(row) => self.rows.insert(key, row),
                None => self.rows.remove(&key),
            };
        }
        assert!(self.snapshot_at() <= self.head().0, "the snapshot is ahead of the log");
    }

    pub(super) fn snapshot_at(&self) -> u64 {
        let Row::Meta(meta) = &self.rows[&RowKey::Meta] else { panic!("a row has the wrong key") };
        meta.revision
    }

    pub(super) fn load_until(&self, revision: u64) -> Ledger {
        let log = &self.log[..revision.try_into().unwrap()];
        let (covered, tail) = log.split_at(self.snapshot_at().try_into().unwrap());
        let changes = covered.iter().flat_map(|stored| &stored.0.changes);
        let details =
            changes.filter_map(|change| change.event.grant().zip(change.details().cloned()));
        let mut ledger =
            Ledger::from_rows(self.rows.values().cloned().collect(), HashMap::from_iter(details));
        tail.iter().for_each(|stored| ledger.apply(&stored.0));
        ledger
    }
}
