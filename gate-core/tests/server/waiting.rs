//! A request for a held grant waits, and is kept alive. The runtime's clock is the test's own.

use std::convert::Infallible;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use gate_core::server::{Admission, GateLayer, GatedBody};
use gate_core::{Denied, Reason};
use http::{Request, Response, StatusCode};
use http_body_util::BodyExt;
use tokio::time::timeout;
use tower::{Layer, Service, service_fn};

use crate::probes::{GRACE, paused, revoked, stale_for};
use crate::support::{MODEL, Plane, grant, key};

const KEEP_ALIVE: &str = ": keep-alive\n\n";
const EVENTS: &str = "text/event-stream";
const MINUTE: Duration = Duration::from_secs(60);

type Answer = BoxFuture<'static, Response<GatedBody>>;

/// The handler answers with that status, in the type that the request accepts.
fn send(layer: &GateLayer, grant: u64, kind: &'static str, status: u16) -> Answer {
    let handler = move |request: Request<()>| async move {
        let admission = request.extensions().get::<Admission>().expect("an admission");
        let permit = admission.permit(MODEL).expect("a permit");
        assert!(permit.check().is_allowed(), "the handler ran during a hold");
        let response = Response::builder().status(status).header("content-type", kind);
        Ok::<_, Infallible>(response.body("{\n}".to_owned()).expect("a response"))
    };
    let request = Request::post("/chat").header("x-api-key", key(grant)).header("accept", kind);
    let answer = layer.layer(service_fn(handler)).call(request.body(()).expect("a request"));
    answer.map(|Ok(response)| response).boxed()
}

fn send_plain(layer: &GateLayer, grant: u64) -> Answer {
    send(layer, grant, "application/json", 200)
}

async fn text(response: Response<GatedBody>) -> String {
    let bytes = response.into_body().collect().await.expect("a whole body").to_bytes();
    String::from_utf8_lossy(&bytes).into_owned()
}

fn paused_layer() -> (Plane, GateLayer) {
    let plane = Plane::serving(paused());
    let layer = GateLayer::new(plane.gate.clone());
    (plane, layer)
}

#[tokio::test(start_paused = true)]
async fn it_runs_after_the_resume() {
    let (mut plane, layer) = paused_layer();
    let mut answer = send_plain(&layer, 1);
    assert!(timeout(30 * MINUTE, &mut answer).await.is_err());
    plane.push([grant(1)]);
    assert_eq!(text(answer.await).await, "{\n}");
}

#[tokio::test(start_paused = true)]
async fn it_is_refused_after_a_stop_an_outage_or_an_hour() {
    type Ending = fn(&mut Plane);
    let endings: [(Ending, _); 3] = [
        (|plane| plane.push(revoked()), Reason::Revoked),
        (|plane| stale_for(plane, 2 * GRACE), Reason::Stale),
        (|_| {}, Reason::Paused),
    ];
    for (end, reason) in endings {
        let (mut plane, layer) = paused_layer();
        let mut answer = send_plain(&layer, 1);
        assert!(timeout(MINUTE, &mut answer).await.is_err());
        end(&mut plane);
        let response = timeout(60 * MINUTE, answer).await.unwrap();
        assert_eq!(text(response).await, Denied::from(reason).to_json());
    }
}

#[tokio::test(start_paused = true)]
async fn one_grant_has_64_places_and_a_client_that_leaves_frees_one() {
    let (mut plane, layer) = paused_layer();
    plane.push([grant(2)]);
    plane.pause_fleet(true);
    let mut waiting = Vec::from_iter((0..64).map(|_| send_plain(&layer, 1)));
    assert!(waiting.iter_mut().all(|answer| answer.now_or_never().is_none()));

    let refused = send_plain(&layer, 1).now_or_never().unwrap();
    assert_eq!(refused.status(), StatusCode::SERVICE_UNAVAILABLE);
    assert!(send_plain(&layer, 2).now_or_never().is_none());
    waiting.pop();
    assert!(send_plain(&layer, 1).now_or_never().is_none());
}

#[tokio::test(start_paused = true)]
async fn a_stream_begins_with_comments_and_then_has_its_answer_or_an_error_event() {
    type Change = fn(&mut Plane);
    let resume: Change = |plane| plane.push([grant(1)]);
    let cases: [(Change, _, String); 3] = [
        (resume, 200, "{\n}".into()),
        (resume, 400, "event: error\ndata: { }\n\n".into()),
        (|plane| plane.push(revoked()), 200, Denied::from(Reason::Revoked).to_event()),
    ];
    for (change, status, rest) in cases {
        let (mut plane, layer) = paused_layer();
        let mut response = send(&layer, 1, EVENTS, status).await;
        assert_eq!(response.status(), StatusCode::OK);
        assert_eq!(response.headers()["content-type"], EVENTS);
        for _ in 0..3 {
            let frame = timeout(MINUTE / 10, response.frame()).await.unwrap().unwrap().unwrap();
            assert_eq!(frame.into_data().unwrap(), KEEP_ALIVE);
        }
        change(&mut plane);
        assert_eq!(text(response).await, rest);
    }
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_is_paused_before_its_head_is_kept_alive_whatever_its_client_accepts() {
    let mut plane = Plane::serving([grant(1)]);
    let handler = |request: Request<()>| {
        request.extensions().get::<Admission>().unwrap().permit(MODEL).unwrap();
        async { Response::builder().header("content-type", EVENTS).body("text".to_owned()) }
    };
    let request = Request::post("/chat").header("x-api-key", key(1)).body(()).unwrap();
    let answer = GateLayer::new(plane.gate.clone()).layer(service_fn(handler)).call(request);
    plane.push(paused());
    let mut response = timeout(MINUTE, answer).await.unwrap().unwrap();
    assert_eq!(response.frame().await.unwrap().unwrap().into_data().unwrap(), KEEP_ALIVE);
    plane.push([grant(1)]);
    assert_eq!(text(response).await, "text");
}
