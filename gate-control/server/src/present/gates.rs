//! The gates, and what the observers among them would have refused.

use jiff::Timestamp;
use ledger::{Ledger, Principal};
use model::api::{Gate, GateCounts, Observation};
use model::time::millis;
use plane::{GateHealth, GateStatus};

/// In all, so that a fleet of observers makes no long read. Each gate gets an even share.
const OBSERVATIONS: usize = 4096;
const LEAST_PER_GATE: usize = 4;

pub fn gates(
    ledger: &Ledger,
    principal: &Principal,
    gates: Vec<GateStatus>,
    now: Timestamp,
) -> Vec<Gate> {
    let observers = gates.iter().filter(|it| it.observes).count();
    let share = (OBSERVATIONS / observers.max(1)).max(LEAST_PER_GATE);
    let is_confined = principal.top().is_some();
    let show = |status: GateStatus| {
        let slices = ledger.slices_of(status.id).filter(|grant| ledger.reaches(principal, *grant));
        let lent = slices.map(|grant| ledger.account(status.id, grant).outstanding());
        Gate {
            id: status.id.to_string(),
            state: gate_state(status.health).to_owned(),
            state_detail: detail(&status).map(str::to_owned),
            state_since: match status.health {
                GateHealth::Silent => status.lease_age.and_then(|age| now.checked_sub(age).ok()),
                GateHealth::Syncing => None,
                _ => status.since,
            },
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

pub(crate) fn gate_counts(gates: &[GateStatus]) -> GateCounts {
    let count = |test: fn(&&GateStatus) -> bool| gates.iter().filter(test).count() as u64;
    let live = count(|it| it.health == GateHealth::Live);
    let enforcing = count(|it| it.health == GateHealth::Live && !it.observes);
    GateCounts {
        live,
        enforcing,
        in_trouble: gates.len() as u64 - live,
        observing: count(|it| it.observes),
    }
}

fn detail(gate: &GateStatus) -> Option<&'static str> {
    Some(match (gate.health, gate.observes) {
        (GateHealth::Live, false) => return None,
        (GateHealth::Live | GateHealth::Syncing, true) => {
            "It only observes, and enforces nothing until it has a gate's token."
        }
        (_, true) => {
            "It enforces nothing, and has stopped reporting. If its engine is gone, forget it."
        }
        (GateHealth::Syncing, _) => "It denies everything until it has caught up.",
        (GateHealth::Silent | GateHealth::StruckOff, _) => {
            "Its lease has run out, so it denies everything until it connects again."
        }
        (GateHealth::Lost, _) => {
            "It left without closing, and denies everything if it still runs. If its engine is gone, forget it."
        }
    })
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
