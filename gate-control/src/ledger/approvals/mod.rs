//! Agents' requests to act. Each is approved at most once and claimed at most once.

mod apply;
mod claimed;
mod decide;
mod register;
#[cfg(test)]
pub(crate) mod tests;

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

pub(crate) use self::claimed::{ClaimedCalls, ClaimsPage};
pub(crate) use self::decide::{Asking, Move};
pub(crate) use self::register::Register;
use super::{Actor, ApprovalId, Digest, GrantId};
use crate::api::types::{ApprovalState, VoidCause};
use crate::policy::Ask;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Approval {
    pub(crate) id: ApprovalId,
    pub(crate) revision: u64,
    pub(crate) requested_at: Timestamp,
    pub(crate) grant: GrantId,
    pub(crate) root: GrantId,
    /// The grant that an operator made, from which the asker's was delegated. A rejection binds them
    /// all, or a new sub-agent could ask again.
    pub(crate) family: GrantId,
    pub(crate) terms: Terms,
    pub(crate) state: ApprovalState,
    /// The revision that brought it to that state.
    pub(crate) state_at: u64,
    pub(crate) void_because: Option<VoidCause>,
    pub(crate) escalated: bool,
    /// A person's token, and when they decided.
    pub(crate) decision: Option<(String, Timestamp)>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) withdrawn_by: Option<Actor>,
    pub(crate) claim: Option<Claimed>,
    /// How often its action was asked for after it had been rejected.
    repeats: u32,
    /// Whether a later request has taken its call id. That one may be dropped first.
    #[serde(default)]
    superseded: bool,
    /// The revision and the size of its stored run.
    pub(crate) run: Option<(u64, u64)>,
    runs_saved: u32,
    /// The revisions of its other texts.
    texts_at: Vec<u64>,
    /// Not in the snapshot: the store keeps one copy of each text, so that it can erase it.
    #[serde(skip)]
    pub(crate) text: Arc<ApprovalText>,
}

/// What is settled when an agent asks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Terms {
    /// Of the whole action. Both digests are keyed with the agent's secret, so they reveal nothing.
    digest: Digest,
    process: Option<Digest>,
    bytes: u64,
    pub(crate) policy_version: u64,
    valid_for: SignedDuration,
    answer: Answer,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    supersedes: Option<ApprovalId>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Answer {
    Automatic,
    Ask(Ask),
    /// The rejection of this request stands.
    Repeat(ApprovalId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Claimed {
    pub(crate) revision: u64,
    pub(crate) at: Timestamp,
    pub(crate) resumed: bool,
}

/// What the log says of one request. Stops and new policies void requests without a step of their own.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "step", rename_all = "snake_case")]
pub(crate) enum Step {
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
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ApprovalText {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) request: Option<RequestText>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) reason: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) detail: Option<String>,
    /// Why it was withdrawn.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) withdrawal: Option<String>,
    /// Encrypted under the agent's key.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) run: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct RequestText {
    pub(crate) tool: String,
    pub(crate) call_id: String,
    /// The whole action, redacted. Parsed, it could take a hundred times the memory.
    pub(crate) json: String,
    /// What a rejection is final for. They count as text, since a guess can be checked against one.
    pub(crate) fingerprints: [Digest; 2],
    pub(crate) why: String,
    pub(crate) rule: Option<String>,
}

impl Approval {
    /// Present if it was put to a person.
    pub(crate) fn ask(&self) -> Option<&Ask> {
        self.terms.ask()
    }

    pub(crate) fn repeat_of(&self) -> Option<ApprovalId> {
        match self.terms.answer {
            Answer::Repeat(original) => Some(original),
            _ => None,
        }
    }

    /// Absent only during a replay that has yet to reach its grant's erasure.
    pub(crate) fn request(&self) -> Option<&RequestText> {
        self.text.request.as_ref()
    }

    pub(crate) fn tool(&self) -> &str {
        self.request().map_or("", |request| &request.tool)
    }

    pub(crate) fn is_pending(&self) -> bool {
        self.state == ApprovalState::Pending
    }

    pub(crate) fn escalates_at(&self) -> Option<Timestamp> {
        let ask = self.ask().filter(|ask| ask.backup.is_some())?;
        Some(later(self.requested_at, ask.escalate_after))
    }

    pub(crate) fn deadline(&self) -> Option<Timestamp> {
        Some(later(self.requested_at, self.ask()?.deadline))
    }

    pub(crate) fn claim_by(&self) -> Option<Timestamp> {
        let approved_at = self.decision.as_ref().map_or(self.requested_at, |(_, at)| *at);
        (self.state == ApprovalState::Approved).then(|| later(approved_at, self.terms.valid_for))
    }

    /// Whether it names that token, as its approver or as the backup to whom it has escalated.
    pub(crate) fn is_assigned_to(&self, token: &str) -> bool {
        self.ask().is_some_and(|ask| {
            ask.approver.as_deref() == Some(token)
                || (self.escalated && ask.backup.as_deref() == Some(token))
        })
    }

    /// The revisions of the texts that it still needs, in the order in which they merge.
    pub(crate) fn text_revisions(&self) -> impl Iterator<Item = u64> {
        self.texts_at.iter().copied().chain(self.run.map(|(revision, _)| revision))
    }

    pub(crate) fn take_in(&mut self, later: ApprovalText) {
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
    pub(crate) fn ask(&self) -> Option<&Ask> {
        match &self.answer {
            Answer::Ask(ask) => Some(ask),
            _ => None,
        }
    }
}

fn later(time: Timestamp, by: SignedDuration) -> Timestamp {
    time.checked_add(by).unwrap_or(Timestamp::MAX)
}
