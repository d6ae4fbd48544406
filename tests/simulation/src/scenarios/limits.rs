//! That limits are reached, and that they end. The oracle checks that none is passed.

use gate_core::{Reason, Verdict};
use jiff::SignedDuration;
use model::api::State;

use super::{AGENT, LEASE, SIBLING, TEAM, TREE};
use crate::Simulation;
use crate::injection::Site;
use crate::oracle::GrantChange::{Pause, Resume, SetCheckIn, SetPeriod, SetRate, TopUp};
use crate::oracle::Order::On;
use crate::trace::Trace;
use crate::world::{MILLISECOND, Micros, SECOND};

const UNATTENDED: Verdict = Verdict::Hold(Reason::Unattended);

#[test]
fn greedy_streams_on_several_gates_and_replicas_reach_a_rate() {
    for (servers, burst) in [(1, 200), (1, 5000), (3, 200)] {
        let mut sim = Simulation::new(0, LEASE, servers, Trace::default());
        sim.populate(3, &TREE);
        sim.order(On(TEAM, SetRate(Some((500, burst)))));
        let streams = [(0, AGENT), (1, AGENT), (2, SIBLING), (2, AGENT)];
        let streams = streams.map(|(gate, grant)| (gate, sim.admit(gate, grant)));
        sim.spend_greedily(&streams, 2 * SECOND);
        let spent = sim.spend_greedily(&streams, 20 * SECOND);
        assert!(spent.iter().sum::<u64>() >= 500 * 20 * 98 / 100, "{servers} {burst}: {spent:?}");
        assert!(spent.iter().all(|it| *it > 0), "{spent:?}");
        assert_eq!(sim.show(AGENT).state, State::Throttled);
    }
}

#[test]
fn slow_streams_that_together_stay_below_a_rate_share_a_small_burst_without_waiting() {
    let mut sim = Simulation::serving(3, &TREE);
    sim.order(On(TEAM, SetRate(Some((500, 100)))));
    let streams = [0, 1, 2].map(|gate| [AGENT, SIBLING].map(|it| (gate, sim.admit(gate, it))));
    let mut spent = 0;
    for _ in 0..400 {
        for &(gate, request) in streams.as_flattened() {
            let world = &mut *sim.world();
            spent += u64::from(world.spend(gate, request, 1).is_allowed());
            world.wake_link(gate, world.now);
        }
        sim.run_for(50 * MILLISECOND);
    }
    assert!(spent >= 6 * 400 * 9 / 10, "{spent}");
}

#[test]
fn a_spend_above_the_burst_waits_for_a_full_bucket_and_is_not_overtaken() {
    let mut sim = Simulation::serving(2, &TREE);
    sim.order(On(TEAM, SetRate(Some((100, 100)))));
    let (small, large) = (sim.admit(0, AGENT), sim.admit(1, SIBLING));
    sim.spend_greedily(&[(0, small)], SECOND);
    let began = sim.world().now;
    sim.wait_for("the large spend", |sim| {
        sim.spend_greedily(&[(0, small)], 10 * MILLISECOND);
        sim.world().spend(1, large, 400).is_allowed().then_some(())
    });
    assert!(sim.world().now - began < 2 * SECOND);
    assert_eq!(sim.spend_greedily(&[(0, small)], 2500 * MILLISECOND), [0]);
    assert_eq!(sim.world().spend(0, small, 1), Verdict::Hold(Reason::Throttled));
    assert_eq!(sim.spend_after_refill(0, small, 1), Verdict::Allow);
}

#[test]
fn restarts_do_not_fill_a_bucket_and_a_quiet_time_does() {
    let mut sim = Simulation::serving(1, &TREE);
    sim.order(On(TEAM, SetRate(Some((50, 1000)))));
    let request = sim.admit(0, AGENT);
    for _ in 0..8 {
        sim.spend_greedily(&[(0, request)], SECOND);
        sim.world().restart(0, LEASE);
    }
    sim.run_for(40 * SECOND);
    sim.world().restart(0, LEASE);
    sim.settle();
    assert!(sim.spend_greedily(&[(0, request)], SECOND / 2)[0] >= 1000);
}

#[test]
fn a_period_is_spent_exactly_and_comes_back_once_whatever_the_wall_clock_does() {
    let mut sim = Simulation::serving(2, &TREE);
    sim.order(On(TEAM, SetPeriod(300, 3600)));
    for (hours, expected) in [(0, 300), (1, 300), (-1, 0), (1, 0), (1, 300)] {
        sim.world().step_wall_clock(SignedDuration::from_hours(hours));
        assert_eq!(sim.spend_until_exhausted(), expected, "after a step of {hours} h");
        assert_eq!(sim.show(AGENT).state, State::Exhausted);
    }
    sim.order(On(TEAM, TopUp(50)));
    assert_eq!(sim.spend_until_exhausted(), 50);
    sim.world().step_wall_clock(SignedDuration::from_hours(1));
    assert_eq!(sim.spend_until_exhausted(), 300);
}

#[test]
fn a_lost_gates_slice_costs_only_the_period_in_which_it_was_lost() {
    let mut sim = Simulation::serving(3, &TREE);
    sim.order(On(TEAM, SetPeriod(3000, 3600)));
    let request = sim.admit(2, AGENT);
    assert_eq!(sim.spend_after_refill(2, request, 1), Verdict::Allow);
    sim.world().kill_gate(2);
    sim.settle();
    let lost = sim.show(TEAM);
    assert!(lost.unaccounted > 0);
    assert_eq!(sim.spend_until_exhausted(), 3000 - lost.unaccounted - lost.spent);
    sim.world().step_wall_clock(SignedDuration::from_hours(1));
    assert_eq!(sim.spend_until_exhausted(), 3000);
}

#[test]
fn a_check_in_ends_its_own_hold_and_no_other_and_does_not_grow_the_log() {
    let mut sim = Simulation::serving(1, &TREE);
    sim.order(On(TEAM, SetCheckIn(Some(SECOND))));
    let (request, head) = (sim.admit(0, AGENT), sim.world().disk.head());
    for _ in 0..10 {
        sim.world().check_in(TEAM);
        sim.run_for(SECOND * 9 / 10);
        assert_eq!(sim.world().check(0, request), Verdict::Allow);
    }
    assert_eq!(sim.world().disk.head(), head);
    sim.run_for(SECOND / 5);
    assert_eq!(sim.world().check(0, request), UNATTENDED);
    sim.order(On(TEAM, Resume(None)));
    assert_eq!(sim.world().check(0, request), UNATTENDED);
    sim.order(On(TEAM, Pause));
    sim.world().check_in(TEAM);
    sim.run_for(LEASE / 2);
    assert_eq!(sim.world().check(0, request), Verdict::Hold(Reason::Paused));
    sim.order(On(TEAM, Resume(None)));
    assert_eq!(sim.world().check(0, request), Verdict::Allow);
}

#[test]
fn neither_restarts_nor_a_clock_that_is_set_back_keep_a_silent_grant_alive() {
    for (hours, restarts) in [(0, true), (-1, true), (-1, false)] {
        let mut sim = Simulation::serving(1, &TREE);
        sim.order(On(TEAM, SetCheckIn(Some(2 * SECOND))));
        let request = sim.admit(0, AGENT);
        sim.world().step_wall_clock(SignedDuration::from_hours(hours));
        for _ in 0..3 {
            if restarts {
                sim.world().restart(0, LEASE);
            }
            sim.run_for(SECOND * 9 / 10);
        }
        assert_eq!(sim.world().check(0, request), UNATTENDED);
    }
}

#[test]
fn a_check_in_that_is_missed_during_a_stalled_append_holds_only_its_own_tree() {
    let mut sim = Simulation::serving(1, &TREE);
    sim.order(On(AGENT, SetCheckIn(Some(SECOND))));
    let requests = [AGENT, SIBLING].map(|grant| sim.admit(0, grant));
    sim.stall(Site::BeforeAppend, 5 * SECOND, On(SIBLING, Resume(None)));
    sim.run_for(SECOND + LEASE);
    assert_eq!(requests.map(|it| sim.world().check(0, it)), [UNATTENDED, Verdict::Allow]);
}

impl Simulation {
    /// Returns what each stream was allowed.
    fn spend_greedily(&mut self, streams: &[(usize, usize)], time: Micros) -> Vec<u64> {
        let (mut spent, end) = (vec![0; streams.len()], self.world().now + time);
        while self.world().now < end {
            for (&(gate, request), spent) in streams.iter().zip(&mut spent) {
                let (world, tries) = (&mut *self.world(), 0..50);
                *spent +=
                    tries.take_while(|_| world.spend(gate, request, 1).is_allowed()).count() as u64;
                world.wake_link(gate, world.now);
            }
            self.run_for(5 * MILLISECOND);
        }
        spent
    }

    fn spend_until_exhausted(&mut self) -> u64 {
        let streams =
            [(0, AGENT), (1, SIBLING)].map(|(gate, grant)| (gate, self.admit(gate, grant)));
        let spent = self.spend_greedily(&streams, 2 * SECOND).into_iter().sum();
        for (gate, request) in streams {
            assert_eq!(self.world().check(gate, request), Verdict::Deny(Reason::Exhausted));
            self.world().gate(gate).requests.remove(request);
        }
        spent
    }
}
