//! The gates, and the fleet-wide switch.

use axum::Json;
use axum::body::Body;
use axum::response::Response;
use ledger::{Command, Permission};
use model::api::{Action, ActionRequest, Fleet, Gates, Wait};

use super::caller::Caller;
use super::grants::{find_action, write_or_preview};
use super::http::{Answer, Path, Query};
use crate::present;

pub(super) const SWITCHES: [Action; 2] = [Action::Pause, Action::Resume];

pub(super) async fn gates(caller: Caller) -> Answer<Json<Gates>> {
    let gates = caller.read_view(Permission::ReadFleet, |view, _| Ok(view.fleet.gates())).await?;
    Ok(Json(Gates { gates: gates.into_iter().map(present::gate).collect() }))
}

pub(super) async fn show(caller: Caller) -> Answer<Json<Fleet>> {
    let meta = caller.read(Permission::ReadFleet, |ledger, _| Ok(ledger.meta().clone())).await?;
    Ok(Json(Fleet {
        paused: meta.fleet_paused,
        paused_models: meta.paused_models.into_keys().collect(),
        version: meta.fleet_version,
        lease_ms: meta.lease_ms,
        revision: meta.revision,
        recent_stops: meta.recent_stops.into(),
    }))
}

pub(super) async fn switch(
    caller: Caller,
    Path(action): Path<String>,
    Query(wait): Query<Wait>,
    body: Body,
) -> Answer<Response> {
    let paused = find_action(&SWITCHES, &action)? == Action::Pause;
    let (attempt, mut request) = caller.attempt::<ActionRequest>(Permission::Operate, body).await?;
    let dry_run = std::mem::take(&mut request.dry_run);
    write_or_preview(attempt, Command::Fleet { paused, request }, wait, dry_run).await
}
