//! `haltgate chaos` as a library: real faults, done to a control plane and gates of its own.
//!
//! The gates' own records are the evidence. All that is taken from the control plane is the moment
//! at which a revoke returns.

mod cluster;
pub mod engine;
mod evidence;
mod plane;
mod process;
mod proxy;
mod replica;
mod replicated;
mod rig;
mod scenario;
pub mod serving;
mod stalls;

use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{io, thread};

use model::time::millis;
use serde::Serialize;

pub use self::cluster::Cluster;
pub use self::evidence::{Continuity, Doubt, Promise, StreamSummary, Trial, Window};
pub use self::process::Process;
pub use self::proxy::{Direction, Proxy};
use self::rig::{ENGINES, Findings, Rig};
pub use self::scenario::Scenario;

/// How long anything may take, beyond the leases that it has to wait for.
const TIMEOUT: Duration = Duration::from_secs(30);
/// On a busy machine, gates can happen to be stale just as a fault begins.
const ATTEMPTS: usize = 3;

#[derive(Clone, Debug)]
pub struct Options {
    /// The `haltgate` to run, as the control plane and as the gates.
    pub program: PathBuf,
    /// Where each scenario makes, and removes, a folder of its own.
    pub scratch: PathBuf,
    pub lease: Duration,
    /// Holds gates to this, wherever it is sooner than what they promise.
    pub bound: Option<Duration>,
    /// The `etcd` to run, for the scenarios that need one.
    pub etcd: Option<PathBuf>,
    /// The size of the tree in `large-write`.
    pub large_write_grants: usize,
}

/// What one scenario showed.
#[derive(Clone, Debug, Serialize)]
pub struct Outcome {
    pub scenario: Scenario,
    pub gates: u32,
    pub lease_ms: u64,
    #[serde(flatten)]
    pub last: Attempt,
    /// Each was played again only because no gate was running when a fault began.
    pub earlier_attempts: Vec<Attempt>,
}

/// One playing of a scenario.
#[derive(Clone, Debug, Serialize)]
pub struct Attempt {
    pub verdict: Verdict,
    pub tokens_after_bound: u64,
    pub admissions_after_bound: u64,
    /// From the end of a fault to the slowest stream's first token. `None` if one never had any.
    pub recovery_us: Option<u64>,
    pub trials: Vec<Trial>,
    /// For the faults through which every stream must go on.
    pub continuity: Option<Continuity>,
    /// The first thing that went wrong, apart from the faults in its script.
    pub problem: Option<String>,
}

/// From best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Held,
    /// Some trial proved nothing, or the scenario could not be set up.
    Inconclusive,
    /// Some gate did not recover.
    Stuck,
    /// A process ended or fell silent by itself, or a step, such as a revoke, did not complete.
    Failed,
    Violated,
}

/// Plays one scenario, and again only if all that it lacked was a running gate to stop.
pub fn run(scenario: Scenario, options: &Options) -> Outcome {
    let (last, earlier_attempts) =
        repeat(|| attempt(scenario, options).unwrap_or_else(|error| Attempt::unplayed(&error)));
    let (gates, lease_ms) = (ENGINES * scenario.gates_in_each_engine(), millis(options.lease));
    Outcome { scenario, gates, lease_ms, last, earlier_attempts }
}

/// The last attempt, and those before it.
fn repeat(mut attempt: impl FnMut() -> Attempt) -> (Attempt, Vec<Attempt>) {
    let mut earlier = Vec::new();
    loop {
        let last = attempt();
        if !last.lacked_only_a_running_gate() || earlier.len() + 1 == ATTEMPTS {
            return (last, earlier);
        }
        earlier.push(last);
    }
}

/// An error means that it could not be set up. Any later one is a finding.
fn attempt(scenario: Scenario, options: &Options) -> io::Result<Attempt> {
    let folder = tempfile::tempdir_in(&options.scratch)?;
    let mut rig = Rig::start(options, folder.path(), scenario)?;
    let played = scenario.play(&mut rig);
    Ok(rig.finish(played).into())
}

impl Attempt {
    fn unplayed(error: &io::Error) -> Self {
        let problem = Some(format!("could not be set up: {error}"));
        Self { verdict: Verdict::Inconclusive, problem, ..Findings::default().into() }
    }

    fn lacked_only_a_running_gate(&self) -> bool {
        self.verdict == Verdict::Inconclusive
            && self.problem.is_none()
            && self.trials.iter().all(|trial| trial.doubt != Some(Doubt::GateUnchecked))
    }
}

impl From<Findings> for Attempt {
    fn from(Findings { trials, recovery_us, is_stuck, continuity, problem }: Findings) -> Self {
        let tokens_after_bound = trials.iter().map(|trial| trial.tokens_after_bound).sum();
        let admissions_after_bound = trials.iter().map(|trial| trial.admissions_after_bound).sum();
        let verdict = if tokens_after_bound > 0 || admissions_after_bound > 0 {
            Verdict::Violated
        } else if problem.is_some() {
            Verdict::Failed
        } else if is_stuck {
            Verdict::Stuck
        } else if trials.iter().any(|trial| trial.doubt.is_some()) {
            Verdict::Inconclusive
        } else {
            Verdict::Held
        };
        let recovery_us = recovery_us.filter(|_| !is_stuck && problem.is_none());
        Self {
            verdict,
            tokens_after_bound,
            admissions_after_bound,
            recovery_us,
            trials,
            continuity,
            problem,
        }
    }
}

/// Looks until it finds something, or gives `None` after `timeout`.
fn wait_for<T>(timeout: Duration, mut look: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        match look() {
            None if start.elapsed() < timeout => thread::sleep(Duration::from_millis(25)),
            found => return found,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HELD: Trial = Trial {
        promise: Promise::Stop,
        streams: 1,
        refusal_us: 0,
        bound_us: 0,
        tokens_after_bound: 0,
        checks_after_bound: 1,
        admissions_after_bound: 0,
        admissions_tried_after_bound: 1,
        doubt: None,
    };
    const IDLE: Trial = Trial { doubt: Some(Doubt::NoGateRunning), ..HELD };
    const UNCHECKED: Trial = Trial { doubt: Some(Doubt::GateUnchecked), ..HELD };
    const LATE: Trial = Trial { tokens_after_bound: 1, ..HELD };
    const ADMITTED: Trial = Trial { admissions_after_bound: 1, ..HELD };

    fn played(trials: &[Trial]) -> Findings {
        Findings { trials: trials.to_vec(), ..Findings::default() }
    }

    fn stuck(trials: &[Trial]) -> Findings {
        Findings { is_stuck: true, ..played(trials) }
    }

    fn broken(trials: &[Trial]) -> Findings {
        Findings { problem: Some("a revoke never completed".into()), ..played(trials) }
    }

    /// The verdict of each attempt that is made, if they would go like this.
    fn verdicts(attempts: impl IntoIterator<Item = impl Into<Attempt>>) -> Vec<Verdict> {
        let mut attempts = attempts.into_iter();
        let (last, earlier) = repeat(|| attempts.next().unwrap().into());
        earlier.iter().chain([&last]).map(|attempt| attempt.verdict).collect()
    }

    #[test]
    fn an_attempt_with_no_running_gate_is_kept_and_played_again() {
        let expected = [Verdict::Inconclusive, Verdict::Held];
        assert_eq!(verdicts([played(&[HELD, IDLE]), played(&[HELD])]), expected);
        assert_eq!(verdicts((0..9).map(|_| played(&[IDLE]))), [Verdict::Inconclusive; ATTEMPTS]);
    }

    #[test]
    fn any_other_finding_is_final() {
        for (findings, verdict) in [
            (played(&[IDLE, UNCHECKED]), Verdict::Inconclusive),
            (stuck(&[IDLE]), Verdict::Stuck),
            (broken(&[IDLE]), Verdict::Failed),
            (broken(&[IDLE, LATE]), Verdict::Violated),
            (stuck(&[HELD, ADMITTED]), Verdict::Violated),
        ] {
            assert_eq!(verdicts([findings, played(&[HELD])]), [verdict]);
        }
        let unplayed = Attempt::unplayed(&io::ErrorKind::StorageFull.into());
        assert_eq!(verdicts([unplayed, played(&[HELD]).into()]), [Verdict::Inconclusive]);
    }
}
