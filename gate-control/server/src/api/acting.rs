//! Approvals, for the agent that asks, claims and reports.
//!
//! Rulings and digests are worked out here, so that no agent's input can delay a heartbeat.

use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::Arc;

use axum::Json;
use axum::body::{Body, Bytes};
use axum::extract::State;
use driver::Committed;
use ledger::{
    Actor, Approval, ApprovalAction, ApprovalRequest, ApprovalText, Command, Details, Digest,
    Disposition, GrantId, Ledger, Permission, Principal, RequestText,
};
use model::api::{
    ActionFacts, ActionOutcome, ApprovalState, Claim, Code, Facts, GrantFacts, NewApproval, Wait,
};
use model::limits::BODY_BYTES;
use model::problem::Result;

use super::approvals::{advance, advance_then, unreadable};
use super::caller::Caller;
use super::http::{Answer, Path, Query};
use super::policy::{InForce, Policies};
use super::{binding, http, rejections};
use crate::present;
use crate::present::ShownApproval;
use crate::workers::Workers;

/// How often a request is ruled on again because the policy changed meanwhile.
const RULINGS: usize = 3;

/// A request, as far as it is known without the policy.
#[derive(Clone)]
struct Call {
    id: String,
    digest: Digest,
    claims: bool,
}

/// What a ruling rests on.
struct Context {
    policy: Arc<InForce>,
    grant: GrantFacts,
    rejected: Vec<Arc<ApprovalText>>,
}

pub(super) async fn ask(
    State(policies): State<Policies>,
    State(workers): State<Workers>,
    caller: Caller,
    Query(wait): Query<Wait>,
    body: Body,
) -> Answer<Json<ShownApproval>> {
    let (mut attempt, body) = caller.attempt_unparsed(BODY_BYTES, Permission::Act, body).await?;
    let (caller, unparsed) = (attempt.caller.clone(), body.clone());
    let identify = move || {
        let NewApproval { action, claim: claims, .. } = http::parse(&unparsed)?;
        Ok(Call { digest: binding::digest(&caller, &action)?, id: action.call_id, claims })
    };
    let call = workers.run(identify).await?;
    // The call id makes asking safe to repeat, so only a claim uses up an idempotency key.
    attempt.idempotency.take_if(|_| !call.claims);
    let mut rulings = 0;
    loop {
        let context = match look(policies.clone(), &attempt.caller, call.clone()).await? {
            Continue(context) => context,
            Break(standing) => return Ok(Json(standing)),
        };
        let (caller, body, call) = (attempt.caller.clone(), body.clone(), call.clone());
        let asking = workers.run(move || rule_on(&caller, &body, call.digest, context)).await?;
        let show = move |committed: &Committed<'_>| show(committed, &call);
        rulings += 1;
        match attempt.write_and_show(Command::Ask(Box::new(asking)), wait, show).await {
            Err(problem) if problem.code == Code::VersionMismatch && rulings < RULINGS => {}
            written => return Ok(Json(written?.1?)),
        }
    }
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
    advance_then(&attempt, id, claim.await?, wait, check_claim).await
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

/// Breaks with the request that already answers for this call, unless there is a claim to decide.
async fn look(
    policies: Policies,
    caller: &Caller,
    call: Call,
) -> Result<ControlFlow<ShownApproval, Context>> {
    let look = move |ledger: &Ledger, principal: Principal| {
        let grant = principal.own_grant()?;
        let needs_claim =
            |it: &Approval| it.state.is_claimed() || it.terms.answer == Disposition::Automatic;
        let standing = ledger.standing_request(grant, &call.id, call.digest);
        if let Some(standing) = standing.filter(|it| !(call.claims && needs_claim(it))) {
            return Ok(Break(present::approval(ledger, standing)));
        }
        let rejected = ledger.approvals().rejected_in(ledger.family_of(grant));
        let rejected = rejected.map(|it| Arc::clone(&it.text)).collect();
        Ok(Continue(Context {
            policy: policies.in_force(ledger),
            grant: facts_of(ledger, grant),
            rejected,
        }))
    };
    caller.read_even_if_stopped(Permission::Act, look).await
}

/// To a caller that claims, a claimed state means that the action may run.
fn show(&Committed { ledger, entry, .. }: &Committed<'_>, call: &Call) -> Result<ShownApproval> {
    let Actor::Grant(grant) = entry.header.actor else { return Err(unreadable()) };
    let approval = ledger.latest_request(grant, &call.id, call.digest).ok_or_else(unreadable)?;
    if let Some(claim) = approval.claim.filter(|_| call.claims) {
        if claim.revision != entry.header.revision {
            return Err(ledger.denial_of(approval));
        }
        check_claim(ledger, approval)?;
    }
    Ok(present::approval(ledger, approval))
}

/// The write may have voided it, or be a late repeat of a claim from before a stop.
fn check_claim(ledger: &Ledger, approval: &Approval) -> Result<()> {
    match approval.state {
        ApprovalState::Unknown => ledger.check_may_act(approval.grant),
        _ => Err(ledger.denial_of(approval)),
    }
}

/// An agent describes the children that it delegates, so a rule sees what an operator wrote above.
fn facts_of(ledger: &Ledger, grant: GrantId) -> GrantFacts {
    let family = ledger.tree().get(ledger.family_of(grant)).map(|it| it.details.clone());
    let Details { owner, purpose, models, labels, .. } = family.unwrap_or_default();
    GrantFacts { name: ledger.name_of(grant), owner, purpose, models, labels }
}

fn rule_on(
    caller: &Caller,
    body: &Bytes,
    digest: Digest,
    context: Context,
) -> Result<ApprovalRequest> {
    let NewApproval { action, process, claim: claims } = http::parse(body)?;
    let Context { policy, grant, rejected } = context;
    let ruling =
        policy.compiled()?.decide(&Facts { action: ActionFacts::from(action.clone()), grant });
    let redacted = binding::redacted(action.clone(), &ruling.redact);
    let json = serde_json::to_string(&redacted).unwrap_or_default();
    caller.check_for_keys("the action", &json)?;
    let mut fingerprints = binding::fingerprints(caller, &action, &redacted)?;
    // Under the rejected action's own fingerprint, the ledger takes it for a repeat.
    fingerprints[0] = rejections::find(&rejected, &action).unwrap_or(fingerprints[0]);
    let text = RequestText {
        fingerprints,
        tool: action.tool,
        call_id: action.call_id,
        json,
        why: ruling.why.clone(),
        rule: ruling.rule.clone(),
    };
    let process = binding::process(caller, process.as_deref());
    Ok(ApprovalRequest { text, digest, process, ruling, policy_version: policy.version, claims })
}
