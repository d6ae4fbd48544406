//! Finds the rejection of an action when what is redacted has changed since.
//!
//! The ledger finds a rejection by the digest of the redacted action, and that digest changes with
//! the redaction. So the action is also compared with each rejected one as it was stored.

use std::sync::Arc;

use ledger::{ApprovalText, Digest};
use model::api::ToolCall;
use policy::{Policy, REDACTED};
use serde_json::Value;

use super::binding::without_prose;

/// The fingerprint of the rejected action that differs from this one only in its prose, or in what
/// was hidden of it.
pub(super) fn find(
    rejected: &[Arc<ApprovalText>],
    policy: &Policy,
    action: &ToolCall,
) -> Option<Digest> {
    let requests = rejected.iter().filter_map(|text| text.request.as_ref());
    let found = requests.filter(|it| it.tool == action.tool).find(|it| {
        serde_json::from_str::<ToolCall>(&it.json).is_ok_and(|stored| {
            let stored = without_prose(policy, stored);
            stored.plan_version == action.plan_version && fits(&stored.arguments, &action.arguments)
        })
    });
    found.map(|it| it.fingerprints[0])
}

fn fits(stored: &Value, given: &Value) -> bool {
    match (stored, given) {
        (Value::String(stored), _) if stored == REDACTED => true,
        (Value::String(stored), Value::String(given)) => text_fits(stored, given),
        (Value::Number(stored), Value::Number(given)) if stored.is_f64() || given.is_f64() => {
            stored.as_f64() == given.as_f64()
        }
        (Value::Array(stored), Value::Array(given)) => {
            stored.len() == given.len() && stored.iter().zip(given).all(|(a, b)| fits(a, b))
        }
        (Value::Object(stored), Value::Object(given)) => {
            let has = |(key, value)| given.get::<String>(key).is_some_and(|it| fits(value, it));
            stored.len() == given.len() && stored.iter().all(has)
        }
        _ => stored == given,
    }
}

/// Within a text, what was hidden is part of one word.
fn text_fits(stored: &str, given: &str) -> bool {
    let word_fits = |(stored, given): (&str, &str)| match stored
        .split_once(REDACTED)
        .zip(stored.rsplit_once(REDACTED))
    {
        Some(((start, _), (_, end))) => {
            given.strip_prefix(start).is_some_and(|rest| rest.ends_with(end))
        }
        None => stored == given,
    };
    let words = |text| str::split_inclusive(text, char::is_whitespace);
    words(stored).count() == words(given).count() && words(stored).zip(words(given)).all(word_fits)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_what_was_hidden_may_differ() {
        let stored = json!({ "n": 1, "key": REDACTED, "run": ["curl -u a:[redacted] host"] });
        let given = |n: f64, run: &str| json!({ "n": n, "key": { "any": 1 }, "run": [run] });

        assert!(fits(&stored, &given(1.0, "curl -u a:secret host")));
        assert!(!fits(&stored, &given(2.0, "curl -u a:secret host")));
        for run in ["curl -u b:secret host", "curl -u a:secret other", "curl -u a:x -k host"] {
            assert!(!fits(&stored, &given(1.0, run)), "{run}");
        }
    }
}
