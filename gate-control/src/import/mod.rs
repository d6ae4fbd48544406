//! Reads a file of grants, in CSV or JSON Lines, as people and spreadsheets save it.
//!
//! A cell that could mean two things is refused, never guessed: a misread limit is worse than a
//! message. The control plane checks what depends on its state, such as whether a parent exists.

mod columns;
mod json_lines;
mod numbers;
mod table;
mod times;
pub mod trace;

use std::collections::HashMap;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use crate::api::types::{Code, ImportRow, NewGrant, Problem};
use crate::limits::{IMPORT_BYTES, IMPORT_ROWS};

/// The rows of the file at `path`, parents first.
pub fn read(path: &Path) -> Result<Vec<ImportRow>, Problem> {
    parse(&read_bytes(path)?)
}

fn read_bytes(path: &Path) -> Result<Vec<u8>, Problem> {
    let unreadable = |error: io::Error| invalid(format!("cannot read {}: {error}", path.display()));
    let file = File::open(path).map_err(unreadable)?;
    IMPORT_BYTES.check("the file", file.metadata().map_err(unreadable)?.len())?;
    // A pipe has no length to check beforehand.
    let mut bytes = Vec::new();
    file.take(IMPORT_BYTES.max + 1).read_to_end(&mut bytes).map_err(unreadable)?;
    Ok(bytes)
}

/// The rows of a file's contents, parents first.
pub fn parse(bytes: &[u8]) -> Result<Vec<ImportRow>, Problem> {
    IMPORT_BYTES.check("the file", bytes.len())?;
    let text = decode(bytes)?;
    let mut rows = Rows::default();
    if text.trim_start().trim_start_matches('[').trim_start().starts_with('{') {
        json_lines::parse(&text, &mut rows)?;
    } else if !text.trim().is_empty() {
        table::parse(&text, &mut rows)?;
    }
    rows.finish()
}

/// Text whose lines all end in LF.
fn decode(bytes: &[u8]) -> Result<String, Problem> {
    let (text, encoding, malformed) = encoding_rs::UTF_8.decode(bytes);
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    if malformed {
        let before = text.split(char::REPLACEMENT_CHARACTER).next().unwrap_or_default();
        let (line, encoding) = (before.matches('\n').count() + 1, encoding.name());
        return Err(invalid(format!(
            "line {line} is not {encoding} text; save the file as UTF-8 \
             (in a spreadsheet, as \"CSV UTF-8\")"
        )));
    }
    Ok(text)
}

/// The rows so far, whichever format they came from.
#[derive(Default)]
struct Rows {
    rows: Vec<ImportRow>,
    by_path: HashMap<String, u64>,
}

impl Rows {
    fn push(&mut self, row: u64, grant: NewGrant) -> Result<(), Problem> {
        IMPORT_ROWS.check("the number of rows", self.rows.len() + 1)?;
        if grant.name.is_empty() {
            return Err(in_row(row, "the name is missing; fill it in, or delete the row"));
        }
        let path = path(&grant);
        if grant.owner.is_none() && !path.contains('/') {
            let cure = "give it one, or delete the row if it is not a grant";
            return Err(in_row(row, format!("{} has no owner or parent; {cure}", quote(&path))));
        }
        if let Some(first) = self.by_path.insert(path.clone(), row) {
            let cure = "rename or delete one of them";
            return Err(in_row(row, format!("{} is also in row {first}; {cure}", quote(&path))));
        }
        self.rows.push(ImportRow { row, grant });
        Ok(())
    }

    fn finish(mut self) -> Result<Vec<ImportRow>, Problem> {
        if self.rows.is_empty() {
            return Err(invalid("the file has no grants; it needs a header and a row for each"));
        }
        // The sort is stable, so grants of one depth keep the file's order.
        self.rows.sort_by_cached_key(|row| path(&row.grant).matches('/').count());
        Ok(self.rows)
    }
}

fn path(grant: &NewGrant) -> String {
    match &grant.parent {
        Some(parent) if !grant.name.contains('/') => format!("{parent}/{}", grant.name),
        _ => grant.name.clone(),
    }
}

fn invalid(message: impl Into<String>) -> Problem {
    Problem { code: Code::Invalid, message: message.into() }
}

fn in_row(row: u64, message: impl Display) -> Problem {
    invalid(format!("row {row}: {message}"))
}

/// The start of `value`: enough to find it, and less than a whole key in the wrong column.
fn quote(value: &str) -> String {
    match value.char_indices().nth(32) {
        Some((end, _)) => format!("\"{}…\"", &value[..end]),
        None => format!("\"{value}\""),
    }
}
