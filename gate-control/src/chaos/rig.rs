//! One scenario's world, and the moves that scenarios are written in.
//!
//! Every gate runs a stream for a bystander, which nothing stops, and one for each target, which a
//! scenario may revoke once. A gate that is alone in its engine also spends from a budget.

use std::io;
use std::path::Path;
use std::thread;
use std::time::Duration;

use gate_core::protocol::Instant;

use super::engine::{Engine, Plan};
use super::evidence::{Promise, Testimony, Trial, Window};
use super::plane::{ControlPlane, create};
use super::{Options, PATIENCE, Proxy, wait_for};
use crate::api::types::{Action, ActionRequest};
use crate::client::Client;
use crate::limits;

pub(super) const ENGINES: u32 = 3;
const TARGETS: usize = 5;
/// Its place among the keys, after the targets.
const BYSTANDER: usize = TARGETS;
/// With more gates in each engine, these are shared among them, so that the load stays the same.
const STEPS_PER_LEASE: u32 = 1000;
const WRITES_PER_LEASE: u32 = 25;

#[derive(Debug)]
pub(super) struct Rig {
    pub(super) engines: Vec<Engine>,
    pub(super) plane: ControlPlane,
    pub(super) lease: Duration,
    /// The longest that any promise is given.
    bound: Duration,
    client: Client,
    /// Judged last, so that a grant which comes back with its gate is caught too.
    stops: Vec<Window>,
    pub(super) findings: Findings,
}

#[derive(Debug, Default)]
pub(super) struct Findings {
    pub(super) trials: Vec<Trial>,
    /// The slowest recovery.
    pub(super) recovery_us: Option<u64>,
    pub(super) is_stuck: bool,
}

impl Rig {
    pub(super) fn start(options: &Options, folder: &Path, gates_each: u32) -> io::Result<Self> {
        let Options { program, lease, bound, .. } = options;
        let plane =
            ControlPlane::start(program, folder, *lease, *lease * gates_each / WRITES_PER_LEASE)?;
        let client = plane.client()?;
        let metered =
            (gates_each == 1).then(|| ("metered".into(), Some(limits::BUDGET_TOKENS.max)));
        let others = [("bystander".into(), None)].into_iter().chain(metered);
        let grants = (0..TARGETS).map(|number| (target(number), None)).chain(others);
        let keys = grants.map(|(name, budget)| create(&client, &name, budget));
        let mut plan = Plan {
            name: String::new(),
            url: plane.link.url(),
            token: plane.token("gate")?,
            gates: gates_each,
            keys: keys.collect::<Result<_, _>>().map_err(io::Error::other)?,
            pace: *lease * gates_each / STEPS_PER_LEASE,
        };
        let engines = (1..=ENGINES).map(|number| {
            plan.name = format!("engine-{number}");
            Engine::start(program, &plan)
        });
        let rig = Self {
            engines: engines.collect::<io::Result<_>>()?,
            plane,
            lease: *lease,
            bound: bound.unwrap_or(Duration::MAX),
            client,
            stops: Vec::new(),
            findings: Findings::default(),
        };
        rig.wait_until_running(Instant::now())?;
        Ok(rig)
    }

    pub(super) fn link(&self) -> &Proxy {
        &self.plane.link
    }

    pub(super) fn pause(&self, leases: f64) {
        thread::sleep(self.lease.mul_f64(leases));
    }

    /// Revokes the next target, and returns when the revoke does.
    pub(super) fn stop(&mut self) -> io::Result<()> {
        self.stop_during(|_| Ok(()))
    }

    /// The same, with `meanwhile` run while the revoke is under way.
    pub(super) fn stop_during(
        &mut self,
        meanwhile: impl FnOnce(&mut Self) -> io::Result<()>,
    ) -> io::Result<()> {
        let (client, name) = (self.client.clone(), target(self.stops.len()));
        let (revoked, disturbed) = thread::scope(|scope| {
            let revoking = scope.spawn(|| revoke(&client, &name));
            let disturbed = meanwhile(self);
            (revoking.join(), disturbed)
        });
        disturbed?;
        let (sent, returned) = revoked.map_err(|_| io::Error::other("a thread panicked"))??;
        self.stops.push(Window::new(sent, returned.min(sent + self.bound)));
        Ok(())
    }

    /// Call once every gate is cut off. Runs `meanwhile`, and holds the gates to their lease.
    pub(super) fn outage(
        &mut self,
        meanwhile: impl FnOnce(&mut Self) -> io::Result<()>,
    ) -> io::Result<()> {
        let start = Instant::now();
        meanwhile(self)?;
        self.hold_to_lease(start)
    }

    /// Holds gates that have been cut off since `start`, and still are, to their lease.
    pub(super) fn hold_to_lease(&mut self, start: Instant) -> io::Result<()> {
        let window = Window::new(start, start + self.lease.min(self.bound));
        let gates = self.watch(BYSTANDER, window, start + self.lease)?;
        self.findings.trials.push(Trial::judge(Promise::Lease, window, &gates));
        Ok(())
    }

    /// Ends every fault with `mend`, and times the slowest gate's first token.
    pub(super) fn recover(
        &mut self,
        mend: impl FnOnce(&mut Self) -> io::Result<()>,
    ) -> io::Result<()> {
        let start = Instant::now();
        mend(self)?;
        self.link().heal();
        let recovery_us = self.wait_until_running(start)?;
        self.findings.is_stuck |= recovery_us.is_none();
        self.findings.recovery_us = self.findings.recovery_us.max(recovery_us);
        Ok(())
    }

    /// [`recover`](Self::recover), where only the link is at fault.
    pub(super) fn heal(&mut self) -> io::Result<()> {
        self.recover(|_| Ok(()))
    }

    pub(super) fn judge_stops(&mut self) -> io::Result<()> {
        for (number, &window) in self.stops.iter().enumerate() {
            let gates = self.watch(number, window, Instant::from_nanos(window.bound_ns))?;
            self.findings.trials.push(Trial::judge(Promise::Stop, window, &gates));
        }
        Ok(())
    }

    /// Gives late tokens half a lease from `due` to show, and every gate time to be checked.
    fn watch(&self, key: usize, window: Window, due: Instant) -> io::Result<Vec<Testimony>> {
        thread::sleep((due + self.lease / 2).since(Instant::now()));
        self.wait_for_all(key, window, |gate| gate.checks_after_bound > 0)
    }

    fn wait_until_running(&self, start: Instant) -> io::Result<Option<u64>> {
        let window = Window::new(start, start);
        let gates = self.wait_for_all(BYSTANDER, window, |gate| gate.first_allow_ns.is_some())?;
        let first_token = |gate: &Testimony| gate.first_allow_ns.map(|at| window.micros_to(at));
        Ok(gates.iter().try_fold(0, |slowest, gate| Some(first_token(gate)?.max(slowest))))
    }

    /// The last testimonies, whether or not they all came to be as wanted.
    fn wait_for_all(
        &self,
        key: usize,
        window: Window,
        is_wanted: impl Fn(&Testimony) -> bool,
    ) -> io::Result<Vec<Testimony>> {
        let mut gates = Vec::new();
        wait_for(PATIENCE + 3 * self.lease, || {
            let engines = self.engines.iter().map(|engine| engine.testify(key, window));
            gates = engines.collect::<io::Result<Vec<_>>>()?.concat();
            Ok(gates.iter().all(&is_wanted).then_some(()))
        })?;
        Ok(gates)
    }
}

fn target(number: usize) -> String {
    format!("target-{number}")
}

/// Repeats as an operator would, until it is complete. Says when it was sent, and when it returned.
fn revoke(client: &Client, name: &str) -> io::Result<(Instant, Instant)> {
    let (client, sent) = (client.with_idempotency_key(name), Instant::now());
    let returned = wait_for(PATIENCE, || {
        let receipt = client.act(name, Action::Revoke, &ActionRequest::default());
        Ok(receipt.is_ok_and(|receipt| receipt.complete).then(Instant::now))
    })?;
    Ok((sent, returned.ok_or_else(|| io::Error::other("a revoke never completed"))?))
}
