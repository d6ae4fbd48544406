//! A trace of requests, in CSV or JSON Lines: when each arrived, and how many tokens it read and wrote.

use std::path::Path;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use model::api::Problem;
use model::limits::{IMPORT_BYTES, TRACE_ROWS};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::columns::{letters, trim};
use super::numbers::{self, Comma};
use super::table::{DELIMITERS, Record, early_records, no_header, records, unquote};
use super::{decode, in_row, invalid, json_lines, quote, read_bytes, times};

const DATES: &[&str] = &["timestamp", "time"];
const SECONDS: &[&str] = &["seconds", "arrived_at"];
const PROMPT: &[&str] = &[
    "context_tokens",
    "prompt_tokens",
    "input_tokens",
    "input_length",
    "request_tokens",
    "num_prefill_tokens",
];
const OUTPUT: &[&str] = &[
    "generated_tokens",
    "completion_tokens",
    "output_tokens",
    "output_length",
    "response_tokens",
    "num_decode_tokens",
];
/// Public traces put a bare number under `timestamp`. The first of these columns to be there says in
/// which unit: it is Qwen Bailian's, BurstGPT's or Mooncake's.
const UNITS: [(&str, Duration); 3] =
    [("chat_id", SECOND), ("request_tokens", SECOND), ("input_length", Duration::from_millis(1))];
const SECOND: Duration = Duration::from_secs(1);

/// An arrival on any clock, and the tokens read and written.
type Row = (SignedDuration, u64, u64);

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
    let mut rows = Vec::new();
    let mut push = |number, row: Result<Row, String>| {
        TRACE_ROWS.check("the number of rows", rows.len() + 1)?;
        rows.push(row.map_err(|fault| in_row(number, fault))?);
        Result::<(), Problem>::Ok(())
    };
    if json_lines::is_json(&text) {
        for line in json_lines::objects(&text) {
            let (number, object) = line?;
            push(number, read_object(&object))?;
        }
    } else {
        let header = Header::find(&text)?;
        for record in records(&text, header.delimiter) {
            let record = record?;
            // Files that were joined repeat their header.
            if record.row > header.row && !header.is_repeated_by(&record) {
                push(record.row, header.read(&record))?;
            }
        }
    }
    rows.sort_by_key(|&(time, ..)| time);
    let &(first, ..) = rows.first().ok_or_else(|| invalid("the trace has no requests"))?;
    let request = |(time, prompt, output): Row| Request {
        arrival: time.saturating_sub(first).unsigned_abs(),
        prompt,
        output,
    };
    Ok(rows.into_iter().map(request).collect())
}

/// Where the three columns are. Any others are passed over.
struct Columns {
    places: [usize; 3],
    /// Of an arrival that is a bare number, if the names say.
    unit: Option<Duration>,
}

struct Header {
    row: u64,
    width: usize,
    delimiter: u8,
    columns: Columns,
}

impl Columns {
    fn among<'a>(names: impl Iterator<Item = &'a str>) -> Option<Self> {
        let names = Vec::from_iter(names);
        let only = |wanted: &[&str]| {
            let mut found = (0..names.len()).filter(|place| is_one_of(wanted, names[*place]));
            found.next().filter(|_| found.next().is_none())
        };
        let (arrival, unit) = match only(DATES) {
            Some(place) => (place, UNITS.iter().find(|it| only(&[it.0]).is_some()).map(|it| it.1)),
            None => (only(SECONDS)?, Some(SECOND)),
        };
        Some(Self { places: [arrival, only(PROMPT)?, only(OUTPUT)?], unit })
    }

    fn read(&self, [time, prompt, output]: [&str; 3], comma: Comma) -> Result<Row, String> {
        let time = match self.unit {
            Some(unit) => count(time, unit).or_else(|fault| date(time).or(Err(fault))),
            None => date(time),
        };
        Ok((time?, tokens(prompt, comma)?, tokens(output, comma)?))
    }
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
        let columns = Columns::among(record.cells.iter())?;
        Some(Self { row: record.row, width: record.cells.len(), delimiter, columns })
    }

    fn is_repeated_by(&self, record: &Record) -> bool {
        record.cells.get(self.columns.places[1]).is_some_and(|cell| is_one_of(PROMPT, cell))
    }

    fn read(&self, record: &Record) -> Result<Row, String> {
        if record.cells.iter().skip(self.width).any(|cell| !trim(cell).is_empty()) {
            return Err("it has more cells than the header; put quotes around any that holds \
                        the separator"
                .to_owned());
        }
        let cell = |column| unquote(record.cells.get(column).unwrap_or_default()).map(trim);
        let [time, prompt, output] = self.columns.places.map(cell);
        let comma = if self.delimiter == b',' { Comma::Thousands } else { Comma::Unknown };
        self.columns.read([time?, prompt?, output?], comma)
    }
}

fn read_object(object: &Map<String, Value>) -> Result<Row, String> {
    let columns = Columns::among(object.keys().map(String::as_str)).ok_or(
        "it needs one key each named timestamp (or seconds), input_length and output_length",
    )?;
    let entries = Vec::from_iter(object);
    let [time, prompt, output] =
        columns.places.map(|place| super::values::scalar(entries[place].0, entries[place].1));
    columns.read([&time?, &prompt?, &output?], Comma::Thousands)
}

fn is_one_of(names: &[&str], heading: &str) -> bool {
    names.iter().any(|name| letters(name).eq(letters(heading)))
}

fn tokens(cell: &str, comma: Comma) -> Result<u64, String> {
    let tokens = numbers::tokens(cell, comma).ok().flatten();
    tokens.ok_or_else(|| {
        format!("{} is not clearly a number of tokens; write plain digits", quote(cell))
    })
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

fn count(cell: &str, unit: Duration) -> Result<SignedDuration, String> {
    let seconds = cell.parse().map(|units: f64| units * unit.as_secs_f64());
    let time = seconds.ok().and_then(|it| SignedDuration::try_from_secs_f64(it).ok());
    let units = if unit == SECOND { "seconds" } else { "milliseconds" };
    time.ok_or_else(|| format!("{} is not a number of {units}; write it like 12.5", quote(cell)))
}
