//! Order, gaps, histories and resyncs.

use gate_core::LinkError;
use gate_core::Reason::{Closed, Paused, Quarantined, Revoked, Stale, UnknownKey};
use gate_core::Verdict::{Allow, Deny, Hold};
use gate_core::protocol::wire::{self, down, up};
use gate_core::protocol::{MAX_DEPTH, Restrictions, VERSION};

use crate::support::{ORIGIN, Plane, child, grant, with};

/// Shows that `fault` is refused, and that the answer to a pending heartbeat then renews nothing.
fn assert_ends_the_stream(cause: &str, fault: impl FnOnce(&mut Plane) -> Result<(), LinkError>) {
    let mut plane = Plane::new();
    plane.connect();
    plane.push([grant(1)]);
    let nonce = plane.heartbeat();
    let error = fault(&mut plane).expect_err("a refusal");
    assert!(error.to_string().contains(cause), "{error}");

    plane.revision = plane.gate.status().revision;
    assert_eq!(plane.answer(nonce), Err(LinkError::Protocol("the stream has ended")));
    assert_eq!(plane.refusal(1), Some(Stale));
}

#[test]
fn lease_behind_a_dropped_update_ends_the_stream() {
    assert_ends_the_stream("has not applied", |plane| {
        plane.update([with(Restrictions::REVOKED, grant(1))]);
        plane.answer(1)
    });
}

#[test]
fn gap_in_revisions_ends_the_stream() {
    assert_ends_the_stream("a gap", |plane| {
        plane.revision += 1;
        let update = plane.update([]);
        plane.deliver(update)
    });
}

#[test]
fn dropped_part_of_an_update_ends_the_stream() {
    assert_ends_the_stream("a gap", |plane| {
        plane.part([with(Restrictions::REVOKED, grant(1))]);
        let last = plane.update([]);
        plane.deliver(last)
    });
}

#[test]
fn unknown_message_ends_the_stream() {
    assert_ends_the_stream("an unknown message", |plane| {
        plane.state.handle_message(wire::Down { kind: None }, plane.now)
    });
}

#[test]
fn second_welcome_ends_the_stream() {
    assert_ends_the_stream("out of order", |plane| {
        plane.send(down::Kind::Welcome(plane.welcome()))
    });
}

#[test]
fn grant_that_cannot_be_understood_ends_the_stream() {
    let too_deep = (2..=MAX_DEPTH as u64 + 1).map(|id| child(id, id - 1)).collect();
    for (cause, grants) in [
        ("an unknown restriction", vec![wire::Grant { restrictions: 1 << 20, ..grant(1) }]),
        ("an unknown restriction", vec![wire::Grant { restrictions: 1 << 7, ..grant(1) }]),
        ("a malformed digest", vec![wire::Grant { key_digest: vec![0; 31], ..grant(1) }]),
        ("parent is missing", vec![child(2, 9)]),
        ("parent is missing", vec![child(2, 3), child(3, 2)]),
        ("too deep", too_deep),
    ] {
        assert_ends_the_stream(cause, |plane| {
            let update = plane.update(grants);
            plane.deliver(update)
        });
    }
}

#[test]
fn unknown_recall_ends_the_stream() {
    assert_ends_the_stream("an unknown recall", |plane| {
        let slices = vec![wire::Slice { grant: 1, recall: 99, ..Default::default() }];
        let update = wire::Update { slices, ..plane.update([]) };
        plane.deliver(update)
    });
}

#[test]
fn update_that_leads_backwards_ends_the_stream() {
    assert_ends_the_stream("backwards", |plane| {
        let mut update = plane.update([]);
        update.to.as_mut().unwrap().revision = 0;
        plane.deliver(update)
    });
}

#[test]
fn update_may_stay_at_its_revision() {
    let mut plane = Plane::serving([grant(1)]);
    let mut update = plane.update([]);
    update.to.as_mut().unwrap().revision = 1;
    plane.deliver(update).unwrap();
    assert_eq!(plane.sent(), [up::Kind::Confirm(wire::Confirm { revision: 1 })]);
}

#[test]
fn older_or_foreign_history_is_refused() {
    for (origin, history) in [(ORIGIN, 0), (ORIGIN + 1, 1), (ORIGIN + 1, 2)] {
        assert_ends_the_stream("does not extend", |plane| {
            plane.connect_with(wire::Welcome { origin, history, ..plane.welcome() })
        });
    }
}

#[test]
fn backup_copied_over_the_store_is_refused() {
    assert_ends_the_stream("a gap", |plane| {
        plane.revision = 0;
        plane.connect();
        let update = plane.update([grant(1)]);
        plane.deliver(update)
    });
}

#[test]
fn another_protocol_version_is_refused() {
    assert_ends_the_stream("protocol version", |plane| {
        plane.connect_with(wire::Welcome { protocol: VERSION + 1, ..plane.welcome() })
    });
}

#[test]
fn reconnect_names_the_same_gate_and_its_position() {
    let hello = |plane: &mut Plane| {
        plane.connect();
        match plane.sent().as_slice() {
            [up::Kind::Hello(hello)] => hello.clone(),
            other => panic!("{other:?}"),
        }
    };
    let mut plane = Plane::new();
    let first = hello(&mut plane);
    assert_eq!(first.position, None);
    let update = plane.update([grant(1)]);
    plane.deliver(update.clone()).unwrap();
    assert_eq!(hello(&mut plane), wire::Hello { position: update.to, stream: 2, ..first });
}

#[test]
fn revision_is_confirmed_only_once_all_of_it_is_applied() {
    let confirm = |revision| [up::Kind::Confirm(wire::Confirm { revision })];
    let mut plane = Plane::serving([]);
    let part = plane.part([grant(1)]);
    plane.deliver(part).unwrap();
    assert_eq!(plane.sent(), confirm(1));
    assert_eq!(plane.refusal(1), Some(UnknownKey));
    plane.push([]);
    assert_eq!(plane.sent(), confirm(2));
    assert_eq!(plane.refusal(1), None);
}

#[test]
fn numbers_that_the_proto_file_does_not_show_are_those_of_protocol_1() {
    let by_bit = [
        Restrictions::REVOKED,
        Restrictions::COMPLETED,
        Restrictions::EXPIRED,
        Restrictions::QUARANTINED,
        Restrictions::PAUSED,
        Restrictions::REVIEW_DUE,
        Restrictions::AWAITING_APPROVAL,
    ];
    assert_eq!(by_bit.map(Restrictions::bits), [1, 2, 4, 8, 16, 32, 64]);
    assert_eq!(VERSION, 1);
}

#[test]
fn resync_keeps_permits_attached_and_applies_restrictions_first() {
    let mut plane = Plane::serving([grant(1), grant(2), grant(3)]);
    let permits = [1, 2, 3].map(|id| plane.admit(id));
    let verdicts = || permits.each_ref().map(|permit| permit.check());
    plane.push([with(Restrictions::PAUSED, grant(1))]);

    plane.connect();
    let part = plane.part([grant(1), with(Restrictions::REVOKED, grant(2))]);
    plane.deliver(part).unwrap();
    assert_eq!(verdicts(), [Hold(Paused), Deny(Revoked), Allow]);
    plane.push([grant(3)]);
    assert_eq!(verdicts(), [Allow, Deny(Revoked), Allow]);
    plane.push([with(Restrictions::REVOKED, grant(3))]);
    assert_eq!(verdicts(), [Allow, Deny(Revoked), Deny(Revoked)]);
}

#[test]
fn gate_that_the_log_has_left_behind_starts_over_and_ends_what_is_gone() {
    let mut plane = Plane::serving([grant(1), grant(2)]);
    let permits = [1, 2].map(|id| plane.admit(id));
    plane.connect_with(wire::Welcome { starts_over: true, ..plane.welcome() }).unwrap();
    let whole = wire::Update { from: 0, ..plane.update([grant(1)]) };
    plane.deliver(whole).unwrap();
    plane.push([grant(3)]);
    assert_eq!([permits[0].check(), permits[1].check()], [Allow, Deny(Revoked)]);
}

#[test]
fn starting_over_never_leads_to_an_earlier_revision() {
    assert_ends_the_stream("backwards", |plane| {
        plane.push([]);
        plane.revision = 0;
        plane.connect_with(wire::Welcome { starts_over: true, ..plane.welcome() })?;
        let whole = plane.update([grant(1)]);
        plane.deliver(whole)
    });
}

#[test]
fn archiving_is_a_restriction_and_so_applies_first() {
    let mut plane = Plane::serving([grant(1)]);
    let permit = plane.admit(1);
    let part = plane.part([wire::Grant { key_digest: Vec::new(), ..grant(1) }]);
    plane.deliver(part).unwrap();
    assert_eq!(permit.check(), Deny(Revoked));
    plane.push([]);
    assert_eq!(plane.refusal(1), Some(UnknownKey));
}

#[test]
fn restored_history_holds_what_it_quarantines_and_ends_what_it_lacks() {
    let mut plane = Plane::serving([grant(1), grant(2)]);
    let permits = [1, 2].map(|id| plane.admit(id));
    plane.restore();
    plane.push([with(Restrictions::QUARANTINED, grant(1))]);
    assert_eq!([permits[0].check(), permits[1].check()], [Hold(Quarantined), Deny(Revoked)]);
    assert_eq!(plane.refusal(2), Some(UnknownKey));
    plane.push([grant(1)]);
    assert_eq!(permits[0].check(), Allow);
}

#[test]
fn restored_history_revives_a_grant_but_not_its_permits() {
    let mut plane = Plane::serving([grant(1), child(2, 1)]);
    let permit = plane.admit(2);
    plane.push([with(Restrictions::REVOKED, grant(1))]);
    plane.restore();
    plane.push([grant(1), child(2, 1)]);
    assert_eq!(permit.check(), Deny(Revoked));
    assert_eq!(plane.refusal(2), None);
}

#[test]
fn restored_history_ends_the_permits_and_tickets_of_a_key_that_it_replaces() {
    let mut plane = Plane::serving([grant(1)]);
    let permit = plane.admit(1);
    plane.restore();
    plane.push([wire::Grant { key_digest: grant(2).key_digest, ..grant(1) }]);
    let attached = plane.gate.attach_ignoring_scope(permit.ticket());
    assert_eq!([permit.check(), attached.check()], [Deny(Revoked); 2]);
    assert_eq!([plane.refusal(1), plane.refusal(2)], [Some(UnknownKey), None]);
}

#[test]
fn closing_gate_denies_before_it_says_goodbye() {
    let mut plane = Plane::serving([grant(1)]);
    let permit = plane.admit(1);
    plane.state.handle_close(plane.now);
    assert_eq!((permit.check(), plane.refusal(1)), (Deny(Closed), Some(Closed)));
    assert_eq!(plane.sent().last(), Some(&up::Kind::Goodbye(wire::Goodbye {})));
    plane.recover();
    assert_eq!(plane.refusal(1), Some(Closed));
}
