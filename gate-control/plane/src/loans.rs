//! Decides one request for a slice, against every budget and rate at or above its grant.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;
use ledger::{Balance, Grant, GrantId};

use super::buckets::Bucket;
use super::lending::{AccountKey, LoanRequest};
use super::{Now, Plane};

/// A waiter that a bucket would keep for longer has other gates' slices recalled for it.
const LONGEST_WAIT_BESIDE_SLICES: Duration = Duration::from_secs(1);

pub(super) enum LoanDecision {
    Lend(u64),
    Exhausted {
        available: u64,
        resets_at: Option<Timestamp>,
    },
    /// Both keep it in the queue.
    Wait,
    Throttled,
    Ignore,
}

/// What the requests so far in one pass are waiting for.
#[derive(Default)]
pub(super) struct Queue {
    /// The grants whose budgets, and those whose rates, have a waiter. The latter count theirs.
    at_budget: BTreeSet<GrantId>,
    pub(super) at_rate: BTreeMap<GrantId, u64>,
    pub(super) to_recall: BTreeSet<GrantId>,
    pub(super) shortest_wait: Option<Duration>,
}

/// One ancestor's own limits.
struct Limit {
    grant: GrantId,
    lent: u64,
    budget: Option<(u64, Balance)>,
    bucket: Option<Bucket>,
}

impl Plane {
    pub(super) fn decide_loan(
        &mut self,
        (gate, grant): AccountKey,
        request: LoanRequest,
        confirmed_by_all: u64,
        queue: &mut Queue,
        now: Now,
    ) -> LoanDecision {
        let limits = self.limits_above(grant, now);
        if limits.is_empty()
            || self.ledger.state(grant).0.is_denied()
            || self.ledger.account(gate, grant).lent != request.lent
        {
            return LoanDecision::Ignore;
        }
        // Until every gate knows of a new limit, some may still be spending without asking.
        let settled = !self.ledger.is_metering(grant)
            && self.ledger.tree().ancestors(grant).all(|it| it.metered_at <= confirmed_by_all);
        if !settled || !self.ledger.is_enrolled(gate) {
            return LoanDecision::Wait;
        }
        if request.need > 0
            && let Some(refusal) = self
                .refuse(grant, &limits, request.need, now)
                .or_else(|| queue.join(&limits, request.need))
        {
            return refusal;
        }

        // No gate holds more than half of an even share, with one newcomer counted, so a limit's
        // end needs few recalls.
        let holding = self.ledger.account(gate, grant).outstanding();
        let others = self.ledger.holders_of(grant).filter(|holder| *holder != gate).count();
        let gates = self.ledger.leaseholders().take(others + 2).count().max(1) as u64;
        let share =
            |free: u64| (free.saturating_add(holding) / (2 * gates)).saturating_sub(holding);
        let of_budgets = limits.iter().filter_map(|it| Some(share(it.budget?.1.free)));
        let of_rates = limits.iter().filter_map(|it| {
            let bucket = it.bucket?;
            let (room, step) = (bucket.room(it.lent), bucket.step());
            let most = share(room).min(bucket.even_share().saturating_sub(holding));
            Some(if room < step { 0 } else { most.max(step) })
        });
        let is_queued = limits.iter().any(|it| queue.has_waiter_at(it.grant));
        match of_budgets.chain(of_rates).fold(request.want, u64::min) {
            tokens if request.need > 0 => LoanDecision::Lend(tokens.max(request.need)),
            // None is made for a trickle, unless that is all that was asked for.
            tokens if !is_queued && (tokens == request.want || tokens > holding / 4) => {
                LoanDecision::Lend(tokens)
            }
            _ => LoanDecision::Ignore,
        }
    }

    fn limits_above(&mut self, grant: GrantId, now: Now) -> Vec<Limit> {
        let limit = |it: &Grant| Limit {
            grant: it.id,
            lent: it.usage.lent,
            budget: it.budget.zip(self.ledger.balance(it, now.wall)),
            bucket: it
                .limits
                .rate
                .and_then(|_| self.buckets.update(it, self.ledger.meter(it.id), now.clock)),
        };
        self.ledger.tree().ancestors(grant).filter(|it| it.is_limited()).map(limit).collect()
    }

    /// Refuses a need that no recall could meet, and notes that in each budget that falls short.
    fn refuse(
        &mut self,
        asker: GrantId,
        limits: &[Limit],
        need: u64,
        now: Now,
    ) -> Option<LoanDecision> {
        let budgets = limits.iter().filter_map(|it| Some((it.grant, it.budget?)));
        let short = Vec::from_iter(budgets.filter(|(_, (_, balance))| balance.available < need));
        let available = short.iter().map(|(_, (_, balance))| balance.available).min()?;
        // A child's spend that is larger than a whole budget says nothing of how its siblings stand.
        for (grant, _) in
            short.iter().filter(|(grant, (budget, _))| *grant == asker || need <= *budget)
        {
            self.edit_meter(*grant, now.wall, |meter| meter.note_refusal(need, now.wall));
        }
        let resets = short.iter().map(|(_, (budget, it))| it.resets_at.filter(|_| need <= *budget));
        let resets_at = resets.collect::<Option<BTreeSet<_>>>().and_then(|mut all| all.pop_last());
        Some(LoanDecision::Exhausted { available, resets_at })
    }
}

impl Queue {
    fn has_waiter_at(&self, grant: GrantId) -> bool {
        self.at_budget.contains(&grant) || self.at_rate.contains_key(&grant)
    }

    /// Has a need wait if a limit lacks it, or if an earlier one waits under the same limit.
    fn join(&mut self, limits: &[Limit], need: u64) -> Option<LoanDecision> {
        // It holds up no other tree, and recalls nothing, while a rate would keep it in any case.
        if let Some(limit) = limits.iter().find(|it| self.at_rate.contains_key(&it.grant)) {
            self.at_rate.entry(limit.grant).and_modify(|waiters| *waiters += 1);
            return Some(LoanDecision::Throttled);
        }
        let short_of_rate = |it: &Limit| {
            let bucket = it.bucket.filter(|bucket| bucket.room(it.lent) < bucket.room_for(need))?;
            Some((
                it.grant,
                bucket.wait_for(bucket.room_for(need), it.lent),
                bucket.wait_to_recall(),
            ))
        };
        let waits = Vec::from_iter(limits.iter().filter_map(short_of_rate));
        for &(grant, mut wait, wait_to_recall) in &waits {
            self.at_rate.insert(grant, 1);
            if wait.is_none_or(|wait| wait > LONGEST_WAIT_BESIDE_SLICES) {
                match wait_to_recall.is_zero() {
                    true => _ = self.to_recall.insert(grant),
                    false => wait = Some(wait_to_recall),
                }
            }
            self.shortest_wait = self.shortest_wait.into_iter().chain(wait).min();
        }
        if !waits.is_empty() {
            return Some(LoanDecision::Throttled);
        }
        let short = limits.iter().filter(|it| it.budget.is_some_and(|(_, it)| it.free < need));
        self.at_budget.extend(short.clone().map(|it| it.grant));
        self.to_recall.extend(short.map(|it| it.grant));
        limits.iter().any(|it| self.at_budget.contains(&it.grant)).then_some(LoanDecision::Wait)
    }
}
