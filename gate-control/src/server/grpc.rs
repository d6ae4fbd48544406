//! Carries each gate's stream to and from the driver.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use axum::Router;
use gate_core::protocol::wire::feed_server::{Feed, FeedServer};
use gate_core::protocol::wire::{Down, Up, up};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;
use tonic::codegen::BoxStream;
use tonic::{Request, Response, Status, Streaming};

use crate::api::bearer;
use crate::api::types::Code;
use crate::driver::{Handle, Traffic};
use crate::ledger::{Digest, Permission};
use crate::plane::{Dismissal, SessionId};

/// Several times the feed's window. A gate that fills it is not reading, and is dropped.
const DOWNLINK: usize = 64;
const HELLO_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) fn router(driver: Handle) -> Router {
    let service = FeedServer::new(Service { driver, sessions: AtomicU64::new(0) });
    Router::new().route_service("/haltgate.v1.Feed/Follow", service)
}

struct Service {
    driver: Handle,
    sessions: AtomicU64,
}

#[tonic::async_trait]
impl Feed for Service {
    type FollowStream = BoxStream<Down>;

    async fn follow(
        &self,
        request: Request<Streaming<Up>>,
    ) -> Result<Response<BoxStream<Down>>, Status> {
        let (metadata, _, mut uplink) = request.into_parts();
        let authorized = async {
            let credential = Digest::of(bearer(metadata.as_ref())?);
            let authorize = move |view: &crate::driver::View<'_>| {
                view.ledger().authorize(&credential, Permission::Connect)
            };
            self.driver.read(authorize).await.map(|_| credential)
        };
        let credential = authorized.await.map_err(|problem| match problem.code {
            Code::Unauthenticated => Status::unauthenticated(problem.message),
            Code::Forbidden => Status::permission_denied(problem.message),
            _ => Status::unavailable(problem.message),
        })?;
        let Ok(Ok(Some(Up { kind: Some(up::Kind::Hello(hello)) }))) =
            timeout(HELLO_TIMEOUT, uplink.message()).await
        else {
            return Err(Status::invalid_argument("a stream must open with Hello"));
        };

        // Relaxed: the number only has to be unique.
        let id = SessionId(self.sessions.fetch_add(1, Relaxed));
        let (downlink, messages) = mpsc::channel(DOWNLINK);
        let driver = self.driver.clone();
        tokio::spawn(async move {
            let mut traffic = Traffic::Hello { credential, hello, downlink };
            while driver.relay(id, traffic).await
                && let Ok(Some(message)) = uplink.message().await
            {
                traffic = Traffic::Message(message);
            }
            driver.relay(id, Traffic::Disconnected).await;
        });
        Ok(Response::new(Box::pin(
            ReceiverStream::new(messages).map(|message| message.map_err(status)),
        )))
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
        Dismissal::Replaced => Status::aborted("the gate opened a newer stream"),
        Dismissal::Closed => Status::cancelled("the gate has closed"),
    }
}
