//! How often a budget comes back.

use std::fmt;

use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan};

use crate::problem::Result;

const DAY: u32 = 86_400;
/// The Unix epoch was a Thursday.
const FIRST_MONDAY: i64 = 4 * DAY as i64;

/// All are in UTC.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Period {
    Day,
    /// From Monday.
    Week,
    Month,
    /// Counted from the Unix epoch.
    Seconds(u32),
}

impl Period {
    /// `day`, `Weekly`, `per month` or `6h`.
    pub fn parse(text: &str) -> Result<Self> {
        const WANTED: &str = "day, week, month or a duration, such as 6h";
        let lower = text.trim().to_ascii_lowercase();
        let lead = ["per ", "every ", "each ", "/"].into_iter().find(|it| lower.starts_with(it));
        let rest = text.trim()[lead.map_or(0, str::len)..].trim_start();
        let word = rest.strip_prefix('1').unwrap_or(rest).trim_start().to_ascii_lowercase();
        Ok(match word.as_str() {
            "hourly" => Self::Seconds(3600),
            "daily" => Self::Day,
            "w" | "wk" | "week" | "weekly" => Self::Week,
            "mo" | "month" | "monthly" => Self::Month,
            _ => match super::whole_seconds("per", rest, WANTED)? {
                DAY => Self::Day,
                seconds => Self::Seconds(seconds),
            },
        })
    }

    /// The end of the period that holds that time.
    pub fn end_after(self, time: Timestamp) -> Timestamp {
        let next = |length: u32, first: i64| {
            let into = (time.as_second() - first).rem_euclid(length.into());
            Timestamp::from_second(time.as_second() - into + i64::from(length))
        };
        let end = match self {
            Self::Day => next(DAY, 0),
            Self::Week => next(7 * DAY, FIRST_MONDAY),
            Self::Seconds(length) => next(length, 0),
            Self::Month => (TimeZone::UTC.to_datetime(time).date().first_of_month())
                .checked_add(1.month())
                .and_then(|first| TimeZone::UTC.to_timestamp(first.into())),
        };
        end.unwrap_or(Timestamp::MAX)
    }

    /// At its longest.
    pub fn seconds(self) -> u32 {
        match self {
            Self::Day => DAY,
            Self::Week => 7 * DAY,
            Self::Month => 31 * DAY,
            Self::Seconds(length) => length,
        }
    }
}

impl fmt::Display for Period {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Day => f.write_str("day"),
            Self::Week => f.write_str("week"),
            Self::Month => f.write_str("month"),
            Self::Seconds(length) => {
                let (count, unit) = super::in_one_unit(length);
                write!(f, "{count}{unit}")
            }
        }
    }
}
