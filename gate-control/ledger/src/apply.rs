//! Events become state. Nothing here can fail or refuse, so a replay always reaches the same state.

use super::grant::{Ending, Grant, Stage, Usage};
use super::{
    Change, Entry, Event, GrantId, Header, Ledger, Limits, Meta, Meter, RowKey, ScopeChange,
    Standing, TaskAction, Token,
};

const RECENT_STOPS: usize = 100;

/// The write that an entry's events belong to.
#[derive(Clone, Copy)]
pub(super) struct Cause {
    /// For a chunk of a task, that of the entry which began it.
    revision: u64,
    /// Whether a task does the rest of it.
    has_task: bool,
}

impl Cause {
    pub(super) fn of(header: &Header) -> Self {
        Self { revision: header.revision, has_task: false }
    }

    /// In a ledger that no gate follows, where nothing need be sent again.
    pub(super) fn without_gates(header: &Header) -> Self {
        Self { has_task: true, ..Self::of(header) }
    }
}

impl Ledger {
    pub fn apply(&mut self, entry: &Entry) {
        let revision = entry.continues().unwrap_or(entry.header.revision);
        let cause = Cause { revision, has_task: entry.plan().is_some() };
        // Too many at once would cost gates their leases, so they hear of these from the task.
        let is_resent =
            entry.plan().is_some_and(|it| it.action.only_resends() && it.top.is_empty());
        for change in &entry.changes {
            let grant = change.event.grant().filter(|_| is_resent).and_then(|id| self.tree.get(id));
            let before = grant.map(|it| (it.id, it.changed_at));
            self.apply_change(&entry.header, cause, change);
            before.inspect(|&(id, changed_at)| self.tree.edit(id, |it| it.changed_at = changed_at));
        }
        self.settle_approvals(entry);
        if entry.is_stop() {
            self.list_stop(&entry.header);
        }
        self.conclude(entry);
    }

    fn list_stop(&mut self, header: &Header) {
        let Meta { recent_stops, recent_stop_tops, .. } = &mut self.meta;
        recent_stops.push_back(header.revision);
        recent_stop_tops
            .extend(header.write.as_ref().and_then(|it| Some((header.revision, it.within?))));
        for old in recent_stops.drain(..recent_stops.len().saturating_sub(RECENT_STOPS)) {
            recent_stop_tops.remove(&old);
        }
    }

    pub(super) fn conclude(&mut self, entry: &Entry) {
        self.meta.revision = entry.header.revision;
        self.update_kept_writes(&entry.header);
        self.index(entry);
        self.tail.changes += entry.changes.len().max(1);
    }

    pub(super) fn apply_change(&mut self, header: &Header, cause: Cause, change: &Change) {
        let revision = header.revision;
        match change.event {
            Event::Founded { origin, history } => {
                (self.meta.origin, self.meta.history) = (origin, history)
            }
            Event::Restored { history } => self.restore(revision, cause, history),
            Event::Started { lease_ms } => {
                (self.meta.lease_ms, self.meta.started_at) = (lease_ms, revision);
                self.meta.longest_lease_ms = self.meta.longest_lease_ms.max(lease_ms);
            }
            Event::LeaseSettled => self.meta.longest_lease_ms = self.meta.lease_ms,
            Event::TokenCreated { ref token, role, digest, under } => {
                let new = Token {
                    name: token.clone(),
                    role,
                    digest,
                    created_at: header.at,
                    revoked: false,
                    under,
                };
                self.will_change(RowKey::Token(token.clone()));
                self.tokens.insert(token.clone(), new);
            }
            Event::TokenRevoked { ref token } => {
                self.will_change(RowKey::Token(token.clone()));
                self.tokens.entry(token.clone()).and_modify(|token| token.revoked = true);
            }
            Event::FleetPaused => {
                (self.meta.fleet_paused, self.meta.fleet_stopped_at) = (true, revision);
                self.meta.fleet_version += 1;
            }
            Event::FleetResumed => {
                self.meta.fleet_paused = false;
                self.meta.fleet_version += 1;
            }
            Event::ModelPaused { ref model } => {
                self.meta.paused_models.entry(model.clone()).or_insert(revision);
                self.meta.fleet_version += 1;
            }
            Event::ModelResumed { ref model } => {
                self.meta.paused_models.remove(model);
                self.meta.fleet_version += 1;
            }

            Event::Created {
                grant,
                parent,
                digest,
                delegated,
                budget,
                limits,
                expires_at,
                review,
                paused,
                staged,
            } => {
                self.meta.grants_created += 1;
                self.will_change(RowKey::Grant(grant));
                self.tree.insert(Grant {
                    id: grant,
                    parent,
                    root: parent
                        .and_then(|id| self.tree.get(id))
                        .map_or(grant, |parent| parent.root),
                    details: change.details().cloned().unwrap_or_default(),
                    digest,
                    generation: 1,
                    delegated,
                    created_at: header.at,
                    version: 1,
                    stage: if staged {
                        Stage::Staged(self.meta.grants_created)
                    } else {
                        Stage::Current
                    },
                    ending: None,
                    paused,
                    paused_at: if paused { revision } else { 0 },
                    quarantined: false,
                    expires_at,
                    expired: false,
                    review,
                    review_due: false,
                    approval_holds: 0,
                    budget,
                    limits,
                    unattended: false,
                    usage: Usage::default(),
                    live_below: 0,
                    metered_at: 0,
                    changed_at: revision,
                    stopped_at: 0,
                    narrowed_at: 0,
                });
                self.count_live_under(parent, 1);
                // A replay may have been given a later one already.
                if !limits.is_none() && !self.meters.contains_key(&grant) {
                    self.set_meter(grant, Meter { checked_in_at: header.at, ..Meter::default() });
                }
            }
            Event::Paused { grant } => self.stop(revision, cause, grant, |it| {
                (it.paused, it.paused_at) = (true, it.paused_at.max(cause.revision));
            }),
            Event::Resumed { grant } => self.amend(revision, grant, |it| it.paused = false),
            Event::Revoked { grant } => self.end(revision, cause, grant, Ending::Revoked),
            Event::Completed { grant } => self.end(revision, cause, grant, Ending::Completed),
            Event::Rotated { grant, digest, keep_permits } => {
                self.stop(revision, cause, grant, |it| {
                    it.digest = digest;
                    it.generation = it.generation.saturating_add((!keep_permits).into());
                })
            }
            Event::Expired { grant } => self.stop(revision, cause, grant, |it| it.expired = true),
            Event::Extended { grant, expires_at } => {
                self.amend(revision, grant, |it| (it.expires_at, it.expired) = (expires_at, false));
            }
            Event::ReviewDue { grant } => {
                self.stop(revision, cause, grant, |it| it.review_due = true)
            }
            Event::Renewed { grant, review } => {
                self.amend(revision, grant, |it| (it.review, it.review_due) = (review, false));
            }
            Event::BudgetSet { grant, budget } => {
                let limits = self.tree.get(grant).map(|it| it.limits.for_budget(budget));
                self.set_limits(revision, cause, grant, budget, limits.unwrap_or_default());
            }
            Event::LimitsSet { grant, budget, limits } => {
                self.set_limits(revision, cause, grant, budget, limits)
            }
            Event::BudgetLow { .. } | Event::BudgetExhausted { .. } => {}
            Event::Unattended { grant } => {
                self.stop(revision, cause, grant, |it| it.unattended = true)
            }
            Event::Attended { grant } => self.amend(revision, grant, |it| it.unattended = false),
            Event::Edited { grant, scope } => {
                let details = change.details().cloned().unwrap_or_default();
                self.amend(revision, grant, |it| {
                    it.details.merge(details);
                    if scope == ScopeChange::Narrower {
                        it.narrowed_at = revision;
                    }
                });
                if scope != ScopeChange::Same && !cause.has_task {
                    self.resend_below(revision, grant);
                }
            }
            Event::Transferred { grant } => {
                let details = change.details().cloned().unwrap_or_default();
                self.amend(revision, grant, |it| it.details.merge(details));
            }
            Event::Released { grant } => self.amend(revision, grant, |it| it.quarantined = false),
            Event::Archived { grant } => self.retire(revision, grant, Stage::Archived),
            Event::Erased { grant } => self.retire(revision, grant, Stage::Erased),

            Event::Evicted { ref grants } => self.apply_eviction(revision, grants),

            Event::TaskBegun { ref plan } => self.begin_task(header, plan),
            Event::TaskAdvanced { task, done, is_last } => {
                self.advance_task(revision, task, done, is_last)
            }

            Event::ImportAccepted { .. } => self.meta.import_accepted = true,
            Event::ImportPublished { grants } => {
                for id in self.tree.staged().take(grants).collect::<Vec<_>>() {
                    self.touch(revision, id, |it| it.stage = Stage::Current);
                }
                self.meta.import_accepted = self.tree.staged().len() > 0;
            }
            Event::ImportDiscarded { grant } => self.remove_grant(grant),

            Event::GateEnrolled { gate, ref name, ref token, .. } => {
                self.enrol(gate, name, token, header.at)
            }
            Event::GateStruckOff { gate } => {
                self.set_standing(gate, Standing::StruckOff, header.at)
            }
            Event::GateLost { gate } => self.set_standing(gate, Standing::Lost, header.at),
            Event::GateClosed { gate } => self.remove_gate(gate, true),
            Event::GateForgotten { gate } => self.remove_gate(gate, false),
            Event::GateLapsed { .. } | Event::HoldAbandoned { .. } => {}
            Event::Accounted { gate, grant, account } => self.apply_accounted(gate, grant, account),

            Event::Approval { grant, approval, ref step } => {
                self.apply_step(header, (grant, approval), step, change.approval_text());
            }
            Event::PolicyApplied { version, ref text, language, .. } => {
                self.apply_policy(header, version, text, language)
            }
            Event::CaseAdded { ref case } => self.set_case(revision, &case.name, Some(case)),
            Event::CaseRemoved { ref case } => self.set_case(revision, case, None),
        }
    }

    /// Edits a grant, and queues it for the gates and the snapshot.
    pub(super) fn touch(&mut self, revision: u64, id: GrantId, edit: impl FnOnce(&mut Grant)) {
        self.will_change(RowKey::Grant(id));
        self.tree.edit(id, |grant| {
            grant.changed_at = revision;
            edit(grant);
        });
    }

    /// The version moves even if nothing else does, so that a second pause outdates a late resume.
    fn amend(&mut self, revision: u64, id: GrantId, edit: impl FnOnce(&mut Grant)) {
        self.touch(revision, id, |grant| {
            grant.version += 1;
            edit(grant);
        });
    }

    fn stop(&mut self, revision: u64, cause: Cause, id: GrantId, edit: impl FnOnce(&mut Grant)) {
        self.amend(revision, id, |grant| {
            let before = (grant.restrictions(), grant.generation);
            let had_ended = grant.ending.is_some();
            edit(grant);
            // What gates cut belongs on the receipt of the stop that did it, not on a repeat's.
            if !had_ended && before != (grant.restrictions(), grant.generation) {
                grant.stopped_at = cause.revision;
            }
        });
    }

    fn end(&mut self, revision: u64, cause: Cause, id: GrantId, ending: Ending) {
        if let Some(grant) = self.tree.get(id) {
            self.count_live_under(grant.parent, -grant.live_weight().cast_signed());
        }
        self.stop(revision, cause, id, |grant| _ = grant.ending.get_or_insert(ending));
    }

    pub(super) fn remove_grant(&mut self, id: GrantId) {
        self.will_change(RowKey::Grant(id));
        self.will_change(RowKey::Usage(id));
        if self.meters.contains_key(&id) {
            self.will_change(RowKey::Meter(id));
            self.meters.remove(&id);
        }
        if let Some(gone) = self.tree.remove(id) {
            self.count_live_under(gone.parent, -gone.live_weight().cast_signed());
        }
    }

    /// Adds to the `live_below` of `parent`, and above it as far as a grant that has ended.
    fn count_live_under(&mut self, mut parent: Option<GrantId>, more: i64) {
        while let Some(id) = parent.take().filter(|_| more != 0) {
            self.will_change(RowKey::Grant(id));
            self.tree.edit(id, |grant| {
                grant.live_below = grant.live_below.saturating_add_signed(more);
                parent = grant.parent.filter(|_| grant.ending.is_none());
            });
        }
    }

    fn set_limits(
        &mut self,
        revision: u64,
        cause: Cause,
        id: GrantId,
        budget: Option<u64>,
        limits: Limits,
    ) {
        let was_metered = self.tree.is_metered(id);
        self.amend(revision, id, |grant| {
            if !grant.is_limited() {
                grant.metered_at = revision;
            }
            (grant.budget, grant.limits) = (budget, limits);
            grant.unattended &= limits.check_in.is_some();
        });
        if was_metered != self.tree.is_metered(id) && !cause.has_task {
            self.resend_below(revision, id);
        }
    }

    fn retire(&mut self, revision: u64, id: GrantId, stage: Stage) {
        self.close_accounts_of(id);
        self.amend(revision, id, |grant| grant.stage = stage);
        if stage == Stage::Erased {
            self.tree.erase_text(id);
        }
    }

    fn restore(&mut self, revision: u64, cause: Cause, history: u64) {
        self.meta.history = history;
        // It would lift the quarantine that begins here.
        let releases = self.tasks.values().filter(|it| it.plan.action == TaskAction::Release);
        for task in Vec::from_iter(releases.map(|it| it.revision)) {
            self.advance_task(revision, task, 0, true);
        }
        for gate in self.gates.keys().copied().collect::<Vec<_>>() {
            self.remove_gate(gate, false);
        }
        let exposed = self.tree.iter().filter(|grant| grant.ending.is_none());
        let exposed = exposed.filter(|grant| grant.is_current() || grant.is_staged());
        for id in exposed.map(|grant| grant.id).collect::<Vec<_>>() {
            self.stop(revision, cause, id, |grant| grant.quarantined = true);
        }
    }
}
