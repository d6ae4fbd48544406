//! The files of a store that is being served: that nobody has replaced them, and that they have
//! room for stops.
//!
//! A commit writes only to the write-ahead log, and succeeds even if the checkpoint after it finds
//! the disk full. So the reserve is room allocated past that log's end, where no other program can
//! take it. SQLite ignores what follows the last valid frame.

use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use plane::Room;
use rusqlite::Connection;

use super::readers::Readers;
use crate::{Folder, Result, StoreError};

/// Twice this is allocated. That holds the log between two checkpoints, and needs no larger index.
const RESERVE_BYTES: u64 = 8_000_000;
/// The write-ahead log is moved into the database once it is this long.
const CHECKPOINT_BYTES: u64 = 4 << 20;
const REWRITE_BYTES: usize = 256 << 10;
/// These three are from SQLite's file format.
const WAL_HEADER_BYTES: u64 = 32;
const FRAME_HEADER_BYTES: usize = 24;
const WRITE_VERSION_AT: usize = 18;

#[derive(Debug)]
pub(super) struct Files {
    pub(super) database: PathBuf,
    pub(super) readers: Arc<Readers>,
    /// As last seen. The database only ever grows.
    seen: Metadata,
    wal: File,
    frame_bytes: u64,
    /// How far the write-ahead log is in use, and how far it is allocated.
    used: u64,
    allocated: u64,
    /// Its checksum covers every frame before it.
    last_frame: Option<[u8; FRAME_HEADER_BYTES]>,
    /// Set once a write could not be accounted for.
    is_suspect: bool,
}

impl Files {
    /// Refuses a backup that lies beside another store's write-ahead log, which SQLite would replay
    /// into it. Call only while this process has the database closed, or it would lose its locks.
    pub(super) fn check_pairing(database: &Path) -> Result<()> {
        let is_foreign = has_wal(database) && !may_have_a_wal(database)?;
        if is_foreign { Err(StoreError::Replaced) } else { Ok(()) }
    }

    /// A store that was not closed has its last writes in its write-ahead log, so a copy needs that too.
    pub(super) fn copy_wal(from: &Path, to: &Path) -> Result<()> {
        if has_wal(from) && may_have_a_wal(from)? {
            fs::copy(wal_of(from), wal_of(to))?;
        }
        Ok(())
    }

    /// `db` has that database open.
    pub(super) fn watch(database: &Path, db: &Connection, readers: Arc<Readers>) -> Result<Self> {
        // The first read creates the write-ahead log.
        let page_bytes: u64 =
            db.query_row("SELECT page_size FROM pragma_page_size, sqlite_schema", [], |it| {
                it.get(0)
            })?;
        let mut files = Self {
            database: database.to_owned(),
            readers,
            seen: fs::metadata(database)?,
            wal: File::options().read(true).write(true).open(wal_of(database))?,
            frame_bytes: FRAME_HEADER_BYTES as u64 + page_bytes,
            used: 0,
            allocated: 0,
            last_frame: None,
            is_suspect: false,
        };
        files.note_write(db).map(|()| files)
    }

    /// Whether the write-ahead log is as this process left it. Call before each use of the store.
    pub(super) fn is_wal_unchanged(&mut self) -> Result<bool> {
        self.check_database()?;
        let wal = self.wal.metadata()?;
        let is_in_place = fs::metadata(wal_of(&self.database)).is_ok_and(|it| is_same(&it, &wal));
        Ok(is_in_place && !self.is_suspect && self.read_last_frame() == self.last_frame)
    }

    /// A file that is missing may come back, so that is only an outage.
    pub(super) fn check_database(&mut self) -> Result<()> {
        let found = fs::metadata(&self.database)?;
        if !is_same(&found, &self.seen) || found.len() < self.seen.len() {
            return Err(StoreError::Replaced);
        }
        self.seen = found;
        Ok(())
    }

    /// Call after each write, and acknowledge it only if this succeeds.
    pub(super) fn note_write(&mut self, db: &Connection) -> Result<()> {
        let noted = self.measure(db);
        self.is_suspect |= noted.is_err();
        noted
    }

    pub(super) fn seen(&self) -> Metadata {
        self.seen.clone()
    }

    pub(super) fn is_checkpoint_due(&self) -> bool {
        self.used >= CHECKPOINT_BYTES
    }

    pub(super) fn is_wal_empty(&self) -> bool {
        self.used == WAL_HEADER_BYTES
    }

    /// Writes every frame over itself, and syncs. It takes no new room. Call with the write lock.
    pub(super) fn rewrite_wal(&self) -> io::Result<()> {
        let (mut buffer, mut at) = (vec![0; REWRITE_BYTES], 0);
        while at < self.used
            && let length @ 1.. = self.wal.read_at(&mut buffer, at)?
        {
            self.wal.write_all_at(&buffer[..length], at)?;
            at += length as u64;
        }
        self.wal.sync_data()
    }

    /// Whether the disk has room beyond the reserve, which could then be given up and taken again.
    pub(super) fn has_spare_room(&self) -> io::Result<bool> {
        let more = (self.wal.metadata()?.len() + self.frame_bytes).max(2 * RESERVE_BYTES);
        Ok(!allocate(&self.wal, more).is_err_and(|error| is_full(&error)))
    }

    /// Returns how much of the reserve is there. A file system that cannot keep one counts as roomy.
    pub(super) fn keep_reserve(&mut self) -> Room {
        if self.allocated < self.used + RESERVE_BYTES {
            let wanted = self.used + 2 * RESERVE_BYTES;
            if !allocate(&self.wal, wanted).is_err_and(|error| is_full(&error)) {
                self.allocated = wanted;
            }
        }
        match self.allocated.saturating_sub(self.used) {
            RESERVE_BYTES.. => Room::Plenty,
            left if left >= RESERVE_BYTES / 2 => Room::StopsAndDeadlines,
            _ => Room::Stops,
        }
    }

    fn measure(&mut self, db: &Connection) -> Result<()> {
        let frames: u64 = db.query_row("PRAGMA wal_checkpoint(NOOP)", [], |row| row.get(1))?;
        self.used = WAL_HEADER_BYTES + frames * self.frame_bytes;
        (self.allocated, self.last_frame) = (self.wal.metadata()?.len(), self.read_last_frame());
        self.keep_reserve();
        let changed =
            || StoreError::Damaged("another program has changed its write-ahead log".into());
        self.is_wal_unchanged()?.then_some(()).ok_or_else(changed)
    }

    fn read_last_frame(&self) -> Option<[u8; FRAME_HEADER_BYTES]> {
        let (at, mut header) = (self.used.checked_sub(self.frame_bytes)?, [0; FRAME_HEADER_BYTES]);
        self.wal.read_exact_at(&mut header, at).ok().map(|()| header)
    }
}

fn wal_of(database: &Path) -> PathBuf {
    Folder::beside(database, "-wal")
}

fn has_wal(database: &Path) -> bool {
    fs::metadata(wal_of(database)).is_ok_and(|wal| wal.len() > 0)
}

/// A backup has never had one.
fn may_have_a_wal(database: &Path) -> io::Result<bool> {
    let mut header = Vec::new();
    File::open(database)?.take(WRITE_VERSION_AT as u64 + 1).read_to_end(&mut header)?;
    Ok(header.get(WRITE_VERSION_AT) != Some(&1))
}

fn is_full(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

pub(super) fn is_same(one: &Metadata, other: &Metadata) -> bool {
    (one.dev(), one.ino()) == (other.dev(), other.ino())
}

/// Through the C library, like SQLite's own writes, so that a test can stand in for the disk.
#[allow(unsafe_code)]
fn allocate(file: &File, bytes: u64) -> io::Result<()> {
    let bytes = bytes.try_into().map_err(|_| io::ErrorKind::FileTooLarge)?;
    // SAFETY: the call takes no pointer, and `file` keeps the descriptor open throughout.
    match unsafe { libc::posix_fallocate(file.as_raw_fd(), 0, bytes) } {
        0 => Ok(()),
        code => Err(io::Error::from_raw_os_error(code)),
    }
}
