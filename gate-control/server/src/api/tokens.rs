//! Named tokens, and who the caller is.

use axum::Json;
use axum::body::Body;
use axum::http::StatusCode;
use axum::response::Response;
use ledger::{Command, Ledger, Permission, Principal};
use model::api::{Identity, Token, Tokens, Wait};

use super::caller::Caller;
use super::http::{Answer, Path, Query, written};

pub(super) async fn whoami(caller: Caller) -> Answer<Json<Identity>> {
    let identify = |ledger: &Ledger, principal| {
        let (name, role) = match principal {
            Principal::Token { name, role } => (name, role.as_str()),
            Principal::Agent(grant) => (ledger.name_of(grant), Identity::AGENT),
        };
        Ok(Json(Identity { name, role: role.to_owned() }))
    };
    Ok(caller.read(Permission::Identify, identify).await?)
}

pub(super) async fn list(caller: Caller) -> Answer<Json<Tokens>> {
    let show = |token: &ledger::Token| {
        let ledger::Token { name, role, created_at, revoked, digest: _ } = token.clone();
        Token { name, role, created_at, revoked }
    };
    let list =
        move |ledger: &Ledger, _| Ok(Json(Tokens { tokens: ledger.tokens().map(show).collect() }));
    Ok(caller.read(Permission::Administer, list).await?)
}

pub(super) async fn create(
    caller: Caller,
    Query(wait): Query<Wait>,
    body: Body,
) -> Answer<Response> {
    let (attempt, new) = caller.attempt(Permission::Administer, body).await?;
    let receipt = attempt.write(Command::CreateToken(new), wait).await?.receipt;
    Ok(written(StatusCode::CREATED, receipt.complete, receipt))
}

pub(super) async fn revoke(
    caller: Caller,
    Path(name): Path<String>,
    Query(wait): Query<Wait>,
    body: Body,
) -> Answer<Response> {
    let (attempt, request) = caller.attempt(Permission::Administer, body).await?;
    let receipt = attempt.write(Command::RevokeToken { name, request }, wait).await?.receipt;
    Ok(written(StatusCode::OK, receipt.complete, receipt))
}
