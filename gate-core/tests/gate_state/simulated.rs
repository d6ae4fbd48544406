//! A gate on its caller's clock, which can look at the very instant that a lease ends.

use std::time::Duration;

use gate_core::Reason::{Internal, Refilling, Stale};
use gate_core::Verdict::{Allow, Deny, Hold};
use gate_core::protocol::{GateState, Instant};

use crate::support::{LEASE_MS, MODEL, Plane, grant, key, metered};

#[test]
fn lease_ends_at_its_last_instant_for_every_call() {
    let plane = Plane::serving([grant(1)]);
    let end = plane.now + Duration::from_millis(LEASE_MS);
    let permit = plane.admit(1);
    for (now, verdict) in [(Instant::from_nanos(end.as_nanos() - 1), Allow), (end, Deny(Stale))] {
        let (gate, mut batch) = (plane.state.at(now), [Deny(Internal)]);
        assert_eq!(gate.spend_batch(&[&permit], &[1], &mut batch), verdict == Allow);
        assert_eq!([gate.check(&permit), gate.spend(&permit, 1), batch[0]], [verdict; 3]);
        assert_eq!(gate.admit(key(1), MODEL).map(drop), verdict.into_result());
        assert_eq!(gate.status().lease_remaining, end.since(now));
        assert_eq!(gate.status().stale_for, (now == end).then_some(Duration::ZERO));
    }
}

#[test]
fn clock_of_one_gate_cannot_be_used_on_the_permit_of_another() {
    let mut plane = Plane::serving([grant(1)]);
    let permit = plane.admit(1);
    plane.lapse();
    let long_ago = Instant::from_nanos(0);
    let other = GateState::simulated("other", [0; 16], long_ago).unwrap().at(long_ago);
    let mut batch = [Allow];
    other.spend_batch(&[&permit], &[1], &mut batch);
    assert_eq!([other.check(&permit), other.spend(&permit, 1), batch[0]], [Deny(Internal); 3]);
}

#[test]
fn spend_at_a_given_time_meets_the_budget_too() {
    let plane = Plane::serving([metered(1)]);
    assert_eq!(plane.state.at(plane.now).spend(&plane.admit(1), 1), Hold(Refilling));
}
