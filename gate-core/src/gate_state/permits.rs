//! The link's view of open permits: their accounts, and what each stop did to them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use gate_protocol::{Instant, wire};

use super::account::Account;
use super::decode::{GrantRecord, Slice};
use super::grants::Stops;
use crate::error::LinkError;
use crate::permit_state::PermitState;
use crate::shared::Shared;
use crate::token_path::Cell;

/// Older stops keep the last count of open requests that was reported.
const TRACKED_STOPS: usize = 256;
const ACCOUNTS_PER_REPORT: usize = 4096;

#[derive(Debug)]
pub(super) struct Permits {
    shared: Arc<Shared>,
    /// Attached with tickets from ahead of this gate, with the model to test.
    unbound: Vec<(Arc<PermitState>, Option<String>)>,
    /// Counts are cumulative, so an account is kept until its grant is archived.
    accounts: BTreeMap<u64, Account>,
    /// The accounts that are not dormant.
    active: BTreeSet<u64>,
    /// Those of them that cannot wait for a heartbeat: metered, or with something new to report.
    urgent: BTreeSet<u64>,
    impacts: BTreeMap<u64, Impact>,
}

#[derive(Debug, Default)]
struct Impact {
    cut: u64,
    open: Vec<Arc<PermitState>>,
    reported: Option<wire::Impact>,
}

impl Permits {
    pub(super) fn new(shared: Arc<Shared>) -> Self {
        let (unbound, accounts, active, urgent, impacts) = Default::default();
        Self { shared, unbound, accounts, active, urgent, impacts }
    }

    /// Whether a budget is in use here.
    pub(super) fn is_metering(&self) -> bool {
        let mut urgent = self.urgent.iter().filter_map(|id| self.accounts.get(id));
        urgent.any(|account| account.cell.balance.is_metered())
    }

    /// Takes in new permits and serves waiters. Unmetered usage is gathered only with `all`.
    pub(super) fn maintain(&mut self, now: Instant, all: bool) {
        self.collect_new_permits(now);
        let mut answered = false;
        for id in if all { &self.active } else { &self.urgent } {
            if let Some(account) = self.accounts.get_mut(id)
                && (all || account.cell.balance.is_metered())
            {
                answered |= account.serve(0, now);
            }
        }
        if answered {
            self.shared.wake_waiters();
        }
    }

    /// Switches grants between counting and budgeted, where a record says so.
    pub(super) fn set_metering(&mut self, records: &[GrantRecord], now: Instant) {
        self.collect_new_permits(now);
        for record in records {
            let Some((cell, _)) = self.shared.grants.get(&record.id) else { continue };
            if record.key.is_none() {
                // Emptied, or a permit that arrives late would find tokens that no account explains.
                if let Some(mut account) = self.accounts.remove(&record.id) {
                    account.return_all(true);
                }
                self.active.remove(&record.id);
                self.urgent.remove(&record.id);
            } else if cell.balance.is_metered() != record.metered {
                let account = self.activate(&cell, now);
                account.return_all(record.metered);
                account.report_again();
            }
        }
    }

    pub(super) fn apply_slices(&mut self, slices: &[Slice], now: Instant) -> Result<(), LinkError> {
        let mut answered = false;
        for slice in slices {
            // Only a grant that has since been archived has no account.
            if let Some(account) = self.accounts.get_mut(&slice.grant) {
                self.active.insert(slice.grant);
                self.urgent.insert(slice.grant);
                answered |= account.apply(slice, now)?;
            }
        }
        if answered {
            self.shared.wake_waiters();
        }
        Ok(())
    }

    /// Notes which open permits each of these stops has cut.
    pub(super) fn count_cuts(&mut self, stops: &Stops, fleet_revision: u64, now: Instant) {
        self.collect_new_permits(now);
        let (mut cuts, shared) = (Vec::new(), Arc::clone(&self.shared));
        self.each_active(|account| {
            let reaching: Vec<_> = (account.cell.ancestors().enumerate())
                .filter_map(|(level, cell)| {
                    stops.grants.get(&cell.id).filter(|stop| level == 0 || !stop.key_only)
                })
                .collect();
            if reaching.is_empty() && !stops.fleet {
                return;
            }
            let revisions = reaching.iter().map(|stop| stop.revision);
            let revisions: BTreeSet<_> =
                revisions.chain(stops.fleet.then_some(fleet_revision)).collect();
            for open in account
                .open_permits
                .iter_mut()
                .filter(|it| !it.ended && !it.permit.ended_without_stop())
            {
                open.ended = reaching.iter().any(|stop| stop.is_final);
                shared.counters.count_cut();
                cuts.extend(revisions.iter().map(|&revision| (revision, Arc::clone(&open.permit))));
            }
        });
        for (revision, permit) in cuts {
            let impact = self.impacts.entry(revision).or_default();
            impact.cut += 1;
            impact.open.push(permit);
        }
        while self.impacts.len() > TRACKED_STOPS {
            self.impacts.pop_first();
        }
    }

    /// The reports that are due.
    pub(super) fn reports(&mut self, with_usage: bool) -> Vec<wire::Report> {
        let mut totals = Vec::new();
        let due =
            Vec::from_iter(if with_usage { &self.active } else { &self.urgent }.iter().copied());
        for id in due {
            let Some(account) = self.accounts.get_mut(&id) else { continue };
            totals.extend(account.report(with_usage));
            let is_dormant = account.is_dormant();
            if is_dormant {
                self.active.remove(&id);
            }
            if is_dormant || !account.cell.balance.is_metered() {
                self.urgent.remove(&id);
            }
        }
        let mut reports: Vec<_> = (totals.chunks(ACCOUNTS_PER_REPORT))
            .map(|accounts| wire::Report { accounts: accounts.to_vec(), impacts: Vec::new() })
            .collect();

        let mut impacts = Vec::new();
        if with_usage {
            for (&revision, impact) in &mut self.impacts {
                impact.open.retain(|permit| !permit.is_closed());
                let current =
                    wire::Impact { revision, cut: impact.cut, open: impact.open.len() as u64 };
                if impact.reported.replace(current) != Some(current) {
                    impacts.push(current);
                }
            }
        }
        if !impacts.is_empty() {
            reports.push(wire::Report { accounts: Vec::new(), impacts });
        }
        reports
    }

    /// Anything sent on the last stream may have been lost.
    pub(super) fn report_again(&mut self) {
        self.active.extend(self.accounts.keys());
        self.urgent.clone_from(&self.active);
        self.accounts.values_mut().for_each(Account::report_again);
        self.impacts.values_mut().for_each(|impact| impact.reported = None);
    }

    pub(super) fn count_from_zero(&mut self) {
        self.accounts.values_mut().for_each(Account::count_from_zero);
        self.urgent.clone_from(&self.active);
        self.impacts.clear();
    }

    /// Empties every balance, so that the last report is exact.
    pub(super) fn close(&mut self, now: Instant) {
        self.collect_new_permits(now);
        self.each_active(|account| account.return_all(true));
    }

    /// Files new permits under their accounts, and binds those whose tickets the gate has reached.
    fn collect_new_permits(&mut self, now: Instant) {
        let unbound = std::mem::take(&mut self.unbound);
        // Only those already queued, so that a flood of admissions cannot hold the link here.
        let shared = Arc::clone(&self.shared);
        let queued = std::iter::from_fn(|| shared.new_permits.pop()).take(shared.new_permits.len());
        let mut bound = false;
        for (permit, model) in unbound.into_iter().chain(queued.map(|new| (new.permit, new.model)))
        {
            if permit.binding.get().is_none()
                && let Some(binding) = shared.resolve(&permit.ticket, model.as_deref())
            {
                bound |= permit.binding.set(binding).is_ok();
            }
            match permit.binding.get() {
                Some(Ok(cell)) => {
                    let superseded = |account: &Account| !Arc::ptr_eq(&account.cell, cell);
                    if cell.is_ended() && self.accounts.get(&cell.id).is_some_and(superseded) {
                        continue;
                    }
                    let account = self.activate(cell, now);
                    if !permit.ended_without_stop() {
                        account.add_permit(permit, now);
                    }
                }
                None if !permit.is_closed() => self.unbound.push((permit, model)),
                _ => {}
            }
        }
        if bound {
            shared.wake_waiters();
        }
    }

    /// The account of `cell`, which is watched from now until it is dormant again.
    fn activate(&mut self, cell: &Arc<Cell>, now: Instant) -> &mut Account {
        self.active.insert(cell.id);
        self.urgent.insert(cell.id);
        let account = self.accounts.entry(cell.id);
        let account = account.or_insert_with(|| Account::new(Arc::clone(cell), now));
        account.move_to(cell);
        account
    }

    fn each_active(&mut self, mut visit: impl FnMut(&mut Account)) {
        for id in &self.active {
            if let Some(account) = self.accounts.get_mut(id) {
                visit(account);
            }
        }
    }
}
