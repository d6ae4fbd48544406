//! An upgraded connection. The layer cannot see its messages, so the handler puts this in between.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_sink::Sink;
use futures_util::Stream;

use super::Admission;
use super::payment::Payment;
use super::response::BoxError;
use super::stream::GatedItems;
use crate::{Denied, Reason};

/// Gates the connection that a request is upgraded to. The layer refuses a `101`, or a successful
/// `CONNECT`, unless one of these is alive when the handler answers.
#[derive(Debug)]
#[must_use = "pass the socket to `gate`, or a stop will not end it"]
pub struct Upgrade {
    admission: Admission,
    _alive: Arc<()>,
}

impl Upgrade {
    /// Wraps a WebSocket, or any other stream and sink of messages. Frame a tunnel's bytes first.
    pub fn gate<S, M, E>(self, socket: S) -> GatedSocket<S, M>
    where
        S: Stream<Item = Result<M, E>>,
    {
        let permit = Arc::clone(self.admission.unclaimed_permit());
        GatedSocket {
            socket: GatedItems::new(permit, socket, |_| 0),
            is_read_to_end: false,
            unsent: None,
            payment: Payment::default(),
            refusal: None,
            upgrade: self,
        }
    }

    pub(super) fn new(admission: Admission, alive: Arc<()>) -> Self {
        Self { admission, _alive: alive }
    }
}

/// A socket on which each message, in either direction, needs an `Allow`.
///
/// Both directions wait during a hold or an outage. When the request has
/// [ended](crate::Permit::ended), a read gives the [`Denied`] and then the end, and every write
/// fails with it. It charges nothing: [`pay`](crate::Permit::pay) before sending.
pub struct GatedSocket<S: Stream, M> {
    socket: GatedItems<S>,
    is_read_to_end: bool,
    /// A message that waits for its `Allow`, and the wait.
    unsent: Option<M>,
    payment: Payment,
    /// Why writing has ended.
    refusal: Option<Denied>,
    upgrade: Upgrade,
}

impl<S, M, E> Stream for GatedSocket<S, M>
where
    S: Stream<Item = Result<M, E>>,
    E: Into<BoxError>,
{
    type Item = Result<M, BoxError>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.is_read_to_end {
            return Poll::Ready(None);
        }
        let next = ready!(self.socket.poll_next(context));
        self.is_read_to_end = !matches!(next, Ok(Some(_)));
        Poll::Ready(next.transpose().map(|next| next?.map_err(Into::into)))
    }
}

impl<S, M> Sink<M> for GatedSocket<S, M>
where
    S: Stream + Sink<M, Error: Into<BoxError>>,
{
    type Error = BoxError;

    fn poll_ready(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Sent {
        self.poll_send(context)
    }

    fn start_send(mut self: Pin<&mut Self>, message: M) -> Result<(), BoxError> {
        if self.unsent.is_some() {
            return Err(Denied::from(Reason::Internal).into());
        }
        self.unsent = Some(message);
        Ok(())
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Sent {
        ready!(self.poll_send(context))?;
        self.socket.producer.as_mut().poll_flush(context).map_err(Into::into)
    }

    /// Fails after a stop, since a peer takes a clean close for a whole reply.
    fn poll_close(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Sent {
        ready!(self.poll_send(context))?;
        ready!(self.poll_allowed(context))?;
        self.socket.producer.as_mut().poll_close(context).map_err(Into::into)
    }
}

// The socket is boxed, and a message is never pinned.
impl<S: Stream, M> Unpin for GatedSocket<S, M> {}

impl<S: Stream, M> fmt::Debug for GatedSocket<S, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GatedSocket").field("refusal", &self.refusal).finish_non_exhaustive()
    }
}

type Sent = Poll<Result<(), BoxError>>;

impl<S, M> GatedSocket<S, M>
where
    S: Stream + Sink<M, Error: Into<BoxError>>,
{
    /// Hands the waiting message to the socket, straight after its check.
    fn poll_send(&mut self, context: &mut Context<'_>) -> Sent {
        if self.refusal.is_none() && self.unsent.is_some() {
            ready!(self.socket.producer.as_mut().poll_ready(context)).map_err(Into::into)?;
            let allowed = ready!(self.poll_allowed(context));
            self.refusal = allowed.and_then(|()| self.upgrade.admission.require_charge()).err();
        }
        Poll::Ready(match (self.refusal, self.unsent.take()) {
            (Some(denied), _) => Err(denied.into()),
            (None, Some(message)) => {
                self.socket.producer.as_mut().start_send(message).map_err(Into::into)
            }
            (None, None) => Ok(()),
        })
    }

    fn poll_allowed(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Denied>> {
        self.payment.poll(self.upgrade.admission.unclaimed_permit(), 0, context)
    }
}
