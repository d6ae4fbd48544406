//! Creating, reading and changing grants.

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};

use super::Api;
use super::caller::Caller;
use super::http::{Path, Query, no_such_route, written};
use super::types::{
    self, Action, CreatedGrant, GrantPage, GrantQuery, Labels, Preview, Selection, Wait,
};
use crate::driver::View;
use crate::ledger::{Command, Grant, Permission, Principal, Selector};
use crate::plane::Record;
use crate::problem::{Result, refuse};

const PAGE_GRANTS: usize = 1000;
/// A page looks at no more grants than this, so that a search cannot delay a heartbeat.
const PAGE_SCAN: usize = 5000;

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

pub(super) async fn list(
    caller: Caller,
    Query(query): Query<GrantQuery>,
) -> Result<Json<GrantPage>> {
    caller
        .read(Permission::ReadGrants, move |view, principal| page(view, &principal, &query))
        .await
        .map(Json)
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
    let (attempt, request) = caller.attempt(action.permission(), body).await?;
    let _no_backup = if action == Action::Erase { Some(api.backups.lock().await) } else { None };
    let receipt =
        attempt.write(Command::Act { name: name.to_owned(), action, request }, wait).await?.receipt;
    Ok(written(StatusCode::OK, receipt.complete, receipt))
}

pub(super) async fn select(
    caller: Caller,
    Path(action): Path<String>,
    Query(wait): Query<Wait>,
    body: Body,
) -> Result<Response> {
    let action =
        find_action(&[Action::Pause, Action::Resume, Action::Revoke, Action::Release], &action)?;
    let (attempt, Selection { owner, labels, reason, if_version, dry_run }) =
        caller.attempt(Permission::Operate, body).await?;
    let selector = Selector::new(owner.as_deref(), &labels)?;
    if dry_run {
        let preview = attempt
            .caller
            .read(Permission::Operate, move |view, _| preview(view, action, &selector));
        return Ok(Json(preview.await?).into_response());
    }
    let receipt = attempt
        .write(Command::Select { action, selector, reason, if_version }, wait)
        .await?
        .receipt;
    Ok(written(StatusCode::OK, receipt.complete, receipt))
}

pub(super) fn find_action(among: &[Action], spelling: &str) -> Result<Action> {
    among.iter().copied().find(|action| action.as_str() == spelling).ok_or_else(no_such_route)
}

fn preview(view: &View<'_>, action: Action, selector: &Selector) -> Result<Preview> {
    let ledger = view.ledger();
    let events = ledger.select(action, selector)?;
    let Record { grants, grants_affected, .. } = Record::draft(ledger, 0, &Vec::from_iter(&events));
    let grants = ledger.names_of(&grants);
    Ok(Preview {
        dry_run: true,
        action: action.as_str().to_owned(),
        version: view.head.0,
        grants,
        grants_affected,
    })
}

fn page(view: &View<'_>, principal: &Principal, query: &GrantQuery) -> Result<GrantPage> {
    let (ledger, tree) = (view.ledger(), view.ledger().tree());
    if query.state == Some(types::State::Erased) {
        refuse!(
            Invalid,
            "erased grants have no names to list; `haltgate audit --kind erased` shows their ids"
        );
    }
    let labels = match query.label.as_deref().map(|label| label.split_once('=')) {
        Some(Some((key, value))) => Labels::from([(key.to_owned(), value.to_owned())]),
        Some(None) => refuse!(Invalid, "a label is written KEY=VALUE"),
        None => Labels::new(),
    };
    let selector = Selector::new(query.owner.as_deref(), &labels)?;
    let top = match &query.under {
        Some(name) => Some(ledger.find(principal, name)?),
        None => principal.agent().and_then(|own| tree.get(own)),
    };
    let is_wanted = |grant: &Grant| {
        let in_state = match query.state {
            Some(state) => !grant.is_staged() && ledger.state(grant.id).0 == state,
            None => grant.is_current(),
        };
        in_state && selector.matches(grant)
    };

    let (prefix, after) =
        (top.map_or("", |top| &top.details.name), query.after.as_deref().unwrap_or(""));
    let mut rest = (tree.by_name(prefix.max(after)))
        .take_while(|grant| grant.details.name.starts_with(prefix))
        // A cursor is a name, so it must not be a neighbour's that merely starts the same way.
        .filter(|grant| {
            grant.details.name != after && top.is_none_or(|top| is_at_or_below(grant, top))
        });
    let limit = query.limit.unwrap_or(PAGE_GRANTS).clamp(1, PAGE_GRANTS);
    let (mut grants, mut last) = (Vec::new(), None);
    for grant in rest.by_ref().take(PAGE_SCAN) {
        last = Some(grant);
        grants.extend(is_wanted(grant).then(|| view.grant(grant)));
        if grants.len() == limit {
            break;
        }
    }
    Ok(GrantPage { grants, next: rest.next().and(last).map(Grant::name) })
}

fn is_at_or_below(grant: &Grant, top: &Grant) -> bool {
    grant.id == top.id || grant.details.name.as_bytes().get(top.details.name.len()) == Some(&b'/')
}
