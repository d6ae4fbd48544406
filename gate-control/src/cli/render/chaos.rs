//! What `haltgate chaos` found.

use super::layout::{micros, number, or_dash, paragraphs, table};
use super::text;
use crate::chaos::{Outcome, Promise, Verdict};

pub(in crate::cli) fn chaos(outcomes: &[Outcome], verdict: Verdict) -> String {
    let header =
        ["SCENARIO", "AFTER", "REFUSED IN", "BOUND", "LATE TOKENS", "RECOVERED IN", "VERDICT"];
    let problems = outcomes.iter().filter_map(|Outcome { scenario, problem, .. }| {
        Some(text(&format!("{scenario} was cut short: {}", problem.as_ref()?)))
    });
    let conclusion = match verdict {
        Verdict::Held => "No gate allowed a token after its bound, and all recovered.",
        Verdict::Inconclusive => {
            "Some scenario proved nothing. On a busy machine, try a longer --lease."
        }
        Verdict::Stuck => "Some gate did not recover. On a busy machine, try a longer --lease.",
        Verdict::Violated => "VIOLATED: some gate allowed a token after its bound.",
    };
    let table = table(header, outcomes.iter().flat_map(rows));
    paragraphs([table].into_iter().chain(problems).chain([conclusion.to_owned()]).map(Some))
}

/// One for each promise, with its worst trial.
fn rows(outcome: &Outcome) -> [[String; 7]; 2] {
    let row = |promise, after: &str, [scenario, recovery, verdict]: [String; 3]| {
        let trials = || outcome.trials.iter().filter(move |trial| trial.promise == promise);
        let worst = trials().max_by_key(|trial| (trial.tokens_after_bound, trial.refusal_us));
        [
            scenario,
            after.to_owned(),
            or_dash(worst.map(|trial| micros(trial.refusal_us))),
            or_dash(worst.map(|trial| micros(trial.bound_us))),
            or_dash(worst.map(|_| number(trials().map(|trial| trial.tokens_after_bound).sum()))),
            recovery,
            verdict,
        ]
    };
    let verdict = match outcome.verdict {
        Verdict::Held => "held",
        Verdict::Inconclusive => "INCONCLUSIVE",
        Verdict::Stuck => "STUCK",
        Verdict::Violated => "VIOLATED",
    };
    let recovery = or_dash(outcome.recovery_us.map(micros));
    [
        row(
            Promise::Lease,
            "cut-off",
            [outcome.scenario.to_string(), recovery, verdict.to_owned()],
        ),
        row(Promise::Stop, "revoke", Default::default()),
    ]
}
