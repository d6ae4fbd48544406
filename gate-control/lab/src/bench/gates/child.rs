//! The process that holds gates. Unless it is told to load them, only their own threads have work.

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use gate_core::{Config, Gate, Permit};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::Serialize;
use tokio::task::JoinSet;

use super::probe::Probe;
use super::streams::Streams;
use super::{Health, Order};
use crate::bench::traffic::Traffic;
use crate::bench::watch::Watch;
use crate::bench::{Span, TIMEOUT};
use crate::chaos::engine::answer;

/// Less than the parent's, so that it hears why.
const SYNC_TIMEOUT: Duration = Duration::from_secs(50);
const RETRY: Duration = Duration::from_millis(5);

#[derive(Default)]
struct Child {
    gates: Vec<Gate>,
    traffic: Traffic,
    streams: Streams,
    probe: Probe,
    watches: Vec<Arc<Watch>>,
    watch_tasks: JoinSet<()>,
}

/// Obeys the orders on standard input, until that ends.
pub fn serve() -> io::Result<()> {
    // A gate has several descriptors. If this fails, starting one too many says so.
    let limit = getrlimit(Resource::Nofile);
    _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_time().build()?;
    let _context = runtime.enter();
    let mut child = Child::default();
    io::stdin().lines().try_for_each(|line| child.obey(serde_json::from_str(&line?)?))
}

impl Child {
    fn obey(&mut self, order: Order) -> io::Result<()> {
        match order {
            Order::Connect { url, token, tls_files, gates } => {
                let mut config = Config::new(url, token);
                [config.tls.ca_file, config.tls.cert_file, config.tls.key_file] = tls_files;
                config.timeout = SYNC_TIMEOUT;
                reply(self.connect(&config, gates))
            }
            Order::Replay { key, trace } => {
                reply(self.traffic.play(self.gates.clone(), key, trace))
            }
            Order::StartStreams { keys, load } => {
                reply(self.streams.start(&self.gates, keys, load))
            }
            Order::TakeServed => reply(Ok(self.streams.take())),
            Order::Probe { keys } => reply(self.start_probe(&keys)),
            Order::LastAllow => reply(Ok(self.probe.last_allow_ns())),
            Order::Watch { keys } => reply(self.watch(&keys, 0, 0)),
            Order::WatchRunning { keys } => reply(self.watch(&keys, self.gates.len() - 1, 1)),
            Order::Refusals => reply(self.refusals()),
            Order::Health => reply(Ok(self.health())),
            Order::Close => {
                // Together, since each may wait for a control plane that is gone.
                thread::scope(|all| self.gates.iter().for_each(|it| _ = all.spawn(|| it.close())));
                reply(Ok(()))
            }
        }
    }

    /// Returns the longest that one took.
    fn connect(&mut self, config: &Config, gates: usize) -> io::Result<Duration> {
        (1..=gates).try_fold(Duration::ZERO, |slowest, number| {
            let (mut config, start) = (config.clone(), Instant::now());
            config.name = format!("bench:{}.{number}", config.name);
            self.gates.push(Gate::connect(config).map_err(io::Error::other)?);
            Ok(slowest.max(start.elapsed()))
        })
    }

    fn start_probe(&mut self, keys: &[String]) -> io::Result<()> {
        let permits = self.gates.iter().flat_map(|gate| keys.iter().map(|key| admit(gate, key)));
        self.probe = Probe::start(permits.collect::<io::Result<_>>()?)?;
        Ok(())
    }

    fn watch(&mut self, keys: &[String], first_gate: usize, tokens: u64) -> io::Result<()> {
        for gate in &self.gates[first_gate..] {
            let start = |key: &String| admit(gate, key).inspect(|permit| _ = permit.spend(tokens));
            let permits = keys.iter().map(start).collect::<io::Result<_>>()?;
            let watch = Watch::new(permits);
            self.watch_tasks.spawn(Arc::clone(&watch).keep());
            self.watches.push(watch);
        }
        Ok(())
    }

    fn refusals(&mut self) -> io::Result<Vec<Span>> {
        let (watches, _keepers) =
            (std::mem::take(&mut self.watches), std::mem::take(&mut self.watch_tasks));
        if watches.iter().any(|watch| watch.allows_any()) {
            return Err(io::Error::other("VIOLATED: a check allowed after its stop had returned"));
        }
        // A gate that was fenced hears of the stop only when it is back.
        let heard = |watch: &Arc<Watch>| persist(|| watch.refusals().ok_or("it stayed stale"));
        watches.iter().map(heard).collect::<io::Result<Vec<_>>>().map(Span::merge)
    }

    fn health(&self) -> Health {
        let mut health = Health { replayed: self.traffic.so_far(), ..Health::default() };
        for metrics in self.gates.iter().map(Gate::metrics) {
            health.live += u32::from(!metrics.status.lease_remaining.is_zero());
            health.lapses += metrics.lapses;
        }
        health
    }
}

fn admit(gate: &Gate, key: &str) -> io::Result<Permit> {
    persist(|| gate.admit_ignoring_scope(key))
}

fn persist<T, E: std::fmt::Display>(attempt: impl Fn() -> Result<T, E>) -> io::Result<T> {
    let start = Instant::now();
    loop {
        match attempt() {
            Err(_) if start.elapsed() < TIMEOUT / 4 => thread::sleep(RETRY),
            outcome => {
                return outcome.map_err(|why| io::Error::other(format!("a gate gave up: {why}")));
            }
        }
    }
}

fn reply(outcome: io::Result<impl Serialize>) -> io::Result<()> {
    answer(&outcome.map_err(|error| error.to_string()))
}
