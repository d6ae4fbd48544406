//! Bodies, queries and errors, with every refusal in the same JSON shape.

use std::time::Duration;

use axum::Json;
use axum::body::{Body, Bytes, HttpBody, to_bytes};
use axum::extract::{self, FromRequestParts};
use axum::http::request::Parts;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::types::{Code, ErrorBody, Problem};
use crate::limits::{self, Limit};
use crate::problem::Result;
use crate::{json, secret};

/// The longest that a read waits for news.
pub(super) const MAX_WAIT: Duration = Duration::from_secs(30);
const BODY_TIMEOUT: Duration = Duration::from_secs(10);
const IMPORT_TIMEOUT: Duration = Duration::from_secs(60);

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let is_about_the_body = self.message.starts_with("the body");
        let status = match self.code {
            Code::LimitExceeded if is_about_the_body => StatusCode::PAYLOAD_TOO_LARGE,
            Code::Invalid | Code::LimitExceeded => StatusCode::BAD_REQUEST,
            Code::Unauthenticated => StatusCode::UNAUTHORIZED,
            Code::Forbidden => StatusCode::FORBIDDEN,
            Code::NotFound => StatusCode::NOT_FOUND,
            Code::Conflict | Code::Denied => StatusCode::CONFLICT,
            Code::VersionMismatch => StatusCode::PRECONDITION_FAILED,
            Code::Busy => StatusCode::TOO_MANY_REQUESTS,
            Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            Code::OutcomeUnknown => StatusCode::INTERNAL_SERVER_ERROR,
        };
        // A message may quote the request, and a key may have been put in the wrong field.
        let error = Self { message: secret::redact(self.message), ..self };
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

/// The answer to a write: 202 until it is complete. It may hold a secret, so it is not cached.
pub(super) fn written(status: StatusCode, complete: bool, body: impl Serialize) -> Response {
    let status = if complete { status } else { StatusCode::ACCEPTED };
    (status, [(header::CACHE_CONTROL, "no-store")], Json(body)).into_response()
}

/// Refuses a body that declares itself too long without reading it.
pub(super) async fn read_body(body: Body, limit: Limit) -> Result<Bytes> {
    limit.check("the body", body.size_hint().lower())?;
    let patience = if limit.max > limits::BODY_BYTES.max { IMPORT_TIMEOUT } else { BODY_TIMEOUT };
    match tokio::time::timeout(patience, to_bytes(body, limit.count())).await {
        Ok(Ok(bytes)) => Ok(bytes),
        Ok(Err(_)) => Err(limit.exceeded("the body was cut short, or")),
        Err(_) => Err(Code::Invalid.because(format!("the body took over {patience:?} to arrive"))),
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
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let query = extract::Query::try_from_uri(&parts.uri);
        query.map(|query| Self(query.0)).map_err(|error| Code::Invalid.because(error.body_text()))
    }
}

pub(super) struct Path<T>(pub(super) T);

impl<T: DeserializeOwned + Send, S: Send + Sync> FromRequestParts<S> for Path<T> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        let path = extract::Path::from_request_parts(parts, state).await;
        path.map(|path| Self(path.0)).map_err(|error| Code::Invalid.because(error.body_text()))
    }
}
