//! One scenario's world, and the moves that scenarios are written in.
//!
//! Every gate runs a stream for a bystander, which nothing stops, and one for each target, which a
//! scenario may revoke once. A gate that is alone in its engine also runs one for a child of each,
//! which spends from a budget and is held to the same bounds.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{io, thread};

use client::Client;
use gate_core::protocol::Instant;
use model::api::{Action, ActionRequest};
use model::limits;

use super::engine::{ENDED, Engine, Plan};
use super::evidence::{Continuity, Promise, StreamSummary, Trial, Window};
use super::plane::{ControlPlane, create};
use super::replica::Replica;
use super::{Options, Proxy, Scenario, TIMEOUT, wait_for};

pub(super) const ENGINES: u32 = 3;
const TARGETS: usize = 5;
/// Its place among the groups of keys, after the targets.
const BYSTANDER: usize = TARGETS;
pub(super) const BYSTANDER_NAME: &str = "bystander";
/// With more gates in each engine, these are shared among them, so that the load stays the same.
const STEPS_PER_LEASE: u32 = 1000;
const WRITES_PER_LEASE: u32 = 25;

pub(super) struct Rig {
    /// Those that have answered every question so far.
    pub(super) engines: Vec<Engine>,
    program: PathBuf,
    plan: Plan,
    pub(super) plane: ControlPlane,
    pub(super) lease: Duration,
    pub(super) large_write_grants: usize,
    /// The longest that any promise is given.
    bound: Duration,
    /// What stops are sent with.
    pub(super) client: Client,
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
    pub(super) continuity: Option<Continuity>,
    /// The first, since later ones tend to follow from it.
    pub(super) problem: Option<String>,
}

impl Findings {
    fn note<T>(&mut self, result: io::Result<T>) -> Option<T> {
        result.inspect_err(|error| _ = self.problem.get_or_insert_with(|| error.to_string())).ok()
    }
}

impl Rig {
    pub(super) fn start(options: &Options, folder: &Path, scenario: Scenario) -> io::Result<Self> {
        let Options { program, lease, bound, etcd, .. } = options;
        let gates_each = scenario.gates_in_each_engine();
        let missing = || io::Error::other("it needs etcd");
        let etcd =
            scenario.needs_etcd().then(|| etcd.as_deref().ok_or_else(missing)).transpose()?;
        let write_period = *lease * gates_each / WRITES_PER_LEASE;
        let plane = ControlPlane::start(options, etcd, folder, write_period)?;
        let client = plane.client()?;
        let keys = (0..TARGETS).map(target).chain([BYSTANDER_NAME.into()]).map(|name| {
            let metered = (format!("{name}/metered"), Some(limits::BUDGET_TOKENS.max));
            let grants = [(name, None)].into_iter().chain((gates_each == 1).then_some(metered));
            grants.map(|(name, budget)| create(&client, &name, budget)).collect()
        });
        let plan = Plan {
            name: String::new(),
            url: Vec::from_iter(plane.links().map(Proxy::url)).join(","),
            token: plane.token("gate")?,
            gates: gates_each,
            identity_seed: 0,
            keys: keys.collect::<Result<_, _>>().map_err(io::Error::other)?,
            pace: *lease * gates_each / STEPS_PER_LEASE,
        };
        let mut rig = Self {
            engines: Vec::new(),
            program: program.clone(),
            plan,
            plane,
            lease: *lease,
            large_write_grants: options.large_write_grants,
            bound: bound.unwrap_or(Duration::MAX),
            client,
            stops: Vec::new(),
            findings: Findings::default(),
        };
        rig.engines = rig.start_engines(&rig.plan)?;
        Ok(rig)
    }

    /// Engines whose gates have the same identities as the first ones, and a link with no faults.
    /// They spend from no budget, since clones would share its loans.
    pub(super) fn start_clones(&self) -> io::Result<Vec<Engine>> {
        let (url, keys) = (self.plane.replicas[0].front.url(), self.plan.keys.iter());
        let keys = keys.map(|group| group[..1].to_vec()).collect();
        self.start_engines(&Plan { url, keys, ..self.plan.clone() })
    }

    fn start_engines(&self, plan: &Plan) -> io::Result<Vec<Engine>> {
        let start = |number: u32| {
            let (name, identity_seed) = (format!("engine-{number}"), number.into());
            Engine::start(&self.program, &Plan { name, identity_seed, ..plan.clone() })
        };
        (1..=ENGINES).map(start).collect()
    }

    /// Waits for a first token on every gate.
    pub(super) fn warm_up(&mut self) {
        self.wait_until_running(Instant::now());
    }

    /// To the first replica, which on SQLite is the only one.
    pub(super) fn link(&self) -> &Proxy {
        &self.plane.replicas[0].link
    }

    pub(super) fn replica(&mut self, number: usize) -> &mut Replica {
        &mut self.plane.replicas[number]
    }

    /// Runs `faults`, through which no bystander's stream may be denied even once.
    pub(super) fn unbroken(
        &mut self,
        faults: impl FnOnce(&mut Self) -> io::Result<()>,
    ) -> io::Result<()> {
        let start = Instant::now();
        faults(self)?;
        let window = Window::new(start, Instant::now());
        let streams = self.wait_for_all(BYSTANDER, window, |it| it.tokens_after_bound > 0);
        self.findings.is_stuck |= streams.iter().any(|stream| stream.tokens_after_bound == 0);
        let continuity = self.findings.continuity.insert(Continuity::judge(window, &streams));
        let failure = || io::Error::other("a stream that nothing had stopped was denied");
        (continuity.denials == 0).then_some(()).ok_or_else(failure)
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
        let timeout = self.timeout();
        let (revoked, disturbed) = thread::scope(|scope| {
            let revoking = scope.spawn(|| revoke(&client, &name, timeout));
            let disturbed = meanwhile(self);
            (revoking.join(), disturbed)
        });
        let revoked = revoked.unwrap_or_else(|_| Err(io::Error::other("a thread panicked")));
        // A revoke that returned is a promise, whatever else went wrong.
        if let Ok((sent, returned)) = revoked {
            self.stops.push(Window::new(sent, returned.min(sent + self.bound)));
        }
        disturbed.and(revoked.map(drop))
    }

    /// Call once every gate is cut off. Runs `meanwhile`, and holds the gates to their lease.
    pub(super) fn outage(
        &mut self,
        meanwhile: impl FnOnce(&mut Self) -> io::Result<()>,
    ) -> io::Result<()> {
        let start = Instant::now();
        meanwhile(self)?;
        self.hold_to_lease(start);
        Ok(())
    }

    /// Holds gates that have been cut off since `start`, and still are, to their lease.
    pub(super) fn hold_to_lease(&mut self, start: Instant) {
        let window = Window::new(start, start + self.lease.min(self.bound));
        self.judge(Promise::Lease, BYSTANDER, window, start + self.lease);
    }

    /// Holds the gates to refusing the last target a lease after its revoke was sent.
    pub(super) fn hold_last_stop_to_lease(&mut self) {
        let Some(stop) = self.stops.last() else { return };
        let sent = Instant::from_nanos(stop.start_ns);
        let window = Window::new(sent, sent + self.lease.min(self.bound));
        self.judge(Promise::Hold, self.stops.len() - 1, window, sent + self.lease);
    }

    /// Ends every fault with `repair`, and times the slowest gate's first token.
    pub(super) fn recover(
        &mut self,
        repair: impl FnOnce(&mut Self) -> io::Result<()>,
    ) -> io::Result<()> {
        let start = Instant::now();
        repair(self)?;
        self.plane.links().for_each(Proxy::heal);
        let recovery_us = self.wait_until_running(start);
        self.findings.is_stuck |= recovery_us.is_none();
        self.findings.recovery_us = self.findings.recovery_us.max(recovery_us);
        Ok(())
    }

    /// [`recover`](Self::recover), where only the link is at fault.
    pub(super) fn heal(&mut self) -> io::Result<()> {
        self.recover(|_| Ok(()))
    }

    /// However the script ended, holds the engines that are left to every stop that returned.
    pub(super) fn finish(mut self, played: io::Result<()>) -> Findings {
        self.findings.note(self.plane.check_survival());
        // The script may have been cut short while they were frozen.
        self.engines.retain_mut(|engine| {
            let thawed = engine.process.thaw();
            self.findings.note(thawed.map_err(|_| io::Error::other(ENDED))).is_some()
        });
        self.findings.note(played);
        for (group, window) in std::mem::take(&mut self.stops).into_iter().enumerate() {
            self.judge(Promise::Stop, group, window, Instant::from_nanos(window.bound_ns));
        }
        self.findings.note(self.plane.check_survival());
        self.findings
    }

    fn timeout(&self) -> Duration {
        TIMEOUT + 3 * self.lease
    }

    /// Gives late tokens half a lease from `due` to show, and every gate time to be tried.
    fn judge(&mut self, promise: Promise, group: usize, window: Window, due: Instant) {
        thread::sleep((due + self.lease / 2).since(Instant::now()));
        let streams = self.wait_for_all(group, window, StreamSummary::was_tried_after_bound);
        self.findings.trials.push(Trial::judge(promise, window, &streams));
    }

    fn wait_until_running(&mut self, start: Instant) -> Option<u64> {
        let window = Window::new(start, start);
        let streams = self.wait_for_all(BYSTANDER, window, |it| it.first_allow_ns.is_some());
        let first_token =
            |stream: &StreamSummary| stream.first_allow_ns.map(|at| window.micros_to(at));
        streams.iter().try_fold(0, |slowest, stream| Some(first_token(stream)?.max(slowest)))
    }

    /// The last summaries, whether or not they all came to be as wanted.
    fn wait_for_all(
        &mut self,
        group: usize,
        window: Window,
        is_wanted: impl Fn(&StreamSummary) -> bool,
    ) -> Vec<StreamSummary> {
        let mut streams = Vec::new();
        wait_for(self.timeout(), || {
            streams = self.summaries(group, window);
            streams.iter().all(&is_wanted).then_some(())
        });
        streams
    }

    /// An engine that fails to answer is dropped, since a late answer would pass for the next.
    fn summaries(&mut self, group: usize, window: Window) -> Vec<StreamSummary> {
        let mut streams = Vec::new();
        self.engines.retain(|engine| {
            let answer = self.findings.note(engine.summarize(group, window));
            answer.map(|answer| streams.extend(answer)).is_some()
        });
        streams
    }
}

fn target(number: usize) -> String {
    format!("target-{number}")
}

/// Repeats as an operator would, until it is complete. Says when it was sent, and when it returned.
fn revoke(client: &Client, name: &str, timeout: Duration) -> io::Result<(Instant, Instant)> {
    let (client, sent) = (client.with_idempotency_key(name), Instant::now());
    let returned = wait_for(timeout, || {
        let receipt = client.act(name, Action::Revoke, &ActionRequest::default());
        receipt.is_ok_and(|receipt| receipt.complete).then(Instant::now)
    });
    Ok((sent, returned.ok_or_else(|| io::Error::other("a revoke never completed"))?))
}
