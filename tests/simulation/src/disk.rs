//! What a store keeps, in memory. Entries are sealed and chained by the real code.

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

use ledger::fixtures::founded;
use ledger::{
    AccountBatch, Commit, Derived, Entry, EvictedGrant, EvictedKey, GrantId, Ledger, Meta, Row,
    RowKey, Snapshot,
};
use plane::ReceiptRecord;
use store::{Head, Position, Sealed};

#[derive(Clone, Default)]
pub(super) struct Disk {
    /// Each entry beside its seal, since parsing would take much of a run's time.
    log: Vec<Rc<(Entry, Sealed)>>,
    batches: Vec<Rc<AccountBatch>>,
    rows: BTreeMap<RowKey, Row>,
    /// Each grant's own tokens, over all hours and models, up to the snapshot.
    usage: BTreeMap<GrantId, u64>,
    evicted: BTreeMap<GrantId, EvictedGrant>,
    pub(super) receipts: BTreeMap<u64, ReceiptRecord>,
}

impl Disk {
    pub(super) fn founded() -> Self {
        let ((mut ledger, entry), mut disk) = (founded(), Self::default());
        disk.append(&entry);
        disk.snapshot(ledger.take_snapshot());
        disk
    }

    pub(super) fn head(&self) -> Head {
        self.log.last().map(|last| (last.1.revision, last.1.hash)).unwrap_or_default()
    }

    pub(super) fn position(&self) -> Position {
        Position { head: self.head(), batches: self.batches.len() as u64 }
    }

    pub(super) fn get(&self, revision: u64) -> Option<&(Entry, Sealed)> {
        Some(self.log.get(usize::try_from(revision.checked_sub(1)?).ok()?)?)
    }

    pub(super) fn batches_after(&self, number: u64) -> impl Iterator<Item = &AccountBatch> {
        self.batches.iter().skip(number.try_into().unwrap()).map(Rc::as_ref)
    }

    pub(super) fn evicted(&self, key: EvictedKey) -> Option<&EvictedGrant> {
        self.evicted.values().find(|it| match key {
            EvictedKey::Id(id) => it.grant.id == id,
            EvictedKey::Name(digest) => it.name_digest == digest,
            EvictedKey::Key(digest) => it.grant.digest == digest,
        })
    }

    pub(super) fn append(&mut self, entry: &Entry) {
        let (revision, hash) = self.head();
        assert_eq!(entry.header.revision, revision + 1, "the log would have a gap");
        self.log.push(Rc::new((entry.clone(), Sealed::new(entry, hash).unwrap())));
    }

    /// All of a commit but its entries, which follow.
    pub(super) fn begin_commit(&mut self, commit: &Commit) {
        if let Some(batch) = &commit.batch {
            let Position { head, batches } = self.position();
            assert_eq!(
                (batch.number, batch.after),
                (batches + 1, head.0),
                "a batch is out of place"
            );
            self.batches.push(Rc::new(batch.clone()));
        }
        let rows = commit.evicted.iter().chain(&commit.rewritten);
        self.evicted.extend(rows.map(|it| (it.grant.id, it.clone())));
    }

    pub(super) fn snapshot(&mut self, Snapshot { rows, derived }: Snapshot) {
        for (key, row) in rows {
            match row {
                Some(row) => self.rows.insert(key, row),
                None => self.rows.remove(&key),
            };
        }
        add_usage(&mut self.usage, derived);
        assert!(self.snapshot_at().revision <= self.head().0, "the snapshot is ahead of the log");
    }

    pub(super) fn snapshot_at(&self) -> &Meta {
        let Row::Meta(meta) = &self.rows[&RowKey::Meta] else { panic!("a row has the wrong key") };
        meta
    }

    pub(super) fn load(&self) -> Ledger {
        self.load_until(self.head().0, self.position().batches)
    }

    pub(super) fn load_until(&self, revision: u64, last_batch: u64) -> Ledger {
        let log = &self.log[..revision.try_into().unwrap()];
        let (covered, tail) = log.split_at(self.snapshot_at().revision.try_into().unwrap());
        let changes = covered.iter().flat_map(|stored| &stored.0.changes);
        let details =
            changes.filter_map(|change| change.event.grant().zip(change.details().cloned()));
        let mut ledger =
            Ledger::from_rows(self.rows.values().cloned().collect(), HashMap::from_iter(details));
        let batches = self.batches_after(ledger.meta().batches);
        let mut batches = batches.take_while(|it| it.number <= last_batch).peekable();
        for (entry, _) in tail.iter().map(Rc::as_ref) {
            while let Some(batch) = batches.next_if(|it| it.after < entry.header.revision) {
                ledger.apply_batch(batch);
            }
            ledger.apply(entry);
        }
        batches.for_each(|batch| ledger.apply_batch(batch));
        ledger
    }

    /// Each grant's own tokens, as a report would have them after one more snapshot.
    pub(super) fn usage(&self) -> BTreeMap<GrantId, u64> {
        let mut usage = self.usage.clone();
        add_usage(&mut usage, self.load().take_derived());
        usage
    }
}

fn add_usage(usage: &mut BTreeMap<GrantId, u64>, derived: Derived) {
    for (key, tokens) in derived.usage {
        *usage.entry(key.grant).or_default() += tokens.prompt + tokens.output;
    }
}
