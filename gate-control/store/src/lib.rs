//! The durable log, the journal of accounts, and what is derived from them: on SQLite, or on etcd for
//! several replicas.
//!
//! It keeps what the ledger has decided, and decides nothing. It knows nothing of gates' streams or
//! of HTTP.

#[cfg(test)]
mod conformance;
#[cfg(feature = "etcd")]
mod erasure;
mod error;
#[cfg(feature = "etcd")]
mod etcd;
mod etcd_options;
mod folder;
mod identity;
mod known_head;
mod life_cycle;
pub mod records;
mod retention;
mod revoked_tokens;
mod seal;
mod sqlite;
mod storage;
mod unsaved;
mod usage;
mod verify;

use state::ledger::Digest;

use self::error::Result;
pub use self::error::StoreError;
pub use self::etcd_options::{EtcdLogin, EtcdOptions};
pub use self::folder::Folder;
use self::identity::StoreIdentity;
pub use self::known_head::KnownHead;
pub use self::life_cycle::{
    Location, OpenError, OpenStore, Restored, lock, restore, restore_to_etcd,
};
pub use self::retention::Retention;
pub use self::seal::Sealed;
pub use self::sqlite::{ServedSqlite, Sqlite};
pub use self::storage::{
    Appended, Found, Listener, PeerEvent, Position, Reader, SnapshotNeed, Storage,
};
pub use self::usage::UsageRow;
use self::verify::verify_page;

const FORMAT: i64 = 2;
/// One read of the log stops at whichever comes first, so that it is soon over.
const PAGE_ENTRIES: u64 = 256;
const PAGE_BYTES: usize = 128 << 10;

/// The log's last revision, and the chain's hash there.
pub type Head = (u64, Digest);
