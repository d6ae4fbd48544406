//! What a lone control plane lets another thread promise while the plane is busy, or its store is.
//!
//! That thread renews only the streams that have been sent all that is committed. It is stopped, and
//! its leases are noted here, before anything new is sent and before any fence is worked out.

use std::time::Duration;

use gate_protocol::{Instant, wire};
use jiff::Timestamp;
use ledger::{Command, Commit, Entry, Event, GateId, GrantId};
use model::time::millis;

use super::{Now, Plane, SessionId, with_drift};

/// A large fleet is asked to send no more heartbeats than one in this time, as far as its lease allows.
/// At the usual pace they would take the processor that stops and renewals need.
const HEARTBEAT_SPACING: Duration = Duration::from_millis(1);

/// The most missed check-ins that a lease names. With more, gates hold every grant that checks in
/// until they are logged.
const CHECK_INS_PER_LEASE: usize = 1024;

#[derive(Clone, Debug)]
pub struct LeaseTerms {
    length: Duration,
    heartbeat: Duration,
    /// The first deadline that is not yet in the log.
    next_deadline: Option<Timestamp>,
    /// The first deadlines of check-ins, in order, and one more than a lease can name.
    check_ins: Vec<(Instant, GrantId)>,
}

/// A stream that may be granted leases.
#[derive(Clone, Copy, Debug)]
pub struct Renewable {
    pub session: SessionId,
    gate: GateId,
    /// The last that it was sent.
    revision: u64,
    obeys_terms: bool,
}

impl LeaseTerms {
    /// Whether a deadline has passed that is not yet in the log.
    pub fn is_overdue(&self, now: Now) -> bool {
        self.next_deadline.is_some_and(|due| due <= now.wall) || self.missed(now).next().is_some()
    }

    fn missed(&self, now: Now) -> impl Iterator<Item = u64> {
        self.check_ins
            .iter()
            .take_while(move |(due, _)| *due <= now.clock)
            .map(|(_, grant)| grant.0)
    }

    /// The answer to a heartbeat that arrived before `now` was read. There is none for a gate that
    /// would allow what a deadline or one of `holds` stops.
    pub fn lease(
        &self,
        stream: Renewable,
        nonce: u64,
        now: Now,
        holds: Vec<wire::Hold>,
    ) -> Option<wire::Lease> {
        let is_plain = holds.is_empty() && !self.is_overdue(now);
        let all_overdue = self.missed(now).count() > CHECK_INS_PER_LEASE;
        (is_plain || stream.obeys_terms).then(|| wire::Lease {
            nonce,
            revision: stream.revision,
            lease_ms: millis(self.length),
            wall_ns: nanos(now.wall),
            overdue: self.missed(now).take_while(|_| !all_overdue).collect(),
            all_overdue,
            holds,
            heartbeat_ms: millis(self.heartbeat),
        })
    }
}

impl Plane {
    /// Call only when the ledger is as committed.
    pub fn lease_terms(&self) -> LeaseTerms {
        let next_deadline = self.ledger.tree().timers().next().map(|(due, _)| due);
        // A replica's gates need the usual pace, to leave it in time if it fails.
        let gates = if self.is_shared() { 0 } else { self.sessions.len() };
        let heartbeat = HEARTBEAT_SPACING * u32::try_from(gates).unwrap_or(u32::MAX);
        let check_ins = self.check_ins.deadlines().take(CHECK_INS_PER_LEASE + 1).collect();
        LeaseTerms { length: self.lease, heartbeat, next_deadline, check_ins }
    }

    /// In the order of their sessions. Call only when every output has been sent.
    pub fn renewable(&self) -> impl Iterator<Item = Renewable> {
        let current = self.sessions.iter().filter(|(_, it)| !it.behind && it.is_latest);
        current.filter(|(_, it)| self.ledger.is_enrolled(it.gate)).map(|(&session, it)| Renewable {
            session,
            gate: it.gate,
            revision: it.sent,
            obeys_terms: it.obeys_lease_terms,
        })
    }

    /// The stream was granted a lease at that time, for the heartbeat with that nonce.
    pub fn note_lease(&mut self, stream: Renewable, nonce: u64, at: Instant) {
        if let Some(tracked) = self.roster.get_mut(&stream.gate) {
            tracked.leased(at, at + with_drift(self.lease));
        }
        if let Some(session) = self.sessions.get_mut(&stream.session) {
            session.answered = session.answered.max(Some(nonce));
            session.heartbeat.take_if(|waiting| *waiting <= nonce);
        }
    }

    /// What a lease must carry while that is being appended. `None` if a stop is under way which no
    /// one hold covers, so that no lease may be granted.
    pub fn holds_for(&self, commit: &Commit) -> Option<Vec<wire::Hold>> {
        // A file's stops bind from their commit, since its entry may take longer than a lease to store.
        let is_apply = |entry: &&Entry| {
            entry.header.write.as_ref().is_some_and(|it| it.action == Command::APPLY)
        };
        let applies =
            Vec::from_iter(commit.entries.iter().filter(is_apply).map(|it| it.header.revision));
        let task = self.ledger.next_task().filter(|task| !applies.contains(&task.revision));
        if task.is_some_and(|task| task.plan.action.is_stop()) {
            return None;
        }
        let stops = commit.entries.iter().filter(|entry| match entry.continues() {
            _ if applies.contains(&entry.continues().unwrap_or(entry.header.revision)) => false,
            Some(task) => {
                self.ledger.meta().recent_stops.contains(&task)
                    || entry.events().into_iter().any(Event::is_stop)
            }
            None => entry.stops_inference(),
        });
        stops.map(|entry| self.hold_for(entry)).collect()
    }

    fn hold_for(&self, stop: &Entry) -> Option<wire::Hold> {
        let (operation, events) = (stop.header.write.as_ref()?.nonce.prefix(), stop.events());
        let tops = self.ledger.tree().topmost(events.iter().filter_map(|event| event.grant()));
        match (&events[..], &tops[..]) {
            ([Event::FleetPaused | Event::ModelPaused { .. }], _) => {
                Some(wire::Hold { operation, grant: None })
            }
            (_, [top]) => Some(wire::Hold { operation, grant: Some(top.0) }),
            _ => None,
        }
    }
}

/// Since the Unix epoch, as gates compare them.
pub(super) fn nanos(time: Timestamp) -> u64 {
    time.as_nanosecond().max(0).try_into().unwrap_or(u64::MAX)
}
