//! Copies of one process share a gate's identity, and neither may speak for the other.

use std::time::Duration;

use gate_core::{Gate, Permit, Reason, Verdict};

use crate::support::*;

/// Long enough to start a clone in, and short enough to wait out.
const LEASE: Duration = Duration::from_secs(3);
const IDENTITY: [u8; 16] = [7; 16];

/// A gate that has a lease and a request, and no link; and its clone, which has taken its place.
struct Clones {
    permit: Permit,
    clone: Gate,
    _original: (Gate, Proxy),
}

impl Clones {
    fn start(first: &Plane, second: &Plane) -> Self {
        let (key, link) = (first.admin().create("agent"), first.link());
        let original = Gate::start_as(first.config_over(&link, "gate"), IDENTITY).unwrap();
        let permit = admit(&original, &key);
        link.swallow();
        let clone = Gate::start_as(second.config("gate"), IDENTITY).unwrap();
        admit(&clone, &key);
        Self { permit, clone, _original: (original, link) }
    }

    #[track_caller]
    fn assert_stopped_through(&self, plane: &Plane) {
        assert!(plane.admin().act("agent", "revoke").complete);
        assert_eq!(self.permit.check(), Verdict::Deny(Reason::Stale));
    }
}

#[test]
fn clone_does_not_confirm_for_a_gate_that_is_cut_off() {
    let plane = Plane::start(LEASE);
    Clones::start(&plane, &plane).assert_stopped_through(&plane);
}

#[test]
fn clone_does_not_say_goodbye_for_a_gate_that_is_cut_off() {
    let plane = Plane::start(LEASE);
    let clones = Clones::start(&plane, &plane);
    clones.clone.close();
    clones.assert_stopped_through(&plane);
}

#[test]
fn streams_from_before_a_restart_are_assumed_to_exist() {
    let mut plane = Plane::start(LEASE);
    let clones = Clones::start(&plane, &plane);
    plane.restart();
    clones.assert_stopped_through(&plane);
}

#[test]
#[cfg(feature = "etcd")]
fn clone_does_not_confirm_for_a_gate_of_a_dead_replica() {
    let etcd = Etcd::start(1, &[]);
    let [mut first, second] = etcd.replicas(LEASE);
    let clones = Clones::start(&first, &second);
    first.kill();
    clones.assert_stopped_through(&second);
}

#[test]
fn clones_that_both_run_become_two_gates() {
    let plane = Plane::start(LEASE);
    let key = plane.admin().create("agent");
    let gates = ["one", "other"].map(|name| {
        let gate = Gate::start_as(plane.config(name), IDENTITY).unwrap();
        (admit(&gate, &key), gate)
    });
    let listed = || plane.cli(&["gates", "--json"]).json()["gates"].take();
    wait_for("two live gates", listed, |all| {
        all[0]["state"] == "live" && all[1]["state"] == "live"
    });

    assert_eq!(plane.admin().act("agent", "revoke").gates.len(), 2);

    gates.iter().for_each(|(permit, _)| assert!(!permit.check().is_allowed()));
}
