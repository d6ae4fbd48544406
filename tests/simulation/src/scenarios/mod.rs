//! Scripted runs of the same world. The oracle judges these too.

mod early_holds;
mod limits;
mod staying_up;

use gate_core::{Reason, Verdict};
use jiff::SignedDuration;
use model::api::Outcome::{self, Confirmed, Fenced};
use model::api::Receipt;

use super::Simulation;
use super::deployment::Swap;
use super::faults::Fault;
use super::gate::{SLOW, TRUE};
use super::injection::{Injection, PlannedInjection, Site};
use super::oracle::GrantChange::{self, Pause, Release, Revoke, SetBudget};
use super::oracle::Order::{self, On};
use super::trace::Trace;
use super::world::{MILLISECOND, Micros, SECOND};

const LEASE: Micros = 500 * MILLISECOND;
const FOR_GOOD: Micros = 1000 * SECOND;
const REFILLING: Verdict = Verdict::Hold(Reason::Refilling);
const ROTATE: GrantChange = GrantChange::Rotate { keep_permits: false };
/// Indexes into `GRANTS`.
const TEAM: usize = 0;
const AGENT: usize = 1;
const SIBLING: usize = 3;
const STOPPING: Verdict = Verdict::Hold(Reason::Stopping);
const TREE: [(usize, Option<u64>); 3] = [(TEAM, None), (AGENT, None), (SIBLING, None)];

#[test]
fn a_disconnected_gate_is_fenced_only_after_its_lease_and_the_drift_allowance() {
    let mut sim = Simulation::serving(2, &[(TEAM, None)]);
    sim.await_renewal(1);
    sim.apply_fault(Fault::Partition, 1);
    sim.run_for(100 * MILLISECOND);
    let receipt = sim.order(On(TEAM, Revoke));
    assert_eq!(outcomes(&receipt), [Confirmed, Fenced]);
    assert_eq!(receipt.gates[1].latency_us.unwrap() / MILLISECOND, 406);
}

#[test]
fn a_clone_does_not_confirm_for_a_gate_that_is_cut_off() {
    for servers in [1, 2] {
        let (mut sim, request, clone) = Simulation::with_a_cut_off_original(servers);
        sim.order(On(TEAM, Revoke));
        assert_eq!(sim.world().check(0, request), Verdict::Deny(Reason::Stale));
        let world = sim.world();
        assert_eq!(world.gates[&clone].knows, world.oracle.latest());
    }
}

#[test]
fn a_clone_does_not_say_goodbye_for_a_gate_that_is_cut_off_even_across_a_restart() {
    for servers in [1, 2] {
        let (mut sim, request, clone) = Simulation::with_a_cut_off_original(servers);
        sim.world().close_gate(clone);
        sim.run_for(LEASE / 50);
        (0..servers).for_each(|server| sim.world().restart(server, LEASE));
        sim.order(On(TEAM, Revoke));
        assert_eq!(sim.world().check(0, request), Verdict::Deny(Reason::Stale));
    }
}

#[test]
fn clones_take_different_identities_and_then_both_confirm() {
    for servers in [1, 2] {
        let mut sim = Simulation::new(0, LEASE, servers, Trace::default());
        sim.populate(1, &[(TEAM, None)]);
        sim.world().clone_gate(0);
        sim.settle();
        assert_eq!(outcomes(&sim.order(On(TEAM, Revoke))), [Confirmed; 2]);
    }
}

#[test]
fn a_store_that_is_rolled_back_stays_down_across_a_restart() {
    for servers in [1, 2] {
        let mut sim = Simulation::new(0, LEASE, servers, Trace::default());
        sim.populate(1, &[(TEAM, None)]);
        sim.world().back_up();
        sim.order(On(TEAM, Revoke));
        sim.settle();
        sim.apply_fault(Fault::RollBack, 0);
        let fresh = sim.world().start_gate(TRUE);
        for _ in 0..2 {
            sim.run_for(4 * LEASE);
            assert_eq!([0, fresh].map(|gate| sim.lease_end(gate)), [None; 2]);
            (0..servers).for_each(|server| sim.world().restart(server, LEASE));
        }
    }
}

#[test]
fn the_drift_allowance_covers_the_longest_lease_on_the_slowest_clock() {
    let mut sim = Simulation::new(0, 60 * SECOND, 1, Trace::default());
    sim.create(TEAM, None);
    let gate = sim.world().start_gate(SLOW);
    sim.wait_for("the first lease", |sim| sim.lease_end(gate));
    sim.apply_fault(Fault::Partition, gate);
    let revoke = sim.world().give(On(TEAM, Revoke));
    sim.run_for(60 * SECOND);
    assert_eq!(outcomes(&sim.receipt(revoke)), [Fenced]);
}

#[test]
fn receipts_name_a_struck_off_gate_for_one_more_lease() {
    let mut sim = Simulation::serving(1, &[(TEAM, None)]);
    sim.apply_fault(Fault::Partition, 0);
    sim.wait_for("the gate to be struck off", |sim| {
        sim.read(|view| view.fleet.gates())
            .filter(|it| it[0].health == plane::GateHealth::StruckOff)
    });
    assert_eq!(outcomes(&sim.order(On(TEAM, Revoke))), [Fenced]);
    sim.run_for(LEASE + LEASE / 5);
    assert_eq!(outcomes(&sim.order(On(TEAM, Revoke))), []);
}

#[test]
fn the_longer_lease_fences_across_two_restarts() {
    let mut sim = Simulation::serving(1, &[(TEAM, None)]);
    sim.apply_fault(Fault::Partition, 0);
    for _ in 0..2 {
        sim.world().restart(0, LEASE / 10);
        sim.run_for(LEASE / 4);
    }
    let receipt = sim.order(On(TEAM, Revoke));
    assert_eq!(outcomes(&receipt), [Fenced]);
    assert!(receipt.gates[0].latency_us > Some(LEASE * 3 / 4), "{receipt:?}");
    assert_eq!(sim.read(|view| view.ledger.meta().longest_lease_ms), Some(50));
}

#[test]
fn an_expiry_that_has_fallen_due_reaches_the_gate_before_its_next_lease() {
    let mut sim = Simulation::serving(1, &[(TEAM, None)]);
    let in_an_hour = sim.world().deployment.wall(3600 * SECOND);
    sim.order(On(TEAM, GrantChange::Extend(in_an_hour)));
    let request = sim.admit(0, TEAM);
    sim.world().step_wall_clock(SignedDuration::from_hours(1));
    sim.await_renewal(0);
    assert!(!sim.world().check(0, request).is_allowed());
    sim.run_for(MILLISECOND);
    assert_eq!(sim.world().check(0, request), Verdict::Deny(Reason::Expired));
}

#[test]
fn with_no_room_for_a_deadline_gates_hold_its_grant_and_a_stop_is_still_stored() {
    let mut sim = Simulation::serving(1, &[(TEAM, None), (AGENT, None)]);
    let in_an_hour = sim.world().deployment.wall(3600 * SECOND);
    sim.order(On(AGENT, GrantChange::Extend(in_an_hour)));
    let (request, head) = (sim.admit(0, AGENT), sim.world().disk.head());
    sim.world().step_wall_clock(SignedDuration::from_hours(1));
    for _ in 0..4 {
        sim.world().apply_fault(Fault::ShortOfRoom, 0, LEASE);
        sim.run_for(LEASE / 2);
    }
    assert_eq!(sim.world().check(0, request), Verdict::Hold(Reason::Stopping));
    assert_eq!(sim.world().disk.head(), head);
    sim.world().apply_fault(Fault::ShortOfRoom, 0, LEASE);
    assert!(sim.order(On(TEAM, Pause)).complete);
}

#[test]
fn a_healthy_gate_is_never_stale_whatever_the_wall_clock_does() {
    let mut sim = Simulation::serving(1, &[(TEAM, None)]);
    let request = sim.admit(0, TEAM);
    for hours in [1, -2, 1].repeat(20) {
        sim.world().step_wall_clock(SignedDuration::from_hours(hours));
        sim.run_for(LEASE / 7);
        assert_eq!(sim.world().check(0, request), Verdict::Allow);
    }
}

#[test]
fn a_receipt_names_no_child_that_the_write_left_alone() {
    let mut sim = Simulation::serving(0, &[(TEAM, None), (AGENT, None)]);
    let receipts = [ROTATE, Release, Pause].map(|change| sim.order(On(TEAM, change)));
    assert_eq!(receipts.map(|it| (it.grants.len(), it.grants_affected)), [(1, 1), (1, 1), (2, 2)]);
}

#[test]
fn a_second_stop_does_not_claim_that_nothing_is_open() {
    let mut sim = Simulation::serving(1, &[(TEAM, None)]);
    sim.admit(0, TEAM);
    let receipts = [Revoke; 2].map(|change| cuts(&sim.order(On(TEAM, change))));
    assert_eq!(receipts, [(Some(1), Some(1)), (Some(0), None)]);
}

#[test]
fn a_repeat_after_a_crash_does_not_claim_that_nothing_was_cut() {
    let mut sim = Simulation::serving(1, &[(TEAM, None)]);
    sim.admit(0, TEAM);
    let crash = PlannedInjection { site: Site::Receipts, skips: 0, injection: Injection::Crash };
    sim.world().servers[0].injections.push(crash);
    // The gate is back, and has said what it cut, before there is a receipt to note it on.
    sim.world().operator.retry_after = LEASE;
    let receipt = sim.order(On(TEAM, Revoke));
    assert_eq!((outcomes(&receipt), cuts(&receipt)), (vec![Confirmed], (None, None)));
}

#[test]
fn a_stop_in_an_early_part_of_an_update_is_counted_on_its_receipt() {
    let mut sim = Simulation::new(0, LEASE, 1, Trace::default());
    sim.world().deployment.settings.feed_limits.grants_per_part = 1;
    sim.populate(1, &[(TEAM, None), (AGENT, None), (SIBLING, None)]);
    sim.admit(0, AGENT);
    let [pause, _] =
        [On(AGENT, Pause), On(SIBLING, SetBudget(Some(1)))].map(|it| sim.world().give(it));
    assert_eq!(cuts(&sim.receipt(pause)), (Some(1), Some(1)));
}

#[test]
fn a_key_from_a_lost_history_does_not_pass_for_the_one_that_replaced_it() {
    let mut sim = Simulation::serving(2, &[(TEAM, None)]);
    sim.world().back_up();
    sim.order(On(TEAM, ROTATE));
    let running = sim.admit(0, TEAM);
    sim.world().swap_store(Swap::Restore);
    sim.run_for(LEASE);
    // As the manual advises, the rotation is repeated. It has the lost one's generation.
    sim.order(On(TEAM, ROTATE));
    sim.order(On(TEAM, Release));
    sim.settle();
    let attached = sim.world().attach(1, 0, running);
    assert_eq!(sim.world().check(0, running), Verdict::Deny(Reason::Revoked));
    assert!(sim.world().check(1, attached).is_final());
}

#[test]
fn a_large_spend_is_served_whole_by_recalling_a_siblings_idle_slice() {
    let mut sim = Simulation::serving(2, &[(TEAM, Some(1000)), (AGENT, None), (SIBLING, None)]);
    let idle = sim.admit(0, AGENT);
    sim.run_for(LEASE / 10);
    assert!(sim.show(AGENT).lent > 0);

    let large = sim.admit(1, SIBLING);
    assert_eq!(sim.world().spend(1, large, 1000), REFILLING);
    assert_eq!(sim.spend_after_refill(1, large, 1000), Verdict::Allow);
    assert_eq!(sim.spend_after_refill(0, idle, 1), Verdict::Deny(Reason::Exhausted));
}

#[test]
fn nothing_is_lent_from_a_new_budget_while_a_gate_may_not_know_of_it() {
    let mut sim = Simulation::serving(2, &[(TEAM, None)]);
    let (informed, unaware) = (sim.admit(0, TEAM), sim.admit(1, TEAM));
    sim.world().apply_fault(Fault::BlockDown, 1, LEASE / 2);
    sim.world().give(On(TEAM, SetBudget(Some(100))));
    for _ in 0..2 {
        sim.run_for(LEASE / 10);
        assert_eq!(sim.world().spend(0, informed, 10), REFILLING);
    }
    assert_eq!(sim.world().spend(1, unaware, 95), Verdict::Allow);
    assert_eq!(sim.spend_after_refill(0, informed, 10), Verdict::Deny(Reason::Exhausted));
}

#[test]
fn slices_are_recalled_when_a_lost_gate_reports_that_their_budget_was_already_spent() {
    let mut sim = Simulation::serving(2, &[(TEAM, None)]);
    let (present, absent) = (sim.admit(0, TEAM), sim.admit(1, TEAM));
    sim.world().apply_fault(Fault::Partition, 1, 8 * LEASE);
    assert_eq!(sim.world().spend(1, absent, 100), Verdict::Allow);
    sim.order(On(TEAM, SetBudget(Some(100))));
    assert_eq!(sim.spend_after_refill(0, present, 1), Verdict::Allow);
    sim.settle();
    assert_eq!(sim.spend_after_refill(0, present, 1), Verdict::Deny(Reason::Exhausted));
}

#[test]
fn nested_budgets_are_met_exactly_by_many_small_spends() {
    let mut sim = Simulation::serving(3, &[(TEAM, Some(400)), (AGENT, Some(90)), (SIBLING, None)]);
    let streams = (0..6).map(|index| (index % 3, [AGENT, SIBLING][index % 2]));
    let mut streams = Vec::from_iter(streams.map(|(gate, grant)| (gate, sim.admit(gate, grant))));
    let mut spent = 0;
    sim.wait_for("every stream to be exhausted", |sim| {
        streams.retain(|&(gate, request)| {
            while sim.world().spend(gate, request, 1).is_allowed() {
                spent += 1;
            }
            sim.world().check(gate, request) != Verdict::Deny(Reason::Exhausted)
        });
        streams.is_empty().then_some(())
    });
    assert_eq!((spent, sim.show(TEAM).spent), (400, 400));
}

impl Simulation {
    /// Gates numbered from 0, which have these grants, with these budgets, and a lease.
    fn serving(gates: usize, grants: &[(usize, Option<u64>)]) -> Self {
        let mut sim = Self::new(0, LEASE, 1, Trace::default());
        sim.populate(gates, grants);
        sim
    }

    /// Gate 0 has a lease and a request, and no link. Its clone has taken its place.
    fn with_a_cut_off_original(servers: usize) -> (Self, usize, usize) {
        let mut sim = Self::new(0, LEASE, servers, Trace::default());
        sim.populate(1, &[(TEAM, None)]);
        sim.run_for(2 * LEASE);
        let request = sim.admit(0, TEAM);
        sim.apply_fault(Fault::Partition, 0);
        let clone = sim.world().clone_gate(0);
        sim.wait_for("the clone's lease", |sim| sim.lease_end(clone));
        assert_eq!(sim.world().check(0, request), Verdict::Allow);
        (sim, request, clone)
    }

    fn await_renewal(&mut self, gate: usize) {
        let before = self.lease_end(gate);
        while self.lease_end(gate) == before {
            self.run_for(50);
        }
    }

    fn populate(&mut self, gates: usize, grants: &[(usize, Option<u64>)]) {
        grants.iter().for_each(|&(grant, budget)| self.create(grant, budget));
        (0..gates).for_each(|_| _ = self.world().start_gate(TRUE));
        self.settle();
    }

    fn create(&mut self, grant: usize, budget: Option<u64>) {
        self.order(On(grant, GrantChange::Create { budget, expires: None, review: None }));
    }

    fn admit(&mut self, gate: usize, grant: usize) -> usize {
        let key = self.world().oracle.now().grants[grant].unwrap().key;
        self.world().admit(gate, key).unwrap()
    }

    /// Gives an order, and returns once its append has stalled there.
    fn stall(&mut self, site: Site, time: Micros, order: Order) -> usize {
        let stall = PlannedInjection { site, skips: 0, injection: Injection::Stall(time) };
        self.world().servers[0].injections.push(stall);
        let id = self.world().give(order);
        self.wait_for("the stall", |sim| {
            sim.world().servers[0].injections.is_empty().then_some(())
        });
        id
    }

    fn apply_fault(&mut self, fault: Fault, gate: usize) {
        self.world().apply_fault(fault, gate, FOR_GOOD);
    }

    fn lease_end(&self, gate: usize) -> Option<Micros> {
        let world = self.world();
        world.gates[&gate].lease_end(world.now)
    }
}

fn outcomes(receipt: &Receipt) -> Vec<Outcome> {
    receipt.gates.iter().map(|gate| gate.outcome).collect()
}

fn cuts(receipt: &Receipt) -> (Option<u64>, Option<u64>) {
    (receipt.gates[0].cut, receipt.gates[0].open)
}
