//! Steps become state. No choice here depends on text, which a replay may find erased.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use jiff::Timestamp;
use model::api::{ApprovalState, VoidCause};

use super::{Approval, ApprovalStep, ApprovalText, Claimed, Disposition, Terms};
use crate::{Actor, ApprovalId, Change, Entry, Event, GrantId, Header, Ledger, RowKey};

impl Ledger {
    /// Every escalation and expiry that has fallen due. So has the end of an approval whose token
    /// is revoked, which an older log can hold.
    pub(crate) fn approvals_due(&self, now: Timestamp) -> impl Iterator<Item = Change> {
        let timers = self.approvals.timers().take_while(move |(due, _)| *due <= now);
        let timed = timers.map(move |(_, it)| {
            let is_over = it.expires_at().is_some_and(|at| at <= now);
            it.event(if is_over { ApprovalStep::Expired } else { ApprovalStep::Escalated }).into()
        });
        let revoked = self.approvals.approvers().filter(|token| !self.is_live_token(token));
        timed.chain(revoked.flat_map(|token| self.void_approvals_of(token)))
    }

    /// These are steps of their own, so that a revocation in an older log means what it meant.
    pub(crate) fn void_approvals_of(&self, token: &str) -> impl Iterator<Item = Change> {
        self.approvals.approved_by(token).map(|it| it.event(ApprovalStep::ApproverRevoked).into())
    }

    pub(crate) fn apply_step(
        &mut self,
        header: &Header,
        (grant, id): (GrantId, ApprovalId),
        step: &ApprovalStep,
        text: Option<&ApprovalText>,
    ) {
        let Header { revision, at, ref actor, .. } = *header;
        if let ApprovalStep::Requested(terms) = step {
            self.file_request(header, grant, id, terms);
        }
        let started_at = self.meta.started_at;
        let decide = |it: &mut Approval, state| {
            let Actor::Token(person) = actor else { return };
            (it.state, it.decision) = (state, Some((person.clone(), at)));
        };
        self.edit_approval(revision, id, |it| {
            match *step {
                ApprovalStep::Requested(_) => {
                    it.state = match it.terms.answer {
                        Disposition::Automatic => ApprovalState::Approved,
                        Disposition::Ask(_) => ApprovalState::Pending,
                        Disposition::Repeat(_) | Disposition::Denied => ApprovalState::Rejected,
                    }
                }
                ApprovalStep::RunSaved { bytes } => {
                    (it.run, it.runs_saved) =
                        (Some((revision, bytes)), it.runs_saved.saturating_add(1))
                }
                ApprovalStep::Escalated => it.escalated = true,
                ApprovalStep::Reassigned { ref to } => {
                    it.reassigned_at = revision;
                    if let Disposition::Ask(ask) = &mut it.terms.answer {
                        ask.approver = Some(to.clone());
                    }
                }
                ApprovalStep::Approved => decide(it, ApprovalState::Approved),
                ApprovalStep::Rejected => decide(it, ApprovalState::Rejected),
                ApprovalStep::Expired => it.state = ApprovalState::Expired,
                ApprovalStep::Voided => it.void(VoidCause::ActionChanged),
                ApprovalStep::Withdrawn => {
                    it.void(VoidCause::Withdrawn);
                    it.withdrawn_by = Some(actor.clone());
                }
                ApprovalStep::ApproverRevoked => it.void(VoidCause::ApproverRevoked),
                ApprovalStep::Claimed { process } => {
                    let moved = process.zip(it.terms.process).is_some_and(|(now, was)| now != was);
                    let resumed = moved || started_at > it.revision;
                    it.claim = Some(Claimed { revision, at, resumed });
                    it.state = ApprovalState::Unknown;
                }
                ApprovalStep::Finished { succeeded: true } => it.state = ApprovalState::Succeeded,
                ApprovalStep::Finished { succeeded: false } => it.state = ApprovalState::Failed,
            }
            if let Some(text) = text {
                it.texts_at.extend(text.run.is_none().then_some(revision));
                it.take_in(text.clone());
            }
        });
    }

    /// What the entry's other events do to requests. It runs once for the entry, since a selector
    /// can stop a great many grants.
    pub(crate) fn settle_approvals(&mut self, entry: &Entry) {
        let revision = entry.header.revision;
        let (mut rotated, mut erased) = (BTreeSet::new(), BTreeSet::new());
        let (mut ended, mut has_expired) = (Vec::new(), false);
        for change in &entry.changes {
            match change.event {
                Event::Revoked { grant } | Event::Completed { grant } => ended.push(grant),
                Event::Expired { .. } => has_expired = true,
                Event::Rotated { grant, .. } => _ = rotated.insert(grant),
                Event::Erased { grant } => _ = erased.insert(grant),
                Event::PolicyApplied { ref spared, .. } => {
                    let spared = HashSet::<_>::from_iter(spared);
                    self.void_where(revision, VoidCause::PolicyChanged, |_, it| {
                        !spared.contains(&it.id)
                    })
                }
                Event::Restored { .. } => {
                    self.void_where(revision, VoidCause::Restored, |_, _| true)
                }
                _ => {}
            }
        }
        if has_expired || !ended.is_empty() {
            self.forget_calls_under(&ended);
            let is_stopped = |ledger: &Self, it: &Approval| ledger.state(it.grant).0.is_denied();
            self.void_where(revision, VoidCause::GrantStopped, is_stopped);
        }
        if !rotated.is_empty() {
            self.void_where(revision, VoidCause::KeyRotated, |_, it| rotated.contains(&it.grant));
        }
        if !erased.is_empty() {
            let gone = self.approvals.iter().filter(|it| erased.contains(&it.grant));
            Vec::from_iter(gone.map(|it| it.id)).into_iter().for_each(|id| self.forget(id));
        }
        self.make_room(revision);
    }

    /// It starts void, so that the step's own edit is what opens it and takes any hold.
    fn file_request(&mut self, header: &Header, grant: GrantId, id: ApprovalId, terms: &Terms) {
        if let Disposition::Repeat(original) = terms.answer {
            let count = |it: &mut Approval| it.repeats = it.repeats.saturating_add(1);
            self.edit_approval(header.revision, original, count);
        }
        if let Some(earlier) = terms.supersedes {
            self.edit_approval(header.revision, earlier, |it| it.superseded = true);
        }
        self.will_change(RowKey::Approval(id));
        self.approvals.insert(Approval {
            id,
            revision: header.revision,
            requested_at: header.at,
            grant,
            root: self.tree.get(grant).map_or(grant, |grant| grant.root),
            family: self.family_of(grant),
            terms: terms.clone(),
            state: ApprovalState::Void,
            state_at: header.revision,
            void_because: None,
            escalated: false,
            reassigned_at: 0,
            decision: None,
            withdrawn_by: None,
            claim: None,
            repeats: 0,
            superseded: false,
            run: None,
            runs_saved: 0,
            texts_at: Vec::new(),
            text: Arc::default(),
        });
    }

    pub fn family_of(&self, grant: GrantId) -> GrantId {
        self.tree.ancestors(grant).find(|it| !it.delegated).map_or(grant, |it| it.id)
    }

    fn void_where(
        &mut self,
        revision: u64,
        cause: VoidCause,
        hit: impl Fn(&Self, &Approval) -> bool,
    ) {
        let open = self.approvals.open().filter(|it| hit(self, it));
        for id in Vec::from_iter(open.map(|it| it.id)) {
            self.edit_approval(revision, id, |it| it.void(cause));
        }
    }

    fn make_room(&mut self, revision: u64) {
        while let Some(oldest) = self.approvals.surplus() {
            if oldest.is_rejected_by_a_person() {
                let drop_run =
                    |it: &mut Approval| (it.run, Arc::make_mut(&mut it.text).run) = (None, None);
                self.edit_approval(revision, oldest.id, drop_run);
            } else {
                self.forget(oldest.id);
            }
        }
    }

    fn forget(&mut self, id: ApprovalId) {
        self.will_change(RowKey::Approval(id));
        if let Some(dropped) = self.approvals.remove(id) {
            self.remember_call(&dropped);
        }
    }

    /// Keeps its grant's count of holds in step.
    fn edit_approval(&mut self, revision: u64, id: ApprovalId, edit: impl FnOnce(&mut Approval)) {
        self.will_change(RowKey::Approval(id));
        let Some(mut approval) = self.approvals.remove(id) else { return };
        let (state, held) = (approval.state, approval.holds_tokens_now());
        edit(&mut approval);
        if approval.state != state {
            approval.state_at = revision;
            if state == ApprovalState::Pending {
                self.meta.decided_at = revision;
            }
        }
        let holds = i32::from(approval.holds_tokens_now()) - i32::from(held);
        if holds != 0 {
            self.touch(revision, approval.grant, |grant| {
                grant.approval_holds = grant.approval_holds.saturating_add_signed(holds);
            });
        }
        self.approvals.insert(approval);
    }
}

impl Approval {
    pub(super) fn event(&self, step: ApprovalStep) -> Event {
        Event::Approval { grant: self.grant, approval: self.id, step }
    }

    fn void(&mut self, cause: VoidCause) {
        (self.state, self.void_because) = (ApprovalState::Void, Some(cause));
    }
}
