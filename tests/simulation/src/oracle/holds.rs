//! The early push. A hold covers just what its stop names, and ends only once the gate has that
//! stop, or the stop can never be committed. Healing waits until every hold has ended.

use std::collections::{BTreeMap, BTreeSet};

use super::model::is_within;
use super::{Attempt, GrantChange, Oracle, Order};

#[derive(Default)]
pub(super) struct Holds {
    /// By gate and attempt: the grant, or `None` for the fleet.
    open: BTreeMap<(usize, usize), Option<usize>>,
    /// The attempts that a gate was told would never be committed.
    written_off: BTreeSet<usize>,
}

impl Oracle {
    pub(crate) fn held(&mut self, gate: usize, knows: usize, attempt: Attempt) {
        let top = match attempt.order {
            Order::On(
                grant,
                GrantChange::Pause
                | GrantChange::Revoke
                | GrantChange::Complete
                | GrantChange::Rotate { .. },
            ) => Some(grant),
            Order::Fleet { paused: true } => None,
            other => panic!("gate-{gate} was told to hold for {other:?}"),
        };
        // A gate ignores a hold on a grant that it has yet to hear of, or has forgotten.
        let is_known =
            |top: usize| self.history[knows].state.grants[top].is_some_and(|it| !it.is_archived);
        if top.is_none_or(is_known) {
            self.holds.open.insert((gate, attempt.number), top);
        }
    }

    /// Returns whether the attempt was committed, if the gate was holding for it.
    pub(crate) fn judge_settlement(
        &mut self,
        gate: usize,
        knows: usize,
        attempt: Attempt,
    ) -> Option<bool> {
        self.holds.open.remove(&(gate, attempt.number))?;
        let commit = self.memory.commits.get(&attempt.id).filter(|it| it.attempt == attempt.number);
        match commit {
            // An old copy lacks what the oracle remembers.
            Some(commit) => assert!(
                knows >= commit.state || self.is_on_old_copy(),
                "gate-{gate}'s hold for {attempt:?} ended before the stop reached it"
            ),
            None => _ = self.holds.written_off.insert(attempt.number),
        }
        Some(commit.is_some())
    }

    pub(crate) fn is_holding(&self, gate: usize) -> bool {
        self.holds_at(gate).next().is_some()
    }

    pub(super) fn judge_commit(&self, attempt: usize) {
        let is_late = self.holds.written_off.contains(&attempt);
        assert!(!is_late, "attempt {attempt} was committed after a hold for it had ended");
    }

    pub(super) fn is_held(&self, gate: usize, grant: usize) -> bool {
        self.holds_at(gate).any(|top| top.is_none_or(|top| is_within(grant, top)))
    }

    fn holds_at(&self, gate: usize) -> impl Iterator<Item = Option<usize>> {
        self.holds.open.range((gate, 0)..(gate + 1, 0)).map(|(_, top)| *top)
    }
}
