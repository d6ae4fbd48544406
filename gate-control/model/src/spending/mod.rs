//! Rates, periods, intervals and numbers of tokens, as people type them. A refusal names its option.

mod period;
mod rate;
#[cfg(test)]
mod tests;

use std::time::Duration;

pub use self::period::Period;
pub use self::rate::Rate;
use crate::limits::{self, BUDGET_TOKENS};
use crate::problem::{Code, Result, refuse};

/// Whether the text removes a limit.
pub fn is_off(text: &str) -> bool {
    ["none", "never", "off", "unlimited"].iter().any(|it| text.trim().eq_ignore_ascii_case(it))
}

/// `60000`, `60,000`, `60k` or `1.5M`.
pub fn tokens(option: &str, text: &str) -> Result<u64> {
    limits::FIELD_BYTES.check(option, text.len())?;
    let text = text.trim().to_ascii_lowercase();
    let (number, zeros) = [('k', 3), ('m', 6), ('b', 9)]
        .into_iter()
        .find_map(|(suffix, zeros)| Some((text.strip_suffix(suffix)?.trim_end(), zeros)))
        .unwrap_or((&text, 0));
    // So `1.000` is refused, which is one in some countries and a thousand in others.
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let groups = Vec::from_iter(whole.split([',', '_', ' ']));
    let digits = format!("{}{fraction:0<zeros$}", groups.concat());
    if whole.is_empty()
        || fraction.len() > zeros
        || groups[1..].iter().any(|group| group.len() != 3)
        || !digits.bytes().all(|byte| byte.is_ascii_digit())
    {
        refuse!(Invalid, "{option} needs a whole number of tokens, such as 60000 or 60k");
    }
    let tokens = digits.parse().ok().filter(|tokens| *tokens <= BUDGET_TOKENS.max);
    tokens.ok_or_else(|| BUDGET_TOKENS.exceeded(option))
}

/// The longest that a key may go without checking in.
pub fn check_in(text: &str) -> Result<Duration> {
    let interval = duration("check-in", text, "an interval, such as 30s or 5min")?;
    Ok(Duration::from_millis(crate::time::millis(interval)))
}

/// The share of a budget, in percent, whose use is worth a warning.
pub fn warn_at(text: &str) -> Result<u8> {
    let number = text.trim().trim_end_matches('%').trim_end();
    let whole = [".0", ".00", ",0", ",00"].into_iter().find_map(|zeros| number.strip_suffix(zeros));
    let percent = whole.unwrap_or(number).parse().ok();
    percent.filter(|it| (1..=100).contains(it)).ok_or_else(|| {
        Code::Invalid.because("warn-at needs a whole percentage from 1 to 100, such as 80%")
    })
}

/// A unit alone is one of it. `wanted` says what else to write.
fn duration(option: &str, text: &str, wanted: &str) -> Result<Duration> {
    limits::FIELD_BYTES.check(option, text.len())?;
    let lower = text.trim().to_ascii_lowercase();
    let one = if lower.starts_with(|it: char| it.is_ascii_alphabetic()) { "1" } else { "" };
    // Months and years have no one length, and `1M` may mean a month or a minute.
    let is_vague = lower.contains("mo") || lower.replace("day", "").contains('y');
    let is_vague = is_vague || (one.is_empty() && text.trim().ends_with('M'));
    let duration = match humantime::parse_duration(&format!("{one}{lower}")) {
        Ok(duration) if !is_vague => duration,
        Err(humantime::DurationError::NumberOverflow) => Duration::MAX,
        _ => refuse!(Invalid, "{option} needs {wanted}"),
    };
    if duration < Duration::from_secs(1) {
        refuse!(Invalid, "{option} needs a time of at least a second");
    }
    limits::PERIOD_SECONDS.check(option, duration.as_secs())?;
    Ok(duration)
}

fn whole_seconds(option: &str, text: &str, wanted: &str) -> Result<u32> {
    let duration = duration(option, text, wanted)?;
    let seconds = u32::try_from(duration.as_secs()).ok().filter(|_| duration.subsec_nanos() == 0);
    seconds.ok_or_else(|| Code::Invalid.because(format!("{option} needs whole seconds")))
}

/// In the largest unit that is exact, as [`whole_seconds`] reads it.
fn in_one_unit(seconds: u32) -> (u32, &'static str) {
    let units = [(86_400, "d"), (3600, "h"), (60, "min")];
    let unit = units.into_iter().find(|(length, _)| seconds.is_multiple_of(*length));
    unit.map_or((seconds, "s"), |(length, name)| (seconds / length, name))
}
