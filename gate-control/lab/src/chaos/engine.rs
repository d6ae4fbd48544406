//! A stand-in for an inference engine, in a process of its own: gates, and a stream on each for
//! every key, spending a token at each step, trying new requests, and recording what happened.
//!
//! Its parent writes one line of JSON for the plan and one for each question, and reads one for
//! each answer. Secrets are therefore in no command line and no environment.

use std::io::{self, Write};
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use gate_core::{Config, Gate, Permit};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::evidence::{Record, StreamSummary, Window};
use super::{Process, TIMEOUT, wait_for};

/// The hidden subcommand that runs [`serve`].
pub const SUBCOMMAND: &str = "chaos-engine";
pub(super) const ENDED: &str = "a gate process ended by itself";
/// An admission costs far more than a check, so one is tried only once in the time of these.
const STEPS_PER_ADMISSION: u32 = 50;

/// It holds secrets, so it has no `Debug`.
#[derive(Clone, Serialize, Deserialize)]
#[allow(missing_debug_implementations)]
pub struct Plan {
    pub name: String,
    pub url: String,
    pub token: String,
    pub gates: u32,
    /// Gates of the same number in two engines with the same seed are clones.
    pub identity_seed: u64,
    /// In groups, whose streams report together.
    pub keys: Vec<Vec<String>>,
    /// The pause after each step.
    pub pace: Duration,
}

/// The parent's side.
#[derive(Debug)]
pub struct Engine {
    pub process: Process,
}

impl Engine {
    /// `program` is a `haltgate`. Returns once every stream is admitted.
    pub fn start(program: &Path, plan: &Plan) -> io::Result<Self> {
        let process = Process::spawn(Command::new(program).env_clear().arg(SUBCOMMAND))?;
        let engine = Self { process };
        engine.ask::<()>(plan)?;
        Ok(engine)
    }

    /// From each gate, about each key of the group at that place in the plan.
    pub fn summarize(&self, group: usize, window: Window) -> io::Result<Vec<StreamSummary>> {
        self.ask(&(group, window))
    }

    /// One line each way. It serves any child that replies with [`answer`].
    pub fn ask<T: DeserializeOwned>(&self, question: &impl Serialize) -> io::Result<T> {
        let question = serde_json::to_string(question)?;
        let answer =
            self.process.write_line(&question).and_then(|()| self.process.read_line(2 * TIMEOUT));
        match answer {
            Ok(Some(answer)) => Ok(serde_json::from_str(&answer)?),
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                Err(io::Error::other(format!("a gate process did not answer: {error}")))
            }
            _ => Err(io::Error::other(ENDED)),
        }
    }
}

/// One key on one gate.
struct Stream {
    gate: Gate,
    key: String,
    permit: Permit,
    record: Record,
}

impl Stream {
    fn start(gate: &Gate, key: &str) -> io::Result<Self> {
        let permit = admit(gate, key)?;
        Ok(Self { gate: gate.clone(), key: key.to_owned(), permit, record: Record::default() })
    }

    fn step(&mut self, tries_admission: bool) {
        self.record.check(|| self.permit.spend(1));
        if tries_admission {
            self.record.admission(|| self.gate.admit_ignoring_scope(&self.key).is_ok());
        }
    }
}

/// The child's side. It returns when its input ends.
pub fn serve() -> io::Result<()> {
    let mut lines = io::stdin().lines();
    let plan: Plan = serde_json::from_str(&lines.next().ok_or(io::ErrorKind::UnexpectedEof)??)?;
    let start = |number| {
        let mut config = Config::new(&plan.url, &plan.token);
        config.name = format!("{}.{number}", plan.name);
        let secret = u128::from(plan.identity_seed) << 32 | u128::from(number);
        Gate::start_as(config, secret.to_be_bytes()).map_err(io::Error::other)
    };
    let gates = (0..plan.gates).map(start).collect::<io::Result<Vec<_>>>()?;
    let start_group = |keys: &Vec<String>| {
        let streams = keys.iter().flat_map(|key| gates.iter().map(|gate| Stream::start(gate, key)));
        streams.collect::<io::Result<Vec<_>>>()
    };
    let streams = plan.keys.iter().map(start_group).collect::<io::Result<Vec<_>>>()?;
    let streams = Arc::new(Mutex::new(streams));

    let running = Arc::clone(&streams);
    thread::Builder::new().spawn(move || {
        let mut next_admission = Instant::now();
        loop {
            let tries_admission = Instant::now() >= next_admission;
            if tries_admission {
                next_admission = Instant::now() + plan.pace * STEPS_PER_ADMISSION;
            }
            let mut streams = running.lock().unwrap_or_else(PoisonError::into_inner);
            streams.iter_mut().flatten().for_each(|stream| stream.step(tries_admission));
            drop(streams);
            thread::sleep(plan.pace);
        }
    })?;

    answer(&())?;
    for line in lines {
        let (group, window): (usize, Window) = serde_json::from_str(&line?)?;
        let streams = streams.lock().unwrap_or_else(PoisonError::into_inner);
        let group = streams.get(group).into_iter().flatten();
        let summaries = Vec::from_iter(group.map(|stream| stream.record.summarize(window)));
        drop(streams);
        answer(&summaries)?;
    }
    Ok(())
}

fn admit(gate: &Gate, key: &str) -> io::Result<Permit> {
    let permit = wait_for(TIMEOUT, || gate.admit_ignoring_scope(key).ok());
    permit.ok_or_else(|| {
        io::Error::other("a gate got no lease; the machine may be too busy for one so short")
    })
}

/// The child's side of [`Engine::ask`].
pub fn answer(value: &impl Serialize) -> io::Result<()> {
    writeln!(io::stdout(), "{}", serde_json::to_string(value)?)
}
