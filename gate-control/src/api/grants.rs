//! Creating, reading and changing grants.

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};

use super::Api;
use super::caller::{Attempt, Caller};
use super::http::{Path, Query, no_such_route, written};
use super::types::{self, Action, ActionRequest, CreatedGrant, Preview, Selection, Wait};
use crate::driver::View;
use crate::ledger::{Command, Permission, Principal, Selector};
use crate::plane::Record;
use crate::problem::{Result, refuse};

pub(super) const SELECTABLE: [Action; 4] =
    [Action::Pause, Action::Resume, Action::Revoke, Action::Release];

pub(super) async fn create(
    caller: Caller,
    Query(wait): Query<Wait>,
    body: Body,
) -> Result<Response> {
    let (attempt, new) = caller.attempt(Permission::CreateAndEnd, body).await?;
    let done = attempt.write(Command::Create(new), wait).await?;
    let (receipt, id) = (done.receipt, done.grant);
    let show = move |view: &View<'_>| {
        Ok(id.and_then(|id| view.ledger().tree().get(id)).map(|grant| view.grant(grant)))
    };
    let Ok(Some(grant)) = attempt.caller.driver.read(show).await else {
        refuse!(
            OutcomeUnknown,
            "the grant was created, but cannot be read back; repeat the request under the same idempotency key"
        );
    };
    let created =
        CreatedGrant { key: receipt.key, grant, complete: receipt.complete, receipt: receipt.id };
    Ok(written(StatusCode::CREATED, receipt.complete, created))
}

pub(super) async fn show(caller: Caller, Path(name): Path<String>) -> Result<Json<types::Grant>> {
    let show =
        move |view: &View<'_>, principal| Ok(view.grant(view.ledger().find(&principal, &name)?));
    caller.read(Permission::ReadGrants, show).await.map(Json)
}

pub(super) async fn act(
    State(api): State<Api>,
    caller: Caller,
    Path(path): Path<String>,
    Query(wait): Query<Wait>,
    body: Body,
) -> Result<Response> {
    let (name, action) = path.rsplit_once('/').ok_or_else(no_such_route)?;
    let action = find_action(&Action::ALL, action)?;
    let caller = if action == Action::Rotate { caller.with_idempotency_key()? } else { caller };
    let (attempt, mut request) = caller.attempt::<ActionRequest>(action.permission(), body).await?;
    let _no_backup = if action == Action::Erase { Some(api.backups.lock().await) } else { None };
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
) -> Result<Response> {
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
) -> Result<Response> {
    if dry_run {
        let permission = command.permission();
        let look = move |view: &View<'_>, principal| preview(view, &principal, &command);
        return Ok(Json(attempt.caller.read(permission, look).await?).into_response());
    }
    let receipt = attempt.write(command, wait).await?.receipt;
    Ok(written(StatusCode::OK, receipt.complete, receipt))
}

fn preview(view: &View<'_>, principal: &Principal, command: &Command) -> Result<Preview> {
    let ledger = view.ledger();
    let (events, version) = ledger.rehearse(principal, command, view.now.wall)?;
    let Record { grants, grants_affected, .. } = Record::draft(ledger, 0, &Vec::from_iter(&events));
    let (action, grants) = (command.action().to_owned(), ledger.names_of(&grants));
    Ok(Preview { dry_run: true, action, version, grants, grants_affected })
}
