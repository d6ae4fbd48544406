//! Refusals, and response bodies that a stop cuts short without letting them look complete.

use std::sync::Arc;
use std::task::Poll;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderMap, HeaderValue, Response, StatusCode};
use http_body::{Body, Frame};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, BodyStream, Full, StreamBody};

use super::Gated;
use super::keep_alive::Silence;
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
        response.headers_mut().extend(self.retry_after().map(|it| (RETRY_AFTER, it.into())));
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

/// Checks each frame, and asks `require_charge` before any output and before the end. A stop
/// becomes an `error` event where one can be read, and otherwise the body's own error, at which
/// the server breaks the response off.
pub(super) fn gated(
    permit: Arc<Permit>,
    response: Response<GatedBody>,
    require_charge: impl Fn() -> Result<(), Denied> + Send + 'static,
) -> Response<GatedBody> {
    let (head, body) = response.into_parts();
    let has_events = is_plain_event_stream(&head.headers);
    let is_kept_alive = is_kept_alive(&head.headers);
    let mut between_events = true;
    let mut silence = Silence::default();
    let mut running = Some(Gated::new(permit, BodyStream::new(body)));
    let frames = stream::poll_fn(move |context| {
        let Some(frames) = &mut running else { return Poll::Ready(None) };
        let takes_event = has_events && between_events;
        let is_filler = |data: &Bytes| data.is_empty() || (takes_event && is_keep_alive(data));
        let Poll::Ready(next) = frames.poll_next_unpin(context) else {
            let keep_alive =
                if is_kept_alive && between_events { silence.poll(context) } else { Poll::Pending };
            return keep_alive.map(|frame| Some(Ok(frame)));
        };
        silence.end();
        let next = match next {
            Some(Ok(Ok(frame))) if !frame.data_ref().is_some_and(is_filler) => {
                Some(require_charge().map(|()| Ok(frame)))
            }
            None => require_charge().err().map(Err),
            other => other,
        };
        if !matches!(next, Some(Ok(_))) {
            running = None;
        }
        Poll::Ready(next.map(|next| match next {
            Ok(frame) => frame.inspect(|frame| {
                if let Some(data) = frame.data_ref().filter(|data| !data.is_empty()) {
                    between_events = ends_event(data);
                }
            }),
            Err(denied) if takes_event => Ok(Frame::data(denied.to_event().into())),
            Err(denied) => Err(denied.into()),
        }))
    });
    Response::from_parts(head, GatedBody::new(StreamBody::new(frames)))
}

fn ends_event(data: &[u8]) -> bool {
    data.ends_with(b"\n\n") || data.ends_with(b"\r\n\r\n")
}

/// Whether this part of an event stream is only comments.
fn is_keep_alive(data: &[u8]) -> bool {
    let mut lines = data.split(|byte| matches!(byte, b'\r' | b'\n'));
    lines.all(|line| matches!(line, [] | [b':', ..])) && ends_event(data)
}

pub(super) fn is_kept_alive(headers: &HeaderMap) -> bool {
    is_plain_event_stream(headers) && !headers.contains_key(CONTENT_LENGTH)
}

pub(super) fn is_plain_event_stream(headers: &HeaderMap) -> bool {
    let is_events = |kind: &HeaderValue| kind.as_bytes().starts_with(b"text/event-stream");
    headers.get(CONTENT_TYPE).is_some_and(is_events) && !headers.contains_key(CONTENT_ENCODING)
}
