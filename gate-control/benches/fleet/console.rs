//! The console on a large store: each view's first answer, and many consoles open at once.
//!
//! It sends the requests that the views send, and draws nothing.

use std::error::Error;
use std::time::{Duration, Instant};
use std::{io, thread};

use jiff::Timestamp;
use lab::bench::fleet::{Fleet, Options};
use ledger::{Command, Commit, Decision, fixtures};
use life_cycle::{Location, OpenStore};
use model::api::{Action, ActionRequest, AuditQuery};
use store::{Appended, Folder, Retention, SnapshotNeed, Storage};

use crate::large::await_leases;
use crate::table::Figure::{Count, Percent};
use crate::table::Table;
use crate::{BYSTANDERS, Settings, settle, start_warm};

const TARGET: Duration = Duration::from_millis(200);
const CONSOLES: usize = 10;
/// The console's spacing while the log never rests.
const REFRESH: Duration = Duration::from_millis(400);
const ENTRIES_PER_APPEND: usize = 2000;
/// Its entries are among the oldest, and the rest of the log is about its neighbours.
const AGENT: &str = "idle-0/0/0";

const EVERY_VIEW: [&str; 2] = ["fleet", "approvals/stats"];
const VIEWS: [(&str, &[&str]); 8] = [
    ("overview", &["overview", "approvals?mine=true&after=0&limit=5"]),
    ("grants", &["grants?roots=true&limit=50"]),
    ("an open branch", &["grants?parent=idle-0/0&limit=50"]),
    (
        "a team",
        &[
            "grants/idle-0",
            "grants?parent=idle-0&limit=50",
            "audit?grant=idle-0&before=9007199254740991",
        ],
    ),
    ("approvals", &["approvals?state=pending&after=0&limit=100"]),
    ("gates", &["gates"]),
    ("audit", &["audit?before=9007199254740991"]),
    ("audit, by kind", &["audit?kind=revoke&before=9007199254740991"]),
];
const CHART: &str = "usage?since=23h&every=hour&by=team&top=6&max_age_ms=30000";

pub fn views(settings: &Settings, table: &mut Table) -> io::Result<()> {
    let idle_grants = settings.scaled(100_000);
    let options = Options { idle_grants, ..settings.fleet(BYSTANDERS) };
    let mut fleet = start_warm(&options)?;
    fleet.plane.kill();
    write_log(&fleet, idle_grants, settings.scaled(1_000_000)).map_err(io::Error::other)?;
    fleet.plane.restart()?;
    await_leases(&fleet, options.layout.gates)?;
    settle(&fleet);

    let browser = Browser::new(&fleet);
    let summary = fleet.client.fleet().map_err(io::Error::other)?;
    table.show("entries in the log", Count(summary.revision));
    for (view, routes) in VIEWS {
        table.under(
            &format!("{view}: first answer"),
            browser.time(EVERY_VIEW.iter().chain(routes))?,
            TARGET,
        );
    }
    let receipts = summary.recent_stops.iter().map(|id| format!("receipts/{id}"));
    table.under("stops: first answer", browser.time(receipts)?, TARGET);
    table.under("a grant's whole history", time_history(&fleet)?, TARGET);
    table.under("the usage chart, for the first console", browser.time([CHART])?, TARGET);
    table.under("the usage chart, for the next", browser.time([CHART])?, TARGET);

    let (baseline, until) = (fleet.begin()?, Instant::now() + settings.seconds(40));
    thread::scope(|scope| {
        let views = VIEWS.iter().cycle().take(CONSOLES);
        let open =
            |&(_, routes): &(_, &'static [&str])| scope.spawn(|| browser.watch(routes, until));
        Vec::from_iter(views.map(open))
            .into_iter()
            .try_for_each(|it| it.join().map_err(|_| io::ErrorKind::Other)?)
    })?;
    settle(&fleet);
    let report = fleet.end(&baseline)?;
    table.show(
        "ten consoles: the control plane's share of a core",
        Percent(report.control_plane.cpu_percent),
    );
    table.no_lapse("ten consoles", &report)
}

struct Browser {
    agent: ureq::Agent,
    url: String,
    authorization: String,
}

impl Browser {
    fn new(fleet: &Fleet) -> Self {
        let agent = ureq::Agent::config_builder().proxy(None).build().into();
        Self {
            agent,
            url: fleet.plane.url(),
            authorization: format!("Bearer {}", fleet.access.operator.token),
        }
    }

    /// One after another, where a browser sends four at once.
    fn time(&self, routes: impl IntoIterator<Item = impl AsRef<str>>) -> io::Result<Duration> {
        let began = Instant::now();
        for route in routes {
            let request = self.agent.get(format!("{}/v1/{}", self.url, route.as_ref()));
            let answer = request
                .header("Authorization", &self.authorization)
                .call()
                .map_err(io::Error::other)?;
            io::copy(&mut answer.into_body().into_reader(), &mut io::sink())?;
        }
        Ok(began.elapsed())
    }

    fn watch(&self, routes: &[&str], until: Instant) -> io::Result<()> {
        while Instant::now() < until {
            self.time(EVERY_VIEW.iter().chain(routes).chain([&CHART]))?;
            thread::sleep(REFRESH);
        }
        Ok(())
    }
}

fn time_history(fleet: &Fleet) -> io::Result<Duration> {
    let (began, mut before, mut entries) = (Instant::now(), u64::MAX, 0);
    while before > 0 {
        let query =
            AuditQuery { grant: Some(AGENT.into()), before: Some(before), ..AuditQuery::default() };
        let page = fleet.client.audit(&query).map_err(io::Error::other)?;
        (before, entries) = (page.next, entries + page.entries.len());
    }
    // Its creation, its own pause and resume, and its parent's.
    (entries >= 5)
        .then(|| began.elapsed())
        .ok_or_else(|| io::Error::other("the history lacks entries"))
}

/// Pauses and resumes, straight into the store. Through the API, each would wait for the disk and the gates.
fn write_log(
    fleet: &Fleet,
    grants: usize,
    entries: usize,
) -> Result<(), Box<dyn Error + Send + Sync>> {
    let folder = Folder::lock(&fleet.plane.data())?;
    #[allow(irrefutable_let_patterns, reason = "only a build with etcd has another kind")]
    let OpenStore::Sqlite(mut store) =
        Location::new(&folder, None, Retention::default())?.open(&folder)?.0
    else {
        return Err("the store is not on SQLite".into());
    };
    let (mut ledger, mut position) = store.load()?;
    let leaves = (1..grants).cycle().map(|number| format!("idle-0/{}/{number}", number / 1000));
    let names = [AGENT.to_owned(), "idle-0/0".to_owned()].into_iter().chain(leaves);
    let mut writes = names.flat_map(|name| {
        [Action::Pause, Action::Resume].map(|action| {
            let request =
                ActionRequest { reason: Some("a reason".into()), ..ActionRequest::default() };
            fixtures::request(
                &fleet.access.operator.token,
                Command::Act { name: name.clone(), action, request },
                "",
            )
        })
    });
    for _ in 0..entries.div_ceil(ENTRIES_PER_APPEND) {
        let mut commit = Commit::default();
        for write in writes.by_ref().take(ENTRIES_PER_APPEND) {
            if let Decision::Applied(entry) = ledger.execute(&write, Timestamp::now())? {
                commit.entries.push(entry);
            }
        }
        let Appended::At(end) = store.append(position, &commit)? else {
            return Err("another writer".into());
        };
        position = end;
        while store.snapshot_need() == SnapshotNeed::Busy {
            thread::sleep(Duration::from_millis(1));
        }
        store.snapshot(ledger.take_snapshot());
    }
    Ok(store.close()?)
}
