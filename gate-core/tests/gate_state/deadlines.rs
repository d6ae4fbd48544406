//! A lease says how far time has come, and the gate holds what has fallen due by then.

use gate_core::Reason::{Expired, ReviewDue, Stopping};
use gate_core::Verdict::{Allow, Deny, Hold};
use gate_core::protocol::Restrictions;
use gate_core::protocol::wire::{self, up};

use crate::support::{Plane, child, grant, with};

fn due(deadline_ns: u64, grant: wire::Grant) -> wire::Grant {
    wire::Grant { deadline_ns: Some(deadline_ns), ..grant }
}

impl Plane {
    fn lease_at(&mut self, wall_ns: u64) {
        self.wall_ns = wall_ns;
        self.beat();
    }
}

#[test]
fn lease_holds_the_trees_that_are_due_by_its_time() {
    let mut plane = Plane::serving([due(100, grant(1)), child(2, 1), due(101, grant(3))]);
    let permits = [[2; 16], [3; 16]].concat().into_iter().map(|id| plane.admit(id));
    let (permits, mut verdicts) = (Vec::from_iter(permits), [Allow; 32]);
    plane.lease_at(99);
    assert!(plane.gate.check_batch(&permits, &mut verdicts));
    plane.lease_at(100);
    assert!(!plane.gate.check_batch(&permits, &mut verdicts));
    assert_eq!(verdicts[..], [[Hold(Stopping); 16], [Allow; 16]].concat());
    assert_eq!(plane.refusal(1), Some(Stopping));
}

#[test]
fn hold_ends_with_a_later_deadline_or_none_or_an_earlier_time() {
    let mut plane = Plane::serving([1, 2, 3].map(|id| due(100, grant(id))));
    plane.lease_at(150);
    plane.push([due(200, grant(1)), grant(2), due(150, grant(3))]);
    assert_eq!([1, 2, 3].map(|id| plane.refusal(id)), [None, None, Some(Stopping)]);
    plane.lease_at(149);
    assert_eq!(plane.refusal(3), None);
    plane.lease_at(200);
    assert_eq!([1, 2, 3].map(|id| plane.refusal(id)), [Some(Stopping), None, Some(Stopping)]);
}

#[test]
fn committed_restriction_takes_over_and_counts_its_cuts() {
    let mut plane = Plane::serving([due(100, grant(1)), due(100, grant(2))]);
    let permits = [1, 2].map(|id| plane.admit(id));
    plane.lease_at(100);
    plane.push([with(Restrictions::EXPIRED, grant(1)), with(Restrictions::REVIEW_DUE, grant(2))]);
    assert_eq!(permits.each_ref().map(|it| it.check()), [Deny(Expired), Hold(ReviewDue)]);
    let sent = plane.sent();
    let [.., up::Kind::Report(report), up::Kind::Confirm(_)] = &sent[..] else { panic!() };
    let counts = report.impacts.iter().map(|it| (it.revision, it.cut, it.open));
    assert_eq!(Vec::from_iter(counts), [(2, 2, 2)]);
    plane.push([grant(2)]);
    assert_eq!(permits[1].check(), Allow);
}

#[test]
fn record_that_arrives_overdue_is_held_from_its_own_part() {
    let mut plane = Plane::serving([grant(1), with(Restrictions::PAUSED, grant(2)), grant(4)]);
    plane.lease_at(100);
    let part = plane.part([due(100, grant(1)), due(90, grant(2)), due(110, grant(4))]);
    plane.deliver(part).unwrap();
    assert_eq!([plane.refusal(1), plane.refusal(4)], [Some(Stopping), None]);
    plane.lease_at(110);
    assert_eq!(plane.refusal(4), Some(Stopping));
    plane.push([due(0, grant(3))]);
    assert_eq!([1, 2, 3, 4].map(|id| plane.refusal(id)), [Some(Stopping); 4]);
}

#[test]
fn later_deadline_waits_for_the_end_of_its_update() {
    let mut plane = Plane::serving([due(100, grant(1))]);
    plane.lease_at(100);
    let part = plane.part([due(200, grant(1))]);
    plane.deliver(part).unwrap();
    assert_eq!(plane.refusal(1), Some(Stopping));
    plane.push([]);
    assert_eq!(plane.refusal(1), None);
}

#[test]
fn deadline_and_early_hold_end_apart() {
    let mut plane = Plane::serving([due(100, grant(1)), due(100, grant(2))]);
    plane.hold(8, Some(1));
    plane.lease_at(100);
    plane.hold(9, Some(2));
    plane.settle(8, [grant(2)]);
    assert_eq!([1, 2].map(|id| plane.refusal(id)), [Some(Stopping); 2]);
    plane.settle(9, [grant(1)]);
    assert_eq!([1, 2].map(|id| plane.refusal(id)), [None; 2]);
}

#[test]
fn overtaken_answer_does_not_turn_time_back_under_a_newer_lease() {
    let mut plane = Plane::serving([due(100, grant(1))]);
    let older = plane.next_heartbeat();
    plane.lease_at(100);
    plane.wall_ns = 99;
    plane.answer(older).unwrap();
    assert_eq!(plane.refusal(1), Some(Stopping));
}

#[test]
fn restored_history_has_only_its_own_deadlines() {
    let revoked = with(Restrictions::REVOKED, due(100, grant(2)));
    let mut plane = Plane::serving([due(100, grant(1)), revoked, due(50, grant(3))]);
    plane.restore();
    plane.push([grant(1), due(100, grant(2))]);
    plane.push([due(200, grant(3))]);
    plane.lease_at(100);
    assert_eq!([1, 2, 3].map(|id| plane.refusal(id)), [None, Some(Stopping), None]);
}
