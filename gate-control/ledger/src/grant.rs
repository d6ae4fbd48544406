//! One grant's own state. What it inherits is worked out from its ancestors.

use gate_protocol::restriction;
use jiff::Timestamp;
use model::api::State;

use super::{Details, Digest, Event, GrantId, Limits, Review};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Grant {
    pub id: GrantId,
    pub parent: Option<GrantId>,
    pub root: GrantId,
    /// Not in the snapshot: the store keeps one copy of each text, so that it can erase it.
    pub details: Details,
    pub digest: Digest,
    pub generation: u32,
    pub delegated: bool,
    pub created_at: Timestamp,
    pub version: u64,
    pub stage: Stage,
    pub ending: Option<Ending>,
    pub paused: bool,
    /// The revision of the last write that paused it, even if it was paused already.
    pub paused_at: u64,
    pub quarantined: bool,
    pub expires_at: Option<Timestamp>,
    pub expired: bool,
    pub review: Option<Review>,
    pub review_due: bool,
    /// Its pending requests that hold its tokens.
    pub approval_holds: u32,
    pub budget: Option<u64>,
    pub limits: Limits,
    /// Whether its key has missed a check-in, and made none since.
    pub unattended: bool,
    pub usage: Usage,
    /// The grants below it that have not ended, unless with it. A load counts them again.
    pub live_below: u64,
    /// The revision at which it went from neither a budget nor a rate to either, or 0.
    pub metered_at: u64,
    /// The revision of the last change that gates must hear of.
    pub changed_at: u64,
    pub stopped_at: u64,
    /// The revision of the last edit of its own models that was a stop, or 0.
    pub narrowed_at: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// With its place in the order of creation.
    Staged(u64),
    Current,
    Archived,
    Erased,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Revoked,
    Completed,
}

/// Tokens, over a grant and all below it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub spent: u64,
    /// Held by gates that can still be asked for them.
    pub lent: u64,
    pub unaccounted: u64,
    /// Unaccounted for a time, and then given back by their gate.
    pub recovered: u64,
}

impl Usage {
    /// What rates and periods count: each token that was spent, or lost with a gate. It never falls.
    pub fn charged(self) -> u64 {
        self.spent.saturating_add(self.unaccounted).saturating_add(self.recovered)
    }
}

impl Grant {
    pub fn is_current(&self) -> bool {
        self.stage == Stage::Current
    }

    pub fn is_staged(&self) -> bool {
        matches!(self.stage, Stage::Staged(_))
    }

    /// Whether gates must borrow what they spend under it.
    pub fn is_limited(&self) -> bool {
        self.budget.is_some() || self.limits.rate.is_some()
    }

    /// Its path or, once that is erased, its id.
    pub fn name(&self) -> String {
        match self.stage {
            Stage::Erased => format!("id:{}", self.id),
            _ => self.details.name.clone(),
        }
    }

    pub fn state(&self) -> State {
        match (self.stage, self.ending) {
            (Stage::Erased, _) => State::Erased,
            (Stage::Archived, _) => State::Archived,
            (_, Some(Ending::Revoked)) => State::Revoked,
            (_, Some(Ending::Completed)) => State::Completed,
            _ if self.expired => State::Expired,
            _ if self.quarantined => State::Quarantined,
            _ if self.paused => State::Paused,
            _ if self.review_due => State::ReviewDue,
            _ if self.unattended => State::Unattended,
            _ if self.approval_holds > 0 => State::AwaitingApproval,
            _ => State::Active,
        }
    }

    /// As the bits that gates keep.
    pub fn restrictions(&self) -> u32 {
        [
            (self.ending == Some(Ending::Revoked), restriction::REVOKED),
            (self.ending == Some(Ending::Completed), restriction::COMPLETED),
            (self.expired, restriction::EXPIRED),
            (self.quarantined, restriction::QUARANTINED),
            (self.paused, restriction::PAUSED),
            (self.review_due, restriction::REVIEW_DUE),
            (self.unattended, restriction::UNATTENDED),
            (self.approval_holds > 0, restriction::AWAITING_APPROVAL),
        ]
        .into_iter()
        .filter(|(applies, _)| *applies)
        .fold(0, |all, (_, one)| all | one)
    }

    /// When its expiry or its review next falls due.
    pub fn next_due(&self) -> Option<Timestamp> {
        let expiry = self.expires_at.filter(|_| !self.expired);
        let review = self.review.filter(|_| !self.review_due).map(|review| review.at);
        let running = self.is_current() && self.ending.is_none();
        expiry.into_iter().chain(review).min().filter(|_| running)
    }

    pub(super) fn due(&self, now: Timestamp) -> impl Iterator<Item = Event> + use<> {
        let (grant, is_timed) = (self.id, self.next_due().is_some());
        let expires = is_timed && !self.expired && self.expires_at.is_some_and(|at| at <= now);
        let lapses = is_timed && !self.review_due && self.review.is_some_and(|it| it.at <= now);
        let events = [(expires, Event::Expired { grant }), (lapses, Event::ReviewDue { grant })];
        events.into_iter().filter_map(|(is_due, event)| is_due.then_some(event))
    }

    /// What it adds to the `live_below` of its parent.
    pub(super) fn live_weight(&self) -> u64 {
        if self.ending.is_none() { 1 + self.live_below } else { 0 }
    }
}
