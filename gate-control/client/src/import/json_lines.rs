//! JSON Lines: one object for each grant, with the columns as its keys. A row is a line.

use model::api::{NewGrant, Problem};
use model::json;
use model::limits::IMPORT_ROW_BYTES;
use serde_json::{Map, Value};

use super::columns::{Column, trim};
use super::numbers::Comma;
use super::{Rows, in_row, lists, quote};

type Object = Map<String, Value>;

/// An array counts, so that it gets the message that says how to convert it.
pub(super) fn is_json(text: &str) -> bool {
    text.trim_start().trim_start_matches('[').trim_start().starts_with('{')
}

pub(super) fn parse(text: &str, rows: &mut Rows) -> Result<(), Problem> {
    for line in objects(text) {
        let (row, object) = line?;
        rows.push(row, grant(object).map_err(|fault| in_row(row, fault))?)?;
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

fn grant(entries: Object) -> Result<NewGrant, String> {
    let (mut grant, mut seen) = (NewGrant::default(), Vec::new());
    for (key, value) in entries {
        let column = Column::next(&key, &seen)?;
        seen.push(Some(column));
        match (column, value) {
            (_, Value::Null) => {}
            (Column::Models, Value::Array(models)) => {
                let models = models.iter().map(|model| scalar(&key, model));
                grant.models = lists::without_wildcard(models.collect::<Result<_, _>>()?);
            }
            (Column::Labels, Value::Array(pairs)) => {
                for pair in pairs {
                    lists::add_pair(&mut grant.labels, &scalar(&key, &pair)?)?;
                }
            }
            (Column::Labels, Value::Object(labels)) => {
                for (label, value) in labels {
                    lists::add_label(&mut grant.labels, &label, &scalar(&key, &value)?)?;
                }
            }
            (_, value) => column.fill(&mut grant, &scalar(&key, &value)?, Comma::Thousands)?,
        }
    }
    Ok(grant)
}

pub(super) fn scalar(key: &str, value: &Value) -> Result<String, String> {
    match value {
        Value::String(text) => Ok(trim(text).to_owned()),
        Value::Number(_) | Value::Bool(_) => Ok(value.to_string()),
        _ => Err(format!("{} holds a list, an object or null where text belongs", quote(key))),
    }
}

fn not_an_object(column: usize) -> String {
    format!(
        "it is not a JSON object, from column {column} on; write one whole object on each line \
         (`jq -c '.[]'` converts an array)"
    )
}
