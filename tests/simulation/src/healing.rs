//! Once the faults end, everything must recover unaided, and then work exactly.

use driver::Job;
use gate_core::{Reason, Verdict};
use model::api::{Grant, Outcome};
use plane::GateHealth;
use server::present;

use super::Simulation;
use super::engine::awaits_tokens;
use super::oracle::{GRANTS, GrantChange, Order, SPARE};
use super::trace::Seen;
use super::world::{SECOND, World};

impl Simulation {
    pub(super) fn heal(&mut self) {
        self.world().end_faults();
        self.world().enforce_everywhere();
        self.settle();
        if self.end_requests() | self.lift_limits() {
            self.settle();
            // A gate lets a grant that a lease has named go only with its next.
            let lease = self.world().oracle.lease();
            self.run_for(lease);
            self.settle();
        }
        self.world().admit_every_key();
        if self.world().oracle.now().is_fleet_paused {
            self.order(Order::Fleet { paused: false });
        }
        let grant = self.spend_a_whole_budget();
        let are_exact = self.check_accounts();

        let evictions = self.evictions();
        let receipt = self.order(Order::On(grant, GrantChange::Revoke));
        let outcomes = Vec::from_iter(receipt.gates.iter().map(|gate| gate.outcome));
        // Those that were lost as observers have not been forgotten.
        let outcomes = Vec::from_iter(outcomes.into_iter().filter(|it| *it != Outcome::Observing));
        let everyone = vec![Outcome::Confirmed; self.world().gates.len()];
        // With too few tombstones for one eviction, one that this stop brings sends every gate back.
        let keeps_too_few = self.world().deployment.settings.feed_limits.tombstones < GRANTS.len();
        if !(keeps_too_few && self.evictions() > evictions) {
            assert_eq!(outcomes, everyone, "a stop was not confirmed by just the running gates");
        }
        self.shut_down();
        let world = &mut *self.world();
        let usage = world.disk.usage();
        for (grant, is_exact) in are_exact.into_iter().enumerate() {
            world.oracle.check_usage(grant, &usage, is_exact);
            world.trace.count_if(is_exact, Seen::UsageExact);
        }
    }

    /// Waits until every order is answered, every running gate is up to date and has a lease, and
    /// every other is lost.
    pub(super) fn settle(&mut self) {
        let in_flight = self.world().last_arrival();
        let in_flight = in_flight - self.world().now;
        self.run_for(in_flight);
        self.wait_for("recovery", |sim| {
            if !sim.world().is_settled() {
                return None;
            }
            for number in 0..sim.machines.len() {
                let gates =
                    sim.read_on(number, move |it| (!it.is_stopping).then(|| it.fleet.gates()))??;
                let counted =
                    Vec::from_iter(gates.iter().filter(|gate| gate.health != GateHealth::Lost));
                let all_live =
                    counted.iter().all(|gate| gate.health == GateHealth::Live && !gate.observes);
                (all_live && counted.len() == sim.world().gates.len()).then_some(())?;
            }
            sim.world().is_settled().then_some(())
        });
    }

    pub(super) fn show(&mut self, grant: usize) -> Grant {
        let name = GRANTS[grant].0;
        self.read(move |view| {
            present::grant(view.ledger, view.ledger.tree().named(name).unwrap(), view.now)
        })
        .unwrap()
    }

    /// Repeats a spend for as long as it is held for a refill.
    pub(super) fn spend_after_refill(
        &mut self,
        gate: usize,
        request: usize,
        tokens: u64,
    ) -> Verdict {
        self.wait_for("a refill", |sim| {
            let mut world = sim.world();
            let (verdict, now) = (world.spend(gate, request, tokens), world.now);
            world.wake_link(gate, now);
            Some(verdict).filter(|verdict| !awaits_tokens(*verdict))
        })
    }

    /// Takes what remains of some budget in two spends, which must recall whatever others hold.
    fn spend_a_whole_budget(&mut self) -> usize {
        let survivor = self.world().oracle.now().lasting_metered_grant();
        let grant = survivor.unwrap_or(SPARE);
        if survivor.is_none() {
            let create = GrantChange::Create { budget: Some(100), expires: None, review: None };
            self.order(Order::On(SPARE, create));
        }
        self.await_usage();
        let remaining = self.show(grant).remaining.unwrap();
        let key = self.world().oracle.now().grants[grant].unwrap().key;
        let spends = [remaining / 3, remaining - remaining / 3].map(|it| (it, Verdict::Allow));
        for (tokens, expected) in spends.into_iter().chain([(1, Reason::Exhausted.into())]) {
            let gate = self.world().any_gate();
            let request = self.world().admit(gate, key).expect("a healthy gate refused a key");
            let verdict = self.spend_after_refill(gate, request, tokens);
            assert_eq!(verdict, expected, "for {tokens} of the {remaining} that remained");
        }
        self.world()
            .trace
            .count_if(survivor.is_some() && remaining > 0, Seen::OldBudgetSpentExactly);
        grant
    }

    fn evictions(&self) -> Option<u64> {
        self.world().trace.counts.get(&Seen::Evicted).copied()
    }

    /// Gates report what they have spent with their next heartbeat.
    fn await_usage(&mut self) {
        let lease = self.world().oracle.lease();
        self.run_for(lease / 4 + super::faults::LEASES[0] / 3);
    }

    /// Returns for each grant whether its count had to be exact.
    fn check_accounts(&mut self) -> [bool; GRANTS.len()] {
        let mut are_exact = [false; GRANTS.len()];
        self.await_usage();
        if self.world().is_shared() {
            // Other replicas hear of unmetered spending only through the store, which takes long.
            if !self.world().one_in(5) {
                return are_exact;
            }
            self.run_for(6 * SECOND);
        }
        // A read takes time, in which a grant can be evicted.
        let shown = self.wait_for("a read of the latest state", |sim| {
            let before = sim.world().oracle.latest();
            let shown = sim.read(|view| {
                GRANTS.map(|(name, _)| {
                    view.ledger
                        .tree()
                        .named(name)
                        .map(|it| present::grant(view.ledger, it, view.now))
                })
            });
            (sim.world().oracle.latest() == before).then_some(shown)
        });
        let world = &mut *self.world();
        let running = Vec::from_iter(world.gates.keys().copied());
        for (grant, shown) in shown.unwrap().into_iter().enumerate() {
            assert_eq!(
                shown.is_some(),
                world.oracle.now().grants[grant].is_some_and(|it| !it.is_evicted)
            );
            are_exact[grant] =
                shown.is_some_and(|it| world.oracle.check_accounts(grant, &it, &running));
            world.trace.count_if(are_exact[grant], Seen::AccountsExact);
        }
        are_exact
    }

    fn shut_down(&mut self) {
        for number in 0..self.machines.len() {
            let before = self.world().servers[number].orderly_stops;
            self.world().servers[number].submit(Job::Stop);
            self.wait_for("an orderly stop", |sim| {
                (sim.world().servers[number].orderly_stops > before).then_some(())
            });
        }
    }
}

impl World {
    fn is_settled(&self) -> bool {
        self.operator.is_done()
            && self.tools.is_done()
            && !self.oracle.has_tasks()
            && self.deployment.swap.is_none()
            && self.servers.iter().all(|server| server.is_running && server.injections.is_empty())
            && self.gates.iter().all(|(&number, gate)| {
                gate.knows == self.oracle.latest()
                    && !self.oracle.is_holding(number)
                    && gate.stream.is_some_and(|stream| self.is_sound(stream))
                    && gate.lease_end(self.now) > Some(self.now + self.oracle.lease() / 2)
            })
    }

    /// A gate that is up to date admits just the keys that it should.
    fn admit_every_key(&mut self) {
        for number in Vec::from_iter(self.gates.keys().copied()) {
            for key in self.oracle.keys() {
                let admitted = self.admit(number, key);
                assert_eq!(admitted.is_ok(), self.oracle.admits(key), "{key:?}: {admitted:?}");
                if let Ok(request) = admitted {
                    self.gate(number).requests.remove(request);
                }
            }
        }
    }
}
