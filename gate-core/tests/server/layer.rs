//! Whom `GateLayer` admits, and what it lets out of a handler.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::task::Poll::{Pending, Ready};

use bytes::Bytes;
use futures_util::future::{BoxFuture, pending};
use futures_util::{FutureExt, StreamExt};
use gate_core::protocol::wire;
use gate_core::server::{Admission, GateLayer, Gated, GatedBody};
use gate_core::{Denied, Reason};
use http::{Request, Response, StatusCode};
use http_body::{Body, Frame};
use http_body_util::{BodyDataStream, BodyExt, StreamBody};
use serde_json::Value;
use tokio::sync::mpsc::UnboundedSender;
use tower::{Layer, Service, service_fn};

use crate::probes::{GRACE, Task, logged, paused, producer, revoked, stale_for};
use crate::support::{MODEL, Plane, digest, grant, key, loan, metered};

const EVENTS: &[(&str, &str)] = &[("content-type", "text/event-stream; charset=utf-8")];

type Answer = BoxFuture<'static, Response<GatedBody>>;

/// Sends one request through a layer on which only `/healthz` is open.
fn send<B, F>(
    plane: &Plane,
    path: &str,
    headers: &[(&str, &str)],
    handler: impl FnOnce(Option<Admission>) -> F,
) -> Answer
where
    B: Body<Data = Bytes, Error: std::error::Error + Send + Sync> + Send + 'static,
    F: Future<Output = Response<B>> + Send + 'static,
{
    let mut handler = Some(handler);
    let service = service_fn(|mut request: Request<()>| {
        let handler = handler.take().expect("one request");
        handler(request.extensions_mut().remove()).map(Ok::<_, Infallible>)
    });
    let request = headers.iter().fold(Request::post(path), |r, (k, v)| r.header(*k, *v));
    let mut service = GateLayer::new(plane.gate.clone()).open("/healthz").layer(service);
    service.call(request.body(()).expect("a request")).map(|Ok(response)| response).boxed()
}

/// Sends a request with the key of grant 1.
fn admitted<B, F>(plane: &Plane, handler: impl FnOnce(Admission) -> F) -> Answer
where
    B: Body<Data = Bytes, Error: std::error::Error + Send + Sync> + Send + 'static,
    F: Future<Output = Response<B>> + Send + 'static,
{
    send(plane, "/chat", &[("x-api-key", &key(1))], |found| handler(found.expect("an admission")))
}

async fn chat(admission: Admission) -> Response<String> {
    admission.permit(MODEL).map_or_else(Denied::to_response, |_| Response::new("text".to_owned()))
}

fn now(answer: Answer) -> Response<GatedBody> {
    answer.now_or_never().expect("an answer at once")
}

fn text(response: Response<GatedBody>) -> Bytes {
    response.into_body().collect().now_or_never().expect("no wait").expect("no error").to_bytes()
}

#[track_caller]
fn assert_refused(response: Response<GatedBody>, reason: Reason) {
    let denied = Denied::from(reason);
    assert_eq!(response.status(), reason.http_status());
    for (name, value) in denied.http_headers().chain([("content-type", "application/json")]) {
        assert_eq!(response.headers()[name], value);
    }
    assert_eq!(text(response), denied.to_json());
}

#[track_caller]
fn assert_turned_away(plane: &Plane, path: &str, headers: &[(&str, &str)], reason: Reason) {
    let handler = |_| -> BoxFuture<Response<String>> { panic!("{path} {headers:?} was let in") };
    assert_refused(now(send(plane, path, headers, handler)), reason);
}

/// A response in progress, whose handler either charges for each frame or gates nothing.
struct Streaming {
    frames: UnboundedSender<String>,
    body: Task<BodyDataStream<GatedBody>>,
}

impl Streaming {
    fn start(plane: &Plane, headers: &[(&str, &str)], charged: bool) -> Self {
        Self::start_at(plane, "/chat", headers, charged)
    }

    fn start_at(plane: &Plane, path: &str, headers: &[(&str, &str)], charged: bool) -> Self {
        let (frames, produced) = producer::<String>();
        let response = headers.iter().fold(Response::builder(), |r, (k, v)| r.header(*k, *v));
        let answer = send(plane, path, &[("x-api-key", &key(1))], async move |admission| {
            let permit = admission.expect("an admission").permit(MODEL).expect("a permit");
            let data = produced.map(|text| Frame::data(Bytes::from(text)));
            let data = match charged {
                true => Gated::charging(permit, data, |_| 1).boxed(),
                false => data.map(Ok).boxed(),
            };
            response.body(StreamBody::new(data)).expect("a response")
        });
        Self { frames, body: Task::new(now(answer).into_body().into_data_stream()) }
    }

    /// Produces `text`, and returns all that can then be read.
    fn write(&mut self, text: &str) -> String {
        self.frames.send(text.to_owned()).expect("a live producer");
        self.read()
    }

    fn read(&mut self) -> String {
        let mut read = String::new();
        loop {
            match self.body.poll() {
                Ready(Some(Ok(data))) => read += &String::from_utf8_lossy(&data),
                Ready(Some(Err(error))) => return format!("{read}<{error}>"),
                Ready(None) => return read + "<end>",
                Pending => return read,
            }
        }
    }
}

fn shared_cases(kind: &str) -> Vec<Value> {
    let mut table: Value =
        serde_json::from_str(include_str!("../../../tests/http_edge.json")).expect("JSON");
    serde_json::from_value(table[kind].take()).expect("a list")
}

fn last_event(reason: Reason) -> String {
    format!("event: error\ndata: {}\n\n<end>", Denied::from(reason).to_json())
}

#[test]
fn keys_are_read_as_the_shared_table_says() {
    let adopted_by_mistake = wire::Grant { key_digest: digest(""), ..grant(3) };
    let plane = Plane::serving([grant(1), grant(2), adopted_by_mistake]);
    for case in shared_cases("keys") {
        let headers =
            case["headers"].to_string().replace("GOOD", &key(1)).replace("OTHER", &key(2));
        let headers: Vec<(&str, &str)> = serde_json::from_str(&headers).unwrap();
        if case["is_served"] == true {
            assert_eq!(text(now(send(&plane, "/chat", &headers, |it| chat(it.unwrap())))), "text");
        } else {
            assert_turned_away(&plane, "/chat", &headers, Reason::UnknownKey);
        }
    }
}

#[test]
fn stale_and_revoked_keys_never_reach_the_handler() {
    let (mut plane, key) = (Plane::serving(revoked()), key(1));
    assert_turned_away(&plane, "/chat", &[("x-api-key", &key)], Reason::Revoked);
    plane.lapse();
    assert_turned_away(&plane, "/chat", &[("x-api-key", &key)], Reason::Stale);
}

#[test]
fn only_the_exact_path_is_open_and_its_handler_gets_no_admission() {
    let plane = Plane::serving([grant(1)]);
    let health = async |found: Option<Admission>| Response::new(format!("{found:?}"));
    let response = now(send(&plane, "/healthz?verbose", &[("x-api-key", &key(1))], health));
    assert_eq!(text(response), "None");
    assert_eq!(now(send(&Plane::new(), "/healthz", &[], health)).status(), 200);
    for path in ["/", "/healthz/", "/healthzz", "/healthz/../chat", "/chat?/healthz", "/a/healthz"]
    {
        assert_turned_away(&plane, path, &[], Reason::UnknownKey);
    }
}

#[test]
fn a_model_out_of_scope_gets_no_permit_and_no_response() {
    let plane = Plane::serving([wire::Grant { models: vec!["other".to_owned()], ..grant(1) }]);
    assert_refused(now(admitted(&plane, chat)), Reason::OutOfScope);
    let heedless = async |admission: Admission| {
        assert!(admission.permit(MODEL).is_err());
        Response::new("text".to_owned())
    };
    assert_refused(now(admitted(&plane, heedless)), Reason::Internal);
}

#[test]
fn a_handler_that_forgets_the_model_can_only_fail() {
    let plane = Plane::serving([grant(1)]);
    let forgetful = |status| {
        let response = Response::builder().status(status).body("text".to_owned());
        now(admitted(&plane, async |_| response.unwrap()))
    };
    assert_refused(forgetful(StatusCode::OK), Reason::Internal);
    assert_refused(forgetful(StatusCode::SWITCHING_PROTOCOLS), Reason::Internal);
    assert_eq!(text(forgetful(StatusCode::BAD_REQUEST)), "text");
}

#[test]
fn a_route_with_no_model_says_so_and_no_debug_form_shows_the_key() {
    let plane = Plane::serving([wire::Grant { models: vec!["other".to_owned()], ..grant(1) }]);
    let listing = async |admission: Admission| {
        admission.permit_ignoring_scope();
        Response::new(format!("{admission:?}"))
    };
    assert_eq!(text(now(admitted(&plane, listing))), "Admission { grant: 1, .. }");
}

#[test]
fn a_stop_cancels_a_handler_that_has_yet_to_answer() {
    let stops: [(fn(&mut Plane), _); 2] = [
        (|plane| plane.push(revoked()), Reason::Revoked),
        (|plane| stale_for(plane, GRACE), Reason::Stale),
    ];
    for (stop, reason) in stops {
        let mut plane = Plane::serving([grant(1)]);
        let (alive, work) = producer::<()>();
        let endless = async |_| {
            let _work = work;
            pending::<Response<String>>().await
        };
        let mut task = Task::new(admitted(&plane, endless).into_stream());
        assert!(task.poll().is_pending() && !alive.is_closed());
        stop(&mut plane);
        let Ready(Some(response)) = task.poll() else { panic!("no answer") };
        assert_refused(response, reason);
        assert!(alive.is_closed());
    }
}

#[test]
fn a_finished_answer_waits_for_a_resume_but_a_failure_does_not() {
    let mut plane = Plane::serving([grant(1)]);
    let finished = admitted(&plane, |admission| {
        admission.permit(MODEL).unwrap();
        async { Response::new("text".to_owned()) }
    });
    let failed =
        admitted(&plane, |_| async { Denied::from(Reason::Internal).to_response::<String>() });
    plane.push(paused());
    assert_refused(now(failed), Reason::Paused);
    let mut task = Task::new(finished.into_stream());
    assert!(task.poll().is_pending());
    plane.push([grant(1)]);
    let Ready(Some(response)) = task.poll() else { panic!("no answer") };
    assert_eq!(text(response), "text");
}

#[tokio::test]
async fn an_event_stream_is_held_and_ends_with_one_error_event_whether_or_not_its_handler_checks() {
    for charged in [false, true] {
        let mut plane = Plane::serving([grant(1)]);
        let mut streaming = Streaming::start(&plane, EVENTS, charged);
        plane.push(paused());
        assert_eq!(streaming.write("data: 1\n\n"), "");
        plane.push([grant(1)]);
        assert_eq!(streaming.read(), "data: 1\n\n");
        plane.push(revoked());
        assert_eq!(streaming.write("data: [DONE]\n\n"), last_event(Reason::Revoked));
        assert!(streaming.frames.is_closed());
    }
}

#[tokio::test]
async fn all_that_was_paid_for_comes_before_the_end_of_a_budget() {
    let mut plane = Plane::serving([metered(1)]);
    let mut streaming = Streaming::start(&plane, EVENTS, true);
    assert_eq!(streaming.write("data: 1\n\n") + &streaming.write("data: 2\n\n"), "");
    plane.push_slice(loan(1, 1));
    assert_eq!(streaming.read(), "data: 1\n\n");
    plane.push_slice(wire::Slice { available: Some(0), ..loan(1, 1) });
    assert_eq!(streaming.read(), last_event(Reason::Exhausted));
}

#[test]
fn a_whole_answer_that_charges_no_budget_is_refused_and_the_log_says_how_to_charge() {
    let plane = Plane::serving([metered(1)]);
    let log = logged(|| assert_refused(now(admitted(&plane, chat)), Reason::Internal));
    assert!(log.contains("`permit.pay`") && !log.contains(&key(1)), "{log}");

    let heedless = async |admission: Admission| {
        let permit = admission.permit(MODEL).unwrap();
        assert!(permit.spend(0).is_allowed() && permit.spend(1).is_held());
        Response::new(format!("{admission:?}"))
    };
    assert_refused(now(admitted(&plane, heedless)), Reason::Internal);
}

#[tokio::test]
async fn a_stream_that_charges_no_budget_releases_only_keep_alives() {
    let plane = Plane::serving([metered(1)]);
    let mut streaming = Streaming::start(&plane, EVENTS, false);
    assert_eq!(streaming.write(": ping\n\n"), ": ping\n\n");
    assert_eq!(streaming.write(": ping\ndata: 1\n\n"), last_event(Reason::Internal));
    assert!(streaming.frames.is_closed());

    assert_eq!(Streaming::start(&plane, &[], false).write(": text\n\n"), "<denied: internal>");

    let mut silent = Streaming::start(&plane, EVENTS, false);
    silent.frames = producer().0;
    assert_eq!(silent.read(), last_event(Reason::Internal));
}

#[tokio::test]
async fn a_budget_that_is_set_meanwhile_ends_a_stream_that_charges_nothing() {
    let mut plane = Plane::serving([grant(1)]);
    let mut streaming = Streaming::start(&plane, EVENTS, false);
    assert_eq!(streaming.write("data: 1\n\n"), "data: 1\n\n");
    plane.push([metered(1)]);
    assert_eq!(streaming.write("data: 2\n\n"), last_event(Reason::Internal));
}

#[test]
fn a_failure_a_route_with_no_model_and_a_ticket_need_no_charge() {
    let plane = Plane::serving([metered(1)]);
    let handlers: [(fn(&Admission), _); 3] = [
        (|admission| _ = admission.permit(MODEL), StatusCode::BAD_REQUEST),
        (|admission| _ = admission.permit_ignoring_scope(), StatusCode::OK),
        (|admission| _ = admission.permit(MODEL).unwrap().ticket(), StatusCode::OK),
    ];
    for (handle, status) in handlers {
        let answer = admitted(&plane, async move |admission| {
            handle(&admission);
            Response::builder().status(status).body("text".to_owned()).unwrap()
        });
        assert_eq!(text(now(answer)), "text");
    }
}

#[tokio::test]
async fn a_revoked_stream_ends_as_the_shared_table_says() {
    for case in shared_cases("revoked_streams") {
        let mut plane = Plane::serving([grant(1)]);
        let own = case["headers"].as_object().into_iter().flatten();
        let own = own.map(|(name, value)| (name.as_str(), value.as_str().unwrap()));
        let headers = BTreeMap::from_iter(EVENTS.iter().copied().chain(own));
        let path = case["path"].as_str().unwrap_or("/v1/chat/completions");
        let mut streaming = Streaming::start_at(&plane, path, &Vec::from_iter(headers), false);
        for part in case["written"].as_array().unwrap().iter().map(|it| it.as_str().unwrap()) {
            assert_eq!(streaming.write(part), part);
        }

        plane.push(revoked());

        let rest = streaming.read();
        if case["is_broken_off"] == true {
            assert_eq!(rest, "<denied: revoked>", "{case}");
            continue;
        }
        let (gap, data) = rest.split_once("event: error\ndata: ").unwrap();
        let event: Value = serde_json::from_str(data.strip_suffix("\n\n<end>").unwrap()).unwrap();
        let mut expected: Value =
            serde_json::from_str(&Denied::from(Reason::Revoked).to_json()).unwrap();
        if let Some(number) = case.get("sequence_number") {
            for field in ["code", "message", "param"] {
                expected[field] = expected["error"][field].clone();
            }
            expected["sequence_number"] = number.clone();
        }
        assert_eq!((gap, event), (case["gap"].as_str().unwrap(), expected), "{case}");
    }
}

#[test]
fn a_receipt_counts_a_request_once() {
    let mut plane = Plane::serving([grant(1)]);
    let _running = Streaming::start(&plane, EVENTS, true);
    drop(Streaming::start(&plane, EVENTS, true));
    plane.push(revoked());
    assert_eq!(plane.gate.metrics().streams_cut, 1);
}
