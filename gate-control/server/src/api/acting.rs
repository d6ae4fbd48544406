//! Approvals, for the agent that asks, claims and reports.
//!
//! Rulings and digests are worked out here, so that no agent's input can delay a heartbeat.

use std::sync::Arc;

use axum::Json;
use axum::body::{Body, Bytes};
use axum::extract::State;
use model::api::{
    ActionFacts, ActionOutcome, ApprovalState, Claim, Code, Facts, GrantFacts, NewApproval, Wait,
};
use model::limits::BODY_BYTES;
use model::problem::Result;
use state::ledger::{
    Approval, ApprovalAction, ApprovalRequest, Command, Details, GrantId, Ledger, Permission,
    Principal, RequestText,
};

use super::approvals::{advance, advance_then, unreadable};
use super::caller::Caller;
use super::http::{Answer, Path, Query};
use super::policy::{InForce, Policies};
use super::workers::Workers;
use super::{binding, http, rejections};
use crate::present;
use crate::present::ShownApproval;

/// How often a request is ruled on again because the policy changed meanwhile.
const RULINGS: usize = 3;

/// The call id makes it safe to repeat, so it uses up no idempotency key.
pub(super) async fn ask(
    State(policies): State<Policies>,
    State(workers): State<Workers>,
    caller: Caller,
    Query(wait): Query<Wait>,
    body: Body,
) -> Answer<Json<ShownApproval>> {
    let (mut attempt, body) = caller.attempt_unparsed(BODY_BYTES, Permission::Act, body).await?;
    attempt.idempotency = None;
    let (caller, mut rulings) = (&attempt.caller, 0);
    let asking = loop {
        let asking = prepare(policies.clone(), &workers, caller.clone(), body.clone()).await?;
        if let Some(standing) = find(caller, asking.clone(), true).await? {
            return Ok(standing);
        }
        rulings += 1;
        match attempt.write(Command::Ask(Box::new(asking.clone())), wait).await {
            Err(problem) if problem.code == Code::VersionMismatch && rulings < RULINGS => {}
            written => break written.map(|_| asking)?,
        }
    };
    Ok(find(caller, asking, false).await.ok().flatten().ok_or_else(unreadable)?)
}

/// Only a success lets the action run.
pub(super) async fn claim(
    State(workers): State<Workers>,
    caller: Caller,
    Path(id): Path<String>,
    Query(wait): Query<Wait>,
    body: Body,
) -> Answer<Json<ShownApproval>> {
    let (attempt, body) = caller.attempt_unparsed(BODY_BYTES, Permission::Act, body).await?;
    let caller = attempt.caller.clone();
    let claim = workers.run(move || {
        let Claim { action, process } = http::parse(&body)?;
        let process = binding::process(&caller, process.as_deref());
        Ok(ApprovalAction::Claim { digest: binding::digest(&caller, &action)?, process })
    });
    // The write may have voided it, or be a late repeat of a claim from before a stop.
    let check = |ledger: &Ledger, approval: &Approval| match approval.state {
        ApprovalState::Unknown => ledger.check_may_act(approval.grant),
        _ => Err(ledger.denial_of(approval)),
    };
    advance_then(&attempt, id, claim.await?, wait, check).await
}

pub(super) async fn finish(
    caller: Caller,
    Path(id): Path<String>,
    Query(wait): Query<Wait>,
    body: Body,
) -> Answer<Json<ShownApproval>> {
    let (attempt, ActionOutcome { succeeded, detail }) =
        caller.attempt(Permission::Act, body).await?;
    advance(&attempt, id, ApprovalAction::Finish { succeeded, detail }, wait).await
}

async fn prepare(
    policies: Policies,
    workers: &Workers,
    caller: Caller,
    body: Bytes,
) -> Result<ApprovalRequest> {
    let look = move |ledger: &Ledger, principal: Principal| {
        let grant = principal.own_grant()?;
        let rejected = ledger.approvals().rejected_in(ledger.family_of(grant));
        let rejected = Vec::from_iter(rejected.map(|it| Arc::clone(&it.text)));
        Ok((policies.in_force(ledger), facts_of(ledger, grant), rejected))
    };
    let (policy, grant, rejected) = caller.read_even_if_stopped(Permission::Act, look).await?;
    let rule = move || {
        let new: NewApproval = http::parse(&body)?;
        let rejection = rejections::find(&rejected, &new.action);
        let mut asking = rule_on(&caller, new, grant, &policy)?;
        // Under the rejected action's own fingerprint, the ledger takes it for a repeat.
        asking.text.fingerprints[0] = rejection.unwrap_or(asking.text.fingerprints[0]);
        Ok(asking)
    };
    workers.run(rule).await
}

/// An agent describes the children that it delegates, so a rule sees what an operator wrote above.
fn facts_of(ledger: &Ledger, grant: GrantId) -> GrantFacts {
    let family = ledger.tree().get(ledger.family_of(grant)).map(|it| it.details.clone());
    let Details { owner, purpose, models, labels, .. } = family.unwrap_or_default();
    GrantFacts { name: ledger.name_of(grant), owner, purpose, models, labels }
}

fn rule_on(
    caller: &Caller,
    new: NewApproval,
    grant: GrantFacts,
    policy: &InForce,
) -> Result<ApprovalRequest> {
    let NewApproval { action, process } = new;
    let digest = binding::digest(caller, &action)?;
    let ruling =
        policy.compiled()?.decide(&Facts { action: ActionFacts::from(action.clone()), grant });
    let redacted = binding::redacted(action.clone(), &ruling.redact);
    let json = serde_json::to_string(&redacted).unwrap_or_default();
    caller.check_for_keys("the action", &json)?;
    let text = RequestText {
        fingerprints: binding::fingerprints(caller, &action, &redacted)?,
        tool: action.tool,
        call_id: action.call_id,
        json,
        why: ruling.why.clone(),
        rule: ruling.rule.clone(),
    };
    let process = binding::process(caller, process.as_deref());
    Ok(ApprovalRequest { text, digest, process, ruling, policy_version: policy.version })
}

async fn find(
    caller: &Caller,
    asking: ApprovalRequest,
    must_stand: bool,
) -> Result<Option<Json<ShownApproval>>> {
    let find = move |ledger: &Ledger, principal: Principal| {
        let grant = principal.own_grant()?;
        let found = match must_stand {
            true => ledger.standing_request(grant, &asking),
            false => ledger.latest_request(grant, &asking),
        };
        Ok(found.map(|approval| Json(present::approval(ledger, approval))))
    };
    caller.read_even_if_stopped(Permission::Act, find).await
}
