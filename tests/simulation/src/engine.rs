//! An engine's requests. Every verdict that they get goes before the oracle.

use gate_core::{Permit, Reason, Verdict};

use super::oracle::{Holder, Key, MODEL};
use super::trace::Seen;
use super::world::{Event, MILLISECOND, World};

const MOST_REQUESTS: usize = 5;
/// Long enough for the batch's fast path.
const BATCH: usize = 8;

pub(super) struct Request {
    permit: Permit,
    pub(super) holder: Holder,
    /// A spend that was held, and will be repeated.
    pending_tokens: Option<u64>,
    /// Its first final verdict, which must be its last word.
    ending: Option<Verdict>,
}

impl World {
    /// Returns the new request's place among the gate's.
    pub(super) fn admit(&mut self, number: usize, key: Key) -> Result<usize, Reason> {
        let gate = self.gates.get_mut(&number).unwrap();
        let admitted = gate.at(self.now).admit(key.secret(), MODEL);
        trace!(self, "gate-{number} admits {key:?}: {:?}", admitted.as_ref().map(drop));
        let permit = admitted.map_err(|denied| denied.reason());
        let permit = permit.inspect_err(|why| self.trace.count(Seen::Refusal(why.as_str())))?;
        let holder = self.oracle.judge_admission(self.now, number, gate.knows, key);
        gate.requests.push(Request { permit, holder, pending_tokens: None, ending: None });
        let request = gate.requests.len() - 1;
        _ = self.judge(number, request, Verdict::Allow, 0);
        self.wake_link(number, self.now + 50);
        Ok(request)
    }

    /// Passes the ticket of one gate's request to another gate.
    pub(super) fn attach(&mut self, number: usize, from: usize, request: usize) -> usize {
        let Request { permit, holder, .. } = &self.gates[&from].requests[request];
        let (ticket, holder) = (permit.ticket(), self.oracle.attached(number, *holder));
        trace!(self, "gate-{number} attaches {:?}", holder.key);
        self.wake_link(number, self.now + 50);
        let gate = self.gate(number);
        let permit = gate.state.gate().attach(ticket, MODEL);
        gate.requests.push(Request { permit, holder, pending_tokens: None, ending: None });
        gate.requests.len() - 1
    }

    pub(super) fn check(&mut self, number: usize, request: usize) -> Verdict {
        let gate = &self.gates[&number];
        let verdict = gate.at(self.now).check(&gate.requests[request].permit);
        self.judge(number, request, verdict, 0)
    }

    pub(super) fn spend(&mut self, number: usize, request: usize, tokens: u64) -> Verdict {
        let gate = &self.gates[&number];
        let verdict = gate.at(self.now).spend(&gate.requests[request].permit, tokens);
        self.judge(number, request, verdict, tokens)
    }

    pub(super) fn run_engine(&mut self, number: usize) {
        let (Some(gate), Some(_)) = (self.gates.get(&number), &self.fault_plan) else { return };
        if self.now < gate.engine_frozen_until {
            // Ahead of the link, which thaws a moment later.
            return self.plan(gate.engine_frozen_until, Event::Engine(number));
        }
        for _ in 0..self.rng.u8(1..4) {
            self.act(number);
        }
        // The link looks at budgets every few milliseconds, which matters only after a spend.
        let soon = self.now + self.rng.u64(1..5 * MILLISECOND);
        self.wake_link(number, soon);
        self.plan_within(self.deployment.lease() * 2 / 3, Event::Engine(number));
    }

    fn act(&mut self, number: usize) {
        if self.gate(number).state.gate().is_observing() {
            return self.observe(number);
        }
        let open = self.gate(number).requests.len();
        if self.index(MOST_REQUESTS) >= open && (open == 0 || self.one_in(2)) {
            return self.take_request(number);
        }
        let request = self.index(open);
        let owed = self.gate(number).requests[request].pending_tokens;
        let most = self.pick(&[1, 10, 40, 400]);
        let tokens = owed.unwrap_or_else(|| self.rng.u64(1..=most));
        let verdict = match self.rng.u8(..12) {
            0 => Verdict::Deny(Reason::Closed),
            1 | 2 => self.check(number, request),
            3..6 => self.spend_in_batch(number, request),
            _ => self.spend(number, request, tokens),
        };
        // Some engines are slow to end a request, and go on asking.
        if verdict.is_final() && !self.one_in(4) {
            let key = self.gate(number).requests.remove(request).holder.key;
            trace!(self, "gate-{number} drops a permit of {key:?}");
        }
    }

    fn take_request(&mut self, number: usize) {
        let other = self.any_gate();
        let open_there = self.gate(other).requests.len();
        if open_there > 0 && self.one_in(4) {
            let request = self.attach(number, other, open_there - 1);
            _ = self.check(number, request);
        } else if let keys @ [_, ..] = &*self.oracle.keys() {
            let key = self.pick(keys);
            _ = self.admit(number, key);
        }
    }

    fn spend_in_batch(&mut self, number: usize, request: usize) -> Verdict {
        let gate = &self.gates[&number];
        let other = (request + 1) % gate.requests.len();
        let batch: [_; BATCH] = std::array::from_fn(|i| if i == 0 { other } else { request });
        let (permits, mut verdicts) =
            (batch.map(|index| &gate.requests[index].permit), [Verdict::Allow; BATCH]);
        let all_allowed = gate.at(self.now).spend_batch(&permits, &[1; BATCH], &mut verdicts);
        assert_eq!(all_allowed, verdicts.iter().all(|verdict| verdict.is_allowed()));
        self.trace.count_if(all_allowed, Seen::AllowInBatch);

        // Equal verdicts for one permit are judged together.
        let outcomes = Vec::from_iter(batch.into_iter().zip(verdicts));
        for run in outcomes.chunk_by(|one, next| one == next) {
            let (request, verdict) = run[0];
            let tokens = if verdict.is_allowed() { run.len() as u64 } else { 1 };
            _ = self.judge(number, request, verdict, tokens);
        }
        verdicts[BATCH - 1]
    }

    fn judge(&mut self, number: usize, request: usize, verdict: Verdict, tokens: u64) -> Verdict {
        let gate = self.gates.get_mut(&number).unwrap();
        let Request { holder, pending_tokens, ending, .. } = &mut gate.requests[request];
        trace!(self, "gate-{number} spends {tokens} of {:?}: {verdict}", holder.key);
        assert!(ending.is_none_or(|it| it == verdict), "{ending:?} was followed by {verdict}");
        *ending = verdict.is_final().then_some(verdict);
        if tokens > 0 {
            *pending_tokens = awaits_tokens(verdict).then_some(tokens);
            self.oracle.note_attempt_to_spend(holder.grant, tokens);
        }
        if let Some(reason) = verdict.reason() {
            self.trace.count(Seen::Refusal(reason.as_str()));
            self.oracle.judge_refusal(number, holder, reason);
            return verdict;
        }
        let wall = |at| self.deployment.wall(at);
        self.oracle.judge_allow(self.now, wall, number, gate.knows, holder);
        let is_metered = self.oracle.judge_spend(self.now, number, gate.knows, holder, tokens);
        let [is_at_rate, is_in_period] =
            self.oracle.judge_limits((self.now, wall(self.now)), gate.knows, holder.grant, tokens);
        self.oracle.judge_check_ins(self.now, gate.knows, holder.grant, self.servers.len());
        self.trace.count_if(is_at_rate, Seen::AllowUnderARate);
        self.trace.count_if(is_in_period, Seen::AllowInAPeriod);
        self.trace.count(Seen::Allow);
        self.trace.count_if(is_metered, Seen::AllowFromBudget);
        self.trace.count_if(holder.has_ticket, Seen::AllowOnTicket);
        self.trace.count_if(!self.oracle.would_allow(holder), Seen::AllowWhileBehind);
        verdict
    }
}

pub(super) fn awaits_tokens(verdict: Verdict) -> bool {
    matches!(verdict, Verdict::Hold(Reason::Refilling | Reason::Throttled))
}
