//! What `haltgate chaos` found.

use lab::chaos::{Attempt, Continuity, Doubt, Outcome, Promise, Trial, Verdict};

use super::layout::{micros, number, or_dash, paragraphs, table};
use super::{count, text};

pub(in crate::cli) fn chaos(outcomes: &[Outcome], verdict: Verdict) -> String {
    let header = [
        "SCENARIO",
        "AFTER",
        "REFUSED IN",
        "BOUND",
        "LATE ADMISSIONS",
        "LATE TOKENS",
        "RECOVERED IN",
        "VERDICT",
    ];
    let attempts = || outcomes.iter().flat_map(named_attempts);
    let notes = attempts().filter_map(|(name, it)| Some(text(&format!("{name}: {}", note(it)?))));
    let unbroken = attempts().filter_map(|(name, attempt)| {
        let Continuity { streams, duration_us, denials } = attempt.continuity?;
        let (time, denials) = (micros(duration_us), count(denials, "denial"));
        Some(format!("{name}: {denials} on {streams} bystanders' streams, in {time} of faults"))
    });
    let notes = notes.chain([Vec::from_iter(unbroken).join("\n")]).filter(|note| !note.is_empty());
    let conclusion = match verdict {
        Verdict::Held => "No gate allowed a token after its bound, and all recovered.",
        Verdict::Inconclusive => {
            "Some scenario proved nothing. On a busy machine, try a longer --lease."
        }
        Verdict::Stuck => "Some gate did not recover. On a busy machine, try a longer --lease.",
        Verdict::Failed => "FAILED: some scenario went wrong in a way that is not in its script.",
        Verdict::Violated => "VIOLATED: some gate allowed a token or a request after its bound.",
    };
    let table = table(header, attempts().flat_map(|(name, attempt)| rows(name, attempt)));
    paragraphs([table].into_iter().chain(notes).chain([conclusion.to_owned()]).map(Some))
}

/// In order, and numbered if there are several.
fn named_attempts(outcome: &Outcome) -> impl Iterator<Item = (String, &Attempt)> {
    let Outcome { scenario, earlier_attempts, last, .. } = outcome;
    earlier_attempts.iter().chain([last]).zip(1..).map(move |(attempt, number)| {
        if earlier_attempts.is_empty() {
            (scenario.to_string(), attempt)
        } else {
            (format!("{scenario}, attempt {number}"), attempt)
        }
    })
}

/// What went wrong, or why it proved nothing.
fn note(attempt: &Attempt) -> Option<&str> {
    let has = |doubt| attempt.trials.iter().any(|trial| trial.doubt == Some(doubt));
    (attempt.problem.as_deref())
        .or(has(Doubt::GateUnchecked).then_some("some gate was never checked after the bound"))
        .or(has(Doubt::NoGateRunning).then_some("no gate was running when a fault began"))
}

/// One for each promise, with its worst trial.
fn rows(name: String, attempt: &Attempt) -> Vec<[String; 8]> {
    let row = |promise, after: &str, [name, recovery, verdict]: [String; 3]| {
        let trials = || attempt.trials.iter().filter(move |trial| trial.promise == promise);
        let worst = trials().max_by_key(|trial| (trial.tokens_after_bound, trial.refusal_us));
        let total =
            |count: fn(&Trial) -> u64| or_dash(worst.map(|_| number(trials().map(count).sum())));
        [
            name,
            after.to_owned(),
            or_dash(worst.map(|trial| micros(trial.refusal_us))),
            or_dash(worst.map(|trial| micros(trial.bound_us))),
            total(|trial| trial.admissions_after_bound),
            total(|trial| trial.tokens_after_bound),
            recovery,
            verdict,
        ]
    };
    let verdict = match attempt.verdict {
        Verdict::Held => "held",
        Verdict::Inconclusive => "INCONCLUSIVE",
        Verdict::Stuck => "STUCK",
        Verdict::Failed => "FAILED",
        Verdict::Violated => "VIOLATED",
    };
    let recovery = or_dash(attempt.recovery_us.map(micros));
    let mut rows = vec![
        row(Promise::Lease, "cut-off", [name, recovery, verdict.to_owned()]),
        row(Promise::Stop, "revoke", Default::default()),
    ];
    if attempt.trials.iter().any(|trial| trial.promise == Promise::Hold) {
        rows.push(row(Promise::Hold, "hold", Default::default()));
    }
    rows
}

#[cfg(test)]
mod tests {
    use lab::chaos::Scenario;

    use super::*;

    fn attempt(verdict: Verdict, doubt: Option<Doubt>) -> Attempt {
        let trial = Trial {
            promise: Promise::Lease,
            streams: 6,
            refusal_us: 0,
            bound_us: 500,
            tokens_after_bound: 0,
            checks_after_bound: 6,
            admissions_after_bound: 0,
            admissions_tried_after_bound: 6,
            doubt,
        };
        Attempt {
            verdict,
            tokens_after_bound: 0,
            admissions_after_bound: 0,
            recovery_us: Some(1),
            trials: vec![trial],
            continuity: None,
            problem: None,
        }
    }

    #[test]
    fn earlier_attempts_are_in_the_table_and_the_json() {
        let outcome = Outcome {
            scenario: Scenario::Kill,
            gates: 3,
            lease_ms: 500,
            last: attempt(Verdict::Held, None),
            earlier_attempts: vec![attempt(Verdict::Inconclusive, Some(Doubt::NoGateRunning))],
        };

        let json = serde_json::to_value(&outcome).unwrap();
        let page = chaos(&[outcome], Verdict::Held);

        let rows = Vec::from_iter(page.lines());
        assert!(rows[1].starts_with("kill, attempt 1") && rows[1].ends_with("INCONCLUSIVE"));
        assert!(rows[3].starts_with("kill, attempt 2") && rows[3].ends_with("held"));
        assert!(page.contains("kill, attempt 1: no gate was running"), "{page}");
        assert_eq!(json["verdict"], "held");
        assert_eq!(json["earlier_attempts"][0]["trials"][0]["doubt"], "no_gate_running");
    }
}
