//! Approvals, for the agent that asks, claims and reports.
//!
//! Rulings and digests are worked out here, so that no agent's input can delay a heartbeat.

use axum::Json;
use axum::body::Body;
use axum::extract::State;

use super::approvals::{advance, advance_then, unreadable};
use super::caller::Caller;
use super::http::{Path, Query, off_thread};
use super::types::{
    self, ActionFacts, ActionOutcome, ApprovalState, Claim, Code, Facts, GrantFacts, NewApproval,
    Wait,
};
use super::{Api, binding};
use crate::driver::View;
use crate::ledger::{Approval, Asking, Command, Details, Move, Permission, Principal, RequestText};
use crate::policy::Ruling;
use crate::problem::Result;

/// How often a request is ruled on again because the policy changed meanwhile.
const RULINGS: usize = 3;

/// The call id makes it safe to repeat, so it uses up no idempotency key.
pub(super) async fn ask(
    State(api): State<Api>,
    caller: Caller,
    Query(wait): Query<Wait>,
    body: Body,
) -> Result<Json<types::Approval>> {
    let (mut attempt, new) = caller.attempt::<NewApproval>(Permission::Act, body).await?;
    attempt.idempotency = None;
    let (caller, mut rulings) = (&attempt.caller, 0);
    let asking = loop {
        let asking = rule_on(&api, caller, &new).await?;
        if let Some(standing) = find(caller, asking.clone(), true).await? {
            return Ok(standing);
        }
        rulings += 1;
        match attempt.write(Command::Ask(Box::new(asking.clone())), wait).await {
            Err(problem) if problem.code == Code::VersionMismatch && rulings < RULINGS => {}
            written => break written.map(|_| asking)?,
        }
    };
    find(caller, asking, false).await.ok().flatten().ok_or_else(unreadable)
}

/// Only a success lets the action run.
pub(super) async fn claim(
    caller: Caller,
    Path(id): Path<String>,
    Query(wait): Query<Wait>,
    body: Body,
) -> Result<Json<types::Approval>> {
    let (attempt, Claim { action, process }) = caller.attempt(Permission::Act, body).await?;
    let digest = binding::digest(&attempt.caller, &action)?;
    let process = binding::process(&attempt.caller, process.as_deref());
    // The write may have voided it, or be a late repeat of a claim from before a stop.
    let check = |view: &View<'_>, approval: &Approval| match approval.state {
        ApprovalState::Unknown if view.ledger().state(approval.grant).0.is_denied() => {
            view.ledger().check_may_act(approval.grant)
        }
        ApprovalState::Unknown => Ok(()),
        _ => Err(view.ledger().denial_of(approval)),
    };
    advance_then(&attempt, id, Move::Claim { digest, process }, wait, check).await
}

pub(super) async fn finish(
    caller: Caller,
    Path(id): Path<String>,
    Query(wait): Query<Wait>,
    body: Body,
) -> Result<Json<types::Approval>> {
    let (attempt, ActionOutcome { succeeded, detail }) =
        caller.attempt(Permission::Act, body).await?;
    advance(&attempt, id, Move::Finish { succeeded, detail }, wait).await
}

async fn rule_on(api: &Api, caller: &Caller, new: &NewApproval) -> Result<Asking> {
    let digest = binding::digest(caller, &new.action)?;
    let policies = api.policies.clone();
    let look = move |view: &View<'_>, principal: Principal| {
        let grant = view.ledger().tree().get(principal.own_grant()?);
        Ok((policies.in_force(view), grant.map(|it| it.details.clone()).unwrap_or_default()))
    };
    let (policy, Details { name, owner, purpose, models, labels }) =
        caller.read_even_if_stopped(Permission::Act, look).await?;
    let facts = Facts {
        action: ActionFacts::from(new.action.clone()),
        grant: GrantFacts { name, owner, purpose, models, labels },
    };
    let policy_version = policy.version;
    let ruling = off_thread(move || Ok(policy.compiled()?.decide(&facts))).await?;

    let Ruling { why, rule, redact, .. } = ruling.clone();
    let action = binding::storable(caller, new.action.clone(), &redact)?;
    Ok(Asking {
        bytes: binding::canonical(&action)?.len() as u64,
        text: RequestText { fingerprint: binding::fingerprint(&action)?, action, why, rule },
        digest,
        process: binding::process(caller, new.process.as_deref()),
        ruling,
        policy_version,
    })
}

async fn find(
    caller: &Caller,
    asking: Asking,
    must_stand: bool,
) -> Result<Option<Json<types::Approval>>> {
    let find = move |view: &View<'_>, principal: Principal| {
        let (ledger, grant) = (view.ledger(), principal.own_grant()?);
        let found = match must_stand {
            true => ledger.standing_request(grant, &asking),
            false => ledger.latest_request(grant, &asking),
        };
        Ok(found.map(|approval| Json(view.approval(approval))))
    };
    caller.read_even_if_stopped(Permission::Act, find).await
}
