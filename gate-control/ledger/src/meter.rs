//! Where a grant stands against its limits.
//!
//! A meter is overwritten through the journal of accounts, so it never grows the log. No entry edits
//! one, so a replay may apply a step's meters before that step's entries.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};

use super::{Grant, GrantId, Ledger, RowKey};

const SHOWN_AS_THROTTLED: SignedDuration = SignedDuration::from_secs(4);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Meter {
    /// A time within the budget's latest period, and what had been charged before that began.
    pub opened_at: Timestamp,
    pub charged_before: u64,
    /// The most that the rate's bucket lacked once `debt_after` tokens had been charged.
    pub debt: u64,
    pub debt_after: u64,
    pub checked_in_at: Timestamp,
    /// The spend that the budget has refused since it last served a waiter, or 0.
    pub refused: u64,
    /// Until then it is shown as throttled. No verdict rests on it.
    pub throttled_until: Timestamp,
    /// When it last became throttled, and exhausted. They are only shown.
    pub throttled_at: Timestamp,
    pub exhausted_at: Timestamp,
    /// The totals for which the log has this period's warning, and its exhaustion.
    pub warned_of: Option<u64>,
    pub exhausted_of: Option<u64>,
}

/// One grant's own budget, at some time.
#[derive(Clone, Copy, Debug)]
pub struct Balance {
    /// With this period's top-up.
    pub total: u64,
    /// Spent, or lost with a gate.
    pub used: u64,
    /// The most that one spend can get: the free tokens, and those that can be recalled.
    pub available: u64,
    /// What can be lent without recalling anything.
    pub free: u64,
    pub resets_at: Option<Timestamp>,
}

/// A limit that keeps a grant's requests from their tokens.
#[derive(Clone, Copy, Debug)]
pub enum Reached {
    Budget { balance: Balance, refused: u64 },
    Rate,
}

impl Meter {
    pub fn is_throttled(&self, now: Timestamp) -> bool {
        now < self.throttled_until && self.throttled_until.duration_since(now) <= SHOWN_AS_THROTTLED
    }

    pub fn note_refusal(&mut self, tokens: u64, now: Timestamp) {
        if self.refused == 0 && self.exhausted_of.is_none() {
            self.exhausted_at = now;
        }
        self.refused = tokens;
    }

    /// It changes only once in half of the time for which it is shown, since each change is stored.
    pub fn note_throttled(&mut self, now: Timestamp) {
        if !self.is_throttled(now) {
            self.throttled_at = now;
        }
        if !self.is_throttled(now) || !self.is_throttled(now + SHOWN_AS_THROTTLED / 2) {
            self.throttled_until = now + SHOWN_AS_THROTTLED;
        }
    }
}

impl Balance {
    pub fn remaining(self) -> u64 {
        self.total.saturating_sub(self.used)
    }

    pub fn has_used(self, percent: u8) -> bool {
        self.used > 0 && u128::from(self.used) * 100 >= u128::from(self.total) * u128::from(percent)
    }
}

impl Ledger {
    pub fn meter(&self, id: GrantId) -> Meter {
        self.meters.get(&id).copied().unwrap_or_default()
    }

    /// Every grant that has limits or has met its budget, and some that once did.
    pub fn metered_grants(&self) -> impl Iterator<Item = &Grant> {
        self.meters.keys().filter_map(|id| self.tree.get(*id))
    }

    /// Its meter, with a new period opened if one has begun. A clock that goes back opens none.
    pub fn meter_at(&self, grant: &Grant, now: Timestamp) -> Meter {
        let meter = self.meter(grant.id);
        if grant.limits.period.is_none_or(|period| now < period.end_after(meter.opened_at)) {
            return meter;
        }
        let (refused, warned_of, exhausted_of) = Default::default();
        let charged_before = grant.usage.charged();
        Meter { opened_at: now, charged_before, refused, warned_of, exhausted_of, ..meter }
    }

    /// Put it in the step's batch too.
    pub fn set_meter(&mut self, id: GrantId, meter: Meter) {
        self.will_change(RowKey::Meter(id));
        self.meters.insert(id, meter);
    }

    /// `None` unless it has a budget of its own.
    pub fn balance(&self, grant: &Grant, now: Timestamp) -> Option<Balance> {
        let (budget, usage) = (grant.budget?, grant.usage);
        let (total, used, resets_at) = match grant.limits.period {
            None => (budget, usage.spent.saturating_add(usage.unaccounted), None),
            Some(period) => {
                let meter = self.meter_at(grant, now);
                let end = period.end_after(meter.opened_at);
                let top_up = grant.limits.top_up.filter(|it| it.until == end);
                let used = usage.charged().saturating_sub(meter.charged_before);
                (budget + top_up.map_or(0, |it| it.tokens), used, Some(end))
            }
        };
        // What is out counts in the next period too, which has no top-up.
        let available = total.saturating_sub(used).min(budget);
        let free = available.saturating_sub(usage.lent);
        Some(Balance { total, used, available, free, resets_at })
    }

    /// Which of its own limits it has reached.
    pub fn reached(&self, grant: &Grant, now: Timestamp) -> Option<Reached> {
        if !grant.is_limited() {
            return None;
        }
        let meter @ Meter { refused, .. } = self.meter_at(grant, now);
        match self.balance(grant, now) {
            Some(balance) if balance.available < refused.max(1) => {
                Some(Reached::Budget { balance, refused })
            }
            _ => (grant.limits.rate.is_some() && meter.is_throttled(now)).then_some(Reached::Rate),
        }
    }

    /// When its key last checked in and how often it must, unless that no longer matters.
    pub fn awaited_check_in(&self, grant: &Grant) -> Option<(Timestamp, Duration)> {
        let is_awaited = grant.is_current() && grant.ending.is_none() && !grant.unattended;
        let interval = grant.limits.check_in.filter(|_| is_awaited)?;
        Some((self.meter(grant.id).checked_in_at, interval))
    }
}
