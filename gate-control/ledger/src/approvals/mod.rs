//! Agents' requests to act. Each is approved at most once and claimed at most once.

mod apply;
mod ask;
mod claimed;
mod decide;
mod denial;
mod index;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use model::api::{ApprovalState, VoidCause};
use model::ruling::Ask;

pub use self::ask::ApprovalRequest;
pub use self::claimed::{ClaimedCalls, ClaimsPage};
pub use self::decide::ApprovalAction;
pub use self::index::ApprovalIndex;
use super::{Actor, ApprovalId, Digest, GrantId, Permission, Principal};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Approval {
    pub id: ApprovalId,
    pub revision: u64,
    pub requested_at: Timestamp,
    pub grant: GrantId,
    pub root: GrantId,
    /// The grant that an operator made, from which the asker's was delegated. A rejection binds them
    /// all, or a new sub-agent could ask again.
    pub family: GrantId,
    pub terms: Terms,
    pub state: ApprovalState,
    /// The revision that brought it to that state.
    pub state_at: u64,
    pub void_because: Option<VoidCause>,
    pub escalated: bool,
    /// The revision of its latest reassignment, or 0.
    pub reassigned_at: u64,
    /// A person's token, and when they decided.
    pub decision: Option<(String, Timestamp)>,
    pub withdrawn_by: Option<Actor>,
    pub claim: Option<Claimed>,
    /// How often its action was asked for after it had been rejected.
    pub repeats: u32,
    /// Whether a later request has taken its call id. That one may be dropped first.
    pub superseded: bool,
    /// The revision and the size of its stored run.
    pub run: Option<(u64, u64)>,
    pub runs_saved: u32,
    /// The revisions of its other texts.
    pub texts_at: Vec<u64>,
    /// Not in the snapshot: the store keeps one copy of each text, so that it can erase it.
    pub text: Arc<ApprovalText>,
}

/// What is settled when an agent asks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Terms {
    /// Of the whole action. Both digests are keyed with the agent's secret, so they reveal nothing.
    pub digest: Digest,
    pub process: Option<Digest>,
    pub bytes: u64,
    pub policy_version: u64,
    pub valid_for: SignedDuration,
    pub answer: Disposition,
    pub supersedes: Option<ApprovalId>,
    /// How many requests in a row its key has made for this action, or 0 if it paused the grant.
    pub in_a_row: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Disposition {
    Automatic,
    Ask(Ask),
    /// The rejection of this request stands.
    Repeat(ApprovalId),
    /// By the policy.
    Denied,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Claimed {
    pub revision: u64,
    pub at: Timestamp,
    pub resumed: bool,
}

/// What the log says of one request. Stops and new policies void requests without a step of their own.
#[derive(Clone, Debug, PartialEq, Eq, strum::IntoStaticStr, strum::VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum ApprovalStep {
    Requested(Box<Terms>),
    RunSaved {
        bytes: u64,
    },
    Escalated,
    Reassigned {
        to: String,
    },
    Approved,
    Rejected,
    // `expired` is a grant's.
    #[strum(serialize = "approval_expired")]
    Expired,
    /// The action or its environment has changed.
    Voided,
    Withdrawn,
    /// The token that approved it has been revoked.
    ApproverRevoked,
    Claimed {
        process: Option<Digest>,
    },
    Finished {
        succeeded: bool,
    },
}

/// A request's text. Each step brings its own part.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ApprovalText {
    pub request: Option<RequestText>,
    pub reason: Option<String>,
    pub detail: Option<String>,
    /// Why it was withdrawn.
    pub withdrawal: Option<String>,
    /// Encrypted under the agent's key.
    pub run: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RequestText {
    pub tool: String,
    pub call_id: String,
    /// The whole action, redacted. Parsed, it could take a hundred times the memory.
    pub json: String,
    /// What a rejection is final for. They count as text, since a guess can be checked against one.
    pub fingerprints: [Digest; 2],
    pub why: String,
    pub rule: Option<String>,
}

impl Approval {
    /// Present if it was put to a person.
    pub fn ask(&self) -> Option<&Ask> {
        self.terms.ask()
    }

    pub fn repeat_of(&self) -> Option<ApprovalId> {
        match self.terms.answer {
            Disposition::Repeat(original) => Some(original),
            _ => None,
        }
    }

    /// Absent only during a replay that has yet to reach its grant's erasure.
    pub fn request(&self) -> Option<&RequestText> {
        self.text.request.as_ref()
    }

    pub fn tool(&self) -> &str {
        self.request().map_or("", |request| &request.tool)
    }

    pub fn is_pending(&self) -> bool {
        self.state == ApprovalState::Pending
    }

    pub fn escalates_at(&self) -> Option<Timestamp> {
        let ask = self.ask().filter(|ask| ask.backup.is_some())?;
        Some(later(self.requested_at, ask.escalate_after))
    }

    pub fn deadline(&self) -> Option<Timestamp> {
        Some(later(self.requested_at, self.ask()?.deadline))
    }

    pub fn claim_by(&self) -> Option<Timestamp> {
        let approved_at = self.decision.as_ref().map_or(self.requested_at, |(_, at)| *at);
        (self.state == ApprovalState::Approved).then(|| later(approved_at, self.terms.valid_for))
    }

    /// Whether it names that token, as its approver or as the backup to whom it has escalated.
    pub fn is_assigned_to(&self, token: &str) -> bool {
        self.ask().is_some_and(|ask| {
            ask.approver.as_deref() == Some(token)
                || (self.escalated && ask.backup.as_deref() == Some(token))
        })
    }

    /// Whether it is pending, and that person is asked to decide it.
    pub fn waits_for(&self, principal: &Principal) -> bool {
        let Principal::Token { name, role, .. } = principal else { return false };
        let is_for_anyone = self.ask().is_some_and(|ask| ask.approver.is_none());
        self.is_pending()
            && Permission::Decide.roles().contains(role)
            && (is_for_anyone || self.is_assigned_to(name))
    }

    /// The revisions of the texts that it still needs, in the order in which they merge.
    pub fn text_revisions(&self) -> impl Iterator<Item = u64> {
        self.texts_at.iter().copied().chain(self.run.map(|(revision, _)| revision))
    }

    pub fn take_in(&mut self, later: ApprovalText) {
        let text = Arc::make_mut(&mut self.text);
        text.request = later.request.or(text.request.take());
        text.reason = later.reason.or(text.reason.take());
        text.detail = later.detail.or(text.detail.take());
        text.withdrawal = later.withdrawal.or(text.withdrawal.take());
        text.run = later.run.or(text.run.take());
    }

    /// The token of the person who made the decision, if there is one.
    fn decided_by(&self) -> Option<&str> {
        self.decision.as_ref().map(|(token, _)| token.as_str())
    }

    fn may_have_run(&self) -> bool {
        self.state.is_claimed() || self.void_because == Some(VoidCause::Restored)
    }

    fn is_withdrawn_by_a_person(&self) -> bool {
        matches!(self.withdrawn_by, Some(Actor::Token(_)))
    }

    fn is_rejected_by_a_person(&self) -> bool {
        self.state == ApprovalState::Rejected && self.decision.is_some()
    }

    fn holds_tokens_now(&self) -> bool {
        self.is_pending() && self.ask().is_some_and(|ask| ask.hold_tokens)
    }

    fn expires_at(&self) -> Option<Timestamp> {
        if self.is_pending() { self.deadline() } else { self.claim_by() }
    }

    fn next_due(&self) -> Option<Timestamp> {
        let escalation = self.escalates_at().filter(|_| self.is_pending() && !self.escalated);
        escalation.into_iter().chain(self.expires_at()).min()
    }

    fn bytes(&self) -> u64 {
        self.terms.bytes + self.run.map_or(0, |(_, bytes)| bytes)
    }
}

impl Terms {
    pub fn ask(&self) -> Option<&Ask> {
        match &self.answer {
            Disposition::Ask(ask) => Some(ask),
            _ => None,
        }
    }
}

fn later(time: Timestamp, by: SignedDuration) -> Timestamp {
    time.checked_add(by).unwrap_or(Timestamp::MAX)
}
