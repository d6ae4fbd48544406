//! Whoever waits on a permit is woken by every change that ends the wait.

use std::pin::pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::thread;
use std::time::Duration;

use gate_core::Reason::{Closed, Exhausted, Paused, Refilling, Revoked, Stale};
use gate_core::Verdict::{self, Allow, Deny, Hold};
use gate_core::protocol::{Instant, Restrictions, wire};
use gate_core::{LinkError, Permit};

use crate::support::{LEASE_MS, MODEL, Plane, child, grant, loan, metered, seconds_ago, with};

struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        // Relaxed, here and where it is read: one thread does both.
        self.0.store(true, Relaxed);
    }
}

/// What `future` resolves to, provided that it was pending and that `change` woke it.
fn woken_by(future: impl Future<Output = Verdict>, change: impl FnOnce()) -> Poll<Verdict> {
    let flag = Arc::new(Flag(AtomicBool::new(false)));
    let waker = Waker::from(Arc::clone(&flag));
    let (mut future, mut context) = (pin!(future), Context::from_waker(&waker));
    assert_eq!(future.as_mut().poll(&mut context), Poll::Pending);
    change();
    assert!(flag.0.load(Relaxed), "the change woke nobody");
    future.poll(&mut context)
}

fn running() -> (Plane, Permit) {
    let plane = Plane::serving([grant(1), child(2, 1)]);
    let permit = plane.admit(2);
    (plane, permit)
}

fn refilling() -> (Plane, Permit) {
    let plane = Plane::serving([metered(1)]);
    let permit = plane.admit(1);
    assert_eq!(permit.spend(5), Hold(Refilling));
    (plane, permit)
}

#[test]
fn stopped_resolves_when_an_ancestor_is_revoked() {
    let (mut plane, permit) = running();
    let revoke = || plane.push([with(Restrictions::REVOKED, grant(1))]);
    assert_eq!(woken_by(permit.stopped(), revoke), Poll::Ready(Deny(Revoked)));
}

#[test]
fn pause_interrupts_but_does_not_stop() {
    let (mut plane, permit) = running();
    let pause = || plane.pause_fleet(true);
    assert_eq!(woken_by(permit.interrupted(), pause), Poll::Ready(Hold(Paused)));
    let pause = || plane.push([with(Restrictions::PAUSED, grant(1))]);
    assert_eq!(woken_by(permit.stopped(), pause), Poll::Pending);
}

#[test]
fn end_of_the_lease_wakes_waiters_with_no_stream_at_all() {
    let (mut plane, permit) = running();
    plane.state.handle_disconnected(LinkError::Silent);
    let lease = Duration::from_millis(LEASE_MS);
    assert_eq!(plane.state.poll_timeout(plane.now + lease / 2), plane.now + lease);
    // Woken, and pending again, since the real clock has not got there.
    assert_eq!(woken_by(permit.stopped(), || plane.advance(lease)), Poll::Pending);
}

#[test]
fn stopped_resolves_when_a_shorter_lease_arrives_already_over() {
    let (mut plane, permit) = running();
    plane.now = seconds_ago(2);
    plane.connect();
    plane.push([]);
    let nonce = plane.heartbeat();
    (plane.now, plane.lease_ms) = (Instant::now(), 1000);
    let shorten = || plane.answer(nonce).unwrap();
    assert_eq!(woken_by(permit.stopped(), shorten), Poll::Ready(Deny(Stale)));
}

#[test]
fn stopped_resolves_on_every_kind_of_close() {
    let closes: [fn(&mut Plane, &Permit); 3] = [
        |_, permit| permit.close(),
        |plane, _| plane.gate.close(),
        |plane, _| plane.state.handle_close(plane.now),
    ];
    for close in closes {
        let (mut plane, permit) = running();
        let outcome = woken_by(permit.stopped(), || close(&mut plane, &permit));
        assert_eq!(outcome, Poll::Ready(Deny(Closed)));
    }
}

#[test]
fn ready_resolves_on_a_resume() {
    let (mut plane, permit) = running();
    plane.push([with(Restrictions::PAUSED, grant(1))]);
    assert_eq!(woken_by(permit.ready(), || plane.push([grant(1)])), Poll::Ready(Allow));
    plane.pause_fleet(true);
    assert_eq!(woken_by(permit.ready(), || plane.pause_fleet(false)), Poll::Ready(Allow));
}

#[test]
fn ready_resolves_when_an_outage_ends() {
    let (mut plane, permit) = running();
    plane.lapse();
    assert_eq!(woken_by(permit.ready(), || plane.recover()), Poll::Ready(Allow));
}

#[test]
fn ready_resolves_when_the_gate_reaches_the_ticket() {
    let (mut plane, _permit) = running();
    let ticket = "t1.1.0.1.2".parse().unwrap();
    let permit = plane.gate.attach(ticket, MODEL);
    assert_eq!(woken_by(permit.ready(), || plane.push([])), Poll::Ready(Allow));
}

#[test]
fn ready_waits_for_the_refill_after_a_held_spend() {
    let (mut plane, permit) = refilling();
    assert_eq!(woken_by(permit.ready(), || plane.push_slice(loan(1, 5))), Poll::Ready(Allow));
    assert_eq!(permit.spend(5), Allow);
}

#[test]
fn ready_resolves_when_the_refill_is_refused() {
    let (mut plane, permit) = refilling();
    let refuse = || plane.push_slice(wire::Slice { available: Some(4), ..loan(1, 0) });
    assert_eq!(woken_by(permit.ready(), refuse), Poll::Ready(Deny(Exhausted)));
}

#[test]
fn stopped_resolves_when_the_refill_is_refused() {
    let (mut plane, permit) = refilling();
    let refuse = || plane.push_slice(wire::Slice { available: Some(4), ..loan(1, 0) });
    assert_eq!(woken_by(permit.stopped(), refuse), Poll::Ready(Deny(Exhausted)));
}

#[test]
fn renewal_that_lands_after_the_old_lease_ends_wakes_waiters() {
    let (mut plane, permit) = running();
    plane.advance(Duration::from_millis(LEASE_MS - 1));
    let nonce = plane.heartbeat();
    plane.answer(nonce).unwrap();
    assert_eq!(
        woken_by(permit.stopped(), || plane.advance(Duration::from_millis(2))),
        Poll::Pending
    );
}

#[test]
fn ready_resolves_when_the_budget_is_lifted() {
    let (mut plane, permit) = refilling();
    assert_eq!(woken_by(permit.ready(), || plane.push([grant(1)])), Poll::Ready(Allow));
}

#[test]
fn wait_returns_the_current_verdict_at_its_time_out() {
    let (_plane, permit) = refilling();
    assert_eq!(permit.wait(Duration::ZERO), Hold(Refilling));
}

#[test]
fn wait_without_an_end_returns_on_a_revocation() {
    let (mut plane, permit) = refilling();
    let (reply, verdict) = mpsc::channel();
    thread::spawn(move || reply.send(permit.wait(Duration::MAX)));
    plane.push([with(Restrictions::REVOKED, metered(1))]);
    assert_eq!(verdict.recv_timeout(Duration::from_secs(10)), Ok(Deny(Revoked)));
}
