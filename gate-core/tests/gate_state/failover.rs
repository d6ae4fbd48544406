//! A gate with several replicas leaves a silent one in time to keep its lease.

use std::time::Duration;

use gate_core::LinkError;

use crate::support::*;

const LEASE: Duration = Duration::from_millis(LEASE_MS);
const SECOND: Duration = Duration::from_secs(1);

/// Leased for `lease_ms`, by the first of that many replicas.
fn serving(replicas: usize, lease_ms: u64) -> Plane {
    let mut plane = Plane::with_replicas(replicas);
    plane.lease_ms = lease_ms;
    plane.connect();
    plane.push([grant(1)]);
    plane.renew();
    plane
}

/// Goes from timer to timer until the gate leaves its replica, and returns how long that took.
fn stay_silent(plane: &mut Plane) -> Duration {
    let start = plane.now;
    loop {
        plane.now = plane.state.poll_timeout(plane.now);
        if let Err(cause) = plane.state.handle_timeout(plane.now) {
            plane.state.handle_disconnected(cause);
            return plane.now.since(start);
        }
    }
}

fn dial_in_vain(plane: &mut Plane) -> Duration {
    plane.state.handle_connected(plane.now);
    stay_silent(plane)
}

fn is_leased(plane: &Plane) -> bool {
    !plane.state.at(plane.now).status().lease_remaining.is_zero()
}

#[test]
fn silent_replica_is_left_after_a_third_of_the_lease() {
    let mut plane = serving(2, LEASE_MS);
    assert_eq!(stay_silent(&mut plane), LEASE / 3);
    assert_eq!(plane.state.poll_redial().replica, 1);
}

#[test]
fn replica_is_not_blamed_for_a_heartbeat_that_the_gate_sent_late() {
    let mut plane = serving(2, LEASE_MS);
    plane.advance(LEASE / 2);
    assert_eq!(stay_silent(&mut plane), LEASE / 20);
}

#[test]
fn replica_that_renews_is_kept() {
    let mut plane = serving(2, LEASE_MS);
    for _ in 0..20 {
        plane.advance(LEASE / 5);
        plane.renew();
    }
    assert_eq!(plane.state.poll_redial().replica, 0);
}

#[test]
fn updates_without_a_renewal_do_not_keep_a_replica() {
    let mut plane = serving(2, LEASE_MS);
    plane.advance(LEASE / 4);
    plane.push([grant(2)]);
    assert_eq!(stay_silent(&mut plane), LEASE / 3 - LEASE / 4);
}

#[test]
fn long_sync_is_not_abandoned_while_its_parts_arrive() {
    let mut first = Plane::with_replicas(2);
    first.connect();
    for mut plane in [first, serving(2, LEASE_MS)] {
        for id in 2..50 {
            plane.advance(LEASE / 11);
            let part = plane.part([grant(id)]);
            plane.deliver(part).unwrap();
        }
        assert_eq!(stay_silent(&mut plane), LEASE / 3);
    }
}

#[test]
fn each_of_two_replicas_gets_another_turn_before_the_lease_ends() {
    let mut plane = serving(2, 6000);
    assert_eq!(stay_silent(&mut plane), 2 * SECOND);
    let turns = [1, 0, 1].map(|replica| {
        assert_eq!(plane.state.poll_redial().replica, replica);
        dial_in_vain(&mut plane).as_millis()
    });
    assert_eq!(turns, [2000, 1000, 600]);
    assert!(is_leased(&plane));
}

#[test]
fn new_gate_tries_each_replica_briefly_and_then_waits_longer() {
    let mut plane = Plane::with_replicas(3);
    assert_eq!([(); 5].map(|()| dial_in_vain(&mut plane).as_secs()), [1, 1, 1, 2, 2]);
}

#[test]
fn back_off_grows_by_the_round_and_leaves_time_to_save_the_lease() {
    let mut plane = serving(2, 500);
    let mut fail = || {
        plane.state.handle_disconnected(LinkError::Unreachable("refused".to_owned()));
        plane.state.poll_redial().back_off.as_millis()
    };
    assert_eq!([(); 10].map(|()| fail()), [10, 10, 10, 20, 10, 40, 10, 50, 10, 50]);
    plane.advance(SECOND);
    assert_eq!(plane.state.poll_redial().back_off.as_millis(), 160);
}

#[test]
fn refusal_is_given_as_the_problem_only_when_no_other_replica_serves() {
    let (mut plane, refusal) =
        (Plane::with_replicas(2), LinkError::Unauthorized("unknown".to_owned()));
    plane.state.handle_disconnected(refusal.clone());
    assert_eq!(plane.gate.status().problem, None);
    dial_in_vain(&mut plane);
    assert_eq!(plane.gate.status().problem, Some(refusal));

    plane.recover();
    stay_silent(&mut plane);
    dial_in_vain(&mut plane);
    assert_eq!(plane.gate.status().problem, Some(LinkError::Silent));
}

#[test]
fn slow_dial_is_cut_short_only_for_another_replica() {
    for (replicas, outcome) in [(1, Ok(())), (2, Err(LinkError::Silent))] {
        let mut plane = Plane::with_replicas(replicas);
        plane.state.handle_dialling(plane.now);
        assert_eq!(plane.state.handle_timeout(plane.now + Duration::from_secs(10)), outcome);
    }
}
