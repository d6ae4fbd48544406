//! Answers as people read them. Whatever a function here returns is safe to print.

mod approvals;
mod bench;
mod bench_fleet;
mod chaos;
mod diagnosis;
mod escape;
mod files;
mod gates;
mod grants;
mod layout;
mod policy;
mod status;
mod usage;

use model::api::{AuditEntry, Outcome, Preview, Receipt, Token, Verification};
use serde_json::Value;

pub(super) use self::approvals::{approval, approval_stats, approvals};
pub(super) use self::bench::bench;
pub(super) use self::bench_fleet::bench_fleet;
pub(super) use self::chaos::chaos;
pub(super) use self::diagnosis::{checks, explanation, findings};
pub(super) use self::escape::json;
pub use self::escape::text;
pub(super) use self::files::{applied, with_remarks};
pub(super) use self::gates::gates;
pub(super) use self::grants::{check_in, created, grant, grants, import_rows, imported};
pub(super) use self::layout::count;
use self::layout::{fields, micros, number, or_dash, paragraphs, table, time};
pub(super) use self::policy::{cases, policy, suggestions, test_run};
pub(super) use self::status::status;
pub(super) use self::usage::{usage, usage_csv};

/// How many grants and requests a receipt names to a person.
const NAMES_SHOWN: usize = 10;
const REQUESTS_SHOWN: usize = 10;

/// Who did what and why, and what it achieved on each gate. It has no final newline.
pub fn receipt(receipt: &Receipt) -> String {
    let progress = if receipt.complete { "complete" } else { "INCOMPLETE" };
    let about_grants = receipt.grants_affected > 0;
    let about_tokens = receipt.action.ends_with("-token");
    let summary = fields([
        ("Receipt", Some(format!("{}: {}, {progress}", receipt.id, receipt.action))),
        ("By", Some(format!("{} at {}", receipt.actor, time(receipt.at)))),
        ("Reason", receipt.reason.clone()),
        ("Model", receipt.model.clone()),
        (
            "Grants",
            (!about_tokens && receipt.model.is_none() && !receipt.action.ends_with("-gate"))
                .then(|| names(receipt)),
        ),
        ("Spent", about_grants.then(|| count(receipt.tokens_spent, "token"))),
        ("Version", receipt.version.map(|version| version.to_string())),
        ("Gates", unlisted_gates(receipt)),
        ("Lost gates", lost_gates(receipt)),
        (
            "Not enforced",
            (receipt.observers > 0)
                .then(|| format!("on {}", count(receipt.observers, "observing gate"))),
        ),
    ]);
    let gates = receipt.gates.iter().map(|gate| {
        [
            gate.gate.clone(),
            gate.outcome.as_str().to_owned(),
            or_dash(gate.latency_us.map(micros)),
            or_dash(gate.cut.map(number)),
            or_dash(gate.open.map(number)),
        ]
    });
    let requests = receipt
        .requests
        .iter()
        .take(REQUESTS_SHOWN)
        .cloned()
        .map(|it| [or_dash(it.request_id), it.grant, or_dash(it.model), it.gate]);
    let holds = receipt.still_held.iter().map(|it| [it.source.clone(), it.detail.clone()]);
    let is_pending = receipt.gates.iter().any(|gate| gate.outcome == Outcome::Pending);
    let fenced = receipt.gates.iter().any(|gate| gate.outcome == Outcome::Fenced);
    paragraphs([
        Some(summary),
        (holds.len() > 0).then(|| table(["STILL HELD BY", "DETAIL"], holds)),
        (gates.len() > 0).then(|| table(["GATE", "OUTCOME", "AFTER", "CUT", "STILL OPEN"], gates)),
        (requests.len() > 0).then(|| table(["REQUEST CUT", "GRANT", "MODEL", "GATE"], requests)),
        (receipt.requests.len() > REQUESTS_SHOWN).then(|| {
            format!(
                "`haltgate receipt {} --json` names {} requests.",
                receipt.id,
                receipt.requests.len()
            )
        }),
        fenced.then(|| {
            "A fenced gate did not answer within a lease, so it has applied this or denies \
             everything."
                .to_owned()
        }),
        receipt.actions.as_ref().and_then(approvals::stopped_actions),
        incomplete(receipt.complete || (receipt.observers > 0 && !is_pending), receipt.id),
        receipt.notice.as_deref().map(text),
        receipt.key.as_deref().map(|key| secret(if about_tokens { "token" } else { "key" }, key)),
    ])
}

pub(super) fn preview(preview: &Preview) -> String {
    let affected = count(preview.grants_affected, "grant");
    let Preview { action, version, .. } = preview;
    let mut lines =
        vec![format!("Dry run at version {version}: {action} would affect {affected}.")];
    lines.extend(preview.grants.iter().map(|name| format!("  {name}")));
    let unnamed = preview.grants_affected.saturating_sub(preview.grants.len() as u64);
    if unnamed > 0 {
        lines.push(format!("  and {} more", number(unnamed)));
    }
    lines.iter().map(|line| text(line)).collect::<Vec<_>>().join("\n")
}

fn unlisted_gates(receipt: &Receipt) -> Option<String> {
    match receipt.gates_unlisted {
        _ if receipt.gates_unknown => {
            Some("not recorded, since the control plane stopped".to_owned())
        }
        0 if !receipt.gates.is_empty() => None,
        0 if receipt.gates_lost > 0 => Some("NONE LIVE".to_owned()),
        0 => Some("none enrolled".to_owned()),
        more => Some(format!("{} confirmed and cut nothing, besides these", number(more))),
    }
}

fn lost_gates(Receipt { gates_lost, lost_gates, .. }: &Receipt) -> Option<String> {
    let unnamed = gates_lost.saturating_sub(lost_gates.len() as u64);
    let more = if unnamed > 0 { format!(" and {} more", number(unnamed)) } else { String::new() };
    (*gates_lost > 0)
        .then(|| format!("{}{more}; a lost gate denies everything", lost_gates.join(", ")))
}

pub(super) fn tokens(tokens: &[Token]) -> String {
    let rows = tokens.iter().map(|token| {
        let state = if token.revoked { "revoked" } else { "active" };
        [
            &token.name,
            token.role.as_str(),
            token.under.as_deref().unwrap_or("-"),
            state,
            &time(token.created_at),
        ]
        .map(str::to_owned)
    });
    table(["NAME", "ROLE", "UNDER", "STATE", "CREATED"], rows)
}

/// One line for each event, so that `grep` keeps the revision and the actor.
pub(super) fn audit_entry(entry: &AuditEntry) -> String {
    let head = format!("{:>6}  {}  {}", entry.revision, time(entry.at), entry.actor);
    let reason = entry.reason.as_ref().map(|reason| format!("  ({reason})")).unwrap_or_default();
    let mut events: Vec<_> = entry.events.iter().map(event).collect();
    if events.is_empty() {
        events.push("no change".to_owned());
    }
    let lines = events.iter().map(|event| text(&format!("{head}  {event}{reason}")));
    lines.collect::<Vec<_>>().join("\n")
}

pub(super) fn verification(verification: &Verification) -> String {
    let Verification { valid, pruned, entries, hash, problem } = verification;
    let end = pruned + entries;
    let start = if *pruned > 0 { format!("from revision {} ", pruned + 1) } else { String::new() };
    text(&if *valid {
        format!("The audit chain is sound {start}through revision {end}, whose hash is {hash}.")
    } else {
        let problem = problem.as_deref().unwrap_or("no cause was given");
        format!("The audit chain is BROKEN after revision {end}: {problem}")
    })
}

fn event(event: &Value) -> String {
    let plain = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let name = event.get("name").filter(|name| !name.is_null());
    let mut words: Vec<_> = [event.get("kind"), name].into_iter().flatten().map(plain).collect();
    for (key, value) in event.as_object().into_iter().flatten() {
        let said = key == "kind" || key == "name" || (key == "grant" && name.is_some());
        let empty = value.is_null()
            || value.as_array().is_some_and(Vec::is_empty)
            || value.as_object().is_some_and(serde_json::Map::is_empty);
        if !said && !empty {
            words.push(format!("{key}={}", plain(value)));
        }
    }
    words.join(" ")
}

fn names(receipt: &Receipt) -> String {
    let shown = &receipt.grants[..receipt.grants.len().min(NAMES_SHOWN)];
    match (shown.len(), receipt.grants_affected.saturating_sub(shown.len() as u64)) {
        (0, 0) if receipt.action.ends_with("-all") => "all".to_owned(),
        (0, 0) => "none".to_owned(),
        (0, unnamed) => number(unnamed),
        (_, 0) => shown.join(", "),
        (_, unnamed) => format!("{} and {} more", shown.join(", "), number(unnamed)),
    }
}

fn incomplete(complete: bool, receipt: u64) -> Option<String> {
    (!complete).then(|| {
        format!(
            "This is committed, but some gates may not have it yet. \
             Check with `haltgate receipt {receipt}`."
        )
    })
}

fn secret(noun: &str, secret: &str) -> String {
    format!("The new {noun}, which is shown only this once:\n{}", text(secret))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_receipt_says_what_happened_on_each_gate() {
        let answer = json!({
            "id": 12, "action": "revoke", "at": "2027-01-31T12:00:00.25Z", "actor": "token:admin",
            "reason": "leaked\u{1b}[2J", "complete": false, "grants": ["team", "team/a"],
            "grants_affected": 1202, "version": 3, "tokens_spent": 1_000_050,
            "notice": "Output already delivered is not recalled.",
            "gates": [
                {"gate": "gpu-1", "id": "1", "outcome": "confirmed", "latency_us": 410,
                 "cut": 2, "open": 1},
                {"gate": "gpu-2", "id": "2", "outcome": "pending"},
            ],
        });
        let expected = r"Receipt  12: revoke, INCOMPLETE
By       token:admin at 2027-01-31T12:00:00Z
Reason   leaked\u{1b}[2J
Grants   team, team/a and 1,200 more
Spent    1,000,050 tokens
Version  3

GATE   OUTCOME    AFTER   CUT  STILL OPEN
gpu-1  confirmed  410 µs  2    1
gpu-2  pending    -       -    -

This is committed, but some gates may not have it yet. Check with `haltgate receipt 12`.

Output already delivered is not recalled.";
        assert_eq!(receipt(&serde_json::from_value(answer).unwrap()), expected);
    }
}
