//! The places where a driver can crash, stall or be refused.

use super::world::Micros;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Site {
    Idle,
    /// Between reading the clock and using the reading.
    Clock,
    Load,
    Lookup,
    ReadHead,
    BeforeAppend,
    AfterAppend,
    /// These two only hand work to the store, which does it aside.
    Receipts,
    Snapshot,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Injection {
    Crash,
    Stall(Micros),
    Error,
}

/// An injection planned for a site, after `skips` calls there.
#[derive(Clone, Copy, Debug)]
pub(super) struct PlannedInjection {
    pub(super) site: Site,
    pub(super) skips: u32,
    pub(super) injection: Injection,
}

impl Site {
    pub(super) const ALL: [Self; 9] = [
        Self::Idle,
        Self::Clock,
        Self::Load,
        Self::Lookup,
        Self::ReadHead,
        Self::BeforeAppend,
        Self::AfterAppend,
        Self::Receipts,
        Self::Snapshot,
    ];

    pub(super) fn can_fail(self) -> bool {
        !matches!(self, Self::Idle | Self::Clock | Self::Receipts | Self::Snapshot)
    }
}
