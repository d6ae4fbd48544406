//! The gates, and the fleet-wide switch.

use axum::Json;
use axum::body::Body;
use axum::response::Response;
use driver::View;
use ledger::{Command, Permission, Principal};
use model::api::{Action, ActionRequest, Cause, Fleet, Forgetting, Gates, Pause, Wait};

use super::caller::Caller;
use super::grants::{find_action, write_or_preview};
use super::http::{Answer, Path, Query};
use crate::present;

pub(super) const SWITCHES: [Action; 2] = [Action::Pause, Action::Resume];

pub(super) async fn gates(caller: Caller) -> Answer<Json<Gates>> {
    let list = |view: &View<'_>, principal| {
        Ok(present::gates(view.ledger, &principal, view.fleet.gates(), view.now))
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
    let look = |&View { ledger, fleet, .. }: &View<'_>, principal: Principal| {
        let mut meta = ledger.meta().clone();
        let reaches = |stop| {
            ledger
                .meta()
                .recent_stop_tops
                .get(&stop)
                .is_some_and(|top| ledger.reaches(&principal, *top))
        };
        meta.recent_stops.retain(|stop| principal.top().is_none() || reaches(*stop));
        Ok((meta, present::gate_counts(&fleet.gates())))
    };
    let (meta, gates) = caller.read_view(Permission::ReadActivity, look).await?;
    let of_models =
        meta.paused_models.iter().map(|(model, revision)| (Some(model.clone()), *revision));
    let switches =
        meta.fleet_paused.then_some((None, meta.fleet_stopped_at)).into_iter().chain(of_models);
    let pause = |(model, revision)| Pause { model, revision, cause: Cause::of_write(revision) };
    let mut pauses = Vec::from_iter(switches.map(pause));
    caller.look_up(Vec::from_iter(pauses.iter_mut().map(|it| &mut it.cause))).await;
    Ok(Json(Fleet {
        pauses,
        gates,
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
