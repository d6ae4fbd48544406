//! Holds that replicas pass to each other, ahead of the commit.
//!
//! Such a hold ends when its stop is in the log, when its replica says that it never will be, or when
//! the log has ruled it out. So a message that is lost, late or repeated costs only time.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::time::Duration;

use gate_protocol::{Instant, MAX_HOLDS, wire};

/// A hold that arrives after this many later stops waits for the log to rule it out.
const REMEMBERED_ENDS: usize = 1024;

/// A way to the other replicas that is faster than the store. Nothing in it may block.
pub trait PeerLink: fmt::Debug + Send + Sync {
    /// How to reach this replica. It travels through the store, and may hold a secret.
    fn contact(&self) -> String;

    /// Takes note of another replica's contact, for that long. So a replica that has lost the store,
    /// and may not know that a token was revoked, soon passes nothing on.
    fn meet(&self, contact: &str, time: Duration);

    /// Has each of the others call [`EarlyHolds::push_for_peer`](super::EarlyHolds::push_for_peer).
    fn pass_on(&self, hold: wire::Hold);
}

/// The other replicas' stops that gates here hold for.
#[derive(Debug, Default)]
pub(super) struct PeerStops {
    /// When each arrived.
    open: BTreeMap<u64, Instant>,
    ended: VecDeque<u64>,
}

impl PeerStops {
    /// Half of a gate's room is left for this replica's own.
    pub(super) fn may_open(&self, operation: u64) -> bool {
        self.open.len() < MAX_HOLDS / 2
            && !self.open.contains_key(&operation)
            && !self.ended.contains(&operation)
    }

    pub(super) fn open(&mut self, operation: u64, now: Instant) {
        self.open.insert(operation, now);
    }

    /// Returns whether it was open.
    pub(super) fn end(&mut self, operation: u64) -> bool {
        if self.ended.len() == REMEMBERED_ENDS {
            self.ended.pop_front();
        }
        self.ended.push_back(operation);
        self.open.remove(&operation).is_some()
    }

    pub(super) fn open_since(&self, time: Instant) -> Vec<u64> {
        self.open.iter().filter(|(_, at)| **at <= time).map(|(operation, _)| *operation).collect()
    }
}
