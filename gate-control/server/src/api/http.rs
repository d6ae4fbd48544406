//! Bodies, queries and errors, with every refusal in the same JSON shape.

use std::time::Duration;

use axum::Json;
use axum::body::{Body, Bytes, HttpBody, to_bytes};
use axum::extract::{self, FromRequestParts};
use axum::http::request::Parts;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use model::api::{Code, ErrorBody, Problem};
use model::limits::{self, Limit};
use model::problem::Result;
use model::{json, secret};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The longest that a read waits for a change.
pub(super) const MAX_WAIT: Duration = Duration::from_secs(30);
const BODY_TIMEOUT: Duration = Duration::from_secs(10);
const IMPORT_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) type Answer<T> = Result<T, Refusal>;

/// A problem, with the status that it is sent under.
pub(super) struct Refusal {
    status: StatusCode,
    problem: Problem,
}

impl From<Problem> for Refusal {
    fn from(problem: Problem) -> Self {
        let status = match problem.code {
            Code::Invalid | Code::LimitExceeded => StatusCode::BAD_REQUEST,
            Code::Unauthenticated => StatusCode::UNAUTHORIZED,
            Code::Forbidden => StatusCode::FORBIDDEN,
            Code::NotFound => StatusCode::NOT_FOUND,
            Code::Conflict | Code::Denied => StatusCode::CONFLICT,
            Code::VersionMismatch => StatusCode::PRECONDITION_FAILED,
            Code::Busy => StatusCode::TOO_MANY_REQUESTS,
            Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self { status, problem }
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let Self { status, problem } = self;
        // A message may quote the request, and a key may have been put in the wrong field.
        let error = Problem { message: secret::redact(problem.message), ..problem };
        let mut response = (status, Json(ErrorBody { error })).into_response();
        if status == StatusCode::UNAUTHORIZED {
            response
                .headers_mut()
                .insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
}

pub(super) fn no_such_route() -> Problem {
    Code::NotFound.because("there is no such route; /v1/openapi.json lists them")
}

pub(super) fn wrong_method() -> Refusal {
    let problem = Code::Invalid.because("this route does not take that method");
    Refusal { status: StatusCode::METHOD_NOT_ALLOWED, problem }
}

/// The answer to a write: 202 until it is complete. It may hold a secret, so it is not cached.
pub(super) fn written(status: StatusCode, complete: bool, body: impl Serialize) -> Response {
    let status = if complete { status } else { StatusCode::ACCEPTED };
    (status, [(header::CACHE_CONTROL, "no-store")], Json(body)).into_response()
}

/// Refuses a body that declares itself too long without reading it.
pub(super) async fn read_body(body: Body, limit: Limit) -> Answer<Bytes> {
    let too_large = |problem| Refusal { status: StatusCode::PAYLOAD_TOO_LARGE, problem };
    limit.check("the body", body.size_hint().lower()).map_err(too_large)?;
    let timeout = if limit.max > limits::BODY_BYTES.max { IMPORT_TIMEOUT } else { BODY_TIMEOUT };
    match tokio::time::timeout(timeout, to_bytes(body, limit.count())).await {
        Ok(Ok(bytes)) => Ok(bytes),
        Ok(Err(_)) => Err(too_large(limit.exceeded("the body was cut short, or"))),
        Err(_) => {
            Err(Code::Invalid.because(format!("the body took over {timeout:?} to arrive")).into())
        }
    }
}

/// No body is the same as `{}`, whatever the content type says.
pub(super) fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    let body = if body.trim_ascii().is_empty() { b"{}" } else { body };
    json::parse(body).map_err(|error| {
        Code::Invalid.because(format!("the body is not what this route takes: {error}"))
    })
}

pub(super) struct Query<T>(pub(super) T);

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for Query<T> {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Answer<Self> {
        let query = extract::Query::try_from_uri(&parts.uri);
        query
            .map(|query| Self(query.0))
            .map_err(|error| Code::Invalid.because(error.body_text()).into())
    }
}

pub(super) struct Path<T>(pub(super) T);

impl<T: DeserializeOwned + Send, S: Send + Sync> FromRequestParts<S> for Path<T> {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Answer<Self> {
        let path = extract::Path::from_request_parts(parts, state).await;
        path.map(|path| Self(path.0))
            .map_err(|error| Code::Invalid.because(error.body_text()).into())
    }
}
