//! Which of the control plane's servers a gate dials, when, and how long it bears with one.
//!
//! Only availability rests on this. Any server may grant a lease, and leaving one loses nothing.

use std::time::Duration;

use crate::clock::Instant;
use crate::error::LinkError;

const FIRST_BACK_OFF: Duration = Duration::from_millis(10);
const MAX_BACK_OFF: Duration = Duration::from_secs(1);
/// With no lease to save, a server gets at least this long, and several fit in one `connect`.
const LEAST_UNHURRIED_PATIENCE: Duration = Duration::from_secs(1);

/// Where and when to open the next stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Redial {
    /// Counts from 0, which is dialled first. Each gate should number the servers in its own order.
    pub server: usize,
    /// The longest to wait first.
    pub back_off: Duration,
}

/// Goes round the servers, and stays with one for as long as it renews the lease.
#[derive(Debug)]
pub(super) struct Failover {
    current: usize,
    /// For each server, why its stream last ended, if one has since the last renewal.
    endings: Box<[Option<LinkError>]>,
    /// Streams that have ended since the last renewal.
    failures: usize,
    leave_at: Option<Instant>,
}

impl Failover {
    pub(super) fn among(servers: usize) -> Self {
        let endings = vec![None; servers.max(1)].into();
        Self { current: 0, endings, failures: 0, leave_at: None }
    }

    /// When to try the next server, unless this one makes progress first.
    pub(super) fn leave_at(&self) -> Option<Instant> {
        self.leave_at
    }

    /// The stream has opened, or come nearer to a lease, of which `left` remains.
    pub(super) fn progressed(&mut self, now: Instant, lease: Duration, left: Duration) {
        self.leave_at = self.patience(lease, left).map(|patience| now + patience);
    }

    pub(super) fn renewed(&mut self) {
        self.endings.fill(None);
        self.failures = 0;
    }

    /// Turns to the next server, and returns what the gate should now give as its problem.
    ///
    /// A refusal ends a `connect`, so it counts only once every other server has had its turn.
    pub(super) fn ended(&mut self, cause: LinkError) -> Option<LinkError> {
        self.endings[self.current] = Some(cause.clone());
        self.current = (self.current + 1) % self.servers();
        self.failures = self.failures.saturating_add(1);
        self.leave_at = None;
        if !self.has_tried_all() {
            return (!cause.is_lasting()).then_some(cause);
        }
        let refusal = self.endings.iter().flatten().find(|ending| ending.is_lasting());
        Some(refusal.cloned().unwrap_or(cause))
    }

    /// Backs off only between rounds, since one server's failure says nothing of the next.
    pub(super) fn redial(&self, lease: Duration, is_leased: bool) -> Redial {
        let ends_round = self.failures.is_multiple_of(self.servers());
        let rounds = if ends_round { self.failures / self.servers() } else { 0 };
        let doubled = FIRST_BACK_OFF * (1 << rounds.saturating_sub(1).min(8));
        // Soon enough to save the lease, or else to be back before the gate is given up.
        let most = if is_leased && self.servers() > 1 { lease / 10 } else { lease };
        Redial { server: self.current, back_off: doubled.min(most).min(MAX_BACK_OFF) }
    }

    fn patience(&self, lease: Duration, left: Duration) -> Option<Duration> {
        if self.servers() == 1 {
            None
        } else if !left.is_zero() {
            // Half is kept back, so that a dead server cannot use up what a live one needs.
            Some((left / 2).clamp(lease / 10, lease / 3))
        } else if self.has_tried_all() {
            // They may all be slow, and haste would then get a lease from none.
            None
        } else {
            Some((lease / 3).max(LEAST_UNHURRIED_PATIENCE))
        }
    }

    fn has_tried_all(&self) -> bool {
        self.failures >= self.servers()
    }

    fn servers(&self) -> usize {
        self.endings.len()
    }
}
