//! Loads that go on at one rate.

use std::io;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::time::Duration;

use lab::bench::fleet::{Achieved, ETCD_MEMBERS, Fleet, Load, Options, Rate, Report, Until};

use crate::table::Figure::{Bytes, Count, Percent, Times};
use crate::table::Table;
use crate::{BYSTANDERS, Settings, start_warm};

pub fn busy(
    settings: &Settings,
    table: &mut Table,
    etcd: Option<PathBuf>,
    budgets: bool,
) -> io::Result<()> {
    let options = Options { etcd, budgets, ..settings.fleet(40) };
    let report = warm_and_run(&options, &Load::NONE, settings.seconds(15), settings.seconds(60))?;
    show_load(table, &options, &report)?;
    let cpu = Percent(report.control_plane.cpu_percent);
    table.at_most("control plane, of a core", cpu, Percent(if budgets { 30.0 } else { 15.0 }));
    let mut written = report.control_plane.written_bytes_per_second as f64;
    if let Some(etcd) = report.etcd {
        table.show("each etcd member, of a core", Percent(etcd.cpu_percent / ETCD_MEMBERS as f64));
        written += etcd.written_bytes_per_second as f64 / ETCD_MEMBERS as f64;
    }
    if budgets {
        let served = report.served;
        table.show("written each second", Bytes(written));
        table.under("tokens that wait", Percent(served.share(served.tokens_waited)), Percent(0.1));
        table.show("of them at a prompt", Percent(served.share(served.prompts_waited)));
    } else {
        table.at_most("written each second", Bytes(written), Bytes(1e6));
    }
    table.none("new audit entries", report.audit_entries);
    Ok(())
}

pub fn many_gates(settings: &Settings, table: &mut Table) -> io::Result<()> {
    let (options, load) = (settings.fleet(200), Load { stops: Rate::PerSecond(2), ..Load::NONE });
    let report = warm_and_run(&options, &load, settings.seconds(15), settings.seconds(300))?;
    show_load(table, &options, &report)?;
    table.show("control plane, of a core", Percent(report.control_plane.cpu_percent));
    table.show("control plane's memory", Bytes(report.control_plane.resident_bytes as f64));
    let stops = achieved(table, "stops", report.calls.stops)?;
    let [p50, p99] = [stops.latency.p50_us, stops.latency.p99_us].map(Duration::from_micros);
    table.show("a stop's receipt, p50", p50);
    table.at_most(&format!("the same, p99 of {}", stops.done), p99, Duration::from_millis(50));
    Ok(())
}

pub fn sub_agents(settings: &Settings, table: &mut Table) -> io::Result<()> {
    let mut fleet = start_warm(&settings.fleet(BYSTANDERS))?;
    let load = Load { sub_agents: Rate::Max, ..Load::NONE };
    let tenth = settings.scaled(100_000) as u64;
    let mut memory_after = |count, total| {
        let report = run(&mut fleet, &load, Until::SubAgents(count))?;
        let what = format!("up to {total} sub-agents");
        table.no_lapse(&what, &report)?;
        let sub_agents = achieved(table, &what, report.calls.sub_agents)?;
        table.show("sub-agents a second", Count(1000 * sub_agents.done / report.duration_ms));
        let memory =
            [report.control_plane, report.gate_processes].map(|it| it.resident_bytes as f64);
        table.show(&format!("control plane's memory after {total}"), Bytes(memory[0]));
        table.show(&format!("gates' memory after {total}"), Bytes(memory[1]));
        io::Result::Ok(memory)
    };
    let (early, late) = (memory_after(tenth, tenth)?, memory_after(9 * tenth, 10 * tenth)?);
    table.at_most("growth of the control plane's memory", Times(late[0] / early[0]), Times(1.2));
    table.at_most("growth of the gates' memory", Times(late[1] / early[1]), Times(1.2));
    Ok(())
}

/// A little more than the target is offered, since no run achieves more than it is offered.
pub fn approvals(settings: &Settings, table: &mut Table) -> io::Result<()> {
    let offered = u32::try_from(settings.scaled(1050)).map_err(io::Error::other)?;
    let load = Load { approvals: Rate::PerSecond(offered), ..Load::NONE };
    let options = settings.fleet(BYSTANDERS);
    let report = warm_and_run(&options, &load, settings.seconds(5), settings.seconds(60))?;
    let what = format!("{offered} automatic calls offered each second");
    table.no_lapse(&what, &report)?;
    let calls = achieved(table, "calls", report.calls.approvals)?;
    table.at_least("calls a second", Count(1000 * calls.done / report.duration_ms), Count(1000));
    table.show("from ask to outcome, p50", Duration::from_micros(calls.latency.p50_us));
    table.show("the same, p99", Duration::from_micros(calls.latency.p99_us));
    table.show("control plane, of a core", Percent(report.control_plane.cpu_percent));
    Ok(())
}

/// With budgets, so that loans count as well as usage.
pub fn store_growth(settings: &Settings, table: &mut Table) -> io::Result<()> {
    let options = Options { budgets: true, streams: settings.scaled(250), ..settings.fleet(4) };
    let (warm_up, time) = (settings.seconds(120), settings.seconds(30 * 60));
    let report = warm_and_run(&options, &Load::NONE, warm_up, time)?;
    show_load(table, &options, &report)?;
    table.show("the store's growth", Bytes(report.store_growth_bytes as f64));
    table.under("the same, in a day", Bytes(report.store_growth_bytes_per_day as f64), Bytes(20e6));
    Ok(())
}

fn warm_and_run(
    options: &Options,
    load: &Load,
    warm_up: Duration,
    time: Duration,
) -> io::Result<Report> {
    let mut fleet = Fleet::start(options)?;
    run(&mut fleet, load, Until::Elapsed(warm_up))?;
    run(&mut fleet, load, Until::Elapsed(time))
}

fn run(fleet: &mut Fleet, load: &Load, until: Until) -> io::Result<Report> {
    fleet.run(load, until, |_, _| ControlFlow::Continue(()))
}

/// With how much of it the gates made, since a starved load would flatter the control plane.
fn show_load(table: &mut Table, options: &Options, report: &Report) -> io::Result<()> {
    let Options { layout, streams, stream, .. } = options;
    let seconds = report.duration_ms as f64 / 1e3;
    let what = format!("{} gates with {streams} streams each, for {seconds:.0} s", layout.gates);
    table.no_lapse(&what, report)?;
    table.show("lapses while starting and warming up", Count(report.earlier_lapses));
    let offered = (layout.gates * streams) as f64 * f64::from(stream.tokens_per_second) * seconds;
    let allowed = 100.0 * report.served.tokens_allowed as f64 / offered;
    table.show("tokens allowed, of those offered", Percent(allowed));
    table.show("all gates, of a core", Percent(report.gate_processes.cpu_percent));
    Ok(())
}

fn achieved(table: &mut Table, what: &str, calls: Option<Achieved>) -> io::Result<Achieved> {
    let calls = calls.ok_or_else(|| io::Error::other("no call was made"))?;
    if let Some(cause) = &calls.first_failure {
        table.none(&format!("{what}: failures, the first with \"{cause}\""), calls.failed);
    }
    Ok(calls)
}
