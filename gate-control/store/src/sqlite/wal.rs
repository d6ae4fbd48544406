//! Checkpoints: to keep the write-ahead log short, to leave it after a failed sync, and to rid it of
//! erased text.

use std::time::{Duration, Instant};

use plane::Room;
use rusqlite::ErrorCode;

use super::{Files, Sqlite, Writer, lock, waiting};
use crate::Result;

/// A backup or another program may read for minutes, so a checkpoint hardly waits.
const READER_TIMEOUT: Duration = Duration::from_millis(10);
/// A scrub that finds the disk full has rewritten much of the database, so it is not soon repeated.
pub(super) const SCRUB_DELAY: Duration = Duration::from_secs(10);

impl Sqlite {
    /// After a failed sync, Linux may show frames that it will never write, and a loss of power would
    /// then cut the log there, with all that was appended later. So they are written again, which a full
    /// disk allows, and the log begins afresh, which keeps its room.
    pub(super) fn make_wal_durable(&mut self, by: Writer) -> Result<()> {
        if let Some(files) = self.files.as_ref().filter(|_| !self.is_wal_durable) {
            let locked = lock(&self.db, by)?;
            files.rewrite_wal()?;
            drop(locked);
            self.is_wal_durable = true;
            self.checkpoint("RESTART").map(drop).or_else(unless_full)?;
        }
        Ok(())
    }

    /// A failure costs the commit before it nothing.
    pub(super) fn checkpoint_if_due(&mut self) {
        if self.files.as_ref().is_some_and(Files::is_checkpoint_due)
            && let Err(error) = self.checkpoint("PASSIVE")
        {
            tracing::debug!(%error, "cannot checkpoint the write-ahead log");
        }
    }

    /// Empties the write-ahead log if it may hold erased text. A reader or a full disk defers that.
    pub(super) fn scrub(&mut self) -> Result<()> {
        if self.scrub_at.is_none() || self.room() != Room::Plenty {
            return Ok(());
        }
        self.scrub_at = Some(Instant::now() + SCRUB_DELAY);
        match self.empty_wal() {
            Ok(is_blocked) => self.scrub_at = is_blocked.then(Instant::now),
            Err(error) => unless_full(error)?,
        }
        self.note_write()
    }

    /// Emptying the log gives up the reserve for a moment, so this waits until that is no risk.
    pub(super) fn retry_scrub(&mut self) -> Result<()> {
        if self.scrub_at.is_some_and(|at| at <= Instant::now())
            && self.files.as_ref().map_or(Ok(true), Files::has_spare_room)?
        {
            self.make_wal_durable(Writer::Aside)?;
            self.scrub()?;
        }
        Ok(())
    }

    /// Returns whether another program kept it from finishing.
    pub(super) fn empty_wal(&mut self) -> rusqlite::Result<bool> {
        self.checkpoint("TRUNCATE")
    }

    fn checkpoint(&mut self, mode: &str) -> rusqlite::Result<bool> {
        // Reads that overlap could keep it from ever finishing.
        let _paused = self.files.as_ref().map(|files| files.readers.pause());
        let pragma = format!("PRAGMA wal_checkpoint({mode})");
        let run = || self.db.query_row(&pragma, [], |row| row.get(0));
        let outcome = waiting(&self.db, READER_TIMEOUT, run);
        self.is_wal_durable &= !outcome.as_ref().is_err_and(|error| !is_full(error));
        outcome
    }
}

/// A sync that fails is reported otherwise, whatever its cause.
pub(super) fn is_full(error: &rusqlite::Error) -> bool {
    error.sqlite_error_code() == Some(ErrorCode::DiskFull)
}

fn unless_full(error: rusqlite::Error) -> Result<()> {
    if is_full(&error) { Ok(()) } else { Err(error.into()) }
}
