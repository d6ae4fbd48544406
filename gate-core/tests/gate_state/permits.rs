//! Tickets, batches, closing and forking.

use gate_core::Reason::{
    Closed, Forked, Internal, OutOfScope, Paused, Revoked, Stale, Syncing, UnknownKey,
};
use gate_core::Verdict::{self, Allow, Deny, Hold};
use gate_core::protocol::{Restrictions, wire};
use gate_core::{InvalidTicket, Ticket};

use crate::support::{MODEL, Plane, child, grant, key, with};

/// A batch is tested in runs, so this has whole ones and a remainder.
const LONG: usize = 19;

#[test]
fn ticket_survives_as_text_and_holds_no_key() {
    let ticket = Plane::serving([grant(1)]).admit(1).ticket();
    assert_eq!(ticket.to_string(), "t1.0000000000000001.0.1.1");
    assert_eq!(ticket.to_string().parse(), Ok(ticket));
    for text in ["", "t1.", "t2.1.0.1.1", "t1.1.0.1", "t1.1.0.1.1.1", "t1.1.100000000.1.1"] {
        assert_eq!(text.parse::<Ticket>(), Err(InvalidTicket), "{text}");
    }
}

#[test]
fn gate_behind_a_ticket_holds_until_it_catches_up() {
    let scoped = || wire::Grant { models: vec![MODEL.to_owned()], ..grant(1) };
    let [mut ahead, mut behind] = [(); 2].map(|()| Plane::serving([]));
    ahead.push([scoped()]);
    let ticket = ahead.admit(1).ticket();
    let [permit, astray] = [MODEL, "other"].map(|model| behind.gate.attach(ticket, model));
    behind.tick();
    assert_eq!([permit.check(), permit.spend(1), astray.check()], [Hold(Syncing); 3]);

    behind.push([scoped()]);
    assert_eq!([permit.spend(1), astray.check()], [Allow, Deny(OutOfScope)]);
    behind.push([with(Restrictions::REVOKED, scoped())]);
    assert_eq!(permit.check(), Deny(Revoked));
}

#[test]
fn tree_is_the_root_on_every_gate_and_never_that_of_another_tree() {
    let grants = || [grant(1), child(2, 1), child(3, 2), grant(4)];
    let [mut ahead, mut behind] = [(); 2].map(|()| Plane::serving([]));
    ahead.push(grants());
    assert_eq!([1, 2, 3, 4].map(|id| ahead.admit(id).tree()), [1, 1, 1, 4]);

    let attached = behind.gate.attach(ahead.admit(3).ticket(), MODEL);
    assert_eq!((attached.check(), attached.tree()), (Hold(Syncing), 3));
    behind.push(grants());
    assert_eq!((attached.check(), attached.tree()), (Allow, 1));
}

#[test]
fn ticket_for_a_grant_that_the_gate_should_know_is_unknown() {
    let ticket = Plane::serving([grant(1)]).admit(1).ticket();
    assert_eq!(Plane::serving([grant(2)]).gate.attach(ticket, MODEL).check(), Deny(UnknownKey));
}

#[test]
fn batch_judges_each_permit_alone() {
    let mut plane = Plane::serving([grant(1), grant(2), grant(3), child(4, 3), child(5, 1)]);
    let permits = [1, 2, 4, 5].map(|id| plane.admit(id));
    let mut verdicts = [Deny(Internal); 4];
    assert!(plane.gate.check_batch(&permits, &mut verdicts));
    assert_eq!(verdicts, [Allow; 4]);

    plane.push([with(Restrictions::PAUSED, grant(3))]);
    assert!(!plane.gate.check_batch(&permits, &mut verdicts));
    assert_eq!(verdicts, [Allow, Allow, Hold(Paused), Allow]);
    plane.push([with(Restrictions::REVOKED, grant(2))]);
    assert!(!plane.gate.spend_batch(&permits, &[1; 4], &mut verdicts));
    assert_eq!(verdicts, [Allow, Deny(Revoked), Hold(Paused), Allow]);
}

#[test]
fn batch_finds_one_stopped_permit_at_any_position() {
    let plane = Plane::serving([grant(1)]);
    for position in 0..LONG {
        let permits = [(); LONG].map(|()| plane.admit(1));
        let (mut verdicts, mut expected) = ([Allow; LONG], [Allow; LONG]);
        assert!(plane.gate.check_batch(&permits, &mut verdicts));
        permits[position].close();
        expected[position] = Deny(Closed);
        assert!(!plane.gate.check_batch(&permits, &mut verdicts));
        assert_eq!(verdicts, expected);
    }
}

#[test]
fn batch_that_was_allowed_sees_every_later_stop() {
    type Stop = fn(&mut Plane);
    let stops: [(Stop, Verdict); 7] = [
        (|plane| plane.push([with(Restrictions::PAUSED, grant(1))]), Hold(Paused)),
        (|plane| plane.push([with(Restrictions::REVOKED, child(2, 1))]), Deny(Revoked)),
        (|plane| plane.push([wire::Grant { generation: 1, ..child(2, 1) }]), Deny(Revoked)),
        (
            |plane| {
                plane.restore();
                plane.push([]);
            },
            Deny(Revoked),
        ),
        (|plane| plane.pause_fleet(true), Hold(Paused)),
        (Plane::lapse, Deny(Stale)),
        (|plane| plane.gate.close(), Deny(Closed)),
    ];
    for (stop, verdict) in stops {
        let mut plane = Plane::serving([grant(1), child(2, 1)]);
        let (permits, mut verdicts) = ([(); LONG].map(|()| plane.admit(2)), [verdict; LONG]);
        for _ in 0..2 {
            assert!(plane.gate.check_batch(&permits, &mut verdicts));
            assert_eq!(std::mem::replace(&mut verdicts, [Deny(Internal); LONG]), [Allow; LONG]);
        }
        stop(&mut plane);
        for _ in 0..2 {
            assert!(!plane.gate.check_batch(&permits, &mut verdicts));
            assert_eq!(verdicts, [verdict; LONG]);
        }
    }
}

#[test]
fn another_gates_permit_in_a_batch_is_denied_and_left_unharmed() {
    let [own, other] = [(); 2].map(|()| Plane::serving([grant(1)]));
    let (mut permits, mut verdicts) = ([(); LONG].map(|()| other.admit(1)), [Allow; LONG]);
    assert!(other.gate.check_batch(&permits, &mut verdicts));
    permits[LONG - 1] = own.admit(1);
    assert!(!own.gate.check_batch(&permits, &mut verdicts));
    assert_eq!(verdicts[..LONG - 1], [Deny(Internal); LONG - 1]);
    assert_eq!([verdicts[LONG - 1], permits[0].check()], [Allow; 2]);
}

#[test]
fn batch_with_unequal_lengths_denies_all() {
    let plane = Plane::serving([grant(1)]);
    let permits = [plane.admit(1), plane.admit(1)];
    let (mut short, mut long, mut exact) = ([Allow; 1], [Allow; 3], [Allow; 2]);
    assert!(!plane.gate.check_batch(&permits, &mut short));
    assert!(!plane.gate.spend_batch(&permits, &[1, 1], &mut long));
    assert!(!plane.gate.spend_batch(&permits, &[1], &mut exact));
    assert_eq!([&short[..], &long, &exact].concat(), [Deny(Internal); 6]);
}

#[test]
fn closing_a_permit_ends_it_alone() {
    let plane = Plane::serving([grant(1)]);
    let [closed, open] = [plane.admit(1), plane.admit(1)];
    closed.close();
    assert_eq!(
        [closed.check(), closed.spend(1), open.check()],
        [Deny(Closed), Deny(Closed), Allow]
    );
}

#[test]
fn closed_gate_denies_permits_keys_and_tickets() {
    let plane = Plane::serving([grant(1)]);
    let permit = plane.admit(1);
    plane.gate.close();
    assert_eq!((permit.check(), plane.refusal(1)), (Deny(Closed), Some(Closed)));
    assert_eq!(plane.gate.attach(permit.ticket(), MODEL).check(), Deny(Closed));
    assert!(plane.gate.status().lease_remaining.is_zero());
}

#[test]
#[allow(unsafe_code)]
fn forked_child_denies_and_its_parent_goes_on() {
    let plane = Plane::serving([grant(1)]);
    let (lone, batch, key) = (plane.admit(1), [(); LONG].map(|()| plane.admit(1)), key(1));
    let mut verdicts = [Allow; LONG];
    assert!(plane.gate.check_batch(&batch, &mut verdicts));
    // SAFETY: the child only reads the clock and atomics, and leaves without unwinding.
    let child = unsafe { libc::fork() };
    if child == 0 {
        plane.gate.check_batch(&batch, &mut verdicts);
        let denied = [lone.check(), verdicts[0]] == [Deny(Forked); 2]
            && plane.gate.admit(&key, MODEL).is_err_and(|denied| denied.reason() == Forked);
        // SAFETY: `_exit` is async-signal-safe, and runs none of the test harness's handlers.
        unsafe { libc::_exit(i32::from(!denied)) }
    }
    assert!(child > 0);
    let mut status = -1;
    // SAFETY: `status` outlives the call.
    assert_eq!(unsafe { libc::waitpid(child, &raw mut status, 0) }, child);
    assert_eq!((status, lone.check()), (0, Allow));
}
