//! The durable log, the journal of accounts, and what is derived from them: their records, what any
//! engine must do with them, and the engine on SQLite.
//!
//! It keeps what the ledger has decided, and decides nothing. It knows nothing of gates' streams or
//! of HTTP.

#[cfg(any(test, feature = "fixtures"))]
#[allow(
    clippy::unwrap_used,
    clippy::new_without_default,
    missing_debug_implementations,
    reason = "these are tests"
)]
pub mod conformance;
pub mod erasure;
mod error;
mod etcd_options;
mod folder;
mod identity;
mod known_head;
pub mod records;
pub mod retention;
pub mod revoked_tokens;
pub mod seal;
mod sqlite;
pub mod storage;
pub mod unsaved;
mod usage;
mod verify;

use ledger::Digest;

pub use self::error::{Result, StoreError};
pub use self::etcd_options::{EtcdLogin, EtcdOptions};
pub use self::folder::Folder;
pub use self::identity::StoreIdentity;
pub use self::known_head::KnownHead;
pub use self::retention::Retention;
pub use self::seal::Sealed;
pub use self::sqlite::{ServedSqlite, Sqlite};
pub use self::storage::{
    Appended, Found, Listener, PeerEvent, Position, Reader, SnapshotNeed, Storage,
};
pub use self::usage::{UsageRead, UsageRow, UsageVisitor};
pub use self::verify::verify_page;

pub const FORMAT: i64 = 2;
/// One read of the log stops at whichever comes first, so that it is soon over.
pub const PAGE_ENTRIES: u64 = 256;
pub const PAGE_BYTES: usize = 128 << 10;

/// The log's last revision, and the chain's hash there.
pub type Head = (u64, Digest);
