//! JSON Lines: one object for each grant, with the columns as its keys. A row is a line.

use model::api::Problem;
use model::json;
use model::limits::IMPORT_ROW_BYTES;
use serde_json::{Map, Value};

use super::columns::trim;
use super::values::RowFromValues;
use super::{Rows, in_row};

type Object = Map<String, Value>;

/// An array counts, so that it gets the message that says how to convert it.
pub(super) fn is_json(text: &str) -> bool {
    text.trim_start().trim_start_matches('[').trim_start().starts_with('{')
}

pub(super) fn parse(text: &str, rows: &mut Rows) -> Result<(), Problem> {
    for line in objects(text) {
        let (row, object) = line?;
        let mut filled = RowFromValues::new(row);
        for (key, value) in object {
            filled.set(&key, value).map_err(|fault| in_row(row, fault))?;
        }
        rows.push(filled.row)?;
    }
    Ok(())
}

/// Each line that has any text, with its number.
pub(super) fn objects(text: &str) -> impl Iterator<Item = Result<(u64, Object), Problem>> {
    let lines = (1..).zip(text.lines().map(trim)).filter(|(_, line)| !line.is_empty());
    lines.map(|(row, line)| {
        // However long it is.
        if line.starts_with('[') {
            return Err(in_row(row, not_an_object(1)));
        }
        IMPORT_ROW_BYTES.check("its length", line.len()).map_err(|it| it.in_row(row))?;
        Ok((row, object(line).map_err(|fault| in_row(row, fault))?))
    })
}

fn object(line: &str) -> Result<Object, String> {
    // The parser's own message can quote the line, which can hold a key.
    let entries =
        serde_json::from_str(line).map_err(|error| not_an_object(error.column().max(1)))?;
    json::check(line.as_bytes()).map_err(|error| error.to_string().replace("line 1 ", ""))?;
    Ok(entries)
}

fn not_an_object(column: usize) -> String {
    format!(
        "it is not a JSON object, from column {column} on; write one whole object on each line \
         (`jq -c '.[]'` converts an array)"
    )
}
