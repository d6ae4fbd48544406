//! The policy, its cases, and suggestions for it.

use std::path::Path;

use model::api::{Case, Expectation, PolicyText};
use policy::FailedCase;
use policy::suggest::{Obstacle, Suggestions, Unsettled, WiderRule};

use super::layout::{count, paragraphs, table};
use super::text;

/// Only the text, so that it can be saved and applied again.
pub(crate) fn policy(policy: &PolicyText) -> String {
    match policy.version {
        0 => "# No policy has been applied, so every tool asks.".to_owned(),
        _ => lines(&policy.text),
    }
}

pub(crate) fn cases(cases: &[Case]) -> String {
    let row = |it: &Case| [&it.name, expectation(it.expect), &it.action.tool].map(str::to_owned);
    match cases {
        [] => "The regression set is empty.".to_owned(),
        _ => table(["CASE", "EXPECTS", "TOOL"], cases.iter().map(row)),
    }
}

pub(crate) fn test_run(cases: usize, failures: &[FailedCase]) -> String {
    let cases = count(cases as u64, "case");
    if failures.is_empty() {
        return format!("The policy is valid, and passes {cases}.");
    }
    let row = |it: &FailedCase| [&it.case, expectation(it.expected), &it.why].map(str::to_owned);
    let list = table(["CASE", "EXPECTS", "BUT"], failures.iter().map(row));
    format!("The policy fails {} of {cases}.\n\n{list}", failures.len())
}

pub(crate) fn suggestions(found: &Suggestions, folder: Option<&Path>) -> String {
    let Suggestions { decisions, rules, wider, unsettled, unused, diff, cases, .. } = found;
    let rule_rows = rules.iter().map(|it| {
        [it.tool.clone(), it.learned_from.to_string(), it.interruptions_saved.to_string()]
    });
    // A coding agent has a small group for nearly every command, so a tool's share one row.
    let mut unsettled = Vec::from_iter(unsettled);
    unsettled.sort_by_key(|it| (it.because == Obstacle::TooFew, &it.tool));
    let share_a_row = |one: &&Unsettled, next: &&Unsettled| {
        one.because == Obstacle::TooFew && one.tool == next.tool
    };
    let unsettled_rows = unsettled.chunk_by(share_a_row).map(|groups| {
        let Unsettled { tool, because, approved, rejected } = groups[0];
        let example = rejected.last().or(approved.last()).cloned().unwrap_or_default();
        let approved: usize = groups.iter().map(|it| it.approved.len()).sum();
        let rejected: usize = groups.iter().map(|it| it.rejected.len()).sum();
        let because = obstacle(*because).to_owned();
        [tool.clone(), approved.to_string(), rejected.to_string(), because, example]
    });
    let [decisions, proposed, cases] =
        [(*decisions, "decision"), (rules.len(), "rule"), (cases.len(), "test case")]
            .map(|(amount, noun)| count(amount as u64, noun));
    let next = match folder.map(Path::display) {
        Some(folder) => format!(
            "After review, an admin can run `haltgate policy apply {folder}/policy.toml --cases \
             {folder}/cases.json`."
        ),
        None => "--out DIR writes the policy and its cases, for review.".to_owned(),
    };
    paragraphs([
        Some(format!("From {decisions}: {proposed} and {cases}. Nothing was applied.")),
        (!rules.is_empty())
            .then(|| table(["TOOL", "LEARNED FROM", "INTERRUPTIONS SAVED"], rule_rows)),
        (!rules.is_empty()).then(|| lines(diff)),
        (!wider.is_empty()).then(|| {
            let heading = "Wider rules, which are not in the proposal. To take one, add it to its \
                           tool's `when`.";
            paragraphs(
                [heading.to_owned()].into_iter().chain(wider.iter().map(wider_rule)).map(Some),
            )
        }),
        (!unsettled.is_empty()).then(|| {
            let header = ["TOOL", "APPROVED", "REJECTED", "NO RULE BECAUSE", "FOR EXAMPLE"];
            format!("These get no rule:\n{}", table(header, unsettled_rows))
        }),
        (!unused.is_empty())
            .then(|| text(&format!("Rules that never fire, as TOOL:LINE: {}", unused.join(", ")))),
        (!found.cases.is_empty()).then(|| text(&next)),
    ])
}

fn wider_rule(rule: &WiderRule) -> String {
    let WiderRule { tool, when, also_admits, held_out, held_out_allowed, .. } = rule;
    let opening = [
        format!("{tool}: {}", toml_edit::Value::from(when)),
        format!("  It allows {held_out_allowed} of {held_out} held-out approvals. It also admits:"),
    ];
    let all = opening.into_iter().chain(also_admits.iter().map(|it| format!("  - {it}")));
    Vec::from_iter(all.map(|line| text(&line))).join("\n")
}

/// Tabs are kept, since TOML has no escape for one outside a string.
fn lines(source: &str) -> String {
    let line = |line: &str| Vec::from_iter(line.split('\t').map(text)).join("\t");
    Vec::from_iter(source.lines().map(line)).join("\n")
}

fn expectation(expectation: Expectation) -> &'static str {
    match expectation {
        Expectation::Automatic => "automatic",
        Expectation::Ask => "ask",
        Expectation::Deny => "deny",
    }
}

fn obstacle(obstacle: Obstacle) -> &'static str {
    match obstacle {
        Obstacle::Mixed => "people disagreed",
        Obstacle::AlwaysRejected => "it is always rejected",
        Obstacle::Regression => "an accepted case must ask",
        Obstacle::Redacted => "a field is redacted",
        Obstacle::TooLarge => "the rule would be too large",
        Obstacle::TooFew => "fewer than three were alike, in two weeks",
        Obstacle::Denied => "the policy denies the tool",
    }
}
