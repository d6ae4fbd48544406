//! A stop that comes ahead of its commit holds, until an update settles it.

use gate_core::Reason::{Paused, Revoked, Stopping};
use gate_core::Verdict::{Allow, Deny, Hold};
use gate_core::protocol::wire::{self, down, up};
use gate_core::protocol::{MAX_HOLDS, Restrictions};

use crate::support::{Plane, child, grant, with};

impl Plane {
    pub fn hold(&mut self, operation: u64, grant: Option<u64>) {
        self.send(down::Kind::Hold(wire::Hold { operation, grant })).expect("a hold");
    }

    pub fn settle(&mut self, operation: u64, grants: impl IntoIterator<Item = wire::Grant>) {
        let update = wire::Update { settled: vec![operation], ..self.update(grants) };
        self.deliver(update).expect("an update");
    }

    fn holds_on_reconnecting(&mut self) -> Vec<u64> {
        self.connect();
        match self.sent().remove(0) {
            up::Kind::Hello(hello) => hello.holds,
            other => panic!("the stream opened with {other:?}"),
        }
    }
}

#[test]
fn hold_covers_the_tree_and_is_not_confirmed() {
    let mut plane = Plane::serving([grant(1), child(2, 1), grant(3)]);
    let permits = [2, 3].map(|id| plane.admit(id));
    let mut verdicts = [Allow; 2];
    assert!(plane.gate.check_batch(&permits, &mut verdicts));
    plane.hold(9, Some(1));
    assert!(!plane.gate.check_batch(&permits, &mut verdicts));
    assert_eq!(verdicts, [Hold(Stopping), Allow]);
    assert_eq!(plane.refusal(2), Some(Stopping));
    assert_eq!(plane.sent(), []);

    plane.settle(9, [with(Restrictions::REVOKED, grant(1))]);
    assert_eq!(permits[0].check(), Deny(Revoked));
}

#[test]
fn hold_ends_when_its_stop_was_refused() {
    for target in [Some(1), None] {
        let mut plane = Plane::serving([grant(1)]);
        let permit = plane.admit(1);
        plane.hold(9, target);
        assert_eq!(permit.check(), Hold(Stopping));
        plane.settle(9, []);
        assert_eq!(permit.check(), Allow);
    }
}

#[test]
fn earlier_resume_does_not_end_a_hold() {
    let mut plane = Plane::serving([grant(1)]);
    let permit = plane.admit(1);
    plane.push([with(Restrictions::PAUSED, grant(1))]);
    plane.hold(9, Some(1));
    assert_eq!(permit.check(), Hold(Paused));
    plane.settle(8, [grant(1)]);
    assert_eq!(permit.check(), Hold(Stopping));
}

#[test]
fn each_operation_holds_by_itself() {
    for target in [Some(1), None] {
        let mut plane = Plane::serving([grant(1)]);
        let permit = plane.admit(1);
        plane.hold(8, target);
        plane.hold(9, target);
        plane.settle(9, []);
        assert_eq!(permit.check(), Hold(Stopping));
        plane.settle(8, []);
        assert_eq!(permit.check(), Allow);
    }
}

#[test]
fn hold_outlives_its_stream_and_the_lease() {
    let mut plane = Plane::serving([grant(1)]);
    let permit = plane.admit(1);
    plane.hold(9, Some(1));
    plane.lapse();
    plane.recover();
    assert_eq!(permit.check(), Hold(Stopping));
    assert_eq!(plane.holds_on_reconnecting(), [9]);
    plane.settle(9, []);
    assert_eq!(permit.check(), Allow);
    assert!(plane.holds_on_reconnecting().is_empty());
}

#[test]
fn holds_past_the_limit_or_for_unknown_grants_are_ignored() {
    let mut plane = Plane::serving([grant(1), grant(2)]);
    plane.hold(u64::MAX, Some(3));
    let operations = Vec::from_iter(0..MAX_HOLDS as u64);
    operations.iter().for_each(|&operation| plane.hold(operation, Some(1)));
    plane.hold(u64::MAX, Some(2));
    assert_eq!(plane.refusal(2), None);
    assert_eq!(plane.holds_on_reconnecting(), operations);
}

#[test]
fn lease_brings_its_holds_and_may_repeat_them() {
    let mut plane = Plane::serving([grant(1), grant(2)]);
    let holds = [(9, 1), (8, 3)].map(|(operation, id)| wire::Hold { operation, grant: Some(id) });
    for _ in 0..2 {
        let nonce = plane.next_heartbeat();
        let lease = wire::Lease { holds: holds.into(), ..plane.lease(nonce) };
        plane.send(down::Kind::Lease(lease)).unwrap();
        assert_eq!([plane.refusal(1), plane.refusal(2)], [Some(Stopping), None]);
    }
    plane.settle(9, []);
    assert_eq!(plane.refusal(1), None);
}

#[test]
fn lease_is_not_taken_without_room_for_its_holds() {
    let mut plane = Plane::serving([grant(1), grant(2)]);
    (0..MAX_HOLDS as u64).for_each(|operation| plane.hold(operation, Some(1)));
    let mut is_taken = |operation, grant| {
        let nonce = plane.next_heartbeat();
        let holds = vec![wire::Hold { operation, grant: Some(grant) }];
        plane.send(down::Kind::Lease(wire::Lease { holds, ..plane.lease(nonce) })).unwrap();
        plane.state.at(plane.now).status().lease_remaining.as_millis() == plane.lease_ms.into()
    };
    assert_eq!([is_taken(u64::MAX, 2), is_taken(0, 1), is_taken(u64::MAX, 3)], [false, true, true]);
}

#[test]
fn hello_says_that_the_gate_obeys_a_leases_terms() {
    let mut plane = Plane::new();
    plane.connect();
    assert!(matches!(&plane.sent()[0], up::Kind::Hello(hello) if hello.obeys_lease_terms));
}
