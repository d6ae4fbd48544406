//! Processes in which each listener, like each gate, has a connection and a thread.

use std::net::SocketAddr;
use std::process::{Command, ExitCode};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;
use std::{env, io, thread};

use gate_core::protocol::Instant;
use lab::bench::{Layout, Span};
use lab::chaos::Process;
use lab::chaos::engine::{Engine, answer};
use serde::{Deserialize, Serialize};

use super::{Listener, etcd, relay, valkey};

pub const SUBCOMMAND: &str = "peer";
/// A relay or Valkey can answer, or need not, before the listeners have heard.
const SETTLING: Duration = Duration::from_millis(50);

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Source {
    Relay(SocketAddr),
    Valkey(SocketAddr),
    Etcd(String),
}

#[derive(Serialize, Deserialize)]
pub(super) enum Order {
    Relay,
    Listen(Source, usize),
    Arrivals(usize),
}

/// Each message, and when it came.
type Log = Arc<Mutex<Vec<(Vec<u8>, Instant)>>>;

pub(super) struct Listeners(Vec<Engine>);

impl Listeners {
    pub(super) fn start(source: &Source, layout: Layout) -> io::Result<Self> {
        let start = |listeners| {
            let engine = spawn()?;
            engine.ask::<()>(&Order::Listen(source.clone(), listeners))?;
            Ok(engine)
        };
        layout.shares().map(start).collect::<io::Result<_>>().map(Self)
    }

    /// Waits for that many messages on every listener.
    pub(super) fn arrivals(&self, messages: usize) -> io::Result<Vec<Span>> {
        // Asking at once would take a core from deliveries that are still under way.
        thread::sleep(SETTLING);
        let arrivals = self.0.iter().map(|engine| engine.ask(&Order::Arrivals(messages)));
        arrivals.collect::<io::Result<Vec<_>>>().map(Span::merge)
    }
}

pub(super) fn spawn() -> io::Result<Engine> {
    Ok(Engine { process: Process::spawn(Command::new(env::current_exe()?).arg(SUBCOMMAND))? })
}

/// The child's side.
pub fn serve() -> ExitCode {
    let mut logs = Vec::new();
    let served = io::stdin().lines().try_for_each(|line| match serde_json::from_str(&line?)? {
        Order::Relay => answer(&relay::serve()?),
        Order::Listen(source, listeners) => {
            logs = (0..listeners).map(|_| listen(&source)).collect::<io::Result<_>>()?;
            answer(&())
        }
        Order::Arrivals(messages) => answer(&Span::merge(logs.iter().map(|it| take(it, messages)))),
    });
    served
        .inspect_err(|error| eprintln!("{error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn listen(source: &Source) -> io::Result<Log> {
    let mut listener: Box<dyn Listener> = match source {
        Source::Relay(address) => Box::new(super::connect(*address)?),
        Source::Valkey(address) => Box::new(valkey::Connection::subscribed(*address)?),
        Source::Etcd(url) => Box::new(etcd::Watcher::open(url)?),
    };
    let log = Log::default();
    let heard = Arc::clone(&log);
    thread::Builder::new().spawn(move || {
        while let Ok(message) = listener.receive() {
            let now = Instant::now();
            heard.lock().unwrap_or_else(PoisonError::into_inner).push((message, now));
        }
    })?;
    Ok(log)
}

/// If they never come, the parent gives up and ends this process.
fn take(log: &Log, messages: usize) -> Vec<Span> {
    let lock = || log.lock().unwrap_or_else(PoisonError::into_inner);
    while lock().len() < messages {
        thread::sleep(SETTLING);
    }
    let mut heard = std::mem::take(&mut *lock());
    // A message is its number, padded with zeros.
    heard.sort();
    heard.into_iter().map(|(_, time)| Span::at(time)).collect()
}
