//! A reading of one gate's lease and link.

use std::time::Duration;

use crate::error::LinkError;

/// How a gate is doing, for health checks and logs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Status {
    /// Zero when the gate is stale or closed.
    pub lease_remaining: Duration,
    /// How long ago the lease ran out, if it has.
    pub stale_for: Option<Duration>,
    /// While stale, what is left of [`Config::outage_grace`](crate::Config::outage_grace). At zero, end running requests.
    pub grace_remaining: Option<Duration>,
    /// The last revision applied.
    pub revision: u64,
    /// See [`Gate::is_observing`](crate::Gate::is_observing).
    pub is_observing: bool,
    pub is_closed: bool,
    /// Why the stream last ended, until a lease is granted again.
    pub problem: Option<LinkError>,
}

impl Status {
    /// Whether a load balancer should send it requests.
    pub fn is_ready(&self) -> bool {
        !self.lease_remaining.is_zero() || (self.is_observing && !self.is_closed)
    }
}
