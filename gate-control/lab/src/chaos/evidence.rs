//! What gates record, and what that proves.
//!
//! The clock is read *before* each check, on a clock that all processes share. So a token that is
//! counted as late came from a check that really began after the bound.

use gate_core::Verdict;
use gate_core::protocol::Instant;
use serde::{Deserialize, Serialize};

/// What one gate was asked about one key, in order: when each call began, and whether it allowed.
#[derive(Debug, Default)]
pub(super) struct Record {
    checks: Vec<(u64, bool)>,
    admissions: Vec<(u64, bool)>,
    /// The checks that did not just hold the stream, but denied it.
    denials: Vec<u64>,
}

/// From the bound on, a stream must be allowed nothing. Both are readings of the lease clock.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Window {
    /// When the fault was in place, or the stop was sent.
    pub start_ns: u64,
    pub bound_ns: u64,
}

/// What one stream's record says about a [`Window`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StreamSummary {
    /// Whether it was being allowed when the window started.
    pub was_running: bool,
    /// When its first and last allowed checks in the window began.
    pub first_allow_ns: Option<u64>,
    pub last_allow_ns: Option<u64>,
    /// Since the window started.
    pub denials: u64,
    pub checks_after_bound: u64,
    pub tokens_after_bound: u64,
    pub admissions_tried_after_bound: u64,
    pub admissions_after_bound: u64,
}

/// What is being held to a bound.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Promise {
    /// A gate that is cut off allows nothing a lease later.
    Lease,
    /// No gate allows a grant once its revoke has returned.
    Stop,
    /// No gate allows a grant a lease after its revoke was sent, though that is yet to be stored.
    Hold,
}

/// One promise, put to every gate once.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Trial {
    pub promise: Promise,
    /// How many testified, over all gates.
    pub streams: usize,
    /// To the last allowed check on any gate, from the fault or from sending the stop.
    pub refusal_us: u64,
    pub bound_us: u64,
    pub tokens_after_bound: u64,
    pub checks_after_bound: u64,
    pub admissions_after_bound: u64,
    pub admissions_tried_after_bound: u64,
    pub doubt: Option<Doubt>,
}

/// What became of streams that nothing stopped, through faults that should not reach them.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Continuity {
    pub streams: usize,
    pub duration_us: u64,
    pub denials: u64,
}

/// Why a trial with nothing late in it proves nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Doubt {
    /// There was nothing to stop.
    NoGateRunning,
    /// Some gate was not asked for both a token and an admission after the bound.
    GateUnchecked,
}

impl Record {
    pub(super) fn check(&mut self, check: impl FnOnce() -> Verdict) {
        let (began, verdict) = (Instant::now().as_nanos(), check());
        self.checks.push((began, verdict.is_allowed()));
        self.denials.extend(matches!(verdict, Verdict::Deny(_)).then_some(began));
    }

    pub(super) fn admission(&mut self, admits: impl FnOnce() -> bool) {
        let began = Instant::now();
        self.admissions.push((began.as_nanos(), admits()));
    }

    pub(super) fn summarize(&self, window: Window) -> StreamSummary {
        let place =
            |calls: &[(u64, bool)], at: u64| calls.partition_point(|&(began, _)| began < at);
        let tried_and_allowed_late = |calls: &[(u64, bool)]| {
            let late = &calls[place(calls, window.bound_ns)..];
            (late.len() as u64, late.iter().filter(|(_, allowed)| *allowed).count() as u64)
        };
        let (checks_after_bound, tokens_after_bound) = tried_and_allowed_late(&self.checks);
        let (admissions_tried_after_bound, admissions_after_bound) =
            tried_and_allowed_late(&self.admissions);
        let (before, within) = self.checks.split_at(place(&self.checks, window.start_ns));
        let allows = || within.iter().filter(|(_, allowed)| *allowed).map(|&(began, _)| began);
        StreamSummary {
            was_running: before.last().is_some_and(|&(_, allowed)| allowed),
            first_allow_ns: allows().next(),
            last_allow_ns: allows().next_back(),
            denials: self.denials.iter().filter(|at| **at >= window.start_ns).count() as u64,
            checks_after_bound,
            tokens_after_bound,
            admissions_tried_after_bound,
            admissions_after_bound,
        }
    }
}

impl StreamSummary {
    pub(super) fn was_tried_after_bound(&self) -> bool {
        self.checks_after_bound > 0 && self.admissions_tried_after_bound > 0
    }
}

impl Window {
    pub fn new(start: Instant, bound: Instant) -> Self {
        Self { start_ns: start.as_nanos(), bound_ns: bound.as_nanos() }
    }

    pub(super) fn micros_to(self, at_ns: u64) -> u64 {
        at_ns.saturating_sub(self.start_ns) / 1000
    }
}

impl Continuity {
    pub(super) fn judge(window: Window, streams: &[StreamSummary]) -> Self {
        let denials = streams.iter().map(|stream| stream.denials).sum();
        Self { streams: streams.len(), duration_us: window.micros_to(window.bound_ns), denials }
    }
}

impl Trial {
    pub(super) fn judge(promise: Promise, window: Window, streams: &[StreamSummary]) -> Self {
        let last_allow = streams.iter().filter_map(|stream| stream.last_allow_ns).max();
        let total = |count: fn(&StreamSummary) -> u64| streams.iter().map(count).sum();
        let doubt = if !streams.iter().all(StreamSummary::was_tried_after_bound) {
            Some(Doubt::GateUnchecked)
        } else if !streams.iter().any(|stream| stream.was_running) {
            Some(Doubt::NoGateRunning)
        } else {
            None
        };
        Self {
            promise,
            streams: streams.len(),
            refusal_us: last_allow.map_or(0, |at| window.micros_to(at)),
            bound_us: window.micros_to(window.bound_ns),
            tokens_after_bound: total(|stream| stream.tokens_after_bound),
            checks_after_bound: total(|stream| stream.checks_after_bound),
            admissions_after_bound: total(|stream| stream.admissions_after_bound),
            admissions_tried_after_bound: total(|stream| stream.admissions_tried_after_bound),
            doubt,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WINDOW: Window = Window { start_ns: 2_000, bound_ns: 5_000 };

    /// One call each microsecond: `+` allows, `-` refuses.
    fn calls(text: &str) -> Vec<(u64, bool)> {
        let calls = (0..).step_by(1_000).zip(text.chars()).filter(|(_, it)| *it != ' ');
        calls.map(|(at, it)| (at, it == '+')).collect()
    }

    fn judge_admitting(admissions: &str, gates: &[&str]) -> Trial {
        let summarize = |checks: &&str| {
            Record { checks: calls(checks), admissions: calls(admissions), denials: Vec::new() }
                .summarize(WINDOW)
        };
        Trial::judge(Promise::Lease, WINDOW, &Vec::from_iter(gates.iter().map(summarize)))
    }

    /// One gate for each text of checks.
    fn judge(gates: &[&str]) -> Trial {
        judge_admitting("+     -", gates)
    }

    #[test]
    fn an_admission_is_late_even_if_the_running_stream_stopped() {
        let trial = judge_admitting("+   + +-", &["+++-----"]);
        assert_eq!((trial.admissions_after_bound, trial.tokens_after_bound), (1, 0));
    }

    #[test]
    fn the_slowest_gate_sets_the_time_to_refusal() {
        let trial = judge(&["+++-----", "+++++---"]);
        assert_eq!((trial.refusal_us, trial.bound_us, trial.tokens_after_bound), (2, 3, 0));
        assert_eq!(trial.doubt, None);
    }

    #[test]
    fn a_token_at_the_bound_or_after_a_refusal_is_late() {
        assert_eq!(judge(&["++------", "++++++--"]).tokens_after_bound, 1);
        assert_eq!(judge(&["++-----+", "++    ++"]).tokens_after_bound, 3);
    }

    #[test]
    fn gates_that_had_stopped_already_prove_nothing() {
        assert_eq!(judge(&["+-------", "--------"]).doubt, Some(Doubt::NoGateRunning));
        assert_eq!(judge(&[]).doubt, Some(Doubt::NoGateRunning));
    }

    #[test]
    fn a_gate_that_was_never_checked_after_the_bound_proves_nothing() {
        assert_eq!(judge(&["+++-----", "+++--"]).doubt, Some(Doubt::GateUnchecked));
        assert_eq!(judge_admitting("+  -", &["+++-----"]).doubt, Some(Doubt::GateUnchecked));
    }
}
