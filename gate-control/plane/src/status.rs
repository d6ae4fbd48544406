//! How each gate is doing, for those who watch the fleet. No decision rests on it.

use std::sync::Arc;
use std::time::Duration;

use gate_protocol::Instant;
use jiff::Timestamp;
use ledger::{Gate, GateId, Standing};

use super::{Observation, Plane};

#[derive(Clone, Debug)]
pub struct GateStatus {
    pub id: GateId,
    pub name: String,
    pub health: GateHealth,
    /// When the log last changed its standing.
    pub since: Option<Timestamp>,
    /// To this replica or another.
    pub is_connected: bool,
    /// The last revision that it confirmed to this run.
    pub confirmed: Option<u64>,
    /// Since this run last granted it a lease.
    pub lease_age: Option<Duration>,
    /// The name of its token, or empty if that is not known.
    pub token: String,
    pub observes: bool,
    pub observations: Arc<[Observation]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GateHealth {
    Live,
    Syncing,
    /// Its lease has run out.
    Silent,
    StruckOff,
    /// Writes no longer wait for it.
    Lost,
}

impl Plane {
    /// In the order of their names.
    pub fn gates(&self, now: Instant) -> Vec<GateStatus> {
        let session = |id: GateId| self.sessions.get(self.session_ids.get(&id)?);
        let describe = |id: GateId, name: &str, token: &str, known: Option<&Gate>| {
            let tracked = self.roster.get(&id);
            let last_lease = tracked.and_then(|tracked| tracked.leased_at).map(|at| now.since(at));
            let health = match known.map(|gate| gate.standing) {
                Some(Standing::Enrolled) if last_lease.is_some_and(|age| age < self.lease) => {
                    GateHealth::Live
                }
                _ if session(id).is_some_and(|session| session.confirmed.is_none()) => {
                    GateHealth::Syncing
                }
                None => GateHealth::Syncing,
                Some(Standing::Enrolled) => GateHealth::Silent,
                Some(Standing::StruckOff) => GateHealth::StruckOff,
                Some(Standing::Lost) => GateHealth::Lost,
            };
            GateStatus {
                name: name.to_owned(),
                id,
                health,
                since: known.map(|gate| gate.since),
                is_connected: session(id).is_some()
                    || tracked.is_some_and(|it| it.is_connected_elsewhere(self.lease, now)),
                confirmed: tracked.and_then(|tracked| tracked.confirmed),
                lease_age: last_lease,
                token: token.to_owned(),
                observes: self.ledger.is_observer_token(token),
                observations: tracked.map(|it| Arc::clone(&it.observations)).unwrap_or_default(),
            }
        };
        let known =
            self.ledger.gates().map(|gate| describe(gate.id, &gate.name, &gate.token, Some(gate)));
        let new = self.sessions.values().filter(|session| self.ledger.gate(session.gate).is_none());
        let mut gates =
            Vec::from_iter(known.chain(
                new.map(|session| describe(session.gate, &session.name, &session.token, None)),
            ));
        gates.sort_by(|one, other| one.name.cmp(&other.name));
        gates
    }
}
