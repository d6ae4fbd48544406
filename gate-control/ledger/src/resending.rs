//! What a grant inherits is sent to gates in its own record: its models, and whether a budget or a
//! rate binds it. So a change of either has the whole tree below sent again.

use std::collections::BTreeSet;

use super::{Change, Event, Grant, GrantId, Ledger, ScopeChange, TaskAction, TaskPlan, Usage};

impl Ledger {
    /// Whether gates have yet to be told that this grant's budgets have come or gone.
    pub fn is_metering(&self, grant: GrantId) -> bool {
        let tops = self.tasks.values().map(|it| &it.plan.metered).filter(|it| !it.is_empty());
        tops.into_iter()
            .any(|tops| self.tree.ancestors(grant).any(|it| tops.binary_search(&it.id).is_ok()))
    }

    /// The task that tells gates of these changes, if one entry should not. `top` is as in a plan.
    pub(super) fn plan_resending(&self, changes: &[Change], top: Vec<GrantId>) -> Option<TaskPlan> {
        let (mut trees, mut metered) = (Vec::new(), Vec::new());
        for Change { event, .. } in changes {
            match (event, self.metering_after(event)) {
                (&Event::Edited { grant, scope }, _) if scope != ScopeChange::Same => {
                    trees.push(grant)
                }
                (_, Some((grant, will_be))) if will_be != self.tree.is_metered(grant) => {
                    trees.push(grant);
                    metered.push(grant);
                }
                // With nothing to do, it still waits its turn behind the task that makes it bind.
                (_, Some((grant, _))) if self.is_metering(grant) => metered.push(grant),
                _ => {}
            }
        }
        let named = BTreeSet::from_iter(changes.iter().filter_map(|it| it.event.grant()));
        let below =
            self.tree.topmost(trees).into_iter().flat_map(|id| self.tree.subtree(id).skip(1));
        let mut grants = BTreeSet::from_iter(below.filter(|it| it.is_current()).map(|it| it.id));
        // A write that names no grant leaves even its own changes to the task.
        grants.extend(named.into_iter().filter(|_| top.is_empty()));
        if grants.len() <= self.bounds.chunk && !metered.iter().any(|top| self.is_metering(*top)) {
            return None;
        }
        let stops = changes.iter().any(|change| change.event.is_stop());
        let action = if stops { TaskAction::Narrow } else { TaskAction::Resend };
        let mut grants = Vec::from_iter(grants);
        grants.sort_by_cached_key(|&id| {
            let is_in_use = self.tree.get(id).is_some_and(|it| it.usage != Usage::default());
            // Nothing is lent meanwhile. So those in use hear last of a budget, and first of all else.
            is_in_use != (stops || metered.is_empty() || self.tree.is_metered(id))
        });
        metered.sort();
        Some(TaskPlan { action, top, grants, metered })
    }

    pub(super) fn resend_below(&mut self, revision: u64, top: GrantId) {
        let below = self.tree.subtree(top).skip(1).filter(|grant| grant.is_current());
        for id in Vec::from_iter(below.map(|grant| grant.id)) {
            self.touch(revision, id, |_| {});
        }
    }

    /// For a change of limits: its grant, and whether any budget or rate will then bind that.
    fn metering_after(&self, event: &Event) -> Option<(GrantId, bool)> {
        let (grant, budget, limits) = match *event {
            Event::BudgetSet { grant, budget } => (grant, budget, self.tree.get(grant)?.limits),
            Event::LimitsSet { grant, budget, limits } => (grant, budget, limits),
            _ => return None,
        };
        let is_metered_above = self.tree.ancestors(grant).skip(1).any(Grant::is_limited);
        Some((grant, is_metered_above || budget.is_some() || limits.rate.is_some()))
    }
}
