//! The time until which the gate may trust its copy of the grants.

use std::sync::atomic::Ordering::{Acquire, Release};

use gate_protocol::Instant;

use crate::sync::AtomicU64;

#[derive(Debug)]
pub(crate) struct Lease(AtomicU64);

impl Lease {
    /// A lease that has already run out.
    pub(crate) fn none() -> Self {
        Self(AtomicU64::new(0))
    }

    /// Call only once every change that the lease vouches for is stored.
    pub(crate) fn set(&self, until: Instant) {
        // Release: whoever sees this lease also sees those changes.
        self.0.store(until.as_nanos(), Release);
    }

    /// Load this before any grant's state, or an old state could be paired with a new lease.
    #[inline]
    pub(crate) fn until(&self) -> Instant {
        // Acquire: pairs with `set`, and keeps the loads of state behind this one.
        Instant::from_nanos(self.0.load(Acquire))
    }
}
