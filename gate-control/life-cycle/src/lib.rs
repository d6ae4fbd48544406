//! A store's life: founded at the first start, opened at each later one, backed up and restored.

mod error;
#[cfg(feature = "etcd")]
mod join;
mod restore;
mod start;

use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

#[cfg(feature = "etcd")]
use etcd::Etcd;
use store::{
    EtcdOptions, Folder, KnownHead, Reader, Retention, ServedSqlite, Sqlite, StoreError, UsageRead,
    UsageVisitor,
};

pub use self::error::OpenError;
pub use self::restore::{Restored, restore, restore_to_etcd};
pub use self::start::lock;

/// Where a store is.
#[derive(Debug)]
pub enum Location {
    Sqlite(PathBuf, Retention),
    #[cfg(feature = "etcd")]
    Etcd(Box<EtcdOptions>),
}

#[derive(Debug)]
#[cfg_attr(feature = "etcd", allow(clippy::large_enum_variant, reason = "a process has one"))]
pub enum OpenStore {
    Sqlite(ServedSqlite),
    #[cfg(feature = "etcd")]
    Etcd(Etcd),
}

impl OpenStore {
    /// For any thread. Its reads never wait for the driver's.
    pub fn shared_reader(&self) -> Arc<dyn Reader + Send + Sync> {
        match self {
            Self::Sqlite(store) => store.shared_reader(),
            #[cfg(feature = "etcd")]
            Self::Etcd(store) => store.shared_reader(),
        }
    }
}

impl Location {
    /// Refuses options that could never work, before anything is locked or written.
    pub fn check(etcd: &EtcdOptions) -> Result<(), OpenError> {
        if !cfg!(feature = "etcd") {
            return Err(OpenError::BuiltWithoutEtcd);
        }
        etcd.check().map_err(OpenError::Etcd)
    }

    /// On etcd if there are options for it, and otherwise in the folder. On etcd, a limit that
    /// `retention` does not set is that of the options.
    pub fn new(
        folder: &Folder,
        etcd: Option<EtcdOptions>,
        retention: Retention,
    ) -> Result<Self, OpenError> {
        match etcd {
            #[cfg(feature = "etcd")]
            Some(mut etcd) => {
                etcd.audit_max_bytes = retention.max_bytes.unwrap_or(etcd.audit_max_bytes);
                etcd.audit_max_age = retention.max_age.or(etcd.audit_max_age);
                Ok(Self::Etcd(Box::new(etcd)))
            }
            #[cfg(not(feature = "etcd"))]
            Some(_) => Err(OpenError::BuiltWithoutEtcd),
            None => Ok(Self::Sqlite(folder.store(), retention)),
        }
    }

    /// Opens the store for serving, and founds it at the first start.
    pub fn open(&self, folder: &Folder) -> Result<(OpenStore, KnownHead), OpenError> {
        match self {
            Self::Sqlite(_, retention) => {
                start::open(folder, *retention).map(|(it, known)| (OpenStore::Sqlite(it), known))
            }
            #[cfg(feature = "etcd")]
            Self::Etcd(etcd) => {
                join::join(folder, etcd).map(|(it, known)| (OpenStore::Etcd(it), known))
            }
        }
    }

    /// What to tell an operator of this failure at a start.
    pub fn unusable(&self, error: StoreError) -> OpenError {
        match self {
            Self::Sqlite(path, _) => OpenError::at(path, error),
            #[cfg(feature = "etcd")]
            Self::Etcd(etcd) => join::unusable(etcd)(error),
        }
    }

    /// Visits the usage of those hours on a connection of its own, so that the driver never waits.
    pub fn read_usage(
        &self,
        hours: Range<i64>,
        visit: UsageVisitor<'_>,
    ) -> Result<UsageRead, StoreError> {
        match self {
            Self::Sqlite(path, _) => Sqlite::read_usage(path, hours, visit),
            #[cfg(feature = "etcd")]
            Self::Etcd(options) => etcd::read_usage(options, hours, visit),
        }
    }

    /// A copy of the store as it was at one instant. Writes go on. The copy is built at `scratch`,
    /// and has no name by the time this returns, so it goes when the file is closed.
    pub fn back_up(&self, scratch: &Path) -> Result<File, StoreError> {
        Folder::blank(scratch)?;
        let copied = match self {
            Self::Sqlite(path, _) => Sqlite::copy(path, scratch),
            #[cfg(feature = "etcd")]
            Self::Etcd(options) => etcd::back_up(options, scratch),
        };
        let file = copied.and_then(|()| Ok(File::open(scratch)?));
        Folder::discard(scratch)?;
        file
    }
}
