//! The gates, and what the observers among them would have refused.

use ledger::{Ledger, Principal};
use model::api::{Gate, Observation};
use model::time::millis;
use plane::{GateHealth, GateStatus};

/// In all, so that a fleet of observers makes no long read. Each gate gets an even share.
const OBSERVATIONS: usize = 4096;
const LEAST_PER_GATE: usize = 4;

pub fn gates(ledger: &Ledger, principal: &Principal, gates: Vec<GateStatus>) -> Vec<Gate> {
    let observers = gates.iter().filter(|it| it.observes).count();
    let share = (OBSERVATIONS / observers.max(1)).max(LEAST_PER_GATE);
    let is_confined = principal.top().is_some();
    let show = |status: GateStatus| {
        let slices = ledger.slices_of(status.id).filter(|grant| ledger.reaches(principal, *grant));
        let lent = slices.map(|grant| ledger.account(status.id, grant).outstanding());
        Gate {
            id: status.id.to_string(),
            state: gate_state(status.health).to_owned(),
            connected: status.is_connected,
            revision: status.confirmed,
            lease_age_ms: status.lease_age.map(millis),
            lent: lent.fold(0, u64::saturating_add),
            observes: status.observes,
            would_refuse: observations(ledger, principal, &status, share),
            token: Some(status.token).filter(|name| !name.is_empty() && !is_confined),
            gate: status.name,
        }
    };
    gates.into_iter().map(show).collect()
}

pub(crate) fn gate_state(health: GateHealth) -> &'static str {
    match health {
        GateHealth::Live => "live",
        GateHealth::Syncing => "syncing",
        GateHealth::Silent => "silent",
        GateHealth::StruckOff => "struck_off",
        GateHealth::Lost => "lost",
    }
}

fn observations(
    ledger: &Ledger,
    principal: &Principal,
    gate: &GateStatus,
    most: usize,
) -> Vec<Observation> {
    let is_visible = |it: &&plane::Observation| {
        gate.observes
            && it.grant.map_or(principal.top().is_none(), |id| ledger.reaches(principal, id))
    };
    let mut rows = Vec::from_iter(gate.observations.iter().filter(is_visible));
    rows.sort_by_key(|it| std::cmp::Reverse(it.requests));
    let show = |it: &plane::Observation| Observation {
        reason: it.reason.clone(),
        grant: it.grant.map(|id| ledger.name_of(id)),
        model: Some(it.model.clone()).filter(|model| !model.is_empty()),
        requests: it.requests,
    };
    rows.into_iter().take(most).map(show).collect()
}
