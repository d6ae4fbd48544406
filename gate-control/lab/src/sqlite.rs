//! A running control plane's data folder, as another program on its machine sees it.

use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use rusqlite::{Connection, OpenFlags};

/// The store's file, in the data folder.
pub(crate) const FILE: &str = "haltgate.db";
/// How long to wait for a gap between the control plane's own writes.
const LOCK_TIMEOUT: Duration = Duration::from_secs(20);

/// SQLite's write lock on the store. Every append is stalled until this is dropped.
#[derive(Debug)]
pub struct WriteLock {
    _connection: Connection,
}

impl WriteLock {
    pub fn take(data: &Path) -> io::Result<Self> {
        let take = || {
            let connection = open(&data.join(FILE), OpenFlags::SQLITE_OPEN_READ_WRITE)?;
            connection.execute_batch("BEGIN IMMEDIATE")?;
            Ok(Self { _connection: connection })
        };
        take().map_err(|error: rusqlite::Error| {
            io::Error::other(format!("cannot lock the store: {error}"))
        })
    }
}

/// What the folder would hold after a checkpoint. A write-ahead log is allocated ahead and
/// reused, so the sizes of the files would hide growth at first, and then show it all at once.
pub(crate) fn stored_bytes(data: &Path) -> io::Result<u64> {
    let pages = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size";
    let size = |entry: io::Result<fs::DirEntry>| {
        let path = entry?.path();
        match path.extension().and_then(|it| it.to_str()) {
            Some("db") => open(&path, OpenFlags::SQLITE_OPEN_READ_ONLY)
                .and_then(|connection| connection.query_row(pages, [], |row| row.get(0)))
                .map_err(|error| io::Error::other(format!("cannot read the store: {error}"))),
            Some("db-wal" | "db-shm") => Ok(0),
            // A temporary file may be gone by now.
            _ => Ok(fs::metadata(path).map_or(0, |it| it.len())),
        }
    };
    fs::read_dir(data)?.map(size).sum()
}

fn open(path: &Path, flags: OpenFlags) -> rusqlite::Result<Connection> {
    let connection = Connection::open_with_flags(path, flags)?;
    connection.busy_timeout(LOCK_TIMEOUT)?;
    Ok(connection)
}
