//! `haltgate chaos`, which reads no setting and reaches no control plane but its own.

use std::time::Duration;
use std::{env, io, thread};

use clap::{Args, ValueEnum};
use serde::Serialize;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

use super::args::Global;
use super::outcome::{self, Failure, Report, Status};
use super::render;
use crate::chaos::{self, Options, Outcome, Scenario, Verdict};
use crate::plane::millis;
use crate::server;

#[derive(Args)]
pub(super) struct Chaos {
    /// Which to run [default: all]
    #[arg(value_name = "SCENARIO")]
    pub scenarios: Vec<Scenario>,
    /// The lease of its control plane
    #[arg(long, value_name = "DURATION", default_value = "500ms")]
    #[arg(value_parser = humantime::parse_duration)]
    pub lease: Duration,
    /// Demand refusal this soon. Well under the lease, it shows what a violation looks like
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    pub bound: Option<Duration>,
}

#[derive(Serialize)]
struct Summary {
    /// The worst of them.
    verdict: Verdict,
    lease_ms: u64,
    scenarios: Vec<Outcome>,
}

pub(super) fn run(global: &Global, chaos: Chaos) -> Result<Report, Failure> {
    if global.url.is_some() {
        let message = "chaos runs only on a control plane of its own; leave --url out";
        return Err(Failure::new(Status::Usage, message));
    }
    server::check_lease(chaos.lease).map_err(|error| Failure::new(Status::Usage, error))?;
    let lease_ms = millis(chaos.lease);
    let scenarios = match play(chaos, global.json) {
        Ok(Some(outcomes)) => outcomes,
        Ok(None) => return Err(Failure::new(Status::Interrupted, "interrupted")),
        Err(error) => return Err(Failure::new(Status::Unknown, format!("no verdict: {error}"))),
    };
    let verdicts = scenarios.iter().map(|outcome| outcome.last.verdict);
    let verdict = verdicts.max().unwrap_or(Verdict::Inconclusive);
    let summary = Summary { verdict, lease_ms, scenarios };
    let report = global.report(&summary, |summary| render::chaos(&summary.scenarios, verdict))?;
    Ok(Report { status: status(verdict), ..report })
}

pub(super) fn engine() -> Result<Report, Failure> {
    chaos::engine::serve().map_err(|error| Failure::new(Status::Refused, error))?;
    Ok(Report::SILENT)
}

/// `None` if a signal came first. The folder is then removed, and the children end with us.
fn play(chaos: Chaos, quiet: bool) -> io::Result<Option<Vec<Outcome>>> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let _context = runtime.enter();
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let scratch = tempfile::Builder::new().prefix("haltgate-chaos-").tempdir()?;
    let options = Options {
        program: env::current_exe()?,
        scratch: scratch.path().to_owned(),
        lease: Duration::from_millis(millis(chaos.lease)),
        bound: chaos.bound,
    };
    let all = Scenario::value_variants().to_vec();
    let scenarios = if chaos.scenarios.is_empty() { all } else { chaos.scenarios };

    let (finish, finished) = oneshot::channel();
    thread::Builder::new().spawn(move || {
        let outcomes = scenarios.iter().zip(1..).map(|(&scenario, number)| {
            if !quiet {
                outcome::complain(&format!("[{number}/{}] {scenario}", scenarios.len()));
            }
            chaos::run(scenario, &options)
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
