//! When a request must end, and when an engine keeps it.

use gate_core::Reason::{self, Paused, Revoked, Stale};
use gate_core::Verdict::{self, Allow, Deny, Hold};
use gate_core::protocol::Restrictions;

use crate::support::{Plane, grant, with};

#[test]
fn with_a_lease_only_a_final_verdict_ends_a_request() {
    let plane = Plane::serving([grant(1)]);
    let permit = plane.admit(1);
    assert!(!permit.must_end(Allow));
    for &reason in Reason::ALL {
        assert_eq!(permit.must_end(Verdict::from(reason)), reason.is_final(), "{reason}");
    }
}

#[test]
fn outage_ends_a_request_only_past_its_grace() {
    let mut plane = Plane::serving([grant(1)]);
    let permit = plane.admit(1);
    plane.lapse();
    assert_eq!(permit.check(), Deny(Stale));
    assert!(!permit.must_end(Deny(Stale)));

    plane.lapse_past_the_grace();
    assert!(permit.must_end(permit.check()));
    assert!(!permit.must_end(Hold(Paused)), "a hold is never the reason why a request ends");

    plane.recover();
    assert!(!permit.must_end(Deny(Stale)));
    assert_eq!(permit.check(), Allow);
}

#[test]
fn each_verdict_of_a_batch_is_answered_by_its_permit() {
    let mut plane = Plane::serving([grant(1), grant(2), grant(3)]);
    let permits = [1, 2, 3].map(|id| plane.admit(id));
    plane.push([with(Restrictions::PAUSED, grant(2)), with(Restrictions::REVOKED, grant(3))]);
    let step = |plane: &Plane| {
        let mut verdicts = [Allow; 3];
        plane.gate.spend_batch(&permits, &[1; 3], &mut verdicts);
        [0, 1, 2].map(|row| (verdicts[row], permits[row].must_end(verdicts[row])))
    };
    assert_eq!(step(&plane), [(Allow, false), (Hold(Paused), false), (Deny(Revoked), true)]);
    plane.lapse_past_the_grace();
    assert_eq!(step(&plane), [(Deny(Stale), true), (Deny(Stale), true), (Deny(Revoked), true)]);
}
