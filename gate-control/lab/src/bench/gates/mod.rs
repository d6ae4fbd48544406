//! Gates in processes of their own. This is the parent's side, which gives one order at a time.

mod child;

use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use client::import::trace::Request;
use gate_core::Config;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use self::child::serve;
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
    Watch { keys: Vec<String> },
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

    /// Admits one request for each key on every gate.
    pub(super) fn watch(&self, keys: Vec<String>) -> io::Result<()> {
        self.ask_all::<()>(&Order::Watch { keys }).map(drop)
    }

    /// When each of those was refused. Call it once all of their stops have returned.
    pub(super) fn refusals(&self) -> io::Result<Vec<Span>> {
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
