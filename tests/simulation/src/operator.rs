//! People and scripts that give orders. They repeat one until it is answered, and sometimes after.

use std::time::Duration;

use driver::{Job, PendingWrite};
use jiff::Timestamp;
use ledger::fixtures::request;
use ledger::{Command, Digest, Idempotency, Request, Selector};
use model::api::{Action, ActionRequest, Code, GateOutcome, NewGrant, Outcome, Receipt};
use model::problem::Result;
use server::present;
use server::present::Done;
use tokio::sync::oneshot::error::TryRecvError;
use tokio::sync::oneshot::{self};

use super::oracle::{
    Attempt, GRANTS, GateKnowledge, GrantChange, Key, MODEL, OTHER_MODEL, Order, SPARE, Version,
    owner,
};
use super::trace::Seen;
use super::world::{Event, MILLISECOND, Micros, World};

#[derive(Default)]
pub(super) struct Operator {
    /// Each with its first complete receipt, or its refusal.
    orders: Vec<(Order, Option<Result<Receipt>>)>,
    /// The order behind each attempt.
    attempts: Vec<usize>,
    /// Each with its server.
    awaited: Vec<(usize, usize, oneshot::Receiver<Result<Done>>)>,
    /// Attempts that are on their way to the control plane.
    planned: usize,
    /// The least wait before a retry.
    pub(super) retry_after: Micros,
    /// Each grant's version, by the last receipt that came back.
    versions: [Option<Version>; GRANTS.len()],
}

impl Operator {
    pub(super) fn answer(&self, order: usize) -> Option<&Result<Receipt>> {
        self.orders[order].1.as_ref()
    }

    /// The operation of an attempt that no replica is going to commit.
    pub(super) fn lose(&mut self, order: Order) -> u64 {
        self.attempts.push(self.orders.len());
        self.orders.push((order, None));
        self.attempts.len() as u64 - 1
    }

    pub(super) fn is_done(&self) -> bool {
        self.planned == 0 && self.awaited.is_empty()
    }

    /// The attempt that an entry's nonce stands for.
    pub(super) fn identify(&self, nonce: Digest) -> Attempt {
        self.attempt(nonce.prefix().try_into().unwrap())
    }

    pub(super) fn attempt(&self, number: usize) -> Attempt {
        let id = self.attempts[number];
        Attempt { number, id, order: self.orders[id].0 }
    }
}

impl World {
    /// Returns the order's id.
    pub(super) fn give(&mut self, order: Order) -> usize {
        let id = self.operator.orders.len();
        self.operator.orders.push((order, None));
        self.send_within(0, id);
        id
    }

    pub(super) fn run_operator(&mut self) {
        if self.fault_plan.is_none() {
            return;
        }
        // Two people may have the same idea.
        let last = self.operator.orders.last().map(|(order, _)| *order);
        let order = last.filter(|_| self.one_in(8)).unwrap_or_else(|| self.random_order());
        let lease = self.deployment.lease();
        let id = self.operator.orders.len();
        self.operator.orders.push((order, None));
        // A slow order is overtaken by later ones, and a hasty client repeats its own.
        let slowness = if self.one_in(5) { 3 * lease } else { 0 };
        self.send_within(slowness, id);
        if self.one_in(4) {
            let window = self.pick(&[MILLISECOND, lease, 4 * lease]);
            self.send_within(window, id);
        }
        let pause = if self.one_in(4) { MILLISECOND } else { lease * 3 / 2 };
        self.plan_within(pause, Event::Operator);
    }

    pub(super) fn attempt(&mut self, id: usize) {
        self.operator.planned -= 1;
        let server = self.any_server();
        // Receipts are not to be trusted on an old copy, as the manual says.
        if !self.servers[server].is_running || self.oracle.is_on_old_copy() {
            return self.retry(id);
        }
        let number = self.operator.attempts.len();
        self.operator.attempts.push(id);
        let attempt = self.operator.attempt(number);
        trace!(self, "operator: {attempt:?} to server-{server}");
        let is_busy = self.fault_plan.is_some() && self.one_in(4);
        let queued = if is_busy { self.rng.u64(..self.deployment.lease()) } else { 0 };
        let arrived = self.clocks(server, self.now.saturating_sub(queued)).clock;
        let timeout = Duration::from_micros(self.rng.u64(..self.deployment.lease()));
        let give_up_at = (self.fault_plan.is_some() && self.one_in(4)).then(|| arrived + timeout);
        let (mut write, answer) =
            PendingWrite::new(to_request(attempt), arrived, give_up_at, present::done);
        let to = &mut self.servers[server];
        write.early_hold = to.renewals.early_holds().push(&to.directory, &write.request);
        let operation = write.early_hold.as_ref().map(|hold| hold.operation());
        to.submit(Job::Write(write));
        self.collect_downlinks();
        self.carry_holds(server);
        if let Some(operation) = operation {
            self.plan_within(20 * MILLISECOND, Event::Spread(server, operation));
        }
        self.operator.awaited.push((number, server, answer));
    }

    pub(super) fn spread(&mut self, server: usize, operation: u64) {
        self.servers[server].renewals.early_holds().spread(operation);
        self.collect_downlinks();
    }

    pub(super) fn collect_answers(&mut self) {
        for (number, server, mut answer) in std::mem::take(&mut self.operator.awaited) {
            let attempt = self.operator.attempt(number);
            match answer.try_recv() {
                Err(TryRecvError::Empty) => self.operator.awaited.push((number, server, answer)),
                Ok(Ok(done)) => self.take_receipt(attempt, server, done),
                Ok(Err(problem)) if problem.code != Code::OutcomeUnknown => {
                    trace!(self, "operator: attempt {number} is refused: {problem}");
                    self.oracle.check_rejection(attempt);
                    let is_late = problem.code == Code::VersionMismatch;
                    self.trace.count_if(is_late, Seen::LateResumeRefused);
                    match problem.code {
                        Code::Unavailable => self.retry(attempt.id),
                        _ => _ = self.operator.orders[attempt.id].1.get_or_insert(Err(problem)),
                    }
                }
                _ => self.outcome_unknown(number),
            }
        }
    }

    pub(super) fn abandon_attempts(&mut self, server: usize) {
        let lost = Vec::from_iter(self.operator.awaited.extract_if(.., |it| it.1 == server));
        lost.into_iter().for_each(|(number, ..)| self.outcome_unknown(number));
    }

    /// The instant of the answer is the earliest at which a caller could act on it.
    fn take_receipt(&mut self, attempt: Attempt, server: usize, done: Done) {
        let Done { receipt, nonce, .. } = done;
        trace!(self, "operator: attempt {} gets {}", attempt.number, describe(&receipt));
        let knowledge = self.gates.iter().map(|(&gate, it)| {
            let open = it.requests.iter().map(|request| request.holder).collect();
            GateKnowledge { gate, knows: it.knows, open }
        });
        let first = self.operator.identify(nonce);
        let state = self.oracle.check_receipt(first, &receipt, &Vec::from_iter(knowledge));
        assert_eq!(first.id, attempt.id, "the receipt is another order's");
        self.audit_leases();

        let is_far = |it: &GateOutcome| {
            let mut gates = self.gates.keys().filter(|gate| it.gate == format!("gate-{gate}"));
            let far = gates.any(|gate| self.server_of(*gate).is_some_and(|its| its != server));
            far && it.outcome == Outcome::Confirmed
        };
        self.trace.count_if(receipt.gates.iter().any(is_far), Seen::ConfirmedOnAnotherReplica);
        let has = |outcome| receipt.gates.iter().any(|gate| gate.outcome == outcome);
        self.trace.count_if(has(Outcome::Confirmed), Seen::ReceiptConfirmed);
        self.trace.count_if(has(Outcome::Fenced), Seen::ReceiptFenced);
        self.trace.count_if(first.number != attempt.number, Seen::ReceiptForRepeat);
        self.trace.count_if(receipt.gates.iter().any(|it| it.cut > Some(0)), Seen::ReceiptWithCuts);
        if let (Order::On(grant, _), Some(version)) = (attempt.order, receipt.version) {
            self.operator.versions[grant] = Some(Version { number: version, state });
        }
        // No repeat would make this one complete.
        let met_an_observer = !receipt.complete && receipt.observers > 0;
        self.trace.count_if(met_an_observer, Seen::StopMetAnObserver);
        if receipt.complete || met_an_observer {
            self.operator.orders[attempt.id].1.get_or_insert(Ok(receipt));
        } else {
            self.trace.count(Seen::ReceiptIncomplete);
            self.retry(attempt.id);
        }
    }

    fn outcome_unknown(&mut self, number: usize) {
        trace!(self, "operator: the outcome of attempt {number} is unknown");
        self.trace.count(Seen::OutcomeUnknown);
        self.retry(self.operator.attempts[number]);
    }

    fn retry(&mut self, id: usize) {
        if self.operator.answer(id).is_none() {
            let window = self.pick(&[1, 20, 100]) * self.deployment.lease() / 100;
            let at = self.now + self.operator.retry_after + self.rng.u64(..=window);
            self.operator.planned += 1;
            self.plan(at, Event::Attempt(id));
        }
    }

    fn send_within(&mut self, window: Micros, id: usize) {
        self.operator.planned += 1;
        self.plan_within(window, Event::Attempt(id));
    }

    pub(super) fn random_creation(&mut self) -> GrantChange {
        let budget = self.rng.u64(50..1500);
        let budget = self.one_in(2).then_some(budget);
        let [expires, review] = [(); 2].map(|()| self.one_in(8).then(|| self.random_deadline()));
        GrantChange::Create { budget, expires, review }
    }

    /// One that the engines are about to reach.
    pub(super) fn random_tight_budget(&mut self, grant: usize) -> GrantChange {
        GrantChange::SetBudget(Some(self.oracle.ever_spent_under(grant) + self.rng.u64(..100)))
    }

    fn random_deadline(&mut self) -> Timestamp {
        let most = self.pick(&[2, 10, 10_000]) * self.deployment.lease();
        self.deployment.wall(self.now + self.rng.u64(..most))
    }

    /// Mostly one that makes sense, and more often a loosening than not, so that work goes on.
    fn random_order(&mut self) -> Order {
        let grant = self.index(SPARE);
        let state = self.oracle.now();
        let (is_fleet_paused, known) = (state.is_fleet_paused, state.grants[grant]);
        let Some(known) = known else { return Order::On(grant, self.random_creation()) };
        let change = match self.rng.u8(..29) {
            ..8 if is_fleet_paused => return Order::Fleet { paused: false },
            ..6 if known.is_quarantined => GrantChange::Rotate { keep_permits: false },
            ..20 if known.is_quarantined => GrantChange::Release,
            ..16 if known.has_ended => GrantChange::Archive,
            ..16 if known.expiry.has_passed => GrantChange::Extend(self.random_deadline()),
            ..16 if known.review.has_passed => GrantChange::Renew(self.random_deadline()),
            ..14 if known.is_paused => GrantChange::Resume(self.operator.versions[grant]),
            ..16 if known.lacks_model => {
                GrantChange::SetModels(self.pick(&[&[][..], &[MODEL, OTHER_MODEL]]))
            }
            0 => return Order::Fleet { paused: true },
            1 => return Order::PauseOwnerOf(grant),
            2 => GrantChange::Complete,
            3 | 4 => GrantChange::Revoke,
            5 | 6 => GrantChange::Resume(None),
            7 => GrantChange::Extend(self.random_deadline()),
            8 => GrantChange::Renew(self.random_deadline()),
            9..12 => GrantChange::Rotate { keep_permits: self.one_in(3) },
            12..17 => GrantChange::Pause,
            17 | 18 if known.budget.is_some() => GrantChange::TopUp(self.rng.u64(1..1000)),
            19 => GrantChange::SetBudget(None),
            20 | 21 => GrantChange::SetBudget(Some(self.rng.u64(..2000))),
            22 | 23 => self.random_tight_budget(grant),
            24..27 => GrantChange::SetModels(self.pick(&[
                &[][..],
                &[MODEL],
                &[OTHER_MODEL],
                &[OTHER_MODEL],
                &[MODEL, OTHER_MODEL],
            ])),
            _ => self.random_limit(),
        };
        Order::On(grant, change)
    }
}

fn to_request(Attempt { number, id, order }: Attempt) -> Request {
    let command = match order {
        Order::On(grant, change) => to_command(grant, change),
        Order::Fleet { paused } => Command::Fleet { paused, request: ActionRequest::default() },
        Order::PauseOwnerOf(grant) => {
            let selector = Selector::new(Some(owner(grant)), &Default::default()).unwrap();
            Command::Select { action: Action::Pause, selector, reason: None, if_version: None }
        }
    };
    let spell = |number: usize| {
        let mut digest = Digest::default();
        digest.0[..8].copy_from_slice(&(number as u64).to_be_bytes());
        digest
    };
    let idempotency = Some(Idempotency { key: spell(id), request: spell(id) });
    Request {
        idempotency,
        nonce: spell(number),
        ..request("admin", command, &Key(number).secret())
    }
}

fn to_command(grant: usize, change: GrantChange) -> Command {
    let (name, mut request) = (GRANTS[grant].0.to_owned(), ActionRequest::default());
    let action = match change {
        GrantChange::Create { budget, expires, review } => {
            let [expires, review] = [expires, review].map(|at| at.map(|at| at.to_string()));
            let owner = Some(owner(grant).to_owned());
            let new = NewGrant { name, owner, budget, expires, review, ..NewGrant::default() };
            return Command::Create(new);
        }
        GrantChange::Pause => Action::Pause,
        GrantChange::Revoke => Action::Revoke,
        GrantChange::Complete => Action::Complete,
        GrantChange::Archive => Action::Archive,
        GrantChange::Resume(version) => {
            request.if_version = version.map(|version| version.number);
            Action::Resume
        }
        GrantChange::Rotate { keep_permits } => {
            request.keep_permits = keep_permits;
            Action::Rotate
        }
        GrantChange::Extend(at) => {
            request.expires = Some(at.to_string());
            Action::Extend
        }
        GrantChange::Renew(at) => {
            request.review = Some(at.to_string());
            Action::Renew
        }
        GrantChange::SetBudget(tokens) => {
            (request.tokens, request.unlimited) = (tokens, tokens.is_none());
            Action::SetBudget
        }
        GrantChange::TopUp(tokens) => {
            request.tokens = Some(tokens);
            Action::TopUp
        }
        GrantChange::SetRate(rate) => {
            request.rate =
                Some(rate.map_or("none".to_owned(), |(tokens, _)| format!("{tokens}/s")));
            request.burst = rate.map(|(_, burst)| burst);
            Action::Edit
        }
        GrantChange::SetPeriod(budget, seconds) => {
            (request.budget, request.per) = (Some(budget), Some(format!("{seconds}s")));
            Action::Edit
        }
        GrantChange::SetCheckIn(interval) => {
            request.check_in = Some(interval.map_or("none".to_owned(), |it| format!("{it}us")));
            Action::Edit
        }
        GrantChange::SetModels(models) => {
            request.models = Some(models.iter().map(|it| (*it).to_owned()).collect());
            Action::Edit
        }
        GrantChange::Release => {
            request.tree = true;
            Action::Release
        }
    };
    Command::Act { name, action, request }
}

fn describe(receipt: &Receipt) -> String {
    let gates = (receipt.gates.iter())
        .map(|it| format!("{} {:?} cut={:?} open={:?}", it.gate, it.outcome, it.cut, it.open));
    format!("receipt {}, complete={} {:?}", receipt.id, receipt.complete, Vec::from_iter(gates))
}
