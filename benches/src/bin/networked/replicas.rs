//! A revoke through one of two replicas on three etcd members, beside that cluster's own watch.

use std::{env, io};

use haltgate_benches::Report;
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
    }
    Ok(())
}
