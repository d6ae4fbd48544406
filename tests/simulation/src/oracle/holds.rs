//! The early push. A hold covers just what its stop names, and ends only once the gate has that
//! stop, or the stop can never be committed. Healing waits until every hold has ended.

use std::collections::{BTreeMap, BTreeSet};

use gate_core::protocol::wire;
use jiff::Timestamp;
use ledger::GrantId;

use super::model::is_within;
use super::{Attempt, GRANTS, Oracle};

#[derive(Default)]
pub(super) struct Holds {
    /// By gate and attempt: the grant, or `None` for the fleet.
    open: BTreeMap<(usize, usize), Option<usize>>,
    /// The attempts that a gate was told would never be committed.
    written_off: BTreeSet<usize>,
    /// By gate.
    latest_wall_ns: BTreeMap<usize, u64>,
}

impl Oracle {
    pub(crate) fn held(&mut self, gate: usize, knows: usize, attempt: Attempt, hold: wire::Hold) {
        let top = hold.grant.map(|id| self.grant_ids.get(&GrantId(id)).copied());
        // Its creation was in the same append, which failed.
        let Some(top) = top.map_or(Some(None), |known| known.map(Some)) else { return };
        assert!(attempt.order.stops(top), "gate-{gate} was told to hold {top:?} for {attempt:?}");
        // A gate ignores a hold on a grant that it has yet to hear of, or has forgotten.
        let is_known =
            |top: usize| self.history[knows].state.grants[top].is_some_and(|it| !it.is_archived);
        if top.is_none_or(is_known) {
            self.holds.open.insert((gate, attempt.number), top);
        }
    }

    /// A lone control plane's lease on that state leaves with these holds. They must cover every stop
    /// that has been committed since.
    pub(crate) fn judge_lease_behind(&self, state: usize, holds: &[wire::Hold]) {
        let held = |hold: &wire::Hold| hold.grant.map(|id| self.grant_ids.get(&GrantId(id)));
        let is_held = |grant| {
            holds
                .iter()
                .any(|it| held(it).is_none_or(|top| top.is_some_and(|top| is_within(grant, *top))))
        };
        for (before, after) in self.history[state..].iter().zip(&self.history[state + 1..]) {
            let Some(order) = after.order else { continue };
            let is_stop = (0..GRANTS.len()).map(Some).chain([None]).any(|it| order.stops(it));
            for (key, &(grant, _)) in self.keys.iter().filter(|_| is_stop) {
                let is_stopped =
                    self.admits_in(&before.state, *key) && !self.admits_in(&after.state, *key);
                assert!(!is_stopped || is_held(grant), "a lease overtook the hold for {order:?}");
            }
        }
    }

    pub(crate) fn told_the_time(&mut self, gate: usize, wall_ns: u64) {
        let latest = self.holds.latest_wall_ns.entry(gate).or_default();
        *latest = wall_ns.max(*latest);
    }

    /// Deadlines up to this may hold that gate's grants.
    pub(super) fn latest_wall(&self, gate: usize) -> Option<Timestamp> {
        Timestamp::from_nanosecond((*self.holds.latest_wall_ns.get(&gate)?).into()).ok()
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
                knows >= commit.first_state || self.is_on_old_copy(),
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
