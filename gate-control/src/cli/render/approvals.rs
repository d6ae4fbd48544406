//! Approvals: the queue, one in full, and their figures.

use std::time::Duration;

use model::api::{Approval, ApprovalState, ApprovalStats, Cause, StoppedActions};
use serde_json::Value;

use super::layout::{fields, number, or_dash, paragraphs, table, time};
use super::text;

/// How much of an action's arguments a list shows.
const GLIMPSE_CHARACTERS: usize = 48;

pub(crate) fn approvals(approvals: &[Approval], state: Option<ApprovalState>) -> String {
    if approvals.is_empty() {
        return match state {
            Some(state) => format!("No request is {}. --all lists every state.", state.as_str()),
            None => "No requests.".to_owned(),
        };
    }
    let rows = approvals.iter().map(|it| {
        let mut arguments = it.action.arguments.to_string();
        if let Some((end, _)) = arguments.char_indices().nth(GLIMPSE_CHARACTERS) {
            arguments.replace_range(end.., "…");
        }
        [
            it.id.clone(),
            it.state.as_str().to_owned(),
            it.grant.clone(),
            or_dash(it.approver.clone()),
            time(it.requested_at),
            it.action.tool.clone(),
            arguments,
        ]
    });
    table(["ID", "STATE", "GRANT", "APPROVER", "ASKED", "TOOL", "ARGUMENTS"], rows)
}

pub(crate) fn approval(it: &Approval) -> String {
    let is_pending = it.state == ApprovalState::Pending;
    let backup = it.backup.as_ref().zip(it.escalates_at).map(|(backup, at)| {
        format!("{backup}, {} {}", if it.escalated { "since" } else { "from" }, time(at))
    });
    let decided = it.decided_by.as_ref().zip(it.decided_at);
    let summary = fields([
        ("Approval", Some(format!("{}: {}", it.id, it.state.as_str()))),
        ("Void", it.void_because.map(|cause| cause.explanation().to_owned())),
        ("Grant", Some(format!("{}, owned by {}", it.grant, it.owner))),
        ("Asked", Some(time(it.requested_at))),
        ("Policy", Some(format!("version {}: {}", it.policy_version, it.why))),
        ("Approver", is_pending.then(|| it.approver.clone().unwrap_or("any".to_owned()))),
        ("Reassigned", it.reassignment.as_ref().and_then(Cause::describe)),
        ("Grant is held", it.grant_hold.as_ref().map(|hold| hold.detail.clone())),
        ("Backup", backup.filter(|_| is_pending)),
        ("Deadline", it.deadline.filter(|_| is_pending).map(time)),
        ("Tokens", (is_pending && it.holds_tokens).then(|| "held until a decision".to_owned())),
        ("Repeat of", it.repeat_of.clone()),
        ("Decided", decided.map(|(by, at)| format!("by {by} at {}", time(at)))),
        ("Withdrawn", it.withdrawn_by.as_ref().map(|by| format!("by {by}"))),
        ("Reason", it.reason.clone()),
        ("Claim by", it.claim_by.map(time)),
        ("Claimed", it.claimed_at.map(time)),
        ("Outcome", it.detail.clone()),
    ]);
    let action = fields([
        ("Tool", Some(it.action.tool.clone())),
        ("Call", Some(it.action.call_id.clone())),
        ("Plan", it.action.plan_version.clone()),
        ("Effect", it.action.effect.clone()),
    ]);
    let environment = Value::from_iter(it.action.environment.clone());
    let warning = "It was claimed and has no outcome. It may have run: check before repeating it.";
    paragraphs([
        Some(summary),
        Some(action),
        Some(block("Arguments", &it.action.arguments)),
        Some(block("Environment", &environment)),
        (it.state == ApprovalState::Unknown).then(|| warning.to_owned()),
    ])
}

pub(crate) fn approval_stats(stats: &ApprovalStats) -> String {
    let span = |ms: u64| {
        let rounded = Duration::from_millis(if ms < 1000 { ms } else { ms / 1000 * 1000 });
        humantime::format_duration(rounded).to_string()
    };
    let count = |count| Some(number(count));
    fields([
        ("Since", stats.since.map(time)),
        ("Waiting", count(stats.waiting)),
        ("Waiting for you", count(stats.mine)),
        ("Longest wait", stats.longest_wait_ms.map(span)),
        ("Automatic", count(stats.automatic)),
        ("Approved", count(stats.approved)),
        ("Rejected", count(stats.rejected)),
        ("Denied by the policy", count(stats.denied)),
        ("Asked again after a rejection", count(stats.repeats)),
        ("Escalated", count(stats.escalated)),
        ("Expired", count(stats.expired)),
        ("Void", count(stats.void)),
        ("Claimed, outcome unknown", count(stats.unknown)),
        ("Resumed after a restart", count(stats.resumed)),
        ("Time to decision, median", stats.decision_p50_ms.map(span)),
        ("Time to decision, p90", stats.decision_p90_ms.map(span)),
        ("Time to decision, longest", stats.decision_max_ms.map(span)),
    ])
}

/// `None` if the stop met no action.
pub(super) fn stopped_actions(actions: &StoppedActions) -> Option<String> {
    let StoppedActions { done, under_way, cancelled } = actions;
    let kinds = [("under way", under_way), ("cancelled", cancelled), ("done", done)];
    let counts = kinds.map(|(kind, list)| format!("{} {kind}", number(list.count))).join(", ");
    let rows = Vec::from_iter(kinds.into_iter().flat_map(|(kind, list)| {
        let shown = list.actions.iter().take(super::NAMES_SHOWN);
        shown.map(|it| [it.id.clone(), kind.to_owned(), it.grant.clone(), it.tool.clone()])
    }));
    (!rows.is_empty()).then(|| {
        format!("Actions: {counts}\n{}", table(["APPROVAL", "ACTION IS", "GRANT", "TOOL"], rows))
    })
}

fn block(title: &str, value: &Value) -> String {
    let mut lines = vec![title.to_owned()];
    outline(&mut lines, "  ", "", value);
    Vec::from_iter(lines.iter().map(|line| text(line))).join("\n")
}

/// One line for each value, and for each line of a text. Those start with a bar, and names are
/// quoted, so that nothing which an agent wrote can pass for another argument.
fn outline(lines: &mut Vec<String>, indent: &str, label: &str, value: &Value) {
    let mut open = |prefix: &str| {
        lines.extend((!label.is_empty()).then(|| format!("{indent}{}", label.trim_end())));
        if label.is_empty() { format!("{indent}{prefix}") } else { format!("{indent}  {prefix}") }
    };
    match value {
        Value::Object(members) if !members.is_empty() => {
            let inner = open("");
            for (name, value) in members {
                outline(lines, &inner, &format!("{}: ", Value::from(name.as_str())), value);
            }
        }
        Value::Array(items) if !items.is_empty() => {
            let inner = open("");
            items.iter().for_each(|item| outline(lines, &inner, "- ", item));
        }
        Value::String(text) if text.contains('\n') => {
            let bar = open("| ");
            lines.extend(text.split('\n').map(|line| format!("{bar}{line}")));
        }
        _ => lines.push(format!("{indent}{label}{value}")),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn nested_text_is_shown_as_lines_that_cannot_pass_for_arguments() {
        let arguments =
            json!({ "argv": ["sh", "a\n\"n\": 1\u{1b}"], "edits": [{ "diff": "-a\n+b" }], "n": 9 });
        let expected = r#"Arguments
  "argv":
    - "sh"
    -
      | a
      | "n": 1\u{1b}
  "edits":
    -
      "diff":
        | -a
        | +b
  "n": 9"#;
        assert_eq!(block("Arguments", &arguments), expected);
    }
}
