//! Work over a great many grants, while other grants' streams run.

use std::time::Duration;
use std::{io, thread};

use gate_core::protocol::Instant;
use jiff::Timestamp;
use lab::bench::fleet::{Fleet, Options};
use lab::tree;
use model::api::{Action, ActionRequest, NewGrant};
use model::limits;

use crate::table::Figure::{Bytes, Count, Times};
use crate::table::Table;
use crate::{BYSTANDERS, Settings, settle, start_warm};

/// Ten times the grants may take this many times as long.
const MOST_TIMES: f64 = 12.0;
/// How many of the grants that expire have a request on each gate.
const PROBES: usize = 250;
const POLL: Duration = Duration::from_millis(20);
/// The log has all the expiries once it has stood still for this long.
const QUIET: Duration = Duration::from_secs(3);
const TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Clone, Copy)]
enum Write {
    Import(&'static str),
    OnRoot(Action),
    BySelector(&'static str, Action),
}

const FIRST: &str = "first";
const SECOND: &str = "second";
/// In an order in which each finds a whole tree to work on.
const WRITES: [(&str, Write); 10] = [
    ("import", Write::Import(FIRST)),
    ("set-budget", Write::OnRoot(Action::SetBudget)),
    ("transfer", Write::OnRoot(Action::Transfer)),
    ("pause by selector", Write::BySelector(FIRST, Action::Pause)),
    ("resume by selector", Write::BySelector(FIRST, Action::Resume)),
    ("revoke of the root", Write::OnRoot(Action::Revoke)),
    ("archive", Write::OnRoot(Action::Archive)),
    ("erase", Write::OnRoot(Action::Erase)),
    ("second import", Write::Import(SECOND)),
    ("revoke by selector", Write::BySelector(SECOND, Action::Revoke)),
];

pub fn writes(settings: &Settings, table: &mut Table) -> io::Result<()> {
    let tenth = settings.scaled(25_000).max(3);
    let small = time_writes(settings, table, tenth)?;
    let large = time_writes(settings, table, 10 * tenth)?;
    for (((name, _), small), large) in WRITES.iter().zip(small).zip(large) {
        compare(table, name, small, large);
    }
    Ok(())
}

fn time_writes(settings: &Settings, table: &mut Table, grants: usize) -> io::Result<Vec<Duration>> {
    let mut fleet = start_warm(&settings.fleet(BYSTANDERS))?;
    let time = |(name, write): (&str, Write)| {
        let (baseline, start) = (fleet.begin()?, Instant::now());
        write.send(&fleet, grants).map_err(|it| io::Error::other(format!("{name}: {it}")))?;
        let time = Instant::now().since(start);
        settle(&fleet);
        let what = format!("{name}, {grants} grants");
        table.no_lapse(&what, &fleet.end(&baseline)?)?;
        table.show(&format!("{what}: time"), time);
        await_leases(&fleet, settings.scaled(BYSTANDERS))?;
        Ok(time)
    };
    WRITES.into_iter().map(time).collect()
}

impl Write {
    fn send(self, Fleet { client, .. }: &Fleet, grants: usize) -> io::Result<()> {
        let receipt = match self {
            Self::Import(root) => {
                let leaves = tree::leaves_in(grants);
                return tree::import(client, root, leaves, &NewGrant::default()).map(drop);
            }
            Self::OnRoot(action) => {
                let tokens = (action == Action::SetBudget).then_some(limits::BUDGET_TOKENS.max);
                let owner = (action == Action::Transfer).then(|| "another".to_owned());
                client.act(FIRST, action, &ActionRequest { tokens, owner, ..Default::default() })
            }
            Self::BySelector(root, action) => client.select(action, &tree::all_leaves(root)),
        };
        let is_complete = receipt.map_err(io::Error::other)?.complete;
        is_complete.then_some(()).ok_or_else(|| io::Error::other("its receipt is incomplete"))
    }
}

pub fn expiries(settings: &Settings, table: &mut Table) -> io::Result<()> {
    let tenth = settings.scaled(10_000);
    let small = time_expiries(settings, table, tenth)?;
    let large = time_expiries(settings, table, 10 * tenth)?;
    compare(table, "expiries", small, large);
    Ok(())
}

/// From the deadline until gates refuse the grants and the log has stopped growing.
fn time_expiries(settings: &Settings, table: &mut Table, grants: usize) -> io::Result<Duration> {
    let mut fleet = start_warm(&settings.fleet(BYSTANDERS))?;
    // Time for the import, with room to spare.
    let lead = Duration::from_secs(5 + grants as u64 / 5000);
    let (deadline, expires) = (Instant::now() + lead, Timestamp::now().checked_add(lead));
    let expires = Some(expires.map_err(io::Error::other)?.to_string());
    let leaf = NewGrant { expires, ..NewGrant::default() };
    let keys = tree::import(&fleet.client, FIRST, grants, &leaf)?;
    if deadline.since(Instant::now()) < 3 * fleet.lease {
        return Err(io::Error::other("the import lasted until the deadline"));
    }
    let ends = keys.first().into_iter().chain(keys.last());
    fleet
        .gates
        .probe(keys.iter().step_by(grants.div_ceil(PROBES)).chain(ends).cloned().collect())?;
    thread::sleep(deadline.since(Instant::now() + 2 * fleet.lease));

    let baseline = fleet.begin()?;
    thread::sleep(deadline.since(Instant::now()));
    let last_entry = await_quiet(&fleet)?;
    let (what, last_allow) = (format!("{grants} expiries"), fleet.gates.last_allow()?);
    table.no_lapse(&what, &fleet.end(&baseline)?)?;
    let late = last_allow.since(deadline);
    table.at_most(&format!("{what}: last Allow after the deadline"), late, fleet.lease);
    let time = last_entry.since(deadline).max(late).max(POLL);
    table.show(&format!("{what}: time until the log stands still too"), time);
    Ok(time)
}

/// When the log was last seen to have grown, or the time of the first answer if it never was.
fn await_quiet(fleet: &Fleet) -> io::Result<Instant> {
    let revision = || fleet.client.fleet().map(|it| it.revision).map_err(io::Error::other);
    let (start, mut last) = (Instant::now(), (revision()?, Instant::now()));
    while Instant::now().since(last.1) < QUIET {
        if Instant::now().since(start) > TIMEOUT {
            return Err(io::Error::other("the log never stopped growing"));
        }
        thread::sleep(POLL);
        let found = revision()?;
        if found != last.0 {
            last = (found, Instant::now());
        }
    }
    Ok(last.1)
}

pub fn restart(settings: &Settings, table: &mut Table) -> io::Result<()> {
    let options = Options { idle_grants: settings.scaled(250_000), ..settings.fleet(BYSTANDERS) };
    let mut fleet = start_warm(&options)?;
    let (baseline, start) = (fleet.begin()?, Instant::now());
    fleet.plane.restart()?;
    let time = Instant::now().since(start);
    // Until then, a gate may still have its lease from before.
    thread::sleep(fleet.lease);
    await_leases(&fleet, options.layout.gates)?;
    settle(&fleet);
    let report = fleet.end(&baseline)?;
    let what = format!("SIGKILL with {} idle grants: streams ended", options.idle_grants);
    table.none(&what, report.served.ended_stale);
    table.show("from the kill until it listens", time);
    table.show(
        "longest that a gate was stale",
        Duration::from_millis(report.served.longest_stale_ms),
    );
    table.show("lapses", Count(report.lapses));
    table.show(
        "control plane's peak memory",
        Bytes(report.control_plane.peak_resident_bytes as f64),
    );
    Ok(())
}

pub fn await_leases(fleet: &Fleet, gates: usize) -> io::Result<()> {
    let start = Instant::now();
    while (fleet.gates.health()?.live as usize) < gates {
        if Instant::now().since(start) > TIMEOUT {
            return Err(io::Error::other("a gate never got its lease back"));
        }
        thread::sleep(POLL);
    }
    Ok(())
}

fn compare(table: &mut Table, name: &str, small: Duration, large: Duration) {
    let (what, ratio) =
        (format!("{name}: time, to that for a tenth"), large.div_duration_f64(small));
    table.at_most(&what, Times(ratio), Times(MOST_TIMES));
}
