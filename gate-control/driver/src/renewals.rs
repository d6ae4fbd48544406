//! Answers a lone control plane's heartbeats in the task that receives them, so that a lease takes no
//! turn behind a write, a read or a sync.
//!
//! The driver opens this on the streams that have all that is committed, and pauses it only while it
//! sends them more. So a stream's messages keep their order, and each lease is known to the plane
//! before a fence is worked out.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use gate_protocol::Instant;
use gate_protocol::wire::{self, down};
use plane::{LeaseTerms, Now, Renewable, SessionId};

use super::early_holds::EarlyHolds;
use super::traffic::{WeakDownlink, offer};

/// How long leases go on after the store last answered.
pub const LONGEST_STALL: Duration = Duration::from_secs(10);

/// Past this, the driver counts as stalled even outside an append.
const LONGEST_STEP: Duration = Duration::from_millis(500);

#[derive(Debug, Default)]
pub struct Renewals {
    early_holds: Arc<EarlyHolds>,
    /// Absent while paused.
    open: Mutex<Option<Open>>,
}

#[derive(Debug)]
struct Open {
    terms: LeaseTerms,
    /// When the last call that the store answered began.
    answered_at: Instant,
    /// In the order of their sessions.
    streams: Vec<Stream>,
    append: Append,
    /// The operations of the append's holds that a lease has carried.
    carried: BTreeSet<u64>,
}

#[derive(Debug)]
struct Stream {
    renewable: Renewable,
    downlink: WeakDownlink,
    /// The nonce and the time of its last lease.
    granted: Option<(u64, Instant)>,
}

/// What may be committed at any instant, without the driver knowing yet.
#[derive(Debug)]
enum Append {
    None,
    /// With a hold for each of its stops.
    Held(Vec<wire::Hold>),
    Unheld,
}

/// What was done while it was open.
#[derive(Debug, Default)]
pub(super) struct Granted {
    pub(super) leases: Vec<(Renewable, u64, Instant)>,
    /// Gates hold for these until they are settled.
    pub(super) operations: Vec<u64>,
}

impl Renewals {
    pub(super) fn new(early_holds: EarlyHolds) -> Self {
        Self { early_holds: Arc::new(early_holds), open: Mutex::default() }
    }

    pub fn early_holds(&self) -> &Arc<EarlyHolds> {
        &self.early_holds
    }

    /// Answers that heartbeat if it can, and returns false if the driver needs it too. `now` must
    /// have been read after it arrived.
    pub fn renew(&self, session: SessionId, nonce: u64, now: Now) -> bool {
        let mut open = self.lock();
        let open = open.as_mut().filter(|open| now.clock < open.answered_at + LONGEST_STALL);
        // A wall clock that steps past a deadline does not wake the driver.
        open.is_some_and(|open| {
            open.renew(&self.early_holds, session, nonce, now).is_some()
                && !open.terms.is_overdue(now)
        })
    }

    pub(super) fn open(
        &self,
        terms: LeaseTerms,
        answered_at: Instant,
        streams: impl Iterator<Item = (Renewable, WeakDownlink)>,
    ) {
        let stream = |(renewable, downlink)| Stream { renewable, downlink, granted: None };
        let streams = streams.map(stream).collect();
        let (append, carried) = (Append::None, BTreeSet::new());
        *self.lock() = Some(Open { terms, answered_at, streams, append, carried });
    }

    /// Until the next pause, each lease carries these holds. `None` means that none is granted.
    pub(super) fn begin_append(&self, holds: Option<Vec<wire::Hold>>) {
        if let Some(open) = &mut *self.lock() {
            open.append = holds.map_or(Append::Unheld, Append::Held);
        }
    }

    pub(super) fn pause(&self) -> Granted {
        let Some(Open { streams, carried, .. }) = self.lock().take() else {
            return Granted::default();
        };
        let granted = |it: &Stream| it.granted.map(|(nonce, at)| (it.renewable, nonce, at));
        let leases = streams.iter().filter_map(granted).collect();
        Granted { leases, operations: carried.into_iter().collect() }
    }

    fn lock(&self) -> MutexGuard<'_, Option<Open>> {
        self.open.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Open {
    fn renew(
        &mut self,
        early: &EarlyHolds,
        session: SessionId,
        nonce: u64,
        now: Now,
    ) -> Option<()> {
        let index = self.streams.binary_search_by_key(&session, |it| it.renewable.session).ok()?;
        let holds = match &self.append {
            Append::None if now.clock.since(self.answered_at) < LONGEST_STEP => Vec::new(),
            Append::None => early.all()?,
            Append::Unheld => return None,
            // An operator's stop that waits its turn must not wait out a stalled append.
            Append::Held(own) => {
                let mut holds = early.all()?;
                let is_new = |it: &&wire::Hold| holds.iter().all(|h| h.operation != it.operation);
                let own = Vec::from_iter(own.iter().filter(is_new).copied());
                self.carried.extend(own.iter().map(|hold| hold.operation));
                holds.extend(own);
                holds
            }
        };
        let stream = &mut self.streams[index];
        let lease = self.terms.lease(stream.renewable, nonce, now, holds)?;
        offer(&stream.downlink, down::Kind::Lease(lease)).then(|| {
            stream.granted = Some((nonce, now.clock));
        })
    }
}
