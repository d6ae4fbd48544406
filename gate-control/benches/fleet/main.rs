//! Whether a healthy fleet stays up: each load, with its figures and their targets.
//!
//! Status 3 means that a target was missed, and 1 that a benchmark could not be finished.

mod console;
mod disk;
mod faults;
mod large;
mod steady;
mod table;
mod usage;

use std::io;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::{Parser, ValueEnum};
use lab::bench::Layout;
use lab::bench::fleet::{Fleet, Options};
use lab::bench::gates::StreamLoad;
use lab::chaos::Cluster;

use self::table::Table;

/// As `haltgate bench fleet` has by default.
const STREAMS: usize = 256;
const STREAM: StreamLoad =
    StreamLoad { tokens_per_second: 20, prompt_tokens: 200, output_tokens: 500 };
/// How many gates are kept busy while something else is measured.
const BYSTANDERS: usize = 4;

#[derive(Parser)]
struct Settings {
    /// Which to run [default: all]
    benchmarks: Vec<Benchmark>,
    /// Multiplies the numbers of gates, streams, grants and calls, for a quick trial
    #[arg(long, value_name = "FACTOR", default_value_t = 1.0, value_parser = factor)]
    size: f64,
    /// Multiplies how long the steady loads run. Faults keep their lengths
    #[arg(long, value_name = "FACTOR", default_value_t = 1.0, value_parser = factor)]
    time: f64,
    /// The program to measure
    #[arg(long, value_name = "FILE", default_value = env!("CARGO_BIN_EXE_haltgate"))]
    haltgate: PathBuf,
    /// `cargo bench` passes it.
    #[arg(long = "bench", hide = true)]
    _bench: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Benchmark {
    Busy,
    BusyBudgets,
    BusyEtcd,
    BusyBudgetsEtcd,
    LargeWrites,
    Expiries,
    SlowSync,
    LockedStore,
    StalledStore,
    FailedStore,
    FrozenGate,
    FrozenGateEtcd,
    Approvals,
    Restart,
    ManyGates,
    SubAgents,
    StoreGrowth,
    Usage,
    Console,
}

fn main() -> ExitCode {
    let settings = Settings::parse();
    let benchmarks = match settings.benchmarks.as_slice() {
        [] => Benchmark::value_variants(),
        chosen => chosen,
    };
    let mut table = Table::start();
    for benchmark in benchmarks {
        let name = benchmark.to_possible_value().map(|it| it.get_name().to_owned());
        table.section(name.unwrap_or_default(), |table| benchmark.run(&settings, table));
    }
    if (settings.size, settings.time) != (1.0, 1.0) {
        println!("\nThis was a scaled trial. The targets are those of a full run.");
    }
    table.finish()
}

impl Benchmark {
    fn run(self, settings: &Settings, table: &mut Table) -> io::Result<()> {
        match self {
            Self::Busy => steady::busy(settings, table, None, false),
            Self::BusyBudgets => steady::busy(settings, table, None, true),
            Self::BusyEtcd => steady::busy(settings, table, Some(etcd()?), false),
            Self::BusyBudgetsEtcd => steady::busy(settings, table, Some(etcd()?), true),
            Self::LargeWrites => large::writes(settings, table),
            Self::Expiries => large::expiries(settings, table),
            Self::SlowSync => faults::slow_sync(settings, table),
            Self::LockedStore => faults::locked_store(settings, table),
            Self::StalledStore => faults::stalled_store(settings, table),
            Self::FailedStore => faults::failed_store(settings, table),
            Self::FrozenGate => faults::frozen_gate(settings, table, None),
            Self::FrozenGateEtcd => faults::frozen_gate(settings, table, Some(etcd()?)),
            Self::Approvals => steady::approvals(settings, table),
            Self::Restart => large::restart(settings, table),
            Self::ManyGates => steady::many_gates(settings, table),
            Self::SubAgents => steady::sub_agents(settings, table),
            Self::StoreGrowth => steady::store_growth(settings, table),
            Self::Console => console::views(settings, table),
            Self::Usage => usage::month(settings, table),
        }
    }
}

impl Settings {
    /// Never zero.
    #[allow(clippy::cast_possible_truncation, clippy::cast_sign_loss)] // The factor is in (0, 10].
    fn scaled(&self, full: usize) -> usize {
        (full as f64 * self.size).ceil() as usize
    }

    fn seconds(&self, full: u64) -> Duration {
        Duration::from_secs(full).mul_f64(self.time)
    }

    /// That many busy gates, before scaling, on SQLite at the default lease.
    fn fleet(&self, gates: usize) -> Options {
        Options {
            program: self.haltgate.clone(),
            etcd: None,
            lease: None,
            layout: Layout { gates: self.scaled(gates), per_process: 10 },
            streams: self.scaled(STREAMS),
            stream: STREAM,
            budgets: false,
            idle_grants: 0,
        }
    }
}

/// Starts a fleet, and lets every stream's first step and first report pass.
fn start_warm(options: &Options) -> io::Result<Fleet> {
    let fleet = Fleet::start(options)?;
    settle(&fleet);
    Ok(fleet)
}

/// Long enough for whatever has just stalled the control plane to show as a lapse.
fn settle(fleet: &Fleet) {
    std::thread::sleep(2 * fleet.lease);
}

fn etcd() -> io::Result<PathBuf> {
    Cluster::find_program().ok_or_else(|| io::Error::other("no `etcd` is on the PATH"))
}

fn factor(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|it| *it > 0.0 && *it <= 10.0).ok_or("it is above 0, and 10 at most")
}
