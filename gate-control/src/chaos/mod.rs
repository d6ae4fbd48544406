//! `haltgate chaos` as a library: real faults, done to a control plane and gates of its own.
//!
//! The gates' own records are the evidence. All that is taken from the control plane is the moment
//! at which a revoke returns.

pub mod engine;
mod evidence;
mod plane;
mod process;
mod proxy;
mod rig;
mod scenario;

use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{io, thread};

use serde::Serialize;

pub use self::evidence::{Promise, Testimony, Trial, Window};
pub use self::process::Process;
pub use self::proxy::{Direction, Proxy};
use self::rig::{ENGINES, Findings, Rig};
pub use self::scenario::Scenario;

/// How long anything may take, beyond the leases that it has to wait for.
const PATIENCE: Duration = Duration::from_secs(30);
/// On a busy machine, gates can happen to be stale just as a fault begins.
const ATTEMPTS: u32 = 3;

#[derive(Clone, Debug)]
pub struct Options {
    /// The `haltgate` to run, as the control plane and as the gates.
    pub program: PathBuf,
    /// Where each scenario makes, and removes, a folder of its own.
    pub scratch: PathBuf,
    pub lease: Duration,
    /// Holds gates to this, wherever it is sooner than what they promise.
    pub bound: Option<Duration>,
}

/// What one scenario showed.
#[derive(Clone, Debug, Serialize)]
pub struct Outcome {
    pub scenario: Scenario,
    pub verdict: Verdict,
    pub gates: u32,
    pub attempts: u32,
    pub tokens_after_bound: u64,
    /// From the end of a fault to the slowest gate's first token. `None` if one never had any.
    pub recovery_us: Option<u64>,
    pub trials: Vec<Trial>,
    /// Why it was not played to its end.
    pub problem: Option<String>,
}

/// From best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Held,
    /// Some trial proved nothing, or the scenario was cut short.
    Inconclusive,
    /// Some gate did not recover.
    Stuck,
    Violated,
}

/// Plays one scenario. Only one that proved nothing, and broke nothing, is played again.
pub fn run(scenario: Scenario, options: &Options) -> Outcome {
    let mut outcome = attempt(scenario, options, 1);
    while outcome.verdict == Verdict::Inconclusive && outcome.attempts < ATTEMPTS {
        outcome = attempt(scenario, options, outcome.attempts + 1);
    }
    outcome
}

fn attempt(scenario: Scenario, options: &Options, attempts: u32) -> Outcome {
    let (gates, mut findings) = (scenario.gates_in_each_engine(), Findings::default());
    let played = tempfile::tempdir_in(&options.scratch).and_then(|folder| {
        let mut rig = Rig::start(options, folder.path(), gates)?;
        let played = scenario.play(&mut rig).and_then(|()| rig.judge_stops());
        findings = rig.findings;
        played
    });
    let Findings { trials, recovery_us, is_stuck } = findings;
    Outcome {
        scenario,
        verdict: Verdict::of(&trials, is_stuck, played.is_ok()),
        gates: ENGINES * gates,
        attempts,
        tokens_after_bound: trials.iter().map(|trial| trial.tokens_after_bound).sum(),
        recovery_us: recovery_us.filter(|_| !is_stuck),
        trials,
        problem: played.err().map(|error| error.to_string()),
    }
}

impl Verdict {
    fn of(trials: &[Trial], is_stuck: bool, is_finished: bool) -> Self {
        if trials.iter().any(|trial| trial.tokens_after_bound > 0) {
            Self::Violated
        } else if is_stuck {
            Self::Stuck
        } else if !is_finished || trials.iter().any(|trial| !trial.conclusive) {
            Self::Inconclusive
        } else {
            Self::Held
        }
    }
}

/// Looks until it finds something, or gives `None` after `patience`.
fn wait_for<T>(
    patience: Duration,
    mut look: impl FnMut() -> io::Result<Option<T>>,
) -> io::Result<Option<T>> {
    let start = Instant::now();
    loop {
        match look()? {
            None if start.elapsed() < patience => thread::sleep(Duration::from_millis(25)),
            found => return Ok(found),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn trial(tokens_after_bound: u64, conclusive: bool) -> Trial {
        let (promise, refusal_us, bound_us, checks_after_bound) = (Promise::Stop, 0, 0, 1);
        Trial { promise, refusal_us, bound_us, tokens_after_bound, checks_after_bound, conclusive }
    }

    #[test]
    fn a_scenario_holds_only_if_every_trial_proved_something_and_all_recovered() {
        let (held, idle, late) = (trial(0, true), trial(0, false), trial(1, false));
        assert_eq!(Verdict::of(&[held], false, true), Verdict::Held);
        assert_eq!(Verdict::of(&[held], false, false), Verdict::Inconclusive);
        assert_eq!(Verdict::of(&[held, idle], false, true), Verdict::Inconclusive);
        assert_eq!(Verdict::of(&[held], true, true), Verdict::Stuck);
        assert_eq!(Verdict::of(&[held, late], true, false), Verdict::Violated);
    }
}
