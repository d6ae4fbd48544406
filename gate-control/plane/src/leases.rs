//! When the leases of one gate's streams run out.
//!
//! Copies of a process share an identity, so a lease belongs to a stream, and no stream confirms or
//! says goodbye for another. Only a gate's latest stream is granted leases. Of the earlier ones, all
//! that is kept is when the last of their leases ends.

use gate_protocol::Instant;

const NEVER: Instant = Instant::from_nanos(u64::MAX);

#[derive(Debug, Default)]
pub(super) struct Leases {
    earlier_until: Instant,
    latest_until: Instant,
    /// By the latest stream.
    confirmed: Option<u64>,
}

impl Leases {
    /// For a gate whose streams are unknown, and so are assumed to hold leases until `fence`.
    pub(super) fn inherited(fence: Instant) -> Self {
        Self { earlier_until: fence, ..Self::default() }
    }

    /// The stream that was the latest gets no further lease, so what it has ends by `fence`.
    pub(super) fn begin_stream(&mut self, fence: Instant) {
        *self = Self::inherited(self.earlier_until.max(self.latest_until.min(fence)));
    }

    pub(super) fn grant(&mut self, until: Instant) {
        self.latest_until = self.latest_until.max(until);
    }

    /// Another replica may renew the latest stream's lease at any time, unseen.
    pub(super) fn grant_unseen(&mut self) {
        self.grant(NEVER);
    }

    /// The latest stream gets no further lease, and has none after `fence`.
    pub(super) fn end_by(&mut self, fence: Instant) {
        self.latest_until = self.latest_until.min(fence);
    }

    pub(super) fn confirm(&mut self, revision: u64) {
        self.confirmed = self.confirmed.max(Some(revision));
    }

    /// When every lease granted so far has run out.
    pub(super) fn end(&self) -> Instant {
        self.earlier_until.max(self.latest_until)
    }

    /// When no stream holds a lease without having confirmed `revision`, unless one says more.
    pub(super) fn end_unconfirmed(&self, revision: u64) -> Instant {
        if self.confirmed >= Some(revision) { self.earlier_until } else { self.end() }
    }
}
