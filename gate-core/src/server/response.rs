//! Refusals, and response bodies that a stop cuts short without letting them look complete.

use std::sync::Arc;
use std::task::Poll;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::header::RETRY_AFTER;
use http::{HeaderValue, Response, StatusCode};
use http_body::{Body, Frame};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, BodyStream, Full, StreamBody};

use super::Gated;
use super::events::{Api, EventStream};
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
        response.extensions_mut().insert(self);
        response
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
    api: Api,
    response: Response<GatedBody>,
    require_charge: impl Fn() -> Result<(), Denied> + Send + 'static,
) -> Response<GatedBody> {
    let (head, body) = response.into_parts();
    let mut events = EventStream::is_described_by(&head.headers).then(|| EventStream::new(api));
    let mut silence = Silence::default();
    let mut running = Some(Gated::new(permit, BodyStream::new(body)));
    let frames = stream::poll_fn(move |context| {
        let Some(frames) = &mut running else { return Poll::Ready(None) };
        let is_filler = |data: &Bytes| {
            data.is_empty() || events.as_ref().is_some_and(|it| it.is_only_comments(data))
        };
        let Poll::Ready(next) = frames.poll_next_unpin(context) else {
            let takes_comment = events.as_ref().is_some_and(EventStream::is_between_events);
            let keep_alive = if takes_comment { silence.poll(context) } else { Poll::Pending };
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
        Poll::Ready(next.map(|next| match (next, &mut events) {
            (Ok(frame), Some(events)) => {
                frame.inspect(|frame| frame.data_ref().into_iter().for_each(|it| events.note(it)))
            }
            (Ok(frame), None) => frame,
            (Err(denied), Some(events)) => Ok(Frame::data(events.ending(denied).into())),
            (Err(denied), None) => Err(denied.into()),
        }))
    });
    Response::from_parts(head, GatedBody::new(StreamBody::new(frames)))
}
