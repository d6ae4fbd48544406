//! The SQLite store as the driver sees it.

use std::collections::BTreeMap;

use super::{Files, Store};
use crate::ledger::{Digest, Entry, Ledger, Row, RowKey};
use crate::plane::Record;
use crate::store::{Appended, Head, Result, Sealed, Storage};

impl Storage for Store {
    fn load(&self) -> Result<(Ledger, Head, u64)> {
        self.load()
    }

    fn append(&mut self, head: Head, entries: &[Entry]) -> Result<Appended> {
        self.append(head, entries).map(Appended::At)
    }

    fn start(&self) -> Result<Head> {
        self.start()
    }

    fn entry(&self, revision: u64) -> Result<Option<Entry>> {
        self.entry(revision)
    }

    fn hash_at(&self, revision: u64) -> Result<Option<Digest>> {
        self.hash_at(revision)
    }

    fn read(&self, after: u64) -> Result<Vec<Sealed>> {
        self.read(after)
    }

    fn snapshot(&mut self, rows: Vec<(RowKey, Option<Row>)>) -> Result<()> {
        self.snapshot(rows)
    }

    fn receipt(&self, revision: u64) -> Result<Option<Record>> {
        self.receipt(revision)
    }

    fn save_receipts(&mut self, receipts: &BTreeMap<u64, Record>) -> Result<()> {
        self.save_receipts(receipts)
    }

    fn scrub(&mut self) -> Result<()> {
        self.scrub()
    }

    fn has_room(&mut self) -> bool {
        self.files.as_mut().is_none_or(Files::keep_reserve)
    }

    fn reopen(&mut self) -> Result<()> {
        self.reopen()
    }

    fn close(self) -> Result<()> {
        self.close()
    }
}
