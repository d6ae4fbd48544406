//! What can happen. An event that has been released keeps its meaning for good.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use model::api::{Case, Role};
use model::ruling::Language;
use strum::VariantNames;

use super::{
    Account, ApprovalId, ApprovalStep, Digest, GateId, GrantId, Limits, TaskAction, TaskPlan,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Review {
    pub at: Timestamp,
    /// What a plain renewal adds.
    pub every: SignedDuration,
}

/// What an edit does to the models that a grant may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScopeChange {
    Same,
    Wider,
    /// It has lost one, or has been given a list that adds none.
    Narrower,
}

#[derive(Clone, Debug, PartialEq, Eq, strum::IntoStaticStr, strum::VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum Event {
    Founded {
        origin: u64,
        history: u64,
    },
    /// Quarantines every grant, and forgets every gate.
    Restored {
        history: u64,
    },
    Started {
        lease_ms: u64,
    },
    /// Every longer lease from before the last start has run out.
    LeaseSettled,
    TokenCreated {
        token: String,
        role: Role,
        digest: Digest,
        under: Option<GrantId>,
    },
    TokenRevoked {
        token: String,
    },
    FleetPaused,
    FleetResumed,
    ModelPaused {
        model: String,
    },
    ModelResumed {
        model: String,
    },

    Created {
        grant: GrantId,
        parent: Option<GrantId>,
        digest: Digest,
        delegated: bool,
        budget: Option<u64>,
        limits: Limits,
        expires_at: Option<Timestamp>,
        review: Option<Review>,
        paused: bool,
        /// Part of an import, and invisible until that is accepted and published.
        staged: bool,
    },
    Paused {
        grant: GrantId,
    },
    Resumed {
        grant: GrantId,
    },
    Revoked {
        grant: GrantId,
    },
    Completed {
        grant: GrantId,
    },
    Rotated {
        grant: GrantId,
        digest: Digest,
        keep_permits: bool,
    },
    Expired {
        grant: GrantId,
    },
    Extended {
        grant: GrantId,
        expires_at: Option<Timestamp>,
    },
    ReviewDue {
        grant: GrantId,
    },
    Renewed {
        grant: GrantId,
        review: Option<Review>,
    },
    BudgetSet {
        grant: GrantId,
        budget: Option<u64>,
    },
    LimitsSet {
        grant: GrantId,
        budget: Option<u64>,
        limits: Limits,
    },
    /// These two only tell of the budget, and each comes once for a total and a period.
    BudgetLow {
        grant: GrantId,
        used: u64,
        budget: u64,
        resets_at: Option<Timestamp>,
    },
    BudgetExhausted {
        grant: GrantId,
        used: u64,
        budget: u64,
        resets_at: Option<Timestamp>,
    },
    /// Its key has missed a check-in.
    Unattended {
        grant: GrantId,
    },
    /// It has made one since.
    Attended {
        grant: GrantId,
    },
    Edited {
        grant: GrantId,
        scope: ScopeChange,
    },
    Transferred {
        grant: GrantId,
    },
    Released {
        grant: GrantId,
    },
    Archived {
        grant: GrantId,
    },
    Erased {
        grant: GrantId,
    },

    /// They have ended, and leave the memory of gates and of the control plane. Children come first.
    Evicted {
        grants: Vec<GrantId>,
    },

    /// The rest of this write is applied by later entries.
    TaskBegun {
        plan: Arc<TaskPlan>,
    },
    /// The first event of each of those. `task` is the write's revision.
    TaskAdvanced {
        task: u64,
        done: usize,
        is_last: bool,
    },

    /// The point of no return: every staged grant will be published.
    ImportAccepted {
        grants: u64,
    },
    /// The next that many staged grants become real.
    ImportPublished {
        grants: usize,
    },
    /// A staged grant of an import that failed.
    ImportDiscarded {
        grant: GrantId,
    },

    /// Among replicas each stream is enrolled, and the gate's earlier ones get no further lease.
    GateEnrolled {
        gate: GateId,
        name: String,
        /// The gate's own count of its streams, or 0 if it keeps none.
        stream: u64,
        /// The name of its token. The first release logged none.
        token: String,
    },
    /// The replica that enrolled its stream has seen the last lease that it granted run out. That
    /// stream gets no other until it is enrolled again.
    GateLapsed {
        gate: GateId,
    },
    GateStruckOff {
        gate: GateId,
    },
    /// It can hold no lease any more, and what it borrowed is unaccounted.
    GateLost {
        gate: GateId,
    },
    /// It said goodbye, so all that it did not report as spent is free again.
    GateClosed {
        gate: GateId,
    },
    GateForgotten {
        gate: GateId,
    },
    /// A stop that was pushed to a gate ahead of its commit is in the log by now, or never will be.
    HoldAbandoned {
        operation: u64,
    },
    /// A loan or a report, as cumulative counts. Only a log from store format 1 has these.
    Accounted {
        gate: GateId,
        grant: GrantId,
        account: Account,
    },

    Approval {
        grant: GrantId,
        approval: ApprovalId,
        step: ApprovalStep,
    },
    /// Voids every open approval but those that it spares.
    PolicyApplied {
        version: u64,
        text: String,
        language: Language,
        spared: Vec<ApprovalId>,
    },
    CaseAdded {
        case: Box<Case>,
    },
    CaseRemoved {
        case: String,
    },
}

impl Event {
    /// As the audit trail spells it.
    pub fn kind(&self) -> &'static str {
        self.into()
    }

    /// What the trail finds it by: its kind and, for an approval, its step.
    pub fn kinds(&self) -> impl Iterator<Item = &'static str> + use<> {
        let step = if let Self::Approval { step, .. } = self { Some(step.into()) } else { None };
        [self.kind()].into_iter().chain(step)
    }

    /// Every value that [`Self::kinds`] can give.
    pub fn all_kinds() -> impl Iterator<Item = &'static str> {
        Self::VARIANTS.iter().chain(ApprovalStep::VARIANTS).copied()
    }

    /// Whether it holds or frees the grants below its own or, if it has none, every grant.
    pub fn is_inherited(&self) -> bool {
        matches!(
            self,
            Self::FleetPaused
                | Self::FleetResumed
                | Self::Restored { .. }
                | Self::Paused { .. }
                | Self::Resumed { .. }
                | Self::Revoked { .. }
                | Self::Completed { .. }
                | Self::Expired { .. }
                | Self::Extended { .. }
                | Self::ReviewDue { .. }
                | Self::Renewed { .. }
                | Self::BudgetSet { .. }
                | Self::LimitsSet { .. }
                | Self::BudgetExhausted { .. }
                | Self::Unattended { .. }
                | Self::Attended { .. }
                | Self::Released { .. }
                | Self::Edited { scope: ScopeChange::Wider | ScopeChange::Narrower, .. }
        )
    }

    /// The grants whose erasure also erases the note of an entry with this event. An erasure's own
    /// note is kept.
    pub fn subjects(&self) -> impl Iterator<Item = GrantId> {
        let listed = match self {
            Self::TaskBegun { plan }
                if plan.action != TaskAction::Erase && !plan.action.only_resends() =>
            {
                &plan.grants[..]
            }
            _ => &[],
        };
        self.grant().into_iter().chain(listed.iter().copied())
    }

    pub fn approval(&self) -> Option<ApprovalId> {
        if let Self::Approval { approval, .. } = *self { Some(approval) } else { None }
    }

    /// The model that it pauses or resumes.
    pub fn model(&self) -> Option<&str> {
        match self {
            Self::ModelPaused { model } | Self::ModelResumed { model } => Some(model),
            _ => None,
        }
    }

    /// The grant that the event is about.
    pub fn grant(&self) -> Option<GrantId> {
        match *self {
            Self::Created { grant, .. }
            | Self::Paused { grant }
            | Self::Resumed { grant }
            | Self::Revoked { grant }
            | Self::Completed { grant }
            | Self::Rotated { grant, .. }
            | Self::Expired { grant }
            | Self::Extended { grant, .. }
            | Self::ReviewDue { grant }
            | Self::Renewed { grant, .. }
            | Self::BudgetSet { grant, .. }
            | Self::LimitsSet { grant, .. }
            | Self::BudgetLow { grant, .. }
            | Self::BudgetExhausted { grant, .. }
            | Self::Unattended { grant }
            | Self::Attended { grant }
            | Self::Edited { grant, .. }
            | Self::Transferred { grant }
            | Self::Released { grant }
            | Self::Archived { grant }
            | Self::Erased { grant }
            | Self::ImportDiscarded { grant }
            | Self::Approval { grant, .. }
            | Self::Accounted { grant, .. } => Some(grant),
            _ => None,
        }
    }

    /// The grant whose text a store must now overwrite.
    pub fn erases(&self) -> Option<GrantId> {
        match *self {
            Self::Erased { grant } | Self::ImportDiscarded { grant } => Some(grant),
            _ => None,
        }
    }
}
