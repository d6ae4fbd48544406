//! Stops that have a great many grants in their way, or under them.

use std::{io, slice, thread};

use gate_control::api::types::{Action, ActionRequest, Import, ImportRow, NewGrant};
use gate_control::client::Client;
use gate_core::protocol::Instant;
use haltgate_benches::Target::AtMostTimes;
use haltgate_benches::{Report, Row};
use lab::bench::{Latencies, ROUND, Target};

use crate::stop::{RECEIPT, REFUSAL, compare};
use crate::{ALONE, Haltgate, Options, PERIOD};

/// Grants in each branch of a tree.
const BRANCH: u32 = 1000;
/// Stops that are ready before an import begins, since none can be imported while it runs.
const STOCK: usize = 45 * ROUND;

pub fn run(options: &Options, report: &mut Report) -> io::Result<()> {
    let (size, stops) = (options.size(100_000, 10_000), options.size(1000, 100));
    let mut haltgate = Haltgate::start(ALONE)?;

    let (mut idle, mut busy) = (Latencies::default(), Latencies::default());
    let (mut stock, mut number) = (Vec::new(), 0);
    let tree = loop {
        number += 1;
        stock.extend(haltgate.grants.create(STOCK - stock.len())?);
        let tree = stop_during_import(&mut haltgate, &mut stock, number, size, &mut busy)?;
        // As many again with nothing going on, and the same grants in the store.
        while idle.first.count() < busy.first.count() {
            idle.extend(haltgate.rig.revoke(&haltgate.grants.create(ROUND)?, PERIOD)?);
        }
        if busy.first.count() >= stops {
            break tree;
        }
    };
    let what = format!("{REFUSAL}, during an import of {size} grants");
    let receipt = format!("{RECEIPT}, during that import");
    let receipts = compare(99.0, (&receipt, &busy.answer), ("idle", &idle.answer));
    let (busy, idle) = ((what.as_str(), &busy.first), ("idle", &idle.first));
    report.add(compare(50.0, busy, idle));
    report.add(compare(99.0, busy, idle).target(AtMostTimes(3.0)));
    report.add(receipts);

    // A tree can be revoked only once, so the percentiles are of pauses.
    let single = haltgate.grants.create(1)?.remove(0);
    let (mut one, mut all) = (Latencies::default(), Latencies::default());
    for _ in 0..stops / 2 {
        pause(&mut haltgate, &single, &mut one)?;
        pause(&mut haltgate, &tree, &mut all)?;
    }
    let what = format!("pause of a tree of {size} sent to a leaf's refusal");
    let (all, one) = ((what.as_str(), &all.first), ("one grant", &one.first));
    report.add(compare(50.0, all, one));
    report.add(compare(99.0, all, one).target(AtMostTimes(3.0)));
    let revoked = haltgate.rig.revoke(&[tree], PERIOD)?[0];
    let row = Row::new("revoke of that tree sent to a leaf's refusal, once", revoked.first);
    report.add(row.beside("one grant, p99", one.1.quantile(0.99)).target(AtMostTimes(3.0)));
    report.add(Row::new("revoke of that tree sent to its receipt, once", revoked.answer));
    Ok(())
}

/// Imports `size` grants under one root. The target is that root, with the key of a leaf.
pub fn import_tree(client: &Client, number: u32, size: u32) -> io::Result<Target> {
    let root = format!("tree-{number}");
    let row = |index: u32| {
        let name = match index.checked_sub(1).map(|it| (it / BRANCH, it % BRANCH)) {
            None => root.clone(),
            Some((branch, 0)) => format!("{root}/team-{branch}"),
            Some((branch, leaf)) => format!("{root}/team-{branch}/agent-{leaf}"),
        };
        let owner = (index == 0).then(|| "platform".to_owned());
        ImportRow {
            row: index.into(),
            grant: NewGrant { name, owner, ..NewGrant::default() },
            remove: Vec::new(),
        }
    };
    let imported = client.import(&Import { rows: (0..size).map(row).collect() });
    let leaf = imported.map_err(io::Error::other)?.grants.pop().and_then(|grant| grant.key);
    Ok(Target { name: root, key: leaf.ok_or(io::ErrorKind::InvalidData)? })
}

/// Records only the stops that were sent before the import returned.
fn stop_during_import(
    Haltgate { rig, client, .. }: &mut Haltgate,
    stock: &mut Vec<Target>,
    number: u32,
    size: u32,
    latencies: &mut Latencies,
) -> io::Result<Target> {
    thread::scope(|scope| {
        let import = scope.spawn(|| {
            // The importing client would be on another machine, and take no core from the rest.
            _ = rustix::process::nice(19);
            (import_tree(client, number, size), Instant::now())
        });
        let mut samples = Vec::new();
        while !import.is_finished() {
            let outlasted = || io::Error::other("the import outlasted the grants to stop");
            let rest = stock.len().checked_sub(ROUND).ok_or_else(outlasted)?;
            samples.extend(rig.revoke(&stock.split_off(rest), PERIOD)?);
        }
        let (tree, end) = import.join().map_err(|_| io::Error::other("the import panicked"))?;
        latencies.extend(samples.into_iter().filter(|sample| sample.sent < end));
        tree
    })
}

fn pause(haltgate: &mut Haltgate, target: &Target, latencies: &mut Latencies) -> io::Result<()> {
    latencies.extend(haltgate.rig.stop(Action::Pause, slice::from_ref(target), PERIOD)?);
    let resumed = haltgate.client.act(&target.name, Action::Resume, &ActionRequest::default());
    resumed.map(drop).map_err(io::Error::other)
}
