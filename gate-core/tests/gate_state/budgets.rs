//! Slices: spending, queueing, recalls and reports.

use std::time::Duration;

use gate_core::Reason::{Exhausted, Paused, Refilling};
use gate_core::Verdict::{Allow, Deny, Hold};
use gate_core::protocol::wire::{self, Recall, up};
use gate_core::protocol::{MAX_TOKENS, Restrictions};
use gate_core::{LinkError, Permit};

use crate::support::{LEASE_MS, Plane, grant, loan, metered, with};

/// Two permits on one budgeted grant, whose gate has been lent `tokens`.
fn lent(tokens: u64) -> (Plane, [Permit; 2]) {
    let mut plane = Plane::serving([metered(1)]);
    let permits = [plane.admit(1), plane.admit(1)];
    plane.push_slice(loan(1, tokens));
    plane.sent();
    (plane, permits)
}

fn recall(lent: u64, recall: Recall) -> wire::Slice {
    wire::Slice { recall: recall.into(), ..loan(1, lent) }
}

/// The last account among the messages that the gate has sent.
fn account(plane: &mut Plane) -> wire::Account {
    let accounts = plane.sent().into_iter().flat_map(|kind| match kind {
        up::Kind::Report(report) => report.accounts,
        _ => Vec::new(),
    });
    accounts.last().expect("a report")
}

/// Lent, returned and spent.
fn books(plane: &mut Plane) -> [u64; 3] {
    let wire::Account { lent, returned, spent, .. } = account(plane);
    [lent, returned, spent]
}

#[test]
fn check_ignores_the_budget() {
    let (_plane, [permit, _]) = lent(0);
    assert_eq!([permit.spend(1), permit.check()], [Hold(Refilling), Allow]);
}

#[test]
fn spend_charges_all_or_nothing() {
    let (_plane, [first, second]) = lent(10);
    assert_eq!([first.spend(11), first.spend(u64::MAX)], [Hold(Refilling); 2]);
    assert_eq!([first.spend(4), second.spend(6), second.spend(1)], [Allow, Allow, Hold(Refilling)]);
}

#[test]
fn refused_spend_charges_nothing() {
    let (mut plane, [permit, _]) = lent(10);
    plane.push([with(Restrictions::PAUSED, metered(1))]);
    assert_eq!(permit.spend(10), Hold(Paused));
    plane.push([metered(1)]);
    assert_eq!(permit.spend(10), Allow);
}

#[test]
fn batch_spends_in_order() {
    let (plane, permits) = lent(10);
    let mut verdicts = [Allow; 2];
    assert!(!plane.gate.spend_batch(&permits, &[7, 4], &mut verdicts));
    assert_eq!(verdicts, [Allow, Hold(Refilling)]);
    assert_eq!(permits[1].spend(3), Allow);
}

#[test]
fn gate_asks_for_more_before_it_runs_dry() {
    let (mut plane, [permit, _]) = lent(1024);
    assert_eq!(permit.spend(600), Allow);
    plane.tick();
    let asked = account(&mut plane);
    assert_eq!((asked.need, asked.want), (0, 1024));
}

#[test]
fn waiters_are_served_in_order_and_whole() {
    let (mut plane, [small, large]) = lent(0);
    assert_eq!([large.spend(100), small.spend(1)], [Hold(Refilling); 2]);
    plane.push_slice(loan(1, 50));
    assert_eq!(small.spend(1), Hold(Refilling));
    let asked = account(&mut plane);
    assert_eq!((asked.returned, asked.need), (50, 100));

    plane.push_slice(loan(1, 150));
    assert_eq!([small.spend(1), large.spend(100)], [Hold(Refilling), Allow]);
    plane.push_slice(loan(1, 151));
    assert_eq!(small.spend(1), Allow);
}

#[test]
fn resent_loan_counts_once() {
    let (mut plane, [permit, _]) = lent(10);
    assert_eq!(permit.spend(4), Allow);
    plane.push_slice(loan(1, 10));
    assert_eq!(books(&mut plane), [10, 0, 4]);
    assert_eq!([permit.spend(6), permit.spend(1)], [Allow, Hold(Refilling)]);
}

#[test]
fn impossible_loan_ends_the_stream() {
    for total in [9, MAX_TOKENS + 1, u64::MAX] {
        let (mut plane, [permit, _]) = lent(10);
        let update = wire::Update { slices: vec![loan(1, total)], ..plane.update([]) };
        assert_eq!(plane.deliver(update), Err(LinkError::Protocol("an impossible loan")));
        assert_eq!(permit.spend(11), Hold(Refilling));
    }
}

#[test]
fn full_recall_takes_reservations_too_and_reports_before_it_confirms() {
    let (mut plane, [permit, waiter]) = lent(10);
    assert_eq!([permit.spend(4), waiter.spend(20)], [Allow, Hold(Refilling)]);
    plane.push_slice(loan(1, 40));
    plane.sent();
    plane.push_slice(recall(40, Recall::All));
    match plane.sent().as_slice() {
        [up::Kind::Report(report), up::Kind::Confirm(_)] => {
            assert_eq!((report.accounts[0].returned, report.accounts[0].spent), (36, 4));
        }
        other => panic!("{other:?}"),
    }
    assert_eq!([permit.spend(1), waiter.spend(20)], [Hold(Refilling); 2]);
}

#[test]
fn idle_recall_spares_a_reservation_until_it_lapses() {
    let (mut plane, [waiter, _]) = lent(0);
    assert_eq!(waiter.spend(20), Hold(Refilling));
    plane.push_slice(loan(1, 30));
    plane.push_slice(recall(30, Recall::Idle));
    assert_eq!(books(&mut plane), [30, 10, 0]);
    plane.advance(Duration::from_secs(1));
    assert_eq!(books(&mut plane), [30, 30, 0]);
    assert_eq!(waiter.spend(20), Hold(Refilling));
}

#[test]
fn refusal_exhausts_only_waiters_who_need_more_than_is_left() {
    let (mut plane, [large, small]) = lent(0);
    assert_eq!([large.spend(6), small.spend(5)], [Hold(Refilling); 2]);
    plane.push_slice(wire::Slice { available: Some(5), ..loan(1, 0) });
    assert_eq!([large.spend(6), small.spend(5)], [Deny(Exhausted), Hold(Refilling)]);
    assert_eq!(account(&mut plane).need, 5);
    plane.push_slice(loan(1, 5));
    assert_eq!([large.check(), small.spend(5)], [Deny(Exhausted), Allow]);
}

#[test]
fn slice_goes_back_once_its_grant_is_idle() {
    let (mut plane, permits) = lent(10);
    assert_eq!(permits[0].spend(3), Allow);
    drop(permits);
    plane.tick();
    plane.advance(Duration::from_secs(1));
    assert_eq!(books(&mut plane), [10, 7, 3]);
}

#[test]
fn closing_gate_returns_what_it_has_not_spent() {
    let (mut plane, [permit, _]) = lent(10);
    assert_eq!(permit.spend(3), Allow);
    plane.state.handle_close(plane.now);
    assert_eq!(books(&mut plane), [10, 7, 3]);
}

#[test]
fn gate_that_comes_back_reports_its_totals_again() {
    let (mut plane, [permit, _]) = lent(10);
    assert_eq!(permit.spend(3), Allow);
    for _ in 0..2 {
        plane.connect();
        plane.push([]);
        assert_eq!(books(&mut plane), [10, 0, 3]);
    }
}

#[test]
fn slice_that_the_control_plane_does_not_know_is_dropped() {
    let (mut plane, [permit, _]) = lent(10);
    plane.restore();
    plane.push([metered(1)]);
    assert_eq!(books(&mut plane), [0, 0, 0]);
    assert_eq!(permit.spend(1), Hold(Refilling));
}

#[test]
fn usage_without_a_budget_is_reported_with_the_heartbeat() {
    let mut plane = Plane::serving([grant(1)]);
    assert_eq!([plane.admit(1).spend(5), plane.admit(1).spend(2)], [Allow; 2]);
    plane.advance(Duration::from_millis(LEASE_MS / 5));
    assert_eq!(account(&mut plane).unmetered, 7);
}

#[test]
fn new_budget_binds_running_permits_until_it_is_lifted() {
    let mut plane = Plane::serving([grant(1)]);
    let permit = plane.admit(1);
    assert_eq!(permit.spend(5), Allow);
    plane.push([metered(1)]);
    assert_eq!(account(&mut plane).unmetered, 5);
    assert_eq!(permit.spend(1), Hold(Refilling));
    plane.push([grant(1)]);
    assert_eq!(permit.spend(1), Allow);
}

#[test]
fn new_budget_binds_a_grant_that_a_restore_revived() {
    let mut plane = Plane::serving([grant(1)]);
    assert_eq!(plane.admit(1).spend(1), Allow);
    plane.push([with(Restrictions::REVOKED, grant(1))]);
    plane.restore();
    plane.push([grant(1)]);
    plane.push([metered(1)]);
    assert_eq!(plane.admit(1).spend(1), Hold(Refilling));
}

#[test]
fn permit_that_slept_through_an_extended_expiry_is_still_refilled() {
    let (mut plane, [permit, _]) = lent(0);
    plane.push([with(Restrictions::EXPIRED, metered(1))]);
    plane.push([metered(1)]);
    assert_eq!(permit.spend(5), Hold(Refilling));
    plane.tick();
    assert_eq!(account(&mut plane).need, 5);
    plane.push_slice(loan(1, 5));
    assert_eq!(permit.spend(5), Allow);
}

#[test]
fn usage_from_an_outage_is_reported_with_the_first_confirmation() {
    let mut plane = Plane::serving([grant(1)]);
    let permit = plane.admit(1);
    plane.state.handle_disconnected(LinkError::Silent);
    assert_eq!(permit.spend(7), Allow);
    plane.tick();
    plane.connect();
    plane.push([]);
    assert_eq!(account(&mut plane).unmetered, 7);
}

#[test]
fn link_looks_often_only_while_a_slice_is_held() {
    let (mut plane, permits) = lent(100);
    let sleep = |plane: &Plane| plane.state.poll_timeout(plane.now).since(plane.now);
    drop(permits);
    plane.tick();
    assert_eq!(sleep(&plane), Duration::from_millis(5));
    plane.advance(Duration::from_secs(1));
    assert!(sleep(&plane) > Duration::from_secs(1));
}
