//! Which gates may hold a lease. A gate is in the log before its first, and stays there until its
//! last has certainly run out.

use std::time::Duration;

use gate_core::protocol::Instant;
use jiff::SignedDuration;

use super::{Now, Plane, millis};
use crate::api::types;
use crate::ledger::{Event, GateId, Standing};

/// A gate is struck off after this many leases without one, and no sooner than `MIN_PATIENCE`.
const PATIENCE_LEASES: u32 = 3;
const MIN_PATIENCE: Duration = Duration::from_millis(1500);
/// How long a lost gate can still come back and settle what it borrowed.
const MEMORY: SignedDuration = SignedDuration::from_hours(7 * 24);

/// What this run knows of a gate in the ledger.
#[derive(Debug)]
pub(super) struct Presence {
    /// When it was last enrolled, leased or struck off, or else when this run began.
    since: Instant,
    leased_at: Option<Instant>,
    pub(super) confirmed: Option<u64>,
}

impl Presence {
    pub(super) fn new(now: Instant) -> Self {
        Self { since: now, leased_at: None, confirmed: None }
    }

    pub(super) fn leased(&mut self, now: Instant) {
        (self.since, self.leased_at) = (now, Some(now));
    }
}

impl Plane {
    pub(crate) fn gates(&self, now: Instant) -> Vec<types::Gate> {
        let session = |id: GateId| self.sessions.values().find(|session| session.gate == id);
        let describe = |id: GateId, name: &str, standing: Option<Standing>| {
            let presence = self.roster.get(&id);
            let last_lease =
                presence.and_then(|presence| presence.leased_at).map(|at| now.since(at));
            let state = match standing {
                Some(Standing::Enrolled) if last_lease.is_some_and(|age| age < self.lease) => {
                    "live"
                }
                _ if session(id).is_some_and(|session| session.confirmed.is_none()) => "syncing",
                None => "syncing",
                Some(Standing::Enrolled) => "silent",
                Some(Standing::StruckOff) => "struck_off",
                Some(Standing::Lost) => "lost",
            };
            let slices =
                self.ledger.slices_of(id).map(|grant| self.ledger.account(id, grant).outstanding());
            types::Gate {
                gate: name.to_owned(),
                id: id.to_string(),
                state: state.to_owned(),
                connected: session(id).is_some(),
                revision: presence.and_then(|presence| presence.confirmed),
                last_lease_ms: last_lease.map(millis),
                holding: slices.fold(0, u64::saturating_add),
            }
        };
        let known =
            self.ledger.gates().map(|gate| describe(gate.id, &gate.name, Some(gate.standing)));
        let new = self.sessions.values().filter(|session| self.ledger.gate(session.gate).is_none());
        let mut gates = Vec::from_iter(
            known.chain(new.map(|session| describe(session.gate, &session.name, None))),
        );
        gates.sort_by(|one, other| one.gate.cmp(&other.gate));
        gates
    }

    pub(super) fn patience(&self) -> Duration {
        (self.lease * PATIENCE_LEASES).max(MIN_PATIENCE)
    }

    /// Whether every gate that may hold a lease has applied that revision.
    pub(super) fn all_have_confirmed(&self, revision: u64) -> bool {
        revision == 0
            || self.ledger.leaseholders().all(|gate| self.has_confirmed(gate.id, revision))
    }

    pub(super) fn has_confirmed(&self, gate: GateId, revision: u64) -> bool {
        self.roster.get(&gate).is_some_and(|presence| presence.confirmed >= Some(revision))
    }

    pub(super) fn review_roster(&mut self, now: Now) {
        let mut events = Vec::new();
        // Only once it has synced, so that a long first sync holds up no receipt.
        for session in self.sessions.values().filter(|session| session.heartbeat.is_some()) {
            if session.confirmed.is_some() && !self.ledger.is_enrolled(session.gate) {
                let presence =
                    Presence { confirmed: session.confirmed, ..Presence::new(now.clock) };
                self.roster.insert(session.gate, presence);
                events.push(Event::GateEnrolled { gate: session.gate, name: session.name.clone() });
            }
        }
        self.record(now, std::mem::take(&mut events));

        for gate in self.ledger.gates() {
            let since = self.roster.get(&gate.id).map_or(now.clock, |presence| presence.since);
            events.extend(match gate.standing {
                Standing::Enrolled if now.clock.since(since) >= self.patience() => {
                    self.roster.entry(gate.id).and_modify(|presence| presence.since = now.clock);
                    Some(Event::GateStruckOff { gate: gate.id })
                }
                Standing::StruckOff if now.clock >= self.fence(since) => {
                    Some(Event::GateLost { gate: gate.id })
                }
                Standing::Lost
                    if now.wall.duration_since(gate.since) >= MEMORY
                        && self.sessions.values().all(|session| session.gate != gate.id) =>
                {
                    self.roster.remove(&gate.id);
                    Some(Event::GateForgotten { gate: gate.id })
                }
                _ => None,
            });
        }
        if !events.is_empty() {
            self.log_usage(now);
            self.record(now, events);
        }
    }
}
