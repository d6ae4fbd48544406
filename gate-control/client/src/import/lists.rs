//! Models and labels in one cell, as people type them and as databases and scripts export them:
//! `a|b`, `{a,b}`, `["a", "b"]`, `('a',)`; `k=v`, `{"k": "v"}`, `"k"=>"v"`.

use model::api::Labels;

use super::columns::trim;
use super::quote;

const SEPARATORS: [char; 4] = [',', ';', '|', '\n'];
const BRACKETS: [(&str, &str); 4] = [("{", "}"), ("[", "]"), ("(", ")"), ("ARRAY[", "]")];

pub(super) fn models(cell: &str) -> Result<Vec<String>, String> {
    let mut cursor = Cursor::inside(cell);
    let mut models = Vec::new();
    while cursor.has_item() {
        let model = cursor.text(&[])?;
        cursor.end_item()?;
        if !model.is_quoted && model.text.contains(char::is_whitespace) {
            let cure = "write small|large for two, or [\"My Model\"] for one";
            return Err(format!("{} could be one model or several; {cure}", quote(model.text)));
        }
        models.push(model.text.to_owned());
    }
    if models.is_empty() {
        let cure = "name some, or leave the cell empty for all";
        return Err(format!("models {} could mean all or none; {cure}", quote(cell)));
    }
    Ok(without_wildcard(models))
}

/// `*` alone is every model that the grant can have, and so is an empty list.
pub(super) fn without_wildcard(models: Vec<String>) -> Vec<String> {
    if models == ["*"] { Vec::new() } else { models }
}

pub(super) fn labels(cell: &str) -> Result<Labels, String> {
    let mut cursor = Cursor::inside(cell);
    let mut labels = Labels::new();
    while cursor.has_item() {
        let item = cursor.rest.split(SEPARATORS).next().unwrap_or_default();
        let key = cursor.text(&['='])?;
        if cursor.skip("=>") || cursor.skip("=") || cursor.skip(":") {
            let value = cursor.text(&[])?;
            if !value.is_quoted && is_doubtful(value.text)
                || !key.is_quoted && is_doubtful(key.text)
            {
                return Err(not_a_label(item));
            }
            add_label(&mut labels, key.text, value.text)?;
        } else {
            add_pair(&mut labels, key.text)?;
        }
        cursor.end_item()?;
    }
    Ok(labels)
}

/// For `KEY=VALUE`, known to be one label.
pub(super) fn add_pair(labels: &mut Labels, pair: &str) -> Result<(), String> {
    let pair_of = pair.split_once('=').filter(|(_, value)| !holds_more_labels(trim(value)));
    let (key, value) = pair_of.ok_or_else(|| not_a_label(pair))?;
    add_label(labels, key, value)
}

pub(super) fn add_label(labels: &mut Labels, key: &str, value: &str) -> Result<(), String> {
    let (key, value) = (trim(key), trim(value));
    if key == "*" || value == "*" {
        return Err(format!("the label {} has a wildcard, which no selector expands", quote(key)));
    }
    match labels.insert(key.to_owned(), value.to_owned()) {
        Some(_) => Err(format!("the label {} appears twice; keep one value", quote(key))),
        None => Ok(()),
    }
}

/// Unquoted text that is part of a list, or stands for no value.
fn is_doubtful(text: &str) -> bool {
    let is_unpaired = |(open, close): &(&str, &str)| {
        text.starts_with(open)
            || text.matches(&open[open.len() - 1..]).count() != text.matches(close).count()
    };
    BRACKETS.iter().any(is_unpaired)
        || text.starts_with(['=', '“', '‘'])
        || matches!(text, "null" | "NULL" | "None")
        || holds_more_labels(text)
}

/// `a=1 b=2` and `a=1&b=2` must not become one label that no selector finds.
fn holds_more_labels(value: &str) -> bool {
    value.contains('=') && value.contains(|c: char| c.is_whitespace() || "&，；、".contains(c))
}

fn not_a_label(item: &str) -> String {
    format!("the label {} is not KEY=VALUE; write team=search; env=prod", quote(trim(item)))
}

struct Cursor<'a> {
    rest: &'a str,
}

struct Text<'a> {
    text: &'a str,
    is_quoted: bool,
}

impl<'a> Cursor<'a> {
    /// Inside the cell's brackets, if it has any.
    fn inside(cell: &'a str) -> Self {
        let inner = |(open, close): &(&str, &str)| cell.strip_prefix(open)?.strip_suffix(close);
        Self { rest: BRACKETS.iter().find_map(inner).unwrap_or(cell) }
    }

    fn has_item(&mut self) -> bool {
        self.rest =
            self.rest.trim_start_matches(|c: char| c.is_whitespace() || SEPARATORS.contains(&c));
        !trim(self.rest).is_empty()
    }

    /// What is in quotes, or else all up to a separator or one of `ends`.
    fn text(&mut self, ends: &[char]) -> Result<Text<'a>, String> {
        self.skip("");
        let Some(mark @ ('"' | '\'')) = self.rest.chars().next() else {
            let end = self.rest.find(|c| SEPARATORS.contains(&c) || ends.contains(&c));
            let text;
            (text, self.rest) = self.rest.split_at(end.unwrap_or(self.rest.len()));
            return Ok(Text { text: trim(text), is_quoted: false });
        };
        // Each kind of export has its own escapes.
        let Some((text, rest)) = self.rest[1..].split_once(mark).filter(|it| !it.0.contains('\\'))
        else {
            let cure = "close the quote, or use JSON Lines for text with escapes";
            return Err(format!("{} has an open quote or a backslash; {cure}", quote(self.rest)));
        };
        self.rest = rest;
        Ok(Text { text: trim(text), is_quoted: true })
    }

    fn end_item(&mut self) -> Result<(), String> {
        self.skip("");
        if self.rest.is_empty() || self.rest.starts_with(SEPARATORS) {
            return Ok(());
        }
        Err(format!("{} follows a closing quote; put a comma between items", quote(self.rest)))
    }

    /// Passes over spaces, and then over `mark` if it is there.
    fn skip(&mut self, mark: &str) -> bool {
        self.rest = self.rest.trim_start_matches(|c: char| c.is_whitespace() && c != '\n');
        self.rest.strip_prefix(mark).map(|rest| self.rest = rest).is_some()
    }
}
