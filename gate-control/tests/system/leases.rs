//! A gate that loses its control plane denies everything within one lease, and recovers unaided.

use std::time::Duration;

use gate_control::api::types::Outcome;
use gate_core::protocol::Instant;
use gate_core::{Gate, Reason, Verdict};

use crate::support::*;

#[test]
fn killed_control_plane_denies_within_a_lease_and_gates_recover() {
    let mut plane = Plane::start(SHORT_LEASE);
    let key = plane.admin().create("agent");
    let workers = ["a", "b"].map(|name| plane.worker(name));
    workers.iter().for_each(|worker| worker.watch(&key));

    plane.kill();
    assert_stale_within_a_lease(&workers, &key);

    plane.restart();
    workers.iter().for_each(|worker| worker.wait_for(&key, Verdict::Allow));
}

#[test]
fn frozen_control_plane_denies_within_a_lease_and_gates_recover() {
    let plane = Plane::start(SHORT_LEASE);
    let key = plane.admin().create("agent");
    let workers = ["a", "b"].map(|name| plane.worker(name));
    workers.iter().for_each(|worker| worker.watch(&key));

    plane.process().freeze();
    assert_stale_within_a_lease(&workers, &key);

    plane.process().thaw();
    workers.iter().for_each(|worker| worker.wait_for(&key, Verdict::Allow));
}

#[test]
fn black_holed_link_denies_within_a_lease_and_gates_recover() {
    let plane = Plane::start(SHORT_LEASE);
    let (key, link) = (plane.admin().create("agent"), plane.link());
    let workers =
        ["a", "b"].map(|name| Worker::start(&mut Worker::command(&plane.config_over(&link, name))));
    workers.iter().for_each(|worker| worker.watch(&key));

    link.swallow();
    assert_stale_within_a_lease(&workers, &key);

    link.heal();
    workers.iter().for_each(|worker| worker.wait_for(&key, Verdict::Allow));
}

#[test]
fn gate_is_stale_until_its_first_sync() {
    let mut plane = Plane::start(SHORT_LEASE);
    let key = plane.admin().create("agent");
    plane.kill();

    let gate = Gate::start(plane.config("early")).unwrap();
    wait_for("a failed dial", || gate.status().problem, Option::is_some);
    assert_eq!(refusal(&gate, &key), Some(Reason::Stale));

    plane.restart();
    wait_for_verdict(&admit(&gate, &key), Verdict::Allow);
}

#[test]
fn sigterm_exits_cleanly_with_gates_connected() {
    let mut plane = Plane::start(SHORT_LEASE);
    let key = plane.admin().create("agent");
    let workers = [plane.worker("gate")];
    workers[0].watch(&key);

    assert_eq!(plane.terminate().code(), Some(0));
    assert_stale_within_a_lease(&workers, &key);

    plane.restart();
    workers[0].wait_for(&key, Verdict::Allow);
}

#[test]
fn shorter_lease_after_a_restart_still_fences_by_the_longer() {
    let mut plane = Plane::start(Duration::from_secs(4));
    let (key, link) = (plane.admin().create("agent"), plane.link());
    let worker = Worker::start(&mut Worker::command(&plane.config_over(&link, "cut-off")));
    worker.watch(&key);
    link.swallow();
    plane.lease = Duration::from_millis(50);
    plane.restart();
    // By now the log's latest lease is the short one, and the long one is still running.
    plane.restart();

    let receipt = plane.admin().act("agent", "revoke");
    let returned = Instant::now();

    assert!(receipt.gates.iter().all(|gate| gate.outcome == Outcome::Fenced), "{receipt:?}");
    assert_eq!(worker.verdicts_since(&key, returned), ["deny (stale)"]);
}

/// Call once the fault is in place: any heartbeat that was answered was sent before then.
#[track_caller]
fn assert_stale_within_a_lease(workers: &[Worker], key: &str) {
    let deadline = Instant::now() + SHORT_LEASE;
    for worker in workers {
        assert_eq!(worker.verdicts_since(key, deadline), ["deny (stale)"]);
    }
}
