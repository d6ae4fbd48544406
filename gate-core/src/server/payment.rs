//! Charging that waits through holds and short outages. Streams and sockets both release through it.

use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::time::timeout;

use crate::{Denied, Permit, Verdict};

impl Permit {
    /// [`spend`](Self::spend), repeated through holds and outages until it is allowed or the
    /// request has [`ended`](Self::ended). If cancelled, it has charged nothing.
    ///
    /// A permit has one place in the queue for refills, so only one task at a time may spend on it.
    pub async fn pay(&self, tokens: u64) -> Result<(), Denied> {
        while !self.check_or_spend(tokens).is_allowed() {
            tokio::select! {
                biased;
                denied = self.ended() => return Err(denied),
                _ = self.ready() => {}
            }
        }
        Ok(())
    }

    /// Resolves when the request [must end](Self::must_end).
    pub async fn ended(&self) -> Denied {
        loop {
            match (self.stopped().await, self.grace_remaining()) {
                (verdict @ Verdict::Deny(reason), _) if self.must_end(verdict) => {
                    return self.denied(reason);
                }
                // Whichever comes first, look again.
                (_, Some(grace)) => _ = timeout(grace, self.ready()).await,
                (_, None) => {}
            }
        }
    }

    /// Spending nothing would give up this permit's place in the queue, so that is only a check.
    #[inline]
    fn check_or_spend(&self, tokens: u64) -> Verdict {
        if tokens == 0 { self.check() } else { self.spend(tokens) }
    }
}

/// [`Permit::pay`] for code that polls. It allocates only when it has to wait.
#[derive(Default)]
pub(super) struct Payment {
    wait: Option<BoxFuture<'static, Result<(), Denied>>>,
}

impl Payment {
    /// Pass the same arguments until it is ready. The allowing check is made in that last call.
    #[inline]
    pub(super) fn poll(
        &mut self,
        permit: &Arc<Permit>,
        tokens: u64,
        context: &mut Context<'_>,
    ) -> Poll<Result<(), Denied>> {
        if self.wait.is_none() && permit.check_or_spend(tokens).is_allowed() {
            return Poll::Ready(Ok(()));
        }
        let wait = self.wait.get_or_insert_with(|| {
            let permit = Arc::clone(permit);
            async move { permit.pay(tokens).await }.boxed()
        });
        let outcome = ready!(wait.poll_unpin(context));
        self.wait = None;
        Poll::Ready(outcome)
    }
}
