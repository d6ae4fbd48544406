//! Accepts connections, and speaks HTTP/1 or HTTP/2 on each.
//!
//! Every connection starts on the API's runtime. One that turns out to carry a gate moves to the
//! gates' runtime, where no flood of requests or handshakes can come before a heartbeat.

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::middleware::{self, Next};
use axum::response::Response;
use axum::{Extension, Router};
use driver::Handle;
use hyper::rt::Executor;
use hyper::service::{Service, service_fn};
use hyper_util::rt::TokioIo;
use hyper_util::server::conn::auto;
use hyper_util::server::graceful::{GracefulShutdown, Watcher};
use hyper_util::service::TowerToHyperService;
use ledger::Digest;
use model::limits;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::runtime;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::io::InspectWriter;

use super::connections::{Class, Connection, Connections};
use super::socket::Socket;
use crate::api::bearer;
use crate::tls::Certificates;

/// Connections that the kernel holds for us, as when a whole fleet returns at once.
const BACKLOG: u32 = 4096;
const STREAMS_PER_CONNECTION: u32 = 32;
/// A client that is refused and tries again at once gets no more than one try in this time.
pub(super) const REFUSAL_DELAY: Duration = Duration::from_millis(50);
/// Answers that are already decided get this long to reach their clients.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(1);

/// Call within the API's runtime, which is the first to hear of each socket.
pub(super) fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

pub(super) struct Port {
    pub(super) listener: TcpListener,
    pub(super) tls: Option<Certificates>,
    pub(super) api_runtime: runtime::Handle,
}

impl Port {
    /// Runs within the gates' runtime.
    pub(super) async fn serve(self, router: Router, driver: Handle, ended: impl Future) {
        let router = router.layer(middleware::from_fn_with_state(driver, receive));
        let (connections, shutdown) = (Arc::<Connections>::default(), GracefulShutdown::new());
        let mut ended = pin!(ended);
        loop {
            let stream = tokio::select! {
                _ = &mut ended => break,
                stream = self.accept(&connections) => stream,
            };
            let tasks = Tasks {
                connection: connections.admit(),
                api: self.api_runtime.clone(),
                gates: runtime::Handle::current(),
            };
            let connection = Arc::clone(&tasks.connection);
            let serving = accept_tls(
                stream,
                self.tls.as_ref().map(Certificates::acceptor),
                router.clone(),
                tasks.clone(),
                shutdown.watcher(),
            );
            tasks.execute(async move {
                tokio::select! {
                    () = serving => {}
                    () = connection.must_close() => tracing::debug!("closed a connection"),
                }
            });
        }
        drop(self);
        _ = timeout(SHUTDOWN_TIMEOUT, shutdown.shutdown()).await;
    }

    async fn accept(&self, connections: &Connections) -> TcpStream {
        loop {
            connections.room().await;
            let accepted = poll_fn(|task| {
                let _context = self.api_runtime.enter();
                self.listener.poll_accept(task)
            });
            match accepted.await {
                Ok((stream, _)) => return stream,
                Err(error) => {
                    // Most likely out of descriptors, which retrying at once cannot mend.
                    tracing::warn!(%error, "cannot accept a connection");
                    sleep(Duration::from_millis(100)).await;
                }
            }
        }
    }
}

/// Runs the tasks of one connection.
#[derive(Clone)]
struct Tasks {
    connection: Arc<Connection>,
    api: runtime::Handle,
    gates: runtime::Handle,
}

impl<F: Future<Output = ()> + Send + 'static> Executor<F> for Tasks {
    fn execute(&self, task: F) {
        let (moved, gates) = (self.connection.carries_a_gate.clone(), self.gates.clone());
        let mut task = Box::pin(task);
        self.api.spawn(async move {
            if moved.run_until_cancelled(&mut task).await.is_none() {
                gates.spawn(task);
            }
        });
    }
}

async fn accept_tls(
    stream: TcpStream,
    tls: Option<TlsAcceptor>,
    router: Router,
    tasks: Tasks,
    watcher: Watcher,
) {
    // A stop must not wait for Nagle's algorithm.
    _ = stream.set_nodelay(true);
    let connection = Arc::clone(&tasks.connection);
    let stream = Socket::new(stream, connection.carries_a_gate.clone(), tasks.gates.clone());
    let stream = InspectWriter::new(stream, move |_: &[u8]| connection.note_write());
    match tls {
        Some(tls) => match tls.accept(stream).await {
            Ok(stream) => serve_http(stream, router, tasks, watcher).await,
            // Not a warning, or anyone could fill the log.
            Err(error) => tracing::debug!(%error, "a TLS handshake failed"),
        },
        None => serve_http(stream, router, tasks, watcher).await,
    }
}

async fn serve_http(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    router: Router,
    tasks: Tasks,
    watcher: Watcher,
) {
    let (router, connection) = (TowerToHyperService::new(router), Arc::clone(&tasks.connection));
    let service = service_fn(move |mut request: Request<_>| {
        request.extensions_mut().insert(Arc::clone(&connection));
        router.call(request)
    });
    let mut http = auto::Builder::new(tasks);
    http.http1().max_buf_size(limits::HEADER_BYTES.count());
    http.http2()
        .max_header_list_size(limits::HEADER_BYTES.max.try_into().unwrap_or(u32::MAX))
        .max_concurrent_streams(STREAMS_PER_CONNECTION);
    if let Err(error) = watcher.watch(http.serve_connection(TokioIo::new(stream), service)).await {
        tracing::debug!(%error, "a connection failed");
    }
}

/// Classes each request's connection by its caller, and slows down those that are turned away.
async fn receive(
    State(driver): State<Handle>,
    Extension(connection): Extension<Arc<Connection>>,
    request: Request,
    next: Next,
) -> Response {
    let secret = bearer(request.headers()).ok();
    let caller = secret.and_then(|secret| driver.acting_for(&Digest::of(secret)).ok());
    let class = match &caller {
        Some(caller) if caller.is_operator() => Class::Operator,
        Some(_) => Class::Guest,
        None => Class::Stranger,
    };
    let _serving = connection.serve(class, caller.as_ref().map_or(0, Handle::caller));
    let response = next.run(request).await;
    let status = response.status();
    let is_slowed = match status {
        StatusCode::TOO_MANY_REQUESTS => true,
        // Only the ledger forbids, so this caller has waited its turn already.
        StatusCode::FORBIDDEN => false,
        _ => status.is_client_error() && class != Class::Operator,
    };
    if is_slowed {
        sleep(REFUSAL_DELAY).await;
    }
    response
}
