//! `haltgate chaos`, which reads no setting and reaches no control plane but its own.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, io, thread};

use clap::builder::RangedU64ValueParser;
use clap::{Args, ValueEnum};
use lab::chaos::{self, Cluster, Options, Outcome, Scenario, Verdict};
use model::limits;
use model::time::millis;
use serde::Serialize;
use server::{DEFAULT_LEASE, OpenError, REPLICA_LEASE};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

use super::args::Global;
use super::outcome::{self, Failure, Report, Status};
use super::render;

#[derive(Args)]
pub(super) struct Chaos {
    /// Which to run [default: all, and those on etcd if it finds an `etcd` to run]
    #[arg(value_name = "SCENARIO")]
    pub scenarios: Vec<Scenario>,
    /// The lease of its control plane [default: 500ms, or 5s on etcd]
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    pub lease: Option<Duration>,
    /// Demand refusal this soon. Well under the lease, it shows what a violation looks like
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    pub bound: Option<Duration>,
    /// The size of the tree in large-write
    #[arg(long, value_name = "N", default_value_t = 50_000)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(3..=limits::IMPORT_ROWS.max))]
    pub grants: usize,
}

#[derive(Serialize)]
struct Summary {
    /// The worst of them.
    verdict: Verdict,
    scenarios: Vec<Outcome>,
}

pub(super) fn run(global: &Global, mut chaos: Chaos) -> Result<Report, Failure> {
    if global.url.is_some() {
        let message = "chaos runs only on a control plane of its own; leave --url out";
        return Err(Failure::new(Status::Usage, message));
    }
    chaos
        .lease
        .map(server::check_lease)
        .transpose()
        .map_err(|it| Failure::new(Status::Usage, it))?;
    let etcd = find_etcd();
    if chaos.scenarios.is_empty() {
        let can_play = |scenario: &&Scenario| etcd.is_ok() || !scenario.needs_etcd();
        chaos.scenarios.extend(Scenario::value_variants().iter().filter(can_play));
        if let Err(cause) = &etcd {
            outcome::complain(&format!("leaving out the scenarios on etcd: {cause}"));
        }
    } else if let Err(cause) = &etcd
        && chaos.scenarios.iter().any(|scenario| scenario.needs_etcd())
    {
        return Err(Failure::new(Status::Usage, cause));
    }
    let scenarios = match play(chaos, etcd.ok(), global.json) {
        Ok(Some(outcomes)) => outcomes,
        Ok(None) => return Err(Failure::new(Status::Interrupted, "interrupted")),
        Err(error) => return Err(Failure::new(Status::Unknown, format!("no verdict: {error}"))),
    };
    let verdicts = scenarios.iter().map(|outcome| outcome.last.verdict);
    let verdict = verdicts.max().unwrap_or(Verdict::Inconclusive);
    let summary = Summary { verdict, scenarios };
    let report = global.report(&summary, |summary| render::chaos(&summary.scenarios, verdict))?;
    Ok(Report { status: status(verdict), ..report })
}

pub(super) fn engine() -> Result<Report, Failure> {
    chaos::engine::serve().map_err(|error| Failure::new(Status::Refused, error))?;
    Ok(Report::SILENT)
}

pub(super) fn find_etcd() -> Result<PathBuf, String> {
    if !cfg!(feature = "etcd") {
        return Err(OpenError::BuiltWithoutEtcd.to_string());
    }
    let missing = || "no `etcd` is on the PATH; install it, or set HALTGATE_ETCD_BINARY".to_owned();
    Cluster::find_program().ok_or_else(missing)
}

/// `None` if a signal came first. The folder is then removed, and the children end with us.
fn play(chaos: Chaos, etcd: Option<PathBuf>, quiet: bool) -> io::Result<Option<Vec<Outcome>>> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let _context = runtime.enter();
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let scratch = tempfile::Builder::new().prefix("haltgate-chaos-").tempdir()?;
    let Chaos { scenarios, lease, bound, grants } = chaos;
    let (program, folder) = (env::current_exe()?, scratch.path().to_owned());
    let options = move |scenario: Scenario| {
        let usual = if scenario.needs_etcd() { REPLICA_LEASE } else { DEFAULT_LEASE };
        let lease = Duration::from_millis(millis(lease.unwrap_or(usual)));
        Options {
            program: program.clone(),
            scratch: folder.clone(),
            lease,
            bound,
            etcd: etcd.clone(),
            large_write_grants: grants,
        }
    };

    let (finish, finished) = oneshot::channel();
    thread::Builder::new().spawn(move || {
        let outcomes = scenarios.iter().zip(1..).map(|(&scenario, number)| {
            if !quiet {
                outcome::complain(&format!("[{number}/{}] {scenario}", scenarios.len()));
            }
            chaos::run(scenario, &options(scenario))
        });
        finish.send(outcomes.collect())
    })?;
    runtime.block_on(async {
        tokio::select! {
            outcomes = finished => outcomes.map(Some).map_err(io::Error::other),
            _ = terminate.recv() => Ok(None),
            _ = interrupt.recv() => Ok(None),
        }
    })
}

fn status(verdict: Verdict) -> Status {
    match verdict {
        Verdict::Held => Status::Complete,
        Verdict::Inconclusive => Status::Unknown,
        Verdict::Stuck | Verdict::Failed | Verdict::Violated => Status::Refused,
    }
}
