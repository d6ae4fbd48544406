//! TOML: a table for each grant, such as `[grants."team/agent"]`, with the columns as its keys. A row
//! is the line on which that table begins.

use std::ops::Range;

use model::api::Problem;
use model::limits::DOCUMENT_BYTES;
use serde_json::Value;
use toml_edit::{Document, Item, TableLike};

use super::columns::{Column, letters};
use super::values::RowFromValues;
use super::{Rows, invalid, quote};

const SHAPE: &str = "write a table for each grant, such as [grants.\"team/agent\"]";

/// By its first line that is no comment.
pub(super) fn is_toml(text: &str) -> bool {
    let mut lines =
        text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
    lines.next().is_some_and(|line| {
        let is_key = |key: &str| key.trim().to_ascii_lowercase().starts_with("grants");
        (line.starts_with('[') && line.contains(']'))
            || line.split_once('=').is_some_and(|it| is_key(it.0))
    })
}

pub(super) fn parse(text: &str, rows: &mut Rows) -> Result<(), Problem> {
    DOCUMENT_BYTES.check("a file in TOML", text.len())?;
    let lines = Lines(text.match_indices('\n').map(|(at, _)| at).collect());
    // The parser's own message quotes the line, which can hold a key.
    let document = Document::parse(text).map_err(|it| lines.fault(it.span(), it.message()))?;
    for (section, item, span) in entries(document.as_table()) {
        let grants = item.as_table_like().filter(|_| letters(section).eq("grants".chars()));
        let grants = grants.ok_or_else(|| {
            lines.fault(span, format!("{} is not known here; {SHAPE}", quote(section)))
        })?;
        for (path, item, span) in entries(grants) {
            let fields = item.as_table_like();
            let fields = fields.ok_or_else(|| {
                lines.fault(span.clone(), format!("{} is no table; {SHAPE}", quote(path)))
            })?;
            let mut filled = RowFromValues::new(lines.of(span.clone()));
            filled.set("name", path.into()).map_err(|fault| lines.fault(span, fault))?;
            for (key, item, span) in entries(fields) {
                let outcome = match Column::named(key) {
                    None if item.is_table() => Err(format!(
                        "{} is not a key of a grant; for a child, write [grants.\"{path}/{key}\"]",
                        quote(key)
                    )),
                    _ => filled.set(key, json(item)),
                };
                outcome.map_err(|fault| lines.fault(span, fault))?;
            }
            rows.push(filled.row)?;
        }
    }
    Ok(())
}

/// Where each line ends.
struct Lines(Vec<usize>);

impl Lines {
    fn of(&self, span: Option<Range<usize>>) -> u64 {
        self.0.partition_point(|end| Some(*end) < span.as_ref().map(|it| it.start)) as u64 + 1
    }

    fn fault(&self, span: Option<Range<usize>>, message: impl std::fmt::Display) -> Problem {
        invalid(format!("line {}: {message}", self.of(span)))
    }
}

fn entries(table: &dyn TableLike) -> impl Iterator<Item = (&str, &Item, Option<Range<usize>>)> {
    table.iter().map(|(key, item)| (key, item, table.key(key).and_then(|it| it.span())))
}

fn json(item: &Item) -> Value {
    match (item.as_table_like(), item.as_value()) {
        (Some(table), _) => table.iter().map(|(key, item)| (key, json(item))).collect(),
        (_, Some(toml_edit::Value::String(text))) => text.value().as_str().into(),
        (_, Some(toml_edit::Value::Array(items))) => {
            items.iter().map(|it| json(&Item::Value(it.clone()))).collect()
        }
        (_, Some(toml_edit::Value::Integer(number))) => (*number.value()).into(),
        (_, Some(toml_edit::Value::Float(number))) => number.value().to_string().into(),
        (_, Some(toml_edit::Value::Boolean(flag))) => (*flag.value()).into(),
        (_, Some(toml_edit::Value::Datetime(time))) => time.value().to_string().into(),
        // A list of tables, which no key takes.
        _ => Value::Array(vec![Value::Null]),
    }
}
