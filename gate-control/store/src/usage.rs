//! Tokens by period, grant and model. Hours older than a week become UTC days, which are kept for good.

use std::ops::Range;

use jiff::Timestamp;
use ledger::{GrantId, Ledger, Tokens, UsageKey};

const DAY_HOURS: u8 = 24;
const HOURLY_DAYS: i64 = 7;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UsageRow {
    /// Since the Unix epoch.
    pub start_hour: i64,
    /// 1 or 24.
    pub hours: u8,
    /// The grant whose key was used, and not those above it.
    pub grant: GrantId,
    /// Empty if the engine named none.
    pub model: String,
    pub tokens: Tokens,
}

/// Is shown each count of a span, with the hour at which its period starts, in no order. The same
/// hour, grant and model may come many times. The ledger is as of the same instant.
pub type UsageVisitor<'a> = &'a mut dyn FnMut(&Ledger, i64, GrantId, &str, Tokens);

/// What is left once a span's counts have been visited.
#[derive(Debug)]
pub struct UsageRead {
    /// As of the same instant.
    pub ledger: Ledger,
    /// The hours that were visited. They begin later than was asked if earlier ones were dropped.
    pub hours: Range<i64>,
}

impl UsageRead {
    /// The whole hours or days that cover a span.
    pub fn hours_covering(since: Timestamp, until: Timestamp, now: Timestamp) -> Range<i64> {
        let last = until.checked_sub(jiff::SignedDuration::from_nanos(1)).unwrap_or(until);
        let (first, last) = (UsageKey::hour_of(since), UsageKey::hour_of(last));
        let is_daily = |hour| hour < UsageRow::first_hour_kept(now);
        let start = if is_daily(first) { start_of_day(first) } else { first };
        start..if is_daily(last) { start_of_day(last) + i64::from(DAY_HOURS) } else { last + 1 }
    }

    /// Also visits what the ledger's replay has counted, which no snapshot has yet.
    pub fn finish(mut ledger: Ledger, hours: Range<i64>, visit: UsageVisitor<'_>) -> Self {
        let replayed = ledger.take_derived().usage.into_iter();
        for (key, tokens) in replayed.filter(|(key, _)| hours.contains(&key.hour)) {
            visit(&ledger, key.hour, key.grant, &key.model, tokens);
        }
        Self { ledger, hours }
    }
}

impl UsageRow {
    pub fn hourly((key, tokens): (UsageKey, Tokens)) -> Self {
        Self { start_hour: key.hour, hours: 1, grant: key.grant, model: key.model, tokens }
    }

    /// Hours before this one are due to be rolled up. It begins a day, so days are rolled up whole.
    pub fn first_hour_kept(now: Timestamp) -> i64 {
        start_of_day(UsageKey::hour_of(now)) - HOURLY_DAYS * i64::from(DAY_HOURS)
    }

    /// The same tokens, to be added to those of its day.
    pub fn into_day(self) -> Self {
        Self { start_hour: start_of_day(self.start_hour), hours: DAY_HOURS, ..self }
    }
}

fn start_of_day(hour: i64) -> i64 {
    hour - hour.rem_euclid(DAY_HOURS.into())
}
