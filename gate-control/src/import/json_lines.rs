//! JSON Lines: one object for each grant, with the columns as its keys. A row is a line.

use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::Value;

use super::columns::{self, Column, trim};
use super::numbers::Comma;
use super::{Rows, in_row, quote};
use crate::api::types::{NewGrant, Problem};

pub(super) fn parse(text: &str, rows: &mut Rows) -> Result<(), Problem> {
    for (row, line) in (1..).zip(text.lines().map(trim)).filter(|(_, line)| !line.is_empty()) {
        rows.push(row, grant(line).map_err(|fault| in_row(row, fault))?)?;
    }
    Ok(())
}

fn grant(line: &str) -> Result<NewGrant, String> {
    // The parser's own message can quote the line, which can hold a key.
    let Entries(entries) = serde_json::from_str(line).map_err(|error| {
        format!(
            "it is not a JSON object, from column {} on; write one whole object on each line \
             (`jq -c '.[]'` converts an array)",
            error.column().max(1)
        )
    })?;
    let (mut grant, mut seen) = (NewGrant::default(), Vec::new());
    for (key, value) in entries {
        let column = Column::next(&key, &seen)?;
        seen.push(Some(column));
        match (column, value) {
            (_, Value::Null) => {}
            (Column::Models, Value::Array(models)) => {
                grant.models = scalars(&key, &models)?;
            }
            (Column::Labels, Value::Array(labels)) => {
                grant.labels = columns::labels(scalars(&key, &labels)?.iter().map(String::as_str))?;
            }
            (Column::Labels, Value::Object(labels)) => {
                let values = scalars(&key, labels.values())?;
                grant.labels = labels.keys().map(|key| trim(key).to_owned()).zip(values).collect();
            }
            (_, value) => column.fill(&mut grant, &scalar(&key, &value)?, Comma::Thousands)?,
        }
    }
    Ok(grant)
}

fn scalars<'a>(
    key: &str,
    values: impl IntoIterator<Item = &'a Value>,
) -> Result<Vec<String>, String> {
    values.into_iter().map(|value| scalar(key, value)).collect()
}

fn scalar(key: &str, value: &Value) -> Result<String, String> {
    match value {
        Value::String(text) => Ok(trim(text).to_owned()),
        Value::Number(_) | Value::Bool(_) => Ok(value.to_string()),
        _ => Err(format!("{} holds a list, an object or null where text belongs", quote(key))),
    }
}

/// An object's entries, repeats included, where a map would keep only the last.
struct Entries(Vec<(String, Value)>);

impl<'de> Deserialize<'de> for Entries {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Entries {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(entry) = map.next_entry()? {
            self.0.push(entry);
        }
        Ok(self)
    }
}
