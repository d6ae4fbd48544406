//! A store's life: founded at the first start, opened at each later one, backed up and restored.

mod error;
#[cfg(feature = "etcd")]
mod join;
mod restore;
mod start;

use std::fs::File;
use std::path::{Path, PathBuf};

pub use self::error::OpenError;
pub use self::restore::{Restored, restore, restore_to_etcd};
pub use self::start::lock;
#[cfg(feature = "etcd")]
use crate::etcd::{self, Etcd};
use crate::{EtcdOptions, Folder, KnownHead, Sqlite, StoreError};

/// Where a store is.
#[derive(Debug)]
pub enum Location {
    Sqlite(PathBuf),
    #[cfg(feature = "etcd")]
    Etcd(Box<EtcdOptions>),
}

#[derive(Debug)]
#[cfg_attr(feature = "etcd", allow(clippy::large_enum_variant, reason = "a process has one"))]
pub enum OpenStore {
    Sqlite(Sqlite),
    #[cfg(feature = "etcd")]
    Etcd(Etcd),
}

impl Location {
    /// Refuses options that could never work, before anything is locked or written.
    pub fn check(etcd: &EtcdOptions) -> Result<(), OpenError> {
        if !cfg!(feature = "etcd") {
            return Err(OpenError::BuiltWithoutEtcd);
        }
        etcd.check().map_err(OpenError::Etcd)
    }

    /// On etcd if there are options for it, and otherwise in the folder.
    pub fn new(folder: &Folder, etcd: Option<EtcdOptions>) -> Result<Self, OpenError> {
        match etcd {
            #[cfg(feature = "etcd")]
            Some(etcd) => Ok(Self::Etcd(Box::new(etcd))),
            #[cfg(not(feature = "etcd"))]
            Some(_) => Err(OpenError::BuiltWithoutEtcd),
            None => Ok(Self::Sqlite(folder.store())),
        }
    }

    /// Opens the store for serving, and founds it at the first start.
    pub fn open(&self, folder: &Folder) -> Result<(OpenStore, KnownHead), OpenError> {
        match self {
            Self::Sqlite(_) => {
                start::open(folder).map(|(it, known)| (OpenStore::Sqlite(it), known))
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
            Self::Sqlite(path) => OpenError::at(path, error),
            #[cfg(feature = "etcd")]
            Self::Etcd(etcd) => join::unusable(etcd)(error),
        }
    }

    /// A copy of the store as it was at one instant. Writes go on. The copy is built at `scratch`,
    /// and has no name by the time this returns, so it goes when the file is closed.
    pub fn back_up(&self, scratch: &Path) -> Result<File, StoreError> {
        Folder::blank(scratch)?;
        let copied = match self {
            Self::Sqlite(path) => Sqlite::copy(path, scratch),
            #[cfg(feature = "etcd")]
            Self::Etcd(options) => etcd::back_up(options, scratch),
        };
        let file = copied.and_then(|()| Ok(File::open(scratch)?));
        Folder::discard(scratch)?;
        file
    }
}
