//! The link's view of open permits: their accounts, and what each stop did to them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use gate_protocol::{Instant, wire};

use super::account::{Account, OpenPermit};
use super::agenda::{Agenda, NextVisit};
use super::decode::Slice;
use super::grants::{KnownGrant, PendingGrant, Stops};
use super::impacts::Impacts;
use super::observations::Observations;
use crate::Reason;
use crate::error::LinkError;
use crate::permit_state::PermitState;
use crate::shared::Shared;
use crate::token_path::Cell;

/// The control plane's limits on one report, less room for the message around it.
const ACCOUNTS_PER_REPORT: usize = 4096;
const BYTES_PER_REPORT: usize = 511 << 10;
/// That many fit, each with all its requests at their longest.
const IMPACTS_PER_REPORT: usize = 32;
/// An observer that is behind keeps up to this many ended requests, to report their usage.
const KEPT_UNBOUND: usize = 4096;

#[derive(Debug)]
pub(super) struct Permits {
    shared: Arc<Shared>,
    /// Attached with tickets from ahead of this gate.
    unbound: Vec<Arc<PermitState>>,
    /// Counts are cumulative, so an account is kept until the gate forgets its grant.
    accounts: BTreeMap<u64, Account>,
    agenda: Agenda,
    impacts: Impacts,
    are_impacts_due: bool,
    observations: Observations,
    /// Admitted just as their grants lost a model. They hold until they are tested.
    untested: Vec<(Arc<PermitState>, Arc<Cell>)>,
}

impl Permits {
    pub(super) fn new(shared: Arc<Shared>) -> Self {
        let (unbound, accounts, agenda, impacts, observations, untested) = Default::default();
        Self {
            shared,
            unbound,
            accounts,
            agenda,
            impacts,
            are_impacts_due: false,
            observations,
            untested,
        }
    }

    /// Whether a budget is in use here.
    pub(super) fn is_metering(&self) -> bool {
        self.agenda.is_metering()
    }

    /// Takes in new permits, and serves the accounts that are due.
    pub(super) fn maintain(&mut self, now: Instant) {
        self.collect_new_permits(now);
        let mut answered = !self.untested.is_empty();
        self.untested.drain(..).for_each(|(permit, cell)| _ = permit.is_cut_by_narrowing(&cell));
        for id in self.agenda.take_due(&self.shared.attention, now) {
            if let Some(account) = self.accounts.get_mut(&id) {
                answered |= account.serve(0, now);
                account.gather_usage_if_due();
                self.agenda.mark_served(id, account.is_metering(), account.next_visit());
            }
        }
        if answered {
            self.shared.wake_waiters();
        }
    }

    /// Has the next pass gather and report the spending of the accounts whose turn it is.
    pub(super) fn request_usage_in_turn(&mut self, now: Instant) {
        self.collect_new_permits(now);
        self.observations.gather(&self.shared.counters);
        let turn = self.agenda.next_turn();
        self.request_usage(turn);
    }

    /// The same, for all.
    pub(super) fn request_all_usage(&mut self, now: Instant) {
        self.collect_new_permits(now);
        self.request_usage(self.agenda.all_active());
    }

    /// Switches grants between counting and budgeted, where a record says so.
    pub(super) fn set_metering(&mut self, grants: &[PendingGrant], now: Instant) {
        self.collect_new_permits(now);
        for PendingGrant { record, known } in grants {
            if record.key.is_none() {
                self.remove_account(record.id);
                continue;
            }
            let Some(KnownGrant { cell, .. }) = known else { continue };
            if cell.balance.is_metered() == record.metered {
                continue;
            }
            // A grant that was never used here has nothing to report, and gets no account.
            if self.accounts.contains_key(&cell.id) || !cell.balance.switch_if_empty(record.metered)
            {
                let account = self.activate(cell, now);
                account.return_all(record.metered);
                account.report_again();
                self.agenda.mark_urgent(cell.id);
            }
        }
    }

    /// Drops the accounts of grants that a sync from scratch did not mention.
    pub(super) fn remove_unknown_accounts(&mut self) {
        let unknown = self.accounts.keys().filter(|id| self.shared.grants.get(id).is_none());
        Vec::from_iter(unknown.copied()).into_iter().for_each(|id| self.remove_account(id));
    }

    pub(super) fn apply_slices(&mut self, slices: &[Slice], now: Instant) -> Result<(), LinkError> {
        let mut answered = false;
        for slice in slices {
            // Only a grant that has since been forgotten has no account.
            if let Some(account) = self.accounts.get_mut(&slice.grant) {
                self.agenda.activate(&account.cell);
                self.agenda.mark_urgent(slice.grant);
                answered |= account.apply(slice, &self.shared.counters, now)?;
            }
        }
        if answered {
            self.shared.wake_waiters();
        }
        Ok(())
    }

    /// Notes which open permits each of these stops has cut, and has their accounts report in full.
    pub(super) fn count_cuts(&mut self, stops: &Stops, now: Instant) {
        self.collect_new_permits(now);
        let reached = if stops.fleet.is_some() || !stops.models.is_empty() {
            BTreeSet::from_iter(self.agenda.all_active())
        } else {
            let under = stops.grants.iter().flat_map(|(&top, stop)| {
                self.agenda.active_under(top).filter(move |&id| id == top || !stop.key_only)
            });
            under.collect()
        };
        for id in reached.iter().filter(|_| !self.shared.atomics.observes()) {
            let Some(account) = self.accounts.get_mut(id) else { continue };
            let reaching: Vec<_> = (account.cell.ancestors().enumerate())
                .filter_map(|(level, cell)| {
                    stops.grants.get(&cell.id).filter(|stop| level == 0 || !stop.key_only)
                })
                .collect();
            let revisions = reaching.iter().map(|stop| stop.revision);
            let revisions = BTreeSet::from_iter(revisions.chain(stops.fleet));
            let running = account.open_permits.iter_mut();
            for open in running.filter(|it| !it.ended && !it.permit.ended_without_stop()) {
                open.ended = reaching.iter().any(|stop| stop.is_final);
                let runs =
                    |model: &str| open.permit.model_names().any(|it| it.is_empty() || it == model);
                let of_models =
                    stops.models.iter().filter(|it| runs(&it.model)).map(|it| it.stopped_at);
                let mut new = Vec::from_iter(revisions.iter().copied().chain(of_models));
                new.retain(|at| open.note_cut(*at));
                if !new.is_empty() {
                    self.shared.counters.count_cut();
                }
                new.into_iter().for_each(|at| self.impacts.count_cut(at, &open.permit));
            }
        }
        self.request_usage(reached);
    }

    /// Tests the open permits of grants that have lost a model, and notes those that it cuts.
    pub(super) fn test_scopes(&mut self, narrowed: &[(u64, u64)], now: Instant) {
        self.collect_new_permits(now);
        for (id, revision) in narrowed {
            let Some(Account { cell, open_permits, .. }) = self.accounts.get(id) else { continue };
            for OpenPermit { permit, ended, .. } in open_permits {
                let is_running = !ended && !permit.is_closed() && !self.shared.atomics.observes();
                if permit.is_cut_by_narrowing(cell) && is_running {
                    self.shared.counters.count_cut();
                    self.impacts.count_cut(*revision, permit);
                }
            }
        }
        self.request_usage(narrowed.iter().map(|(id, _)| *id));
    }

    pub(super) fn report_observations(&mut self, now: Instant) -> Option<wire::Report> {
        self.observations.report(now).filter(|_| self.shared.atomics.observes())
    }

    /// The reports that are due.
    pub(super) fn reports(&mut self) -> Vec<wire::Report> {
        let mut totals = Vec::new();
        for id in self.agenda.take_served() {
            let Some(account) = self.accounts.get_mut(&id) else { continue };
            totals.extend(account.report());
            if account.is_dormant() {
                account.open_permits = Vec::new();
                self.agenda.deactivate(&account.cell);
            }
        }
        let mut reports = pack(totals);
        if std::mem::take(&mut self.are_impacts_due) {
            let report = |impacts: &[_]| wire::Report {
                impacts: impacts.to_vec(),
                ..wire::Report::default()
            };
            reports.extend(self.impacts.report().chunks(IMPACTS_PER_REPORT).map(report));
        }
        reports
    }

    /// Anything sent on the last stream may have been lost.
    pub(super) fn report_again(&mut self) {
        for account in self.accounts.values_mut() {
            self.agenda.activate(&account.cell);
            account.report_again();
        }
        self.impacts.report_again();
    }

    pub(super) fn count_from_zero(&mut self, now: Instant) {
        self.collect_new_permits(now);
        self.accounts.values_mut().for_each(Account::count_from_zero);
        self.impacts = Impacts::default();
    }

    /// Empties every balance, so that the last report is exact.
    pub(super) fn close(&mut self, now: Instant) {
        self.request_all_usage(now);
        for id in self.agenda.all_active() {
            if let Some(account) = self.accounts.get_mut(&id) {
                account.return_all(true);
                account.gather_usage_if_due();
                self.agenda.mark_served(id, false, NextVisit::InTurn);
            }
        }
    }

    fn request_usage(&mut self, grants: impl IntoIterator<Item = u64>) {
        for id in grants {
            if let Some(account) = self.accounts.get_mut(&id) {
                account.request_usage();
                self.agenda.mark_urgent(id);
            }
        }
        self.are_impacts_due = true;
    }

    /// Files new permits under their accounts, and binds those whose tickets the gate has reached.
    fn collect_new_permits(&mut self, now: Instant) {
        let unbound = std::mem::take(&mut self.unbound);
        // Only those already queued, so that a flood of admissions cannot hold the link here.
        let shared = Arc::clone(&self.shared);
        let queued = std::iter::from_fn(|| shared.new_permits.pop()).take(shared.new_permits.len());
        let queued = Vec::from_iter(queued);
        if shared.atomics.observes() {
            queued.iter().for_each(|permit| self.observations.add_permit(permit));
        }
        let mut bound = false;
        for permit in unbound.into_iter().chain(queued) {
            if permit.binding.get().is_none()
                && let Some(binding) = shared.resolve(&permit.ticket, permit.model())
            {
                permit.bind(binding);
                bound = true;
            }
            match permit.binding.get() {
                Some(Ok(cell)) => {
                    if permit.scope_refusal(cell) == Some(Reason::Stopping) {
                        self.untested.push((Arc::clone(&permit), Arc::clone(cell)));
                    }
                    self.file_permit(&Arc::clone(cell), permit, now);
                }
                None if !permit.is_closed() => self.unbound.push(permit),
                None if permit.has_unbound_charge() && self.unbound.len() < KEPT_UNBOUND => {
                    self.unbound.push(permit)
                }
                _ => {}
            }
        }
        if bound {
            shared.wake_waiters();
        }
    }

    fn file_permit(&mut self, cell: &Arc<Cell>, new: Arc<PermitState>, now: Instant) {
        if cell.is_ended() {
            match self.accounts.get_mut(&cell.id) {
                Some(account) if !Arc::ptr_eq(&account.cell, cell) => {
                    self.agenda.activate(&account.cell);
                    return account.add_superseded_permit(cell, new);
                }
                // Nothing would ever remove an account for a grant that is already forgotten.
                None if self.shared.grants.get(&cell.id).is_none() => return,
                _ => {}
            }
        }
        self.activate(cell, now).add_permit(new, now);
        if cell.balance.is_metered() {
            self.agenda.mark_urgent(cell.id);
        }
    }

    /// The account of `cell`, which is visited from now until it is dormant again.
    fn activate(&mut self, cell: &Arc<Cell>, now: Instant) -> &mut Account {
        let account = self.accounts.entry(cell.id);
        let account = account.or_insert_with(|| Account::new(Arc::clone(cell), now));
        if !Arc::ptr_eq(&account.cell, cell) {
            self.agenda.deactivate(&account.cell);
            account.move_to(cell);
            self.agenda.mark_urgent(cell.id);
        }
        self.agenda.activate(cell);
        account
    }

    fn remove_account(&mut self, grant: u64) {
        if let Some(mut account) = self.accounts.remove(&grant) {
            // Emptied, or a permit that arrives late would find tokens that no account explains.
            account.return_all(true);
            self.agenda.deactivate(&account.cell);
        }
    }
}

/// Fills as few reports as the limits allow.
fn pack(accounts: Vec<wire::Account>) -> Vec<wire::Report> {
    let (mut reports, mut room) = (Vec::<wire::Report>::new(), 0);
    for account in accounts {
        // With every number at its longest.
        let bytes = 80 + account.models.iter().map(|it| 28 + it.model.len()).sum::<usize>();
        match reports.last_mut() {
            Some(last) if bytes <= room && last.accounts.len() < ACCOUNTS_PER_REPORT => {
                last.accounts.push(account);
            }
            _ => {
                reports.push(wire::Report { accounts: vec![account], ..wire::Report::default() });
                room = BYTES_PER_REPORT;
            }
        }
        room -= bytes;
    }
    reports
}
