//! Turns the ledger's values into the API's answers.

mod approvals;
mod receipts;

use model::api as types;
use model::time::millis;
use ledger::{Actor, Grant, GrantId, Ledger};
use plane::{GateHealth, GateStatus};

pub(crate) use self::approvals::{ShownApproval, StoredAction, approval, approval_stats};
pub use self::receipts::{Done, done, stored_receipt};

pub(crate) fn actor(ledger: &Ledger, actor: &Actor) -> String {
    actor_named(actor, |id| ledger.name_of(id))
}

pub(crate) fn actor_named(actor: &Actor, name_of: impl Fn(GrantId) -> String) -> String {
    match actor {
        Actor::System => "system".to_owned(),
        Actor::Token(name) => format!("token:{name}"),
        Actor::Grant(id) => format!("grant:{}", name_of(*id)),
    }
}

/// Its ancestors may have left memory too, so nothing is taken from them.
pub(crate) fn evicted_grant(evicted: &Grant) -> types::Grant {
    let parent = evicted.details.name.rsplit_once('/').map(|(parent, _)| parent.to_owned());
    types::Grant {
        parent: parent.or(evicted.parent.map(|id| format!("id:{id}"))),
        state: evicted.state(),
        state_from: None,
        remaining: evicted.available(),
        ..grant(&Ledger::default(), evicted)
    }
}

pub fn grant(ledger: &Ledger, grant: &Grant) -> types::Grant {
    let (state, from) = ledger.state(grant.id);
    types::Grant {
        name: grant.name(),
        id: grant.id.to_string(),
        parent: grant.parent.map(|parent| ledger.name_of(parent)),
        state,
        state_from: match from {
            Some(from) => (from.id != grant.id).then(|| from.name()),
            None => Some("*".to_owned()),
        },
        version: grant.version,
        owner: grant.details.owner.clone(),
        purpose: grant.details.purpose.clone(),
        models: grant.details.models.clone(),
        labels: grant.details.labels.clone(),
        budget: grant.budget,
        spent: grant.usage.spent,
        lent: grant.usage.lent,
        unaccounted: grant.usage.unaccounted,
        remaining: ledger.tree().ancestors(grant.id).filter_map(Grant::available).min(),
        created_at: grant.created_at,
        expires_at: grant.expires_at,
        review_at: grant.review.map(|review| review.at),
        key_generation: grant.generation,
        delegated: grant.delegated,
        children: ledger.tree().live_children(grant.id),
        has_children: ledger.tree().children(grant.id).any(Grant::is_current),
    }
}

pub fn gate(status: GateStatus) -> types::Gate {
    types::Gate {
        gate: status.name,
        id: status.id.to_string(),
        state: gate_state(status.health).to_owned(),
        connected: status.is_connected,
        revision: status.confirmed,
        lease_age_ms: status.lease_age.map(millis),
        lent: status.lent,
    }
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
