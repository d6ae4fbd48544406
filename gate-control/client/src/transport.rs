//! HTTP and TLS for the client: one exchange, and what its attempts add up to.

use std::io::{ErrorKind, Read};
use std::sync::Arc;
use std::time::Duration;

use gate_core::Config;
use model::api::{ErrorBody, IDEMPOTENCY_KEY};
use model::limits;
use serde::de::DeserializeOwned;
use ureq::http::header::{AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE, EXPECT};
use ureq::http::{HeaderValue, Response, StatusCode};
use ureq::{Agent, Body, RequestBuilder, SendBody};

use super::error::{Error, invalid};
use super::failure::Failure;
use super::replicas::{Replica, Replicas};
use super::tls::{self, is_handshake_failure};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// The largest answer names every row of an import, each by its whole path.
const ANSWER_BYTES: u64 = 4 * limits::IMPORT_BYTES.max;

#[derive(Clone)]
pub(super) struct Transport {
    agent: Agent,
    replicas: Arc<Replicas>,
    authorization: HeaderValue,
}

pub(super) struct Write<'a> {
    pub route: &'a str,
    pub body: &'a [u8],
    pub key: &'a str,
    pub timeout: Duration,
    /// False if the caller has set a time after which an incomplete receipt will do.
    pub waits_to_the_end: bool,
}

/// One request, which every attempt repeats.
#[derive(Clone)]
struct Call {
    route: String,
    body: Option<Arc<[u8]>>,
    key: Option<String>,
    timeout: Duration,
}

/// A whole response.
struct Answer {
    status: StatusCode,
    body: Vec<u8>,
}

/// One that follows no proxy or redirect, which would carry a secret to a host that nobody named.
#[doc(hidden)]
pub fn agent(tls: Option<&gate_core::Tls>) -> Result<Agent, Error> {
    let mut agent = Agent::config_builder()
        .proxy(None)
        .max_redirects(0)
        .http_status_as_error(false)
        .user_agent(concat!("haltgate/", env!("CARGO_PKG_VERSION")))
        .timeout_connect(Some(CONNECT_TIMEOUT));
    if let Some(files) = tls {
        agent = agent.tls_config(tls::config(files)?);
    }
    Ok(agent.build().into())
}

impl Transport {
    pub(super) fn new(config: &Config) -> Result<Self, Error> {
        let replicas = Replicas::new(&config.urls().map_err(|error| invalid(&error.to_string()))?);
        let mut authorization = HeaderValue::try_from(format!("Bearer {}", config.token))
            .map_err(|_| invalid("the token has characters that no token has; copy it again"))?;
        authorization.set_sensitive(true);
        let agent = agent(Some(&config.tls).filter(|_| replicas.any_is_secure()))?;
        Ok(Self { agent, replicas: replicas.into(), authorization })
    }

    pub(super) fn url(&self) -> String {
        self.replicas.urls()
    }

    /// A request that changes nothing: a GET or, with a body, a POST.
    pub(super) fn ask<T: DeserializeOwned>(
        &self,
        route: &str,
        body: Option<&[u8]>,
        timeout: Duration,
    ) -> Result<T, Error> {
        let call = Call::new(route, body, timeout);
        (self.replicas.try_each(|replica| self.attempt(replica, &call, Answer::read)?.parse()))
            .map_err(|failure| self.explain(failure))
    }

    pub(super) fn download(
        &self,
        route: &str,
        timeout: Duration,
    ) -> Result<impl Read + use<>, Error> {
        let call = Call::new(route, None, timeout);
        let response = self.replicas.try_each(|replica| self.attempt(replica, &call, Ok));
        Ok(response.map_err(|failure| self.explain(failure))?.into_body().into_reader())
    }

    pub(super) fn write<T: DeserializeOwned>(&self, write: &Write) -> Result<T, Error> {
        let key = Some(write.key.to_owned());
        let call = Call { key, ..Call::new(write.route, Some(write.body), write.timeout) };
        let several = self.replicas.are_several();
        let (mut doubt, mut incomplete) = (None, None);
        let result = self.replicas.try_each(|replica| {
            let written = self.attempt(replica, &call, Answer::read).and_then(|answer| {
                let written = answer.parse()?;
                if several && write.waits_to_the_end && answer.status == StatusCode::ACCEPTED {
                    incomplete = Some(written);
                    return Err(Failure::CutShort);
                }
                Ok(written)
            });
            written.inspect_err(|failure| {
                if failure.may_have_committed() {
                    doubt.get_or_insert_with(|| failure.cause());
                }
            })
        });
        let unknown =
            |cause| Error::OutcomeUnknown { idempotency_key: write.key.to_owned(), cause };
        result.or_else(|failure| incomplete.ok_or(failure)).map_err(|failure| match doubt {
            Some(cause) if !failure.settles_doubt() => unknown(cause),
            // A frozen replica may yet wake, and act on its copy once the refusal no longer holds.
            Some(cause) if several => {
                unknown(format!("{cause}; a repeat was refused: {}", failure.cause()))
            }
            _ => self.explain(failure),
        })
    }

    fn attempt<T: Send + 'static>(
        &self,
        replica: &Replica,
        call: &Call,
        finish: fn(Response<Body>) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let (transport, to, call) = (self.clone(), replica.clone(), call.clone());
        self.replicas.watch(replica, &self.agent, move || {
            let response = transport.send(&to, &call)?;
            if response.status().is_success() {
                return finish(response);
            }
            Err(Failure::Refused(Answer::read(response)?.parse::<ErrorBody>()?.error))
        })
    }

    fn send(&self, replica: &Replica, call: &Call) -> Result<Response<Body>, Failure> {
        let url = format!("{}/v1/{}", replica.url, call.route);
        let Some(body) = call.body.as_deref() else {
            let response = self.prepare(self.agent.get(url), replica, call).call();
            return response.map_err(|error| Failure::Link { error, delivered: false });
        };
        let mut request = self
            .prepare(self.agent.post(url), replica, call)
            .header(CONTENT_TYPE, "application/json")
            .header(CONTENT_LENGTH, body.len());
        if let Some(key) = &call.key {
            request = request.header(IDEMPOTENCY_KEY, key);
        }
        // Otherwise an early refusal breaks a long upload and its message is lost, and a refused
        // client certificate can look like a connection that broke after the write was sent.
        if replica.is_secure || body.len() as u64 > limits::BODY_BYTES.max {
            request = request.header(EXPECT, "100-continue");
        }
        let mut unsent = body;
        let response = request.send(SendBody::from_reader(&mut unsent));
        // Part of a body is never acted on, and nor is one whose TLS handshake was rejected.
        response.map_err(|error| Failure::Link {
            delivered: unsent.is_empty() && !is_handshake_failure(&error),
            error,
        })
    }

    fn prepare<B>(
        &self,
        request: RequestBuilder<B>,
        to: &Replica,
        call: &Call,
    ) -> RequestBuilder<B> {
        request
            .header(AUTHORIZATION, self.authorization.clone())
            .config()
            // This time-out costs a thread for each request, even if there is nothing to look up.
            .timeout_resolve(to.is_named.then_some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(call.timeout))
            .timeout_per_write(Some(call.timeout))
            .build()
    }

    fn explain(&self, failure: Failure) -> Error {
        let cause = failure.cause();
        let cure = match failure {
            Failure::Refused(problem) => return Error::Refused(problem),
            Failure::Link { error, .. }
                if self.replicas.any_is_secure() && !is_closed_port(&error) =>
            {
                "check the URL, that HALTGATE_CA_FILE names its authority and, \
                 for mutual TLS, HALTGATE_CERT_FILE and HALTGATE_KEY_FILE"
            }
            Failure::Link { .. } => "check the URL, and that `haltgate serve` is running",
            Failure::Foreign { .. } => "check the URL, and that both run the same release",
            Failure::Abandoned | Failure::CutShort => "check the replicas' logs, and etcd's quorum",
        };
        Error::Unreachable { url: self.url(), cause, cure }
    }
}

impl Call {
    fn new(route: &str, body: Option<&[u8]>, timeout: Duration) -> Self {
        Self { route: route.to_owned(), body: body.map(Arc::from), key: None, timeout }
    }
}

impl Answer {
    fn read(response: Response<Body>) -> Result<Self, Failure> {
        let status = response.status();
        let body = response.into_body().into_with_config().limit(ANSWER_BYTES).read_to_vec();
        Ok(Self { status, body: body.map_err(|error| Failure::Link { error, delivered: true })? })
    }

    fn parse<T: DeserializeOwned>(&self) -> Result<T, Failure> {
        // The parser's message is dropped, since it can quote the body, which can hold a key.
        serde_json::from_slice(&self.body)
            .map_err(|_| Failure::Foreign { status: self.status.as_u16() })
    }
}

fn is_closed_port(error: &ureq::Error) -> bool {
    matches!(error, ureq::Error::Io(error) if error.kind() == ErrorKind::ConnectionRefused)
}
