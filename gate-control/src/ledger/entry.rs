//! What the log holds. These types are the store's format: add to them, and never reinterpret.
//!
//! Events hold no text about a grant. That travels beside them, in [`Text`] and [`Note`], so that
//! it can be erased without breaking the hash chain.

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::{Account, ApprovalId, ApprovalText, Digest, GateId, GrantId, Step};
use crate::api::types::{Case, Labels, Role};

/// One atomic step of the log.
#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub(crate) header: Header,
    pub(crate) changes: Vec<Change>,
    pub(crate) note: Option<Note>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Header {
    pub(crate) revision: u64,
    pub(crate) at: Timestamp,
    pub(crate) actor: Actor,
    /// Present on a write that has a receipt.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) write: Option<Write>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Actor {
    System,
    Token(String),
    Grant(GrantId),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Write {
    pub(crate) action: String,
    /// With the caller's own secret, this gives the new key again when the write is repeated.
    pub(crate) nonce: Digest,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) idempotency: Option<Idempotency>,
}

/// Both are keyed with the caller's secret, so neither can be guessed back into text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Idempotency {
    pub(crate) key: Digest,
    pub(crate) request: Digest,
}

#[derive(Clone, Debug)]
pub(crate) struct Change {
    pub(crate) event: Event,
    pub(crate) text: Option<Text>,
}

/// Its event says which kind it is.
#[derive(Clone, Debug, Serialize)]
#[serde(untagged)]
pub(crate) enum Text {
    Grant(Details),
    Approval(Box<ApprovalText>),
}

impl Change {
    pub(crate) fn details(&self) -> Option<&Details> {
        if let Some(Text::Grant(details)) = &self.text { Some(details) } else { None }
    }

    pub(crate) fn approval_text(&self) -> Option<&ApprovalText> {
        if let Some(Text::Approval(text)) = &self.text { Some(text) } else { None }
    }
}

impl From<Event> for Change {
    fn from(event: Event) -> Self {
        Self { event, text: None }
    }
}

/// A grant's text. `Created` sets all of it; `Transferred` sets the owner.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Details {
    /// The whole path.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) name: String,
    pub(crate) owner: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) purpose: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) models: Vec<String>,
    #[serde(skip_serializing_if = "Labels::is_empty")]
    pub(crate) labels: Labels,
}

impl Details {
    /// Takes in later details of the same grant.
    pub(crate) fn merge(&mut self, later: Self) {
        if later.name.is_empty() {
            self.owner = later.owner;
        } else {
            *self = later;
        }
    }
}

/// Why a write was made. It is erased with any grant that the write named.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Note {
    pub(crate) reason: Option<String>,
    /// How its grants were selected.
    pub(crate) selector: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Review {
    pub(crate) at: Timestamp,
    /// What a plain renewal adds.
    pub(crate) every: SignedDuration,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub(crate) enum Event {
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
    },
    TokenRevoked {
        token: String,
    },
    FleetPaused,
    FleetResumed,

    Created {
        grant: GrantId,
        parent: Option<GrantId>,
        digest: Digest,
        delegated: bool,
        budget: Option<u64>,
        expires_at: Option<Timestamp>,
        review: Option<Review>,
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
        #[serde(default)]
        stream: u64,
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
    /// A loan or a report, as cumulative counts.
    Accounted {
        gate: GateId,
        grant: GrantId,
        account: Account,
    },

    Approval {
        grant: GrantId,
        approval: ApprovalId,
        #[serde(flatten)]
        step: Step,
    },
    /// Voids every open approval.
    PolicyApplied {
        version: u64,
        text: String,
        #[serde(default, skip_serializing_if = "crate::policy::Language::is_first")]
        language: crate::policy::Language,
    },
    CaseAdded {
        case: Box<Case>,
    },
    CaseRemoved {
        case: String,
    },
}

impl Event {
    pub(crate) fn approval(&self) -> Option<ApprovalId> {
        if let Self::Approval { approval, .. } = *self { Some(approval) } else { None }
    }

    /// The grant that the event is about.
    pub(crate) fn grant(&self) -> Option<GrantId> {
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
    pub(crate) fn erases(&self) -> Option<GrantId> {
        match *self {
            Self::Erased { grant } | Self::ImportDiscarded { grant } => Some(grant),
            _ => None,
        }
    }
}
