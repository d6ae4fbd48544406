//! A row from a format whose values have types, as JSON's and TOML's do.

use model::api::ImportRow;
use serde_json::Value;

use super::columns::{Column, trim};
use super::numbers::Comma;
use super::{lists, quote};

pub(super) struct RowFromValues {
    pub(super) row: ImportRow,
    seen: Vec<Option<Column>>,
}

impl RowFromValues {
    pub(super) fn new(row: u64) -> Self {
        Self { row: ImportRow { row, ..ImportRow::default() }, seen: Vec::new() }
    }

    pub(super) fn set(&mut self, key: &str, value: Value) -> Result<(), String> {
        let (column, grant) = (Column::next(key, &self.seen)?, &mut self.row.grant);
        self.seen.push(Some(column));
        match (column, value) {
            (_, Value::Null) => {}
            (Column::Models, Value::Array(models)) => {
                let models = models.iter().map(|model| scalar(key, model));
                grant.models = lists::without_wildcard(models.collect::<Result<_, _>>()?);
                column.note_removal(&mut self.row);
            }
            (Column::Labels, Value::Array(pairs)) => {
                for pair in pairs {
                    lists::add_pair(&mut grant.labels, &scalar(key, &pair)?)?;
                }
            }
            (Column::Labels, Value::Object(labels)) => {
                for (label, value) in labels {
                    lists::add_label(&mut grant.labels, &label, &scalar(key, &value)?)?;
                }
            }
            (_, value) => column.fill(&mut self.row, &scalar(key, &value)?, Comma::Thousands)?,
        }
        Ok(())
    }
}

pub(super) fn scalar(key: &str, value: &Value) -> Result<String, String> {
    match value {
        Value::String(text) => Ok(trim(text).to_owned()),
        Value::Number(_) | Value::Bool(_) => Ok(value.to_string()),
        _ => Err(format!("{} holds a list, an object or null where text belongs", quote(key))),
    }
}
