//! When a gate may trust its copy of the grants.

use std::time::Duration;

use gate_core::LinkError;
use gate_core::Reason::{Revoked, Stale};
use gate_core::Verdict::{Allow, Deny};
use gate_core::protocol::wire::{self, down, up};
use gate_core::protocol::{Instant, Restrictions};

use crate::support::{LEASE_MS, Plane, grant, seconds_ago, with};

#[test]
fn gate_is_stale_until_it_has_synced_and_has_a_lease() {
    let mut plane = Plane::new();
    assert_eq!(plane.refusal(1), Some(Stale));
    plane.connect();
    plane.push([grant(1)]);
    assert_eq!(plane.refusal(1), Some(Stale));
    plane.renew();
    assert_eq!(plane.refusal(1), None);
}

#[test]
fn lease_before_the_first_sync_is_refused() {
    let mut plane = Plane::new();
    plane.connect();
    let nonce = plane.heartbeat();
    assert!(matches!(plane.answer(nonce), Err(LinkError::Protocol(_))));
    assert_eq!(plane.refusal(1), Some(Stale));
}

#[test]
fn heartbeats_go_five_times_per_lease_with_new_nonces() {
    let mut plane = Plane::serving([grant(1)]);
    let mut nonces = Vec::new();
    for _ in 0..LEASE_MS / 1000 {
        plane.advance(Duration::from_secs(1));
        for kind in plane.sent() {
            if let up::Kind::Heartbeat(wire::Heartbeat { nonce }) = kind {
                nonces.push(nonce);
                plane.answer(nonce).unwrap();
            }
        }
    }
    assert_eq!(nonces, [2, 3, 4, 5, 6]);
}

#[test]
fn late_heartbeat_does_not_extend_the_lease() {
    let mut plane = Plane::new();
    (plane.now, plane.lease_ms) = (seconds_ago(11), 10_000);
    plane.connect();
    plane.push([grant(1)]);
    let nonce = plane.heartbeat();
    plane.now = Instant::now();
    plane.answer(nonce).unwrap();
    assert_eq!(plane.refusal(1), Some(Stale));
}

#[test]
fn answer_to_a_heartbeat_of_an_earlier_stream_grants_nothing() {
    let mut plane = Plane::new();
    plane.connect();
    let nonce = plane.heartbeat();
    plane.connect();
    plane.push([grant(1)]);
    plane.heartbeat();
    plane.answer(nonce).unwrap();
    assert_eq!(plane.refusal(1), Some(Stale));
}

#[test]
fn answer_to_a_heartbeat_that_was_never_sent_ends_the_stream() {
    let mut plane = Plane::new();
    plane.connect();
    plane.push([grant(1)]);
    let nonce = plane.heartbeat();
    assert!(matches!(plane.answer(nonce + 1), Err(LinkError::Protocol(_))));
    assert_eq!(plane.refusal(1), Some(Stale));
}

#[test]
fn lease_of_impossible_length_is_refused() {
    for lease_ms in [0, LEASE_MS + 1, u64::MAX] {
        let mut plane = Plane::new();
        plane.connect();
        plane.push([grant(1)]);
        let nonce = plane.heartbeat();
        plane.lease_ms = lease_ms;
        assert!(matches!(plane.answer(nonce), Err(LinkError::Protocol(_))));
        assert_eq!(plane.refusal(1), Some(Stale));
    }
}

#[test]
fn lapsed_lease_denies_everything_until_it_is_renewed() {
    let mut plane = Plane::serving([grant(1)]);
    let permits = [plane.admit(1)];
    // The state's own time never reaches the lease's end: only the checks can have noticed.
    plane.lapse();
    let mut verdicts = [Allow];
    assert!(!plane.gate.check_batch(&permits, &mut verdicts));
    assert_eq!([permits[0].check(), permits[0].spend(1), verdicts[0]], [Deny(Stale); 3]);
    assert_eq!([plane.refusal(1), plane.refusal(2)], [Some(Stale); 2]);
    let status = plane.gate.status();
    assert!(status.lease_remaining.is_zero() && status.stale_for.is_some());

    plane.recover();
    assert_eq!(permits[0].check(), Allow);
}

#[test]
fn outage_does_not_make_a_revoked_permit_look_alive() {
    let mut plane = Plane::serving([grant(1)]);
    let permit = plane.admit(1);
    plane.push([with(Restrictions::REVOKED, grant(1))]);
    plane.lapse();
    assert_eq!(permit.check(), Deny(Revoked));
}

#[test]
fn lease_runs_on_after_a_lost_connection() {
    let mut plane = Plane::serving([grant(1)]);
    plane.state.handle_disconnected(LinkError::Silent);
    assert_eq!(plane.refusal(1), None);
    assert_eq!(plane.gate.status().problem, Some(LinkError::Silent));
    plane.recover();
    assert_eq!(plane.gate.status().problem, None);
}

#[test]
fn silence_for_a_lease_ends_the_stream() {
    let mut plane = Plane::serving([grant(1)]);
    plane.advance(Duration::from_millis(LEASE_MS - 1));
    let end = plane.now + Duration::from_millis(1);
    assert_eq!(plane.state.poll_timeout(plane.now), end);
    assert_eq!(plane.state.handle_timeout(end), Err(LinkError::Silent));
}

#[test]
fn shorter_lease_brings_the_next_heartbeat_forward() {
    let mut plane = Plane::serving([grant(1)]);
    plane.advance(Duration::from_millis(LEASE_MS / 5));
    plane.lease_ms = 500;
    plane.renew();
    assert_eq!(plane.state.poll_timeout(plane.now), plane.now + Duration::from_millis(100));
}

#[test]
fn welcome_is_awaited_for_two_seconds() {
    let mut plane = Plane::new();
    plane.state.handle_connected(plane.now);
    plane.advance(Duration::from_millis(1999));
    let end = plane.now + Duration::from_millis(1);
    assert_eq!(plane.state.handle_timeout(end), Err(LinkError::Silent));
}

#[test]
fn gate_with_no_lease_to_save_waits_longer_for_its_turn() {
    for (is_leased, timeout_ms) in [(true, 500), (false, 2000)] {
        let mut plane = Plane::new();
        plane.lease_ms = 500;
        plane.connect();
        plane.push([grant(1)]);
        if is_leased {
            plane.renew();
        }
        plane.advance(Duration::from_millis(timeout_ms - 1));
        let end = plane.now + Duration::from_millis(1);
        assert_eq!(plane.state.handle_timeout(end), Err(LinkError::Silent));
    }
}

#[test]
fn unanswered_heartbeats_go_on_and_the_last_ten_are_remembered() {
    let mut plane = Plane::new();
    plane.lease_ms = 1000;
    plane.connect();
    let nonces = [(); 11].map(|()| {
        plane.push([grant(1)]);
        plane.now = plane.now + Duration::from_millis(200);
        plane.heartbeat()
    });
    plane.lease_ms = LEASE_MS;
    plane.answer(nonces[0]).unwrap();
    assert_eq!(plane.refusal(1), Some(Stale));
    plane.answer(nonces[1]).unwrap();
    assert_eq!(plane.refusal(1), None);
}

#[test]
fn lease_that_ends_as_it_arrives_sets_no_timer() {
    let mut plane = Plane::new();
    plane.connect();
    plane.push([]);
    let nonce = plane.heartbeat();
    (plane.now, plane.lease_ms) = (plane.now + Duration::from_secs(1), 1000);
    plane.answer(nonce).unwrap();
    assert_eq!(plane.state.poll_timeout(plane.now), plane.now + Duration::from_millis(200));
}

#[test]
fn overtaken_answer_shortens_the_lease_only_if_its_length_has_changed() {
    let mut plane = Plane::serving([grant(1)]);
    let left_ms = |plane: &Plane| plane.state.at(plane.now).status().lease_remaining.as_millis();
    let [oldest, older, newer] = [(); 3].map(|()| plane.next_heartbeat());
    plane.answer(newer).unwrap();
    plane.answer(oldest).unwrap();
    assert_eq!(left_ms(&plane), LEASE_MS.into());
    plane.lease_ms = LEASE_MS / 2;
    plane.answer(older).unwrap();
    assert_eq!(left_ms(&plane), (LEASE_MS / 2 - LEASE_MS / 5).into());
}

#[test]
fn heartbeats_slow_down_when_asked_but_to_no_less_than_half_their_pace() {
    let usual = LEASE_MS / 5;
    for (asked, period) in [(1, usual), (usual * 3 / 2, usual * 3 / 2), (u64::MAX, 2 * usual)] {
        let mut plane = Plane::serving([grant(1)]);
        let nonce = plane.next_heartbeat();
        let lease = wire::Lease { heartbeat_ms: asked, ..plane.lease(nonce) };
        plane.send(down::Kind::Lease(lease)).unwrap();
        plane.next_heartbeat();
        let next = plane.state.poll_timeout(plane.now).since(plane.now);
        assert_eq!(next, Duration::from_millis(period));
    }
}
