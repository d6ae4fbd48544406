//! The token buckets of rates. Each lender keeps its own, on its own monotonic clock.
//!
//! A loan must fit in the burst beside the bucket's debt and all that is still out. A token joins the
//! debt only once it is known to be charged, which is after it was spent. So a late report, a restart
//! or another replica can only make a bucket emptier than it need be.

use std::collections::BTreeMap;
use std::time::Duration;

use gate_protocol::Instant;
use ledger::{Grant, GrantId, Ledger, Meter};
use model::spending::Rate;

/// A grant at its rate is lent about this much time's worth at once, since each loan costs a sync.
const LOAN_SPACING: Duration = Duration::from_millis(250);

/// Those of the grants that have spent lately. For any other, its meter says what it lacks.
#[derive(Debug, Default)]
pub(super) struct Buckets(BTreeMap<GrantId, Bucket>);

#[derive(Clone, Copy, Debug)]
pub(super) struct Bucket {
    rate: Rate,
    /// What it lacks, in tokens times the nanoseconds of the rate's unit. So refills are exact.
    debt: u128,
    /// The most that the grant has been seen to be charged. An attempt that is undone leaves this.
    charged: u64,
    at: Instant,
    /// When a loan was last made under it.
    lent_at: Instant,
    /// About how many accounts have wanted a slice of it at once, lately.
    sharers: u64,
}

impl Buckets {
    /// Those that lacked anything when the store was last written, so that they refill from now.
    pub(super) fn new(ledger: &Ledger, now: Instant) -> Self {
        let mut all = Self::default();
        for (grant, meter) in ledger.metered_grants().map(|it| (it, ledger.meter(it.id))) {
            if meter.debt > 0 || grant.usage.charged() > meter.debt_after {
                all.update(grant, meter, now);
            }
        }
        all
    }

    /// The grant's bucket as of now, if it has a rate.
    pub(super) fn update(&mut self, grant: &Grant, meter: Meter, now: Instant) -> Option<Bucket> {
        let rate = grant.limits.rate?;
        let stored = || Bucket::new(rate, meter.debt, meter.debt_after, now);
        let bucket = self.0.entry(grant.id).or_insert_with(stored);
        bucket.advance(grant.usage.charged(), now);
        if bucket.rate != rate {
            *bucket = Bucket::new(rate, bucket.debt(), bucket.charged, now);
        }
        Some(*bucket)
    }

    /// The same, but what is new fills the debt no further than the burst. Returns whether it would have.
    pub(super) fn update_without_overdraft(
        &mut self,
        grant: &Grant,
        meter: Meter,
        now: Instant,
    ) -> bool {
        let before = self.0.get(&grant.id).map_or(0, |bucket| bucket.debt);
        let bucket = self.update(grant, meter, now).and_then(|_| self.0.get_mut(&grant.id));
        bucket.is_some_and(|bucket| {
            let (debt, most) = (bucket.debt, before.max(scaled(bucket.rate, bucket.rate.burst)));
            bucket.debt = debt.min(most);
            debt > most
        })
    }

    pub(super) fn note_loan(&mut self, grant: GrantId, now: Instant) {
        self.0.entry(grant).and_modify(|bucket| bucket.lent_at = now);
    }

    /// Those that wait are kept from it by at least one more.
    pub(super) fn note_waiters(&mut self, grant: GrantId, waiters: u64) {
        self.0.entry(grant).and_modify(|bucket| bucket.sharers = bucket.sharers.max(waiters + 1));
    }

    /// Call every few seconds, so that loans grow again once a crowd has gone.
    pub(super) fn forget_sharers(&mut self, grant: GrantId) {
        self.0.entry(grant).and_modify(|bucket| bucket.sharers -= bucket.sharers / 4);
    }

    pub(super) fn remove(&mut self, grant: GrantId) {
        self.0.remove(&grant);
    }

    pub(super) fn grants_from(&self, first: GrantId) -> impl Iterator<Item = GrantId> {
        self.0.range(first..).map(|(grant, _)| *grant)
    }
}

impl Bucket {
    fn new(rate: Rate, debt: u64, charged: u64, at: Instant) -> Self {
        Self { rate, debt: scaled(rate, debt), charged, at, lent_at: at, sharers: 1 }
    }

    /// In whole tokens, rounded up.
    pub(super) fn debt(self) -> u64 {
        self.debt.div_ceil(scaled(self.rate, 1)).try_into().unwrap_or(u64::MAX)
    }

    pub(super) fn charged(self) -> u64 {
        self.charged
    }

    /// What can be lent, while `lent` tokens are out.
    pub(super) fn room(self, lent: u64) -> u64 {
        self.rate.burst.saturating_sub(self.debt()).saturating_sub(lent)
    }

    /// The smallest loan that is worth making.
    pub(super) fn step(self) -> u64 {
        let worth = u128::from(self.rate.tokens) * LOAN_SPACING.as_nanos() / scaled(self.rate, 1);
        u64::try_from(worth).unwrap_or(u64::MAX).min(self.even_share()).max(1)
    }

    /// The largest loan that leaves room for the others.
    pub(super) fn even_share(self) -> u64 {
        self.rate.burst / (2 * self.sharers)
    }

    /// How long until slices may be recalled. One that is taken back at once would go round unspent.
    pub(super) fn wait_to_recall(self) -> Duration {
        LOAN_SPACING.saturating_sub(self.at.since(self.lent_at))
    }

    /// The room that a waiter needs. One that needs more than the burst waits for a full bucket.
    pub(super) fn room_for(self, need: u64) -> u64 {
        need.max(self.step()).min(self.rate.burst)
    }

    /// How long until there is that room. `None` if only a recall can make it.
    pub(super) fn wait_for(self, room: u64, lent: u64) -> Option<Duration> {
        let allowed = scaled(self.rate, self.rate.burst.checked_sub(room.checked_add(lent)?)?);
        let nanos = self.debt.saturating_sub(allowed).div_ceil(self.rate.tokens.into());
        Some(Duration::from_nanos(nanos.try_into().unwrap_or(u64::MAX)))
    }

    fn advance(&mut self, charged: u64, now: Instant) {
        let refill = now.since(self.at).as_nanos().saturating_mul(self.rate.tokens.into());
        let fresh = scaled(self.rate, charged.saturating_sub(self.charged));
        self.debt = self.debt.saturating_sub(refill).saturating_add(fresh);
        (self.charged, self.at) = (self.charged.max(charged), self.at.max(now));
    }
}

fn scaled(rate: Rate, tokens: u64) -> u128 {
    u128::from(tokens) * Duration::from_secs(rate.seconds.into()).as_nanos()
}
