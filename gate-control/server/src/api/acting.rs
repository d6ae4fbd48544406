//! Approvals, for the agent that asks, claims and reports.
//!
//! Rulings and digests are worked out here, so that no agent's input can delay a heartbeat.

use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use driver::Committed;
use ledger::{
    Actor, Approval, ApprovalAction, ApprovalRequest, ApprovalText, Command, Digest, Disposition,
    Event, Ledger, Permission, Principal, RequestText,
};
use model::api::{
    ActionFacts, ActionOutcome, ApprovalState, Claim, Code, Facts, GrantFacts, NewApproval, Wait,
};
use model::limits::BODY_BYTES;
use model::problem::Result;

use super::approvals::{advance, advance_then, unreadable};
use super::caller::Caller;
use super::http::{Answer, Path, Query};
use super::policy::{InForce, Policies, facts_of};
use super::{binding, http, rejections};
use crate::present;
use crate::present::ShownApproval;
use crate::workers::Workers;

/// How often a request is ruled on again because the policy changed meanwhile.
const RULINGS: usize = 3;

/// What a ruling rests on.
struct Context {
    policy: Arc<InForce>,
    grant: GrantFacts,
    rejected: Vec<Arc<ApprovalText>>,
    /// The request that answers for this call, if the action has this digest.
    standing: Option<(Digest, ShownApproval)>,
}

pub(super) async fn ask(
    State(policies): State<Policies>,
    State(workers): State<Workers>,
    caller: Caller,
    Query(wait): Query<Wait>,
    body: Body,
) -> Answer<Json<ShownApproval>> {
    let (mut attempt, body) = caller.attempt_unparsed(BODY_BYTES, Permission::Act, body).await?;
    let parse = move || {
        let new: NewApproval = http::parse(&body)?;
        binding::check(&new.action).map(|()| Arc::new(new))
    };
    let new = workers.run(parse).await?;
    // The call id makes asking safe to repeat, so only a claim uses up an idempotency key.
    attempt.idempotency.take_if(|_| !new.claim);
    let mut rulings = 0;
    loop {
        let context = look(policies.clone(), &attempt.caller, Arc::clone(&new)).await?;
        let (caller, asked) = (attempt.caller.clone(), Arc::clone(&new));
        let asking = match workers.run(move || rule_on(&caller, &asked, context)).await? {
            Continue(asking) => asking,
            Break(standing) => return Ok(Json(standing)),
        };
        let (asked, digest) = (Arc::clone(&new), asking.digest);
        let show = move |committed: &Committed<'_>| show(committed, &asked, digest);
        rulings += 1;
        match attempt.write_and_show(Command::Ask(Box::new(asking)), wait, show).await {
            Err(problem) if problem.code == Code::VersionMismatch && rulings < RULINGS => {}
            written => return Ok(Json(written?.1?)),
        }
    }
}

/// Only a success lets the action run.
pub(super) async fn claim(
    State(policies): State<Policies>,
    State(workers): State<Workers>,
    caller: Caller,
    Path(id): Path<String>,
    Query(wait): Query<Wait>,
    body: Body,
) -> Answer<Json<ShownApproval>> {
    let (attempt, body) = caller.attempt_unparsed(BODY_BYTES, Permission::Act, body).await?;
    let caller = attempt.caller.clone();
    let in_force = move |ledger: &Ledger, _| Ok(policies.in_force(ledger));
    let policy = caller.read_even_if_stopped(Permission::Act, in_force).await?;
    let claim = workers.run(move || {
        let Claim { action, process } = http::parse(&body)?;
        binding::check(&action)?;
        let action = binding::without_prose(policy.compiled()?, action);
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

async fn look(policies: Policies, caller: &Caller, new: Arc<NewApproval>) -> Result<Context> {
    let look = move |ledger: &Ledger, principal: Principal| {
        let grant = principal.own_grant()?;
        let needs_claim =
            |it: &Approval| it.state.is_claimed() || it.terms.answer == Disposition::Automatic;
        let standing = ledger.standing_request(grant, &new.action.call_id, new.again);
        let standing = standing.filter(|it| !(new.claim && needs_claim(it)));
        let rejected = ledger.approvals().rejected_in(ledger.family_of(grant));
        Ok(Context {
            policy: policies.in_force(ledger),
            grant: facts_of(ledger, grant),
            rejected: rejected.map(|it| Arc::clone(&it.text)).collect(),
            standing: standing.map(|it| (it.terms.digest, present::approval(ledger, it))),
        })
    };
    caller.read_even_if_stopped(Permission::Act, look).await
}

/// To a caller that claims, a claimed state means that the action may run.
fn show(committed: &Committed<'_>, new: &NewApproval, digest: Digest) -> Result<ShownApproval> {
    let &Committed { ledger, entry, .. } = committed;
    let approval = match (entry.changes.last().map(|it| &it.event), &entry.header.actor) {
        (Some(Event::Approval { approval, .. }), _) => ledger.approvals().get(*approval),
        (_, Actor::Grant(grant)) => ledger.latest_request(*grant, &new.action.call_id, digest),
        _ => None,
    };
    let approval = approval.ok_or_else(unreadable)?;
    if let Some(claim) = approval.claim.filter(|_| new.claim) {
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

/// Breaks with the request that already answers for this call.
fn rule_on(
    caller: &Caller,
    &NewApproval { ref action, ref process, claim: claims, again }: &NewApproval,
    Context { policy: in_force, grant, rejected, standing }: Context,
) -> Result<ControlFlow<ShownApproval, ApprovalRequest>> {
    let policy = in_force.compiled()?;
    let bound = binding::without_prose(policy, action.clone());
    let digest = binding::digest(caller, &bound)?;
    if let Some((_, standing)) = standing.filter(|it| it.0 == digest) {
        return Ok(Break(standing));
    }
    let ruling = policy.decide(&Facts { action: ActionFacts::from(bound.clone()), grant });
    let redacted = binding::redacted(action.clone(), &ruling.redact);
    let json = serde_json::to_string(&redacted).unwrap_or_default();
    caller.check_for_keys("the action", &json)?;
    let mut fingerprints =
        binding::fingerprints(caller, &bound, &binding::without_prose(policy, redacted))?;
    // Under the rejected action's own fingerprint, the ledger takes it for a repeat.
    fingerprints[0] = rejections::find(&rejected, policy, &bound).unwrap_or(fingerprints[0]);
    let text = RequestText {
        fingerprints,
        tool: bound.tool,
        call_id: bound.call_id,
        json,
        why: ruling.why.clone(),
        rule: ruling.rule.clone(),
    };
    let (process, policy_version) =
        (binding::process(caller, process.as_deref()), in_force.version);
    Ok(Continue(ApprovalRequest { text, digest, process, ruling, policy_version, claims, again }))
}
