//! Why an action may not run, in words that an agent's model can be given.

use model::api::{ApprovalState, Code, Denial, Problem, State, VoidCause};
use model::problem::Result;

use super::{Approval, Disposition};
use crate::{GrantId, Ledger};

impl Ledger {
    /// A hold for approvals bars nothing, or one pending request would block every other.
    pub fn check_may_act(&self, grant: GrantId) -> Result<()> {
        match self.state(grant).0 {
            State::Active | State::AwaitingApproval => Ok(()),
            state => {
                let message = format!("this key's grant is {}, so it may not act", state.as_str());
                Err(denied(state.as_str(), !state.is_denied(), message))
            }
        }
    }

    /// Why it cannot be claimed. A stopped grant gives its own reason, as a gate would.
    pub fn denial_of(&self, approval: &Approval) -> Problem {
        match (approval.void_because, self.check_may_act(approval.grant)) {
            (Some(VoidCause::GrantStopped), Err(stopped))
                if self.state(approval.grant).0.is_denied() =>
            {
                stopped
            }
            _ => self.decided_request(approval).denial(),
        }
    }

    /// A repeat is answered by the person who rejected the original.
    pub fn decided_request<'a>(&'a self, approval: &'a Approval) -> &'a Approval {
        approval.repeat_of().and_then(|id| self.approvals.get(id)).unwrap_or(approval)
    }
}

impl Approval {
    pub(super) fn denial(&self) -> Problem {
        let (reason, retryable, cause) = match (self.state, self.void_because) {
            (ApprovalState::Pending, _) => ("awaiting_approval", true, "nobody has decided yet"),
            (ApprovalState::Rejected, _) if self.terms.answer == Disposition::Denied => {
                ("rejected", false, self.request().map_or("", |request| &request.why))
            }
            (ApprovalState::Rejected, _) => {
                ("rejected", false, "a person rejected it, which is final for this plan version")
            }
            (ApprovalState::Expired, _) => {
                ("approval_expired", false, "it was not decided, or not claimed, in time")
            }
            (_, Some(cause)) => {
                (cause.as_str(), cause == VoidCause::PolicyChanged, cause.explanation())
            }
            _ => ("already_claimed", false, "this call was claimed before, so it may have run"),
        };
        let said = match self.state {
            ApprovalState::Rejected => &self.text.reason,
            _ => &self.text.withdrawal,
        };
        let said = said.as_ref().map(|it| format!(". The reason given: {it}")).unwrap_or_default();
        denied(reason, retryable, format!("the action {} may not run: {cause}{said}", self.id))
    }
}

pub(super) fn denied(reason: &str, retryable: bool, message: String) -> Problem {
    let denial = Some(Denial { reason: reason.to_owned(), retryable });
    Problem { denial, ..Code::Denied.because(message) }
}
