//! One grant's own state. What it inherits is worked out from its lineage.

use gate_core::protocol::Restrictions;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Details, Digest, GrantId, Review};
use crate::api::types::State;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Grant {
    pub(crate) id: GrantId,
    pub(crate) parent: Option<GrantId>,
    pub(crate) root: GrantId,
    /// Not in the snapshot: the store keeps one copy of each text, so that it can erase it.
    #[serde(skip)]
    pub(crate) details: Details,
    pub(crate) digest: Digest,
    pub(crate) generation: u32,
    pub(crate) delegated: bool,
    pub(crate) created_at: Timestamp,
    pub(crate) version: u64,
    pub(crate) stage: Stage,
    pub(crate) ending: Option<Ending>,
    pub(crate) paused: bool,
    pub(crate) quarantined: bool,
    pub(crate) expires_at: Option<Timestamp>,
    pub(crate) expired: bool,
    pub(crate) review: Option<Review>,
    pub(crate) review_due: bool,
    /// Its pending requests that hold its tokens.
    pub(crate) approval_holds: u32,
    pub(crate) budget: Option<u64>,
    pub(crate) usage: Usage,
    /// The revision at which it went from no budget to one, or 0.
    pub(crate) metered_at: u64,
    /// The revision of the last change that gates must hear of.
    pub(crate) changed_at: u64,
    pub(crate) stopped_at: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Stage {
    /// With its place in the order of creation.
    Staged(u64),
    Current,
    Archived,
    Erased,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Ending {
    Revoked,
    Completed,
}

/// Tokens, over a grant and all below it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Usage {
    pub(crate) spent: u64,
    /// Held by gates that can still be asked for them.
    pub(crate) lent: u64,
    pub(crate) unaccounted: u64,
}

impl Grant {
    pub(crate) fn is_current(&self) -> bool {
        self.stage == Stage::Current
    }

    pub(crate) fn is_staged(&self) -> bool {
        matches!(self.stage, Stage::Staged(_))
    }

    /// Its path or, once that is erased, its id.
    pub(crate) fn name(&self) -> String {
        match self.stage {
            Stage::Erased => format!("id:{}", self.id),
            _ => self.details.name.clone(),
        }
    }

    pub(crate) fn state(&self) -> State {
        match (self.stage, self.ending) {
            (Stage::Erased, _) => State::Erased,
            (Stage::Archived, _) => State::Archived,
            (_, Some(Ending::Revoked)) => State::Revoked,
            (_, Some(Ending::Completed)) => State::Completed,
            _ if self.expired => State::Expired,
            _ if self.quarantined => State::Quarantined,
            _ if self.paused => State::Paused,
            _ if self.review_due => State::ReviewDue,
            _ if self.approval_holds > 0 => State::AwaitingApproval,
            _ => State::Active,
        }
    }

    pub(crate) fn restrictions(&self) -> Restrictions {
        [
            (self.ending == Some(Ending::Revoked), Restrictions::REVOKED),
            (self.ending == Some(Ending::Completed), Restrictions::COMPLETED),
            (self.expired, Restrictions::EXPIRED),
            (self.quarantined, Restrictions::QUARANTINED),
            (self.paused, Restrictions::PAUSED),
            (self.review_due, Restrictions::REVIEW_DUE),
            (self.approval_holds > 0, Restrictions::AWAITING_APPROVAL),
        ]
        .into_iter()
        .filter(|(applies, _)| *applies)
        .fold(Restrictions::NONE, |all, (_, one)| all | one)
    }

    /// When its expiry or its review next falls due.
    pub(crate) fn next_due(&self) -> Option<Timestamp> {
        let expiry = self.expires_at.filter(|_| !self.expired);
        let review = self.review.filter(|_| !self.review_due).map(|review| review.at);
        let running = self.is_current() && self.ending.is_none();
        expiry.into_iter().chain(review).min().filter(|_| running)
    }

    /// What its own budget still allows: the free tokens, and those that can be recalled.
    pub(crate) fn available(&self) -> Option<u64> {
        Some(self.budget?.saturating_sub(self.usage.spent).saturating_sub(self.usage.unaccounted))
    }

    /// What its own budget can lend without recalling anything.
    pub(crate) fn free(&self) -> Option<u64> {
        Some(self.available()?.saturating_sub(self.usage.lent))
    }
}

impl State {
    /// In the order in which a gate ranks its reasons.
    pub(crate) fn severity(self) -> u8 {
        match self {
            Self::Active => 0,
            Self::AwaitingApproval => 1,
            Self::ReviewDue => 2,
            Self::Paused => 3,
            Self::Quarantined => 4,
            Self::Expired => 5,
            Self::Completed => 6,
            Self::Revoked => 7,
            Self::Archived => 8,
            Self::Erased => 9,
        }
    }

    /// Whether gates deny it, as opposed to allowing or holding it.
    pub(crate) fn is_denied(self) -> bool {
        self.severity() >= Self::Expired.severity()
    }

    /// Whether nothing can bring it back.
    pub(crate) fn is_ended(self) -> bool {
        self.severity() >= Self::Completed.severity()
    }
}
