//! What a run did: always as counts, and on request as text.

use std::collections::BTreeMap;

use gate_core::Reason;

use super::faults::Fault;
use super::injection::Site;
use super::world::{Micros, SECOND};

/// Adds a line to a world's trace. The arguments are evaluated only if it keeps one.
macro_rules! trace {
    ($world:expr, $($line:tt)*) => {
        if let Some(lines) = &mut $world.trace.lines {
            lines.push($crate::trace::stamp($world.now) + &format!($($line)*));
        }
    };
}

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Trace {
    pub(super) lines: Option<Vec<String>>,
    pub(super) counts: BTreeMap<Seen, u64>,
}

macro_rules! seen {
    ($($name:ident,)*) => {
        /// What a set of seeds must reach, or its checks prove less than they seem to.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub(super) enum Seen {
            Fault(Fault),
            CrashAt(Site),
            StallAt(Site),
            ErrorAt(Site),
            Refusal(&'static str),
            $($name,)*
        }

        const STATES: &[Seen] = &[$(Seen::$name,)*];
    };
}

seen! {
    Allow,
    AllowWhileBehind,
    AllowInBatch,
    AllowOnTicket,
    AllowFromBudget,
    AllowUnderARate,
    AllowInAPeriod,
    LeaseNamedAMissedCheckIn,
    Attended,
    ReceiptConfirmed,
    ReceiptFenced,
    ReceiptIncomplete,
    ReceiptForRepeat,
    ReceiptWithCuts,
    OutcomeUnknown,
    WritesSharedACommit,
    HoldBecameAStop,
    HoldCameToNothing,
    HoldOvertookAnUpdate,
    HoldOutlivedItsStream,
    HoldFromAnotherReplica,
    LateResumeRefused,
    LateAnswerToHeartbeat,
    UpdateInParts,
    GapNoticed,
    DownlinkOverflowed,
    StreamReplaced,
    GateSilent,
    GateStruckOff,
    GateLost,
    GateForgotten,
    GateCameBack,
    GateSaidGoodbye,
    SliceRecalled,
    DiskWasFull,
    StartFromSnapshot,
    ShorterLease,
    LongerLease,
    ArchivedWhileAway,
    Restored,
    OldCopyRefused,
    RollbackNoticed,
    RollbackRefusedAtStart,
    StopStoredInReserve,
    CloneTookANewIdentity,
    OldBudgetSpentExactly,
    AccountsExact,
    AppendOvertaken,
    AppendLandedLate,
    ConfirmedOnAnotherReplica,
    GateMovedWithinItsLease,
    GateLapsed,
    LeaseDuringAnAppend,
    LeaseCarriedAHold,
    WriteInChunks,
    ChunkAfterARestart,
    Evicted,
    EvictedGrantWritten,
    StartedOver,
    SnapshotLost,
    UsageExact,
    ToolRan,
    SecondClaimRefused,
    VoidedClaimRefused,
    ObservedWithoutALease,
    ObserverBeganToEnforce,
    StopMetAnObserver,
    NarrowedInChunks,
}

const REFUSALS: [Reason; 17] = [
    Reason::OutOfScope,
    Reason::UnknownKey,
    Reason::Revoked,
    Reason::Completed,
    Reason::Expired,
    Reason::Exhausted,
    Reason::Closed,
    Reason::Stale,
    Reason::Paused,
    Reason::ReviewDue,
    Reason::Quarantined,
    Reason::Refilling,
    Reason::Syncing,
    Reason::Stopping,
    Reason::Throttled,
    Reason::Unattended,
    Reason::AwaitingApproval,
];

impl Seen {
    pub(super) fn all() -> impl Iterator<Item = Self> {
        (Fault::ALL.iter().copied().map(Self::Fault))
            .chain(Site::ALL.map(Self::CrashAt))
            .chain(Site::ALL.map(Self::StallAt))
            .chain(Site::ALL.into_iter().filter(|site| site.can_fail()).map(Self::ErrorAt))
            .chain(REFUSALS.map(|reason| Self::Refusal(reason.as_str())))
            .chain(STATES.iter().copied())
    }
}

impl Trace {
    pub(super) fn with_text() -> Self {
        Self { lines: Some(Vec::new()), ..Self::default() }
    }

    pub(super) fn count(&mut self, seen: Seen) {
        *self.counts.entry(seen).or_default() += 1;
    }

    pub(super) fn count_if(&mut self, happened: bool, seen: Seen) {
        if happened {
            self.count(seen);
        }
    }
}

pub(super) fn stamp(now: Micros) -> String {
    format!("{:3}.{:06}  ", now / SECOND, now % SECOND)
}
