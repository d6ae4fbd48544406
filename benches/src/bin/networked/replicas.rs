//! A revoke through one of two replicas on three etcd members, beside that cluster's own watch.

use std::{env, io};

use haltgate_benches::Report;
use haltgate_benches::Target::AtMostTimes;
use lab::bench::{Latencies, OwnPlane, ROUND, Rig, Schedule};

use crate::peers::Etcd;
use crate::stop::{RECEIPT, REFUSAL, WATCH, compare};
use crate::{ALONE, Options, PERIOD, open_grants};

pub fn run(options: &Options, report: &mut Report) -> io::Result<()> {
    if !cfg!(feature = "etcd") {
        report.skip("stops on etcd", "build with --features etcd");
        return Ok(());
    }
    let (program, etcd) = (env::current_exe()?, Etcd::start(3)?);
    let replica = || OwnPlane::start(&program, vec![format!("--etcd={}", etcd.urls.join(","))]);
    let (first, second) = (replica()?, replica()?);
    let mut access = first.access()?;
    let (mut peer, mut grants) = (etcd.peer()?, open_grants(&access.client()?)?);
    // Five processes share the machine, and must be asleep again before the next.
    let schedule = Schedule { calls: ROUND, period: 4 * PERIOD };

    let mut refusals = Vec::new();
    for (place, replica) in [("the same", &first), ("the other", &second)] {
        access.gate.url = replica.url();
        let mut rig = Rig::start(&program, &access, ALONE)?;
        let [mut ours, mut put] = <[Latencies; 2]>::default();
        for _ in 0..options.size(3, 1) {
            ours.extend(rig.revoke(&grants.create(ROUND)?, schedule.period)?);
            put.extend(peer.round(schedule)?);
        }
        let watch = format!("{WATCH}, three members");
        for (what, ours) in [(REFUSAL, &ours.first), (RECEIPT, &ours.answer)] {
            let what = format!("on etcd, gate on {place} replica: {what}");
            for percentile in [50.0, 99.0] {
                report.add(compare(percentile, (&what, ours), (&watch, &put.first)));
            }
        }
        refusals.push((format!("first refusal on {place} replica"), ours.first));
    }
    let [same, other] = [0, 1].map(|place| (&*refusals[place].0, &refusals[place].1));
    report.add(compare(50.0, other, same).target(AtMostTimes(2.0)));
    Ok(())
}
