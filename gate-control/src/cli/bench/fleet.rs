//! `haltgate bench fleet`, which reads no setting and reaches no control plane but its own.

use std::env;
use std::io::{self, IsTerminal, Write};
use std::ops::ControlFlow;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use clap::Args;
use clap::builder::RangedU64ValueParser;
use lab::bench::Layout;
use lab::bench::fleet::{self, Fleet, Load, Options, Rate, Until};
use lab::bench::gates::StreamLoad;
use model::limits;
use serde::Serialize;

use super::{catch_signals, failed, up_to};
use crate::cli::args::Global;
use crate::cli::chaos::find_etcd;
use crate::cli::outcome::{self, Failure, Report, Status};
use crate::cli::render;

/// Of busy grants, and again of idle ones. Every gate holds a copy of them all.
const MOST_GRANTS: u64 = 1_000_000;
const MOST_REQUEST_TOKENS: u64 = 10_000_000;

#[derive(Args)]
pub(in crate::cli) struct Arguments {
    /// How many gates to start on this machine
    #[arg(long, value_name = "N", default_value_t = 40)]
    #[arg(value_parser = up_to::<usize>(limits::GATES.max))]
    gates: usize,
    /// How many of them share a process
    #[arg(long, value_name = "N", default_value_t = 10)]
    #[arg(value_parser = up_to::<usize>(limits::GATES.max))]
    gates_per_process: usize,
    /// Streams on each gate, each with a grant of its own
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = up_to::<usize>(MOST_GRANTS))]
    streams: usize,
    /// Of each stream
    #[arg(long, value_name = "N", default_value_t = 20, value_parser = up_to::<u32>(10_000))]
    tokens_per_second: u32,
    /// The prompt of each request
    #[arg(long, value_name = "N", default_value_t = 200)]
    #[arg(value_parser = RangedU64ValueParser::<u64>::new().range(..=MOST_REQUEST_TOKENS))]
    prompt_tokens: u64,
    /// The output of each request, after which its stream admits the next
    #[arg(long, value_name = "N", default_value_t = 500)]
    #[arg(value_parser = up_to::<u64>(MOST_REQUEST_TOKENS))]
    output_tokens: u64,
    /// Give each stream's grant a budget
    #[arg(long)]
    budgets: bool,
    /// More grants, which no stream uses
    #[arg(long, value_name = "N", default_value_t = 0)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(..=MOST_GRANTS))]
    idle_grants: usize,
    /// Sub-agents that an agent creates and completes
    #[arg(long, value_name = "RATE", default_value = "10")]
    sub_agents: Rate,
    /// Automatic tool calls, each from its ask to its outcome
    #[arg(long, value_name = "RATE", default_value = "10")]
    approvals: Rate,
    /// An operator's changes to a grant
    #[arg(long, value_name = "RATE", default_value = "1")]
    writes: Rate,
    /// An operator's revokes, each of a grant created for it
    #[arg(long, value_name = "RATE", default_value = "5")]
    stops: Rate,
    /// The most connections for each of those four
    #[arg(long, value_name = "N", default_value_t = Load::NONE.connections)]
    #[arg(value_parser = up_to::<u32>(limits::OPEN_REQUESTS.max))]
    connections: u32,
    /// How long to measure
    #[arg(long, value_name = "DURATION", default_value = "30s")]
    #[arg(value_parser = humantime::parse_duration)]
    duration: Duration,
    /// Measure until this many sub-agents are done
    #[arg(long, value_name = "N", conflicts_with = "duration")]
    #[arg(value_parser = up_to::<u64>(u32::MAX.into()))]
    until_sub_agents: Option<u64>,
    /// How long to run before measuring
    #[arg(long, value_name = "DURATION", default_value = "5s")]
    #[arg(value_parser = humantime::parse_duration)]
    warm_up: Duration,
    /// The lease of its control plane [default: 500ms, or 5s on etcd]
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    lease: Option<Duration>,
    /// Keep the store on three etcd members of its own
    #[arg(long)]
    etcd: bool,
}

#[derive(Serialize)]
pub(in crate::cli) struct Summary {
    pub gates: usize,
    pub streams_per_gate: usize,
    pub tokens_per_second: u32,
    pub budgets: bool,
    pub idle_grants: usize,
    #[serde(flatten)]
    pub report: fleet::Report,
}

pub(super) fn run(global: &Global, arguments: &Arguments) -> Result<Report, Failure> {
    let options = arguments.options(global).map_err(|it| Failure::new(Status::Usage, it))?;
    let interrupted = catch_signals().map_err(failed)?;
    if !global.json {
        outcome::complain(&format!("starting {}", render::count(arguments.gates as u64, "gate")));
    }
    let mut fleet = Fleet::start(&options).map_err(failed)?;
    let mut phase = |name, until| {
        let progress = progress((!global.json).then_some(name), &interrupted);
        let report = fleet.run(&arguments.load(), until, progress);
        // Relaxed: the flag publishes nothing but itself.
        if interrupted.load(Relaxed) {
            return Err(Failure::new(Status::Interrupted, "interrupted"));
        }
        report.map_err(failed)
    };
    phase("warming up", Until::Elapsed(arguments.warm_up))?;
    let until = arguments.until_sub_agents.map(Until::SubAgents);
    let report = phase("measuring", until.unwrap_or(Until::Elapsed(arguments.duration)))?;

    let &Arguments { gates, streams, tokens_per_second, budgets, idle_grants, .. } = arguments;
    let summary = Summary {
        gates,
        streams_per_gate: streams,
        tokens_per_second,
        budgets,
        idle_grants,
        report,
    };
    global.report(&summary, render::bench_fleet)
}

impl Arguments {
    fn options(&self, global: &Global) -> Result<Options, String> {
        if global.url.is_some() {
            return Err(
                "bench fleet runs only on a control plane of its own; leave --url out".into()
            );
        }
        if self.gates as u64 * self.streams as u64 > MOST_GRANTS {
            return Err(format!("--gates times --streams may be {MOST_GRANTS} at most"));
        }
        if self.until_sub_agents.is_some() && self.sub_agents == Rate::ZERO {
            return Err("--until-sub-agents needs --sub-agents above 0".into());
        }
        if self.duration.is_zero() {
            return Err("--duration must be above 0".into());
        }
        self.lease.map(server::check_lease).transpose().map_err(|it| it.to_string())?;
        let &Self { tokens_per_second, prompt_tokens, output_tokens, .. } = self;
        Ok(Options {
            program: env::current_exe().map_err(|it| it.to_string())?,
            etcd: self.etcd.then(find_etcd).transpose()?,
            lease: self.lease,
            layout: Layout { gates: self.gates, per_process: self.gates_per_process },
            streams: self.streams,
            stream: StreamLoad { tokens_per_second, prompt_tokens, output_tokens },
            budgets: self.budgets,
            idle_grants: self.idle_grants,
        })
    }

    fn load(&self) -> Load {
        let &Self { sub_agents, approvals, writes, stops, connections, .. } = self;
        Load { sub_agents, approvals, writes, stops, connections }
    }
}

/// With a `phase` to name: one line that a terminal overwrites, or a line now and then in a log.
fn progress(
    phase: Option<&str>,
    interrupted: &AtomicBool,
) -> impl FnMut(Duration, u64) -> ControlFlow<()> {
    let (end, period_s) = if io::stderr().is_terminal() { ("\x1b[K\r", 1) } else { ("\n", 10) };
    let mut next_s = 0;
    move |elapsed, sub_agents| {
        if let Some(phase) = phase.filter(|_| elapsed.as_secs() >= next_s) {
            let (seconds, done) = (elapsed.as_secs(), render::count(sub_agents, "sub-agent"));
            _ = write!(io::stderr(), "{phase}: {seconds} s, {done}{end}");
            next_s = seconds + period_s;
        }
        // Relaxed: the flag publishes nothing but itself.
        if interrupted.load(Relaxed) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }
}
