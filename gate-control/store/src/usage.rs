//! Tokens by period, grant and model. Hours older than a week become UTC days, which are kept for good.

use jiff::Timestamp;
use ledger::{GrantId, Tokens, UsageKey};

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
