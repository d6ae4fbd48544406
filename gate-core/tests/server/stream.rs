//! What `Gated` and `Permit::pay` release, hold and charge.

use std::sync::Arc;
use std::task::Poll::{self, Pending, Ready};
use std::time::Duration;

use futures_util::{FutureExt, Stream, StreamExt, stream};
use gate_core::Reason::{self, Closed, Exhausted, Revoked, Stale};
use gate_core::protocol::wire;
use gate_core::server::Gated;
use gate_core::{Denied, Verdict};
use tokio::sync::mpsc::UnboundedSender;

use crate::probes::{GRACE, Task, paused, producer, revoked, stale_for};
use crate::support::{Plane, grant, loan, metered};

type Item = Result<u64, Denied>;

/// A stream under grant 1, in which each number costs that many tokens.
fn gated(plane: &Plane) -> (UnboundedSender<u64>, Task<impl Stream<Item = Item> + use<>>) {
    let (sender, numbers) = producer();
    (sender, Task::new(Gated::charging(Arc::new(plane.admit(1)), numbers, |tokens| *tokens)))
}

fn released(number: u64) -> Poll<Option<Item>> {
    Ready(Some(Ok(number)))
}

fn denied<T>(reason: Reason) -> Poll<Option<Result<T, Denied>>> {
    Ready(Some(Err(reason.into())))
}

#[test]
fn an_allowed_stream_passes_unchanged_and_lets_go_of_its_permit() {
    let plane = Plane::serving([metered(1)]);
    let permit = Arc::new(plane.admit(1));
    let mut task = Task::new(Gated::new(Arc::clone(&permit), stream::iter([7, 8])));
    assert_eq!([task.poll(), task.poll(), task.poll()], [released(7), released(8), Ready(None)]);
    assert_eq!(Arc::strong_count(&permit), 1);
}

#[test]
fn items_made_before_a_revocation_do_not_follow_it() {
    let mut plane = Plane::serving([grant(1)]);
    let (sender, mut task) = gated(&plane);
    (1..=3).for_each(|number| sender.send(number).unwrap());
    assert_eq!(task.poll(), released(1));
    plane.push(revoked());
    assert_eq!([task.poll(), task.poll()], [denied(Revoked), Ready(None)]);
}

#[test]
fn a_stop_drops_an_idle_producer() {
    let stops: [(fn(&mut Plane), _); 2] =
        [(|plane| plane.push(revoked()), Revoked), (|plane| plane.gate.close(), Closed)];
    for (stop, reason) in stops {
        let mut plane = Plane::serving([grant(1)]);
        let (sender, mut task) = gated(&plane);
        assert_eq!(task.poll(), Pending);
        stop(&mut plane);
        assert_eq!(task.poll(), denied(reason));
        assert!(sender.is_closed());
    }
}

#[test]
fn a_producer_that_quits_at_the_stop_does_not_look_finished() {
    let mut plane = Plane::serving([grant(1)]);
    let (sender, mut task) = gated(&plane);
    plane.push(revoked());
    drop(sender);
    assert_eq!(task.poll(), denied(Revoked));
}

#[test]
fn a_pause_takes_one_item_from_the_producer_and_loses_none() {
    let mut plane = Plane::serving([grant(1)]);
    let taken = std::cell::Cell::new(0);
    let numbers = stream::iter([1, 2]).inspect(|_| taken.set(taken.get() + 1));
    let mut task = Task::new(Gated::new(Arc::new(plane.admit(1)), numbers));
    for _ in 0..2 {
        plane.push(paused());
        assert_eq!((task.poll(), taken.get()), (Pending, 1));
    }
    plane.push([grant(1)]);
    assert_eq!([task.poll(), task.poll(), task.poll()], [released(1), released(2), Ready(None)]);
}

#[test]
fn a_revocation_during_a_pause_discards_the_held_item() {
    let mut plane = Plane::serving([grant(1)]);
    let (sender, mut task) = gated(&plane);
    plane.push(paused());
    sender.send(1).unwrap();
    assert_eq!(task.poll(), Pending);
    plane.push(revoked());
    assert_eq!([task.poll(), task.poll()], [denied(Revoked), Ready(None)]);
}

#[test]
fn each_item_is_charged_once_until_the_budget_ends() {
    let mut plane = Plane::serving([metered(1)]);
    let (sender, mut task) = gated(&plane);
    [3, 2, 0, 1].into_iter().for_each(|tokens| sender.send(tokens).unwrap());
    assert_eq!(task.poll(), Pending);
    plane.push_slice(loan(1, 5));
    assert_eq!([task.poll(), task.poll(), task.poll()], [released(3), released(2), released(0)]);
    assert_eq!(task.poll(), Pending);
    plane.push_slice(wire::Slice { available: Some(0), ..loan(1, 5) });
    assert_eq!(task.poll(), denied(Exhausted));
    assert!(sender.is_closed());
}

#[tokio::test]
async fn an_outage_inside_the_grace_only_holds() {
    let mut plane = Plane::serving([grant(1)]);
    let (sender, mut task) = gated(&plane);
    stale_for(&mut plane, Duration::ZERO);
    sender.send(1).unwrap();
    assert_eq!(task.poll(), Pending);
    plane.recover();
    assert_eq!([task.poll(), task.poll()], [released(1), Pending]);
    plane.push(revoked());
    assert_eq!(task.poll(), denied(Revoked));
}

#[tokio::test]
async fn a_stop_does_not_wait_for_the_grace() {
    let mut plane = Plane::serving([grant(1)]);
    let (_sender, mut task) = gated(&plane);
    stale_for(&mut plane, Duration::ZERO);
    assert_eq!(task.poll(), Pending);
    plane.gate.close();
    assert_eq!(task.poll(), denied(Closed));
}

#[tokio::test]
async fn the_end_of_the_grace_ends_idle_and_held_streams_unprompted() {
    let mut plane = Plane::serving([grant(1)]);
    let idle = Gated::new(Arc::new(plane.admit(1)), stream::pending::<u64>());
    let held = Gated::new(Arc::new(plane.admit(1)), stream::repeat(1));
    stale_for(&mut plane, GRACE - Duration::from_millis(200));
    let mut both = stream::select(idle, held);
    for _ in 0..2 {
        assert_eq!(both.next().await, Some(Err(Stale.into())));
        assert_eq!(plane.gate.status().grace_remaining, Some(Duration::ZERO));
    }
}

#[test]
fn an_outage_past_the_grace_ends_the_stream_at_once() {
    let mut plane = Plane::serving([grant(1)]);
    let (sender, mut task) = gated(&plane);
    assert_eq!(task.poll(), Pending);
    stale_for(&mut plane, GRACE);
    assert_eq!(task.poll(), denied(Stale));
    assert!(sender.is_closed());
}

#[test]
fn pay_waits_for_a_refill_and_a_resume_and_charges_once() {
    let mut plane = Plane::serving([metered(1)]);
    let permit = plane.admit(1);
    let mut task = Task::new(permit.pay(5).into_stream());
    assert_eq!(task.poll(), Pending);
    plane.pause_fleet(true);
    plane.push_slice(loan(1, 6));
    assert_eq!(task.poll(), Pending);
    plane.pause_fleet(false);
    assert_eq!(task.poll(), Ready(Some(Ok(()))));
    assert_eq!([permit.spend(1), permit.spend(1)].map(Verdict::is_allowed), [true, false]);
}

#[test]
fn pay_gives_up_with_the_grace() {
    let mut plane = Plane::serving([grant(1)]);
    let permit = plane.admit(1);
    stale_for(&mut plane, GRACE);
    assert_eq!(Task::new(permit.pay(1).into_stream()).poll(), denied(Stale));
}
