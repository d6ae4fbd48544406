//! Times as people type them: a duration, a date, or a timestamp. Without an offset, they are UTC.

use std::time::Duration;

use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};

use crate::problem::{Code, Problem};

/// `text` as a time, counting a duration forward from `now`.
pub fn after(now: Timestamp, field: &str, text: &str) -> Result<Timestamp, Problem> {
    parse(field, text, |duration| now.checked_add(duration).ok())
}

/// `text` as a time, counting a duration back from `now`.
pub fn before(now: Timestamp, field: &str, text: &str) -> Result<Timestamp, Problem> {
    parse(field, text, |duration| now.checked_sub(duration).ok())
}

pub fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}

fn parse(
    field: &str,
    text: &str,
    shift: impl Fn(SignedDuration) -> Option<Timestamp>,
) -> Result<Timestamp, Problem> {
    let text = text.trim();
    let duration = || shift(humantime::parse_duration(text).ok()?.try_into().ok()?);
    let utc = || TimeZone::UTC.to_timestamp(text.parse::<DateTime>().ok()?).ok();
    text.parse().ok().or_else(utc).or_else(duration).ok_or_else(|| {
        Code::Invalid.because(format!(
            "{field} is not a time; write a duration (2h, 7d), a date (2027-01-31) \
             or a timestamp (2027-01-31T12:00:00Z)"
        ))
    })
}
