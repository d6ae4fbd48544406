//! The figures that cross a socket, each beside a floor or a real server in the same run.
//!
//! `networked [--short] [--plot FILE] [NAME]…`. The program also runs itself as the control plane,
//! the gates and the peers' listeners, so that all are of one build.

mod bulk;
mod fleet;
mod floors;
mod footprint;
mod hook;
mod peers;
mod replicas;
mod stop;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;
use std::{env, io};

use clap::Parser;
use gate_control::client::Client;
use haltgate_benches::Report;
use lab::bench::{Grants, Layout, OwnPlane, Rig, gates};

type Benchmark = fn(&Options, &mut Report) -> io::Result<()>;

const BENCHMARKS: &[(&str, Benchmark)] = &[
    ("floors", floors::run),
    ("stop", stop::run),
    ("bulk", bulk::run),
    ("idle", footprint::idle),
    ("sync", footprint::first_sync),
    ("fleet", fleet::run),
    ("replicas", replicas::run),
    ("tool-call", hook::run),
];
/// Between stops, as in `haltgate bench stop`. Every process is asleep again well within it.
const PERIOD: Duration = Duration::from_millis(5);
const ALONE: Layout = Layout { gates: 1, per_process: 1 };

#[derive(Parser)]
struct Options {
    /// Any of floors, stop, bulk, idle, sync, fleet, replicas and tool-call [default: all]
    names: Vec<String>,
    /// Fewer rounds and smaller sizes: a trial of the benchmark, not a result
    #[arg(long)]
    short: bool,
    /// Draw the percentiles of `stop` in this SVG file
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
}

impl Options {
    fn size<T>(&self, full: T, short: T) -> T {
        if self.short { short } else { full }
    }
}

fn main() -> ExitCode {
    match env::args().nth(1).as_deref() {
        Some("serve" | "hook" | "whoami" | gates::SUBCOMMAND) => return gate_control::cli::main(),
        Some(peers::SUBCOMMAND) => return peers::serve(),
        _ => {}
    }
    let options = Options::parse();
    let (mut report, mut all_ran) = (Report::of(options.names.clone()), true);
    for (name, run) in BENCHMARKS {
        if report.wants(name)
            && let Err(error) = run(&options, &mut report)
        {
            report.skip(name, &format!("FAILED: {error}"));
            all_ran = false;
        }
    }
    let outcome = report.finish();
    if all_ran { outcome } else { ExitCode::FAILURE }
}

/// A control plane on SQLite, with gates. The fields are in the order in which they must end.
struct Haltgate {
    rig: Rig,
    grants: Grants,
    client: Client,
    plane: OwnPlane,
}

impl Haltgate {
    fn start(layout: Layout) -> io::Result<Self> {
        let program = env::current_exe()?;
        let plane = OwnPlane::start(&program, Vec::new())?;
        let access = plane.access()?;
        let (client, rig) = (access.client()?, Rig::start(&program, &access, layout)?);
        Ok(Self { rig, grants: open_grants(&client)?, client, plane })
    }
}

fn open_grants(client: &Client) -> io::Result<Grants> {
    Grants::open(client.clone(), Duration::from_secs(3600)).map_err(io::Error::other)
}
