//! What a gate makes of a paused model, a missed check-in, a rate and a period.

use std::time::{Duration, UNIX_EPOCH};

use gate_core::Reason::{Exhausted, OutOfScope, Paused, Refilling, Revoked, Throttled, Unattended};
use gate_core::Verdict::{Allow, Deny, Hold};
use gate_core::protocol::wire::{self, down, up};
use gate_core::protocol::{MAX_CUT_REQUESTS, MAX_PAUSED_MODELS, Restrictions};
use gate_core::{LinkError, Permit};

use crate::support::{MODEL, Plane, child, grant, key, loan, metered, with};

fn try_pause_models(plane: &mut Plane, models: &[impl ToString]) -> Result<(), LinkError> {
    let (update, stopped_at) = (plane.update([]), plane.revision);
    let paused = models.iter().map(|it| wire::PausedModel { model: it.to_string(), stopped_at });
    plane.deliver(wire::Update { paused_models: paused.collect(), ..update })
}

fn pause_models(plane: &mut Plane, models: &[&str]) {
    try_pause_models(plane, models).expect("an update");
}

fn renew_with_overdue(plane: &mut Plane, overdue: &[u64]) {
    let nonce = plane.next_heartbeat();
    let lease = wire::Lease { overdue: overdue.into(), ..plane.lease(nonce) };
    plane.send(down::Kind::Lease(lease)).expect("a lease");
}

fn impact(plane: &mut Plane) -> wire::Impact {
    let impacts = plane.sent().into_iter().flat_map(|kind| match kind {
        up::Kind::Report(report) => report.impacts,
        _ => Vec::new(),
    });
    impacts.last().expect("an impact")
}

#[test]
fn paused_model_holds_its_own_requests_in_every_call_until_it_is_resumed() {
    let mut plane = Plane::serving([grant(1)]);
    let permits = [MODEL, "other"].map(|model| plane.gate.admit(key(1), model).unwrap());
    let attached = plane.gate.attach(permits[0].ticket(), MODEL);
    // A batch remembers what it has allowed.
    let mut batch = [Deny(Revoked); 2];
    assert!(plane.gate.check_batch(&permits.each_ref(), &mut batch));

    pause_models(&mut plane, &[MODEL]);

    assert_eq!(impact(&mut plane).cut, 2);
    assert_eq!([permits[0].spend(1), attached.check()], [Hold(Paused); 2]);
    for _ in 0..2 {
        assert!(!plane.gate.check_batch(&permits.each_ref(), &mut batch));
        assert_eq!(batch, [Hold(Paused), Allow]);
    }
    assert_eq!(plane.refusal(1), Some(Paused));
    pause_models(&mut plane, &["other"]);
    assert_eq!(permits.each_ref().map(Permit::check), [Allow, Hold(Paused)]);
    pause_models(&mut plane, &[]);
    assert_eq!(permits.each_ref().map(Permit::check), [Allow; 2]);
}

#[test]
fn paused_model_holds_a_request_that_names_it_late_or_by_an_alias_or_not_clearly() {
    let mut plane = Plane::serving([grant(1)]);
    let held = |plane: &Plane, models: &[&str], aliases: &[&str]| {
        let permit = plane.gate.admit_or_hold(key(1)).unwrap();
        models.iter().for_each(|model| permit.set_model(model).unwrap());
        permit.set_aliases(aliases.iter().copied());
        permit.check() == Hold(Paused)
    };
    pause_models(&mut plane, &["base"]);
    assert!(held(&plane, &["base"], &[]));
    assert!(held(&plane, &["adapter"], &["base"]));
    assert!(held(&plane, &["other", "base"], &[]));
    assert!(held(&plane, &[""], &[]));
    assert!(!held(&plane, &["other", "other"], &["another"]));
    assert!(!held(&plane, &[], &[]));
    let attached = plane.gate.attach_ignoring_scope(plane.admit(1).ticket());
    assert_eq!(attached.check(), Hold(Paused));
}

#[test]
fn model_that_is_named_late_must_be_in_scope() {
    let plane = Plane::serving([wire::Grant { models: vec![MODEL.into()], ..grant(1) }]);
    let permit = plane.gate.admit_or_hold(key(1)).unwrap();
    assert_eq!(permit.set_model("other"), Err(OutOfScope.into()));
    assert_eq!(permit.set_model(MODEL), Ok(()));
}

#[test]
fn all_paused_models_can_be_replaced_at_once_but_no_more_can_be_paused() {
    let mut plane = Plane::serving([grant(1)]);
    let (permit, most) = (plane.gate.admit(key(1), "40").unwrap(), MAX_PAUSED_MODELS);
    for (first, verdict) in [(0, Allow), (most, Hold(Paused)), (2 * most, Allow)] {
        try_pause_models(&mut plane, &Vec::from_iter(first..first + most)).unwrap();
        assert_eq!(permit.check(), verdict);
    }
    assert!(try_pause_models(&mut plane, &Vec::from_iter(0..=most)).is_err());
}

#[test]
fn held_grant_gets_a_permit_that_waits_and_an_ended_one_gets_none() {
    let mut plane = Plane::serving([with(Restrictions::PAUSED, grant(1))]);
    let permit = plane.gate.admit_or_hold(key(1)).unwrap();
    assert_eq!(permit.spend(1), Hold(Paused));
    plane.push([grant(1)]);
    assert_eq!(permit.spend(1), Allow);
    plane.push([with(Restrictions::REVOKED, grant(1))]);
    assert_eq!(plane.gate.admit_or_hold(key(1)).err(), Some(Revoked.into()));
}

#[test]
fn lease_that_names_a_missed_check_in_holds_that_tree_until_a_later_one_does_not() {
    let mut plane = Plane::serving([grant(1), child(2, 1), grant(3)]);
    let permits = [2, 3].map(|id| plane.admit(id));
    renew_with_overdue(&mut plane, &[1, 99]);
    plane.push([grant(1)]);
    assert_eq!(permits.each_ref().map(Permit::check), [Hold(Unattended), Allow]);
    renew_with_overdue(&mut plane, &[]);
    assert_eq!(permits[0].check(), Allow);
}

#[test]
fn lease_with_too_many_to_name_holds_every_grant_that_checks_in_and_no_other() {
    let checking_in = |id| wire::Grant { checks_in: true, ..grant(id) };
    let mut plane = Plane::serving([checking_in(1), checking_in(2), grant(3)]);
    plane.push([grant(2)]);
    let (permits, nonce) = ([1, 2, 3].map(|id| plane.admit(id)), plane.next_heartbeat());
    plane.send(down::Kind::Lease(wire::Lease { all_overdue: true, ..plane.lease(nonce) })).unwrap();
    assert_eq!(permits.each_ref().map(Permit::check), [Hold(Unattended), Allow, Allow]);
    renew_with_overdue(&mut plane, &[]);
    assert_eq!(permits[0].check(), Allow);
}

#[test]
fn committed_missed_check_in_outlasts_the_leases_that_named_it() {
    let mut plane = Plane::serving([grant(1)]);
    let permit = plane.admit(1);
    renew_with_overdue(&mut plane, &[1]);
    plane.push([wire::Grant { unattended: true, ..with(Restrictions::PAUSED, grant(1)) }]);
    renew_with_overdue(&mut plane, &[]);
    assert_eq!(permit.check(), Hold(Unattended));
    plane.push([grant(1)]);
    assert_eq!(permit.check(), Allow);
}

#[test]
fn spend_that_waits_for_a_rate_says_so_until_the_next_loan() {
    let mut plane = Plane::serving([metered(1)]);
    let permit = plane.admit(1);
    assert_eq!(permit.spend(5), Hold(Refilling));
    plane.tick();
    plane.push_slice(wire::Slice { throttled: true, ..loan(1, 0) });
    assert_eq!([permit.spend(5), permit.check()], [Hold(Throttled), Allow]);
    plane.push_slice(loan(1, 5));
    assert_eq!([permit.spend(5), permit.spend(5)], [Allow, Hold(Refilling)]);
}

#[test]
fn refusal_by_a_period_says_when_it_resets_if_that_is_a_time() {
    for (resets_at, is_a_time) in [(1_900_000_000, true), (0, false), (u64::MAX, false)] {
        let mut plane = Plane::serving([metered(1)]);
        let permit = plane.admit(1);
        assert_eq!(permit.spend(5), Hold(Refilling));
        plane.tick();
        plane.push_slice(wire::Slice { available: Some(4), resets_at, ..loan(1, 0) });
        assert_eq!(permit.spend(5), Deny(Exhausted));
        let expected = is_a_time.then(|| UNIX_EPOCH + Duration::from_secs(resets_at));
        assert_eq!(permit.denied(Exhausted).resets_at(), expected);
    }
}

#[test]
fn stop_names_a_bounded_number_of_its_requests_by_a_bounded_id() {
    let mut plane = Plane::serving([grant(1), child(2, 1)]);
    let permits = [2; 2 * MAX_CUT_REQUESTS].map(|id| plane.admit(id));
    permits.iter().for_each(|permit| permit.set_request_id(&"€".repeat(100)));
    plane.push([with(Restrictions::REVOKED, grant(1))]);
    let named = wire::CutRequest { grant: 2, model: MODEL.into(), request_id: "€".repeat(42) };
    let wire::Impact { cut, requests, .. } = impact(&mut plane);
    assert_eq!((cut, requests), (permits.len() as u64, vec![named; MAX_CUT_REQUESTS]));
}
