//! LiteLLM's keys or teams as records, whether its API gave them or its database did.

use model::api::Problem;
use model::limits::IMPORT_ROWS;
use serde_json::{Deserializer, Map, Value};

use crate::import::columns::{is_true, letters, trim};
use crate::import::numbers::{self, Comma};
use crate::import::table::{self, DELIMITERS};
use crate::import::{in_row, invalid, lists, quote};

/// One key or team, with only the fields that are set.
pub(super) struct Record {
    /// Its row in a table, or else its place in the file.
    pub(super) row: u64,
    fields: Map<String, Value>,
}

/// `id` is the field that each record has: `token` or `team_id`.
pub(super) fn records(text: &str, id: &str) -> Result<Vec<Record>, Problem> {
    let is_json = text.trim_start().starts_with(['{', '[']);
    let records = if is_json { from_json(text)? } else { from_table(text, id)? };
    IMPORT_ROWS.check("the number of rows", records.len())?;
    match records.iter().find(|it| it.text(id).is_none()) {
        Some(record) => Err(in_row(record.row, format!("it has no {id}; export every column"))),
        None => Ok(records),
    }
}

/// Any run of answers, such as the pages of `/key/list`.
fn from_json(text: &str) -> Result<Vec<Record>, Problem> {
    let (mut items, mut total) = (Vec::new(), 0);
    for answer in Deserializer::from_str(text).into_iter::<Value>() {
        // The parser's own message can quote a key.
        let mut answer = answer.map_err(|it| invalid(format!("line {} is not JSON", it.line())))?;
        total = ["total_count", "total"]
            .iter()
            .filter_map(|key| answer[key].as_u64())
            .fold(total, u64::max);
        let list = ["keys", "teams"].into_iter().find(|key| answer[key].is_array());
        match list
            .filter(|_| answer.get("team_id").is_none())
            .map_or(answer.clone(), |key| answer[key].take())
        {
            Value::Array(page) => items.extend(page),
            one => items.push(one),
        }
    }
    if total > items.len() as u64 {
        let message =
            format!("the file has {} of {total} records; add the other pages to it", items.len());
        return Err(invalid(message));
    }
    (1..).zip(items).map(|(row, item)| from_item(row, item)).collect()
}

fn from_item(row: u64, mut item: Value) -> Result<Record, Problem> {
    // `/key/info` and `/team/info` wrap it, and the first leaves its token outside.
    if let Some(wrapper) = ["info", "team_info"].into_iter().find(|key| item[key].is_object()) {
        let token = item["key"].take();
        item = item[wrapper].take();
        if item["token"].is_null() {
            item["token"] = token;
        }
    }
    match item {
        Value::Object(fields) => Ok(Record::new(row, fields)),
        _ => Err(in_row(row, "it is no object; ask /key/list with return_full_object=true")),
    }
}

fn from_table(text: &str, id: &str) -> Result<Vec<Record>, Problem> {
    let is_id = |heading: &str| letters(heading).eq(letters(id));
    let header = DELIMITERS.into_iter().rev().find_map(|delimiter| {
        let mut early = table::early_records(text, delimiter);
        Some((delimiter, early.find(|it| it.cells.iter().any(is_id))?))
    });
    let missing = || {
        table::no_header(
            text,
            &format!("no header has the column {id}; export the table as CSV, with its header"),
        )
    };
    let (delimiter, header) = header.ok_or_else(missing)?;
    let name = |heading: &str| trim(heading).to_ascii_lowercase().replace([' ', '-'], "_");
    let mut records = Vec::new();
    for record in table::records(text, delimiter) {
        let record = record?;
        if record.row <= header.row || record.cells == header.cells {
            continue;
        }
        if record.cells.iter().skip(header.cells.len()).any(|cell| !trim(cell).is_empty()) {
            return Err(in_row(
                record.row,
                "it has more cells than the header; put quotes around any that holds the separator",
            ));
        }
        let cells = record.cells.iter().map(table::unquote).collect::<Result<Vec<_>, _>>();
        let cells =
            cells.map_err(|fault| in_row(record.row, fault))?.into_iter().map(|it| trim(it).into());
        records.push(Record::new(record.row, header.cells.iter().map(name).zip(cells).collect()));
    }
    Ok(records)
}

impl Record {
    fn new(row: u64, mut fields: Map<String, Value>) -> Self {
        fields.retain(|_, value| match value {
            Value::Null => false,
            Value::String(text) => {
                !["", "{}", "[]", "null", "\\n"].iter().any(|it| text.eq_ignore_ascii_case(it))
            }
            Value::Array(items) => !items.is_empty(),
            Value::Object(entries) => !entries.is_empty(),
            Value::Bool(_) | Value::Number(_) => true,
        });
        Self { row, fields }
    }

    pub(super) fn fields(&self) -> impl Iterator<Item = &str> {
        self.fields.keys().map(String::as_str)
    }

    pub(super) fn text(&self, field: &str) -> Option<String> {
        self.fields.get(field).map(|it| it.as_str().map_or_else(|| it.to_string(), str::to_owned))
    }

    pub(super) fn flag(&self, field: &str) -> Result<bool, String> {
        let parse =
            |text: String| is_true(&text).map_err(|it| format!("{field} {} {it}", quote(&text)));
        self.text(field).map_or(Ok(false), parse)
    }

    pub(super) fn tokens(&self, field: &str) -> Result<Option<u64>, String> {
        let parse = |text: String| {
            numbers::tokens(&text, Comma::Unknown)
                .map_err(|it| format!("{field} {} {it}", quote(&text)))
        };
        self.text(field).map_or(Ok(None), parse)
    }

    pub(super) fn models(&self) -> Result<Vec<String>, String> {
        match self.fields.get("models") {
            None => Ok(Vec::new()),
            Some(Value::String(cell)) => lists::models(cell),
            Some(list) => serde_json::from_value(list.clone())
                .map_err(|_| "models is no list of names".to_owned()),
        }
    }
}
