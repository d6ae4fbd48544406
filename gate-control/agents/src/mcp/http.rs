//! MCP over streamable HTTP, to a server at a URL.

use std::error::Error;
use std::{io, iter, thread};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use http::{HeaderName, HeaderValue, Uri};
use rmcp::model::{ClientJsonRpcMessage, ErrorCode};
use rmcp::transport::streamable_http_client::{
    StreamableHttpClientTransportConfig, StreamableHttpError,
};
use rmcp::transport::{StreamableHttpClientTransport, Transport};
use serde_json::{Value, json};
use tokio::sync::mpsc::{Receiver, Sender, channel};

use super::relay::failure;
use super::{Inlet, Message, Outlet};

/// In each direction, and again on their way. Past it, the sender waits.
const QUEUED_MESSAGES: usize = 256;

pub(super) fn connect(
    url: &Uri,
    headers: &[(HeaderName, HeaderValue)],
) -> io::Result<(Outlet, Inlet)> {
    // It fails only if one is installed already.
    #[allow(deprecated, reason = "ring has no post-quantum exchange, but is what gates link")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let mut config = StreamableHttpClientTransportConfig::with_uri(url.to_string());
    config.custom_headers = headers.iter().cloned().collect();
    config.max_concurrent_requests = QUEUED_MESSAGES;

    let ((to_server, outgoing), (incoming, mut from_server)) =
        (channel(QUEUED_MESSAGES), channel(QUEUED_MESSAGES));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    thread::Builder::new().spawn(move || runtime.block_on(exchange(config, outgoing, incoming)))?;
    Ok((
        Box::new(move |message: Message| _ = to_server.blocking_send(message.at(&[]))),
        Box::new(iter::from_fn(move || from_server.blocking_recv().map(|it| Ok(it.into())))),
    ))
}

async fn exchange(
    config: StreamableHttpClientTransportConfig,
    mut outgoing: Receiver<Value>,
    incoming: Sender<Value>,
) {
    let mut transport = StreamableHttpClientTransport::from_config(config);
    let mut sending = FuturesUnordered::new();
    loop {
        let answer = tokio::select! {
            // A refusal of the first request must be passed on before the end that follows it.
            biased;
            Some(unsent) = sending.next() => unsent,
            answer = transport.receive() => match answer {
                Some(answer) => Some(json!(answer)),
                None => break,
            },
            message = outgoing.recv(), if sending.len() < QUEUED_MESSAGES => {
                let Some(message) = message else { break };
                let id = message.get("method").and(message.get("id")).cloned();
                match serde_json::from_value::<ClientJsonRpcMessage>(message) {
                    Ok(message) => {
                        let sent = transport.send(message);
                        sending.push(async move {
                            let cause = cause_of(&sent.await.err()?);
                            Some(failure(&id?, ErrorCode::INTERNAL_ERROR, &cause))
                        });
                        None
                    }
                    Err(_) => id.map(|id| failure(&id, ErrorCode::INVALID_REQUEST, "this is not MCP")),
                }
            }
        };
        if let Some(answer) = answer
            && incoming.send(answer).await.is_err()
        {
            break;
        }
    }
    let _ = transport.close().await;
}

/// The HTTP client's outer errors quote the URL, which may hold a secret.
fn cause_of<E: Error + Send + Sync + 'static>(error: &StreamableHttpError<E>) -> String {
    let cause = match error {
        StreamableHttpError::Client(error) => {
            let causes = iter::successors(error.source(), |&it| it.source());
            causes.last().map_or_else(|| "it refused".to_owned(), ToString::to_string)
        }
        error => error.to_string(),
    };
    format!("the MCP server did not answer: {cause}")
}
