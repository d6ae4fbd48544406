//! A trace of requests, in CSV: when each arrived, and how many tokens it read and wrote.

use std::path::Path;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use model::api::Problem;
use model::limits::{IMPORT_BYTES, IMPORT_ROWS};
use serde::{Deserialize, Serialize};

use super::columns::{letters, trim};
use super::numbers::{self, Comma};
use super::table::{DELIMITERS, Record, early_records, no_header, records, unquote};
use super::{decode, in_row, invalid, quote, read_bytes, times};

const DATES: &[&str] = &["timestamp", "time"];
const SECONDS: &[&str] = &["seconds", "arrived_at"];
const PROMPT: &[&str] = &["context_tokens", "prompt_tokens", "input_tokens"];
const OUTPUT: &[&str] = &["generated_tokens", "completion_tokens", "output_tokens"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Request {
    /// Counted from the first request's.
    pub arrival: Duration,
    pub prompt: u64,
    pub output: u64,
}

/// The requests in the file at `path`, in the order of their arrival.
pub fn read(path: &Path) -> Result<Vec<Request>, Problem> {
    parse(&read_bytes(path, IMPORT_BYTES)?)
}

/// The requests in a file's contents, in the order of their arrival.
pub fn parse(bytes: &[u8]) -> Result<Vec<Request>, Problem> {
    IMPORT_BYTES.check("the file", bytes.len())?;
    let text = decode(bytes)?;
    let header = Header::find(&text)?;
    let mut rows = Vec::new();
    for record in records(&text, header.delimiter) {
        let record = record?;
        // Files that were joined repeat their header.
        if record.row > header.row && Header::of(&record, header.delimiter).is_none() {
            IMPORT_ROWS.check("the number of rows", rows.len() + 1)?;
            rows.push(header.read(&record).map_err(|fault| in_row(record.row, fault))?);
        }
    }
    rows.sort_by_key(|&(time, ..)| time);
    let &(first, ..) = rows.first().ok_or_else(|| invalid("the trace has no requests"))?;
    let request = |(time, prompt, output): (SignedDuration, _, _)| Request {
        arrival: time.saturating_sub(first).unsigned_abs(),
        prompt,
        output,
    };
    Ok(rows.into_iter().map(request).collect())
}

/// Where the three columns are. Any others are passed over.
struct Header {
    row: u64,
    width: usize,
    delimiter: u8,
    has_dates: bool,
    columns: [usize; 3],
}

impl Header {
    fn find(text: &str) -> Result<Self, Problem> {
        let with =
            |delimiter| early_records(text, delimiter).find_map(|it| Self::of(&it, delimiter));
        DELIMITERS.into_iter().find_map(with).ok_or_else(|| {
            no_header(
                text,
                "the trace has no header; save it as CSV in UTF-8, with one column each named \
                 timestamp (or seconds), prompt_tokens and output_tokens",
            )
        })
    }

    fn of(record: &Record, delimiter: u8) -> Option<Self> {
        let only = |names: &[&str]| {
            let is_named = |cell: &str| names.iter().any(|name| letters(name).eq(letters(cell)));
            let mut found = record.cells.iter().enumerate().filter(|(_, cell)| is_named(cell));
            found.next().filter(|_| found.next().is_none()).map(|(column, _)| column)
        };
        let dates = only(DATES);
        let columns = [dates.or_else(|| only(SECONDS))?, only(PROMPT)?, only(OUTPUT)?];
        let (row, width) = (record.row, record.cells.len());
        Some(Self { row, width, delimiter, has_dates: dates.is_some(), columns })
    }

    fn read(&self, record: &Record) -> Result<(SignedDuration, u64, u64), String> {
        if record.cells.iter().skip(self.width).any(|cell| !trim(cell).is_empty()) {
            return Err("it has more cells than the header; put quotes around any that holds \
                        the separator"
                .to_owned());
        }
        let cell = |column| unquote(record.cells.get(column).unwrap_or_default()).map(trim);
        let [time, prompt, output] = self.columns.map(cell);
        let time = if self.has_dates { date(time?) } else { seconds(time?) }?;
        Ok((time, self.tokens(prompt?)?, self.tokens(output?)?))
    }

    fn tokens(&self, cell: &str) -> Result<u64, String> {
        let comma = if self.delimiter == b',' { Comma::Thousands } else { Comma::Unknown };
        let tokens = numbers::budget(cell, comma).ok().flatten();
        tokens.ok_or_else(|| {
            format!("{} is not clearly a number of tokens; write plain digits", quote(cell))
        })
    }
}

fn date(cell: &str) -> Result<SignedDuration, String> {
    let cure = "write it like 2027-01-31 12:00:00.25 or, if it counts seconds, \
                name its column \"seconds\"";
    let time = match times::time(cell) {
        Err(fault @ times::TimeFault::Ambiguous(_)) => Err(format!("{} {fault}", quote(cell)))?,
        time => time.ok().flatten().and_then(|time| time.parse::<Timestamp>().ok()),
    };
    time.map(Timestamp::as_duration)
        .ok_or_else(|| format!("{} is not a date and time; {cure}", quote(cell)))
}

fn seconds(cell: &str) -> Result<SignedDuration, String> {
    let time = cell.parse().ok().and_then(|it| SignedDuration::try_from_secs_f64(it).ok());
    time.ok_or_else(|| format!("{} is not a number of seconds; write it like 12.5", quote(cell)))
}
