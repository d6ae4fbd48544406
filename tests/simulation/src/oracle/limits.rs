//! Holds rates, periods and check-ins to the manual, in true time.
//!
//! From the store it takes only when a check-in was committed, and the latest period that was opened.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use ledger::{AccountBatch, GrantId};

use super::model::{Grant, Rate, line};
use super::{GRANTS, Oracle, on_a_slow_clock};
use crate::world::{Micros, SECOND};

#[derive(Default)]
pub(super) struct Limits([Watch; GRANTS.len()]);

/// One grant's own limits.
#[derive(Default)]
struct Watch {
    /// The largest spend that was ever tried under it, which can stand in for the burst.
    largest_spend: u64,
    bucket: Bucket,
    periods: Periods,
    opened_at: Timestamp,
    check_in: CheckIn,
}

/// The order that set a limit, and the restore that it has been in force since.
type Term = (usize, usize);

#[derive(Default)]
struct Bucket {
    term: Term,
    /// In millionths of a token.
    debt: u64,
    at: Micros,
}

#[derive(Default)]
struct Periods {
    term: Term,
    /// In seconds, like the starts that `spent` is keyed by. A clock that is set back stays in this one.
    latest_opened: i64,
    spent: BTreeMap<i64, u64>,
}

#[derive(Default)]
struct CheckIn {
    stamp: Timestamp,
    batch: u64,
    counts_from: Micros,
    /// Whether the wall clock has made it look younger. Each server then counts from its first sight.
    looks_younger: bool,
    seen_by: BTreeSet<usize>,
}

impl Oracle {
    pub(crate) fn stored_meters(&mut self, now: Micros, wall: Timestamp, batch: &AccountBatch) {
        for (id, meter) in &batch.meters {
            let Watch { periods, opened_at, check_in, .. } = &mut self.limits.0[self.grant_ids[id]];
            *opened_at = meter.opened_at;
            periods.latest_opened = periods.latest_opened.max(opened_at.as_second());
            if let stamp = meter.checked_in_at
                && stamp != check_in.stamp
            {
                let (batch, looks_younger, seen_by) = (batch.number, wall < stamp, BTreeSet::new());
                *check_in = CheckIn { stamp, batch, counts_from: now, looks_younger, seen_by };
            }
        }
    }

    pub(crate) fn server_started(&mut self, server: usize) {
        self.limits.0.iter_mut().for_each(|it| _ = it.check_in.seen_by.remove(&server));
    }

    /// The server has acted on all that is in the store, up to that batch.
    pub(crate) fn server_saw(&mut self, now: Micros, server: usize, batch: u64) {
        for Watch { check_in, .. } in &mut self.limits.0 {
            if batch >= check_in.batch && check_in.seen_by.insert(server) && check_in.looks_younger
            {
                check_in.counts_from = now;
            }
        }
    }

    /// The wall clock, or the store, has gone back.
    pub(crate) fn limits_went_back(&mut self) {
        for Watch { periods, check_in, .. } in &mut self.limits.0 {
            check_in.looks_younger = true;
            // The control plane may never have known of these.
            periods.spent.retain(|start, _| *start <= periods.latest_opened);
        }
    }

    /// A backup has meters of its own.
    pub(crate) fn limits_restored(&mut self, opened_at: impl Fn(GrantId) -> Timestamp) {
        self.limits_went_back();
        for (id, index) in &self.grant_ids {
            let watch = &mut self.limits.0[*index];
            watch.opened_at = opened_at(*id);
            (watch.check_in.stamp, watch.check_in.batch) = (Timestamp::UNIX_EPOCH, 0);
        }
    }

    pub(crate) fn note_attempt_to_spend(&mut self, grant: usize, tokens: u64) {
        for level in line(grant) {
            let largest = &mut self.limits.0[level].largest_spend;
            *largest = tokens.max(*largest);
        }
    }

    /// Returns whether a rate applied, and whether a period did.
    pub(crate) fn judge_limits(
        &mut self,
        (now, wall): (Micros, Timestamp),
        knows: usize,
        grant: usize,
        tokens: u64,
    ) -> [bool; 2] {
        let mut applied = [false; 2];
        if tokens == 0 || self.is_on_old_copy() || !self.clones.is_empty() {
            return applied;
        }
        for level in line(grant) {
            let known = self
                .excuses(now, knows)
                .map(|it| it.grants[level].filter(|_| !it.is_settling(level)));
            let Some(known) = known.collect::<Option<Vec<_>>>() else { continue };
            let (first, watch) = (known[0], &mut self.limits.0[level]);
            if let Some(rate) = first.rate.filter(|_| known.iter().all(|it| it.rate == first.rate))
            {
                watch.spend_at_rate((rate.set_by, self.restored_at), rate, now, tokens);
                applied[0] = true;
            }
            if let Some(period) =
                first.period.filter(|_| known.iter().all(|it| it.period == first.period))
            {
                let budget = known.iter().map(|it| it.budget.unwrap() + it.top_ups).max().unwrap();
                let spent = watch.spend_in_period(
                    (period.set_by, self.restored_at),
                    period.seconds,
                    wall,
                    tokens,
                );
                assert!(
                    spent <= budget,
                    "grant {level} has spent {spent} of {budget} in one period"
                );
                applied[1] = true;
            }
        }
        applied
    }

    /// Call for each allow. `servers` says how many there are.
    pub(crate) fn judge_check_ins(&self, now: Micros, knows: usize, grant: usize, servers: usize) {
        for level in line(grant).filter(|_| !self.is_on_old_copy()) {
            let interval = |it: Option<Grant>| it.and_then(|it| it.check_in).unwrap_or(Micros::MAX);
            let interval =
                self.excuses(now, knows).map(|it| interval(it.grants[level])).max().unwrap();
            let CheckIn { counts_from, looks_younger, ref seen_by, .. } =
                self.limits.0[level].check_in;
            let held_at =
                interval.saturating_add(counts_from + on_a_slow_clock(self.longest_lease) + 1);
            let is_excused = now <= held_at || (looks_younger && seen_by.len() < servers);
            assert!(is_excused, "grant {level} missed a check-in, and was to be held by {held_at}");
        }
    }

    pub(super) fn judge_unattended(&self, level: usize, grant: Grant, at: Timestamp) {
        let interval = grant.check_in.expect("a grant with no check-in went unattended");
        let silence = at.duration_since(self.limits.0[level].check_in.stamp).as_micros();
        let is_due = silence >= interval.into() || self.wall_steady_since > 0;
        assert!(
            is_due || self.is_on_old_copy(),
            "grant {level} went unattended after {silence} µs"
        );
    }
}

impl Watch {
    fn spend_at_rate(&mut self, term: Term, rate: Rate, now: Micros, tokens: u64) {
        if self.bucket.term != term {
            self.bucket = Bucket { term, debt: 0, at: now };
        }
        let Bucket { debt, at, .. } = &mut self.bucket;
        let refill = (now - std::mem::replace(at, now)) * rate.per_second;
        *debt = debt.saturating_sub(refill) + tokens * SECOND;
        let burst = rate.burst.max(self.largest_spend);
        assert!(
            *debt <= burst * SECOND,
            "{rate:?} was passed by {} tokens",
            *debt / SECOND - burst
        );
    }

    /// Returns what has now been spent in that period.
    fn spend_in_period(&mut self, term: Term, seconds: i64, wall: Timestamp, tokens: u64) -> u64 {
        if self.periods.term != term {
            self.periods =
                Periods { term, latest_opened: self.opened_at.as_second(), ..Periods::default() };
        }
        let second = wall.as_second().max(self.periods.latest_opened);
        let spent = self.periods.spent.entry(second - second.rem_euclid(seconds)).or_default();
        *spent += tokens;
        *spent
    }
}
