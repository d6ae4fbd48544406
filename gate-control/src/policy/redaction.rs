//! Takes declared secrets out of an action's arguments.

use serde_json::Value;

pub(crate) const REDACTED: &str = "[redacted]";

/// Hides the value of every key that a field names, at any depth and in any letter case. `a.b` names
/// the key `b` inside the key `a`, whatever lists lie between.
pub(crate) fn redact(value: &mut Value, fields: &[String]) {
    let suffixes = Vec::from_iter(fields.iter().map(|field| format!(".{}", field.to_lowercase())));
    if !suffixes.is_empty() {
        hide(value, &mut String::new(), &suffixes);
    }
}

fn hide(value: &mut Value, path: &mut String, suffixes: &[String]) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| hide(item, path, suffixes)),
        Value::Object(entries) => {
            let parent = path.len();
            for (key, value) in entries {
                path.extend([".", &key.to_lowercase()]);
                if suffixes.iter().any(|suffix| path.ends_with(suffix)) {
                    *value = REDACTED.into();
                } else {
                    hide(value, path, suffixes);
                }
                path.truncate(parent);
            }
        }
        _ => {}
    }
}
