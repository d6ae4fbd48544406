//! What the driver and the API need of a store, whichever engine keeps it.

use std::collections::BTreeMap;
use std::fmt::Debug;

use ledger::{
    AccountBatch, Commit, Digest, Entry, EvictedGrant, EvictedKey, GrantId, Ledger, Snapshot,
    TrailKey,
};
use plane::{ReceiptRecord, Room};

use super::{Head, Result, Sealed};

/// How far the log and the journal of accounts have come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Position {
    pub head: Head,
    /// The number of the last batch of accounts.
    pub batches: u64,
}

/// What became of an append.
#[derive(Debug)]
pub enum Appended {
    /// The store now ends here.
    At(Position),
    /// Another replica got there first, so none of the entries was appended, or ever will be. This is
    /// all that follows the given position, up to one that was read after the call began. A commit
    /// that was only a batch may be among it, which is harmless, since its counts are cumulative.
    Overtaken { batches: Vec<AccountBatch>, entries: Vec<Entry>, position: Position },
}

/// An event from another replica. It may be late or lost.
#[derive(Debug)]
pub enum PeerEvent {
    Grew { revision: u64, batches: u64 },
    Notice(Vec<u8>),
}

/// Called on any thread. It never blocks.
pub type Listener = Box<dyn Fn(PeerEvent) + Send + Sync>;

/// Whether a store would take a snapshot from the driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SnapshotNeed {
    /// It makes its own.
    Never,
    /// It is still writing the last one.
    Busy,
    WhenDue,
    /// Its retention waits for one.
    Now,
}

/// A part of the log, for a search.
#[derive(Debug, Default)]
pub struct Found {
    /// In order. They include every entry as far as `through` that has a key, and may include others.
    pub entries: Vec<Sealed>,
    /// Where the next search goes on from. At either end of the log, it is no further than the last one began.
    pub through: u64,
}

/// An ordered, durable log with a conditional append, the journal of accounts beside it, and what is
/// derived from them.
///
/// An append is atomic, and durable once it returns. One that fails may still have happened. Snapshots
/// and receipts are written aside: a failure there is retried and logged, and the latest may be lost.
pub trait Storage: Debug {
    /// The snapshot, with the later entries and batches replayed over it. A snapshot that is still to
    /// be written for an earlier ledger is either part of this one, or never written.
    fn load(&mut self) -> Result<(Ledger, Position)>;

    /// Appends only if the store ends at `position`. With an empty commit, this is a fresh read of that.
    fn append(&mut self, position: Position, commit: &Commit) -> Result<Appended>;

    /// For the few look-ups that a decision needs.
    fn reader(&self) -> &dyn Reader;

    fn snapshot_need(&self) -> SnapshotNeed;

    /// It holds what has changed since the last one, or the load, up to the store's position.
    fn snapshot(&mut self, snapshot: Snapshot);

    /// Readers see them at once.
    fn save_receipts(&mut self, receipts: BTreeMap<u64, ReceiptRecord>);

    /// What there is still room for. A shared store keeps no reserve.
    fn room(&mut self) -> Room {
        Room::Plenty
    }

    /// Forgets what it has cached of its files. Called before each load that follows a failure.
    fn reopen(&mut self) -> Result<()> {
        Ok(())
    }

    /// Whether other replicas may append too.
    fn is_shared(&self) -> bool {
        false
    }

    /// Sends a notice to the other replicas, without waiting.
    fn post(&mut self, _notice: Vec<u8>) {}

    /// From now on, tells `listener` what the other replicas append and post.
    fn listen(&mut self, _listener: Listener) {}

    /// Finishes what it is writing aside, and ends its use in good order.
    fn close(self) -> Result<()>
    where
        Self: Sized,
    {
        Ok(())
    }
}

/// Reads of a store. Each is bounded, and sees every append that has returned.
pub trait Reader: Debug {
    /// Where the log stood before the oldest entry that is still kept.
    fn start(&self) -> Result<Head>;

    /// The next page of the log after that revision. Empty at the end.
    fn read(&self, after: u64) -> Result<Vec<Sealed>>;

    /// The same, skipping what the index says has none of these keys.
    fn find(&self, keys: &[TrailKey], after: u64) -> Result<Found>;

    /// The same backwards, so the newest first. With no keys, it skips nothing.
    fn find_before(&self, keys: &[TrailKey], before: u64) -> Result<Found>;

    fn entry(&self, revision: u64) -> Result<Option<Entry>>;

    fn hash_at(&self, revision: u64) -> Result<Option<Digest>>;

    fn receipt(&self, revision: u64) -> Result<Option<ReceiptRecord>>;

    /// Those that are found, with their text. One that is also in memory may be out of date.
    fn evicted(&self, keys: &[EvictedKey]) -> Result<Vec<EvictedGrant>>;

    /// Up to `most` of those that are not erased, and whose path begins with `path`.
    fn evicted_under(&self, path: &[GrantId], most: usize) -> Result<Vec<EvictedGrant>>;
}
