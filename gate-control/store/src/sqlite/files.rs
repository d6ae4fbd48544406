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

use rusqlite::Connection;

use crate::{Folder, Result, StoreError};

/// Twice this is allocated. That holds the log between two checkpoints, and needs no larger index.
const RESERVE_BYTES: u64 = 8_000_000;
/// These three are from SQLite's file format.
const WAL_HEADER_BYTES: u64 = 32;
const FRAME_HEADER_BYTES: usize = 24;
const WRITE_VERSION_AT: usize = 18;

#[derive(Debug)]
pub(super) struct Files {
    pub(super) database: PathBuf,
    /// As last seen. The database only ever grows.
    seen: Metadata,
    wal: File,
    frame_bytes: u64,
    /// How far the write-ahead log is in use, and how far it is allocated.
    used: u64,
    allocated: u64,
    /// Its checksum covers every frame before it.
    last_frame: Option<[u8; FRAME_HEADER_BYTES]>,
}

impl Files {
    /// Refuses a backup that lies beside another store's write-ahead log, which SQLite would replay
    /// into it. Call only while this process has the database closed, or it would lose its locks.
    pub(super) fn check_pairing(database: &Path) -> Result<()> {
        let mut header = Vec::new();
        File::open(database)?.take(WRITE_VERSION_AT as u64 + 1).read_to_end(&mut header)?;
        let has_never_had_a_wal = header.get(WRITE_VERSION_AT) == Some(&1);
        let has_wal = fs::metadata(wal_of(database)).is_ok_and(|wal| wal.len() > 0);
        if has_never_had_a_wal && has_wal { Err(StoreError::Replaced) } else { Ok(()) }
    }

    /// `db` has that database open.
    pub(super) fn watch(database: &Path, db: &Connection) -> Result<Self> {
        // The first read creates the write-ahead log.
        let page_bytes: u64 =
            db.query_row("SELECT page_size FROM pragma_page_size, sqlite_schema", [], |it| {
                it.get(0)
            })?;
        let mut files = Self {
            database: database.to_owned(),
            seen: fs::metadata(database)?,
            wal: File::options().read(true).write(true).open(wal_of(database))?,
            frame_bytes: FRAME_HEADER_BYTES as u64 + page_bytes,
            used: 0,
            allocated: 0,
            last_frame: None,
        };
        files.note_write(db).map(|()| files)
    }

    /// Call before each use of the store.
    pub(super) fn check(&mut self) -> Result<()> {
        self.check_database()?;
        let is_in_place = look_again(&wal_of(&self.database), &self.wal.metadata()?)?.is_some();
        if !is_in_place || self.read_last_frame() != self.last_frame {
            let cause = "another program has changed its write-ahead log";
            return Err(StoreError::Damaged(cause.to_owned()));
        }
        Ok(())
    }

    pub(super) fn check_database(&mut self) -> Result<()> {
        let found = look_again(&self.database, &self.seen)?;
        self.seen = found.filter(|it| it.len() >= self.seen.len()).ok_or(StoreError::Replaced)?;
        Ok(())
    }

    /// Call after each write, and acknowledge it only if this succeeds.
    pub(super) fn note_write(&mut self, db: &Connection) -> Result<()> {
        let frames: u64 = db.query_row("PRAGMA wal_checkpoint(NOOP)", [], |row| row.get(1))?;
        self.used = WAL_HEADER_BYTES + frames * self.frame_bytes;
        (self.allocated, self.last_frame) = (self.wal.metadata()?.len(), self.read_last_frame());
        self.keep_reserve();
        self.check()
    }

    /// Returns whether the whole reserve is there. A file system that cannot keep one counts as so.
    pub(super) fn keep_reserve(&mut self) -> bool {
        if self.allocated < self.used + RESERVE_BYTES {
            let wanted = self.used + 2 * RESERVE_BYTES;
            match allocate(&self.wal, wanted).map_err(|error| error.kind()) {
                Err(io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded) => return false,
                _ => self.allocated = wanted,
            }
        }
        true
    }

    fn read_last_frame(&self) -> Option<[u8; FRAME_HEADER_BYTES]> {
        let (at, mut header) = (self.used.checked_sub(self.frame_bytes)?, [0; FRAME_HEADER_BYTES]);
        self.wal.read_exact_at(&mut header, at).ok().map(|()| header)
    }
}

fn wal_of(database: &Path) -> PathBuf {
    Folder::beside(database, "-wal")
}

/// The file at `path` as it is now, if it is still the `known` one.
fn look_again(path: &Path, known: &Metadata) -> io::Result<Option<Metadata>> {
    match fs::metadata(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        found => Ok(Some(found?).filter(|it| (it.dev(), it.ino()) == (known.dev(), known.ino()))),
    }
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
