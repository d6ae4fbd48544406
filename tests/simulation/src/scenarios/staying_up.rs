//! Scripted runs in which the control plane's own work, or its slow disk, must cost no gate its lease.

use driver::LONGEST_STALL;
use gate_core::{Reason, Verdict};
use ledger::Bounds;
use server::present;

use super::{AGENT, LEASE, SIBLING, STOPPING, TEAM, TREE, outcomes};
use crate::Simulation;
use crate::faults::Fault;
use crate::injection::{Injection, PlannedInjection, Site};
use crate::oracle::GrantChange::{self, Complete, Pause, Revoke, SetBudget};
use crate::oracle::Order::{self, On};
use crate::trace::{Seen, Trace};
use crate::world::{MILLISECOND, Micros, SECOND};

const STALE: Verdict = Verdict::Deny(Reason::Stale);

#[test]
fn leases_go_on_through_a_stalled_append_and_a_stop_sent_meanwhile_holds_at_once() {
    let mut sim = Simulation::serving(1, &TREE);
    let (bystander, target) = (sim.admit(0, SIBLING), sim.admit(0, AGENT));
    sim.stall(Site::BeforeAppend, 4 * SECOND, On(TEAM, GrantChange::Resume(None)));
    sim.stays(bystander, Verdict::Allow, SECOND);
    let revoke = sim.world().give(On(AGENT, Revoke));
    sim.run_for(MILLISECOND);
    assert_eq!(sim.world().check(0, target), STOPPING);
    sim.stays(bystander, Verdict::Allow, 4 * SECOND);
    assert!(sim.receipt(revoke).complete);
    assert!(!sim.world().trace.counts.contains_key(&Seen::GateStruckOff));
}

#[test]
fn a_lease_carries_the_hold_that_a_gate_has_missed() {
    let mut sim = Simulation::serving(1, &TREE);
    let (bystander, target) = (sim.admit(0, SIBLING), sim.admit(0, AGENT));
    sim.await_renewal(0);
    sim.apply_fault(Fault::DropMessage, 0);
    sim.stall(Site::AfterAppend, 2 * SECOND, On(AGENT, Revoke));
    assert_eq!(sim.world().check(0, target), Verdict::Allow);
    sim.stays(bystander, Verdict::Allow, LEASE);
    assert_eq!(sim.world().check(0, target), STOPPING);
}

#[test]
fn a_stalled_stop_that_has_no_hold_means_silence() {
    for is_in_the_append in [true, false] {
        let mut sim = Simulation::serving(1, &TREE);
        let request = sim.admit(0, TEAM);
        if is_in_the_append {
            sim.stall(Site::AfterAppend, 2 * SECOND, Order::PauseOwnerOf(AGENT));
        } else {
            sim.stall(Site::AfterAppend, 2 * SECOND, On(TEAM, GrantChange::Resume(None)));
            sim.world().give(Order::PauseOwnerOf(AGENT));
        }
        sim.run_for(LEASE + MILLISECOND);
        assert_eq!(sim.world().check(0, request), STALE);
    }
}

#[test]
fn a_stall_past_the_limit_denies_everything_and_strikes_no_gate_off() {
    let (mut sim, limit) = (Simulation::serving(1, &TREE), LONGEST_STALL.as_secs() * SECOND);
    let request = sim.admit(0, TEAM);
    sim.stall(Site::BeforeAppend, 2 * limit, On(TEAM, GrantChange::Resume(None)));
    sim.stays(request, Verdict::Allow, limit - LEASE);
    sim.run_for(2 * LEASE);
    sim.stays(request, STALE, limit - 2 * LEASE);
    sim.run_for(8 * LEASE);
    assert_eq!(sim.world().check(0, request), Verdict::Allow);
    assert!(!sim.world().trace.counts.contains_key(&Seen::GateStruckOff));
}

#[test]
fn a_fence_counts_from_the_last_lease_of_a_stall() {
    let mut sim = Simulation::serving(1, &TREE);
    let budget = sim.stall(Site::AfterAppend, 2 * SECOND, On(TEAM, SetBudget(Some(0))));
    sim.run_for(2 * SECOND - LEASE / 10);
    sim.apply_fault(Fault::Partition, 0);
    assert!(sim.receipt(budget).complete);
    assert_eq!(sim.lease_end(0), None);
}

#[test]
fn a_deadline_holds_through_a_stall_and_costs_no_other_grant_its_lease() {
    let mut sim = Simulation::serving(1, &TREE);
    let now = sim.world().now;
    let soon = sim.world().deployment.wall(now + SECOND);
    sim.order(On(AGENT, GrantChange::Extend(soon)));
    let (bystander, expiring) = (sim.admit(0, SIBLING), sim.admit(0, AGENT));
    sim.stall(Site::BeforeAppend, 3 * SECOND, On(TEAM, GrantChange::Resume(None)));
    sim.stays(bystander, Verdict::Allow, SECOND + LEASE);
    assert_eq!(sim.world().check(0, expiring), STOPPING);
    sim.stays(bystander, Verdict::Allow, 2 * SECOND);
    assert_eq!(sim.world().check(0, expiring), Verdict::Deny(Reason::Expired));
}

#[test]
fn a_write_in_chunks_is_finished_after_a_crash_at_any_of_them() {
    for (servers, skips) in [1, 2].into_iter().flat_map(|it| [(it, 0), (it, 1), (it, 2)]) {
        let mut sim = Simulation::bounded(servers, Bounds { chunk: 1, ..Bounds::default() });
        let requests = [AGENT, SIBLING].map(|grant| sim.admit(0, grant));
        let crash =
            PlannedInjection { site: Site::AfterAppend, skips, injection: Injection::Crash };
        sim.world().servers.iter_mut().for_each(|server| server.injections.push(crash));
        assert_eq!(sim.order(Order::PauseOwnerOf(AGENT)).grants_affected, 2);
        for request in requests {
            assert!(!sim.world().check(0, request).is_allowed());
        }
    }
}

#[test]
fn writes_together_wait_one_lease_for_a_frozen_gate() {
    for servers in [1, 2] {
        let mut sim = Simulation::bounded(servers, Bounds::default());
        sim.apply_fault(Fault::FreezeGate, 0);
        let began = sim.world().now;
        (0..5).for_each(|_| _ = sim.order(On(TEAM, Pause)));
        // The receipt is looked for every 100 ms at most, and so is the lease's end on a replica.
        assert!(sim.world().now - began < LEASE + 250 * MILLISECOND);
    }
}

#[test]
fn a_receipt_is_completed_after_a_crash_once_the_old_leases_have_run_out() {
    let mut sim = Simulation::serving(1, &TREE);
    let revision = sim.world().disk.head().0 + 1;
    sim.apply_fault(Fault::Partition, 0);
    sim.world().operator.retry_after = 1000 * SECOND;
    sim.world().give(On(TEAM, Revoke));
    sim.run_for(LEASE / 10);
    sim.world().restart(0, LEASE);
    let entry = sim.world().disk.get(revision).unwrap().0.clone();
    let mut is_complete_after = |time| {
        sim.run_for(time);
        let entry = entry.clone();
        sim.read(move |view| present::stored_receipt(view, &entry, None).receipt.complete).unwrap()
    };
    assert_eq!([LEASE / 2, LEASE + LEASE / 2].map(&mut is_complete_after), [false, true]);
}

#[test]
fn loans_and_usage_add_nothing_to_the_log() {
    let mut sim = Simulation::serving(1, &[(TEAM, Some(1_000_000))]);
    let (request, head) = (sim.admit(0, TEAM), sim.world().disk.head());
    for _ in 0..20 {
        assert_eq!(sim.spend_after_refill(0, request, 2000), Verdict::Allow);
        sim.run_for(LEASE);
    }
    sim.run_for(6 * SECOND);
    assert_eq!(sim.world().disk.head(), head);
    assert_eq!(sim.world().disk.usage().into_values().sum::<u64>(), 40_000);
}

#[test]
fn an_evicted_grant_keeps_its_name_and_a_gate_that_missed_its_end_starts_over() {
    let mut sim = Simulation::bounded(1, Bounds { chunk: 1, kept_ended: 0, ..Bounds::default() });
    let request = sim.admit(0, AGENT);
    sim.world().apply_fault(Fault::Partition, 0, 6 * LEASE);
    sim.order(On(AGENT, Complete));
    sim.run_for(4 * LEASE);
    assert_eq!(sim.read(|view| view.ledger.tree().len()), Some(2));
    sim.world().restart(0, LEASE);
    sim.run_for(2 * LEASE);
    sim.settle();
    assert!(sim.world().check(0, request).is_final());

    assert_eq!(outcomes(&sim.order(On(AGENT, Revoke))).len(), 1);
    let again = GrantChange::Create { budget: None, expires: None, review: None };
    let again = sim.world().give(On(AGENT, again));
    let answer = sim.wait_for("a refusal", |sim| sim.world().operator.answer(again).cloned());
    assert!(answer.unwrap_err().message.contains("already exists"));
}

#[test]
fn a_gate_that_starts_over_keeps_the_requests_that_a_rotation_kept() {
    let mut sim = Simulation::bounded(1, Bounds { chunk: 1, kept_ended: 0, ..Bounds::default() });
    let request = sim.admit(0, SIBLING);
    sim.world().apply_fault(Fault::Partition, 0, 8 * LEASE);
    sim.order(On(SIBLING, GrantChange::Rotate { keep_permits: true }));
    sim.order(On(AGENT, Complete));
    sim.run_for(4 * LEASE);
    sim.world().restart(0, LEASE);
    sim.run_for(4 * LEASE);
    sim.settle();
    assert!(sim.world().trace.counts.contains_key(&Seen::StartedOver));
    assert_eq!(sim.world().check(0, request), Verdict::Allow);
}

impl Simulation {
    fn bounded(servers: usize, bounds: Bounds) -> Self {
        let mut sim = Self::new(0, LEASE, servers, Trace::default());
        sim.world().deployment.settings.bounds = bounds;
        sim.populate(1, &TREE);
        sim
    }

    /// Checks that request of gate 0 throughout that time.
    fn stays(&mut self, request: usize, verdict: Verdict, time: Micros) {
        for _ in 0..time / (10 * MILLISECOND) {
            self.run_for(10 * MILLISECOND);
            assert_eq!(self.world().check(0, request), verdict);
        }
    }
}
