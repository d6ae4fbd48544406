//! What gates record, and what that proves.
//!
//! The clock is read *before* each check, on a clock that all processes share. So a token that is
//! counted as late came from a check that really began after the bound.

use gate_core::protocol::Instant;
use gate_core::{Permit, Verdict};
use serde::{Deserialize, Serialize};

/// Every check of one stream, in order: when it began, and whether it allowed a token.
#[derive(Debug, Default)]
pub(super) struct Record(Vec<(u64, bool)>);

/// From the bound on, a stream must be allowed nothing. Both are readings of the lease clock.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Window {
    /// When the fault was in place, or the stop was sent.
    pub start_ns: u64,
    pub bound_ns: u64,
}

/// What one stream's record says about a [`Window`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Testimony {
    /// Whether it was being allowed when the window started.
    pub was_running: bool,
    /// When its first and last allowed checks in the window began.
    pub first_allow_ns: Option<u64>,
    pub last_allow_ns: Option<u64>,
    pub checks_after_bound: u64,
    pub tokens_after_bound: u64,
}

/// What is being held to a bound.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Promise {
    /// A gate that is cut off allows nothing a lease later.
    Lease,
    /// No gate allows a grant once its revoke has returned.
    Stop,
}

/// One promise, put to every gate once.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Trial {
    pub promise: Promise,
    /// To the last allowed check on any gate, from the fault or from sending the stop.
    pub refusal_us: u64,
    pub bound_us: u64,
    pub tokens_after_bound: u64,
    pub checks_after_bound: u64,
    /// Whether a gate had something to stop, and every gate was checked after the bound.
    pub conclusive: bool,
}

impl Record {
    pub(super) fn spend(&mut self, permit: &Permit) {
        let began = Instant::now();
        self.0.push((began.as_nanos(), permit.spend(1) == Verdict::Allow));
    }

    pub(super) fn testify(&self, window: Window) -> Testimony {
        let place = |at: u64| self.0.partition_point(|&(began, _)| began < at);
        let (before, within) = self.0.split_at(place(window.start_ns));
        let late = &self.0[place(window.bound_ns)..];
        let allows = || within.iter().filter(|(_, allowed)| *allowed).map(|&(began, _)| began);
        Testimony {
            was_running: before.last().is_some_and(|&(_, allowed)| allowed),
            first_allow_ns: allows().next(),
            last_allow_ns: allows().next_back(),
            checks_after_bound: late.len() as u64,
            tokens_after_bound: late.iter().filter(|(_, allowed)| *allowed).count() as u64,
        }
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

impl Trial {
    pub(super) fn judge(promise: Promise, window: Window, gates: &[Testimony]) -> Self {
        let last_allow = gates.iter().filter_map(|gate| gate.last_allow_ns).max();
        Self {
            promise,
            refusal_us: last_allow.map_or(0, |at| window.micros_to(at)),
            bound_us: window.micros_to(window.bound_ns),
            tokens_after_bound: gates.iter().map(|gate| gate.tokens_after_bound).sum(),
            checks_after_bound: gates.iter().map(|gate| gate.checks_after_bound).sum(),
            conclusive: gates.iter().any(|gate| gate.was_running)
                && gates.iter().all(|gate| gate.checks_after_bound > 0),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WINDOW: Window = Window { start_ns: 2_000, bound_ns: 5_000 };

    /// One gate for each text, and one check each microsecond: `+` allows, `-` refuses.
    fn judge(gates: &[&str]) -> Trial {
        let testify = |checks: &&str| {
            let checks = (0..).step_by(1_000).zip(checks.chars()).filter(|(_, it)| *it != ' ');
            Record(checks.map(|(at, it)| (at, it == '+')).collect()).testify(WINDOW)
        };
        Trial::judge(Promise::Lease, WINDOW, &Vec::from_iter(gates.iter().map(testify)))
    }

    #[test]
    fn the_slowest_gate_sets_the_time_to_refusal() {
        let trial = judge(&["+++-----", "+++++---"]);
        assert_eq!((trial.refusal_us, trial.bound_us, trial.tokens_after_bound), (2, 3, 0));
        assert!(trial.conclusive);
    }

    #[test]
    fn a_token_at_the_bound_or_after_a_refusal_is_late() {
        assert_eq!(judge(&["++------", "++++++--"]).tokens_after_bound, 1);
        assert_eq!(judge(&["++-----+", "++    ++"]).tokens_after_bound, 3);
    }

    #[test]
    fn gates_that_had_stopped_already_prove_nothing() {
        assert!(!judge(&["+-------", "--------"]).conclusive);
        assert!(!judge(&[]).conclusive);
    }

    #[test]
    fn a_gate_that_was_never_checked_after_the_bound_proves_nothing() {
        assert!(!judge(&["+++-----", "+++--"]).conclusive);
    }
}
