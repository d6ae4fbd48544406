//! Fills a new SQLite store from one on etcd, whose log may have been pruned, and reads one out.

use ledger::{Details, EvictedGrant, Ledger};
use rusqlite::Transaction;

use super::texts::{self, Source};
use super::{Sqlite, append, evicted, log, marks, snapshot, usage};
use crate::erasure::GrantText;
use crate::seal::{self, NOTE_SLOT};
use crate::{Head, Result, Sealed, UsageRow, records};

/// Nothing of it is kept unless it is finished.
#[derive(Debug)]
pub struct PartialCopy<'a>(Transaction<'a>);

impl Sqlite {
    /// Begins a log that goes on from `start`, with the grants' texts from before that.
    pub fn begin_copy(&mut self, start: Head, texts: &[GrantText]) -> Result<PartialCopy<'_>> {
        let transaction = self.db.transaction()?;
        if start != Head::default() {
            transaction.execute("INSERT INTO log VALUES (?1, '', ?2)", (start.0, start.1.0))?;
        }
        marks::CLEARED.set(&transaction, &start.0)?;
        for text in texts.iter().filter(|text| text.revision <= start.0) {
            let GrantText { grant, approval, revision, slot, ref salted } = *text;
            let source = Source { revision, slot, grant: Some(grant), approval };
            texts::insert(&transaction, source, salted)?;
        }
        Ok(PartialCopy(transaction))
    }

    /// All that the ledger needs, oldest first.
    pub fn grant_texts(&self, ledger: &Ledger) -> Result<Vec<GrantText>> {
        let (mut all, grants) = (Vec::new(), ledger.tree().iter().map(|grant| grant.id));
        texts::visit_details(&self.db, grants.collect(), u64::MAX, |grant, revision, slot, it| {
            all.push(GrantText { grant, approval: None, revision, slot, salted: it.to_vec() });
            Ok(())
        })?;
        for it in ledger.approvals().iter() {
            for revision in it.text_revisions() {
                if let Some((slot, salted)) = texts::of_approval(&self.db, it.id, revision)? {
                    let (grant, approval) = (it.grant, Some(it.id));
                    all.push(GrantText { grant, approval, revision, slot, salted });
                }
            }
        }
        all.sort_by_key(|text| (text.revision, text.slot));
        all.dedup_by_key(|text| (text.revision, text.slot));
        Ok(all)
    }
}

impl PartialCopy<'_> {
    pub fn add_entry(&self, sealed: &Sealed) -> Result<()> {
        append::insert(&self.0, &sealed.open()?, sealed)
    }

    pub fn add_receipt(&self, revision: u64, json: &[u8]) -> Result<()> {
        let mut add =
            self.0.prepare_cached("INSERT INTO receipts VALUES (?1, CAST(?2 AS TEXT))")?;
        Ok(add.execute((revision, json)).map(drop)?)
    }

    /// Its text is stored too, as of no entry, unless the entries so far have brought it.
    pub fn add_evicted(&self, it: &EvictedGrant) -> Result<()> {
        let (id, details) = (it.grant.id, &it.grant.details);
        let found = texts::details(&self.0, vec![id], u64::MAX)?;
        if *details != Details::default() && found.get(&id) != Some(details) {
            let slot = NOTE_SLOT as u64 + 1;
            let source = Source { revision: 0, slot, grant: Some(id), approval: None };
            texts::insert(&self.0, source, &seal::salt(details)?)?;
        }
        evicted::insert(&self.0, it, 0)
    }

    /// Adds to what is there.
    pub fn add_usage(&self, row: &UsageRow) -> Result<()> {
        usage::add(&self.0, row)
    }

    /// `ledger` is the state at the last entry. The log is left without an index.
    pub fn finish(self, ledger: &Ledger) -> Result<()> {
        for (key, row) in ledger.keyed_rows() {
            snapshot::put(&self.0, &key.to_string(), Some(&records::encode(&row)?))?;
        }
        let head = log::position(&self.0)?.head.0;
        marks::INDEXED_AFTER.set(&self.0, &head)?;
        // Any entry may be about it.
        self.0.execute("UPDATE evicted SET forget_at = ?1 WHERE forget_at IS NOT NULL", [head])?;
        if let number @ 1.. = ledger.meta().batches {
            self.0.execute("INSERT INTO batches VALUES (?1, x'')", [number])?;
        }
        Ok(self.0.commit()?)
    }
}
