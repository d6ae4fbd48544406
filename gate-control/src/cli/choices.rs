//! The API's enums as values of options, with what `--help` says of each.

use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use model::api::{ApprovalState, Role};

pub(super) fn roles() -> impl TypedValueParser<Value = Role> {
    let choices = [
        (Role::Admin, "Everything, including tokens, the policy, erasure and backups"),
        (Role::Operator, "Reads everything, and creates, changes and stops grants"),
        (Role::Approver, "Reads what a viewer does, and approves or rejects agents' actions"),
        (Role::Viewer, "Reads grants, gates, receipts, approvals and the audit trail"),
        (Role::Gate, "Connects a gate, and nothing else"),
        (
            Role::Observer,
            "Connects a gate that refuses nothing, and counts what it would have refused",
        ),
    ];
    one_of(choices, Role::as_str)
}

pub(super) fn approval_states() -> impl TypedValueParser<Value = ApprovalState> {
    use ApprovalState::{Approved, Expired, Failed, Pending, Rejected, Succeeded, Unknown, Void};
    let choices = [
        (Pending, "Waiting for a person"),
        (Approved, "By a person or by the policy, and not yet claimed"),
        (Rejected, "By a person"),
        (Expired, "Not decided, or not claimed, in time"),
        (Void, "Cancelled before it was claimed"),
        (Unknown, "Claimed, with no outcome: it may be under way, or may have happened"),
        (Succeeded, "Claimed, and reported as done"),
        (Failed, "Claimed, and reported as failed"),
    ];
    one_of(choices, ApprovalState::as_str)
}

fn one_of<T: Copy + Send + Sync + 'static, const N: usize>(
    choices: [(T, &'static str); N],
    name: fn(T) -> &'static str,
) -> impl TypedValueParser<Value = T> {
    let names = choices.map(|(value, help)| PossibleValue::new(name(value)).help(help));
    PossibleValuesParser::new(names).try_map(move |given| {
        let mut values = choices.iter().map(|(value, _)| *value);
        values.find(|value| name(*value) == given).ok_or("it is none of the choices")
    })
}
