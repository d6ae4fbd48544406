//! Scripted runs of who gets a stop ahead of its commit, and of how that hold ends.

use gate_core::Verdict;
use gate_core::protocol::wire;

use super::{AGENT, LEASE, STOPPING, TEAM, TREE};
use crate::Simulation;
use crate::injection::{Injection, PlannedInjection, Site};
use crate::oracle::GRANTS;
use crate::oracle::GrantChange::{Pause, Resume, Revoke};
use crate::oracle::Order::On;
use crate::trace::Trace;
use crate::world::MILLISECOND;

#[test]
fn in_a_large_fleet_the_gates_that_run_a_tree_hold_first_and_the_rest_if_the_commit_is_slow() {
    let mut sim = Simulation::new(0, LEASE, 1, Trace::default());
    sim.world().deployment.settings.small_fleet = 0;
    sim.populate(2, &TREE);
    let (running, idle) = (sim.admit(0, AGENT), sim.admit(1, AGENT));
    assert_eq!(sim.spend_after_refill(0, running, 1), Verdict::Allow);
    sim.run_for(LEASE / 2);
    sim.await_renewal(1);

    sim.stall(Site::BeforeAppend, LEASE, On(TEAM, Revoke));
    sim.run_for(MILLISECOND / 4);
    assert_eq!(sim.check_each([running, idle]), [STOPPING, Verdict::Allow]);
    sim.run_for(21 * MILLISECOND);
    assert_eq!(sim.check_each([running, idle]), [STOPPING; 2]);
}

#[test]
fn a_gate_on_another_replica_holds_before_the_commit() {
    let (mut sim, requests) = Simulation::with_a_gate_on_each_replica();
    sim.inject_everywhere(Site::BeforeAppend, Injection::Stall(LEASE / 5));
    let head = sim.world().disk.head();
    let pause = sim.world().give(On(AGENT, Pause));
    sim.run_for(LEASE / 10);
    assert_eq!(sim.check_each(requests), [STOPPING; 2]);
    assert_eq!(sim.world().disk.head(), head);

    assert!(sim.receipt(pause).complete);
    sim.order(On(AGENT, Resume(None)));
    assert_eq!(sim.check_each(requests), [Verdict::Allow; 2]);
}

#[test]
fn a_hold_from_a_replica_that_is_never_heard_of_again_ends_after_a_lease() {
    let (mut sim, requests) = Simulation::with_a_gate_on_each_replica();
    let operation = sim.world().operator.lose(On(AGENT, Pause));
    let grant = sim.read(|view| view.ledger.tree().find(GRANTS[AGENT].0).unwrap().id.0);
    let stop = wire::Hold { operation, grant };
    let server = sim.world().server_of(1).unwrap();
    sim.world().arrive_peer_hold(server, stop);
    sim.run_for(LEASE - 10 * MILLISECOND);
    assert_eq!(sim.check_each(requests), [Verdict::Allow, STOPPING]);
    sim.run_for(LEASE / 2);
    assert_eq!(sim.check_each(requests), [Verdict::Allow; 2]);
}

impl Simulation {
    /// With a request for the agent on each.
    fn with_a_gate_on_each_replica() -> (Self, [usize; 2]) {
        let mut sim = Self::new(0, LEASE, 2, Trace::default());
        sim.populate(2, &TREE);
        let servers = [0, 1].map(|gate| sim.world().server_of(gate));
        assert_ne!(servers[0], servers[1]);
        let requests = [0, 1].map(|gate| sim.admit(gate, AGENT));
        (sim, requests)
    }

    fn inject_everywhere(&mut self, site: Site, injection: Injection) {
        let planned = PlannedInjection { site, skips: 0, injection };
        self.world().servers.iter_mut().for_each(|server| server.injections.push(planned));
    }

    fn check_each(&self, requests: [usize; 2]) -> [Verdict; 2] {
        [0, 1].map(|gate| self.world().check(gate, requests[gate]))
    }
}
