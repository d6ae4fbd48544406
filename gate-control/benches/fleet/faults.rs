//! A store that is slow or has failed, and a gate that is frozen.

use std::path::PathBuf;
use std::time::Duration;
use std::{io, thread};

use client::Client;
use gate_core::protocol::Instant;
use lab::bench::fleet::{Fleet, Options};
use lab::bench::{Gates, Layout, Sample, Timing};
use lab::sqlite::WriteLock;
use model::api::{Action, ActionRequest, NewGrant};

use crate::disk::Disk;
use crate::table::Table;
use crate::{BYSTANDERS, Settings, settle, start_warm};

/// How long a control plane renews leases while an append is stalled.
const STALL_LIMIT: Duration = Duration::from_secs(10);
/// What counts as holding at once: half of the time between two heartbeats.
const AT_ONCE: Duration = Duration::from_millis(50);
/// For the write that runs into a stall to get there.
const HEAD_START: Duration = Duration::from_millis(200);
const CREATES: usize = 5;

pub fn slow_sync(settings: &Settings, table: &mut Table) -> io::Result<()> {
    let (disk, fleet) = start_on_disk(settings)?;
    let (what, time) = ("one sync of 2 s", Duration::from_secs(2));
    stop_during_stall(fleet, table, what, time, |_| disk.stall(), || disk.await_sync())
}

pub fn locked_store(settings: &Settings, table: &mut Table) -> io::Result<()> {
    let fleet = start_warm(&settings.fleet(BYSTANDERS))?;
    let (what, time) = ("another program's lock for 1 s", Duration::from_secs(1));
    stop_during_stall(fleet, table, what, time, |it| WriteLock::take(&it.plane.data()), || Ok(()))
}

/// Stalls a write for `time`, and revokes a grant behind it. The stall lasts as long as what
/// `stall` returns, and counts from the return of `await_stalled`.
fn stop_during_stall<S>(
    mut fleet: Fleet,
    table: &mut Table,
    what: &str,
    time: Duration,
    stall: impl FnOnce(&Fleet) -> io::Result<S>,
    await_stalled: impl FnOnce() -> io::Result<()>,
) -> io::Result<()> {
    fleet.gates.watch(vec![create(&fleet.client, "target")?])?;
    let (baseline, client) = (fleet.begin()?, fleet.client.clone());
    let (stop, write, end) = thread::scope(|scope| {
        let stall = stall(&fleet)?;
        let write = scope.spawn(|| create(&client, "stalled"));
        await_stalled()?;
        let end = Instant::now() + time;
        thread::sleep(HEAD_START);
        let stop = scope.spawn(|| {
            let sent = Instant::now();
            let receipt = client.act("target", Action::Revoke, &ActionRequest::default());
            (Timing { sent, answered: Instant::now(), was_behind: false }, receipt)
        });
        thread::sleep(end.since(Instant::now()));
        drop(stall);
        io::Result::Ok((join(stop)?, join(write)?, end))
    })?;
    settle(&fleet);
    table.no_lapse(what, &fleet.end(&baseline)?)?;
    let (timing, receipt) = stop;
    write.and(receipt.map_err(io::Error::other))?;
    if timing.answered < end {
        return Err(io::Error::other("the revoke returned before its append could have ended"));
    }
    let sample = Sample::pair(&[timing], &fleet.gates.refusals()?)?[0];
    table.at_most("a revoke sent meanwhile, to the last gate's hold", sample.last, AT_ONCE);
    table.show("the same, to its receipt", sample.answer);
    Ok(())
}

pub fn stalled_store(settings: &Settings, table: &mut Table) -> io::Result<()> {
    let (disk, fleet) = start_on_disk(settings)?;
    let client = &fleet.client;
    fleet.gates.probe(vec![create(client, "bystander")?])?;
    settle(&fleet);
    let most = STALL_LIMIT + fleet.lease;
    let allowed_for = thread::scope(|scope| {
        let _stall = disk.stall()?;
        scope.spawn(|| create(client, "stalled"));
        disk.await_sync()?;
        let start = Instant::now();
        thread::sleep(most + 4 * fleet.lease);
        fleet.gates.last_allow().map(|last| last.since(start))
    })?;
    table.at_most("a sync that does not end, to the last Allow", allowed_for, most);
    Ok(())
}

pub fn failed_store(settings: &Settings, table: &mut Table) -> io::Result<()> {
    let (disk, fleet) = start_on_disk(settings)?;
    fleet.gates.probe(vec![create(&fleet.client, "bystander")?])?;
    settle(&fleet);
    disk.fail()?;
    if create(&fleet.client, "lost").is_ok() {
        return Err(io::Error::other("a write was acknowledged, though no sync can succeed"));
    }
    let failed = Instant::now();
    // Long enough for several of the control plane's attempts to recover.
    thread::sleep(10 * fleet.lease);
    let allowed_for = fleet.gates.last_allow()?.since(failed);
    table.at_most("a write that failed to sync, to the last Allow", allowed_for, fleet.lease);
    Ok(())
}

pub fn frozen_gate(
    settings: &Settings,
    table: &mut Table,
    etcd: Option<PathBuf>,
) -> io::Result<()> {
    let mut fleet = start_warm(&Options { etcd, ..settings.fleet(BYSTANDERS) })?;
    let alone = Layout { gates: 1, per_process: 1 };
    let mut frozen = Gates::start(&settings.haltgate, &fleet.access.gate, alone)?;
    let baseline = fleet.begin()?;
    let creates = |name: &str| {
        let start = Instant::now();
        (0..CREATES).try_for_each(|it| create(&fleet.client, &format!("{name}-{it}")).map(drop))?;
        io::Result::Ok(Instant::now().since(start))
    };
    let usual = creates("before")?;
    let delayed = frozen.while_frozen(|| creates("during"))??;
    table.no_lapse("the other gates", &fleet.end(&baseline)?)?;
    table.show(&format!("{CREATES} creates in a row, with no gate frozen"), usual);
    // A fence adds 1% for drift, and the rest is for timers.
    let (wait, most) = (delayed.saturating_sub(usual), fleet.lease.mul_f64(1.05));
    table.at_most("what one frozen gate adds to that; the target is a lease and 5%", wait, most);
    Ok(())
}

fn start_on_disk(settings: &Settings) -> io::Result<(Disk, Fleet)> {
    let disk = Disk::under(&settings.haltgate)?;
    let fleet = start_warm(&Options { program: disk.program(), ..settings.fleet(BYSTANDERS) })?;
    Ok((disk, fleet))
}

/// Returns its key.
fn create(client: &Client, name: &str) -> io::Result<String> {
    let (name, owner) = (name.to_owned(), Some("lab".to_owned()));
    let created = client.create_grant(&NewGrant { name, owner, ..NewGrant::default() });
    Ok(created.map_err(io::Error::other)?.key.unwrap_or_default())
}

fn join<T>(thread: thread::ScopedJoinHandle<'_, T>) -> io::Result<T> {
    thread.join().map_err(|_| io::Error::other("a thread panicked"))
}
