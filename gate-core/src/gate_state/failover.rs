//! Which of the control plane's replicas a gate dials, when, and how long it waits for one.
//!
//! Only availability rests on this. Any replica may grant a lease, and leaving one loses nothing.

use std::time::Duration;

use gate_protocol::Instant;

use crate::error::LinkError;

const FIRST_BACK_OFF: Duration = Duration::from_millis(10);
const MAX_BACK_OFF: Duration = Duration::from_secs(1);
/// With no lease to save, a replica gets at least this long, and several fit in one `connect`.
const MIN_STALE_TIMEOUT: Duration = Duration::from_secs(1);

/// Where and when to open the next stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Redial {
    /// Counts from 0, which is dialled first. Each gate should number the replicas in its own order.
    pub replica: usize,
    /// The longest to wait first.
    pub back_off: Duration,
}

/// Goes round the replicas, and stays with one for as long as it renews the lease.
#[derive(Debug)]
pub(super) struct Failover {
    current: usize,
    /// For each replica, why its stream last ended, if one has since the last renewal.
    last_errors: Box<[Option<LinkError>]>,
    /// Streams that have ended since the last renewal.
    failures: usize,
    leave_at: Option<Instant>,
    /// Whether a heartbeat has been sent since the last progress.
    has_asked: bool,
}

impl Failover {
    pub(super) fn new(replicas: usize) -> Self {
        let last_errors = vec![None; replicas.max(1)].into();
        Self { current: 0, last_errors, failures: 0, leave_at: None, has_asked: false }
    }

    /// When to try the next replica, unless this one makes progress first.
    pub(super) fn leave_at(&self) -> Option<Instant> {
        self.leave_at
    }

    /// A dial has begun, or it or its stream has come nearer to a lease, of which `left` remains.
    pub(super) fn progressed(&mut self, now: Instant, lease: Duration, left: Duration) {
        self.leave_at = self.timeout(lease, left).map(|timeout| now + timeout);
        self.has_asked = false;
    }

    /// A heartbeat is being sent. If this gate's own timer was late, the replica still gets its time.
    pub(super) fn asked(&mut self, now: Instant, lease: Duration) {
        if !std::mem::replace(&mut self.has_asked, true) {
            self.leave_at = self.leave_at.map(|at| at.max(now + lease / 20));
        }
    }

    pub(super) fn renewed(&mut self) {
        self.last_errors.fill(None);
        self.failures = 0;
    }

    /// Turns to the next replica, and returns what the gate should now give as its problem.
    ///
    /// A refusal ends a `connect`, so it counts only once every other replica has had its turn.
    pub(super) fn ended(&mut self, cause: LinkError) -> Option<LinkError> {
        self.last_errors[self.current] = Some(cause.clone());
        self.current = (self.current + 1) % self.replicas();
        self.failures = self.failures.saturating_add(1);
        self.leave_at = None;
        if !self.has_tried_all() {
            return (!cause.is_fatal()).then_some(cause);
        }
        let refusal = self.last_errors.iter().flatten().find(|error| error.is_fatal());
        Some(refusal.cloned().unwrap_or(cause))
    }

    /// Backs off only between rounds, since one replica's failure says nothing of the next.
    pub(super) fn redial(&self, lease: Duration, is_leased: bool) -> Redial {
        let ends_round = self.failures.is_multiple_of(self.replicas());
        let rounds = if ends_round { self.failures / self.replicas() } else { 0 };
        let doubled = FIRST_BACK_OFF * (1 << rounds.saturating_sub(1).min(8));
        // Soon enough to save the lease, or else to be back before the gate is given up.
        let most = if is_leased && self.replicas() > 1 { lease / 10 } else { lease };
        Redial { replica: self.current, back_off: doubled.min(most).min(MAX_BACK_OFF) }
    }

    fn timeout(&self, lease: Duration, left: Duration) -> Option<Duration> {
        if self.replicas() == 1 {
            None
        } else if !left.is_zero() {
            // Half is kept back, so that a dead replica cannot use up what a live one needs.
            Some((left / 2).clamp(lease / 10, lease / 3))
        } else if self.has_tried_all() {
            // They may all be slow, and short time-outs would then get a lease from none.
            None
        } else {
            Some((lease / 3).max(MIN_STALE_TIMEOUT))
        }
    }

    fn has_tried_all(&self) -> bool {
        self.failures >= self.replicas()
    }

    fn replicas(&self) -> usize {
        self.last_errors.len()
    }
}
