//! HTTP and TLS for the client: one exchange, its retries, and what a failure proves.

use std::io::{ErrorKind, Read};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use gate_core::Config;
use serde::de::DeserializeOwned;
use ureq::http::header::{AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE, EXPECT};
use ureq::http::{HeaderValue, Response, Uri};
use ureq::{Agent, Body, RequestBuilder, SendBody};

use super::error::{Error, invalid};
use super::tls::{self, is_handshake_failure};
use crate::api::types::{Code, ErrorBody, IDEMPOTENCY_KEY, Problem};
use crate::limits;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// The pauses between attempts.
const RETRY_DELAYS_MS: [u64; 3] = [50, 200, 750];
/// The largest answer names every row of an import, each by its whole path.
const ANSWER_BYTES: u64 = 4 * limits::IMPORT_BYTES.max;

#[derive(Clone)]
pub(super) struct Transport {
    agent: Agent,
    url: Arc<str>,
    secure: bool,
    authorization: HeaderValue,
}

pub(super) struct Write<'a> {
    pub route: &'a str,
    pub body: &'a [u8],
    pub key: &'a str,
    pub patience: Duration,
}

/// Why one attempt failed.
enum Failure {
    Refused(Problem),
    /// `delivered` is false only when the control plane cannot have acted on the request.
    Link {
        error: ureq::Error,
        delivered: bool,
    },
    /// An answer that the API never gives, perhaps from a proxy.
    Foreign {
        status: u16,
    },
}

impl Transport {
    pub(super) fn new(config: &Config) -> Result<Self, Error> {
        let url = config.url.trim().trim_end_matches('/');
        // The text is not repeated, since it may be a token given in the wrong place.
        let uri = (url.parse::<Uri>().ok())
            .filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")))
            .filter(|_| !url.contains(['@', '?', '#']))
            .ok_or_else(|| {
                invalid("the URL must look like http://127.0.0.1:7411 or https://host:7411")
            })?;
        let mut authorization = HeaderValue::try_from(format!("Bearer {}", config.token))
            .map_err(|_| invalid("the token has characters that no token has; copy it again"))?;
        authorization.set_sensitive(true);
        // A proxy or a redirect would carry the token to a host that the user did not name.
        let mut agent = Agent::config_builder()
            .proxy(None)
            .max_redirects(0)
            .http_status_as_error(false)
            .user_agent(concat!("haltgate/", env!("CARGO_PKG_VERSION")))
            .timeout_resolve(Some(CONNECT_TIMEOUT))
            .timeout_connect(Some(CONNECT_TIMEOUT));
        let secure = uri.scheme_str() == Some("https");
        if secure {
            agent = agent.tls_config(tls::config(&config.tls)?);
        }
        Ok(Self { agent: agent.build().into(), url: url.into(), secure, authorization })
    }

    pub(super) fn url(&self) -> &str {
        &self.url
    }

    /// A request that changes nothing: a GET or, with a body, a POST.
    pub(super) fn ask<T: DeserializeOwned>(
        &self,
        route: &str,
        body: Option<&[u8]>,
        patience: Duration,
    ) -> Result<T, Error> {
        retry(|| match body {
            Some(body) => parse(self.post(route, body, None, patience)?),
            None => parse(self.get(route, patience)?),
        })
        .map_err(|failure| self.explain(failure))
    }

    pub(super) fn download(
        &self,
        route: &str,
        patience: Duration,
    ) -> Result<impl Read + use<>, Error> {
        let response = retry(|| self.get(route, patience)).map_err(|fault| self.explain(fault))?;
        Ok(response.into_body().into_reader())
    }

    pub(super) fn write<T: DeserializeOwned>(&self, write: &Write) -> Result<T, Error> {
        let mut doubt = None;
        let result = retry(|| {
            let response = self.post(write.route, write.body, Some(write.key), write.patience);
            response.and_then(parse).inspect_err(|failure| {
                if failure.may_have_committed() {
                    doubt.get_or_insert_with(|| failure.cause());
                }
            })
        });
        result.map_err(|failure| match doubt {
            Some(cause) if !failure.settles_doubt() => {
                Error::OutcomeUnknown { idempotency_key: write.key.to_owned(), cause }
            }
            _ => self.explain(failure),
        })
    }

    fn get(&self, route: &str, patience: Duration) -> Result<Response<Body>, Failure> {
        let request = self.prepare(self.agent.get(format!("{}/v1/{route}", self.url)), patience);
        accept(request.call().map_err(|error| Failure::Link { error, delivered: false })?)
    }

    fn post(
        &self,
        route: &str,
        body: &[u8],
        key: Option<&str>,
        patience: Duration,
    ) -> Result<Response<Body>, Failure> {
        let mut request = self
            .prepare(self.agent.post(format!("{}/v1/{route}", self.url)), patience)
            .header(CONTENT_TYPE, "application/json")
            .header(CONTENT_LENGTH, body.len());
        if let Some(key) = key {
            request = request.header(IDEMPOTENCY_KEY, key);
        }
        // Otherwise an early refusal breaks a long upload and its message is lost, and a refused
        // client certificate can look like a connection that broke after the write was sent.
        if self.secure || body.len() as u64 > limits::BODY_BYTES.max {
            request = request.header(EXPECT, "100-continue");
        }
        let mut unsent = body;
        let response = request.send(SendBody::from_reader(&mut unsent));
        // Part of a body is never acted on, and nor is one whose TLS handshake was rejected.
        accept(response.map_err(|error| Failure::Link {
            delivered: unsent.is_empty() && !is_handshake_failure(&error),
            error,
        })?)
    }

    fn prepare<B>(&self, request: RequestBuilder<B>, patience: Duration) -> RequestBuilder<B> {
        let request = request.header(AUTHORIZATION, self.authorization.clone());
        request.config().timeout_per_read(Some(patience)).timeout_per_write(Some(patience)).build()
    }

    fn explain(&self, failure: Failure) -> Error {
        let cause = failure.cause();
        let cure = match failure {
            Failure::Refused(problem) => return Error::Refused(problem),
            Failure::Link { error, .. } if self.secure && !is_closed_port(&error) => {
                "check the URL, that HALTGATE_CA_FILE names its authority and, \
                 for mutual TLS, HALTGATE_CERT_FILE and HALTGATE_KEY_FILE"
            }
            Failure::Link { .. } => "check the URL, and that `haltgate serve` is running",
            Failure::Foreign { .. } => "check the URL, and that both run the same release",
        };
        Error::Unreachable { url: self.url.to_string(), cause, cure }
    }
}

impl Failure {
    fn cause(&self) -> String {
        match self {
            Self::Refused(problem) => problem.message.clone(),
            Self::Link { error: ureq::Error::Io(error), .. } => error.to_string(),
            Self::Link { error: ureq::Error::Protocol(_), .. } => {
                "the answer is not HTTP; if the port serves TLS, the URL must be https".to_owned()
            }
            Self::Link { error, .. } => error.to_string(),
            Self::Foreign { status } => format!("HTTP {status}, with a body that is not the API's"),
        }
    }

    fn may_have_committed(&self) -> bool {
        match self {
            Self::Refused(problem) => problem.code == Code::OutcomeUnknown,
            Self::Link { delivered, .. } => *delivered,
            Self::Foreign { status } => !(300..500).contains(status),
        }
    }

    /// Whether this proves that an earlier attempt failed too. Only the ledger's own refusals do,
    /// since it looks the idempotency key up first. A write can revoke the token that sent it.
    fn settles_doubt(&self) -> bool {
        use Code::{Conflict, Invalid, LimitExceeded, NotFound, VersionMismatch};
        matches!(
            self,
            Self::Refused(Problem {
                code: Conflict | Invalid | LimitExceeded | NotFound | VersionMismatch,
                ..
            })
        )
    }

    /// A time-out is not, since it has used up the caller's patience already.
    fn is_worth_retrying(&self) -> bool {
        match self {
            Self::Refused(problem) => matches!(problem.code, Code::OutcomeUnknown | Code::Busy),
            Self::Link { error: ureq::Error::Timeout(_), .. } => false,
            Self::Link { error, .. } => !is_handshake_failure(error),
            Self::Foreign { status } => *status >= 500,
        }
    }
}

fn retry<T>(mut attempt: impl FnMut() -> Result<T, Failure>) -> Result<T, Failure> {
    for delay_ms in RETRY_DELAYS_MS {
        match attempt() {
            Err(failure) if failure.is_worth_retrying() => {
                thread::sleep(Duration::from_millis(delay_ms));
            }
            result => return result,
        }
    }
    attempt()
}

fn accept(response: Response<Body>) -> Result<Response<Body>, Failure> {
    if response.status().is_success() {
        return Ok(response);
    }
    Err(Failure::Refused(parse::<ErrorBody>(response)?.error))
}

fn parse<T: DeserializeOwned>(response: Response<Body>) -> Result<T, Failure> {
    let status = response.status().as_u16();
    let body = response.into_body().into_with_config().limit(ANSWER_BYTES).read_to_vec();
    let body = body.map_err(|error| Failure::Link { error, delivered: true })?;
    // The parser's message is dropped, since it can quote the body, which can hold a key.
    serde_json::from_slice(&body).map_err(|_| Failure::Foreign { status })
}

fn is_closed_port(error: &ureq::Error) -> bool {
    matches!(error, ureq::Error::Io(error) if error.kind() == ErrorKind::ConnectionRefused)
}
