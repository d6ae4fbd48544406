//! A replica's gate on a clock that its caller keeps, for simulation.
//!
//! Only the owner of a [`Replica`] can get one, and a connected gate's replica belongs to its link
//! thread. So nothing that an engine holds can be checked against any clock but the real one.

use std::borrow::Borrow;
use std::io;

use super::Replica;
use crate::cache::Cache;
use crate::clock::Instant;
use crate::config::Config;
use crate::gate::{Gate, Status};
use crate::permit::Permit;
use crate::verdict::{Denied, Reason, Verdict};

/// Quick to build, and few enough that a handful of grants share shards.
const SHARDS: usize = 4;

impl Replica {
    /// A replica that draws no random bytes and reads no clock.
    pub fn simulated(name: &str, secret: [u8; 16], now: Instant) -> io::Result<Self> {
        Ok(Self::around(Cache::new(Config::DEFAULT_OUTAGE_GRACE, SHARDS)?, name, secret, now))
    }

    /// This replica's gate, as it would answer if its clock read `now`.
    pub fn at(&self, now: Instant) -> GateAt {
        GateAt { gate: self.gate(), now }
    }
}

/// The calls of [`Gate`] and [`Permit`] that read the clock, running the same code at a given time.
/// Another gate's permit is denied as `internal`.
#[derive(Debug)]
pub struct GateAt {
    gate: Gate,
    now: Instant,
}

impl GateAt {
    /// [`Gate::admit`].
    pub fn admit(&self, key: impl AsRef<[u8]>, model: &str) -> Result<Permit, Denied> {
        self.gate.admit_at(self.now, key.as_ref(), Some(model))
    }

    /// [`Permit::check`].
    pub fn check(&self, permit: &Permit) -> Verdict {
        self.if_own(permit, || permit.check_at(self.now))
    }

    /// [`Permit::spend`].
    pub fn spend(&self, permit: &Permit, tokens: u64) -> Verdict {
        self.if_own(permit, || permit.spend_at(self.now, tokens))
    }

    /// [`Gate::spend_batch`].
    pub fn spend_batch<P: Borrow<Permit>>(
        &self,
        permits: &[P],
        tokens: &[u64],
        verdicts: &mut [Verdict],
    ) -> bool {
        self.gate.spend_batch_at(self.now, permits, tokens, verdicts)
    }

    /// [`Gate::status`].
    pub fn status(&self) -> Status {
        self.gate.status_at(self.now)
    }

    fn if_own(&self, permit: &Permit, decide: impl FnOnce() -> Verdict) -> Verdict {
        if self.gate.issued(permit) { decide() } else { Verdict::Deny(Reason::Internal) }
    }
}
