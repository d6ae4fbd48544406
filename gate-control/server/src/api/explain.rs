//! Why gates would refuse a key, from the state that they replicate.

use axum::Json;
use axum::body::Body;
use driver::View;
use ledger::{Digest, EvictedGrant, EvictedKey, Grant, Permission, Principal};
use model::api::{self as types, Cause, Code, Explanation, KeyQuestion, State};
use plane::GateHealth;

use super::caller::Caller;
use super::http::Answer;
use crate::present;
use crate::present::Words;

enum Finding {
    Allowed,
    /// A gate's reason, and all that there is to say of it.
    Refused(&'static str, String),
    /// A state, whose cause may have yet to be read from the trail.
    Restricted(State, Words, Option<Cause>),
}

pub(super) async fn explain(caller: Caller, body: Body) -> Answer<Json<Explanation>> {
    let (attempt, KeyQuestion { key_sha256, model }) =
        caller.attempt(Permission::ReadActivity, body).await?;
    let mut digest = Digest::default();
    hex::decode_to_slice(key_sha256, &mut digest.0)
        .map_err(|_| Code::Invalid.because("`key_sha256` must be 64 hexadecimal digits"))?;
    let caller = attempt.caller;
    let look = move |view: &View<'_>, principal: Principal| {
        let (grant, finding) = examine(view, &principal, &digest, model.as_deref());
        let stale = view
            .fleet
            .gates()
            .into_iter()
            .filter(|it| it.health != GateHealth::Live && !it.observes);
        Ok((grant, finding, Vec::from_iter(stale.map(|it| it.name)), principal.top()))
    };
    let (mut grant, mut finding, gates_without_lease, top) =
        caller.read_view(Permission::ReadActivity, look).await?;
    let is_visible = |it: &EvictedGrant| it.is_visible_from(top);
    if grant.is_none()
        && let Some(it) =
            caller.trail.evicted(vec![EvictedKey::Key(digest)]).await?.pop().filter(is_visible)
    {
        (grant, finding) = (Some(present::evicted_grant(&it.grant)), dropped(it.grant.state()));
    }
    caller.look_up(grant.as_mut().and_then(|it| it.state_cause.as_mut())).await;
    let (reason, cause) = match finding {
        Finding::Allowed => (None, "Nothing restricts this key.".to_owned()),
        Finding::Refused(reason, text) => (Some(reason), text),
        Finding::Restricted(state, words, mut cause) => {
            caller.look_up(cause.as_mut()).await;
            (Some(state.as_str()), words.with_cause(cause.as_ref()))
        }
    };
    Ok(Json(Explanation { reason: reason.map(str::to_owned), cause, grant, gates_without_lease }))
}

fn dropped(state: State) -> Finding {
    let text = format!("Its grant has ended and is {}, so gates have dropped it.", state.as_str());
    Finding::Refused("unknown_key", text)
}

fn examine(
    view: &View<'_>,
    principal: &Principal,
    digest: &Digest,
    model: Option<&str>,
) -> (Option<types::Grant>, Finding) {
    let ledger = view.ledger;
    let grant = ledger.tree().with_digest(digest).filter(|grant| !grant.is_staged());
    if let Some(grant) = grant.filter(|grant| ledger.reaches(principal, grant.id)) {
        let shown = present::grant(ledger, grant, view.now);
        let finding = finding(view, grant, &shown, model);
        return (Some(shown), finding);
    }
    let text = match principal.top() {
        Some(top) => format!("No grant at or below {} has this key.", ledger.name_of(top)),
        None if ledger.tokens().any(|token| token.digest == *digest) => {
            "This is an access token. Engines take a grant's key.".to_owned()
        }
        None => {
            "No grant has this key. It was rotated, mistyped, or issued by another control plane."
                .to_owned()
        }
    };
    (None, Finding::Refused("unknown_key", text))
}

fn finding(
    &View { ledger, now, .. }: &View<'_>,
    grant: &Grant,
    shown: &types::Grant,
    model: Option<&str>,
) -> Finding {
    let ((state, from), models) = (present::state(ledger, grant.id, now), &shown.models);
    if matches!(state, State::Archived | State::Erased) {
        return dropped(state);
    }
    let is_outside = |model| !models.is_empty() && !models.iter().any(|it| it == model);
    if !state.is_denied() && model.is_some_and(is_outside) {
        let text = format!("{} covers only these models: {}.", grant.name(), models.join(", "));
        return Finding::Refused("out_of_scope", text);
    }
    let model_pause = model.and_then(|model| ledger.meta().paused_models.get(model));
    if let Some(revision) = model_pause.filter(|_| ledger.state(grant.id).0 == State::Active) {
        return Finding::Restricted(
            State::Paused,
            present::switch_words(model),
            Some(Cause::of_write(*revision)),
        );
    }
    let restricted = |words| Finding::Restricted(state, words, shown.state_cause.clone());
    present::words(ledger, state, from, now).map_or(Finding::Allowed, restricted)
}
