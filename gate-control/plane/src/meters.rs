//! Keeps grants' meters: opens periods, stores what buckets lack, and logs what a budget has reached.

use std::collections::BTreeSet;
use std::time::Duration;

use gate_protocol::Instant;
use jiff::Timestamp;
use ledger::{Command, Event, Grant, GrantId, Meter, Reached};

use super::buckets::Bucket;
use super::{Now, Plane};

/// After a restart, a bucket may lack what it did this long before.
const DEBT_PERIOD: Duration = Duration::from_secs(5);
const DEBTS_PER_STEP: usize = 256;

#[derive(Clone, Debug)]
pub(super) struct Meters {
    /// Not yet in a batch.
    pub(super) changed: BTreeSet<GrantId>,
    /// No period that has a slice out ends before this.
    next_period_end: Timestamp,
    /// Where the round of all buckets goes on, and when.
    next_debt: (GrantId, Instant),
}

impl Meters {
    pub(super) fn new(now: Instant) -> Self {
        let next_debt = (GrantId::MIN, now + DEBT_PERIOD);
        Self { changed: BTreeSet::new(), next_period_end: Timestamp::MIN, next_debt }
    }
}

impl Plane {
    pub(super) fn set_meter(&mut self, grant: GrantId, meter: Meter) {
        if meter != self.ledger.meter(grant) {
            self.ledger.set_meter(grant, meter);
            self.meters.changed.insert(grant);
        }
    }

    /// Edits the meter of the current period.
    pub(super) fn edit_meter(
        &mut self,
        id: GrantId,
        now: Timestamp,
        edit: impl FnOnce(&mut Meter),
    ) {
        let Some(grant) = self.ledger.tree().get(id) else { return };
        let mut meter = self.ledger.meter_at(grant, now);
        edit(&mut meter);
        self.set_meter(id, meter);
    }

    /// Call before anything is charged, or what was spent in a new period would count in the last.
    pub(super) fn open_periods(&mut self, now: Timestamp) {
        if now >= self.meters.next_period_end {
            self.meters.next_period_end = Timestamp::MAX;
            for grant in BTreeSet::from_iter(self.ledger.slices().map(|(_, grant)| grant)) {
                self.open_periods_above(grant, now);
            }
        }
    }

    /// Call for each loan.
    pub(super) fn open_periods_above(&mut self, grant: GrantId, now: Timestamp) {
        let periodic = self.ledger.tree().ancestors(grant).filter(|it| it.limits.period.is_some());
        for above in Vec::from_iter(periodic.map(|it| it.id)) {
            self.edit_meter(above, now, |_| {});
        }
        self.watch_periods_above(grant);
    }

    /// Call when tokens may be out under a period that is not yet watched.
    pub(super) fn watch_periods_above(&mut self, grant: GrantId) {
        let end =
            |it: &Grant| Some(it.limits.period?.end_after(self.ledger.meter(it.id).opened_at));
        let ends = self.ledger.tree().ancestors(grant).filter_map(end);
        self.meters.next_period_end = ends.fold(self.meters.next_period_end, Timestamp::min);
    }

    /// Call when the grant has been charged, so that its buckets begin to refill.
    pub(super) fn note_charge(&mut self, grant: GrantId, now: Instant) {
        for above in self.ledger.tree().ancestors(grant).filter(|it| it.limits.rate.is_some()) {
            self.buckets.update(above, self.ledger.meter(above.id), now);
        }
    }

    /// The same for what an observer let through. It would have held the part that is over a rate, so
    /// that is no debt to be paid once gates enforce. Returns the grants whose rates it was over.
    pub(super) fn note_observed_charge(&mut self, grant: GrantId, now: Instant) -> Vec<GrantId> {
        let above = self.ledger.tree().ancestors(grant).filter(|it| it.limits.rate.is_some());
        let over = above
            .filter(|it| self.buckets.update_without_overdraft(it, self.ledger.meter(it.id), now));
        over.map(|it| it.id).collect()
    }

    pub(super) fn note_loan(&mut self, grant: GrantId, now: Instant) {
        self.ledger.tree().ancestors(grant).for_each(|it| self.buckets.note_loan(it.id, now));
    }

    pub(super) fn bucket(&mut self, grant: GrantId, now: Instant) -> Option<Bucket> {
        self.buckets.update(self.ledger.tree().get(grant)?, self.ledger.meter(grant), now)
    }

    /// The meters of the grants whose limits this command changes, if it is applied.
    pub(super) fn meters_for_edits(
        &mut self,
        command: &Command,
        now: Now,
    ) -> Vec<(GrantId, Meter)> {
        let grants = self.ledger.limits_edited_by(command).into_iter();
        grants.filter_map(|grant| self.meter_for_edit(grant, now)).collect()
    }

    /// The limits that it had go on, and those that are new count from now.
    fn meter_for_edit(&mut self, id: GrantId, now: Now) -> Option<(GrantId, Meter)> {
        let grant = self.ledger.tree().get(id)?;
        let (limits, charged) = (grant.limits, grant.usage.charged());
        let mut meter = Meter { refused: 0, ..self.ledger.meter_at(grant, now.wall) };
        if limits.period.is_none() {
            (meter.opened_at, meter.charged_before) = (now.wall, charged);
        }
        if limits.check_in.is_none() {
            meter.checked_in_at = now.wall;
        }
        // A bucket that is brought up to now refills at the old rate no further.
        if self.buckets.update(grant, meter, now.clock).is_none() {
            (meter.debt, meter.debt_after) = (0, charged);
        }
        Some((grant.id, meter))
    }

    /// Call for each change of limits, on whichever replica.
    pub(super) fn observe_limits(&mut self, grant: GrantId, now: Instant) {
        self.watch_periods_above(grant);
        if self.bucket(grant, now).is_none() {
            self.buckets.remove(grant);
        }
    }

    /// Once in each period, puts every bucket's debt in its meter, a share in each step.
    pub(super) fn store_debts(&mut self, now: Now) {
        let (first, due_at) = self.meters.next_debt;
        if now.clock < due_at {
            return;
        }
        let share = Vec::from_iter(self.buckets.grants_from(first).take(DEBTS_PER_STEP + 1));
        self.meters.next_debt = match share.get(DEBTS_PER_STEP).copied() {
            Some(next) => (next, due_at),
            None => (GrantId::MIN, now.clock + DEBT_PERIOD),
        };
        for grant in share.into_iter().take(DEBTS_PER_STEP) {
            self.buckets.forget_sharers(grant);
            let stored = self.ledger.meter(grant);
            let debt = self.bucket(grant, now.clock).map(|it| (it.debt(), it.charged()));
            match debt.filter(|debt| *debt != (0, stored.debt_after) || stored.debt > 0) {
                Some((debt, debt_after)) => {
                    self.set_meter(grant, Meter { debt, debt_after, ..stored })
                }
                None => self.buckets.remove(grant),
            }
        }
    }

    /// Logs the warnings and exhaustions that this step's readings and refusals have brought.
    pub(super) fn record_budget_alerts(&mut self, now: Now) {
        let tree = self.ledger.tree();
        let above = self.readings.iter().flat_map(|it| tree.ancestors(it.grant));
        let grants = above.chain(self.meters.changed.iter().filter_map(|id| tree.get(*id)));
        let budgets = BTreeSet::from_iter(grants.filter(|it| it.budget.is_some()).map(|it| it.id));
        let alerts =
            Vec::from_iter(budgets.into_iter().flat_map(|id| self.alerts_of(id, now.wall)));
        for alert in &alerts {
            match *alert {
                Event::BudgetLow { grant, budget, .. } => {
                    self.edit_meter(grant, now.wall, |it| it.warned_of = Some(budget))
                }
                Event::BudgetExhausted { grant, budget, .. } => {
                    self.edit_meter(grant, now.wall, |it| {
                        (it.exhausted_of, it.exhausted_at) = (Some(budget), now.wall)
                    })
                }
                _ => {}
            }
        }
        for chunk in alerts.chunks(self.ledger.bounds.chunk) {
            self.record(now, chunk.to_vec());
        }
    }

    fn alerts_of(&self, id: GrantId, now: Timestamp) -> Vec<Event> {
        let found = self.ledger.tree().get(id).filter(|_| !self.ledger.state(id).0.is_ended());
        let Some((it, balance)) = found.and_then(|it| Some((it, self.ledger.balance(it, now)?)))
        else {
            return Vec::new();
        };
        let (meter, budget, used, resets_at) =
            (self.ledger.meter_at(it, now), balance.total, balance.used, balance.resets_at);
        let is_low = balance.has_used(it.limits.warning_percent());
        // A spend that is larger than the whole budget says nothing of what is left.
        let is_exhausted = match self.ledger.reached(it, now) {
            Some(Reached::Budget { refused, .. }) => {
                used > 0 && (used >= budget || refused <= budget)
            }
            _ => false,
        };
        let low = (is_low && meter.warned_of != Some(budget)).then_some(Event::BudgetLow {
            grant: id,
            used,
            budget,
            resets_at,
        });
        let exhausted = (is_exhausted && meter.exhausted_of != Some(budget))
            .then_some(Event::BudgetExhausted { grant: id, used, budget, resets_at });
        low.into_iter().chain(exhausted).collect()
    }
}
