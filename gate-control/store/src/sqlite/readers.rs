//! Read-only connections for every thread but the driver's, so that no read waits for a write.

use std::fs::{self, Metadata};
use std::io;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError, RwLock, RwLockWriteGuard};

use rusqlite::{Connection, OpenFlags};

use super::log::Connected;
use super::{connect, files};
use crate::unsaved::UnsavedReceipts;
use crate::{Result, StoreError};

const MOST_IDLE: usize = 4;

#[derive(Debug)]
pub(super) struct Readers {
    path: PathBuf,
    /// The file that is being served, if any is. Each read holds this lock.
    served: RwLock<Option<Metadata>>,
    idle: Mutex<Vec<Connection>>,
    unsaved: UnsavedReceipts,
}

impl Readers {
    /// Reads fail until a file is put in what [`Self::close`] returns.
    pub(super) fn new(path: PathBuf, unsaved: UnsavedReceipts) -> Self {
        Self { path, served: RwLock::default(), idle: Mutex::default(), unsaved }
    }

    /// Waits for the reads under way, and holds back the rest.
    pub(super) fn pause(&self) -> RwLockWriteGuard<'_, Option<Metadata>> {
        self.served.write().unwrap_or_else(PoisonError::into_inner)
    }

    /// The same, and closes every connection.
    pub(super) fn close(&self) -> RwLockWriteGuard<'_, Option<Metadata>> {
        let mut served = self.pause();
        *served = None;
        self.idle().clear();
        served
    }

    fn idle(&self) -> MutexGuard<'_, Vec<Connection>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Connected for Readers {
    fn with_connection<T>(&self, work: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
        let served = self.served.read().unwrap_or_else(PoisonError::into_inner);
        let file = served.as_ref().ok_or_else(|| io::Error::other("the store is not open"))?;
        let idle = self.idle().pop();
        let db = match idle {
            Some(db) => db,
            // SQLite would pair another file with this one's write-ahead log.
            None if !files::is_same(&fs::metadata(&self.path)?, file) => {
                return Err(StoreError::Replaced);
            }
            None => connect(&self.path, OpenFlags::SQLITE_OPEN_READ_ONLY)?,
        };
        let outcome = work(&db)?;
        let mut idle = self.idle();
        if idle.len() < MOST_IDLE {
            idle.push(db);
        }
        Ok(outcome)
    }

    fn unsaved(&self) -> Option<&UnsavedReceipts> {
        Some(&self.unsaved)
    }
}
