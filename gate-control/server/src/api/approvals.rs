//! Approvals, for the people who read and decide them.

use std::time::Duration;

use axum::Json;
use axum::body::Body;
use driver::{Committed, View};
use ledger::{Approval, ApprovalAction, Command, Ledger, Permission, Principal};
use model::api::{
    self as types, ApprovalDecision, ApprovalPage, ApprovalQuery, ApprovalState, ApprovalStats,
    AwaitDecision, Code, Reassignment, Wait,
};
use model::problem::{Result, refuse};
use tokio::time::{Instant, timeout_at};

use super::caller::{Attempt, Caller};
use super::http::{Answer, MAX_WAIT, Path, Query};
use crate::present;
use crate::present::{ShownApproval, StoredAction};

const PAGE_APPROVALS: usize = 200;
/// A page ends once its actions have passed this size.
const PAGE_BYTES: usize = 1 << 20;

pub(super) async fn list(
    caller: Caller,
    Query(query): Query<ApprovalQuery>,
) -> Answer<Json<ApprovalPage<StoredAction>>> {
    // A stopped agent may still find a call of its own, to report how that ended.
    let names_a_call = query.call_id.is_some();
    let list = move |ledger: &Ledger, principal| page(ledger, &principal, &query);
    let mut page = match names_a_call {
        true => caller.read_even_if_stopped(Permission::ReadGrants, list).await?,
        false => caller.read(Permission::ReadGrants, list).await?,
    };
    caller
        .look_up(Vec::from_iter(
            page.approvals.iter_mut().filter_map(|it| it.reassignment.as_mut()),
        ))
        .await;
    Ok(Json(page))
}

pub(super) async fn stats(caller: Caller) -> Answer<Json<ApprovalStats>> {
    let stats =
        |view: &View<'_>, principal| Ok(present::approval_stats(view.ledger, &principal, view.now));
    Ok(Json(caller.read_view(Permission::ReadActivity, stats).await?))
}

/// A stopped agent may still learn what became of its request.
pub(super) async fn show(
    caller: Caller,
    Path(id): Path<String>,
    Query(AwaitDecision { wait_ms }): Query<AwaitDecision>,
) -> Answer<Json<ShownApproval>> {
    let give_up_at = Instant::now() + Duration::from_millis(wait_ms).min(MAX_WAIT);
    loop {
        let id = id.clone();
        let show = move |ledger: &Ledger, principal| {
            let approval = ledger.find_approval(&principal, &id)?;
            Ok((present::approval(ledger, approval), ledger.revision()))
        };
        let (mut approval, head) =
            caller.read_even_if_stopped(Permission::ReadGrants, show).await?;
        if approval.state != ApprovalState::Pending
            || Instant::now() >= give_up_at
            || timeout_at(give_up_at, caller.driver.decided_after(head)).await.is_err()
        {
            caller.look_up(approval.reassignment.as_mut()).await;
            return Ok(Json(approval));
        }
    }
}

pub(super) async fn decide<const APPROVES: bool>(
    caller: Caller,
    Path(id): Path<String>,
    Query(wait): Query<Wait>,
    body: Body,
) -> Answer<Json<ShownApproval>> {
    let (attempt, ApprovalDecision { reason }) = caller.attempt(Permission::Decide, body).await?;
    advance(&attempt, id, ApprovalAction::Decide { approves: APPROVES, reason }, wait).await
}

pub(super) async fn withdraw(
    caller: Caller,
    Path(id): Path<String>,
    Query(wait): Query<Wait>,
    body: Body,
) -> Answer<Json<ShownApproval>> {
    let (attempt, ApprovalDecision { reason }) = caller.attempt(Permission::Withdraw, body).await?;
    advance(&attempt, id, ApprovalAction::Withdraw { reason }, wait).await
}

pub(super) async fn reassign(
    caller: Caller,
    Path(id): Path<String>,
    Query(wait): Query<Wait>,
    body: Body,
) -> Answer<Json<ShownApproval>> {
    let (attempt, Reassignment { to, reason }) = caller.attempt(Permission::Reassign, body).await?;
    advance(&attempt, id, ApprovalAction::Reassign { to, reason }, wait).await
}

pub(super) async fn advance(
    attempt: &Attempt,
    id: String,
    wanted: ApprovalAction,
    wait: Wait,
) -> Answer<Json<ShownApproval>> {
    advance_then(attempt, id, wanted, wait, |_, _| Ok(())).await
}

/// Commits the step, and answers with the approval as it then stands, if `check` lets it.
pub(super) async fn advance_then(
    attempt: &Attempt,
    id: String,
    wanted: ApprovalAction,
    wait: Wait,
    check: fn(&Ledger, &Approval) -> Result<()>,
) -> Answer<Json<ShownApproval>> {
    let command = Command::Approval { id: id.clone(), wanted };
    let show = move |&Committed { ledger, .. }: &Committed<'_>| {
        let approval = ledger.approvals().get(id.try_into().ok()?)?;
        Some(check(ledger, approval).map(|()| Json(present::approval(ledger, approval))))
    };
    Ok(attempt.write_and_show(command, wait, show).await?.1.ok_or_else(unreadable)??)
}

pub(super) fn unreadable() -> types::Problem {
    Code::OutcomeUnknown.because(
        "the write was stored, but cannot be read back; repeat it under the same idempotency key",
    )
}

fn page(
    ledger: &Ledger,
    principal: &Principal,
    query: &ApprovalQuery,
) -> Result<ApprovalPage<StoredAction>> {
    let ApprovalQuery {
        state,
        grant,
        approver,
        tool,
        call_id,
        before,
        after,
        mine,
        decided,
        limit,
    } = query;
    let limit = limit.unwrap_or(PAGE_APPROVALS);
    if !(1..=PAGE_APPROVALS).contains(&limit) {
        refuse!(Invalid, "`limit` must be from 1 to {PAGE_APPROVALS}");
    }
    let named = grant.as_ref().map(|name| ledger.find(principal, name)).transpose()?;
    let top = named.map(|grant| grant.id).or(principal.top());
    let is_wanted = |it: &&Approval| {
        state.is_none_or(|state| state == it.state)
            && approver.as_ref().is_none_or(|token| it.is_assigned_to(token))
            && (!mine || it.waits_for(principal))
            && (!decided || it.decision.is_some())
            && tool.as_ref().is_none_or(|tool| it.tool() == tool)
            && call_id.as_ref().is_none_or(|id| it.request().is_some_and(|it| it.call_id == *id))
            && top.is_none_or(|top| ledger.tree().is_within(it.grant, top))
    };
    let all: Box<dyn Iterator<Item = &Approval>> = match (before, after) {
        (Some(_), Some(_)) => refuse!(Invalid, "give either `before` or `after`, not both"),
        (None, Some(after)) => Box::new(ledger.approvals().after(*after)),
        (_, None) => Box::new(ledger.approvals().before(before.unwrap_or(u64::MAX))),
    };
    let mut wanted = all.filter(is_wanted);
    let (mut approvals, mut bytes) = (Vec::new(), 0);
    while approvals.len() < limit
        && bytes < PAGE_BYTES
        && let Some(it) = wanted.next()
    {
        bytes += it.request().map_or(0, |request| request.json.len());
        approvals.push(present::approval(ledger, it));
    }
    let next = wanted.next().and(approvals.last()).map(|last| last.revision);
    Ok(ApprovalPage { approvals, next })
}
