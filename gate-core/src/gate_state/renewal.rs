//! Heartbeats, and the lease that their answers grant.
//!
//! Only `Renewal::renew` extends the lease, and it counts from when the heartbeat was sent.

use std::collections::VecDeque;
use std::time::Duration;

use gate_protocol::{Instant, MAX_LEASE, wire};

use crate::error::LinkError;
use crate::shared::Shared;

const HEARTBEATS_PER_LEASE: u32 = 5;
/// An answer to an older heartbeat than these would grant a lease that has already run out.
const REMEMBERED_HEARTBEATS: usize = 2 * HEARTBEATS_PER_LEASE as usize;
/// Paces the timers until a control plane has named its lease's length. It grants nothing.
const ASSUMED_LEASE: Duration = Duration::from_millis(500);

/// What the link knows of the lease, across streams. Its end is in the atomic that checks read.
#[derive(Debug)]
pub(super) struct Renewal {
    lease_length: Duration,
    /// Between heartbeats, as the control plane of a large fleet has asked.
    asked_period: Duration,
    is_leased: bool,
    /// The end of the lease that was just replaced, which may have passed before its renewal landed.
    replaced_lease: Option<Instant>,
    last_nonce: u64,
    /// The nonce and the length of the answer that the lease rests on.
    granted: Option<(u64, Duration)>,
}

/// A sound answer to one of this stream's heartbeats.
#[derive(Clone, Copy, Debug)]
pub(super) struct Answer {
    nonce: u64,
    sent: Instant,
}

/// One stream's heartbeats.
#[derive(Debug, Default)]
pub(super) struct Heartbeats {
    due_at: Instant,
    /// Nonces, and when each was sent.
    sent: VecDeque<(u64, Instant)>,
}

impl Heartbeats {
    pub(super) fn due_at(&self) -> Instant {
        self.due_at
    }
}

impl Renewal {
    pub(super) fn new() -> Self {
        Self {
            lease_length: ASSUMED_LEASE,
            asked_period: Duration::ZERO,
            is_leased: false,
            replaced_lease: None,
            last_nonce: 0,
            granted: None,
        }
    }

    pub(super) fn lease_length(&self) -> Duration {
        self.lease_length
    }

    pub(super) fn set_lease_length(&mut self, millis: u64) -> Result<(), LinkError> {
        self.lease_length = Some(Duration::from_millis(millis))
            .filter(|lease| !lease.is_zero() && *lease <= MAX_LEASE)
            .ok_or(LinkError::Protocol("a lease of impossible length"))?;
        Ok(())
    }

    /// Whether the lease was running when the link last looked. No check depends on it.
    pub(super) fn is_leased(&self) -> bool {
        self.is_leased
    }

    /// Counts a lease that has run out, and wakes those who wait. Checks read the clock themselves.
    pub(super) fn notice_lapse(&mut self, shared: &Shared, now: Instant) {
        if self.is_leased && now >= shared.atomics.lease.until() {
            self.is_leased = false;
            shared.counters.count_lapse();
            shared.wake_waiters();
        }
        if self.replaced_lease.take().is_some_and(|until| now >= until) {
            shared.wake_waiters();
        }
    }

    /// The heartbeat to send, if one is due.
    pub(super) fn poll_heartbeat(
        &mut self,
        heartbeats: &mut Heartbeats,
        now: Instant,
    ) -> Option<wire::Heartbeat> {
        if now < heartbeats.due_at {
            return None;
        }
        self.last_nonce += 1;
        heartbeats.due_at = now + self.heartbeat_period();
        if heartbeats.sent.len() == REMEMBERED_HEARTBEATS {
            heartbeats.sent.pop_front();
        }
        heartbeats.sent.push_back((self.last_nonce, now));
        Some(wire::Heartbeat { nonce: self.last_nonce })
    }

    /// Tests the answer to a heartbeat, and returns it unless the lease is better left as it is.
    /// `applied` is the gate's revision, once this stream has brought a whole update.
    pub(super) fn verify(
        &mut self,
        heartbeats: &mut Heartbeats,
        applied: Option<u64>,
        lease: &wire::Lease,
        now: Instant,
    ) -> Result<Option<Answer>, LinkError> {
        if applied != Some(lease.revision) {
            return Err(LinkError::Protocol(
                "a lease on a revision that this gate has not applied",
            ));
        }
        if lease.nonce > self.last_nonce {
            return Err(LinkError::Protocol("an answer to a heartbeat that was never sent"));
        }
        self.set_lease_length(lease.lease_ms)?;
        self.asked_period = Duration::from_millis(lease.heartbeat_ms);
        // A shorter lease could run out before the heartbeat that was planned under the longer one.
        heartbeats.due_at = heartbeats.due_at.min(now + self.heartbeat_period());
        let answered = heartbeats.sent.iter().find(|(nonce, _)| *nonce == lease.nonce);
        let is_overtaken = self
            .granted
            .is_some_and(|(nonce, length)| lease.nonce < nonce && length == self.lease_length);
        Ok(answered.filter(|_| !is_overtaken).map(|&(nonce, sent)| Answer { nonce, sent }))
    }

    /// Replaces the lease, and returns whether the new one is still running.
    pub(super) fn renew(&mut self, shared: &Shared, answer: Answer, now: Instant) -> bool {
        let Answer { nonce, sent } = answer;
        self.granted = Some((nonce, self.lease_length));
        let replaced = shared.atomics.lease.until();
        let was_stale = now >= replaced;
        if was_stale && self.is_leased {
            // This thread was starved or frozen, so no timer saw the lease end.
            shared.counters.count_lapse();
        }
        shared.counters.set_lag(now.since(sent));
        self.replaced_lease = (!was_stale).then_some(replaced);
        // Counting from the sending means that a delayed answer extends nothing.
        let until = sent + self.lease_length;
        shared.atomics.lease.set(until);
        shared.clear_problem();
        if was_stale || !self.is_leased || now >= until {
            shared.wake_waiters();
        }
        self.is_leased = now < until;
        self.is_leased
    }

    fn heartbeat_period(&self) -> Duration {
        let usual = self.lease_length / HEARTBEATS_PER_LEASE;
        self.asked_period.clamp(usual, 2 * usual)
    }
}
