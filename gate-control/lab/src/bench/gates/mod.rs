//! Gates in processes of their own. This is the parent's side, which gives one order at a time.

mod child;
mod probe;
mod streams;

use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use client::import::trace::Request;
use gate_core::Config;
use gate_core::protocol::Instant;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use self::child::serve;
pub use self::streams::{Served, StreamLoad};
use super::{Replayed, Span};
use crate::chaos::Process;
use crate::chaos::engine::Engine;

/// The hidden subcommand that runs [`serve`].
pub const SUBCOMMAND: &str = "bench-gates";

#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub gates: usize,
    pub per_process: usize,
}

impl Layout {
    /// How many gates each process has.
    pub fn shares(self) -> impl Iterator<Item = usize> {
        let Self { gates, per_process } = self;
        (0..gates).step_by(per_process).map(move |first| per_process.min(gates - first))
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Health {
    /// Gates that have a lease now.
    pub live: u32,
    /// How often any gate's lease has run out.
    pub lapses: u64,
    pub replayed: Replayed,
}

/// Dropping them closes the gates, so that nobody's later stops wait for them.
#[derive(Debug)]
pub struct Gates {
    engines: Vec<Engine>,
    slowest_sync: Duration,
}

/// It holds secrets, so it has no `Debug`.
#[derive(Serialize, Deserialize)]
enum Order {
    Connect { url: String, token: String, tls_files: [Option<PathBuf>; 3], gates: usize },
    Replay { key: String, trace: Vec<Request> },
    StartStreams { keys: Vec<Vec<String>>, load: StreamLoad },
    TakeServed,
    Probe { keys: Vec<String> },
    LastAllow,
    Watch { keys: Vec<String> },
    WatchRunning { keys: Vec<String> },
    Refusals,
    Health,
    Close,
}

impl Gates {
    /// `program` is a `haltgate`. Returns once every gate has a lease.
    pub fn start(program: &Path, config: &Config, layout: Layout) -> io::Result<Self> {
        let Config { url, token, tls, .. } = config;
        let mut all = Self { engines: Vec::new(), slowest_sync: Duration::ZERO };
        for gates in layout.shares() {
            let mut command = Command::new(program);
            command.arg(SUBCOMMAND).env_remove("HALTGATE_TOKEN");
            let engine = Engine { process: Process::spawn(&mut command)? };
            let tls_files = [&tls.ca_file, &tls.cert_file, &tls.key_file].map(Clone::clone);
            let order = Order::Connect { url: url.clone(), token: token.clone(), tls_files, gates };
            let synced = ask(&engine, &order);
            all.engines.push(engine);
            all.slowest_sync = all.slowest_sync.max(synced?);
        }
        Ok(all)
    }

    /// The longest that a gate took from its start to its first lease.
    pub fn slowest_sync(&self) -> Duration {
        self.slowest_sync
    }

    pub fn process_ids(&self) -> impl Iterator<Item = u32> {
        self.engines.iter().map(|engine| engine.process.id())
    }

    pub fn health(&self) -> io::Result<Health> {
        let mut total = Health::default();
        for Health { live, lapses, replayed } in self.ask_all(&Order::Health)? {
            total.live += live;
            total.lapses += lapses;
            total.replayed += replayed;
        }
        Ok(total)
    }

    /// Starts the trace now, dealt out among the processes.
    pub(super) fn replay(&self, trace: &[Request], key: &str) -> io::Result<()> {
        self.engines.iter().enumerate().try_for_each(|(number, engine)| {
            let trace = trace.iter().copied().skip(number).step_by(self.engines.len()).collect();
            ask(engine, &Order::Replay { key: key.to_owned(), trace })
        })
    }

    /// Deals `keys` out evenly among the gates, which run a stream for each from now on.
    pub(super) fn start_streams(
        &self,
        layout: Layout,
        keys: &[String],
        load: StreamLoad,
    ) -> io::Result<()> {
        let mut of_each_gate = keys.chunks((keys.len() / layout.gates).max(1));
        self.engines.iter().zip(layout.shares()).try_for_each(|(engine, gates)| {
            let keys = of_each_gate.by_ref().take(gates).map(Vec::from).collect();
            ask(engine, &Order::StartStreams { keys, load })
        })
    }

    /// What those streams have done since the last call.
    pub(super) fn take_served(&self) -> io::Result<Served> {
        let mut total = Served::default();
        self.ask_all(&Order::TakeServed)?.into_iter().for_each(|served| total += served);
        Ok(total)
    }

    /// Admits one request for each key on every gate, and keeps checking them.
    pub fn probe(&self, keys: Vec<String>) -> io::Result<()> {
        self.ask_all::<()>(&Order::Probe { keys }).map(drop)
    }

    /// When the last of those checks that allowed began.
    pub fn last_allow(&self) -> io::Result<Instant> {
        let last = self.ask_all::<u64>(&Order::LastAllow)?.into_iter().max().filter(|it| *it > 0);
        last.map(Instant::from_nanos).ok_or_else(|| io::Error::other("no probe was ever allowed"))
    }

    /// Runs `meanwhile` with their processes frozen.
    pub fn while_frozen<T>(&mut self, meanwhile: impl FnOnce() -> T) -> io::Result<T> {
        self.engines.iter_mut().try_for_each(|engine| engine.process.freeze())?;
        let outcome = meanwhile();
        self.engines.iter_mut().try_for_each(|engine| engine.process.thaw())?;
        Ok(outcome)
    }

    /// Admits one request for each key on every gate.
    pub fn watch(&self, keys: Vec<String>) -> io::Result<()> {
        self.ask_all::<()>(&Order::Watch { keys }).map(drop)
    }

    /// The same on one gate of each process, where each request also spends a token.
    pub(super) fn watch_running(&self, keys: Vec<String>) -> io::Result<()> {
        self.ask_all::<()>(&Order::WatchRunning { keys }).map(drop)
    }

    /// When each of those was refused. Call it once all of their stops have returned.
    pub fn refusals(&self) -> io::Result<Vec<Span>> {
        self.ask_all(&Order::Refusals).map(Span::merge)
    }

    fn ask_all<T: DeserializeOwned>(&self, order: &Order) -> io::Result<Vec<T>> {
        self.engines.iter().map(|engine| ask(engine, order)).collect()
    }
}

impl Drop for Gates {
    fn drop(&mut self) {
        self.engines.iter().for_each(|engine| _ = ask::<()>(engine, &Order::Close));
    }
}

fn ask<T: DeserializeOwned>(engine: &Engine, order: &Order) -> io::Result<T> {
    engine.ask::<Result<T, String>>(order)?.map_err(io::Error::other)
}
