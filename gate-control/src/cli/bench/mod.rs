//! `haltgate bench`, and what its benchmarks share.

pub(super) mod fleet;
pub(super) mod stop;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::{io, process, thread};

use clap::Subcommand;
use clap::builder::RangedU64ValueParser;
use tokio::signal::unix::{SignalKind, signal};

use super::args::Global;
use super::outcome::{self, Failure, Report, Status};

#[derive(Subcommand)]
pub(super) enum Bench {
    /// Time revokes to the first refusing check, and to the receipt
    ///
    /// It starts a control plane of its own. With --url it uses that one, with throw-away grants.
    Stop(stop::Stop),
    /// Load a control plane of its own with busy gates, agents and an operator
    ///
    /// It reports lapses, tokens refused, stop latency, CPU, memory and the store's growth. A RATE
    /// is a number a second, which may be 0, or `max`.
    Fleet(fleet::Arguments),
}

pub(super) fn run(global: &Global, bench: Bench) -> Result<Report, Failure> {
    match bench {
        Bench::Stop(stop) => stop::run(global, stop),
        Bench::Fleet(arguments) => fleet::run(global, &arguments),
    }
}

pub(super) fn gates() -> Result<Report, Failure> {
    lab::bench::gates::serve().map_err(failed)?;
    Ok(Report::SILENT)
}

/// The flag rises at the first signal, so that the run can clean up. A second ends the process.
fn catch_signals() -> io::Result<Arc<AtomicBool>> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let [mut terminate, mut interrupt] = {
        let _context = runtime.enter();
        [signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]
    };
    let mut wait = move || {
        runtime.block_on(async {
            tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
        });
    };
    let interrupted = Arc::new(AtomicBool::new(false));
    let flag = Arc::clone(&interrupted);
    thread::Builder::new().spawn(move || {
        wait();
        flag.store(true, Relaxed);
        wait();
        outcome::complain("haltgate: interrupted again, so it did not finish cleaning up");
        process::exit(Status::Interrupted as i32)
    })?;
    Ok(interrupted)
}

fn up_to<T: TryFrom<u64> + Clone + Send + Sync>(max: u64) -> RangedU64ValueParser<T> {
    RangedU64ValueParser::new().range(1..=max)
}

fn failed(error: io::Error) -> Failure {
    Failure::new(Status::Refused, error)
}
