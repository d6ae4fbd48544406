//! Adds rules to a policy's text, leaving its comments and layout as they were.

use toml_edit::{Array, DocumentMut, Item, Table, TableLike, Value};

use crate::Policy;
use crate::file::WILDCARDS;

/// The new text and its policy, or `None` if that would be refused.
pub(super) fn add_rules(text: &str, tool: &str, rules: &[String]) -> Option<(String, Policy)> {
    let mut document: DocumentMut = text.parse().ok()?;
    // An agent names its tools, and must not get a rule for a whole pattern that way.
    if tool.contains(WILDCARDS) {
        return None;
    }
    let inherited = section_in_force(&document, &Policy::parse(text).ok()?, tool);
    let mut parent = Table::new();
    parent.set_implicit(true);
    let tools = document.entry("tools").or_insert(Item::Table(parent)).as_table_like_mut()?;
    if !tools.contains_key(tool) {
        tools.insert(tool, Item::Table(inherited));
    }
    let section = tools.get_mut(tool)?;
    if section.get("tier").and_then(Item::as_str) != Some("conditional") {
        section["tier"] = toml_edit::value("conditional");
    }

    let mut conditions = match section.get("when").and_then(Item::as_value) {
        Some(Value::Array(conditions)) => conditions.clone(),
        only => Array::from_iter(only.map(|it| on_its_own_line(it.clone()))),
    };
    rules.iter().for_each(|when| conditions.push_formatted(on_its_own_line(when.into())));
    conditions.set_trailing_comma(true);
    if conditions.trailing().as_str().is_none_or(|trailing| !trailing.contains('\n')) {
        conditions.set_trailing("\n");
    }
    section["when"] = toml_edit::value(conditions);

    let text = document.to_string();
    Policy::parse(&text).ok().map(|policy| (text, policy))
}

/// What a new table must repeat, so that the tool keeps its terms and its conditions.
fn section_in_force(document: &DocumentMut, policy: &Policy, tool: &str) -> Table {
    let (name, _) = policy.section_for(tool);
    let section = match name {
        Some(name) => document.get("tools").and_then(|tools| tools.get(name)),
        None => document.get("defaults"),
    };
    let entries = section.and_then(Item::as_table_like).into_iter().flat_map(TableLike::iter);
    let needed = entries.filter(|(key, _)| name.is_some() || *key == "when");
    needed.map(|(key, value)| (key, value.clone())).collect()
}

fn on_its_own_line(value: Value) -> Value {
    value.decorated("\n  ", "")
}
