//! Decides the steps that an agent or a person asks for. What has fallen due is in the log by then.

use model::api::{ApprovalState, Code, Denial, Problem, Role, State, VoidCause};
use model::problem::{Result, refuse};
use model::ruling::Ruling;
use model::{limits, text};

use super::{Approval, ApprovalStep, ApprovalText, Disposition, RequestText, Terms};
use crate::{ApprovalId, Change, Digest, Event, GrantId, Ledger, Permission, Principal, Text};

/// This many requests for an action that was rejected pause the grant that makes the last.
const REPEATS_TO_PAUSE: u32 = 3;

/// A request, with the policy's ruling on it.
#[derive(Clone, Debug)]
pub struct ApprovalRequest {
    pub text: RequestText,
    pub digest: Digest,
    pub process: Option<Digest>,
    pub ruling: Ruling,
    pub policy_version: u64,
    /// Whether to claim it too, if it needs no person.
    pub claims: bool,
}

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
    /// An agent learns nothing of the requests outside its subtree.
    pub fn find_approval(&self, principal: &Principal, id: &str) -> Result<&Approval> {
        let found = ApprovalId::try_from(id.to_owned()).ok().and_then(|id| self.approvals.get(id));
        let is_visible =
            |it: &&Approval| principal.agent().is_none_or(|own| self.tree.is_within(it.grant, own));
        found.filter(is_visible).ok_or_else(|| {
            Code::NotFound.because(format!(
                "no approval that is kept has the id {id:?}; `haltgate approval list` shows them"
            ))
        })
    }

    /// The request that already answers for this very call.
    pub fn standing_request(
        &self,
        grant: GrantId,
        call: &str,
        digest: Digest,
    ) -> Option<&Approval> {
        let latest = self.approvals.calls(grant, call).next()?;
        let has_lapsed = matches!(latest.state, ApprovalState::Void | ApprovalState::Expired);
        (latest.terms.digest == digest && !has_lapsed).then_some(latest)
    }

    /// The newest request for this very call, whatever has become of it.
    pub fn latest_request(&self, grant: GrantId, call: &str, digest: Digest) -> Option<&Approval> {
        self.approvals.calls(grant, call).find(|it| it.terms.digest == digest)
    }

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

    pub(crate) fn ask(&self, grant: GrantId, asking: &ApprovalRequest) -> Result<Vec<Change>> {
        let claim = ApprovalStep::Claimed { process: asking.process };
        match self.standing_request(grant, &asking.text.call_id, asking.digest) {
            Some(it) if asking.claims && it.state.is_claimed() => return Err(it.denial()),
            Some(it) if asking.claims && it.terms.answer == Disposition::Automatic => {
                return self.check_may_act(grant).map(|()| vec![it.event(claim).into()]);
            }
            Some(_) => return Ok(Vec::new()),
            None => {}
        }
        let family = self.family_of(grant);
        let rejection =
            asking.text.fingerprints.iter().find_map(|it| self.approvals.rejection(family, *it));
        (self.check_may_act(grant))
            .map_err(|stopped| rejection.map_or(stopped, Approval::denial))?;
        if asking.policy_version != self.rules.version() {
            refuse!(VersionMismatch, "the policy has just changed; ask again");
        }

        let mut changes = Vec::new();
        if rejection.is_some_and(|it| it.repeats.saturating_add(1) >= REPEATS_TO_PAUSE) {
            changes.push(Event::Paused { grant }.into());
        }
        let earlier = self.approvals.calls(grant, &asking.text.call_id).next();
        let root = self.tree.get(grant).map_or(grant, |grant| grant.root);
        if earlier.is_some_and(|it| it.superseded)
            || self.claimed.contains(root, grant, &asking.text.call_id)
        {
            let message = "the last request for this call is no longer kept, and it may have run";
            return Err(denied("already_claimed", false, message.to_owned()));
        }
        let mut calls = self.approvals.calls(grant, &asking.text.call_id);
        let withdrawn = calls.find(|it| it.is_withdrawn_by_a_person());
        match earlier {
            Some(earlier) if earlier.may_have_run() => return Err(earlier.denial()),
            // Or the agent could undo a withdrawal just by asking again.
            _ if let Some(withdrawn) = withdrawn.filter(|_| asking.ruling.ask.is_none()) => {
                return Err(withdrawn.denial());
            }
            Some(earlier) if earlier.state.is_open() => {
                changes.push(earlier.event(ApprovalStep::Voided).into());
            }
            _ => {}
        }

        let ApprovalRequest { mut text, digest, process, ruling, policy_version, claims } =
            asking.clone();
        let bytes = text.json.len() as u64;
        let answer = if let Some(rejection) = rejection {
            (text.why, text.rule) = ("a person has rejected this action already".to_owned(), None);
            Disposition::Repeat(rejection.id)
        } else {
            self.approvals.check_room(root, 1, bytes)?;
            self.claimed.check_room(root)?;
            ruling.ask.map_or(Disposition::Automatic, Disposition::Ask)
        };
        let claim = (claims && answer == Disposition::Automatic).then_some(claim);
        let (valid_for, supersedes) = (ruling.valid_for, earlier.map(|it| it.id));
        let terms = Terms { digest, process, bytes, policy_version, valid_for, answer, supersedes };
        let (approval, step) = (self.next_approval_id(), ApprovalStep::Requested(Box::new(terms)));
        let text = ApprovalText { request: Some(text), ..ApprovalText::default() };
        changes.push(with_text(Event::Approval { grant, approval, step }, text));
        changes.extend(claim.map(|step| Event::Approval { grant, approval, step }.into()));
        Ok(changes)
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

    /// Why it cannot be claimed. A stopped grant gives its own reason, as a gate would.
    pub fn denial_of(&self, approval: &Approval) -> Problem {
        match (approval.void_because, self.check_may_act(approval.grant)) {
            (Some(VoidCause::GrantStopped), Err(stopped))
                if self.state(approval.grant).0.is_denied() =>
            {
                stopped
            }
            _ => approval.denial(),
        }
    }

    /// Derived from the history, so that not even a restore reuses one.
    fn next_approval_id(&self) -> ApprovalId {
        let mut seed = [self.meta.origin, self.meta.history, self.meta.revision + 1, 0];
        loop {
            let id = ApprovalId(Digest::of(seed.map(u64::to_be_bytes).as_flattened()).prefix());
            if self.approvals.get(id).is_none() {
                return id;
            }
            seed[3] += 1;
        }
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
            (Principal::Token { name, role: Role::Approver }, Some(assignee))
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

    fn denial(&self) -> Problem {
        let (reason, retryable, cause) = match (self.state, self.void_because) {
            (ApprovalState::Pending, _) => ("awaiting_approval", true, "nobody has decided yet"),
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
        denied(reason, retryable, format!("the action {} may not run: {cause}", self.id))
    }
}

fn denied(reason: &str, retryable: bool, message: String) -> Problem {
    let denial = Some(Denial { reason: reason.to_owned(), retryable });
    Problem { denial, ..Code::Denied.because(message) }
}

fn with_text(event: Event, text: ApprovalText) -> Change {
    let text = (text != ApprovalText::default()).then(|| Text::Approval(Box::new(text)));
    Change { event, text }
}
