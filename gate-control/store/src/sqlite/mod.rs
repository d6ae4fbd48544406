//! The durable log, its snapshot and the receipts, on SQLite. An append is synced before it returns.

#[cfg(feature = "etcd")]
mod copy;
mod files;
mod storage;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::time::{Duration, Instant};

use rusqlite::config::DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE;
use rusqlite::{Connection, ErrorCode, OpenFlags, OptionalExtension, Transaction, params};
use state::ledger::{ApprovalId, Details, Digest, Entry, GrantId};

use self::files::Files;
use super::{FORMAT, Result, Sealed, StoreError, seal};
use crate::{Head, Storage};

const APPLICATION_ID: i32 = i32::from_be_bytes(*b"Halt");
const INSERT_TEXT: &str = "INSERT INTO texts VALUES (NULL, ?1, ?2, ?3, ?4, ?5)";

impl From<rusqlite::Error> for StoreError {
    fn from(error: rusqlite::Error) -> Self {
        match error.sqlite_error_code() {
            Some(ErrorCode::NotADatabase | ErrorCode::DatabaseCorrupt | ErrorCode::Unknown)
            | None => Self::Damaged(error.to_string()),
            Some(_) => Self::Sqlite(error),
        }
    }
}

#[derive(Debug)]
pub struct Sqlite {
    db: Connection,
    /// Present in a store that is being served.
    files: Option<Files>,
    /// Where its last append left the log.
    head: Head,
    /// Set while the write-ahead log may still hold text that has been erased.
    scrub_at: Option<Instant>,
    /// Whether a commit waits for the disk.
    is_syncing: bool,
}

impl Sqlite {
    /// Lays out a new store in an empty file.
    pub fn create(path: &Path) -> Result<Self> {
        let db = connect(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
        db.execute_batch(include_str!("schema.sql"))?;
        db.pragma_update(None, "application_id", APPLICATION_ID)?;
        db.pragma_update(None, "user_version", FORMAT)?;
        Self::configure(db)
    }

    /// Writes nothing to a file that is not a store of a known format.
    pub fn open(path: &Path) -> Result<Self> {
        let db = connect(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
        let header = |name| db.pragma_query_value(None, name, |row| row.get::<_, i64>(0));
        match (header("application_id")? == i64::from(APPLICATION_ID), header("user_version")?) {
            (true, FORMAT) => Self::configure(db),
            (true, format) if format > FORMAT => Err(StoreError::Newer(format)),
            _ => Err(StoreError::Damaged("the file is empty, or not a Haltgate store".to_owned())),
        }
    }

    /// [`Self::open`], and from then on it watches its files, and keeps room for stops.
    pub fn serve(path: &Path) -> Result<Self> {
        Files::check_pairing(path)?;
        let store = Self::open(path)?;
        Ok(Self { files: Some(Files::watch(path, &store.db)?), ..store })
    }

    /// Completes a copy of the file `from`, if that is a store which was not closed.
    pub(crate) fn copy_wal(from: &Path, to: &Path) -> Result<()> {
        Files::copy_wal(from, to)
    }

    /// Copies the store at `from`, as it was at one instant, into an empty file. Writes go on.
    pub fn copy(from: &Path, to: &Path) -> Result<()> {
        let db = connect(from, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
        db.execute("VACUUM INTO CAST(?1 AS TEXT)", [to.as_os_str().as_encoded_bytes()])?;
        Ok(())
    }

    /// Returns whether a reader kept it from finishing.
    fn empty_wal(&self) -> rusqlite::Result<bool> {
        self.db.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |row| row.get(0))
    }

    /// Another program may checkpoint the write-ahead log, which changes nothing that it holds. Only a
    /// new connection can tell that from a rollback.
    fn check_files(&mut self) -> Result<()> {
        if !self.files.as_mut().map_or(Ok(true), Files::is_wal_unchanged)? {
            let head = self.head;
            self.reopen()?;
            self.head = head;
            check_head(&self.db, head)?;
        }
        Ok(())
    }

    fn note_write(&mut self) -> Result<()> {
        self.files.as_mut().map_or(Ok(()), |files| files.note_write(&self.db))
    }

    /// Unless it is synced, it outlives the process, and only the next sync makes it outlive the
    /// machine. That is enough for what the log can replace, or a repeated write can find out again.
    fn begin(&mut self, is_synced: bool) -> Result<Transaction<'_>> {
        self.check_files()?;
        if self.is_syncing != is_synced {
            self.db.pragma_update(
                None,
                "synchronous",
                if is_synced { "FULL" } else { "NORMAL" },
            )?;
            self.is_syncing = is_synced;
        }
        Ok(self.db.transaction()?)
    }

    fn configure(db: Connection) -> Result<Self> {
        db.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA secure_delete = ON;")?;
        // The last run may have died between an erasure and its scrub.
        Ok(Self {
            db,
            files: None,
            head: Head::default(),
            scrub_at: Some(Instant::now()),
            is_syncing: true,
        })
    }

    fn first_after(&self, revision: u64) -> Result<Option<Sealed>> {
        let next = "SELECT revision, body, hash FROM log WHERE revision > ?1 AND body != '' ORDER BY revision LIMIT 1";
        let found = self.db.prepare_cached(next)?.query_row([clamp(revision)], |row| {
            Ok(Sealed {
                revision: row.get(0)?,
                body: row.get(1)?,
                hash: Digest(row.get(2)?),
                texts: BTreeMap::new(),
            })
        });
        let Some(mut sealed) = found.optional()? else { return Ok(None) };
        let mut query =
            self.db.prepare_cached("SELECT slot, text FROM texts WHERE revision = ?1")?;
        let texts = query.query_map([sealed.revision], |row| Ok((row.get(0)?, row.get(1)?)))?;
        sealed.texts = texts.collect::<rusqlite::Result<_>>()?;
        sealed.texts.retain(|_, text| !is_erased(text));
        Ok(Some(sealed))
    }

    fn approval_text(&self, id: ApprovalId, revision: u64) -> Result<Option<Vec<u8>>> {
        let mut query = self
            .db
            .prepare_cached("SELECT text FROM texts WHERE revision = ?1 AND approval = ?2")?;
        let text = query.query_row(params![revision, id.0.cast_signed()], |row| row.get(0));
        Ok(text.optional()?.filter(|text: &Vec<u8>| !is_erased(text)))
    }

    /// Every grant's details as of that revision.
    fn details(&self, revision: u64) -> Result<HashMap<GrantId, Details>> {
        let mut query = self.db.prepare(
            "SELECT grant_id, text FROM texts INDEXED BY texts_by_grant
             WHERE grant_id IS NOT NULL AND approval IS NULL AND revision <= ?1
             ORDER BY grant_id, revision",
        )?;
        let (mut rows, mut all) = (query.query([revision])?, HashMap::<_, Details>::new());
        while let Some(row) = rows.next()? {
            let (grant, text): (i64, Vec<u8>) = (row.get(0)?, row.get(1)?);
            if !is_erased(&text) {
                all.entry(GrantId(grant.cast_unsigned())).or_default().merge(seal::unsalt(&text)?);
            }
        }
        Ok(all)
    }
}

fn connect(path: &Path, flags: OpenFlags) -> Result<Connection> {
    let db = Connection::open_with_flags(path, flags | OpenFlags::SQLITE_OPEN_NO_MUTEX)?;
    // Waiting on another program's lock would only delay heartbeats.
    db.busy_timeout(Duration::from_millis(10))?;
    // A store that is dropped has failed or been refused, and its files are left as they are.
    db.set_db_config(SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    Ok(db)
}

fn check_head(db: &Connection, head: Head) -> Result<()> {
    let last = "SELECT revision, hash FROM log ORDER BY revision DESC LIMIT 1";
    let found =
        db.prepare_cached(last)?.query_row([], |row| Ok((row.get(0)?, Digest(row.get(1)?))));
    if found.optional()?.unwrap_or_default() != head {
        return Err(StoreError::Damaged("another program has changed the log".to_owned()));
    }
    Ok(())
}

fn insert(transaction: &Transaction<'_>, entry: &Entry, sealed: &Sealed) -> Result<()> {
    (transaction.prepare_cached("INSERT INTO log VALUES (?1, ?2, ?3)")?).execute(params![
        sealed.revision,
        sealed.body,
        sealed.hash.0
    ])?;
    let grant_of =
        |index: usize| entry.changes.get(index)?.event.grant().map(|id| id.0.cast_signed());
    for (&slot, text) in &sealed.texts {
        let index = slot.checked_sub(seal::NOTE_SLOT + 1);
        let approval = index.and_then(|index| entry.changes.get(index)?.event.approval());
        let (grant, approval) = (index.and_then(grant_of), approval.map(|id| id.0.cast_signed()));
        let id = (transaction.prepare_cached(INSERT_TEXT)?).insert(params![
            sealed.revision,
            slot,
            grant,
            approval,
            text
        ])?;
        if slot == seal::NOTE_SLOT {
            for subject in (0..entry.changes.len()).filter_map(grant_of) {
                (transaction
                    .prepare_cached("INSERT OR IGNORE INTO note_subjects VALUES (?1, ?2)")?)
                .execute([subject, id])?;
            }
        }
    }
    Ok(())
}

/// Overwrites the text of each grant that the entry erases, and says whether there was any.
fn erase(transaction: &Transaction<'_>, entry: &Entry) -> Result<bool> {
    let mut any = false;
    for change in &entry.changes {
        if let Some(grant) = change.event.erases() {
            let mut overwrite = transaction.prepare_cached(
                "UPDATE texts SET text = zeroblob(length(text))
                 WHERE grant_id = ?1 OR id IN (SELECT text_id FROM note_subjects WHERE grant_id = ?1)",
            )?;
            overwrite.execute([grant.0.cast_signed()])?;
            any = true;
        }
    }
    Ok(any)
}

fn is_erased(text: &[u8]) -> bool {
    text.iter().all(|byte| *byte == 0)
}

/// A revision from outside can exceed SQLite's integers, and then matches nothing.
fn clamp(revision: u64) -> i64 {
    revision.try_into().unwrap_or(i64::MAX)
}
