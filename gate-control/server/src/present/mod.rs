//! Turns the ledger's values into the API's answers.

mod approvals;
mod gates;
mod receipts;
mod states;

use jiff::Timestamp;
use ledger::{Actor, Balance, Grant, GrantId, Ledger};
use model::api as types;

pub(crate) use self::approvals::{ShownApproval, StoredAction, approval, approval_stats};
pub use self::gates::gates;
pub(crate) use self::gates::{gate_counts, gate_state};
pub use self::receipts::{Done, done, stored_receipt};
pub(crate) use self::states::{Words, state, state_of, switch_words, words};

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
    let (ledger, now) = (Ledger::default(), evicted.created_at);
    let for_life = ledger.balance(evicted, now).filter(|it| it.resets_at.is_none());
    types::Grant {
        parent: parent.or(evicted.parent.map(|id| format!("id:{id}"))),
        state: evicted.state(),
        state_from: None,
        state_detail: words(&ledger, evicted.state(), Some(evicted), now)
            .map(|it| it.with_cause(None)),
        state_cause: states::cause(&ledger, evicted.state(), Some(evicted)),
        models: evicted.details.models.clone(),
        remaining: for_life.map(Balance::remaining),
        period_used: None,
        resets_at: None,
        checked_in_at: None,
        ..grant(&ledger, evicted, now)
    }
}

pub fn grant(ledger: &Ledger, grant: &Grant, now: Timestamp) -> types::Grant {
    let (state, from) = state(ledger, grant.id, now);
    let this_period = ledger.balance(grant, now).filter(|it| it.resets_at.is_some());
    let balances = ledger.tree().ancestors(grant.id).filter_map(|it| ledger.balance(it, now));
    types::Grant {
        name: grant.name(),
        id: grant.id.to_string(),
        parent: grant.parent.map(|parent| ledger.name_of(parent)),
        state,
        state_from: from.is_none_or(|from| from.id != grant.id).then(|| states::name_of(from)),
        state_detail: words(ledger, state, from, now).map(|it| it.with_cause(None)),
        state_cause: states::cause(ledger, state, from),
        pause_receipt: states::pause_receipt(grant),
        version: grant.version,
        owner: grant.details.owner.clone(),
        purpose: grant.details.purpose.clone(),
        models: ledger.scope_of(grant.id),
        labels: grant.details.labels.clone(),
        budget: grant.budget,
        per: grant.limits.period.map(|it| it.to_string()),
        period_used: this_period.map(|it| it.used),
        resets_at: this_period.and_then(|it| it.resets_at),
        warn_at: grant.budget.map(|_| grant.limits.warning_percent()),
        rate: grant.limits.rate.map(|it| it.to_string()),
        burst: grant.limits.rate.map(|it| it.burst),
        check_in: states::check_in(grant),
        checked_in_at: grant.limits.check_in.map(|_| ledger.meter(grant.id).checked_in_at),
        spent: grant.usage.spent,
        lent: grant.usage.lent,
        unaccounted: grant.usage.unaccounted,
        remaining: balances.map(Balance::remaining).min(),
        created_at: grant.created_at,
        expires_at: grant.expires_at,
        review_at: grant.review.map(|review| review.at),
        key_generation: grant.generation,
        delegated: grant.delegated,
        children: ledger.tree().live_children(grant.id),
        has_children: ledger.tree().children(grant.id).any(Grant::is_current),
    }
}
