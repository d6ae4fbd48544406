//! A thousand gates: how soon the last one refuses, and whether they all stay and come back.

use std::time::{Duration, Instant};
use std::{io, thread};

use haltgate_benches::Figure::{Count, Percent};
use haltgate_benches::Target::{AtMost, AtMostTimes};
use haltgate_benches::{Report, Row};
use lab::bench::{Latencies, Layout, Schedule};

use crate::footprint::share_of_a_core;
use crate::peers::Valkey;
use crate::stop::compare;
use crate::{Haltgate, Options};

/// A round is one stop, after this pause, in which the fleet finishes the last. It is prime, so as not to keep step with heartbeats.
const PAUSE: Duration = Duration::from_millis(293);
/// Stops for each time that a grant is set running. They end before its reports are forgotten.
const RUNNING_ROUND: usize = 10;
/// Long enough for every gate to be struck off.
const FREEZE: Duration = Duration::from_secs(4);
const RETURN_TIMEOUT: Duration = Duration::from_secs(30);

pub fn run(options: &Options, report: &mut Report) -> io::Result<()> {
    let (gates, stops) = (1000, options.size(100, 20));
    let soak = Duration::from_secs(options.size(300, 5));
    let layout = Layout { gates: gates as usize, per_process: 250 };

    // Before and after, not in turns: the gates' heartbeats would slow Valkey down.
    let mut published = Latencies::default();
    fan_out(layout, stops / 2, &mut published)?;

    let few = Layout { gates: layout.shares().count(), per_process: 1 };
    let alone = revoke_running(&mut Haltgate::start(few)?, stops)?;

    let mut haltgate = Haltgate::start(layout)?;
    let (start, ours) = (Instant::now(), revoke(&mut haltgate, stops)?);
    let running = revoke_running(&mut haltgate, stops)?;
    let rest = soak.saturating_sub(start.elapsed()).max(soak / 10);
    let used = share_of_a_core(haltgate.plane.process_id(), rest)?;
    let (health, soaked) = (haltgate.rig.gates.health()?, start.elapsed().as_secs());
    let killed = Instant::now();
    haltgate.plane.restart()?;
    let restarted = await_return(&mut haltgate, gates, killed)?;
    haltgate.plane.freeze_for(FREEZE)?;
    let thawed = await_return(&mut haltgate, gates, Instant::now())?;
    drop(haltgate);

    fan_out(layout, stops / 2, &mut published)?;

    let last = format!("revoke sent to the last refusal of {gates} gates");
    let subscriber = format!("Valkey publish to the last of {gates} subscribers");
    let (last, subscriber) = ((&*last, &ours.last), (&*subscriber, &published.last));
    let of_few = format!("the same, for a grant that runs on {} of them", few.gates);
    let (of_few, alone) = ((&*of_few, &running.last), ("with only those gates", &alone.last));
    report.add(compare(50.0, last, subscriber).target(AtMostTimes(2.0)));
    report.add(compare(99.0, last, subscriber));
    report.add(compare(50.0, of_few, subscriber).target(AtMostTimes(0.2)));
    report.add(compare(50.0, of_few, alone).target(AtMostTimes(3.0)));
    report.add(compare(99.0, of_few, alone));
    let receipt = format!("revoke sent to a receipt for {gates} gates, p50");
    report.add(Row::new(receipt, ours.answer.quantile(0.5)));
    let lapses = Count(health.lapses.try_into().unwrap_or(u32::MAX).max(gates - health.live));
    let stale =
        Row::new(format!("times that any of {gates} gates was stale in {soaked} s"), lapses);
    report.add(stale.target(AtMost(Count(0))));
    let heartbeats = format!("control plane with {gates} idle gates, share of a core");
    report.add(Row::new(&heartbeats, Percent(used)));
    for (fault, (missing, took)) in [("a kill and restart", restarted), ("a freeze", thawed)] {
        let lost = Row::new(format!("gates that did not return after {fault}"), Count(missing));
        report.add(lost.target(AtMost(Count(0))));
        report.add(Row::new(format!("the last gate's return after {fault}"), took));
    }
    Ok(())
}

fn revoke(haltgate: &mut Haltgate, stops: usize) -> io::Result<Latencies> {
    let mut latencies = Latencies::default();
    for _ in 0..stops {
        latencies.extend(haltgate.rig.revoke(&haltgate.grants.create(1)?, PAUSE)?);
    }
    Ok(latencies)
}

fn revoke_running(haltgate: &mut Haltgate, stops: usize) -> io::Result<Latencies> {
    let mut latencies = Latencies::default();
    for _ in 0..stops / RUNNING_ROUND {
        let targets = haltgate.grants.create(RUNNING_ROUND)?;
        latencies.extend(haltgate.rig.revoke_running(&targets, PAUSE)?);
    }
    Ok(latencies)
}

fn fan_out(layout: Layout, messages: usize, latencies: &mut Latencies) -> io::Result<()> {
    let mut valkey = Valkey::start()?.peer(layout)?;
    for _ in 0..messages {
        latencies.extend(valkey.round(Schedule { calls: 1, period: PAUSE })?);
    }
    Ok(())
}

/// How many gates got no new lease, and how long after `start` the others had one.
fn await_return(
    haltgate: &mut Haltgate,
    gates: u32,
    start: Instant,
) -> io::Result<(u32, Duration)> {
    loop {
        let listed = haltgate.client.gates().map_err(io::Error::other)?.gates;
        let back = listed.iter().filter(|gate| gate.state == "live" && gate.lease_age_ms.is_some());
        let (missing, took) = (gates.saturating_sub(back.map(|_| 1).sum()), start.elapsed());
        if missing == 0 {
            // The gates' own word for it: each must admit a new grant, and then refuse it.
            haltgate.rig.revoke(&haltgate.grants.create(1)?, PAUSE)?;
        }
        if missing == 0 || took > RETURN_TIMEOUT {
            return Ok((missing, took));
        }
        thread::sleep(PAUSE / 4);
    }
}
