//! Conditions that allow what was approved and nothing else: whole arguments, for the owner and in
//! the environment that they were approved for. JSON is CEL too, so values are written as JSON.

use std::collections::{BTreeMap, BTreeSet};

use model::api::Facts;
use model::limits::CONDITION_BYTES;
use serde_json::Value;

const OR: &str = " || ";

/// As few as the limit on a condition's length permits.
pub(super) fn conditions(approved: &[&Facts]) -> Vec<String> {
    let mut by_asker = BTreeMap::<String, Vec<&Facts>>::new();
    for facts in approved {
        let owner = Value::from(&*facts.grant.owner);
        let environment = Value::from_iter(facts.action.environment.clone());
        let asker = format!("grant.owner == {owner} && action.environment == {environment} && ");
        by_asker.entry(asker).or_default().push(facts);
    }
    let clauses = by_asker.iter().flat_map(|(asker, approved)| listings(asker, approved));
    join_within(clauses, OR, CONDITION_BYTES.count())
}

/// The same, for any owner in any environment.
pub(super) fn conditions_for_anyone(approved: &[&Facts]) -> Vec<String> {
    listings("", approved)
}

fn listings(prefix: &str, approved: &[&Facts]) -> Vec<String> {
    let listing = |values: &str| format!("{prefix}action.arguments in [{values}]");
    let values = BTreeSet::from_iter(approved.iter().map(|it| it.action.arguments.to_string()));
    let room = CONDITION_BYTES.count().saturating_sub(listing("").len());
    join_within(values, ", ", room).iter().map(|values| listing(values)).collect()
}

/// A part that is too long by itself stays whole.
fn join_within(parts: impl IntoIterator<Item = String>, by: &str, room: usize) -> Vec<String> {
    let mut joined = Vec::<String>::new();
    for part in parts {
        match joined.last_mut() {
            Some(last) if last.len() + by.len() + part.len() <= room => last.extend([by, &part]),
            _ => joined.push(part),
        }
    }
    joined
}
