//! What the driver needs of a store, whichever engine keeps it.

use std::collections::BTreeMap;
use std::fmt::Debug;

use state::ledger::{Digest, Entry, Ledger, Row, RowKey, Stage};
use state::plane::{ReceiptRecord, Room};

use super::{Head, Result, Sealed, StoreError};

/// What became of an append.
#[derive(Debug)]
#[cfg_attr(not(any(test, feature = "etcd")), allow(dead_code, reason = "SQLite is never shared"))]
pub enum Appended {
    /// The log now ends here.
    At(Head),
    /// Another replica got there first, so nothing was appended, and nothing of it ever will be.
    /// These are all the entries that follow the given head, up to one that was read after the call
    /// began. They end with a whole append.
    Overtaken { entries: Vec<Entry>, head: Head },
}

/// An event from another replica. It may be late or lost.
#[derive(Debug)]
#[cfg_attr(not(any(test, feature = "etcd")), allow(dead_code, reason = "SQLite is never shared"))]
pub enum PeerEvent {
    /// The log has reached this revision.
    Grew(u64),
    Notice(Vec<u8>),
}

/// Called on any thread. It never blocks.
pub type Listener = Box<dyn Fn(PeerEvent) + Send + Sync>;

/// An ordered, durable log with a conditional append, a snapshot of it, and the receipts.
///
/// Each write is atomic, and one that fails may still have happened. An append is durable once it
/// returns; the latest snapshot and receipts may be lost with the machine.
pub trait Storage: Debug {
    /// The snapshot with the log's tail replayed over it, and the snapshot's revision.
    fn load(&self) -> Result<(Ledger, Head, u64)>;

    /// Appends only if the log ends at `head`. With no entries, this is a fresh read of the head.
    fn append(&mut self, head: Head, entries: &[Entry]) -> Result<Appended>;

    /// Where the log stood before the oldest entry that is still kept.
    fn start(&self) -> Result<Head> {
        Ok(Head::default())
    }

    fn entry(&self, revision: u64) -> Result<Option<Entry>>;

    fn hash_at(&self, revision: u64) -> Result<Option<Digest>>;

    /// The next page of the log after that revision. Empty at the end.
    fn read(&self, after: u64) -> Result<Vec<Sealed>>;

    /// The rows must describe the ledger at a revision that is already in the log.
    fn snapshot(&mut self, rows: Vec<(RowKey, Option<Row>)>) -> Result<()>;

    fn receipt(&self, revision: u64) -> Result<Option<ReceiptRecord>>;

    fn save_receipts(&mut self, receipts: &BTreeMap<u64, ReceiptRecord>) -> Result<()>;

    /// Removes what copies of erased text remain. Called after every step.
    fn scrub(&mut self) -> Result<()>;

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

    /// Ends its use in good order.
    fn close(self) -> Result<()>
    where
        Self: Sized,
    {
        Ok(())
    }

    /// Checks the page of the log after `verified`, and moves that along as far as it is sound.
    fn verify_page(&self, verified: &mut Head, ledger: &Ledger) -> Result<()> {
        let page = self.read(verified.0)?;
        if page.is_empty() {
            return Err(StoreError::Damaged(format!("revision {} is missing", verified.0 + 1)));
        }
        for sealed in page {
            sealed.verify(*verified, |id| {
                ledger.tree().get(id).is_none_or(|grant| grant.stage == Stage::Erased)
            })?;
            *verified = (sealed.revision, sealed.hash);
        }
        Ok(())
    }
}
