//! The gates, and the fleet-wide switch.

use axum::Json;
use axum::body::Body;
use axum::response::Response;
use driver::View;
use ledger::{Command, Ledger, Permission, Principal};
use model::api::{Action, ActionRequest, Fleet, Forgetting, Gates, Wait};

use super::caller::Caller;
use super::grants::{find_action, write_or_preview};
use super::http::{Answer, Path, Query};
use crate::present;

pub(super) const SWITCHES: [Action; 2] = [Action::Pause, Action::Resume];

pub(super) async fn gates(caller: Caller) -> Answer<Json<Gates>> {
    let list = |view: &View<'_>, principal| {
        Ok(present::gates(view.ledger, &principal, view.fleet.gates()))
    };
    Ok(Json(Gates { gates: caller.read_view(Permission::ReadActivity, list).await? }))
}

pub(super) async fn forget(
    caller: Caller,
    Path(gate): Path<String>,
    Query(wait): Query<Wait>,
    body: Body,
) -> Answer<Response> {
    let (attempt, Forgetting { reason }) = caller.attempt(Permission::OperateFleet, body).await?;
    write_or_preview(attempt, Command::ForgetGate { gate, reason }, wait, false).await
}

pub(super) async fn show(caller: Caller) -> Answer<Json<Fleet>> {
    let look = |ledger: &Ledger, principal: Principal| {
        let mut meta = ledger.meta().clone();
        let reaches = |stop| {
            ledger
                .meta()
                .recent_stop_tops
                .get(&stop)
                .is_some_and(|top| ledger.reaches(&principal, *top))
        };
        meta.recent_stops.retain(|stop| principal.top().is_none() || reaches(*stop));
        Ok(meta)
    };
    let meta = caller.read(Permission::ReadActivity, look).await?;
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
    let (attempt, mut request) =
        caller.attempt::<ActionRequest>(Permission::OperateFleet, body).await?;
    let dry_run = std::mem::take(&mut request.dry_run);
    write_or_preview(attempt, Command::Fleet { paused, request }, wait, dry_run).await
}
