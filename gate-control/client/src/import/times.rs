//! Dates and durations as people write them, rewritten as the API takes them.

use jiff::Timestamp;
use jiff::civil::{Date, Time};
use model::time;

const DATE_FORMATS: [&str; 9] = [
    "%Y %m %d",
    "%d %m %Y",
    "%m %d %Y",
    "%d %b %Y",
    "%d %B %Y",
    "%b %d %Y",
    "%B %d %Y",
    "%A %d %B %Y",
    "%A %B %d %Y",
];
const CLOCK_FORMATS: [&str; 4] = ["%H:%M", "%H:%M:%S", "%I:%M%p", "%I:%M:%S%p"];

/// Continues a sentence that begins with the cell.
#[derive(Debug, thiserror::Error)]
pub(super) enum TimeFault {
    #[error("could be {0}")]
    Ambiguous(String),
    #[error(
        "is not a time; write a date with its whole year (2027-01-31), a timestamp \
         (2027-01-31T12:00:00Z) or a duration (7d), or leave it empty for none"
    )]
    NotATime,
}

/// `None` is never.
pub(super) fn time(cell: &str) -> Result<Option<String>, TimeFault> {
    let lower = cell.to_ascii_lowercase().replace(char::is_whitespace, " ");
    if matches!(lower.as_str(), "never" | "none") {
        return Ok(None);
    }
    // A duration stays one, since a review interval starts again at each renewal.
    if humantime::parse_duration(&lower).is_ok() {
        if cell.split(|c: char| !c.is_alphabetic()).any(|unit| unit == "M") {
            return Err(TimeFault::Ambiguous("minutes or months; write min or months".to_owned()));
        }
        return Ok(Some(lower));
    }
    let time = match absolute(cell) {
        Some(time) => time,
        None => spelt_out(&lower)?,
    };
    Ok(Some(time.to_string()))
}

fn absolute(text: &str) -> Option<Timestamp> {
    time::after(Timestamp::UNIX_EPOCH, "", text).ok()
}

fn spelt_out(text: &str) -> Result<Timestamp, TimeFault> {
    let text = text.strip_suffix("utc").or(text.strip_suffix("gmt")).unwrap_or(text);
    let clock_at = text.find(':').and_then(|colon| text[..colon].rfind([' ', 't']));
    let (day, clock) = clock_at.map_or((text, "00:00"), |at| (&text[..at], &text[at + 1..]));
    let (day, clock) = (date(day)?, clock.replace(' ', ""));
    let known = CLOCK_FORMATS.iter().find_map(|format| Time::strptime(format, &clock).ok());
    // Any other clock may still be ISO 8601's, with a fraction or an offset.
    let clock = known.map_or(clock, |clock| clock.to_string());
    absolute(&format!("{day}T{clock}")).ok_or(TimeFault::NotATime)
}

fn date(text: &str) -> Result<Date, TimeFault> {
    let words = text.split([' ', '/', '-', '.', ',']).filter(|word| !word.is_empty());
    let words: Vec<_> = words.map(without_ordinal).collect();
    // With two digits for a year, even the order of the parts is a guess.
    let has_year = words.iter().any(|word| word.len() == 4 && word.parse::<u16>().is_ok());
    let text = words.join(" ");
    let mut readings = (DATE_FORMATS.iter())
        .filter_map(|format| Date::strptime(format, &text).ok())
        .filter(|date| has_year && words.len() >= 3 && date.year() >= 1000);
    let first = readings.next().ok_or(TimeFault::NotATime)?;
    match readings.find(|other| *other != first) {
        Some(other) => {
            Err(TimeFault::Ambiguous(format!("{first} or {other}; write the one that it means")))
        }
        None => Ok(first),
    }
}

fn without_ordinal(word: &str) -> &str {
    let number = ["st", "nd", "rd", "th"].iter().find_map(|suffix| word.strip_suffix(suffix));
    number.filter(|number| number.parse::<u8>().is_ok()).unwrap_or(word)
}
