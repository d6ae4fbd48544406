//! What a gate reports of mere spending, and when.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use gate_core::Permit;
use gate_core::Reason::Refilling;
use gate_core::Verdict::{Allow, Hold};
use gate_core::protocol::wire::{self, up};
use gate_core::protocol::{MAX_ACCOUNT_MODELS, MAX_MODEL_BYTES, Restrictions};
use prost::Message;

use crate::support::{MODEL, Plane, child, grant, key, loan, metered, with};

fn reports(plane: &mut Plane) -> Vec<wire::Report> {
    let reports = plane.sent().into_iter().filter_map(|kind| match kind {
        up::Kind::Report(report) => Some(report),
        _ => None,
    });
    reports.collect()
}

fn accounts(reports: Vec<wire::Report>) -> Vec<wire::Account> {
    reports.into_iter().flat_map(|report| report.accounts).collect()
}

fn ids(reports: Vec<wire::Report>) -> Vec<u64> {
    accounts(reports).iter().map(|account| account.grant).collect()
}

/// Prompt and output, by model, in the last account.
fn models(reports: Vec<wire::Report>) -> BTreeMap<String, [u64; 2]> {
    let account = accounts(reports).pop().expect("a report");
    let total: u64 = account.models.iter().map(|row| row.prompt + row.output).sum();
    assert_eq!(total, account.spent + account.unmetered);
    account.models.into_iter().map(|row| (row.model, [row.prompt, row.output])).collect()
}

fn spend_one_each(permits: &[Permit]) {
    permits.iter().for_each(|permit| assert_eq!(permit.spend(1), Allow));
}

#[test]
fn spending_is_reported_in_turns() {
    for (busy, share) in [(20, 20), (40, 8), (250, 10), (1000, 40)] {
        let mut plane = Plane::serving((1..=busy).map(grant));
        let permits = Vec::from_iter((1..=busy).map(|id| plane.admit(id)));
        // A whole round, in whose first turn the new ones come too.
        (0..busy / share).for_each(|_| _ = plane.beat());
        for _ in 0..2 {
            let mut heard = Vec::new();
            for _ in 0..busy / share {
                spend_one_each(&permits);
                let turn = ids(plane.beat());
                assert_eq!(turn.len() as u64, share);
                heard.extend(turn);
            }
            assert_eq!(heard, Vec::from_iter(1..=busy));
        }
    }
}

#[test]
fn a_grant_that_begins_to_run_does_not_wait_for_its_turn() {
    let mut plane = Plane::serving((1..=1000).map(grant));
    let _busy = Vec::from_iter((1..1000).map(|id| plane.admit(id)));
    plane.beat();
    spend_one_each(&[plane.admit(1000)]);
    assert_eq!(ids(plane.beat()), [1000]);
}

#[test]
fn stop_reports_the_accounts_that_it_reached_and_no_others() {
    let mut plane = Plane::serving([grant(1), child(2, 1), child(3, 2), grant(4)]);
    let permits = [1, 2, 4].map(|id| plane.admit(id));
    spend_one_each(&permits);
    spend_one_each(&[plane.admit(3)]);
    plane.push([grant(5)]);
    assert_eq!(reports(&mut plane), []);
    plane.push([with(Restrictions::PAUSED, child(2, 1))]);
    assert_eq!(ids(reports(&mut plane)), [2, 3]);
}

#[test]
fn resync_and_close_report_every_account() {
    let mut plane = Plane::serving((1..=100).map(grant));
    let permits = Vec::from_iter((1..=100).map(|id| plane.admit(id)));
    let spent =
        |plane: &mut Plane| Vec::from_iter(accounts(reports(plane)).iter().map(|it| it.unmetered));
    spend_one_each(&permits);
    plane.connect();
    plane.push([]);
    assert_eq!(spent(&mut plane), [1; 100]);
    spend_one_each(&permits);
    plane.state.handle_close(plane.now);
    assert_eq!(spent(&mut plane), [2; 100]);
}

#[test]
fn loan_is_answered_only_if_the_gate_wants_more() {
    let mut plane = Plane::serving([metered(1)]);
    let _permit = plane.admit(1);
    plane.tick();
    assert_eq!(ids(reports(&mut plane)), [1]);
    plane.push_slice(loan(1, 10));
    assert_eq!(accounts(reports(&mut plane))[0].want, 1024);
    plane.push_slice(loan(1, 1024));
    plane.tick();
    assert_eq!(reports(&mut plane), []);
}

#[test]
fn account_that_runs_low_or_has_a_waiter_does_not_wait_for_its_turn() {
    let [low, waiting, idle] = [1, u64::MAX, 1 + (1 << 40)];
    let mut plane = Plane::serving([low, waiting, idle].map(metered));
    let permits = [low, waiting, idle].map(|id| plane.admit(id));
    [low, waiting, idle].into_iter().for_each(|id| plane.push_slice(loan(id, 1024)));
    plane.sent();
    assert_eq!([permits[0].spend(511), permits[2].spend(1)], [Allow; 2]);
    plane.tick();
    assert_eq!(reports(&mut plane), []);
    assert_eq!([permits[0].spend(1), permits[1].spend(2000)], [Allow, Hold(Refilling)]);
    plane.tick();
    assert_eq!(ids(reports(&mut plane)), [low, waiting]);
}

#[test]
fn usage_is_counted_by_model_with_the_prompt_apart() {
    let mut plane = Plane::serving([grant(1)]);
    let running = plane.admit(1);
    running.set_prompt(10);
    assert_eq!(running.spend(6), Allow);
    assert_eq!(models(plane.beat()), [(MODEL.into(), [6, 0])].into());

    let attached = plane.gate.attach(running.ticket(), "other");
    let unnamed = plane.gate.admit_ignoring_scope(key(1)).unwrap();
    attached.set_prompt(2);
    assert!(plane.gate.spend_batch(&[&running, &attached, &unnamed], &[7, 3, 1], &mut [Allow; 3]));
    drop(attached);
    unnamed.close();
    let expected = [(MODEL.into(), [10, 3]), ("other".into(), [2, 1]), (String::new(), [0, 1])];
    assert_eq!(models(plane.beat()), expected.into());
}

#[test]
fn held_spend_is_not_counted() {
    let mut plane = Plane::serving([metered(1)]);
    let permit = plane.admit(1);
    permit.set_prompt(8);
    assert_eq!(permit.spend(9), Hold(Refilling));
    plane.push_slice(loan(1, 1024));
    assert_eq!(permit.spend(9), Allow);
    assert_eq!(models(plane.beat()), [(MODEL.into(), [8, 1])].into());
}

#[test]
fn models_past_the_limits_count_as_unnamed_and_reports_stay_within_theirs() {
    let mut plane = Plane::serving((1..=5000).map(grant));
    let names = (0..40).map(|n| format!("{n:0MAX_MODEL_BYTES$}"));
    for name in ["x".repeat(MAX_MODEL_BYTES + 1)].into_iter().chain(names) {
        (4901..=5000).for_each(|id| spend_one_each(&[plane.gate.admit(key(id), &name).unwrap()]));
    }
    (1..=4900).for_each(|id| spend_one_each(&[plane.admit(id)]));
    plane.state.handle_close(plane.now);
    let reports = reports(&mut plane);
    assert!(reports.iter().all(|it| it.accounts.len() <= 4096 && it.encoded_len() < 511 << 10));
    assert_eq!(ids(reports.clone()).len(), 5000);
    let models = models(reports);
    assert_eq!((models.len(), models[""]), (MAX_ACCOUNT_MODELS, [0, 10]));
}

#[test]
fn models_count_from_zero_with_their_account() {
    let mut plane = Plane::serving([grant(1)]);
    let permit = plane.admit(1);
    permit.set_prompt(10);
    assert_eq!(permit.spend(4), Allow);
    plane.beat();
    assert_eq!(permit.spend(4), Allow);
    plane.restore();
    plane.push([grant(1)]);
    assert_eq!(permit.spend(5), Allow);
    assert_eq!(models(plane.beat()), [(MODEL.into(), [2, 3])].into());
}

#[test]
fn models_add_up_though_spends_overlap_each_count_from_zero() {
    let mut plane = Plane::serving([grant(1)]);
    let (permit, is_done) = (plane.admit(1), AtomicBool::new(false));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Relaxed) && permit.spend(1).is_allowed() {
                std::hint::spin_loop();
            }
        });
        for _ in 0..2000 {
            plane.connect_with(wire::Welcome { known: false, ..plane.welcome() }).unwrap();
            plane.push([]);
        }
        is_done.store(true, Relaxed);
    });
    assert_eq!(permit.spend(1), Allow);
    assert_eq!(models(plane.beat()).len(), 1);
}

#[test]
fn permit_that_serves_several_turns_counts_each_prompt() {
    let mut plane = Plane::serving([grant(1)]);
    let permit = plane.admit(1);
    for prompt in [10, 20] {
        permit.set_prompt(prompt);
        assert_eq!([permit.spend(prompt), permit.spend(1)], [Allow; 2]);
    }
    assert_eq!(models(plane.beat()), [(MODEL.into(), [30, 2])].into());
}
