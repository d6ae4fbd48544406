//! Opens the gRPC stream, and explains its failures.

use std::error::Error;
use std::future::ready;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use gate_protocol::FOLLOW_PATH;
use gate_protocol::wire::{Down, Up};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpStream, lookup_host};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_stream::Stream;
use tokio_stream::wrappers::ReceiverStream;
use tonic::client::Grpc;
use tonic::codegen::http::uri::PathAndQuery;
use tonic::metadata::AsciiMetadataValue;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity};
use tonic::{Code, Request, Status, Streaming};
use tonic_prost::ProstCodec;

use super::credentials::Credentials;
use super::tcp;
use crate::config::{Config, bad_url};
use crate::error::{ConnectError, LinkError};
use crate::protocol::is_observer_token;

const MAX_MESSAGE_BYTES: usize = 64 << 20;
/// `GateState` gives up on a silent stream by itself. This frees a connection that cannot even be
/// closed, because its peer has stopped reading.
const KEEP_ALIVE: Duration = Duration::from_secs(30);
/// Long enough for a resolver to pass two dead name servers, at its usual 5 s each.
const LOOK_UP_TIMEOUT: Duration = Duration::from_secs(15);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub(super) struct Dialer {
    /// In an order of this gate's own, so that a fleet spreads out, at first and after a failure.
    endpoints: Vec<Endpoint>,
    authorization: AsciiMetadataValue,
    credentials: Credentials,
}

impl Dialer {
    pub(super) fn new(config: &Config) -> Result<Self, ConnectError> {
        let mut urls = config.urls()?;
        urls.sort_by_cached_key(|_| getrandom::u32().unwrap_or_default());
        Self::to(urls.into_iter().map(str::to_owned), Credentials::of(config)?)
    }

    pub(super) fn with_credentials(&self, credentials: Credentials) -> Result<Self, ConnectError> {
        Self::to(self.endpoints.iter().map(|it| it.uri().to_string()), credentials)
    }

    fn to(
        urls: impl Iterator<Item = String>,
        credentials: Credentials,
    ) -> Result<Self, ConnectError> {
        let endpoints = urls.map(|url| endpoint(url, &credentials)).collect::<Result<_, _>>()?;
        let mut authorization =
            AsciiMetadataValue::try_from(format!("Bearer {}", credentials.token)).map_err(
                |_| invalid("the token has characters that no token has; copy it again"),
            )?;
        authorization.set_sensitive(true);
        Ok(Self { endpoints, authorization, credentials })
    }

    pub(super) fn credentials(&self) -> &Credentials {
        &self.credentials
    }

    pub(super) fn observes(&self) -> bool {
        is_observer_token(&self.credentials.token)
    }

    /// Whether any replica takes its credentials. It opens a stream with no Hello, which a control
    /// plane complains of only after it has checked them.
    pub(super) async fn is_accepted(&self) -> bool {
        for replica in 0..self.replicas() {
            let probe = async {
                let socket = tcp::connect_to_any(self.look_up(replica).await.ok()?).await.ok()?;
                let channel = self.handshake(replica, socket).await.ok()?;
                follow(channel, self.request(tokio_stream::empty())).await.err()
            };
            if let Ok(Some(refusal)) = timeout(LOOK_UP_TIMEOUT + HANDSHAKE_TIMEOUT, probe).await
                && refusal.code() == Code::InvalidArgument
            {
                return true;
            }
        }
        false
    }

    pub(super) fn replicas(&self) -> usize {
        self.endpoints.len()
    }

    pub(super) async fn look_up(&self, replica: usize) -> Result<Vec<SocketAddr>, LinkError> {
        let uri = self.endpoints[replica].uri();
        let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
        let default_port = if uri.scheme_str() == Some("https") { 443 } else { 80 };
        let addresses = lookup_host((host, uri.port_u16().unwrap_or(default_port)));
        Ok(step("the name look-up", LOOK_UP_TIMEOUT, addresses).await?.collect())
    }

    /// Starts TLS, if the URL asks for it, and HTTP/2.
    pub(super) async fn handshake(
        &self,
        replica: usize,
        socket: TcpStream,
    ) -> Result<Channel, LinkError> {
        // A channel would reconnect by itself, which is for the link to do.
        let mut socket = Some(TokioIo::new(socket));
        let connector = tower::service_fn(move |_| {
            ready(socket.take().ok_or_else(|| io::Error::other("the connection was lost")))
        });
        let channel = self.endpoints[replica].connect_with_connector(connector);
        step("the handshake", HANDSHAKE_TIMEOUT, channel).await
    }

    pub(super) async fn open(
        &self,
        channel: Channel,
        up: mpsc::Receiver<Up>,
    ) -> Result<Streaming<Down>, LinkError> {
        Ok(follow(channel, self.request(ReceiverStream::new(up))).await?)
    }

    fn request<T>(&self, messages: T) -> Request<T> {
        let mut request = Request::new(messages);
        request.metadata_mut().insert("authorization", self.authorization.clone());
        request
    }
}

/// Opens a gate's stream on that channel.
pub async fn follow(
    channel: Channel,
    request: Request<impl Stream<Item = Up> + Send + 'static>,
) -> Result<Streaming<Down>, Status> {
    let mut grpc = Grpc::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
    grpc.ready().await.map_err(|error| Status::unknown(format!("the channel failed: {error}")))?;
    let path = PathAndQuery::from_static(FOLLOW_PATH);
    Ok(grpc.streaming(request, path, ProstCodec::default()).await?.into_inner())
}

fn endpoint(url: String, credentials: &Credentials) -> Result<Endpoint, ConnectError> {
    let endpoint = Endpoint::from_shared(url)
        .map_err(|_| bad_url())?
        .http2_keep_alive_interval(KEEP_ALIVE)
        .keep_alive_timeout(KEEP_ALIVE)
        .keep_alive_while_idle(true);
    if endpoint.uri().scheme_str() != Some("https") {
        return Ok(endpoint);
    }
    let mut tls = match &credentials.authorities {
        Some(pem) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem)),
        None => ClientTlsConfig::new().with_native_roots(),
    };
    if let Some([cert, key]) = &credentials.identity {
        tls = tls.identity(Identity::from_pem(cert, key));
    }
    endpoint.tls_config(tls).map_err(|error| {
        invalid(&format!("cannot set up TLS ({}); check the PEM files", root_cause(&error)))
    })
}

/// Gives one step of dialling a time-out of its own.
async fn step<T, E: Error + 'static>(
    name: &str,
    limit: Duration,
    work: impl Future<Output = Result<T, E>>,
) -> Result<T, LinkError> {
    let too_slow = |_| LinkError::Unreachable(format!("{name} took over {limit:?}"));
    let outcome = timeout(limit, work).await.map_err(too_slow)?;
    outcome.map_err(|error| LinkError::Unreachable(root_cause(&error)))
}

fn invalid(message: &str) -> ConnectError {
    ConnectError::Config(message.to_owned())
}

impl From<Status> for LinkError {
    fn from(status: Status) -> Self {
        let message = status.message().to_owned();
        match status.code() {
            Code::Unauthenticated | Code::PermissionDenied => Self::Unauthorized(message),
            Code::FailedPrecondition => Self::Incompatible(message),
            Code::Aborted => Self::Cloned,
            _ => Self::Unreachable(status.source().map_or(message, root_cause)),
        }
    }
}

fn root_cause(error: &(dyn Error + 'static)) -> String {
    std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error).to_string()
}
