//! What the engine's threads and the replica share. Engines read; the replica writes.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{fmt, io};

use arc_swap::ArcSwapOption;
use crossbeam_queue::SegQueue;
use event_listener::Event;

use crate::applied::Applied;
use crate::clock::Instant;
use crate::error::LinkError;
use crate::fork;
use crate::key::KeyDigest;
use crate::link::Doorbell;
use crate::metrics::Counters;
use crate::table::Table;
use crate::ticket::Ticket;
use crate::token_path::{Authority, Cell, Claim};
use crate::verdict::Reason::{self, Completed, Expired, Revoked};
use crate::verdict::Verdict;

pub(crate) struct Cache {
    pub(crate) authority: Authority,
    fork_generation: u64,
    /// A key with the generation that it belongs to, so that an old key racing a rotation cannot
    /// be admitted under the new generation.
    pub(crate) keys: Table<KeyDigest, (Arc<Cell>, u32)>,
    pub(crate) grants: Table<u64, (Arc<Cell>, KeyDigest)>,
    pub(crate) applied: Applied,
    /// New permits, which the replica collects at least five times per lease.
    pub(crate) arrivals: SegQueue<Arrival>,
    pub(crate) doorbell: Doorbell,
    /// Fires when a verdict may have changed.
    pub(crate) changed: Event,
    pub(crate) problem: ArcSwapOption<LinkError>,
    pub(crate) counters: Counters,
    outage_grace: Duration,
}

impl Cache {
    pub(crate) fn new(outage_grace: Duration, shards: usize) -> io::Result<Self> {
        fork::watch()?;
        Ok(Self {
            authority: Authority::new(),
            fork_generation: fork::generation(),
            keys: Table::new(shards),
            grants: Table::new(shards),
            applied: Applied::default(),
            arrivals: SegQueue::new(),
            doorbell: Doorbell::new()?,
            changed: Event::new(),
            problem: ArcSwapOption::empty(),
            counters: Counters::default(),
            outage_grace,
        })
    }

    /// In a forked child, another thread may have died inside any queue or lock: touch none.
    #[inline]
    pub(crate) fn is_forked(&self) -> bool {
        fork::generation() != self.fork_generation
    }

    /// How much longer a stale request is kept, or `None` while there is a lease.
    pub(crate) fn grace_remaining(&self, now: Instant) -> Option<Duration> {
        let until = self.authority.lease.until();
        (now >= until).then(|| (until + self.outage_grace).since(now))
    }

    pub(crate) fn wake_waiters(&self) {
        if !self.is_forked() {
            self.changed.notify(usize::MAX);
        }
    }

    /// Denies everything from now on.
    pub(crate) fn close(&self) {
        self.authority.close();
        self.wake_waiters();
    }

    pub(crate) fn set_problem(&self, problem: LinkError) {
        self.problem.store(Some(Arc::new(problem)));
        self.wake_waiters();
    }

    pub(crate) fn clear_problem(&self) {
        // A swap is dear in a process of many threads, and every renewal comes here.
        if self.problem.load().is_some() {
            self.problem.store(None);
        }
    }

    /// The cell that a ticket names, or `None` while this gate is behind it.
    pub(crate) fn resolve(&self, ticket: &Ticket, model: Option<&str>) -> Option<Binding> {
        let (history, revision) = self.applied.get();
        if (history, revision) < (ticket.history, ticket.revision) {
            return None;
        }
        // After a restore, the ticket's generation may belong to another key.
        if ticket.history < history {
            return Some(Err(Revoked));
        }
        Some(match self.grants.get(&ticket.grant) {
            Some((cell, _)) if model.is_none_or(|model| cell.covers(model)) => Ok(cell),
            Some(_) => Err(Reason::OutOfScope),
            None => Err(Reason::UnknownKey),
        })
    }
}

impl fmt::Debug for Cache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cache").field("authority", &self.authority).finish_non_exhaustive()
    }
}

pub(crate) type Binding = Result<Arc<Cell>, Reason>;

/// A new permit, on its way to the replica.
pub(crate) struct Arrival {
    pub(crate) slot: Arc<Slot>,
    /// For a ticket from ahead of this gate: the model to test once the grant is known.
    pub(crate) model: Option<String>,
}

/// The part of a permit that the replica can see.
#[derive(Debug)]
pub(crate) struct Slot {
    pub(crate) ticket: Ticket,
    /// Set at admission, or by the replica once it reaches the ticket's revision.
    pub(crate) binding: OnceLock<Binding>,
    pub(crate) claim: Claim,
    /// Whether it has been charged, or its ticket taken for another process to charge.
    counted: AtomicBool,
    exhausted: AtomicBool,
    released: AtomicBool,
    saw_stop: AtomicBool,
}

impl Slot {
    pub(crate) fn new(ticket: Ticket, binding: Option<Binding>) -> Self {
        Self {
            ticket,
            binding: binding.map_or_else(OnceLock::new, OnceLock::from),
            claim: Claim::new(),
            counted: AtomicBool::new(false),
            exhausted: AtomicBool::new(false),
            released: AtomicBool::new(false),
            saw_stop: AtomicBool::new(false),
        }
    }

    #[inline]
    pub(crate) fn mark_counted(&self) {
        // Relaxed, here and below: whatever carries the output to its reader orders the two, and
        // a stale reading refuses. Only the first charge writes.
        if !self.is_counted() {
            self.counted.store(true, Relaxed);
        }
    }

    #[inline]
    pub(crate) fn is_counted(&self) -> bool {
        self.counted.load(Relaxed)
    }

    pub(crate) fn exhaust(&self) {
        // Relaxed, here and below: the flag is the whole message.
        self.exhausted.store(true, Relaxed);
    }

    #[inline]
    pub(crate) fn is_exhausted(&self) -> bool {
        self.exhausted.load(Relaxed)
    }

    /// `ending` is the permit's last verdict.
    pub(crate) fn release(&self, ending: Verdict) {
        let saw_stop = matches!(ending, Verdict::Deny(Revoked | Completed | Expired));
        // Relaxed: published by the store below, and read only behind it.
        self.saw_stop.store(saw_stop, Relaxed);
        // Release: the replica's last reading of the balance must include this permit's spends.
        self.released.store(true, Release);
    }

    pub(crate) fn is_released(&self) -> bool {
        // Acquire: pairs with `release`.
        self.released.load(Acquire)
    }

    /// Whether no stop can have cut it. A prompt engine releases a permit before the replica has
    /// counted the stop that ended it.
    pub(crate) fn ended_by_itself(&self) -> bool {
        // Relaxed: see `release`.
        self.is_released() && !self.saw_stop.load(Relaxed)
    }
}
