//! Holds each answer to a write against what the gates really know and hold.

use model::api::{GateOutcome, Outcome, Receipt};

use super::model::{is_within, line};
use super::{Attempt, GRANTS, GrantChange, Holder, Oracle, Order, gate_number};

/// A running gate, at the instant of a receipt.
pub(crate) struct GateKnowledge {
    pub(crate) gate: usize,
    pub(crate) knows: usize,
    pub(crate) open: Vec<Holder>,
}

impl Oracle {
    /// A refusal other than "outcome unknown" says that nothing was changed.
    pub(crate) fn check_rejection(&self, attempt: Attempt) {
        let commit = self.memory.commits.get(&attempt.id);
        assert!(commit.is_none_or(|it| it.attempt != attempt.number), "a refused write was made");
    }

    /// `first` is the attempt that the receipt says was committed. Returns the state that it made.
    pub(crate) fn check_receipt(
        &mut self,
        first: Attempt,
        receipt: &Receipt,
        knowledge: &[GateKnowledge],
    ) -> usize {
        let commit = *self.memory.commits.get(&first.id).expect("a receipt has no durable write");
        assert_eq!((first.number, receipt.id), (commit.attempt, commit.revision));
        if receipt.complete {
            let is_whole = !self.memory.tasks.contains_key(&commit.revision);
            assert!(is_whole, "a receipt is complete before its last chunk: {receipt:?}");
            self.promised = self.promised.max(commit.state);
            let is_observed =
                self.memory.observers.values().any(|since| *since < commit.first_state);
            assert!(
                !(is_observed && self.has_stopped_something(first, commit.first_state)),
                "an observer is left: {receipt:?}"
            );
        }
        if let Order::On(grant, _) = first.order
            && self.clones.is_empty()
        {
            let truth = self.ever_spent_under(grant);
            assert!(receipt.tokens_spent <= truth, "only {truth} were spent: {receipt:?}");
        }
        for outcome in &receipt.gates {
            assert!(!receipt.complete || outcome.outcome != Outcome::Pending, "{receipt:?}");
            let gate_knows = knowledge.iter().find(|it| it.gate == gate_number(&outcome.gate));
            // A name cannot say which clone confirmed. Their leases are audited all the same.
            let gate_knows = gate_knows.filter(|it| !self.is_clone(it.gate));
            if let (Some(gate_knows), Outcome::Confirmed) = (gate_knows, outcome.outcome) {
                assert!(
                    gate_knows.knows >= commit.state,
                    "it has not applied the write: {outcome:?}"
                );
                if let Order::On(
                    top,
                    GrantChange::Pause | GrantChange::Revoke | GrantChange::Complete,
                ) = first.order
                {
                    self.judge_cuts(top, commit.state, gate_knows, outcome);
                }
            }
        }
        commit.state
    }

    /// An edit counts only if it has surely taken the model away.
    fn has_stopped_something(&self, attempt: Attempt, state: usize) -> bool {
        match attempt.order {
            Order::On(grant, GrantChange::SetModels(_)) => {
                !self.history[state - 1].state.may_be_out_of_scope(grant)
                    && self.history[state].state.any_above(grant, |it| it.lacks_model)
            }
            order => (0..GRANTS.len()).map(Some).chain([None]).any(|top| order.stops(top)),
        }
    }

    /// A count may be unknown, but never too low to cover the requests that this stop alone reached
    /// and that are still open, nor higher than the gate ever had.
    fn judge_cuts(
        &self,
        top: usize,
        stop: usize,
        gate_knows: &GateKnowledge,
        outcome: &GateOutcome,
    ) {
        let is_cut = |&&Holder { grant, era, admitted_in, has_ticket, .. }: &&Holder| {
            let is_unchanged = |later: &super::HistoryEntry| {
                line(grant).all(|it| later.state.grants[it] == self.history[stop].state.grants[it])
            };
            is_within(grant, top)
                && !has_ticket
                && admitted_in < stop
                && self.restored_at <= admitted_in
                && self.history[admitted_in..stop].iter().all(|it| {
                    it.state.allows(grant, era, None) && !it.state.may_be_out_of_scope(grant)
                })
                && self.history[stop..].iter().all(is_unchanged)
        };
        let least = gate_knows.open.iter().filter(is_cut).count() as u64;
        let issued = self.permits_issued.iter();
        let issued =
            issued.filter(|((gate, grant), _)| *gate == gate_knows.gate && is_within(*grant, top));
        let most = issued.map(|(_, permits)| permits).sum();
        for count in [outcome.cut, outcome.open].into_iter().flatten() {
            assert!((least..=most).contains(&count), "not from {least} to {most}: {outcome:?}");
        }
    }
}
