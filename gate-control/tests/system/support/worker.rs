//! A gate in a process of its own: this test binary again, taking orders on its standard input.
//!
//! It notes the time before each check, on a clock that all processes share, so a test can tell
//! whether an allowed check began after some event of its own.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use gate_core::protocol::Instant;
use gate_core::{Config, Gate, Permit, Verdict};
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use super::{Process, TIMEOUT, admit, spend, wait_for};

const IS_WORKER: &str = "SYSTEM_TEST_WORKER";
const REPLY: &str = "reply: ";

#[derive(Debug)]
pub struct Worker {
    pub process: Process,
}

/// Consecutive checks with one verdict, and when the last of them began.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Run {
    verdict: String,
    last_began_ns: u64,
}

#[derive(Debug, Serialize, Deserialize)]
enum Order {
    Watch { key: String },
    Runs { key: String },
    Spend { keys: Vec<String>, pace: Duration, tally: PathBuf },
    Endings,
    WallClock,
    LeaseRemaining,
}

/// Allowed tokens, one byte each in a file, so that the count outlives a killed gate.
#[derive(Debug)]
pub struct Tally(NamedTempFile);

impl Tally {
    pub fn new() -> Self {
        Self(NamedTempFile::new().unwrap())
    }

    pub fn count(&self) -> u64 {
        self.0.as_file().metadata().unwrap().len()
    }
}

impl Worker {
    pub fn command(config: &Config) -> Command {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", "support::worker::gate_process", "--ignored", "--nocapture"]);
        command.env_clear().env(IS_WORKER, "1").env("HALTGATE_GATE_NAME", &config.name);
        command.env("HALTGATE_URL", &config.url).env("HALTGATE_TOKEN", &config.token);
        command
    }

    /// Returns once the gate has a lease.
    pub fn start(command: &mut Command) -> Self {
        let process = Process::spawn(command);
        process.read_after(REPLY);
        Self { process }
    }

    /// Admits `key` and checks it without end. Returns once a check has allowed.
    pub fn watch(&self, key: &str) {
        self.ask::<()>(&Order::Watch { key: key.to_owned() });
        self.wait_for(key, Verdict::Allow);
    }

    /// Waits for a check that begins from now on, and has this verdict.
    #[track_caller]
    pub fn wait_for(&self, key: &str, verdict: Verdict) {
        let (now, verdict) = (Instant::now(), verdict.to_string());
        let found = |runs: &Vec<Run>| runs.iter().any(|run| run.verdict == verdict);
        wait_for(&verdict, || self.runs_since(key, now), found);
    }

    /// The verdicts of the checks that began after `instant`, without repeats. Never empty.
    #[track_caller]
    pub fn verdicts_since(&self, key: &str, instant: Instant) -> Vec<String> {
        let runs = wait_for("a check", || self.runs_since(key, instant), |runs| !runs.is_empty());
        runs.into_iter().map(|run| run.verdict).collect()
    }

    #[track_caller]
    pub fn assert_denies_since(&self, key: &str, instant: Instant) {
        let verdicts = self.verdicts_since(key, instant);
        assert!(verdicts.iter().all(|verdict| verdict.starts_with("deny")), "{verdicts:?}");
    }

    /// Starts a stream for each key, which spends a token and sleeps for `pace` until it is ended.
    pub fn spend(&self, keys: Vec<String>, pace: Duration, tally: &Tally) {
        self.ask::<()>(&Order::Spend { keys, pace, tally: tally.0.path().to_owned() });
    }

    /// The verdicts that ended the streams, once all have ended.
    pub fn endings(&self) -> Option<Vec<String>> {
        self.ask(&Order::Endings)
    }

    pub fn wall_clock(&self) -> Timestamp {
        self.ask(&Order::WallClock)
    }

    pub fn lease_remaining(&self) -> Duration {
        self.ask(&Order::LeaseRemaining)
    }

    fn runs_since(&self, key: &str, instant: Instant) -> Vec<Run> {
        let mut runs: Vec<Run> = self.ask(&Order::Runs { key: key.to_owned() });
        runs.retain(|run| run.last_began_ns >= instant.as_nanos());
        runs
    }

    fn ask<T: DeserializeOwned>(&self, order: &Order) -> T {
        self.process.write_line(&serde_json::to_string(order).unwrap());
        serde_json::from_str(&self.process.read_after(REPLY)).unwrap()
    }
}

#[test]
#[ignore = "the entry point of the gate processes that other tests start"]
fn gate_process() {
    if std::env::var_os(IS_WORKER).is_none() {
        return;
    }
    let mut config = Config::from_env().unwrap();
    config.timeout = TIMEOUT;
    let gate = Gate::connect(config).unwrap();
    let mut engine = Engine { gate, runs: HashMap::new(), streams: Vec::new() };
    println!("{REPLY}ready");
    for line in io::stdin().lines() {
        println!("{REPLY}{}", engine.obey(serde_json::from_str(&line.unwrap()).unwrap()));
    }
}

struct Engine {
    gate: Gate,
    runs: HashMap<String, Arc<Mutex<Vec<Run>>>>,
    streams: Vec<JoinHandle<Verdict>>,
}

impl Engine {
    fn obey(&mut self, order: Order) -> Value {
        match order {
            Order::Watch { key } => {
                let permit = admit(&self.gate, &key);
                let runs = Arc::clone(self.runs.entry(key).or_default());
                thread::spawn(move || watch(&permit, &runs));
                Value::Null
            }
            Order::Runs { key } => json!(*self.runs[&key].lock().unwrap()),
            Order::Spend { keys, pace, tally } => {
                for key in keys {
                    let permit = admit(&self.gate, &key);
                    let tally = File::options().append(true).open(&tally).unwrap();
                    self.streams.push(thread::spawn(move || stream(&permit, pace, tally)));
                }
                Value::Null
            }
            Order::Endings if self.streams.iter().all(JoinHandle::is_finished) => {
                self.streams.drain(..).map(|stream| stream.join().unwrap().to_string()).collect()
            }
            Order::Endings => Value::Null,
            Order::WallClock => json!(Timestamp::now()),
            Order::LeaseRemaining => json!(self.gate.status().lease_remaining),
        }
    }
}

fn watch(permit: &Permit, runs: &Mutex<Vec<Run>>) {
    loop {
        let last_began_ns = Instant::now().as_nanos();
        let verdict = permit.check().to_string();
        let mut runs = runs.lock().unwrap();
        runs.pop_if(|run| run.verdict == verdict);
        runs.push(Run { verdict, last_began_ns });
        drop(runs);
        thread::sleep(Duration::from_micros(50));
    }
}

fn stream(permit: &Permit, pace: Duration, mut tally: File) -> Verdict {
    loop {
        match spend(permit, 1) {
            Verdict::Allow => tally.write_all(b".").unwrap(),
            ending => return ending,
        }
        thread::sleep(pace);
        thread::yield_now();
    }
}
