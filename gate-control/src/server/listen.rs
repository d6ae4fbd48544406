//! Accepts connections, and speaks HTTP/1 or HTTP/2 on each.

use std::pin::pin;
use std::time::Duration;

use axum::Router;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use hyper_util::server::graceful::{GracefulShutdown, Watcher};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

const GREETING_TIMEOUT: Duration = Duration::from_secs(10);
/// Answers that are already decided get this long to reach their clients.
const FAREWELL: Duration = Duration::from_secs(1);

pub(super) async fn serve(
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
    router: Router,
    ended: impl Future<Output = ()>,
) {
    let (connections, mut ended) = (GracefulShutdown::new(), pin!(ended));
    loop {
        tokio::select! {
            () = &mut ended => break,
            accepted = listener.accept() => match accepted {
                Ok((stream, _)) => _ = tokio::spawn(greet(stream, tls.clone(), router.clone(), connections.watcher())),
                Err(error) => {
                    // Most likely out of descriptors, which retrying at once cannot mend.
                    tracing::warn!(%error, "cannot accept a connection");
                    sleep(Duration::from_millis(100)).await;
                }
            },
        }
    }
    drop(listener);
    _ = timeout(FAREWELL, connections.shutdown()).await;
}

async fn greet(stream: TcpStream, tls: Option<TlsAcceptor>, router: Router, watcher: Watcher) {
    // A stop must not wait for Nagle's algorithm.
    _ = stream.set_nodelay(true);
    match tls {
        Some(tls) => match timeout(GREETING_TIMEOUT, tls.accept(stream)).await {
            Ok(Ok(stream)) => converse(stream, router, watcher).await,
            Ok(Err(error)) => tracing::warn!(%error, "a TLS handshake failed"),
            Err(_) => {}
        },
        None if timeout(GREETING_TIMEOUT, stream.readable()).await.is_ok() => {
            converse(stream, router, watcher).await
        }
        None => {}
    }
}

async fn converse(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    router: Router,
    watcher: Watcher,
) {
    let mut http = auto::Builder::new(TokioExecutor::new());
    http.http1().timer(TokioTimer::new());
    http.http2().timer(TokioTimer::new()).keep_alive_interval(GREETING_TIMEOUT);
    let connection = http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(router));
    if let Err(error) = watcher.watch(connection).await {
        tracing::debug!(%error, "a connection failed");
    }
}
