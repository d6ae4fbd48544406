//! The orders that set rates, periods and check-ins, and the agents that check in.

use driver::Job;
use ledger::Digest;

use super::Simulation;
use super::oracle::{GrantChange, Order, SPARE};
use super::world::{Event, MILLISECOND, SECOND, World};

impl World {
    /// Tight enough for the engines to reach within a run.
    pub(super) fn random_limit(&mut self) -> GrantChange {
        match self.rng.u8(..11) {
            0 => GrantChange::SetRate(None),
            1 => GrantChange::SetCheckIn(None),
            2..5 => GrantChange::SetRate(Some((self.rng.u64(5..200), self.rng.u64(1..300)))),
            5..8 => GrantChange::SetPeriod(self.rng.u64(10..200), self.rng.i64(1..=2)),
            _ => GrantChange::SetCheckIn(Some(self.rng.u64(1000..2000) * MILLISECOND)),
        }
    }

    /// Some agents are often late.
    pub(super) fn run_agents(&mut self) {
        if self.fault_plan.is_some() {
            let grant = self.index(SPARE);
            self.check_in(grant);
            self.plan_within(SECOND / 2, Event::Agents);
        }
    }

    pub(super) fn check_in(&mut self, grant: usize) {
        let Some(known) = self.oracle.now().grants[grant].filter(|it| it.check_in.is_some()) else {
            return;
        };
        let (server, key) = (self.any_server(), Digest::of(known.key.secret()));
        trace!(self, "agent {grant} checks in at server-{server}");
        self.servers[server].submit(Job::SmallEdit(Box::new(move |plane, _, now| {
            _ = plane.handle_check_in(&key, now);
            Box::new(drop)
        })));
    }
}

impl Simulation {
    /// So that what follows need not allow for time. Returns whether there were any.
    pub(super) fn lift_limits(&mut self) -> bool {
        let grants = self.world().oracle.now().grants.into_iter().enumerate();
        let changes =
            grants.filter_map(|(index, it)| Some((index, it?))).flat_map(|(index, it)| {
                let rate = it.rate.map(|_| GrantChange::SetRate(None));
                let period = it.period.map(|_| GrantChange::SetBudget(None));
                let check_in = it.check_in.map(|_| GrantChange::SetCheckIn(None));
                [rate, period, check_in].into_iter().flatten().map(move |it| Order::On(index, it))
            });
        // One that has ended refuses them.
        let given = Vec::from_iter(changes.map(|order| self.world().give(order)));
        !given.is_empty()
    }
}
