//! The durable log, its snapshot and the receipts: on SQLite, or on etcd for several replicas.

#[cfg(test)]
mod conformance;
#[cfg(feature = "etcd")]
mod erasure;
#[cfg(feature = "etcd")]
pub(crate) mod etcd;
mod etcd_options;
mod folder;
mod known_head;
mod lineage;
mod seal;
mod sqlite;
mod storage;

use std::io;
use std::path::{Path, PathBuf};

pub use self::etcd_options::{EtcdLogin, EtcdOptions};
pub(crate) use self::folder::Folder;
pub(crate) use self::known_head::KnownHead;
pub(crate) use self::lineage::Lineage;
pub(crate) use self::seal::Sealed;
pub(crate) use self::sqlite::Store;
pub(crate) use self::storage::{Appended, News, Storage};
use crate::ledger::Digest;

const FORMAT: i64 = 1;
/// One read of the log stops at whichever comes first, so that it cannot delay a heartbeat.
const PAGE_ENTRIES: u64 = 256;
const PAGE_BYTES: usize = 128 << 10;

#[derive(Debug, thiserror::Error)]
pub(crate) enum StoreError {
    #[error("{0}")]
    Damaged(String),
    #[error("it has gone back to an older store, which lacks revision {0} and may lack stops")]
    WentBack(u64),
    #[error("its file was replaced while it was in use, so stops may be missing")]
    Replaced,
    #[error("its format is {0}, and this version of Haltgate reads up to {FORMAT}")]
    Newer(i64),
    #[error(transparent)]
    Sqlite(rusqlite::Error),
    #[cfg(feature = "etcd")]
    #[error("{0}")]
    Etcd(String),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl StoreError {
    /// Whether it takes a person to mend it, unlike an outage.
    pub(crate) fn is_damage(&self) -> bool {
        matches!(self, Self::Damaged(_) | Self::WentBack(_) | Self::Replaced)
    }
}

impl From<serde_json::Error> for StoreError {
    fn from(error: serde_json::Error) -> Self {
        Self::Damaged(format!("a row cannot be read: {error}"))
    }
}

type Result<T, E = StoreError> = std::result::Result<T, E>;

/// The log's last revision, and the chain's hash there.
pub(crate) type Head = (u64, Digest);

/// Where a store is, for reading it beside the driver.
#[derive(Debug)]
pub(crate) enum Location {
    Sqlite(PathBuf),
    #[cfg(feature = "etcd")]
    Etcd(Box<EtcdOptions>),
}

impl Location {
    /// Copies the store, as it was at one instant, into an empty file. Writes go on.
    pub(crate) fn back_up(&self, to: &Path) -> Result<()> {
        match self {
            Self::Sqlite(path) => Store::copy(path, to),
            #[cfg(feature = "etcd")]
            Self::Etcd(options) => etcd::back_up(options, to),
        }
    }
}
