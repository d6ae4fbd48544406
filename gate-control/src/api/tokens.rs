//! Named tokens, and who the caller is.

use axum::Json;
use axum::body::Body;
use axum::http::StatusCode;
use axum::response::Response;

use super::caller::Caller;
use super::http::{Path, Query, written};
use super::types::{Identity, Token, Tokens, Wait};
use crate::driver::View;
use crate::ledger::{self, Command, Permission, Principal};
use crate::problem::Result;

pub(super) async fn whoami(caller: Caller) -> Result<Json<Identity>> {
    let identify = |view: &View<'_>, principal| {
        let (name, role) = match principal {
            Principal::Token { name, role } => (name, role.as_str()),
            Principal::Agent(grant) => (view.ledger().name_of(grant), "agent"),
        };
        Ok(Json(Identity { name, role: role.to_owned() }))
    };
    caller.read(Permission::Identify, identify).await
}

pub(super) async fn list(caller: Caller) -> Result<Json<Tokens>> {
    let show = |token: &ledger::Token| {
        let ledger::Token { name, role, created_at, revoked, digest: _ } = token.clone();
        Token { name, role, created_at, revoked }
    };
    let list = move |view: &View<'_>, _| {
        Ok(Json(Tokens { tokens: view.ledger().tokens().map(show).collect() }))
    };
    caller.read(Permission::Administer, list).await
}

pub(super) async fn create(
    caller: Caller,
    Query(wait): Query<Wait>,
    body: Body,
) -> Result<Response> {
    let (attempt, new) = caller.attempt(Permission::Administer, body).await?;
    let receipt = attempt.write(Command::CreateToken(new), wait).await?.receipt;
    Ok(written(StatusCode::CREATED, receipt.complete, receipt))
}

pub(super) async fn revoke(
    caller: Caller,
    Path(name): Path<String>,
    Query(wait): Query<Wait>,
    body: Body,
) -> Result<Response> {
    let (attempt, request) = caller.attempt(Permission::Administer, body).await?;
    let receipt = attempt.write(Command::RevokeToken { name, request }, wait).await?.receipt;
    Ok(written(StatusCode::OK, receipt.complete, receipt))
}
