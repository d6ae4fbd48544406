//! The SQLite store as the driver sees it.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use rusqlite::config::DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE;
use rusqlite::{Connection, ErrorCode, OptionalExtension, params};
use state::ledger::{Digest, Entry, Ledger, Row, RowKey};
use state::plane::{ReceiptRecord, Room};

use super::{Files, Sqlite, check_head, clamp, erase, insert};
use crate::{
    Appended, Head, PAGE_BYTES, PAGE_ENTRIES, Result, Sealed, Storage, StoreError, records, seal,
};

/// A scrub that finds the disk full has rewritten much of the database, so it is not soon repeated.
const SCRUB_RETRY: Duration = Duration::from_secs(10);

impl Storage for Sqlite {
    fn load(&self) -> Result<(Ledger, Head, u64)> {
        let mut query = self.db.prepare("SELECT value FROM snapshot")?;
        let rows = query.query_and_then([], |row| records::decode(row.get::<_, String>(0)?));
        let mut rows = rows?.collect::<Result<Vec<Row>>>()?;
        let meta =
            rows.iter().find_map(|row| if let Row::Meta(meta) = row { Some(meta) } else { None });
        let missing = |what: &str| StoreError::Damaged(format!("{what} is missing"));
        let snapshot_at = meta.ok_or_else(|| missing("the snapshot"))?.revision;
        let mut head =
            (snapshot_at, self.hash_at(snapshot_at)?.ok_or_else(|| missing("the log's end"))?);

        seal::restore_approvals(&mut rows, |id, revision| self.approval_text(id, revision))?;
        let mut ledger = Ledger::from_rows(rows, self.details(snapshot_at)?);
        while let page = self.read(head.0)?
            && !page.is_empty()
        {
            for sealed in page {
                // An erasure may lie ahead in the tail, so lost text is looked for afterwards.
                sealed.verify(head, |_| true)?;
                ledger.apply(&sealed.open()?);
                head = (sealed.revision, sealed.hash);
            }
        }
        match ledger.first_incomplete() {
            Some(grant) => Err(missing(&format!("part of the grant with id {grant}"))),
            None => Ok((ledger, head, snapshot_at)),
        }
    }

    fn append(&mut self, mut head: Head, entries: &[Entry]) -> Result<Appended> {
        self.head = head;
        let transaction = self.begin(!entries.is_empty())?;
        check_head(&transaction, head)?;
        let mut has_erased = false;
        for entry in entries {
            let sealed = Sealed::new(entry, head.1)?;
            has_erased |= erase(&transaction, entry)?;
            insert(&transaction, entry, &sealed)?;
            head = (sealed.revision, sealed.hash);
        }
        let committed = transaction.commit();
        if has_erased {
            self.scrub_at = Some(Instant::now());
        }
        committed?;
        self.head = head;
        if !entries.is_empty() {
            self.note_write()?;
            self.scrub()?;
        }
        Ok(Appended::At(head))
    }

    /// Empties the write-ahead log after an erasure. A reader or a full disk defers that.
    fn scrub(&mut self) -> Result<()> {
        self.check_files()?;
        if self.scrub_at.is_none_or(|at| Instant::now() < at) {
            return Ok(());
        }
        match self.empty_wal() {
            Ok(is_blocked) => self.scrub_at = self.scrub_at.filter(|_| is_blocked),
            Err(error) if error.sqlite_error_code() == Some(ErrorCode::DiskFull) => {
                self.scrub_at = Some(Instant::now() + SCRUB_RETRY);
            }
            Err(error) => return Err(error.into()),
        }
        self.note_write()
    }

    /// A copy of a pruned log begins with a row that has a hash and no body.
    fn start(&self) -> Result<Head> {
        let first = "SELECT revision, hash, body = '' FROM log ORDER BY revision LIMIT 1";
        let anchor = self.db.prepare_cached(first)?.query_row([], |row| {
            let head = (row.get(0)?, Digest(row.get(1)?));
            Ok(row.get::<_, bool>(2)?.then_some(head))
        });
        Ok(anchor.optional()?.flatten().unwrap_or_default())
    }

    fn read(&self, after: u64) -> Result<Vec<Sealed>> {
        let (mut page, mut bytes) = (Vec::new(), 0);
        while (page.len() as u64) < PAGE_ENTRIES && bytes < PAGE_BYTES {
            let last = page.last().map_or(after, |sealed: &Sealed| sealed.revision);
            let Some(sealed) = self.first_after(last)? else { break };
            bytes += sealed.size();
            page.push(sealed);
        }
        Ok(page)
    }

    fn entry(&self, revision: u64) -> Result<Option<Entry>> {
        let sealed = self.first_after(revision.saturating_sub(1))?;
        sealed.filter(|sealed| sealed.revision == revision).map(|sealed| sealed.open()).transpose()
    }

    fn hash_at(&self, revision: u64) -> Result<Option<Digest>> {
        let mut query = self.db.prepare_cached("SELECT hash FROM log WHERE revision = ?1")?;
        Ok(query.query_row([clamp(revision)], |row| row.get(0)).optional()?.map(Digest))
    }

    fn snapshot(&mut self, rows: Vec<(RowKey, Option<Row>)>) -> Result<()> {
        let transaction = self.begin(false)?;
        for (key, row) in rows {
            let key = key.to_string();
            match row {
                Some(row) => (transaction
                    .prepare_cached("REPLACE INTO snapshot VALUES (?1, ?2)")?)
                .execute([key, records::encode(&row)?])?,
                None => transaction
                    .prepare_cached("DELETE FROM snapshot WHERE key = ?1")?
                    .execute([key])?,
            };
        }
        transaction.commit()?;
        self.note_write()
    }

    fn receipt(&self, revision: u64) -> Result<Option<ReceiptRecord>> {
        let mut query = self.db.prepare_cached("SELECT body FROM receipts WHERE revision = ?1")?;
        let body: Option<String> =
            query.query_row([clamp(revision)], |row| row.get(0)).optional()?;
        body.map(records::decode).transpose()
    }

    fn save_receipts(&mut self, receipts: &BTreeMap<u64, ReceiptRecord>) -> Result<()> {
        let transaction = self.begin(false)?;
        for (revision, receipt) in receipts {
            (transaction.prepare_cached("REPLACE INTO receipts VALUES (?1, ?2)")?)
                .execute(params![revision, records::encode(receipt)?])?;
        }
        transaction.commit()?;
        self.note_write()
    }

    /// Leaves the whole store in its one file.
    fn close(mut self) -> Result<()> {
        self.check_files()?;
        self.empty_wal()?;
        self.db.set_db_config(SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, false)?;
        self.db.close().map_err(|(_, error)| error.into())
    }

    fn reopen(&mut self) -> Result<()> {
        let Some(files) = &mut self.files else { return Ok(()) };
        files.check_database()?;
        // Closed first, since the connections of one process share their index of the log.
        self.db = Connection::open_in_memory()?;
        *self = Self::serve(&files.database)?;
        Ok(())
    }

    fn room(&mut self) -> Room {
        self.files.as_mut().map_or(Room::Plenty, Files::keep_reserve)
    }
}
