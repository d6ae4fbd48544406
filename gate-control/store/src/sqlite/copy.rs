//! Fills a new SQLite store from one on etcd, whose log may have been pruned, and reads one out.

use rusqlite::{Transaction, params};
use state::ledger::{ApprovalId, GrantId, Ledger};

use super::{INSERT_TEXT, Sqlite, insert, is_erased};
use crate::erasure::GrantText;
use crate::{Head, Result, Sealed, records};

/// Nothing of it is kept unless it is finished.
#[derive(Debug)]
pub struct PartialCopy<'a>(Transaction<'a>);

impl Sqlite {
    /// Begins a log that goes on from `start`, with the grants' texts from before that.
    pub(crate) fn begin_copy(
        &mut self,
        start: Head,
        texts: &[GrantText],
    ) -> Result<PartialCopy<'_>> {
        let transaction = self.db.transaction()?;
        if start != Head::default() {
            transaction
                .execute("INSERT INTO log VALUES (?1, '', ?2)", params![start.0, start.1.0])?;
        }
        for text in texts.iter().filter(|text| text.revision <= start.0) {
            let grant = text.grant.0.cast_signed();
            let approval = text.approval.map(|id| id.0.cast_signed());
            let row = params![text.revision, text.slot, grant, approval, text.salted];
            transaction.prepare_cached(INSERT_TEXT)?.execute(row)?;
        }
        Ok(PartialCopy(transaction))
    }

    /// All that the ledger needs, oldest first.
    pub(crate) fn grant_texts(&self, ledger: &Ledger) -> Result<Vec<GrantText>> {
        let mut query = self.db.prepare(
            "SELECT grant_id, revision, slot, text, approval FROM texts
             WHERE grant_id IS NOT NULL ORDER BY id",
        )?;
        let texts = query.query_map([], |row| {
            let grant = GrantId(row.get::<_, i64>(0)?.cast_unsigned());
            let approval = row.get::<_, Option<i64>>(4)?.map(|id| ApprovalId(id.cast_unsigned()));
            Ok(GrantText {
                grant,
                approval,
                revision: row.get(1)?,
                slot: row.get(2)?,
                salted: row.get(3)?,
            })
        })?;
        let is_wanted = |text: &GrantText| !is_erased(&text.salted) && text.is_needed_by(ledger);
        let texts = texts.filter(|text| text.as_ref().map_or(true, is_wanted));
        Ok(texts.collect::<rusqlite::Result<_>>()?)
    }
}

impl PartialCopy<'_> {
    pub(crate) fn add_entry(&self, sealed: &Sealed) -> Result<()> {
        insert(&self.0, &sealed.open()?, sealed)
    }

    pub(crate) fn add_receipt(&self, revision: u64, json: &[u8]) -> Result<()> {
        let mut add =
            self.0.prepare_cached("INSERT INTO receipts VALUES (?1, CAST(?2 AS TEXT))")?;
        Ok(add.execute(params![revision, json]).map(drop)?)
    }

    /// `ledger` is the state at the last entry.
    pub fn finish(self, ledger: &Ledger) -> Result<()> {
        for (key, row) in ledger.keyed_rows() {
            (self.0.prepare_cached("INSERT INTO snapshot VALUES (?1, ?2)")?)
                .execute([key.to_string(), records::encode(&row)?])?;
        }
        Ok(self.0.commit()?)
    }
}
