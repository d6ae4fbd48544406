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
        let (name, role, under) = match principal {
            Principal::Token { name, role, under } => (name, role.as_str(), under),
            Principal::Agent(grant) => (ledger.name_of(grant), Identity::AGENT, None),
        };
        Ok(Json(Identity {
            name,
            role: role.to_owned(),
            under: under.map(|id| ledger.name_of(id)),
        }))
    };
    Ok(caller.read(Permission::Identify, identify).await?)
}

pub(super) async fn list(caller: Caller) -> Answer<Json<Tokens>> {
    let list =
        |ledger: &Ledger, _| {
            let show = |ledger::Token { name, role, created_at, revoked, under, digest: _ }| {
                Token { name, role, created_at, revoked, under: under.map(|id| ledger.name_of(id)) }
            };
            Ok(Json(Tokens { tokens: ledger.tokens().cloned().map(show).collect() }))
        };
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
