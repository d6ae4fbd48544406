//! How a store that is open can fail.

use std::io;

use model::problem::{Code, Problem};

use crate::FORMAT;

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("{0}")]
    Damaged(String),
    #[error(
        "it has gone back to an older store, which lacks revision {0} or later loans, and may lack stops"
    )]
    WentBack(u64),
    #[error("its file was replaced while it was in use, so stops may be missing")]
    Replaced,
    #[error("its format is {0}, and this version of Haltgate reads up to {FORMAT}")]
    Newer(i64),
    #[error(transparent)]
    Sqlite(rusqlite::Error),
    #[error("{0}")]
    Etcd(String),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl StoreError {
    /// Whether it takes a person to mend it, unlike an outage.
    pub fn is_damage(&self) -> bool {
        matches!(self, Self::Damaged(_) | Self::WentBack(_) | Self::Replaced)
    }
}

impl From<serde_json::Error> for StoreError {
    fn from(error: serde_json::Error) -> Self {
        Self::Damaged(format!("a row cannot be read: {error}"))
    }
}

impl From<prost::DecodeError> for StoreError {
    fn from(error: prost::DecodeError) -> Self {
        Self::Damaged(format!("a key cannot be read: {error}"))
    }
}

impl From<StoreError> for Problem {
    fn from(error: StoreError) -> Self {
        Code::Unavailable.because(format!("cannot read the store: {error}"))
    }
}

pub type Result<T, E = StoreError> = std::result::Result<T, E>;
