//! A stream whose every item, and whose end, needs an `Allow`.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_util::future::BoxFuture;
use futures_util::stream::{FusedStream, FuturesUnordered};
use futures_util::{FutureExt, Stream, StreamExt};

use super::payment::Payment;
use crate::{Denied, Permit, Reason};

/// Yields a producer's items for as long as a permit allows them.
///
/// During a hold or an outage it keeps one item back, and asks for no more. When the request has
/// [ended](Permit::ended) it drops the producer, even an idle one, and its last item is the error.
/// Like any stream, it acts only while it is polled.
#[must_use = "a stream does nothing until it is polled"]
pub struct Gated<S: Stream>(Option<GatedItems<S>>);

impl<S: Stream> Gated<S> {
    /// Checks each item, and charges nothing.
    pub fn new(permit: Arc<Permit>, producer: S) -> Self {
        Self::charging(permit, producer, |_| 0)
    }

    /// Checks each item, and charges its `cost` in tokens as it is released. Merge a request's
    /// streams first: only one at a time may spend on a permit.
    pub fn charging(permit: Arc<Permit>, producer: S, cost: fn(&S::Item) -> u64) -> Self {
        Self(Some(GatedItems::new(permit, producer, cost)))
    }
}

impl<S: Stream> Stream for Gated<S> {
    type Item = Result<S::Item, Denied>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Some(running) = &mut self.0 else { return Poll::Ready(None) };
        let outcome = ready!(running.poll_next(context));
        if !matches!(outcome, Ok(Some(_))) {
            // Lets go of the producer and the permit now, however long the reader keeps this.
            self.0 = None;
        }
        Poll::Ready(outcome.transpose())
    }
}

impl<S: Stream> FusedStream for Gated<S> {
    fn is_terminated(&self) -> bool {
        self.0.is_none()
    }
}

// The producer is boxed, and an item is never pinned.
impl<S: Stream> Unpin for Gated<S> {}

impl<S: Stream> fmt::Debug for Gated<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gated").field("terminated", &self.is_terminated()).finish_non_exhaustive()
    }
}

pub(super) struct GatedItems<S: Stream> {
    pub(super) producer: Pin<Box<S>>,
    cost: fn(&S::Item) -> u64,
    permit: Arc<Permit>,
    /// What the producer gave last, while it waits for an `Allow`. The end waits too, or a
    /// producer that quits at a stop would look as if it had finished.
    next: Option<Option<S::Item>>,
    payment: Payment,
    /// Ends a request whose producer is idle. The set holds one future, and polls it only once it
    /// was woken, which keeps the lock of the gate's waiters away from each token.
    ended: FuturesUnordered<BoxFuture<'static, Denied>>,
}

impl<S: Stream> GatedItems<S> {
    pub(super) fn new(permit: Arc<Permit>, producer: S, cost: fn(&S::Item) -> u64) -> Self {
        let watched = Arc::clone(&permit);
        let ended = [async move { watched.ended().await }.boxed()].into_iter().collect();
        let payment = Payment::default();
        Self { producer: Box::pin(producer), cost, permit, next: None, payment, ended }
    }

    /// Poll no more after anything but an item.
    pub(super) fn poll_next(
        &mut self,
        context: &mut Context<'_>,
    ) -> Poll<Result<Option<S::Item>, Denied>> {
        if self.next.is_none() {
            let Poll::Ready(next) = self.producer.poll_next_unpin(context) else {
                return self.poll_ended(context).map(Err);
            };
            self.next = Some(next);
        }
        let tokens = self.next.as_ref().and_then(Option::as_ref).map_or(0, self.cost);
        let outcome = ready!(self.payment.poll(&self.permit, tokens, context));
        Poll::Ready(outcome.map(|()| self.next.take().flatten()))
    }

    fn poll_ended(&mut self, context: &mut Context<'_>) -> Poll<Denied> {
        self.ended.poll_next_unpin(context).map(|denied| denied.unwrap_or(Reason::Internal.into()))
    }
}
