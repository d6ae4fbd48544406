//! Reads a file of grants, in CSV, JSON Lines or TOML, as people and spreadsheets save it.
//!
//! A cell that could mean two things is refused, never guessed: a misread limit is worse than a
//! message. The control plane checks what depends on its state, such as whether a parent exists.

mod columns;
mod json_lines;
mod lists;
pub mod litellm;
mod numbers;
mod table;
mod times;
mod toml;
pub mod trace;
mod values;

use std::collections::HashMap;
use std::fmt::Display;
use std::path::Path;

use model::api::{Code, ImportRow, Problem};
use model::import_size::ImportSize;
use model::limits::IMPORT_BYTES;
use model::text_file::{decode, read_bytes};

/// The rows of the file at `path`, parents first.
pub fn read(path: &Path) -> Result<Vec<ImportRow>, Problem> {
    parse(&read_bytes(path, IMPORT_BYTES)?)
}

/// The rows of a file's contents, parents first.
pub fn parse(bytes: &[u8]) -> Result<Vec<ImportRow>, Problem> {
    IMPORT_BYTES.check("the file", bytes.len())?;
    let text = decode(bytes)?;
    let mut rows = Rows::default();
    if json_lines::is_json(&text) {
        json_lines::parse(&text, &mut rows)?;
    } else if toml::is_toml(&text) {
        toml::parse(&text, &mut rows)?;
    } else if !text.trim().is_empty() {
        table::parse(&text, &mut rows)?;
    }
    rows.finish()
}

/// The rows so far, whichever format they came from.
#[derive(Default)]
struct Rows {
    rows: Vec<ImportRow>,
    by_path: HashMap<String, u64>,
    size: ImportSize,
}

impl Rows {
    fn push(&mut self, whole: ImportRow) -> Result<(), Problem> {
        let (row, grant) = (whole.row, &whole.grant);
        if grant.name.is_empty() {
            return Err(in_row(row, "the name is missing; fill it in, or delete the row"));
        }
        let path = grant.path();
        if grant.owner.is_none() && !path.contains('/') {
            let cure = "give it one, or delete the row if it is not a grant";
            return Err(in_row(row, format!("{} has no owner or parent; {cure}", quote(&path))));
        }
        if let Some(first) = self.by_path.insert(path.clone(), row) {
            let cure = "rename or delete one of them";
            return Err(in_row(row, format!("{} is also in row {first}; {cure}", quote(&path))));
        }
        self.size.add(&whole, serde_json::to_vec(&whole).map_or(0, |json| json.len()))?;
        self.rows.push(whole);
        Ok(())
    }

    fn finish(mut self) -> Result<Vec<ImportRow>, Problem> {
        if self.rows.is_empty() {
            return Err(invalid("the file has no grants; it needs a header and a row for each"));
        }
        // The sort is stable, so grants of one depth keep the file's order.
        self.rows.sort_by_cached_key(|row| row.grant.path().matches('/').count());
        Ok(self.rows)
    }
}

fn invalid(message: impl Into<String>) -> Problem {
    Code::Invalid.because(message)
}

fn in_row(row: u64, message: impl Display) -> Problem {
    invalid(message.to_string()).in_row(row)
}

/// The start of `value`: enough to find it, and less than a whole key in the wrong column.
fn quote(value: &str) -> String {
    match value.char_indices().nth(32) {
        Some((end, _)) => format!("\"{}…\"", &value[..end]),
        None => format!("\"{value}\""),
    }
}
