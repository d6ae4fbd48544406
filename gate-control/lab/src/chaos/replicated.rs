//! The faults of two replicas on three etcd members.
//!
//! Where replicas take turns, the first turn drives every gate to the one whose turn is next.

use std::io;

use gate_core::protocol::Instant;

use super::Proxy;
use super::plane::{MEMBERS, REPLICAS};
use super::rig::Rig;

/// In leases: long enough to deny any gate that has found no other way.
const OUTAGE: f64 = 1.1;

pub(super) fn kill_replica(rig: &mut Rig) -> io::Result<()> {
    (0..REPLICAS).try_for_each(|number| {
        rig.stop_during(|rig| rig.replica(number).kill())?;
        rig.pause(OUTAGE);
        rig.replica(number).launch()
    })
}

pub(super) fn freeze_replica(rig: &mut Rig) -> io::Result<()> {
    (0..REPLICAS).try_for_each(|number| {
        rig.stop_during(|rig| {
            rig.replica(number).process()?.freeze()?;
            rig.pause(OUTAGE);
            Ok(())
        })?;
        rig.replica(number).process()?.thaw()
    })
}

pub(super) fn kill_member(rig: &mut Rig) -> io::Result<()> {
    for places_after_leader in [1, 0] {
        let member = (rig.plane.cluster()?.leader()? + places_after_leader) % MEMBERS;
        rig.stop_during(|rig| {
            rig.plane.cluster()?.kill(member);
            rig.pause(OUTAGE);
            Ok(())
        })?;
        rig.plane.cluster()?.restart(member)?;
        rig.plane.cluster()?.await_leader()?;
    }
    Ok(())
}

pub(super) fn rolling_restart(rig: &mut Rig) -> io::Result<()> {
    for number in 0..REPLICAS {
        rig.stop_during(|rig| {
            rig.replica(number).terminate()?;
            rig.replica(number).launch()
        })?;
    }
    for member in 0..MEMBERS {
        rig.stop_during(|rig| {
            rig.plane.cluster()?.restart(member)?;
            rig.plane.cluster()?.await_leader()
        })?;
        // As an operator would, it lets the gates renew their leases before the next.
        rig.pause(0.4);
    }
    rig.pause(OUTAGE);
    Ok(())
}

/// Every stop goes through the second replica, while the gates are on the first.
pub(super) fn cut_off_replica(rig: &mut Rig) -> io::Result<()> {
    rig.client = rig.plane.client_through(1)?;
    rig.unbroken(|rig| {
        confine_to_first(rig);
        rig.stop()?;
        rig.replica(1).open();
        rig.replica(0).to_etcd.iter().for_each(Proxy::swallow);
        rig.stop()?;
        rig.pause(OUTAGE);
        rig.replica(0).to_etcd.iter().for_each(Proxy::heal);
        Ok(())
    })?;

    confine_to_first(rig);
    rig.heal()?;
    rig.replica(0).to_etcd.iter().for_each(Proxy::swallow);
    rig.outage(Rig::stop)?;
    rig.recover(|rig| {
        rig.replica(0).to_etcd.iter().for_each(Proxy::heal);
        Ok(())
    })
}

/// The leader is left, since it is the one that might still answer.
pub(super) fn lost_quorum(rig: &mut Rig) -> io::Result<()> {
    let cluster = rig.plane.cluster()?;
    let leader = cluster.leader()?;
    let followers = || (0..MEMBERS).filter(|member| *member != leader);
    followers().for_each(|member| cluster.kill(member));
    let start = Instant::now();
    rig.stop_during(|rig| {
        rig.hold_to_lease(start);
        rig.recover(|rig| followers().try_for_each(|member| rig.plane.cluster()?.restart(member)))
    })
}

/// Returns once every gate has either moved there or lost its lease.
fn confine_to_first(rig: &mut Rig) {
    rig.replica(1).link.retarget(None);
    rig.replica(1).link.sever();
    rig.pause(OUTAGE);
}
