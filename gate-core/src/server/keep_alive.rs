//! Comments in an event stream, so that no proxy or client gives up on a request that is held.

use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, StreamExt, stream};
use http::header::{ACCEPT, CACHE_CONTROL, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, Response};
use http_body::Frame;
use http_body_util::{BodyExt, BodyStream, Full, Limited, StreamBody};
use tokio::time::{Instant, Interval, MissedTickBehavior, interval_at, timeout};

use super::events::{Api, EventStream};
use super::response::GatedBody;
use crate::{Denied, Permit, Reason};

const PERIOD: Duration = Duration::from_secs(5);
/// The most of a failure's body that becomes an event.
const FAILURE_BYTES: usize = 64 << 10;

type Answer<E> = BoxFuture<'static, Result<Response<GatedBody>, E>>;

/// Notices that a stream has written nothing for a whole period. A write costs it one store.
#[derive(Default)]
pub(super) struct Silence {
    ticks: Option<Interval>,
    has_ended: bool,
}

impl Silence {
    pub(super) fn end(&mut self) {
        self.has_ended = self.ticks.is_some();
    }

    pub(super) fn poll(&mut self, context: &mut Context<'_>) -> Poll<Frame<Bytes>> {
        let ticks = self.ticks.get_or_insert_with(|| {
            let mut ticks = interval_at(Instant::now() + PERIOD, PERIOD);
            ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
            ticks
        });
        loop {
            ready!(ticks.poll_tick(context));
            if !std::mem::take(&mut self.has_ended) {
                return Poll::Ready(comment());
            }
        }
    }
}

/// The layer does not read the body, so only this header can say that events will be understood.
pub(super) fn is_wanted(request: &HeaderMap) -> bool {
    request.get(ACCEPT).is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream"))
}

/// The head of an event stream waits for one period at most, so that comments can follow it.
pub(super) async fn until_allowed_or_silent(permit: &Permit) -> Result<(), Denied> {
    if permit.check().is_allowed() {
        return Ok(());
    }
    timeout(PERIOD, permit.pay(0)).await.unwrap_or(Ok(()))
}

/// Gives the answer, unless its request is held for a period. The stream then begins without it.
pub(super) async fn until_answered<E: 'static>(
    permit: Arc<Permit>,
    api: Api,
    mut answer: Answer<E>,
) -> Result<Response<GatedBody>, E> {
    loop {
        match timeout(PERIOD, &mut answer).await {
            Ok(answer) => return answer,
            Err(_) if permit.next_spend_verdict().is_held() => break,
            Err(_) => {}
        }
    }
    let (mut body, mut silence) =
        (answer.map(Result::ok).then(move |it| as_events(api, it)).boxed(), Silence::default());
    let mut answered = None;
    let rest = stream::poll_fn(move |context| {
        if answered.is_none() {
            let Poll::Ready(body) = body.poll_unpin(context) else {
                return silence.poll(context).map(|frame| Some(Ok(frame)));
            };
            answered = Some(BodyStream::new(body));
        }
        answered.as_mut().map_or(Poll::Pending, |frames| frames.poll_next_unpin(context))
    });
    let frames = stream::iter([Ok(comment())]).chain(rest);
    let mut response = Response::new(GatedBody::new(StreamBody::new(frames)));
    for (name, value) in [(CONTENT_TYPE, "text/event-stream"), (CACHE_CONTROL, "no-cache")] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    Ok(response)
}

/// The status has been sent, so any answer but an event stream becomes an `error` event.
async fn as_events(api: Api, answer: Option<Response<GatedBody>>) -> GatedBody {
    if let Some(denied) = answer.as_ref().and_then(|it| it.extensions().get::<Denied>()) {
        return whole(EventStream::new(api).ending(*denied));
    }
    let failure = match answer {
        Some(it) if it.status().is_success() && EventStream::is_described_by(it.headers()) => {
            return it.into_body();
        }
        Some(it) if !it.status().is_success() => limited(it.into_body()).collect().await.ok(),
        _ => None,
    };
    let event = match failure.map(|body| body.to_bytes()).filter(|body| body.starts_with(b"{")) {
        Some(json) => {
            let line = String::from_utf8_lossy(&json).replace(['\r', '\n'], " ");
            format!("event: error\ndata: {line}\n\n")
        }
        None => EventStream::new(api).ending(Reason::Internal.into()),
    };
    whole(event)
}

fn whole(event: String) -> GatedBody {
    GatedBody::new(Full::from(event).map_err(|never| match never {}))
}

fn limited(body: GatedBody) -> GatedBody {
    GatedBody::new(Limited::new(body, FAILURE_BYTES))
}

fn comment() -> Frame<Bytes> {
    Frame::data(Bytes::from_static(b": keep-alive\n\n"))
}
