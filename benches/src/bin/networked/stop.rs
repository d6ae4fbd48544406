//! A revoke beside the fastest other ways to tell a process something, in rounds that take turns.

use std::{fs, io};

use haltgate_benches::Target::AtMostTimes;
use haltgate_benches::{Report, Row};
use lab::bench::{Distribution, Latencies, ROUND, Schedule, plot};

use crate::peers::{Etcd, Relay, Valkey};
use crate::{ALONE, Haltgate, Options, PERIOD};

pub const REFUSAL: &str = "revoke sent to first refusal";
pub const RECEIPT: &str = "revoke sent to durable, confirmed receipt";
pub const WATCH: &str = "etcd put to watch";
const PUBLISH: &str = "Valkey publish to subscriber";
const RELAY: &str = "bare two-hop TCP relay";

pub fn run(options: &Options, report: &mut Report) -> io::Result<()> {
    let mut haltgate = Haltgate::start(ALONE)?;
    let (valkey, etcd) = (Valkey::start()?, Etcd::start(1)?);
    let (mut valkey, mut etcd) = (valkey.peer(ALONE)?, etcd.peer()?);
    let mut relay = Relay::peer()?;

    let schedule = Schedule { calls: ROUND, period: PERIOD };
    let [mut ours, mut published, mut put, mut relayed] = <[Latencies; 4]>::default();
    for _ in 0..options.size(10, 2) {
        ours.extend(haltgate.rig.revoke(&haltgate.grants.create(ROUND)?, PERIOD)?);
        published.extend(valkey.round(schedule)?);
        put.extend(etcd.round(schedule)?);
        relayed.extend(relay.round(schedule)?);
    }

    let (refusal, receipt) = ((REFUSAL, &ours.first), (RECEIPT, &ours.answer));
    let (publish, watch) = ((PUBLISH, &published.first), (WATCH, &put.first));
    let relay = (RELAY, &relayed.first);
    report.add(compare(50.0, refusal, relay));
    report.add(compare(50.0, refusal, publish).target(AtMostTimes(1.3)));
    report.add(compare(50.0, refusal, watch).target(AtMostTimes(0.4)));
    report.add(compare(99.0, refusal, publish).target(AtMostTimes(2.0)));
    report.add(compare(99.9, refusal, publish));
    report.add(compare(50.0, receipt, watch).target(AtMostTimes(1.0)));
    report.add(compare(99.0, receipt, watch));
    options.plot.as_ref().map_or(Ok(()), |path| {
        let title = "Time to tell another process, on loopback";
        fs::write(path, plot(title, &[refusal, receipt, publish, watch, relay])?)
    })
}

/// The same percentile of two named distributions.
pub fn compare(percentile: f64, ours: (&str, &Distribution), theirs: (&str, &Distribution)) -> Row {
    let share = percentile / 100.0;
    Row::new(format!("{}, p{percentile}", ours.0), ours.1.quantile(share))
        .beside(format!("{}, p{percentile}", theirs.0), theirs.1.quantile(share))
}
