//! Stepping the wall clock, on either side, changes neither a lease nor a fence.

use std::thread;
use std::time::Duration;

use gate_control::api::types::{Fleet, State};
use gate_core::protocol::Instant;
use gate_core::{Reason, Verdict};
use jiff::Timestamp;
use serde_json::json;

use crate::support::*;

const HOUR: i64 = 3_600;
const LEASE: Duration = Duration::from_secs(2);

#[test]
fn stepping_a_gates_wall_clock_leaves_its_lease_unchanged() {
    let (plane, clock) = (Plane::start(LEASE), Preload::wall_clock());
    let key = plane.admin().create("agent");
    let worker = Worker::start(clock.govern(&mut Worker::command(&plane.config("gate"))));
    worker.watch(&key);
    let began = Instant::now();

    for offset in [HOUR, -HOUR] {
        clock.set(offset);
        assert_off_by(worker.wall_clock(), offset);
        wait_for_renewal(&worker);
    }
    assert_eq!(worker.verdicts_since(&key, began), ["allow"]);

    plane.process().freeze();
    let deadline = Instant::now() + LEASE;
    clock.set(-2 * HOUR);
    assert_eq!(worker.verdicts_since(&key, deadline), ["deny (stale)"]);
}

#[test]
fn stepping_the_control_planes_wall_clock_leaves_leases_unchanged() {
    let (mut plane, clock) = (Plane::new(LEASE), Preload::wall_clock());
    plane.launch(clock.govern(&mut plane.serve()));
    let (admin, worker) = (plane.admin(), plane.worker("gate"));
    let key = admin.create("agent");
    worker.watch(&key);
    let began = Instant::now();

    for (name, offset) in [("ahead", HOUR), ("behind", -HOUR)] {
        clock.set(offset);
        admin.create(name);
        assert_off_by(admin.show(name).created_at, offset);
        wait_for_renewal(&worker);
    }

    assert_eq!(worker.verdicts_since(&key, began), ["allow"]);
    assert_eq!(admin.get("/v1/fleet").ok::<Fleet>().lease_ms, 2_000);
    assert!(admin.verify().valid);
}

#[test]
fn stepping_the_control_planes_wall_clock_neither_hastens_nor_stalls_a_fence() {
    for offset in [HOUR, -HOUR] {
        let (mut plane, clock) = (Plane::new(Duration::from_secs(1)), Preload::wall_clock());
        plane.launch(clock.govern(&mut plane.serve()));
        let (admin, link) = (plane.admin(), plane.link());
        let key = admin.create("agent");
        let worker = Worker::start(&mut Worker::command(&plane.config_over(&link, "cut-off")));
        worker.watch(&key);
        link.swallow();

        let returned = thread::scope(|scope| {
            scope.spawn(|| {
                wait_until("the commit", || admin.show("agent").state == State::Revoked);
                clock.set(offset);
            });
            admin.act("agent", "revoke");
            Instant::now()
        });

        assert_eq!(worker.verdicts_since(&key, returned), ["deny (stale)"]);
    }
}

#[test]
fn expiry_caused_by_a_wrong_wall_clock_can_be_undone() {
    let (mut plane, clock) = (Plane::new(LEASE), Preload::wall_clock());
    plane.launch(clock.govern(&mut plane.serve()));
    let key = plane.admin().create_with("agent", json!({ "expires": "30m" }));
    let gate = plane.gate("gate");
    let permit = admit(&gate, &key);

    clock.set(HOUR);
    wait_for_verdict(&permit, Verdict::Deny(Reason::Expired));
    clock.set(0);
    plane.admin().act_with("agent", "extend", json!({ "expires": "30m" }));

    wait_for_verdict(&admit(&gate, &key), Verdict::Allow);
}

/// Shows that the library is really in use.
#[track_caller]
fn assert_off_by(reading: Timestamp, offset_s: i64) {
    let seen_s = reading.as_second() - Timestamp::now().as_second();
    assert!((seen_s - offset_s).abs() < 600, "off by {seen_s} s, not {offset_s} s");
}

#[track_caller]
fn wait_for_renewal(worker: &Worker) {
    let mut last = worker.lease_remaining();
    wait_until("a renewal", || {
        let remaining = worker.lease_remaining();
        assert!(remaining <= LEASE, "{remaining:?}");
        remaining > std::mem::replace(&mut last, remaining)
    });
}
