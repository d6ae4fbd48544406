//! One grant, as a check sees it: a state word and a pointer to its parent.

use std::ops::BitOr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use arc_swap::ArcSwap;
use gate_protocol::restriction;

use super::Balance;
use super::attention::LowLevel;
use crate::sync::AtomicU64;
use crate::verdict::Reason;

/// The set of reasons for which one grant may not generate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Restrictions(u32);

impl Restrictions {
    pub const NONE: Self = Self(0);
    pub const REVOKED: Self = Self(restriction::REVOKED);
    pub const COMPLETED: Self = Self(restriction::COMPLETED);
    pub const EXPIRED: Self = Self(restriction::EXPIRED);
    pub const QUARANTINED: Self = Self(restriction::QUARANTINED);
    pub const PAUSED: Self = Self(restriction::PAUSED);
    pub const REVIEW_DUE: Self = Self(restriction::REVIEW_DUE);
    pub const AWAITING_APPROVAL: Self = Self(restriction::AWAITING_APPROVAL);
    pub const UNATTENDED: Self = Self(restriction::UNATTENDED);
    /// Those that are never lifted.
    pub const PERMANENT: Self = Self(Self::REVOKED.0 | Self::COMPLETED.0);
    /// A stop is on its way.
    pub(crate) const STOPPING: Self = Self(1 << 30);
    /// An expiry or a review has fallen due.
    pub(crate) const OVERDUE: Self = Self(1 << 29);
    /// A check-in has.
    pub(crate) const SILENT: Self = Self(1 << 28);
    /// Those that only the gate sets, ahead of a commit. They are no part of the protocol.
    pub(super) const HOLDS: Self = Self(Self::STOPPING.0 | Self::OVERDUE.0 | Self::SILENT.0);

    /// The most severe first.
    const REASONS: [(Self, Reason); 9] = [
        (Self::REVOKED, Reason::Revoked),
        (Self::COMPLETED, Reason::Completed),
        (Self::EXPIRED, Reason::Expired),
        (Self::QUARANTINED, Reason::Quarantined),
        (Self::PAUSED, Reason::Paused),
        (Self::REVIEW_DUE, Reason::ReviewDue),
        (Self(Self::UNATTENDED.0 | Self::SILENT.0), Reason::Unattended),
        (Self::AWAITING_APPROVAL, Reason::AwaitingApproval),
        (Self::HOLDS, Reason::Stopping),
    ];

    /// `None` if a bit is unknown: a restriction that is not understood must not be ignored.
    pub fn from_bits(bits: u32) -> Option<Self> {
        (bits < restriction::UNATTENDED).then_some(Self(bits))
    }

    pub fn bits(self) -> u32 {
        self.0
    }

    pub fn intersects(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    #[must_use]
    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    /// The most severe of them, or `None` if the grant may generate.
    pub fn reason(self) -> Option<Reason> {
        Self::REASONS.iter().find(|(bits, _)| self.intersects(*bits)).map(|(_, reason)| *reason)
    }
}

impl BitOr for Restrictions {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

#[derive(Debug)]
pub(crate) struct Cell {
    /// The key generation, the narrowings and the restrictions, so that one comparison tests all.
    state: AtomicU64,
    pub(crate) parent: Option<Arc<Cell>>,
    pub(crate) balance: Balance,
    pub(crate) low_level: LowLevel,
    pub(crate) id: u64,
    /// Empty allows every model. No check reads it.
    pub(crate) models: ArcSwap<Vec<String>>,
}

impl Cell {
    /// A cell with an empty, metered balance.
    pub(crate) fn new(
        id: u64,
        parent: Option<Arc<Cell>>,
        generation: u32,
        restrictions: Restrictions,
        models: Arc<Vec<String>>,
    ) -> Self {
        let (state, models) =
            (AtomicU64::new(CellState::new(generation, restrictions).0), models.into());
        Self { state, parent, balance: Balance::empty(), low_level: LowLevel::off(), id, models }
    }

    #[inline]
    pub(crate) fn state(&self) -> CellState {
        // Acquire: a check that sees a loosened state must also see the epoch bumped before it.
        CellState(self.state.load(Acquire))
    }

    /// Reached only through `GateAtomics`, which keeps the epoch.
    pub(super) fn store(&self, state: CellState) {
        // Release: pairs with `state`.
        self.state.store(state.0, Release);
    }

    /// This cell, then each ancestor.
    #[inline]
    pub(crate) fn ancestors(&self) -> impl Iterator<Item = &Cell> {
        std::iter::successors(Some(self), |cell| cell.parent.as_deref())
    }

    /// The most severe reason, of this cell and its ancestors, to refuse a key of this generation.
    pub(crate) fn refusal(&self, generation: u32) -> Option<Reason> {
        let own = self.state();
        if own.generation() != generation {
            return Some(Reason::Revoked);
        }
        let above = self.ancestors().skip(1).map(|up| up.state().restrictions());
        above.fold(own.restrictions(), |all, one| all | one).reason()
    }

    /// Whether it can never allow again.
    pub(crate) fn is_ended(&self) -> bool {
        self.state().restrictions().intersects(Restrictions::PERMANENT)
    }

    /// A child is never wider than its parent, so its own list decides.
    pub(crate) fn covers(&self, model: &str) -> bool {
        let models = self.models.load();
        models.is_empty() || models.iter().any(|allowed| allowed == model)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct CellState(pub(super) u64);

impl CellState {
    /// The bits between the protocol's restrictions and the gate's own holds.
    const NARROWINGS: u32 = 0x0fff_ff00;

    pub(super) fn new(generation: u32, restrictions: Restrictions) -> Self {
        Self(u64::from(generation) << 32 | u64::from(restrictions.0))
    }

    /// It keeps its narrowings.
    pub(super) fn with(self, generation: u32, restrictions: Restrictions) -> Self {
        Self(Self::new(generation, restrictions).0 | u64::from(self.narrowings()))
    }

    pub(super) fn narrowed(self) -> Self {
        let next =
            (self.narrowings() + (1 << Self::NARROWINGS.trailing_zeros())) & Self::NARROWINGS;
        Self(self.0 & !u64::from(Self::NARROWINGS) | u64::from(next))
    }

    /// Changes whenever the grant loses a model. Read it before the models.
    #[expect(clippy::cast_possible_truncation, reason = "the low half is the point")]
    pub(crate) fn narrowings(self) -> u32 {
        self.0 as u32 & Self::NARROWINGS
    }

    pub(crate) fn generation(self) -> u32 {
        (self.0 >> 32) as u32
    }

    #[inline]
    #[expect(clippy::cast_possible_truncation, reason = "the low half is the point")]
    pub(crate) fn restrictions(self) -> Restrictions {
        Restrictions(self.0 as u32 & !Self::NARROWINGS)
    }
}
