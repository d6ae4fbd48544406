//! Nothing on the token path allocates, whatever the verdict.

#[path = "support/counting.rs"]
mod counting;
mod support;

use std::hint::black_box;

use counting::counted;
use gate_core::Reason::{Paused, Refilling, Revoked, Stale};
use gate_core::Verdict::{self, Allow, Deny, Hold};
use gate_core::protocol::{Restrictions, wire};
use support::{Plane, child, grant, loan, metered, with};

/// Long enough for both of the loops in a batch.
const BATCH: usize = 9;

#[test]
fn counter_sees_an_allocation() {
    assert_eq!(counted(|| *black_box(Box::new(7))), (7, 1));
}

#[test]
fn allowing_allocates_nothing() {
    assert_free(|_| (), Allow, Allow);
}

#[test]
fn spending_from_a_slice_allocates_nothing() {
    let lend = |plane: &mut Plane| {
        plane.push([metered_child()]);
        plane.push_slice(loan(2, 100));
    };
    assert_free(lend, Allow, Allow);
}

#[test]
fn waiting_for_a_refill_allocates_nothing() {
    assert_free(|plane| plane.push([metered_child()]), Allow, Hold(Refilling));
}

#[test]
fn holding_allocates_nothing() {
    let pause = |plane: &mut Plane| plane.push([with(Restrictions::PAUSED, grant(1))]);
    assert_free(pause, Hold(Paused), Hold(Paused));
}

#[test]
fn denying_allocates_nothing() {
    let revoke = |plane: &mut Plane| plane.push([with(Restrictions::REVOKED, grant(1))]);
    assert_free(revoke, Deny(Revoked), Deny(Revoked));
}

#[test]
fn denying_as_stale_allocates_nothing() {
    assert_free(Plane::lapse, Deny(Stale), Deny(Stale));
}

fn metered_child() -> wire::Grant {
    wire::Grant { parent: Some(1), ..metered(2) }
}

/// Gives each call permits of its own, so that it is the first to meet the change.
fn assert_free(change: impl FnOnce(&mut Plane), checked: Verdict, spent: Verdict) {
    let mut plane = Plane::serving([grant(1), child(2, 1)]);
    let [lone, checking, spending] = [(); 3].map(|()| [(); BATCH].map(|()| plane.admit(2)));
    change(&mut plane);
    let gate = &plane.gate;

    assert_eq!(counted(|| lone[0].check()), (checked, 0));
    assert_eq!(counted(|| lone[1].spend(1)), (spent, 0));
    assert_eq!(counted(|| lone[1].must_end(spent)), (spent.is_final(), 0));
    let mut verdicts = [Allow; BATCH];
    let outcome = counted(|| gate.check_batch(&checking, &mut verdicts));
    assert_eq!((outcome, verdicts), ((checked.is_allowed(), 0), [checked; BATCH]));
    let outcome = counted(|| gate.spend_batch(&spending, &[1; BATCH], &mut verdicts));
    assert_eq!((outcome, verdicts), ((spent.is_allowed(), 0), [spent; BATCH]));
}
