//! The store on SQLite. [`Sqlite`] is one connection, which does each thing when it is asked.
//! [`ServedSqlite`] shares one between the driver and a thread that writes aside.

mod append;
mod copy;
mod evicted;
mod fair_mutex;
mod files;
mod load;
mod log;
mod marks;
mod prune;
mod readers;
mod served;
mod snapshot;
#[cfg(test)]
mod tests;
mod texts;
mod upkeep;
mod usage;
mod wal;

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ledger::{GrantId, Ledger};
use plane::Room;
use rusqlite::config::DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE;
use rusqlite::{Connection, ErrorCode, OpenFlags, Transaction, TransactionBehavior};

use self::files::Files;
use self::readers::Readers;
pub use self::served::ServedSqlite;
use self::snapshot::Progress;
use crate::{FORMAT, Position, Result, StoreError};

const APPLICATION_ID: i32 = i32::from_be_bytes(*b"Halt");
/// How long an append waits for another program's lock.
const LOCK_TIMEOUT: Duration = Duration::from_secs(10);
/// One transaction aside stops at about whichever comes first, since an append may be waiting for it.
const STEP_ROWS: usize = 256;
const STEP_BYTES: usize = 512 << 10;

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
    /// Where its own writes have left the store. Files that lack either have been rolled back.
    position: Position,
    progress: Option<Progress>,
    /// Whether its last append succeeded. Until one has, the store may yet be refused, and nothing is
    /// written aside.
    is_accepted: bool,
    /// False while a sync of the write-ahead log may have failed, in this run or the last.
    is_wal_durable: bool,
    /// Set while the write-ahead log may still hold text that has been erased.
    scrub_at: Option<Instant>,
    /// Whether a commit waits for the disk.
    is_syncing: bool,
}

/// Whose transaction it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Writer {
    /// Synced, and waits for another program's lock.
    Append,
    /// It outlives the process, and only the next sync makes it outlive the machine. That is enough
    /// for what the log can replace. It waits for no lock, since the driver would wait behind it.
    Aside,
}

impl Sqlite {
    /// Lays out a new store in an empty file.
    pub fn create(path: &Path) -> Result<Self> {
        let db = connect(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
        let transaction = db.unchecked_transaction()?;
        db.execute_batch(include_str!("schema.sql"))?;
        db.pragma_update(None, "application_id", APPLICATION_ID)?;
        migrate(&db)?;
        transaction.commit()?;
        Self::configure(db)
    }

    /// Migrates a store of format 1. Writes nothing to a file that is not a store of a known format.
    pub fn open(path: &Path) -> Result<Self> {
        let db = connect(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
        let format = format_of(&db)?;
        let mut store = Self::configure(db)?;
        if format < FORMAT {
            store.write(Writer::Append, migrate)?;
            tracing::info!(?path, "migrated the store from format {format} to {FORMAT}");
        }
        Ok(store)
    }

    /// The ledger of a store, which keeps its format.
    pub fn peek(path: &Path) -> Result<Ledger> {
        let db = connect(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
        let _never_committed = db.unchecked_transaction()?;
        if format_of(&db)? < FORMAT {
            migrate(&db)?;
        }
        Ok(load::load(&db)?.ledger)
    }

    /// Completes a copy of the file `from`, if that is a store which was not closed.
    pub fn copy_wal(from: &Path, to: &Path) -> Result<()> {
        Files::copy_wal(from, to)
    }

    /// Copies the store at `from`, as it was at one instant, into an empty file. Writes go on.
    pub fn copy(from: &Path, to: &Path) -> Result<()> {
        let db = connect(from, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
        db.execute("VACUUM INTO CAST(?1 AS TEXT)", [to.as_os_str().as_encoded_bytes()])?;
        Ok(())
    }

    /// Leaves the whole store in its one file.
    pub fn close(mut self) -> Result<()> {
        self.prepare_to_close()?;
        self.db.close().map_err(|(_, error)| error.into())
    }

    /// [`Self::open`], and from then on it watches its files, and keeps room for stops. No connection
    /// of `readers` may be open.
    fn serve(path: &Path, readers: &Arc<Readers>) -> Result<Self> {
        Files::check_pairing(path)?;
        let store = Self::open(path)?;
        // SQLite's own checkpoints hide a sync that fails.
        store.db.pragma_update(None, "wal_autocheckpoint", 0)?;
        let files = Files::watch(path, &store.db, Arc::clone(readers))?;
        // The last run may have died after a failed sync, or between an erasure and its scrub.
        let is_clean = files.is_wal_empty();
        let scrub_at = Some(Instant::now());
        Ok(Self { files: Some(files), is_wal_durable: is_clean, scrub_at, ..store })
    }

    fn reopen(&mut self) -> Result<()> {
        self.is_accepted = false;
        let Some(files) = &mut self.files else { return Ok(()) };
        let (path, readers) = (files.database.clone(), Arc::clone(&files.readers));
        // All are closed first, since the connections of one process share their index of the log.
        let mut pool = readers.close();
        files.check_database()?;
        self.db = Connection::open_in_memory()?;
        *self = Self::serve(&path, &readers)?;
        *pool = self.files.as_ref().map(Files::seen);
        Ok(())
    }

    /// Another program may checkpoint the write-ahead log, which changes nothing that it holds. Only a
    /// new connection can tell that from a rollback.
    fn check_files(&mut self) -> Result<()> {
        if !self.is_wal_unchanged()? {
            let (position, progress) = (self.position, self.progress);
            self.reopen()?;
            (self.position, self.progress) = (position, progress);
            log::check_position(&self.db, position)?;
            let found = Progress::read(&self.db)?;
            if progress.is_some_and(|progress| progress != found) {
                return Err(StoreError::Damaged("another program has changed the snapshot".into()));
            }
        }
        Ok(())
    }

    fn is_wal_unchanged(&mut self) -> Result<bool> {
        self.files.as_mut().map_or(Ok(true), Files::is_wal_unchanged)
    }

    fn room(&mut self) -> Room {
        self.files.as_mut().map_or(Room::Plenty, Files::keep_reserve)
    }

    /// Runs `work` in one transaction. One that fails may still have been committed.
    fn write<T>(&mut self, by: Writer, work: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
        self.make_wal_durable(by)?;
        let is_synced = by == Writer::Append;
        if self.is_syncing != is_synced {
            let level = if is_synced { "FULL" } else { "NORMAL" };
            self.db.pragma_update(None, "synchronous", level)?;
            self.is_syncing = is_synced;
        }
        let transaction = lock(&self.db, by)?;
        let outcome = work(&transaction)?;
        transaction.commit().inspect_err(|error| self.is_wal_durable &= wal::is_full(error))?;
        self.note_write()?;
        self.checkpoint_if_due();
        Ok(outcome)
    }

    fn note_write(&mut self) -> Result<()> {
        self.files.as_mut().map_or(Ok(()), |files| files.note_write(&self.db))
    }

    fn prepare_to_close(&mut self) -> Result<()> {
        self.check_files()?;
        self.make_wal_durable(Writer::Append)?;
        self.empty_wal()?;
        if let Some(files) = &self.files {
            drop(files.readers.close());
        }
        self.db.set_db_config(SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, false)?;
        Ok(())
    }

    fn configure(db: Connection) -> Result<Self> {
        // FAST leaves freed pages as they are. No text is ever on one: see `texts` in `schema.sql`.
        db.execute_batch(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;
             PRAGMA secure_delete = FAST;",
        )?;
        Ok(Self {
            db,
            files: None,
            position: Position::default(),
            progress: None,
            is_accepted: false,
            is_wal_durable: true,
            scrub_at: None,
            is_syncing: true,
        })
    }
}

fn connect(path: &Path, flags: OpenFlags) -> Result<Connection> {
    let db = Connection::open_with_flags(path, flags | OpenFlags::SQLITE_OPEN_NO_MUTEX)?;
    db.busy_timeout(LOCK_TIMEOUT)?;
    db.set_prepared_statement_cache_capacity(64);
    // A store that is dropped has failed or been refused, and its files are left as they are.
    db.set_db_config(SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    Ok(db)
}

/// Takes the write lock.
fn lock(db: &Connection, by: Writer) -> rusqlite::Result<Transaction<'_>> {
    let timeout = if by == Writer::Append { LOCK_TIMEOUT } else { Duration::ZERO };
    waiting(db, timeout, || Transaction::new_unchecked(db, TransactionBehavior::Immediate))
}

/// Runs `work` with that time-out for other programs' locks.
fn waiting<T>(
    db: &Connection,
    timeout: Duration,
    work: impl FnOnce() -> rusqlite::Result<T>,
) -> rusqlite::Result<T> {
    db.busy_timeout(timeout)?;
    let outcome = work();
    db.busy_timeout(LOCK_TIMEOUT)?;
    outcome
}

fn format_of(db: &Connection) -> Result<i64> {
    let header = |name| db.pragma_query_value(None, name, |row| row.get::<_, i64>(0));
    match (header("application_id")? == i64::from(APPLICATION_ID), header("user_version")?) {
        (true, format @ 1..=FORMAT) => Ok(format),
        (true, format) if format > FORMAT => Err(StoreError::Newer(format)),
        _ => Err(StoreError::Damaged("the file is empty, or not a Haltgate store".to_owned())),
    }
}

/// From format 1. Call in a transaction.
fn migrate(db: &Connection) -> Result<()> {
    db.execute_batch(include_str!("schema_2.sql"))?;
    marks::INDEXED_AFTER.set(db, &log::position(db)?.head.0)?;
    marks::CLEARED.set(db, &log::start(db)?.0)?;
    Ok(db.pragma_update(None, "user_version", FORMAT)?)
}

/// A revision from outside can exceed SQLite's integers, and then matches nothing.
fn clamp(number: u64) -> i64 {
    number.try_into().unwrap_or(i64::MAX)
}

fn pack(ids: &[GrantId]) -> Vec<u8> {
    ids.iter().flat_map(|id| id.0.to_be_bytes()).collect()
}

fn unpack(bytes: &[u8]) -> impl Iterator<Item = GrantId> {
    bytes.as_chunks().0.iter().map(|id| GrantId(u64::from_be_bytes(*id)))
}

/// Of the keys that `query` gives, each with its row's size, the last that one step should reach.
fn end_of_step(db: &Connection, query: &str, bound: u64) -> Result<Option<u64>> {
    let mut query = db.prepare_cached(query)?;
    let (mut rows, mut last, mut count, mut bytes) = (query.query([bound])?, None, 0, 0);
    while count < STEP_ROWS
        && bytes < STEP_BYTES
        && let Some(row) = rows.next()?
    {
        (last, count, bytes) = (Some(row.get(0)?), count + 1, bytes + row.get::<_, usize>(1)?);
    }
    Ok(last)
}
