//! The routes, with all that a server needs in order to use Haltgate: one layer, and a few lines
//! in `chat`.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use axum::body::Bytes;
use axum::extract::rejection::BytesRejection;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::StatusCode;
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use futures_util::TryStreamExt;
use gate_core::server::{Admission, GateLayer, Gated};
use gate_core::{Denied, Gate, Reason};
use serde_json::{Value, json};
use tokio::sync::Semaphore;
use tokio::task::block_in_place;

use super::problem::Problem;
use super::reply::{Reply, unix_time};
use super::request::{ChatRequest, MAX_BODY_BYTES};
use super::steps::{self, Step};
use crate::model::Model;

/// Paused ones count too, since they keep their memory.
const MAX_RUNNING: usize = 16;

struct Engine {
    gate: Gate,
    model: &'static Model,
    name: String,
    started: u64,
    slots: Arc<Semaphore>,
    /// Every access to these two is Relaxed, since a count publishes nothing but itself.
    replies: AtomicU64,
    steps: AtomicU64,
}

pub fn router(gate: &Gate, model: &'static Model, name: &str) -> Router {
    let engine = Engine {
        gate: gate.clone(),
        model,
        name: name.to_owned(),
        started: unix_time(),
        slots: Arc::new(Semaphore::new(MAX_RUNNING)),
        replies: AtomicU64::new(0),
        steps: AtomicU64::new(0),
    };
    Router::new()
        .route("/v1/chat/completions", post(chat))
        .route("/v1/models", get(models))
        .route("/healthz", get(health))
        .route("/metrics", get(metrics))
        .fallback(async || no_route(StatusCode::NOT_FOUND))
        .method_not_allowed_fallback(async || no_route(StatusCode::METHOD_NOT_ALLOWED))
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .layer(GateLayer::new(gate.clone()).open("/healthz").open("/metrics"))
        .with_state(Arc::new(engine))
}

async fn chat(
    State(engine): State<Arc<Engine>>,
    Extension(admission): Extension<Admission>,
    body: Result<Bytes, BytesRejection>,
) -> Result<Response, Problem> {
    let request = ChatRequest::parse(body)?;
    if request.model != engine.name {
        let message = format!("This server has one model, {:?}.", engine.name);
        return Err(Problem::new(StatusCode::NOT_FOUND, "model_not_found", message));
    }
    let permit = admission.permit(&engine.name)?;

    let id = engine.replies.fetch_add(1, Relaxed);
    permit.set_request_id(&Reply::name(id));
    // While the model is paused, it waits here, and takes no slot.
    permit.pay(0).await?;

    let slot = Arc::clone(&engine.slots).try_acquire_owned().map_err(|_| {
        let message = format!("This server runs {MAX_RUNNING} requests at most. Try again later.");
        Problem::new(StatusCode::SERVICE_UNAVAILABLE, "too_many_requests", message)
    })?;
    let sequence = block_in_place(|| engine.model.reply_to(request.chat()))
        .map_err(|error| Problem::invalid("context_length_exceeded", error))?;
    let (prompt_tokens, max_tokens) =
        (sequence.token_count(), request.max_tokens(sequence.room())?);
    permit.set_prompt(prompt_tokens as u64);
    permit.pay(prompt_tokens as u64).await?;

    let reply = Reply::new(id, &engine.name, prompt_tokens);
    let steps = steps::generate(engine.model, sequence, max_tokens, request.ignore_eos, slot)
        .inspect_ok(move |_| _ = engine.steps.fetch_add(1, Relaxed));
    let steps = Gated::charging(permit, steps, |step| matches!(step, Ok(Step::Token(_))).into());
    if request.is_streamed() {
        Ok(reply.streamed(steps, request.streams_usage()))
    } else {
        reply.whole(steps).await
    }
}

/// Lists the model only to a grant that may use it.
async fn models(
    State(engine): State<Arc<Engine>>,
    Extension(admission): Extension<Admission>,
) -> Json<Value> {
    let permit = admission.permit_ignoring_scope();
    let Engine { name, started, .. } = &*engine;
    let model =
        json!({"id": name, "object": "model", "created": started, "owned_by": "quickstart"});
    let data = Vec::from_iter(permit.covers(name).then_some(model));
    Json(json!({"object": "list", "data": data}))
}

/// Fails while the gate has no lease, so that a load balancer sends requests elsewhere.
async fn health(State(engine): State<Arc<Engine>>) -> Result<&'static str, Problem> {
    if engine.gate.status().lease_remaining.is_zero() {
        return Err(Denied::from(Reason::Stale).into());
    }
    Ok("ok\n")
}

async fn metrics(State(engine): State<Arc<Engine>>) -> String {
    let running = MAX_RUNNING - engine.slots.available_permits();
    format!(
        "{}# TYPE quickstart_running_requests gauge\nquickstart_running_requests {running}\n\
         # TYPE quickstart_steps_total counter\nquickstart_steps_total {}\n",
        engine.gate.metrics(),
        engine.steps.load(Relaxed)
    )
}

fn no_route(status: StatusCode) -> Problem {
    let routes = "POST /v1/chat/completions, and GET /v1/models, /healthz and /metrics";
    Problem::new(status, "unknown_route", format!("This server has {routes}."))
}
