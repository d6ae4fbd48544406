//! Counts every token that was allowed, and holds budgets and the ledger's accounts to that count.

use std::collections::BTreeMap;

use ledger::GrantId;
use model::api;

use super::model::{is_within, line};
use super::{Holder, Oracle};
use crate::world::Micros;

#[derive(Clone, Copy, Default)]
pub(super) struct Tally {
    /// Spent when the gate can only have known of a budget.
    metered: u64,
    /// The rest. These may go uncounted if their gate is lost, or their grant is archived.
    unmetered: u64,
}

impl Oracle {
    /// Returns whether a budget applied.
    pub(crate) fn judge_spend(
        &mut self,
        now: Micros,
        gate: usize,
        knows: usize,
        &Holder { grant, .. }: &Holder,
        tokens: u64,
    ) -> bool {
        if tokens == 0 {
            return false;
        }
        let is_metered = self.excuses(now, knows).all(|state| state.is_metered(grant));
        let is_archived = self.now().grants[grant].is_some_and(|it| it.is_archived);
        let tally = self.memory.spent.entry((gate, grant)).or_default();
        if is_metered {
            tally.metered += tokens;
        } else if !is_archived {
            tally.unmetered += tokens;
        }
        self.ever_spent[grant] += tokens;

        // An old copy lends again what was spent after it was taken.
        for level in line(grant).filter(|_| !self.is_on_old_copy() && self.clones.is_empty()) {
            let budgets = self.excuses(now, knows).map(|it| it.budget(level).unwrap_or(u64::MAX));
            let budget = budgets.max().unwrap();
            let spent = self.spent_under(level, |gate, Tally { metered, unmetered }| {
                metered + if self.lost_gates.contains(&gate) { 0 } else { unmetered }
            });
            assert!(spent <= budget, "grant {level} has spent {spent} of a budget of {budget}");
        }
        is_metered
    }

    /// Call once the `running` gates have reported everything. Returns whether nothing could have
    /// gone missing, so that the count had to be exact.
    pub(crate) fn check_accounts(
        &self,
        top: usize,
        &api::Grant { spent, unaccounted, ref name, .. }: &api::Grant,
        running: &[usize],
    ) -> bool {
        if !self.clones.is_empty() {
            return false;
        }
        let truth = self.ever_spent_under(top);
        assert!(spent <= truth, "{name} is charged {spent}, but spent only {truth}");
        let metered = self.spent_under(top, |_, tally| tally.metered);
        assert!(metered <= spent + unaccounted, "{name} spent {metered}, and owes only {spent}");

        let is_intact = |grant: usize| self.now().grants[grant].is_none_or(|it| !it.is_archived);
        let mut below = (0..super::GRANTS.len()).filter(|grant| is_within(*grant, top));
        // A gate is forgotten only after the wall clock has leapt.
        let came_back = |gate: &usize| running.contains(gate) && self.wall_steady_since == 0;
        let is_exact =
            self.restored_at == 0 && below.all(is_intact) && self.lost_gates.iter().all(came_back);
        if is_exact {
            assert_eq!((spent, unaccounted), (truth, 0), "spent and unaccounted of {name}");
        }
        is_exact
    }

    /// `usage` is the store's, by grant. It counts no token twice, and misses none that `is_exact`.
    pub(crate) fn check_usage(&self, top: usize, usage: &BTreeMap<GrantId, u64>, is_exact: bool) {
        let below = usage.iter().filter(|(id, _)| is_within(self.grant_ids[*id], top));
        let (counted, truth) =
            (below.map(|(_, tokens)| tokens).sum::<u64>(), self.ever_spent_under(top));
        let is_right = if is_exact { counted == truth } else { counted <= truth };
        assert!(is_right || !self.clones.is_empty(), "grant {top} used {truth}, not {counted}");
    }

    pub(crate) fn ever_spent_under(&self, top: usize) -> u64 {
        let below = self.ever_spent.iter().enumerate().filter(|(grant, _)| is_within(*grant, top));
        below.map(|(_, tokens)| tokens).sum()
    }

    pub(super) fn forget_unmetered(&mut self, matches: impl Fn(usize) -> bool) {
        let tallies = self.memory.spent.iter_mut().filter(|((_, grant), _)| matches(*grant));
        tallies.for_each(|(_, tally)| tally.unmetered = 0);
    }

    fn spent_under(&self, top: usize, count: impl Fn(usize, Tally) -> u64) -> u64 {
        let below = self.memory.spent.iter().filter(|((_, grant), _)| is_within(*grant, top));
        below.map(|(&(gate, _), &tally)| count(gate, tally)).sum()
    }
}
