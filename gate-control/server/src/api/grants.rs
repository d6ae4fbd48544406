//! Creating, reading and changing grants.

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use driver::{Committed, View};
use jiff::Timestamp;
use ledger::{Command, EvictedKey, Ledger, Permission, Principal, Selector};
use model::api::{self as types, Action, ActionRequest, CreatedGrant, Preview, Selection, Wait};
use model::problem::{Code, Result};
use plane::ReceiptRecord;

use super::backup::Backups;
use super::caller::{Attempt, Caller};
use super::http::{Answer, Path, Query, no_such_route, written};
use crate::present;
use crate::present::Done;

pub(super) const SELECTABLE: [Action; 4] =
    [Action::Pause, Action::Resume, Action::Revoke, Action::Release];

pub(super) async fn create(
    caller: Caller,
    Query(wait): Query<Wait>,
    body: Body,
) -> Answer<Response> {
    let (attempt, new) = caller.attempt(Permission::CreateAndEnd, body).await?;
    let show = |&Committed { ledger, entry, .. }: &Committed<'_>| {
        let id = entry.changes.first()?.event.grant()?;
        Some(
            ledger
                .tree()
                .get(id)
                .map(|grant| present::grant(ledger, grant, entry.header.at))
                .ok_or(id),
        )
    };
    let (Done { receipt, .. }, grant) =
        attempt.write_and_show(Command::Create(new), wait, show).await?;
    let unreadable = || {
        Code::OutcomeUnknown.because("the grant was created, but cannot be read back; repeat the request under the same idempotency key")
    };
    let grant = match grant.ok_or_else(unreadable)? {
        Ok(grant) => grant,
        Err(id) => {
            let found = attempt.caller.trail.evicted(vec![EvictedKey::Id(id)]).await;
            present::evicted_grant(
                &found.ok().and_then(|mut it| it.pop()).ok_or_else(unreadable)?.grant,
            )
        }
    };
    let created =
        CreatedGrant { key: receipt.key, grant, complete: receipt.complete, receipt: receipt.id };
    Ok(written(StatusCode::CREATED, receipt.complete, created))
}

pub(super) async fn show(caller: Caller, Path(name): Path<String>) -> Answer<Json<types::Grant>> {
    let named = name.clone();
    let show = move |&View { ledger, now, .. }: &View<'_>, principal| {
        Ok(present::grant(ledger, ledger.find(&principal, &named)?, now))
    };
    let mut grant = match caller.read_view(Permission::ReadGrants, show).await {
        Ok(grant) => grant,
        Err(absent) => present::evicted_grant(&caller.find_evicted(&name, absent).await?),
    };
    caller.look_up(grant.state_cause.as_mut()).await;
    Ok(Json(grant))
}

pub(super) async fn check_in(caller: Caller, body: Body) -> Answer<Json<types::CheckIn>> {
    let (Attempt { caller, .. }, types::NewCheckIn {}) =
        caller.attempt(Permission::Act, body).await?;
    Ok(Json(caller.driver.check_in(caller.credential).await?))
}

pub(super) async fn act(
    State(backups): State<Backups>,
    caller: Caller,
    Path(path): Path<String>,
    Query(wait): Query<Wait>,
    body: Body,
) -> Answer<Response> {
    let (name, action) = path.rsplit_once('/').ok_or_else(no_such_route)?;
    let action = find_action(&Action::ALL, action)?;
    let caller = if action == Action::Rotate { caller.with_idempotency_key()? } else { caller };
    let (attempt, mut request) =
        caller.attempt::<ActionRequest>(Permission::to(action), body).await?;
    let _no_backup = if action == Action::Erase { Some(backups.lock().await) } else { None };
    let has_preview =
        matches!(action, Action::Pause | Action::Resume | Action::Revoke | Action::Complete);
    let dry_run = has_preview && std::mem::take(&mut request.dry_run);
    let command = Command::Act { name: name.to_owned(), action, request };
    write_or_preview(attempt, command, wait, dry_run).await
}

pub(super) async fn select(
    caller: Caller,
    Path(action): Path<String>,
    Query(wait): Query<Wait>,
    body: Body,
) -> Answer<Response> {
    let action = find_action(&SELECTABLE, &action)?;
    let (attempt, Selection { owner, labels, reason, if_version, dry_run }) =
        caller.attempt(Permission::Operate, body).await?;
    let selector = Selector::new(owner.as_deref(), &labels)?;
    let command = Command::Select { action, selector, reason, if_version };
    write_or_preview(attempt, command, wait, dry_run).await
}

pub(super) fn find_action(among: &[Action], spelling: &str) -> Result<Action> {
    among.iter().copied().find(|action| action.as_str() == spelling).ok_or_else(no_such_route)
}

pub(super) async fn write_or_preview(
    attempt: Attempt,
    command: Command,
    wait: Wait,
    dry_run: bool,
) -> Answer<Response> {
    if dry_run {
        let permission = command.permission();
        let look =
            move |view: &View<'_>, principal| preview(view.ledger, &principal, &command, view.now);
        return Ok(Json(attempt.caller.read_view(permission, look).await?).into_response());
    }
    let receipt = attempt.write(command, wait).await?.receipt;
    Ok(written(StatusCode::OK, receipt.complete, receipt))
}

fn preview(
    ledger: &Ledger,
    principal: &Principal,
    command: &Command,
    now: Timestamp,
) -> Result<Preview> {
    let (events, version) = ledger.preview(principal, command, now)?;
    let ReceiptRecord { grants, grants_affected, .. } =
        ReceiptRecord::draft(ledger, 0, &Vec::from_iter(&events));
    let (action, grants) = (command.action().to_owned(), ledger.names_of(&grants));
    Ok(Preview { dry_run: true, action, version, grants, grants_affected })
}
