//! A gate's memory follows the grants that are live, and not those that it has ever had.

#[path = "support/counting.rs"]
mod counting;
mod support;

use std::ops::Range;

use counting::live_bytes;
use gate_core::Verdict::Allow;
use gate_core::protocol::{Restrictions, wire};
use support::{Plane, child, grant, loan, with};

const ROOT: u64 = 0;
const BATCH: u64 = 256;
/// A header for each shard of the two tables, made at its first use, and the recent stops.
const KEPT_BYTES: isize = 2 * 4096 * 40 + (16 << 10);

fn sub_agent(id: u64) -> wire::Grant {
    wire::Grant { metered: id.is_multiple_of(2), deadline_ns: Some(id), ..child(id, ROOT) }
}

/// Creates them, and spends on each.
fn run(plane: &mut Plane, ids: Range<u64>) {
    plane.push(ids.clone().map(sub_agent));
    let permits = Vec::from_iter(ids.clone().map(|id| plane.admit(id)));
    let slices = ids.filter(|&id| sub_agent(id).metered).map(|id| loan(id, 100)).collect();
    let update = wire::Update { slices, ..plane.update([]) };
    plane.deliver(update).expect("loans");
    permits.iter().for_each(|permit| assert_eq!(permit.spend(1), Allow));
}

fn complete_and_forget(plane: &mut Plane, ids: Range<u64>) {
    plane.push(ids.clone().map(|id| with(Restrictions::COMPLETED, sub_agent(id))));
    // With one that the gate never had.
    plane.push(ids.chain([u64::MAX]).map(|id| wire::Grant { id, ..wire::Grant::default() }));
    plane.beat();
}

#[test]
fn grants_that_come_and_go_leave_nothing() {
    let mut plane = Plane::serving([grant(ROOT)]);
    let before = live_bytes();
    for batch in 100..200 {
        run(&mut plane, batch * BATCH..(batch + 1) * BATCH);
        complete_and_forget(&mut plane, batch * BATCH..(batch + 1) * BATCH);
    }
    assert!(live_bytes() - before < KEPT_BYTES, "{} bytes more", live_bytes() - before);
}

#[test]
fn grants_that_a_resync_leaves_out_leave_nothing() {
    let mut plane = Plane::serving([grant(ROOT)]);
    let before = live_bytes();
    run(&mut plane, 10_000..30_000);
    plane.connect_with(wire::Welcome { starts_over: true, ..plane.welcome() }).unwrap();
    let update = wire::Update { from: 0, ..plane.update([grant(ROOT)]) };
    plane.deliver(update).unwrap();
    plane.beat();
    assert!(live_bytes() - before < KEPT_BYTES, "{} bytes more", live_bytes() - before);
}
