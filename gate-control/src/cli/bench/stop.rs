//! `haltgate bench stop`. It reaches a control plane other than its own only if `--url` names one.

use std::io::{self, IsTerminal, Write};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{env, fs};

use clap::Args;
use client::Client;
use client::import::trace::{self, Request};
use gate_core::Config;
use lab::bench::{
    self, Access, Findings, Grants, Layout, Options, OwnPlane, Percentiles, Replayed,
};
use model::api::{Code, NewToken, Role};
use model::limits;
use serde::Serialize;

use super::{catch_signals, failed, up_to};
use crate::cli::args::Global;
use crate::cli::new_file::NewFile;
use crate::cli::outcome::{Failure, Report, Status};
use crate::cli::render;

/// How long grants outlive twice the schedule, if the command is killed before it removes them.
const SPARE_LIFETIME: Duration = Duration::from_secs(3600);

#[derive(Args)]
pub(in crate::cli) struct Stop {
    /// How many grants to revoke
    #[arg(long, value_name = "N", default_value_t = 2000)]
    #[arg(value_parser = up_to::<usize>(limits::BENCH_STOPS.max))]
    stops: usize,
    /// Revokes a second
    #[arg(long, value_name = "N", default_value_t = 200, value_parser = up_to::<u32>(100_000))]
    rate: u32,
    /// How many gates to start on this machine
    #[arg(long, value_name = "N", default_value_t = 3)]
    #[arg(value_parser = up_to::<usize>(limits::GATES.max))]
    gates: usize,
    /// How many of them share a process
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = up_to::<usize>(limits::GATES.max))]
    gates_per_process: usize,
    /// Have the gates serve these requests meanwhile: CSV or JSON Lines of timestamp, prompt_tokens, output_tokens
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Bring the trace's arrivals this many times closer together
    #[arg(long, value_name = "N", default_value_t = 1, requires = "trace")]
    #[arg(value_parser = up_to::<u32>(1_000_000))]
    speed: u32,
    /// Draw the percentiles in a new SVG file
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
    /// With --url: the gates' token [default: a throw-away one, which only an admin can create]
    #[arg(long, value_name = "FILE")]
    gate_token_file: Option<PathBuf>,
}

#[derive(Serialize)]
pub(in crate::cli) struct Summary {
    pub stops: u64,
    pub rate: u32,
    pub gates: usize,
    pub first_gate: Percentiles,
    pub last_gate: Percentiles,
    pub receipt: Percentiles,
    pub behind_schedule: u64,
    pub fenced_receipts: u64,
    pub lapses: u64,
    pub trace: Option<Trace>,
}

#[derive(Serialize)]
pub(in crate::cli) struct Trace {
    pub requests: u64,
    /// From the first arrival to the last, at the speed that it was played.
    pub span_ms: u64,
    #[serde(flatten)]
    pub replayed: Replayed,
}

pub(super) fn run(global: &Global, stop: Stop) -> Result<Report, Failure> {
    if global.url.is_none() && stop.gate_token_file.is_some() {
        return Err(Failure::new(Status::Usage, "--gate-token-file needs --url"));
    }
    let options = Options {
        program: env::current_exe().map_err(failed)?,
        layout: Layout { gates: stop.gates, per_process: stop.gates_per_process },
        stops: stop.stops,
        rate: stop.rate,
        trace: stop.trace.as_deref().map(|path| read_trace(path, stop.speed)).transpose()?,
    };
    let interrupted = catch_signals().map_err(failed)?;
    let picture = stop.plot.as_deref().map(NewFile::create).transpose()?;
    let progress = |done| {
        if !global.json {
            show_progress(done, stop.stops);
        }
        // Relaxed: the flag publishes nothing but itself.
        if interrupted.load(Relaxed) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    };
    let findings = match &global.url {
        Some(_) => on_theirs(global, &stop, &options, progress),
        None => on_our_own(&options, progress),
    }?;
    if interrupted.load(Relaxed) {
        return Err(Failure::new(
            Status::Interrupted,
            "interrupted; its grants and gates are gone",
        ));
    }
    if let Some(mut picture) = picture {
        picture.append(&draw(&findings, &stop).map_err(failed)?)?;
        picture.keep()?;
    }
    global.report(&summarize(&findings, &options), render::bench)
}

fn on_our_own(
    options: &Options,
    progress: impl FnMut(usize) -> ControlFlow<()>,
) -> Result<Findings, Failure> {
    let plane = OwnPlane::start(&options.program, Vec::new()).map_err(failed)?;
    let access = plane.access().map_err(failed)?;
    let mut grants = Grants::open(Client::new(&access.operator)?, lifetime(options))?;
    bench::run(options, &access, &mut grants, progress).map_err(failed)
}

/// Whatever happens, it tries to remove all that it made, and says what is left.
fn on_theirs(
    global: &Global,
    stop: &Stop,
    options: &Options,
    progress: impl FnMut(usize) -> ControlFlow<()>,
) -> Result<Findings, Failure> {
    let given_token = stop.gate_token_file.as_deref().map(read_token).transpose()?;
    let (operator, client) = (global.config()?, global.client()?);
    let mut grants = Grants::open(client.clone(), lifetime(options))?;
    let (name, makes_token) = (grants.root().to_owned(), given_token.is_none());

    let token = given_token.map_or_else(|| create_token(&client, &name), Ok);
    let has_token_to_revoke = makes_token && token.is_ok();
    let findings = token.and_then(|token| {
        let mut gate: Config = operator.clone();
        gate.token = token;
        let access = Access { operator, gate, direct: None };
        bench::run(options, &access, &mut grants, progress).map_err(failed)
    });

    let mut left = Vec::new();
    if let Err(error) = grants.remove() {
        left.push(format!(
            "`haltgate revoke {name}` and `haltgate grant archive {name}` ({error})"
        ));
    }
    if has_token_to_revoke && let Err(error) = client.revoke_token(&name, None) {
        left.push(format!("`haltgate token revoke {name}` ({error})"));
    }
    if !left.is_empty() {
        let message = format!("could not clean up; run {}", left.join(", and "));
        return Err(Failure::new(Status::Incomplete, message));
    }
    findings
}

fn create_token(client: &Client, name: &str) -> Result<String, Failure> {
    match client.create_token(&NewToken { name: name.to_owned(), role: Role::Gate, under: None }) {
        Ok(receipt) => Ok(receipt.key.unwrap_or_default()),
        Err(error) if error.code() == Some(Code::Forbidden) => Err(Failure::new(
            Status::Refused,
            "its gates need a token; give --gate-token-file, or run it with an admin's token",
        )),
        Err(error) => Err(error.into()),
    }
}

fn read_token(path: &Path) -> Result<String, Failure> {
    let token = fs::read_to_string(path).map_err(|error| {
        Failure::new(Status::Usage, format!("cannot read {}: {error}", path.display()))
    })?;
    Ok(token.trim().to_owned())
}

fn read_trace(path: &Path, speed: u32) -> Result<Vec<Request>, Failure> {
    let hasten = |request: Request| Request { arrival: request.arrival / speed, ..request };
    Ok(trace::read(path)?.into_iter().map(hasten).collect())
}

fn lifetime(options: &Options) -> Duration {
    SPARE_LIFETIME + Duration::from_secs(2 * options.stops as u64) / options.rate
}

fn summarize(Findings { latencies, fenced, health }: &Findings, options: &Options) -> Summary {
    let trace = options.trace.as_ref().map(|trace| Trace {
        requests: trace.len() as u64,
        span_ms: trace.last().map_or(0, |last| model::time::millis(last.arrival)),
        replayed: health.replayed,
    });
    Summary {
        stops: latencies.answer.count(),
        rate: options.rate,
        gates: options.layout.gates,
        first_gate: latencies.first.percentiles(),
        last_gate: latencies.last.percentiles(),
        receipt: latencies.answer.percentiles(),
        behind_schedule: latencies.behind,
        fenced_receipts: *fenced,
        lapses: health.lapses,
        trace,
    }
}

fn draw(Findings { latencies, .. }: &Findings, stop: &Stop) -> io::Result<String> {
    let (stops, gates) = (latencies.answer.count(), stop.gates as u64);
    let title = format!(
        "Time from sending a revoke: {} on {}",
        render::count(stops, "stop"),
        render::count(gates, "gate")
    );
    let lines = [
        ("first gate refuses", &latencies.first),
        ("last gate refuses", &latencies.last),
        ("receipt", &latencies.answer),
    ];
    bench::plot(&title, &lines)
}

/// One line that a terminal overwrites, or a line for each round in a log.
fn show_progress(done: usize, stops: usize) {
    let mut stderr = io::stderr();
    let end = if stderr.is_terminal() && done < stops { '\r' } else { '\n' };
    _ = write!(stderr, "[{done}/{stops}] stops{end}");
}
