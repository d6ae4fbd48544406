//! Why a store cannot be opened, or a backup cannot be restored: the cause, and the cure.

use std::path::{Path, PathBuf};

use store::StoreError;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum OpenError {
    #[error("{} is locked by another haltgate process; stop that one, or pass another --data", .0.display())]
    Locked(PathBuf),
    #[error("cannot use {}: {cause}; check the path, its permissions and the free space", path.display())]
    Unusable { path: PathBuf, cause: String },
    #[error(
        "{} is damaged ({cause}) and was left as it is; bring back a sound backup with `haltgate restore`",
        path.display()
    )]
    Damaged { path: PathBuf, cause: String },
    #[error(
        "{} is not served: {cause}; serve a backup only through `haltgate restore`, which quarantines its grants",
        path.display()
    )]
    RolledBack { path: PathBuf, cause: String },
    #[error("{} is from a newer Haltgate ({cause}) and was left as it is; upgrade haltgate", path.display())]
    Newer { path: PathBuf, cause: String },
    #[error(
        "{} has tokens but its store is missing; use `haltgate restore`, or delete the token files to start afresh",
        .0.display()
    )]
    StoreMissing(PathBuf),
    #[error("cannot use etcd: {0}")]
    Etcd(String),
    #[error(
        "this haltgate was built without etcd; install protoc, and build it again with `--features etcd`"
    )]
    BuiltWithoutEtcd,
    #[error(
        "{} belongs to a control plane on etcd; pass --etcd, or move to SQLite with `haltgate backup` and `haltgate restore`",
        .0.display()
    )]
    OnEtcd(PathBuf),
    #[error(
        "{} holds a SQLite store; move it to etcd with `haltgate backup` and `haltgate restore --etcd`, or pass another --data",
        .0.display()
    )]
    OnSqlite(PathBuf),
    #[error(
        "the store that {} has served is not under this prefix; check --etcd and --etcd-prefix, or use `haltgate restore --etcd`",
        .0.display()
    )]
    NotInEtcd(PathBuf),
}

impl OpenError {
    pub fn at(path: &Path, error: impl Into<StoreError>) -> Self {
        let error = error.into();
        let (path, cause) = (path.to_owned(), error.to_string());
        match error {
            StoreError::Damaged(_) => Self::Damaged { path, cause },
            StoreError::WentBack(_) | StoreError::Replaced => Self::RolledBack { path, cause },
            StoreError::Newer(_) => Self::Newer { path, cause },
            StoreError::Etcd(_) => Self::Etcd(cause),
            StoreError::Sqlite(_) | StoreError::Io(_) => Self::Unusable { path, cause },
        }
    }
}
