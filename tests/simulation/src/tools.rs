//! Agents that ask to run tools, and the people who decide. Nobody repeats a lost step: the same
//! few calls come round again, which is what could make one run twice.

use driver::{Committed, Job, PendingWrite};
use ledger::fixtures::{ask, decision, request};
use ledger::{ApprovalAction, ApprovalId, Command, Digest, Request, RulesChange};
use model::problem::Result;
use tokio::sync::oneshot::error::TryRecvError;
use tokio::sync::oneshot::{self};

use super::Simulation;
use super::oracle::{Call, GRANTS, SPARE, Stage, Tool, ToolStep};
use super::trace::Seen;
use super::world::{Event, World};

/// In a nonce, sets these steps apart from an operator's attempts.
const MARK: u64 = 1 << 63;
const CALLS_PER_TOOL: u8 = 2;

/// The request and the revision of a claim, which lets its tool run.
type Claim = Option<(ApprovalId, u64)>;

#[derive(Default)]
pub(super) struct Tools {
    steps: Vec<ToolStep>,
    /// Each with its server.
    awaited: Vec<(usize, oneshot::Receiver<Result<Claim>>)>,
}

impl Tools {
    pub(super) fn identify(&self, nonce: Digest) -> Option<ToolStep> {
        let number = nonce.prefix().checked_sub(MARK)?;
        Some(self.steps[usize::try_from(number).unwrap()].clone())
    }

    pub(super) fn is_done(&self) -> bool {
        self.awaited.is_empty()
    }

    pub(super) fn abandon(&mut self, server: usize) {
        self.awaited.retain(|(its, _)| *its != server);
    }
}

impl World {
    pub(super) fn run_tools(&mut self) {
        if self.fault_plan.is_some() {
            let step = self.random_tool_step();
            // Two processes of one agent can race each other.
            for _ in 0..self.pick(&[1, 1, 2]) {
                self.take_tool_step(step.clone());
            }
            self.plan_within(self.deployment.lease() / 3, Event::Tools);
        }
    }

    pub(super) fn collect_claims(&mut self) {
        for (server, mut answer) in std::mem::take(&mut self.tools.awaited) {
            match answer.try_recv() {
                Err(TryRecvError::Empty) => self.tools.awaited.push((server, answer)),
                Ok(Ok(Some((id, revision)))) => {
                    trace!(self, "agent: runs the tool of {id}");
                    self.trace.count(Seen::ToolRan);
                    self.oracle.judge_run(id, revision);
                }
                Ok(Err(problem)) => {
                    let reason = problem.denial.map(|it| it.reason).unwrap_or_default();
                    self.trace.count_if(reason == "already_claimed", Seen::SecondClaimRefused);
                    self.trace.count_if(reason == "policy_changed", Seen::VoidedClaimRefused);
                }
                _ => {}
            }
        }
    }

    fn random_tool_step(&mut self) -> ToolStep {
        let known = self.oracle.requests();
        let open = Vec::from_iter(known.iter().copied().filter(|it| it.1.is_open()));
        let among = if self.one_in(4) { &known } else { &open };
        if among.is_empty() || self.one_in(4) {
            let tool = self.pick(&[Tool::Automatic, Tool::Asks, Tool::Holds, Tool::Denied]);
            let (grant, number) = (self.index(SPARE), self.rng.u8(..CALLS_PER_TOOL));
            return ToolStep::Ask { call: Call { grant, tool, number }, claims: self.one_in(2) };
        }
        let (id, stage, call) = self.pick(among);
        match self.rng.u8(..12) {
            0 => ToolStep::Withdraw(id),
            1 => {
                let spared = open.iter().map(|it| it.0).filter(|_| self.one_in(2));
                ToolStep::NewPolicy { spared: spared.collect() }
            }
            2..9 if stage == Stage::Pending => ToolStep::Decide(id, !self.one_in(4)),
            _ => ToolStep::Claim { id, call, is_altered: self.one_in(8) },
        }
    }

    fn take_tool_step(&mut self, step: ToolStep) {
        let server = self.any_server();
        let is_served = self.servers[server].is_running && !self.oracle.is_on_old_copy();
        let Some(mut request) = self.request_for(&step).filter(|_| is_served) else { return };
        trace!(self, "tools: {step:?} to server-{server}");
        let number = self.tools.steps.len() as u64;
        request.nonce.0[..8].copy_from_slice(&(MARK + number).to_be_bytes());
        self.tools.steps.push(step);
        let arrived = self.clocks(server, self.now).clock;
        let (write, answer) = PendingWrite::new(request, arrived, None, claim_of);
        self.servers[server].submit(Job::Write(write));
        self.tools.awaited.push((server, answer));
    }

    fn request_for(&self, step: &ToolStep) -> Option<Request> {
        let key = |call: Call| Some(self.oracle.now().grants[call.grant]?.key.secret());
        let on = |id: ApprovalId, wanted| Command::Approval { id: id.to_string(), wanted };
        let (secret, command) = match *step {
            ToolStep::Ask { call, claims } => {
                let call_id = format!("{:?} {}", call.tool, call.number);
                let mut command = ask(GRANTS[call.grant].0, call.tool.name(), &call_id).command;
                let Command::Ask(asking) = &mut command else { unreachable!() };
                asking.text.fingerprints = [Digest::of(call_id); 2];
                (asking.claims, asking.policy_version) = (claims, self.oracle.policy_version());
                (key(call)?, command)
            }
            ToolStep::Claim { id, call, is_altered } => {
                let digest = Digest::of(if is_altered { "another" } else { call.tool.name() });
                (key(call)?, on(id, ApprovalAction::Claim { digest, process: None }))
            }
            ToolStep::Decide(id, approves) => ("admin".into(), on(id, decision(approves))),
            ToolStep::Withdraw(id) => {
                ("admin".into(), on(id, ApprovalAction::Withdraw { reason: None }))
            }
            ToolStep::NewPolicy { ref spared } => {
                let (policy, spared) =
                    (Some(format!("# {}", self.tools.steps.len())), spared.clone());
                let change = RulesChange { policy, spared, ..RulesChange::default() };
                ("admin".into(), Command::Rules(change))
            }
        };
        Some(request(&secret, command, ""))
    }
}

impl Simulation {
    /// So that no grant is held for a decision. Returns whether any was.
    pub(super) fn end_requests(&mut self) -> bool {
        let was_held = self.world().oracle.awaits_a_decision();
        self.wait_for("the end of the requests", |sim| {
            let world = &mut *sim.world();
            if world.tools.is_done() && world.oracle.awaits_a_decision() {
                world.take_tool_step(ToolStep::NewPolicy { spared: Vec::new() });
            }
            (!world.oracle.awaits_a_decision()).then_some(())
        });
        was_held
    }
}

fn claim_of(Committed { ledger, entry, .. }: Committed<'_>) -> Claim {
    let id = entry.changes.last()?.event.approval()?;
    let claim = ledger.approvals().get(id)?.claim?;
    Some((id, claim.revision)).filter(|_| claim.revision == entry.header.revision)
}
