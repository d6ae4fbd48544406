//! Takes declared secrets out of an action. Its work is in proportion to the action's size times the
//! number of fields.

mod field;
#[cfg(test)]
mod tests;
mod text;

use serde_json::{Map, Value};

use self::field::{Field, NAME_LABELS, are_a_pair, ends_with_label, fold};

pub const REDACTED: &str = "[redacted]";
/// In one object. Each of its keys is compared with each of these.
const MOST_PAIRS: usize = 64;

/// Hides what a field names, at any depth: the value of a key or of a name-value pair, and a plain
/// token in a string or a list of arguments.
pub fn redact(value: &mut Value, fields: &[String]) {
    if !fields.is_empty() {
        let fields = Vec::from_iter(fields.iter().map(|field| Field::new(field)));
        Redactor { fields, path: String::new() }.visit(value);
    }
}

struct Redactor {
    fields: Vec<Field>,
    /// The folded keys around the value being visited, each after a dot. Lists do not count.
    path: String,
}

impl Redactor {
    fn visit(&mut self, value: &mut Value) {
        match value {
            Value::String(text) => text::hide_tokens(text, &self.fields, &self.path),
            Value::Array(items) => {
                self.hide_arguments(items);
                items.iter_mut().for_each(|item| self.visit(item));
            }
            Value::Object(entries) => {
                let secret_names = self.keys_of_secret_names(entries);
                for (key, value) in entries {
                    if secret_names.iter().any(|name_key| are_a_pair(name_key, key)) {
                        *value = REDACTED.into();
                    } else {
                        self.visit_entry(key, value);
                    }
                }
            }
            _ => {}
        }
    }

    fn visit_entry(&mut self, key: &str, value: &mut Value) {
        self.under(key, |this| {
            if this.is_secret(key) { *value = REDACTED.into() } else { this.visit(value) }
        });
    }

    /// `name`, in `{"name": "Authorization", "value": …}`.
    fn keys_of_secret_names(&mut self, entries: &Map<String, Value>) -> Vec<String> {
        let labelled = entries.iter().filter(|(key, _)| ends_with_label(key, NAME_LABELS));
        let names = labelled.filter_map(|(key, name)| Some((key, name.as_str()?)));
        let secret = names.filter(|(_, name)| self.under(name, |this| this.is_secret(name)));
        secret.map(|(key, _)| key.clone()).take(MOST_PAIRS).collect()
    }

    /// As in `["--api-key", "…"]` and `["Authorization", "…"]`. The list may be a command.
    fn hide_arguments(&self, items: &mut [Value]) {
        let is_pair = items.len() == 2;
        for index in 1..items.len() {
            let (before, [item, ..]) = items.split_at_mut(index) else { continue };
            let mut before = before.iter().rev().map(|item| item.as_str().unwrap_or_default());
            let (name, previous) = (before.next().unwrap_or_default(), before.next());
            let is_named = |field: &Field| field.ends(name, field.is_inside(&self.path));
            if name.chars().all(field::is_in_name) && self.fields.iter().any(is_named) {
                let is_value = is_pair || text::is_option(name, previous.unwrap_or_default());
                match item {
                    Value::String(argument) => text::hide_leading_token(argument, is_value),
                    Value::Number(_) if is_value => *item = REDACTED.into(),
                    _ => {}
                }
            }
        }
    }

    /// For the key with which the path ends.
    fn is_secret(&self, key: &str) -> bool {
        self.fields.iter().any(|field| field.is_key(&self.path, key))
    }

    fn under<T>(&mut self, key: &str, work: impl FnOnce(&mut Self) -> T) -> T {
        let parent = self.path.len();
        self.path.push('.');
        self.path.extend(fold(key));
        let outcome = work(self);
        self.path.truncate(parent);
        outcome
    }
}
