//! Waits that ride out holds and short outages, and give up when the outage grace does.

use tokio::time::timeout;

use crate::{Denied, Permit, Verdict};

impl Permit {
    /// [`spend`](Self::spend), repeated through holds and outages until it is allowed or the
    /// request has [`ended`](Self::ended). If cancelled, it has charged nothing.
    ///
    /// A permit has one place in the queue for refills, so only one task at a time may spend on it.
    pub async fn pay(&self, tokens: u64) -> Result<(), Denied> {
        while !self.ask(tokens).is_allowed() {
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
                    return reason.into();
                }
                // Whichever comes first, look again.
                (_, Some(grace)) => _ = timeout(grace, self.ready()).await,
                (_, None) => {}
            }
        }
    }

    /// Spending nothing would give up this permit's place in the queue, so that is only a check.
    #[inline]
    pub(super) fn ask(&self, tokens: u64) -> Verdict {
        if tokens == 0 { self.check() } else { self.spend(tokens) }
    }
}
