//! What each state of a grant means for its keys and permits.

use gate_core::Reason::{
    AwaitingApproval, Completed, Expired, OutOfScope, Paused, Quarantined, ReviewDue, Revoked,
    UnknownKey,
};
use gate_core::Verdict::{Allow, Deny, Hold};
use gate_core::protocol::{MAX_DEPTH, MAX_KEY_BYTES, Restrictions, wire};

use crate::support::{MODEL, Plane, child, digest, grant, key, with};

#[test]
fn each_restriction_reaches_every_level_below_and_no_other_grant() {
    let leaf = MAX_DEPTH as u64;
    for (restriction, verdict) in [
        (Restrictions::REVOKED, Deny(Revoked)),
        (Restrictions::COMPLETED, Deny(Completed)),
        (Restrictions::EXPIRED, Deny(Expired)),
        (Restrictions::QUARANTINED, Hold(Quarantined)),
        (Restrictions::PAUSED, Hold(Paused)),
        (Restrictions::REVIEW_DUE, Hold(ReviewDue)),
        (Restrictions::AWAITING_APPROVAL, Hold(AwaitingApproval)),
    ] {
        let line = (2..=leaf).map(|id| child(id, id - 1));
        let mut plane = Plane::serving(line.chain([grant(1), child(99, 1)]));
        let permits = [1, 99, 2, leaf].map(|id| plane.admit(id));
        plane.push([with(restriction, child(2, 1))]);
        assert_eq!(permits.each_ref().map(|p| p.check()), [Allow, Allow, verdict, verdict]);
        assert_eq!(permits[3].spend(1), verdict);

        let denied = plane.gate.admit(key(leaf), MODEL).unwrap_err();
        assert_eq!(Some(denied.reason()), verdict.reason());
        assert_eq!(denied.is_retryable(), verdict.is_held());
    }
}

#[test]
fn most_severe_restriction_in_the_line_decides() {
    let mut plane = Plane::serving([grant(1), child(2, 1)]);
    let permit = plane.admit(2);
    plane.push([with(Restrictions::REVOKED, grant(1)), with(Restrictions::PAUSED, child(2, 1))]);
    assert_eq!(permit.check(), Deny(Revoked));
}

#[test]
fn approval_holds_a_permit_until_it_is_decided_and_lifts_no_pause() {
    let awaiting = Restrictions::AWAITING_APPROVAL;
    let mut plane = Plane::serving([grant(1)]);
    let permit = plane.admit(1);
    for (restrictions, verdict) in [
        (awaiting, Hold(AwaitingApproval)),
        (Restrictions::NONE, Allow),
        (awaiting | Restrictions::PAUSED, Hold(Paused)),
        (Restrictions::PAUSED, Hold(Paused)),
        (awaiting, Hold(AwaitingApproval)),
        (awaiting | Restrictions::REVOKED, Deny(Revoked)),
    ] {
        plane.push([with(restrictions, grant(1))]);
        assert_eq!((permit.spend(1), plane.refusal(1)), (verdict, verdict.reason()));
    }
}

#[test]
fn child_may_come_before_its_parent_and_is_born_stopped_with_it() {
    let plane = Plane::serving([child(1, 2), with(Restrictions::PAUSED, grant(2))]);
    assert_eq!(plane.refusal(1), Some(Paused));
}

#[test]
fn denial_is_final_for_the_permit_even_if_the_expiry_is_extended() {
    let mut plane = Plane::serving([grant(1)]);
    let permit = plane.admit(1);
    plane.push([with(Restrictions::EXPIRED, grant(1))]);
    assert_eq!(permit.check(), Deny(Expired));
    plane.push([grant(1)]);
    assert_eq!((permit.check(), plane.refusal(1)), (Deny(Expired), None));
    permit.close();
    assert_eq!(permit.check(), Deny(Expired));
}

#[test]
fn fleet_switch_holds_everything_and_leaves_single_pauses_alone() {
    let mut plane = Plane::serving([grant(1), grant(2)]);
    let permits = [1, 2].map(|id| plane.admit(id));
    plane.push([with(Restrictions::PAUSED, grant(2))]);
    plane.pause_fleet(true);
    assert_eq!((permits[0].check(), plane.refusal(1)), (Hold(Paused), Some(Paused)));
    plane.pause_fleet(false);
    assert_eq!([permits[0].check(), permits[1].check()], [Allow, Hold(Paused)]);
}

#[test]
fn rotation_ends_the_old_key_with_its_permits_and_tickets() {
    let mut plane = Plane::serving([grant(1), child(2, 1)]);
    let [old, kept_child] = [1, 2].map(|id| plane.admit(id));
    plane.push([wire::Grant { key_digest: digest("hg_new"), generation: 1, ..grant(1) }]);
    assert_eq!([old.check(), kept_child.check()], [Deny(Revoked), Allow]);
    assert_eq!(plane.gate.attach(old.ticket(), MODEL).check(), Deny(Revoked));
    assert_eq!(plane.refusal(1), Some(UnknownKey));
    assert_eq!(plane.gate.admit("hg_new", MODEL).unwrap().check(), Allow);
}

#[test]
fn old_key_is_refused_from_the_first_part_of_a_rotation() {
    let mut plane = Plane::serving([grant(1)]);
    let rotated = wire::Grant { key_digest: digest("hg_new"), generation: 1, ..grant(1) };
    let part = plane.part([rotated]);
    plane.deliver(part).unwrap();
    assert_eq!(plane.refusal(1), Some(Revoked));
}

#[test]
fn rotation_within_a_generation_keeps_running_permits() {
    let mut plane = Plane::serving([grant(1)]);
    let permit = plane.admit(1);
    plane.push([wire::Grant { key_digest: digest("hg_new"), ..grant(1) }]);
    assert_eq!((permit.check(), plane.refusal(1)), (Allow, Some(UnknownKey)));
}

#[test]
fn key_that_is_kept_across_generations_admits_under_the_new_one() {
    let mut plane = Plane::serving([grant(1)]);
    let old = plane.admit(1);
    plane.push([wire::Grant { generation: 1, ..grant(1) }]);
    assert_eq!([old.check(), plane.admit(1).check()], [Deny(Revoked), Allow]);
}

#[test]
fn permit_of_a_later_generation_is_held_by_a_pause_and_not_ended() {
    let rotated = || wire::Grant { generation: 1, ..grant(1) };
    let mut plane = Plane::serving([rotated()]);
    let permit = plane.admit(1);
    plane.push([with(Restrictions::PAUSED, rotated())]);
    assert_eq!(permit.check(), Hold(Paused));
}

#[test]
fn archived_grant_keeps_the_reason_for_which_it_ended() {
    let mut plane = Plane::serving([grant(1)]);
    let permit = plane.admit(1);
    let archived = wire::Grant { key_digest: Vec::new(), ..grant(1) };
    plane.push([with(Restrictions::COMPLETED, archived)]);
    assert_eq!(permit.check(), Deny(Completed));
}

#[test]
fn model_outside_the_scope_is_refused() {
    let plane = Plane::serving([wire::Grant { models: vec!["small".to_owned()], ..grant(1) }]);
    assert_eq!(plane.gate.admit(key(1), "small").unwrap().check(), Allow);
    for model in ["", "Small", "small2"] {
        assert_eq!(plane.gate.admit(key(1), model).unwrap_err().reason(), OutOfScope);
    }
    let ticket = plane.gate.admit_ignoring_scope(key(1)).unwrap().ticket();
    assert_eq!(plane.gate.attach(ticket, "large").check(), Deny(OutOfScope));
    assert_eq!(plane.gate.attach(ticket, "small").check(), Allow);
}

#[test]
fn malformed_key_is_unknown() {
    let long = "k".repeat(MAX_KEY_BYTES + 1);
    let plane = Plane::serving([grant(1), wire::Grant { key_digest: digest(&long), ..grant(2) }]);
    let (padded, upper, hashed) = (key(1) + "\n", key(1).to_uppercase(), digest(&key(1)));
    let texts = ["", "hg_", "\0", &padded, &upper, &long].map(str::as_bytes);
    for key in texts.into_iter().chain([&[0xff, 0xfe][..], &hashed]) {
        let denied = plane.gate.admit(key, MODEL).unwrap_err();
        assert_eq!((denied.reason(), denied.is_retryable()), (UnknownKey, false));
    }
}
