//! A gate on a clock that its caller keeps, for simulation.
//!
//! Only the owner of a [`GateState`] can get one, and a connected gate's belongs to its link
//! thread. So nothing that an engine holds can be checked against any clock but the real one.

use std::borrow::Borrow;
use std::io;
use std::sync::Arc;

use gate_protocol::Instant;

use crate::config::Config;
use crate::gate::Gate;
use crate::gate_state::GateState;
use crate::permit::Permit;
use crate::shared::Shared;
use crate::status::Status;
use crate::verdict::{Denied, Reason, Verdict};

/// Quick to build, and few enough that a handful of grants share shards.
const SHARDS: usize = 4;

impl GateState {
    /// A state that draws no random bytes and reads no clock.
    pub fn simulated(name: &str, secret: [u8; 16], now: Instant) -> io::Result<Self> {
        Ok(Self::from_parts(Shared::new(Config::DEFAULT_OUTAGE_GRACE, SHARDS)?, name, secret, now))
    }

    /// The gate whose state this is.
    pub fn gate(&self) -> Gate {
        Gate::unlinked(Arc::clone(self.shared()))
    }

    /// This state's gate, as it would answer if its clock read `now`.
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
