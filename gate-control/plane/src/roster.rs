//! Which gates may hold a lease. A gate is in the log before its first, and stays there until its
//! last has certainly run out.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use gate_protocol::Instant;
use ledger::{Command, Entry, Event, Gate, GateId, Standing};
use model::problem::{Result, refuse};

use super::leases::Leases;
use super::peers::UnsentImpacts;
use super::{Dismissal, Now, Observation, Plane, TICK};

/// A gate is struck off after this many leases without one, and no sooner than `MIN_SILENCE_LIMIT`.
const SILENT_LEASES: u32 = 3;
const MIN_SILENCE_LIMIT: Duration = Duration::from_millis(1500);

/// What this run knows of a gate in the ledger.
#[derive(Debug, Default)]
pub(super) struct TrackedGate {
    /// When it was last enrolled, leased or struck off, or else when this run began.
    pub(super) since: Instant,
    pub(super) leased_at: Option<Instant>,
    /// By any of its streams, so no stop may rest on it.
    pub(super) confirmed: Option<u64>,
    pub(super) leases: Leases,
    /// The revision that last enrolled it, or 0 if that was before this run.
    pub(super) enrolled_at: u64,
    /// Among replicas, present while its latest stream is this one's: when that stream's lease ends.
    own_lease_until: Option<Instant>,
    /// Whether its latest stream has said goodbye.
    is_closing: bool,
    /// When another replica last said that it has this gate.
    seen_by_peer_at: Option<Instant>,
    pub(super) unsent_impacts: UnsentImpacts,
    pub(super) observations: Arc<[Observation]>,
    /// Whether the other replicas have yet to hear of them.
    pub(super) are_observations_unsent: bool,
}

impl TrackedGate {
    /// For a gate from before this run, whose leases have run out by `fence`.
    pub(super) fn inherited(gate: &Gate, now: Instant, fence: Instant) -> Self {
        let fence = if gate.standing == Standing::Lost { now } else { fence };
        Self { since: now, leases: Leases::inherited(fence), ..Self::default() }
    }

    pub(super) fn leased(&mut self, now: Instant, until: Instant) {
        (self.since, self.leased_at) = (now, Some(now));
        self.leases.grant(until);
        self.own_lease_until = self.own_lease_until.map(|before| before.max(until));
    }

    pub(super) fn begin_stream(&mut self, fence: Instant) {
        self.leases.begin_stream(fence);
        self.is_closing = false;
    }

    pub(super) fn close_stream(&mut self, now: Instant) {
        self.leases.end_by(now);
        self.is_closing = true;
    }

    pub(super) fn is_connected_elsewhere(&self, lease: Duration, now: Instant) -> bool {
        self.seen_by_peer_at.is_some_and(|at| now.since(at) < lease / 2)
    }
}

impl Plane {
    pub(super) fn silence_limit(&self) -> Duration {
        (self.lease * SILENT_LEASES).max(MIN_SILENCE_LIMIT)
    }

    /// The latest revision that every gate which may hold a lease has applied.
    pub(super) fn confirmed_by_all(&self) -> u64 {
        let confirmed = |gate: &Gate| self.roster.get(&gate.id)?.confirmed;
        self.ledger.leaseholders().map(|it| confirmed(it).unwrap_or(0)).min().unwrap_or(u64::MAX)
    }

    /// Time in which the plane did not run is no gate's silence.
    pub(super) fn discount_stall(&mut self, now: Instant) {
        let gap = now.since(std::mem::replace(&mut self.ran_at, now));
        if gap > 2 * TICK {
            let sessions = self.sessions.values_mut().map(|session| &mut session.progress_at);
            for at in self.roster.values_mut().map(|tracked| &mut tracked.since).chain(sessions) {
                *at = (*at + gap).min(now).max(*at);
            }
        }
    }

    /// Another replica has this gate. That only ever puts off striking it off, or giving it up.
    pub(super) fn note_peer_gate(
        &mut self,
        gate: GateId,
        leased_ago: Option<Duration>,
        now: Instant,
    ) {
        let Some(tracked) = self.roster.get_mut(&gate) else { return };
        tracked.seen_by_peer_at = Some(now);
        if let Some(at) = leased_ago.map(|ago| now - ago) {
            tracked.since = tracked.since.max(at);
            tracked.leased_at = tracked.leased_at.max(Some(at));
        }
    }

    /// Refuses to forget a gate that is on its way back, whose counts would no longer match.
    pub(super) fn check_is_away(&self, command: &Command) -> Result<()> {
        if let Command::ForgetGate { gate, .. } = command
            && self.ledger.gate_to_forget(gate).is_ok_and(|id| self.session_ids.contains_key(&id))
        {
            refuse!(Conflict, "that gate has connected again");
        }
        Ok(())
    }

    pub(super) fn review_roster(&mut self, now: Now) {
        // Only once it has synced, so that a long first sync holds up no receipt.
        let ready = self.sessions.values().filter(|session| {
            let is_due = match self.ledger.gate(session.gate) {
                Some(gate) if session.is_latest && gate.standing == Standing::Enrolled => {
                    gate.token != session.token
                }
                _ => session.heartbeat.is_some(),
            };
            is_due && session.confirmed.is_some()
        });
        let ready = BTreeMap::from_iter(
            ready.map(|it| (it.gate, (it.name.clone(), it.number, it.token.clone()))),
        );
        let others = self.ledger.gates().filter(|gate| !ready.contains_key(&gate.id));
        let mut surplus =
            self.ledger.lost_gates().count().saturating_sub(self.ledger.bounds.kept_lost);
        let is_due = |event: &Event| {
            !matches!(event, Event::GateForgotten { .. })
                || surplus.checked_sub(1).map(|less| surplus = less).is_some()
        };
        let departures =
            Vec::from_iter(others.filter_map(|gate| self.departure(gate, now)).filter(is_due));
        let is_lost =
            |gate: &GateId| self.ledger.gate(*gate).is_some_and(|it| it.standing == Standing::Lost);
        // Their slices are about to count in another way, so a replay must know what was spent of them.
        let mut moved = BTreeSet::from_iter(ready.keys().copied().filter(is_lost));
        moved.extend(departures.iter().filter_map(|event| match *event {
            Event::GateLost { gate }
            | Event::GateClosed { gate }
            | Event::GateForgotten { gate } => Some(gate),
            _ => None,
        }));
        if !moved.is_empty() {
            self.post_where(now, |_, (gate, _)| moved.contains(&gate));
        }
        let enrol =
            |(gate, (name, stream, token))| Event::GateEnrolled { gate, name, stream, token };
        self.record(now, ready.into_iter().map(enrol));
        self.record(now, departures);
    }

    /// Times count from when a change of standing was seen to be committed. Until its commit,
    /// another replica could still grant a lease.
    pub(super) fn observe_standing(&mut self, event: &Event, revision: u64, now: Instant) {
        let (fence, is_shared) = (self.fence(now), self.is_shared());
        match *event {
            Event::GateEnrolled { gate, .. } => {
                let tracked = self.roster.entry(gate).or_default();
                (tracked.since, tracked.enrolled_at, tracked.own_lease_until) =
                    (now, revision, None);
                tracked.begin_stream(fence);
                if is_shared {
                    tracked.leases.grant_unseen();
                }
            }
            Event::GateLapsed { gate } => {
                let tracked = self.roster.entry(gate).or_default();
                tracked.leases.end_by(now);
                tracked.own_lease_until = None;
                self.session_of(gate).into_iter().for_each(|session| session.is_latest = false);
            }
            Event::GateLost { gate } => {
                let grants = Vec::from_iter(self.ledger.slices_of(gate));
                grants.into_iter().for_each(|grant| self.note_charge(grant, now));
            }
            Event::GateStruckOff { gate } => {
                let tracked = self.roster.entry(gate).or_default();
                tracked.since = now;
                tracked.leases.end_by(fence);
            }
            Event::GateClosed { gate } | Event::GateForgotten { gate } => {
                self.roster.remove(&gate);
                self.usage.forget(gate);
                self.stop_waiting_for(gate);
                // Its accounts are gone, which only a new stream can tell it.
                self.dismiss_gate(gate, Dismissal::Silent);
            }
            _ => {}
        }
    }

    /// Call for each of this replica's own entries, once it has been observed.
    pub(super) fn accept_enrolled_streams(&mut self, entry: &Entry, now: Instant) {
        for (gate, _) in enrolments(entry) {
            let first_lease_due = self.is_shared().then(|| now + self.lease);
            self.roster.entry(gate).and_modify(|it| it.own_lease_until = first_lease_due);
            let Some(session) = self.session_of(gate) else { continue };
            session.is_latest = true;
            if let Some(revision) = session.confirmed {
                self.note_confirmation(gate, revision, true, 0, now);
                self.relay_confirmation(gate, None);
            }
        }
    }

    /// Call for each entry of another replica. A stream that the gate opened later is enrolled again.
    pub(super) fn yield_enrolled_streams(&mut self, entry: &Entry) {
        for (gate, stream) in enrolments(entry) {
            let Some(session) = self.session_of(gate) else { continue };
            session.is_latest = false;
            if (1..=stream).contains(&session.number) {
                self.dismiss_gate(gate, Dismissal::Replaced);
            }
        }
    }

    /// The gate's next step towards leaving the roster, if one is due.
    fn departure(&self, gate: &Gate, now: Now) -> Option<Event> {
        let &TrackedGate { since, is_closing, own_lease_until, ref leases, .. } =
            self.roster.get(&gate.id)?;
        let is_asking = || {
            let session = self.session_ids.get(&gate.id).and_then(|id| self.sessions.get(id));
            session.is_some_and(|it| it.heartbeat.is_some() && !it.behind)
        };
        match gate.standing {
            // It stays in the log for as long as an earlier stream may hold a lease.
            _ if is_closing && now.clock >= leases.end() => {
                Some(Event::GateClosed { gate: gate.id })
            }
            Standing::Enrolled if now.clock.since(since) >= self.silence_limit() => {
                Some(Event::GateStruckOff { gate: gate.id })
            }
            // Other replicas cannot see that, and each of their writes would wait a lease for it.
            Standing::Enrolled
                if own_lease_until.is_some_and(|at| now.clock >= at) && !is_asking() =>
            {
                Some(Event::GateLapsed { gate: gate.id })
            }
            Standing::StruckOff if now.clock >= self.fence(since) => {
                Some(Event::GateLost { gate: gate.id })
            }
            Standing::Lost
                if gate.is_long_lost(now.wall) && !self.session_ids.contains_key(&gate.id) =>
            {
                Some(Event::GateForgotten { gate: gate.id })
            }
            _ => None,
        }
    }
}

/// Each gate that the entry enrols, with the number of its stream.
fn enrolments(entry: &Entry) -> impl Iterator<Item = (GateId, u64)> {
    entry.changes.iter().filter_map(|change| match change.event {
        Event::GateEnrolled { gate, stream, .. } => Some((gate, stream)),
        _ => None,
    })
}
