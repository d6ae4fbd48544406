//! Decides what becomes of a request to act, once the policy has ruled on it.

use model::api::ApprovalState;
use model::problem::{Result, refuse};
use model::ruling::{Handling, Ruling};

use super::decide::with_text;
use super::denial::denied;
use super::{Approval, ApprovalStep, ApprovalText, Disposition, RequestText, Terms};
use crate::{ApprovalId, Change, Digest, Event, GrantId, Ledger};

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
    /// Whether its call id may be used again once a request under it has ended.
    pub again: bool,
}

impl Ledger {
    /// The request that answers for this call, if its action is the same.
    pub fn standing_request(&self, grant: GrantId, call: &str, again: bool) -> Option<&Approval> {
        let latest = self.approvals.calls(grant, call).next()?;
        let has_lapsed = matches!(latest.state, ApprovalState::Void | ApprovalState::Expired);
        (if again { latest.state.is_open() } else { !has_lapsed }).then_some(latest)
    }

    /// The newest request for this very call, whatever has become of it.
    pub fn latest_request(&self, grant: GrantId, call: &str, digest: Digest) -> Option<&Approval> {
        self.approvals.calls(grant, call).find(|it| it.terms.digest == digest)
    }

    pub(crate) fn ask(&self, grant: GrantId, asking: &ApprovalRequest) -> Result<Vec<Change>> {
        let ApprovalRequest { mut text, digest, process, ruling, policy_version, claims, again } =
            asking.clone();
        let claim = ApprovalStep::Claimed { process };
        let standing = self.standing_request(grant, &text.call_id, again);
        match standing.filter(|it| it.terms.digest == digest) {
            Some(it) if claims && it.state.is_claimed() => return Err(it.denial()),
            Some(it) if claims && it.terms.answer == Disposition::Automatic => {
                return self.check_may_act(grant).map(|()| vec![it.event(claim).into()]);
            }
            Some(_) => return Ok(Vec::new()),
            None => {}
        }
        let family = self.family_of(grant);
        let rejection =
            text.fingerprints.iter().find_map(|it| self.approvals.rejection(family, *it));
        (self.check_may_act(grant))
            .map_err(|stopped| rejection.map_or(stopped, Approval::denial))?;
        if policy_version != self.rules.version() {
            refuse!(VersionMismatch, "the policy has just changed; ask again");
        }
        let root = self.tree.get(grant).map_or(grant, |grant| grant.root);
        let earlier = self.superseded_request(root, grant, asking)?;

        let (bytes, mut in_a_row) = (text.json.len() as u64, self.in_a_row(grant, &text));
        let mut pauses = false;
        let answer = if let Some(rejection) = rejection {
            pauses = rejection.repeats.saturating_add(1) >= REPEATS_TO_PAUSE;
            (text.why, text.rule) = ("a person has rejected this action already".to_owned(), None);
            Disposition::Repeat(rejection.id)
        } else if ruling.identical_calls.is_some_and(|most| in_a_row > most) {
            let why = format!("it was asked for {in_a_row} times in a row, so its grant is paused");
            // The count starts again, for whoever resumes the grant.
            (text.why, text.rule, pauses, in_a_row) = (why, None, true, 0);
            Disposition::Denied
        } else {
            match ruling.handling {
                Handling::Automatic => Disposition::Automatic,
                Handling::Ask(ask) => Disposition::Ask(ask),
                Handling::Deny => Disposition::Denied,
            }
        };
        if matches!(answer, Disposition::Automatic | Disposition::Ask(_)) {
            self.approvals.check_room(root, 1, bytes)?;
            self.claimed.check_room(root)?;
        }

        let mut changes = Vec::from_iter(pauses.then(|| Event::Paused { grant }.into()));
        let voided = earlier.filter(|it| it.state.is_open());
        changes.extend(voided.map(|it| it.event(ApprovalStep::Voided).into()));
        let claim = (claims && answer == Disposition::Automatic).then_some(claim);
        let (valid_for, supersedes) = (ruling.valid_for, earlier.map(|it| it.id));
        let terms = Terms {
            digest,
            process,
            bytes,
            policy_version,
            valid_for,
            answer,
            supersedes,
            in_a_row,
        };
        let (approval, step) = (self.next_approval_id(), ApprovalStep::Requested(Box::new(terms)));
        let text = ApprovalText { request: Some(text), ..ApprovalText::default() };
        changes.push(with_text(Event::Approval { grant, approval, step }, text));
        changes.extend(claim.map(|step| Event::Approval { grant, approval, step }.into()));
        Ok(changes)
    }

    /// The last request under this call id. It fails if no other may take that one's place.
    fn superseded_request(
        &self,
        root: GrantId,
        grant: GrantId,
        ApprovalRequest { text, ruling, again, .. }: &ApprovalRequest,
    ) -> Result<Option<&Approval>> {
        let calls = || self.approvals.calls(grant, &text.call_id);
        let earlier = calls().next();
        if *again {
            // Only an open one stands in the way, however many there have been.
            return Ok(earlier.filter(|it| it.state.is_open()));
        }
        if earlier.is_some_and(|it| it.superseded)
            || self.claimed.contains(root, grant, &text.call_id)
        {
            let message = "the last request for this call is no longer kept, and it may have run";
            return Err(denied("already_claimed", false, message.to_owned()));
        }
        // Or the agent could undo a withdrawal just by asking again.
        let withdrawn = calls().find(|it| it.is_withdrawn_by_a_person() && ruling.is_automatic());
        match earlier.filter(|it| it.may_have_run()).or(withdrawn) {
            Some(obstacle) => Err(obstacle.denial()),
            None => Ok(earlier),
        }
    }

    /// This request included.
    fn in_a_row(&self, grant: GrantId, text: &RequestText) -> u32 {
        let is_same = |it: &RequestText| it.fingerprints[1] == text.fingerprints[1];
        let last = self.approvals.latest_of(grant).filter(|it| it.request().is_some_and(is_same));
        last.map_or(0, |it| it.terms.in_a_row).saturating_add(1)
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
