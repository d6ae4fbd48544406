//! Refusals, and response bodies that a stop cuts short without letting them look complete.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::StreamExt;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, Response, StatusCode};
use http_body::{Body, Frame};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, BodyStream, Full, StreamBody};

use super::Gated;
use crate::{Denied, Permit};

pub(super) type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// The body of every response from a [`GateService`](super::GateService).
pub type GatedBody = UnsyncBoxBody<Bytes, BoxError>;

impl Denied {
    /// The whole response that refuses a request.
    pub fn to_response<B: From<String>>(self) -> Response<B> {
        let mut response = Response::new(self.to_json().into());
        let status = StatusCode::from_u16(self.reason().http_status());
        *response.status_mut() = status.unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        for (name, value) in self.http_headers().chain([("content-type", "application/json")]) {
            response.headers_mut().insert(name, HeaderValue::from_static(value));
        }
        response
    }

    /// The server-sent event that ends a stream. Send no `[DONE]` after it.
    pub fn to_event(self) -> String {
        format!("event: error\ndata: {}\n\n", self.to_json())
    }
}

pub(super) fn refusal(denied: Denied) -> Response<GatedBody> {
    boxed(denied.to_response::<Full<Bytes>>())
}

pub(super) fn boxed<B>(response: Response<B>) -> Response<GatedBody>
where
    B: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    response.map(|body| body.map_err(Into::into).boxed_unsync())
}

/// Checks each frame. A stop becomes an `error` event where one can be read, and otherwise the
/// body's own error, at which the server breaks the response off.
pub(super) fn gated(permit: Arc<Permit>, response: Response<GatedBody>) -> Response<GatedBody> {
    let has_events = is_plain_event_stream(response.headers());
    let mut between_events = true;
    let relay = move |frame: Result<Result<Frame<Bytes>, BoxError>, Denied>| match frame {
        Ok(frame) => frame.inspect(|frame| {
            if let Some(data) = frame.data_ref().filter(|data| !data.is_empty()) {
                between_events = data.ends_with(b"\n\n") || data.ends_with(b"\r\n\r\n");
            }
        }),
        Err(denied) if has_events && between_events => Ok(Frame::data(denied.to_event().into())),
        Err(denied) => Err(denied.into()),
    };
    response.map(|body| {
        GatedBody::new(StreamBody::new(Gated::new(permit, BodyStream::new(body)).map(relay)))
    })
}

fn is_plain_event_stream(headers: &HeaderMap) -> bool {
    let is_events = |kind: &HeaderValue| kind.as_bytes().starts_with(b"text/event-stream");
    headers.get(CONTENT_TYPE).is_some_and(is_events) && !headers.contains_key(CONTENT_ENCODING)
}
