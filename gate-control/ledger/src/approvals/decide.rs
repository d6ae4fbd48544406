//! Decides the steps that follow a request. What has fallen due is in the log by then.

use model::api::{ApprovalState, Code, Role};
use model::problem::{Result, refuse};
use model::{limits, text};

use super::{Approval, ApprovalStep, ApprovalText};
use crate::{ApprovalId, Change, Digest, Event, Ledger, Permission, Principal, Text};

/// What can be done to a request.
#[derive(Clone, Debug)]
pub enum ApprovalAction {
    Decide { approves: bool, reason: Option<String> },
    Reassign { to: String, reason: Option<String> },
    Withdraw { reason: Option<String> },
    SaveRun(String),
    Claim { digest: Digest, process: Option<Digest> },
    Finish { succeeded: bool, detail: Option<String> },
}

impl ApprovalAction {
    pub fn permission(&self) -> Permission {
        match self {
            Self::Decide { .. } => Permission::Decide,
            Self::Reassign { .. } => Permission::Reassign,
            Self::Withdraw { .. } => Permission::Withdraw,
            Self::SaveRun(_) | Self::Claim { .. } | Self::Finish { .. } => Permission::Act,
        }
    }

    pub fn as_str(&self) -> &'static str {
        match self {
            Self::Decide { approves: true, .. } => "approve",
            Self::Decide { approves: false, .. } => "reject",
            Self::Reassign { .. } => "reassign",
            Self::Withdraw { .. } => "withdraw",
            Self::SaveRun(_) => "save-run",
            Self::Claim { .. } => "claim",
            Self::Finish { .. } => "record-outcome",
        }
    }
}

impl Ledger {
    /// The caller learns nothing of the requests outside its tree.
    pub fn find_approval(&self, principal: &Principal, id: &str) -> Result<&Approval> {
        let found = ApprovalId::try_from(id.to_owned()).ok().and_then(|id| self.approvals.get(id));
        found.filter(|it| self.reaches(principal, it.grant)).ok_or_else(|| {
            Code::NotFound.because(format!(
                "no approval that is kept has the id {id:?}; `haltgate approval list` shows them"
            ))
        })
    }

    pub(crate) fn advance(
        &self,
        principal: &Principal,
        id: &str,
        wanted: &ApprovalAction,
    ) -> Result<Change> {
        let approval = self.find_approval(principal, id)?;
        approval.check_party(principal)?;
        let (state, mut said) = (approval.state, ApprovalText::default());
        let step = match *wanted {
            ApprovalAction::Decide { .. } | ApprovalAction::Reassign { .. }
                if !approval.is_pending() =>
            {
                let by = approval.decided_by().map(|by| format!("; {by} decided it"));
                refuse!(
                    Conflict,
                    "{id} is {}, not pending{}",
                    state.as_str(),
                    by.unwrap_or_default()
                )
            }
            ApprovalAction::Decide { approves, ref reason } => {
                said.reason = text::prose("the reason", reason.as_deref())?;
                if approves { ApprovalStep::Approved } else { ApprovalStep::Rejected }
            }
            ApprovalAction::Reassign { ref to, .. } => {
                self.check_approver(to)?;
                let top = self.tokens.get(to).and_then(|token| token.under);
                if top.is_some_and(|top| !self.tree.is_within(approval.grant, top)) {
                    refuse!(Invalid, "{to} is confined to other grants, so cannot decide this");
                }
                ApprovalStep::Reassigned { to: to.clone() }
            }
            ApprovalAction::Withdraw { .. } if state.is_claimed() => {
                refuse!(
                    Conflict,
                    "{id} was claimed, so it may have run; it is too late to withdraw it"
                )
            }
            ApprovalAction::Withdraw { .. } if !state.is_open() => {
                refuse!(Conflict, "{id} is {} already, so it cannot run", state.as_str())
            }
            ApprovalAction::Withdraw { ref reason } => {
                said.withdrawal = text::prose("the reason", reason.as_deref())?;
                ApprovalStep::Withdrawn
            }
            ApprovalAction::SaveRun(ref run) => {
                if !state.is_open() {
                    refuse!(Conflict, "{id} is {}, so no run waits for it", state.as_str());
                }
                limits::SAVED_RUNS
                    .check("the number of runs stored with one request", approval.runs_saved + 1)?;
                let bytes = run.len() as u64;
                let replaced = approval.run.map_or(0, |(_, bytes)| bytes);
                self.approvals.check_room(approval.root, 0, bytes.saturating_sub(replaced))?;
                said.run = Some(run.clone());
                ApprovalStep::RunSaved { bytes }
            }
            ApprovalAction::Claim { digest, .. }
                if state.is_open() && digest != approval.terms.digest =>
            {
                ApprovalStep::Voided
            }
            ApprovalAction::Claim { process, .. } if state == ApprovalState::Approved => {
                self.check_may_act(approval.grant)?;
                ApprovalStep::Claimed { process }
            }
            ApprovalAction::Claim { .. } => return Err(self.denial_of(approval)),
            ApprovalAction::Finish { succeeded, ref detail } => {
                if state != ApprovalState::Unknown {
                    refuse!(Conflict, "{id} is {}, so it awaits no outcome", state.as_str());
                }
                said.detail = text::prose("the detail", detail.as_deref())?;
                ApprovalStep::Finished { succeeded }
            }
        };
        Ok(with_text(approval.event(step), said))
    }

    pub fn check_approver(&self, name: &str) -> Result<()> {
        let token = self.tokens.get(name).filter(|token| !token.revoked);
        if !token.is_some_and(|token| Permission::Decide.roles().contains(&token.role)) {
            refuse!(Invalid, "{name:?} is not the name of a live approver's or admin's token");
        }
        Ok(())
    }
}

impl Approval {
    /// Only the agent that asked acts on it, and an approver only if it is theirs.
    pub fn check_party(&self, principal: &Principal) -> Result<()> {
        let assignee = self.ask().and_then(|ask| ask.approver.as_deref());
        match (principal, assignee) {
            (Principal::Agent(own), _) if *own != self.grant => {
                refuse!(Forbidden, "only the key that asked can act on this request")
            }
            (Principal::Token { name, role: Role::Approver, .. }, Some(assignee))
                if !self.is_assigned_to(name) =>
            {
                refuse!(
                    Forbidden,
                    "this request is assigned to {assignee}; they, an operator or an admin can \
                     reassign it"
                )
            }
            _ => Ok(()),
        }
    }
}

pub(super) fn with_text(event: Event, text: ApprovalText) -> Change {
    let text = (text != ApprovalText::default()).then(|| Text::Approval(Box::new(text)));
    Change { event, text }
}
