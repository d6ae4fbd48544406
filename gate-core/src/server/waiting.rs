//! Requests that arrive while their grant is held. Each has a place, so that their number is bounded.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::time::timeout;

use crate::{Denied, Permit, Reason};

/// Past any of these, a request is refused with 503.
const WAITERS_PER_GRANT: usize = 64;
const WAITERS: usize = 10_000;
const LONGEST_WAIT: Duration = Duration::from_secs(60 * 60);

/// How many wait, in all and by grant. Only a held request takes the lock.
#[derive(Clone, Debug, Default)]
pub(super) struct Waiters(Arc<Mutex<(usize, HashMap<u64, usize>)>>);

/// Given up when it is dropped, as when the client leaves.
pub(super) struct Place {
    waiters: Waiters,
    permit: Arc<Permit>,
    /// Why it was held when it came.
    reason: Reason,
}

impl Waiters {
    pub(super) fn join(&self, permit: &Arc<Permit>, reason: Reason) -> Result<Place, Denied> {
        let (all, by_grant) = &mut *self.lock();
        let own = by_grant.get(&permit.grant_id()).copied().unwrap_or(0);
        if *all >= WAITERS || own >= WAITERS_PER_GRANT {
            return Err(reason.into());
        }
        *all += 1;
        by_grant.insert(permit.grant_id(), own + 1);
        Ok(Place { waiters: self.clone(), permit: Arc::clone(permit), reason })
    }

    fn lock(&self) -> MutexGuard<'_, (usize, HashMap<u64, usize>)> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Place {
    pub(super) async fn wait(self) -> Result<(), Denied> {
        let too_long = |_| Err(self.permit.check().reason().unwrap_or(self.reason).into());
        timeout(LONGEST_WAIT, self.permit.pay(0)).await.unwrap_or_else(too_long)
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let ((all, by_grant), grant) = (&mut *self.waiters.lock(), self.permit.grant_id());
        *all -= 1;
        let left = by_grant.remove(&grant).map(|own| own - 1).filter(|left| *left > 0);
        by_grant.extend(left.map(|left| (grant, left)));
    }
}
