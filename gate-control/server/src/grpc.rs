//! Carries each gate's stream to and from the driver.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::time::Duration;

use axum::Router;
use axum::http::HeaderMap;
use axum::routing::post;
use driver::{Handle, Outgoing, Relay, Traffic, unavailable};
use gate_protocol::wire::{Up, up};
use gate_protocol::{FOLLOW_PATH, MAX_LEASE};
use ledger::{Digest, Permission};
use model::api::{Code, Problem};
use model::limits;
use plane::{Dismissal, Frame, SessionId};
use tokio::sync::{Semaphore, mpsc};
use tokio::time::{sleep, timeout};
use tokio_stream::{Stream, StreamExt};
use tonic::codegen::{BoxFuture, BoxStream};
use tonic::server::{Grpc, StreamingService};
use tonic::{Request, Response, Status, Streaming};

use super::codec::FeedCodec;
use super::connections::Connection;
use super::listen::REFUSAL_DELAY;
use crate::api::bearer;

/// Several times the feed's window. A gate that fills it is not reading, and is dropped.
const DOWNLINK: usize = 64;
const HELLO_TIMEOUT: Duration = Duration::from_secs(5);

type Downlink = mpsc::WeakSender<Result<Frame, Dismissal>>;

pub(super) fn router(driver: Handle) -> Router {
    let gate_slots = Arc::new(Semaphore::new(limits::GATES.count()));
    let service = Service { driver, gate_slots, sessions: Arc::default() };
    let follow = async move |request: axum::extract::Request| {
        let limit = limits::GATE_MESSAGE_BYTES.count();
        Grpc::new(FeedCodec).max_decoding_message_size(limit).streaming(service, request).await
    };
    Router::new().route(FOLLOW_PATH, post(follow))
}

#[derive(Clone)]
struct Service {
    driver: Handle,
    gate_slots: Arc<Semaphore>,
    sessions: Arc<AtomicU64>,
}

impl StreamingService<Up> for Service {
    type Response = Frame;
    type ResponseStream = BoxStream<Frame>;
    type Future = BoxFuture<Response<Self::ResponseStream>, Status>;

    fn call(&mut self, request: Request<Streaming<Up>>) -> Self::Future {
        let service = self.clone();
        Box::pin(async move {
            let stream = service.open(request).await;
            if stream.is_err() {
                sleep(REFUSAL_DELAY).await;
            }
            stream.map(Response::new)
        })
    }
}

impl Service {
    async fn open(&self, request: Request<Streaming<Up>>) -> Result<BoxStream<Frame>, Status> {
        let (metadata, extensions, mut uplink) = request.into_parts();
        let credential = self.authenticate(metadata.as_ref()).await.map_err(refusal)?;
        let Ok(Ok(Some(Up { kind: Some(up::Kind::Hello(hello)) }))) =
            timeout(HELLO_TIMEOUT, uplink.message()).await
        else {
            return Err(Status::invalid_argument("a stream must open with Hello"));
        };
        let slot = Arc::clone(&self.gate_slots).try_acquire_owned();
        let slot = slot.map_err(|_| refusal(limits::GATES.reached("the number of gates")))?;
        let gate_stream = extensions.get::<Arc<Connection>>().map(Connection::carry_gate);

        // Relaxed: the number only has to be unique.
        let relay = self.driver.relay(SessionId(self.sessions.fetch_add(1, Relaxed)));
        let (downlink, messages) = mpsc::channel(DOWNLINK);
        self.driver.runtime().spawn(async move {
            let (_held, weak) = ((slot, gate_stream), downlink.downgrade());
            relay.send(Traffic::Hello { credential, hello, downlink }).await;
            if let Err(what) = relay_uplink(uplink, &relay, &weak).await
                && let Some(downlink) = weak.upgrade()
            {
                tracing::warn!(what, "ended a gate's stream");
                _ = downlink.try_send(Err(Dismissal::Violation(what)));
            }
            relay.send(Traffic::Disconnected).await;
        });
        // The driver lets go silently when its store fails, or when it stops.
        let final_status = tokio_stream::once(Err(refusal(unavailable())));
        let messages = Messages(Outgoing::new(messages));
        Ok(Box::pin(messages.chain(final_status)))
    }

    /// The driver checks the token again, with the Hello.
    async fn authenticate(&self, headers: &HeaderMap) -> Result<Digest, Problem> {
        let credential = Digest::of(bearer(headers)?);
        let driver = self.driver.identify(&credential).await?;
        driver.recognize(credential, Permission::Connect).await?;
        Ok(credential)
    }
}

struct Messages(Outgoing);

impl Stream for Messages {
    type Item = Result<Frame, Status>;

    fn poll_next(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_next(task).map_err(status)
    }
}

/// Relays until the stream ends, or the driver has let go of it. An error is a broken limit.
async fn relay_uplink(
    mut uplink: Streaming<Up>,
    relay: &Relay,
    downlink: &Downlink,
) -> Result<(), &'static str> {
    while downlink.strong_count() > 0 {
        let message = match timeout(MAX_LEASE, uplink.message()).await {
            Ok(Ok(Some(message))) => message,
            Ok(Err(status)) if status.code() == tonic::Code::OutOfRange => {
                return Err("a message is over the limit gate_message_bytes");
            }
            _ => break,
        };
        if let Some(up::Kind::Report(report)) = &message.kind {
            if report.accounts.len() > limits::REPORT_ACCOUNTS.count() {
                return Err("a report is over the limit report_accounts");
            }
            if report.impacts.len() > limits::REPORT_IMPACTS.count() {
                return Err("a report is over the limit report_impacts");
            }
        }
        relay.send(Traffic::Message(message)).await;
    }
    Ok(())
}

fn refusal(problem: Problem) -> Status {
    match problem.code {
        Code::Unauthenticated => Status::unauthenticated(problem.message),
        Code::Forbidden => Status::permission_denied(problem.message),
        _ => Status::unavailable(problem.message),
    }
}

fn status(dismissal: Dismissal) -> Status {
    match dismissal {
        Dismissal::Unauthorized(message) => Status::unauthenticated(message),
        Dismissal::Incompatible(message) => Status::failed_precondition(message),
        Dismissal::Violation(what) => {
            Status::invalid_argument(format!("the gate broke the protocol: {what}"))
        }
        Dismissal::Silent => Status::unavailable("the gate was silent for too long"),
        Dismissal::Replaced => Status::aborted("another stream has this gate's identity"),
        Dismissal::Closed => Status::cancelled("the gate has closed"),
    }
}
