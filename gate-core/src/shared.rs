//! What the engine's threads and the link's thread share. Engines read; the link writes.

use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{fmt, io};

use arc_swap::ArcSwapOption;
use crossbeam_queue::SegQueue;
use event_listener::Event;
use gate_protocol::{Instant, KeyDigest};

use crate::applied::AppliedRevision;
use crate::error::LinkError;
use crate::fork;
use crate::link_waker::LinkWaker;
use crate::metrics::Counters;
use crate::permit_state::{Binding, PermitState};
use crate::table::Table;
use crate::ticket::Ticket;
use crate::token_path::{Attention, Cell, GateAtomics, PausedModels};
use crate::verdict::Reason;

pub(crate) struct Shared {
    pub(crate) atomics: GateAtomics,
    forks_at_start: u64,
    /// A key with the generation that it belongs to, so that an old key racing a rotation cannot
    /// be admitted under the new generation.
    pub(crate) keys: Table<KeyDigest, (Arc<Cell>, u32)>,
    pub(crate) grants: Table<u64, (Arc<Cell>, KeyDigest)>,
    pub(crate) applied: AppliedRevision,
    /// New permits, which the link collects at least five times per lease.
    pub(crate) new_permits: SegQueue<Arc<PermitState>>,
    pub(crate) link_waker: LinkWaker,
    /// Boxed, to keep its writes away from the words that checks read.
    pub(crate) attention: Box<Attention>,
    pub(crate) paused_models: Box<PausedModels>,
    /// Fires when a verdict may have changed.
    pub(crate) changed: Event,
    pub(crate) problem: ArcSwapOption<LinkError>,
    pub(crate) counters: Counters,
    pub(crate) fleet_secret: OnceLock<Vec<u8>>,
    outage_grace: Duration,
}

impl Shared {
    pub(crate) fn new(outage_grace: Duration, shards: usize) -> io::Result<Self> {
        fork::start_counting()?;
        Ok(Self {
            atomics: GateAtomics::new(),
            forks_at_start: fork::count(),
            keys: Table::new(shards),
            grants: Table::new(shards),
            applied: AppliedRevision::default(),
            new_permits: SegQueue::new(),
            link_waker: LinkWaker::new()?,
            attention: Box::new(Attention::new()),
            paused_models: Box::new(PausedModels::new()),
            changed: Event::new(),
            problem: ArcSwapOption::empty(),
            counters: Counters::default(),
            fleet_secret: OnceLock::new(),
            outage_grace,
        })
    }

    /// In a forked child, another thread may have died inside any queue or lock: touch none.
    #[inline]
    pub(crate) fn is_forked(&self) -> bool {
        fork::count() != self.forks_at_start
    }

    /// How much longer a stale request is kept, or `None` while there is a lease.
    pub(crate) fn grace_remaining(&self, now: Instant) -> Option<Duration> {
        let until = self.atomics.lease.until();
        (now >= until).then(|| (until + self.outage_grace).since(now))
    }

    pub(crate) fn wake_waiters(&self) {
        if !self.is_forked() {
            self.changed.notify(usize::MAX);
        }
    }

    /// Denies everything from now on.
    pub(crate) fn close(&self) {
        self.atomics.close();
        self.wake_waiters();
    }

    pub(crate) fn set_problem(&self, problem: LinkError) {
        self.problem.store(Some(Arc::new(problem)));
        self.wake_waiters();
    }

    pub(crate) fn clear_problem(&self) {
        // A swap is costly in a process of many threads, and every renewal comes here.
        if self.problem.load().is_some() {
            self.problem.store(None);
        }
    }

    /// The cell that a ticket names, or `None` while this gate is behind it.
    pub(crate) fn resolve(&self, ticket: &Ticket, model: Option<&str>) -> Option<Binding> {
        if ticket.grant == Ticket::OF_NO_GRANT.grant {
            return Some(Err(Reason::UnknownKey));
        }
        let (history, revision) = self.applied.get();
        if (history, revision) < (ticket.history, ticket.revision) {
            return None;
        }
        // After a restore, the ticket's generation may belong to another key.
        if ticket.history < history {
            return Some(Err(Reason::Revoked));
        }
        Some(match self.grants.get(&ticket.grant) {
            Some((cell, _)) if model.is_none_or(|model| cell.covers(model)) => Ok(cell),
            // So that its usage is counted.
            Some((cell, _)) if self.atomics.observes() => Ok(cell),
            Some(_) => Err(Reason::OutOfScope),
            None => Err(Reason::UnknownKey),
        })
    }
}

impl fmt::Debug for Shared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Shared").field("atomics", &self.atomics).finish_non_exhaustive()
    }
}
