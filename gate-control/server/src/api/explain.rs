//! Why gates would refuse a key, from the state that they replicate.

use axum::Json;
use axum::body::Body;
use driver::View;
use ledger::{Digest, Entry, EvictedGrant, EvictedKey, Grant, Ledger, Permission, Principal};
use model::api::{Code, Explanation, KeyQuestion, State};
use plane::GateHealth;

use super::caller::Caller;
use super::http::Answer;
use crate::present;

pub(super) async fn explain(caller: Caller, body: Body) -> Answer<Json<Explanation>> {
    let (attempt, KeyQuestion { key_sha256, model }) =
        caller.attempt(Permission::ReadActivity, body).await?;
    let mut digest = Digest::default();
    hex::decode_to_slice(key_sha256, &mut digest.0)
        .map_err(|_| Code::Invalid.because("`key_sha256` must be 64 hexadecimal digits"))?;
    let caller = attempt.caller;
    let stops = move |ledger: &Ledger, principal: Principal| {
        let grant = ledger.tree().with_digest(&digest).map(|grant| grant.id);
        let stopped_at = grant.map(|id| ledger.state(id).1.map(|from| from.stopped_at));
        Ok((stopped_at.map(|at| at.unwrap_or(ledger.meta().fleet_stopped_at)), principal.top()))
    };
    let (stopped_at, top) = caller.read(Permission::ReadActivity, stops).await?;
    let is_visible = |it: &EvictedGrant| top.is_none_or(|top| it.path.contains(&top));
    let stop = match stopped_at {
        Some(revision) => caller.trail.read(move |store| store.entry(revision)).await?,
        None if let Some(it) =
            caller.trail.evicted(vec![EvictedKey::Key(digest)]).await?.pop().filter(is_visible) =>
        {
            return Ok(Json(Explanation {
                reason: Some("unknown_key".to_owned()),
                cause: dropped(it.grant.state()),
                grant: Some(present::evicted_grant(&it.grant)),
                gates_without_lease: Vec::new(),
            }));
        }
        None => None,
    };
    let explain = move |view: &View<'_>, principal| {
        // The reason for a wider stop may name other grants.
        let within = stop.as_ref().and_then(|it| it.header.write.as_ref()?.within);
        let is_theirs =
            top.is_none() || within.is_some_and(|id| view.ledger.reaches(&principal, id));
        Ok(explanation(
            view,
            &principal,
            &digest,
            model.as_deref(),
            stop.as_ref().filter(|_| is_theirs),
        ))
    };
    Ok(Json(caller.read_view(Permission::ReadActivity, explain).await?))
}

fn dropped(state: State) -> String {
    format!("Its grant has ended and is {}, so gates have dropped it.", state.as_str())
}

fn explanation(
    view: &View<'_>,
    principal: &Principal,
    digest: &Digest,
    model: Option<&str>,
    stop: Option<&Entry>,
) -> Explanation {
    let ledger = view.ledger;
    let grant = ledger.tree().with_digest(digest).filter(|grant| !grant.is_staged());
    let grant = grant.filter(|grant| ledger.reaches(principal, grant.id));
    let finding = match grant {
        Some(grant) => refusal(view, grant, model, stop),
        None if let Some(top) = principal.top() => Some((
            "unknown_key",
            format!("No grant at or below {} has this key.", ledger.name_of(top)),
        )),
        None if ledger.tokens().any(|token| token.digest == *digest) => {
            Some(("unknown_key", "This is an access token. Engines take a grant's key.".to_owned()))
        }
        None => Some((
            "unknown_key",
            "No grant has this key. It was rotated, mistyped, or issued by another control plane."
                .to_owned(),
        )),
    };
    let gates = view.fleet.gates().into_iter();
    let (reason, cause) = finding.unzip();
    Explanation {
        reason: reason.map(str::to_owned),
        cause: cause.unwrap_or_else(|| "Nothing restricts this key.".to_owned()),
        grant: grant.map(|grant| present::grant(view.ledger, grant, view.now)),
        gates_without_lease: gates
            .filter(|it| it.health != GateHealth::Live && !it.observes)
            .map(|it| it.name)
            .collect(),
    }
}

/// A gate's reason, with its cause and its cure.
fn refusal(
    view: &View<'_>,
    grant: &Grant,
    model: Option<&str>,
    stop: Option<&Entry>,
) -> Option<(&'static str, String)> {
    let (ledger, models) = (view.ledger, view.ledger.scope_of(grant.id));
    let (state, from) = present::state(ledger, grant.id, view.now);
    if matches!(state, State::Archived | State::Erased) {
        return Some(("unknown_key", dropped(state)));
    }
    let is_outside = |model| !models.is_empty() && !models.iter().any(|it| it == model);
    if !state.is_denied() && model.is_some_and(is_outside) {
        let cause = format!("{} covers only these models: {}.", grant.name(), models.join(", "));
        return Some(("out_of_scope", cause));
    }
    let Some(from) = from else {
        let who = author(view, stop, ledger.meta().fleet_stopped_at);
        let cause = format!("The whole fleet is paused{who}. `haltgate resume --all` ends that.");
        return Some(("paused", cause));
    };
    let name = from.name();
    let is_paused = |model: &&str| ledger.meta().paused_models.contains_key(*model);
    if let Some(model) =
        model.filter(is_paused).filter(|_| ledger.state(grant.id).0 == State::Active)
    {
        let cause =
            format!("The model {model} is paused. `haltgate resume --model {model}` ends that.");
        return Some(("paused", cause));
    }
    if let Some(detail) = present::state_detail(ledger, state, from, view.now) {
        return Some((state.as_str(), detail));
    }
    let cure = match state {
        State::Active => return None,
        State::AwaitingApproval => {
            let list = format!("`haltgate approval list --grant {name}` shows it");
            return Some((state.as_str(), format!("{name} is held for a decision. {list}.")));
        }
        State::Paused => format!("`haltgate resume {name}` ends that"),
        State::ReviewDue => format!("`haltgate grant renew {name}` ends that"),
        State::Quarantined => format!("`haltgate grant release {name}` ends that"),
        State::Expired => format!("`haltgate grant extend {name}` gives it a new expiry"),
        _ => "That is final".to_owned(),
    };
    let who = author(view, stop, from.stopped_at);
    Some((state.as_str(), format!("{name} is {}{who}. {cure}.", state.as_str())))
}

/// The latest restriction need not be the tightest, so it is named for what it was.
fn author(view: &View<'_>, stop: Option<&Entry>, revision: u64) -> String {
    let stop = stop.filter(|entry| entry.header.revision == revision);
    let Some((write, entry)) = stop.and_then(|it| Some((it.header.write.as_ref()?, it))) else {
        return String::new();
    };
    let reason = entry.note.as_ref().and_then(|note| note.reason.as_ref());
    let reason = reason.map(|reason| format!(": {reason}")).unwrap_or_default();
    let (actor, at) = (present::actor(view.ledger, &entry.header.actor), entry.header.at);
    format!(" ({} by {actor} at {at:.0}, receipt {revision}{reason})", write.action)
}
