//! The replica's view of open permits: their accounts, and what each stop did to them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::account::Account;
use super::grants::Stops;
use super::update::{Record, Slice};
use crate::cache::{Cache, Slot};
use crate::clock::Instant;
use crate::error::LinkError;
use crate::protocol::wire;
use crate::token_path::Cell;

/// Older stops keep the last count of open requests that was reported.
const TRACKED_STOPS: usize = 256;
const ACCOUNTS_PER_REPORT: usize = 4096;

#[derive(Debug)]
pub(super) struct Permits {
    cache: Arc<Cache>,
    /// Attached with tickets from ahead of this gate, with the model to test.
    early: Vec<(Arc<Slot>, Option<String>)>,
    /// Counts are cumulative, so an account is kept until its grant is archived.
    accounts: BTreeMap<u64, Account>,
    /// The accounts that are not dormant.
    active: BTreeSet<u64>,
    /// Those of them that cannot wait for a heartbeat: metered, or with something new to say.
    pressing: BTreeSet<u64>,
    impacts: BTreeMap<u64, Impact>,
}

#[derive(Debug, Default)]
struct Impact {
    cut: u64,
    open: Vec<Arc<Slot>>,
    reported: Option<wire::Impact>,
}

impl Permits {
    pub(super) fn new(cache: Arc<Cache>) -> Self {
        let (early, accounts, active, pressing, impacts) = Default::default();
        Self { cache, early, accounts, active, pressing, impacts }
    }

    /// Whether a budget is in use here.
    pub(super) fn is_metering(&self) -> bool {
        let mut pressing = self.pressing.iter().filter_map(|id| self.accounts.get(id));
        pressing.any(|account| account.cell.balance.is_metered())
    }

    /// Takes in new permits and serves waiters. Unmetered usage is gathered only with `all`.
    pub(super) fn tend(&mut self, now: Instant, all: bool) {
        self.collect_arrivals(now);
        let mut answered = false;
        for id in if all { &self.active } else { &self.pressing } {
            if let Some(account) = self.accounts.get_mut(id)
                && (all || account.cell.balance.is_metered())
            {
                answered |= account.serve(0, now);
            }
        }
        if answered {
            self.cache.wake_waiters();
        }
    }

    /// Switches grants between counting and budgeted, where a record says so.
    pub(super) fn set_metering(&mut self, records: &[Record], now: Instant) {
        self.collect_arrivals(now);
        for record in records {
            let Some((cell, _)) = self.cache.grants.get(&record.id) else { continue };
            if record.key.is_none() {
                // Emptied, or a permit that arrives late would find tokens that no account explains.
                if let Some(mut account) = self.accounts.remove(&record.id) {
                    account.settle(true);
                }
                self.active.remove(&record.id);
                self.pressing.remove(&record.id);
            } else if cell.balance.is_metered() != record.metered {
                let account = self.activate(&cell, now);
                account.settle(record.metered);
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
                self.pressing.insert(slice.grant);
                answered |= account.apply(slice, now)?;
            }
        }
        if answered {
            self.cache.wake_waiters();
        }
        Ok(())
    }

    /// Notes which open permits each of these stops has cut.
    pub(super) fn count_cuts(&mut self, stops: &Stops, fleet_revision: u64, now: Instant) {
        self.collect_arrivals(now);
        let (mut cuts, cache) = (Vec::new(), Arc::clone(&self.cache));
        self.each_active(|account| {
            let reaching: Vec<_> = (account.cell.lineage().enumerate())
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
            for holder in
                account.holders.iter_mut().filter(|h| !h.ended && !h.slot.ended_by_itself())
            {
                holder.ended = reaching.iter().any(|stop| stop.is_final);
                if !revisions.is_empty() {
                    cache.counters.count_cut();
                }
                cuts.extend(revisions.iter().map(|&revision| (revision, Arc::clone(&holder.slot))));
            }
        });
        for (revision, slot) in cuts {
            let impact = self.impacts.entry(revision).or_default();
            impact.cut += 1;
            impact.open.push(slot);
        }
        while self.impacts.len() > TRACKED_STOPS {
            self.impacts.pop_first();
        }
    }

    /// What the control plane has yet to hear.
    pub(super) fn reports(&mut self, usage_too: bool) -> Vec<wire::Report> {
        let mut statements = Vec::new();
        let due =
            Vec::from_iter(if usage_too { &self.active } else { &self.pressing }.iter().copied());
        for id in due {
            let Some(account) = self.accounts.get_mut(&id) else { continue };
            statements.extend(account.report(usage_too));
            let is_dormant = account.is_dormant();
            if is_dormant {
                self.active.remove(&id);
            }
            if is_dormant || !account.cell.balance.is_metered() {
                self.pressing.remove(&id);
            }
        }
        let mut reports: Vec<_> = (statements.chunks(ACCOUNTS_PER_REPORT))
            .map(|accounts| wire::Report { accounts: accounts.to_vec(), impacts: Vec::new() })
            .collect();

        let mut impacts = Vec::new();
        if usage_too {
            for (&revision, impact) in &mut self.impacts {
                impact.open.retain(|slot| !slot.is_released());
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
        self.pressing.clone_from(&self.active);
        self.accounts.values_mut().for_each(Account::report_again);
        self.impacts.values_mut().for_each(|impact| impact.reported = None);
    }

    pub(super) fn count_from_zero(&mut self) {
        self.accounts.values_mut().for_each(Account::count_from_zero);
        self.pressing.clone_from(&self.active);
        self.impacts.clear();
    }

    /// Empties every balance, so that the last report is exact.
    pub(super) fn close(&mut self, now: Instant) {
        self.collect_arrivals(now);
        self.each_active(|account| account.settle(true));
    }

    /// Files new permits under their accounts, and binds those whose tickets the gate has reached.
    fn collect_arrivals(&mut self, now: Instant) {
        let early = std::mem::take(&mut self.early);
        // Only those already queued, so that a flood of admissions cannot hold the link here.
        let cache = Arc::clone(&self.cache);
        let queued = std::iter::from_fn(|| cache.arrivals.pop()).take(cache.arrivals.len());
        let mut bound = false;
        for (slot, model) in early.into_iter().chain(queued.map(|new| (new.slot, new.model))) {
            if slot.binding.get().is_none()
                && let Some(binding) = cache.resolve(&slot.ticket, model.as_deref())
            {
                bound |= slot.binding.set(binding).is_ok();
            }
            match slot.binding.get() {
                Some(Ok(cell)) => {
                    let superseded = |account: &Account| !Arc::ptr_eq(&account.cell, cell);
                    if cell.is_ended() && self.accounts.get(&cell.id).is_some_and(superseded) {
                        continue;
                    }
                    let account = self.activate(cell, now);
                    if !slot.ended_by_itself() {
                        account.hold(slot, now);
                    }
                }
                None if !slot.is_released() => self.early.push((slot, model)),
                _ => {}
            }
        }
        if bound {
            cache.wake_waiters();
        }
    }

    /// The account of `cell`, which is watched from now until it is dormant again.
    fn activate(&mut self, cell: &Arc<Cell>, now: Instant) -> &mut Account {
        self.active.insert(cell.id);
        self.pressing.insert(cell.id);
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
