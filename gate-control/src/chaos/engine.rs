//! A stand-in for an inference engine, in a process of its own: gates, and a stream on each for
//! every key, spending a token at each step and recording what happened.
//!
//! Its parent writes one line of JSON for the plan and one for each question, and reads one for
//! each answer. Secrets are therefore in no command line and no environment.

use std::io::{self, Write};
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use gate_core::{Config, Gate, Permit};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::evidence::{Record, Testimony, Window};
use super::{PATIENCE, Process, wait_for};

/// The hidden subcommand that runs [`serve`].
pub const SUBCOMMAND: &str = "chaos-engine";

/// It holds secrets, so it has no `Debug`.
#[derive(Clone, Serialize, Deserialize)]
#[allow(missing_debug_implementations)]
pub struct Plan {
    pub name: String,
    pub url: String,
    pub token: String,
    pub gates: u32,
    pub keys: Vec<String>,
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

    /// From each gate, about the key at that place in the plan.
    pub fn testify(&self, key: usize, window: Window) -> io::Result<Vec<Testimony>> {
        self.ask(&(key, window))
    }

    fn ask<T: DeserializeOwned>(&self, question: &impl Serialize) -> io::Result<T> {
        self.process.write_line(&serde_json::to_string(question)?)?;
        let answer = self.process.read_line(2 * PATIENCE)?;
        Ok(serde_json::from_str(&answer.ok_or_else(|| io::Error::other("a gate process ended"))?)?)
    }
}

/// The child's side. It returns when its input ends.
pub fn serve() -> io::Result<()> {
    let mut lines = io::stdin().lines();
    let plan: Plan = serde_json::from_str(&lines.next().ok_or(io::ErrorKind::UnexpectedEof)??)?;
    let start = |number| {
        let mut config = Config::new(&plan.url, &plan.token);
        config.name = format!("{}.{number}", plan.name);
        Gate::start(&config).map_err(io::Error::other)
    };
    let gates = (0..plan.gates).map(start).collect::<io::Result<Vec<_>>>()?;
    let stream = |gate, key| Ok((admit(gate, key)?, Record::default()));
    let streams = plan.keys.iter().map(|key| gates.iter().map(|gate| stream(gate, key)).collect());
    let streams: Arc<Mutex<Vec<Vec<_>>>> =
        Arc::new(Mutex::new(streams.collect::<io::Result<_>>()?));

    let running = Arc::clone(&streams);
    thread::Builder::new().spawn(move || {
        loop {
            let mut streams = running.lock().unwrap_or_else(PoisonError::into_inner);
            streams.iter_mut().flatten().for_each(|(permit, record)| record.spend(permit));
            drop(streams);
            thread::sleep(plan.pace);
        }
    })?;

    answer(&())?;
    for line in lines {
        let (key, window): (usize, Window) = serde_json::from_str(&line?)?;
        let streams = streams.lock().unwrap_or_else(PoisonError::into_inner);
        let records = streams.get(key).into_iter().flatten();
        let testimonies = Vec::from_iter(records.map(|(_, record)| record.testify(window)));
        drop(streams);
        answer(&testimonies)?;
    }
    Ok(())
}

fn admit(gate: &Gate, key: &str) -> io::Result<Permit> {
    let permit = wait_for(PATIENCE, || Ok(gate.admit_ignoring_scope(key).ok()))?;
    permit.ok_or_else(|| {
        io::Error::other("a gate got no lease; the machine may be too busy for one so short")
    })
}

fn answer(value: &impl Serialize) -> io::Result<()> {
    writeln!(io::stdout(), "{}", serde_json::to_string(value)?)
}
