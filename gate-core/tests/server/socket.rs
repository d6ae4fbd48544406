//! Upgrades behind `GateLayer`, and the messages of a `GatedSocket`.

use std::convert::Infallible;
use std::pin::Pin;
use std::task::Poll::{self, Pending, Ready};
use std::task::{Context, ready};

use futures_sink::Sink;
use futures_util::{FutureExt, Stream, stream};
use gate_core::Reason;
use gate_core::server::{Admission, GateLayer, GatedSocket, Upgrade};
use http::{Method, Request, Response, StatusCode};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tower::{Layer, Service, service_fn};

use crate::probes::{GRACE, Task, logged, paused, revoked, stale_for};
use crate::support::{MODEL, Plane, grant, key, loan, metered};

/// An upgrade in HTTP/1.1; then a tunnel, or a WebSocket in HTTP/2.
const UPGRADES: [(Method, StatusCode); 2] =
    [(Method::GET, StatusCode::SWITCHING_PROTOCOLS), (Method::CONNECT, StatusCode::OK)];

/// The status that the client gets, from a handler that runs `prepare` and then agrees.
fn handshake(
    plane: &Plane,
    (method, status): (Method, StatusCode),
    mut prepare: impl FnMut(Admission),
) -> StatusCode {
    let service = service_fn(|mut request: Request<()>| {
        let admission: Admission = request.extensions_mut().remove().expect("an admission");
        admission.permit(MODEL).expect("a permit");
        prepare(admission);
        std::future::ready(Response::builder().status(status).body(String::new()))
    });
    let request = Request::builder().method(method).uri("/talk").header("x-api-key", key(1));
    let mut service = GateLayer::new(plane.gate.clone()).layer(service);
    let answer = service.call(request.body(()).expect("a request")).now_or_never();
    answer.expect("an answer at once").expect("a response").status()
}

/// One end of a connection.
struct End(UnboundedSender<&'static str>, UnboundedReceiver<&'static str>);

impl Stream for End {
    type Item = Result<&'static str, Infallible>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.1.poll_recv(context).map(|message| message.map(Ok))
    }
}

impl Sink<&'static str> for End {
    type Error = Infallible;

    fn poll_ready(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Ready(Ok(()))
    }

    fn start_send(self: Pin<&mut Self>, message: &'static str) -> Result<(), Infallible> {
        self.0.send(message).expect("a client");
        Ok(())
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Ready(Ok(()))
    }

    fn poll_close(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Ready(self.start_send("<close>"))
    }
}

type Socket = GatedSocket<End, &'static str>;

/// The server's gated end, the client's end, and the request's admission.
fn connect(plane: &Plane) -> (Socket, End, Admission) {
    let mut taken = None;
    let status = handshake(plane, UPGRADES[0].clone(), |it| taken = Some((it.upgrade(), it)));
    assert_eq!(status, StatusCode::SWITCHING_PROTOCOLS);
    let (upgrade, admission) = taken.expect("a handler");
    let ((up, from_client), (down, from_server)) = (unbounded_channel(), unbounded_channel());
    (upgrade.gate(End(down, from_client)), End(up, from_server), admission)
}

/// A task that sends one message, and yields the outcome.
fn sending(
    socket: &mut Socket,
    message: &'static str,
) -> Task<impl Stream<Item = Result<(), String>>> {
    let mut unsent = Some(message);
    Task::new(stream::poll_fn(move |context| {
        let mut send = || {
            ready!(Pin::new(&mut *socket).poll_ready(context))?;
            if let Some(message) = unsent.take() {
                Pin::new(&mut *socket).start_send(message)?;
            }
            Pin::new(&mut *socket).poll_flush(context)
        };
        send().map(|outcome| Some(outcome.map_err(|error| error.to_string())))
    }))
}

fn denied(reason: Reason) -> Poll<Option<Result<(), String>>> {
    Ready(Some(Err(format!("denied: {reason}"))))
}

const SENT: Poll<Option<Result<(), String>>> = Ready(Some(Ok(())));

#[test]
fn an_upgrade_is_refused_unless_its_handler_gates_it() {
    let plane = Plane::serving([grant(1)]);
    for upgrade in UPGRADES {
        let log = logged(|| assert_eq!(handshake(&plane, upgrade.clone(), drop), 500));
        assert!(log.contains("`Admission::upgrade`"), "{log}");
        assert_eq!(handshake(&plane, upgrade.clone(), |it| drop(it.upgrade())), 500);

        let mut kept: Vec<Upgrade> = Vec::new();
        assert_eq!(handshake(&plane, upgrade.clone(), |it| kept.push(it.upgrade())), upgrade.1);
    }
}

#[test]
fn no_message_passes_in_either_direction_after_a_stop() {
    let stops: [(fn(&mut Plane), _); 2] = [
        (|plane| plane.push(revoked()), Reason::Revoked),
        (|plane| stale_for(plane, GRACE), Reason::Stale),
    ];
    for (stop, reason) in stops {
        let mut plane = Plane::serving([grant(1)]);
        let (mut socket, mut client, _) = connect(&plane);
        assert_eq!(sending(&mut socket, "before").poll(), SENT);
        client.0.send("work").unwrap();
        stop(&mut plane);

        let mut reading = Task::new(&mut socket);
        assert_eq!(reading.poll().map_ok(drop).map_err(|it| it.to_string()), denied(reason));
        assert!(matches!(reading.poll(), Ready(None)));
        for _ in 0..2 {
            assert_eq!(sending(&mut socket, "after").poll(), denied(reason));
        }
        let close = std::future::poll_fn(|context| Pin::new(&mut socket).poll_close(context));
        assert!(close.now_or_never().unwrap().is_err());
        assert_eq!((client.1.try_recv(), client.1.is_empty()), (Ok("before"), true));
    }
}

#[test]
fn a_revoke_wakes_an_idle_reader() {
    let mut plane = Plane::serving([grant(1)]);
    let (socket, _client, _) = connect(&plane);
    let mut reading = Task::new(socket);
    assert!(reading.poll().is_pending());
    plane.push(revoked());
    assert!(matches!(reading.poll(), Ready(Some(Err(_)))));
}

#[test]
fn a_pause_holds_messages_in_either_direction_and_loses_none() {
    let mut plane = Plane::serving([grant(1)]);
    let (mut socket, mut client, _) = connect(&plane);
    plane.push(paused());
    client.0.send("work").unwrap();
    assert!(Task::new(&mut socket).poll().is_pending());
    let mut writing = sending(&mut socket, "text");
    assert_eq!((writing.poll(), client.1.is_empty()), (Pending, true));

    plane.push([grant(1)]);

    assert_eq!((writing.poll(), client.1.try_recv()), (SENT, Ok("text")));
    drop(writing);
    assert!(matches!(Task::new(&mut socket).poll(), Ready(Some(Ok("work")))));
}

#[test]
fn a_socket_sends_under_a_budget_only_once_it_has_charged() {
    let mut plane = Plane::serving([metered(1)]);
    let (mut socket, client, _) = connect(&plane);
    assert_eq!(sending(&mut socket, "text").poll(), denied(Reason::Internal));
    assert!(client.1.is_empty());

    let (mut socket, mut client, admission) = connect(&plane);
    plane.tick();
    plane.push_slice(loan(1, 1));
    assert!(admission.permit(MODEL).unwrap().spend(1).is_allowed());
    assert_eq!((sending(&mut socket, "text").poll(), client.1.try_recv()), (SENT, Ok("text")));
}
