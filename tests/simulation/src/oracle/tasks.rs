//! Writes that are applied in chunks. Each chunk may change only what its order names, and the last
//! must leave none of that undone.

use std::collections::BTreeSet;

use ledger::{Entry, Event};

use super::model::{State, is_within, owner};
use super::{Attempt, GRANTS, GrantChange, Oracle, Order};
use crate::world::Micros;

#[derive(Clone)]
pub(super) struct Task {
    attempt: Attempt,
    undone: BTreeSet<usize>,
}

impl Oracle {
    /// Returns whether the order's own entry does anything.
    pub(super) fn begin_task(
        &mut self,
        revision: u64,
        attempt: Attempt,
        state: &mut State,
    ) -> bool {
        let is_named = |&index: &usize| {
            state.grants[index].is_some_and(|grant| match attempt.order {
                Order::PauseOwnerOf(other) => owner(index) == owner(other) && !grant.is_archived,
                Order::On(top, GrantChange::Archive) => is_within(index, top) && !grant.is_archived,
                Order::On(top, GrantChange::Release) => {
                    index == top || (is_within(index, top) && grant.is_quarantined)
                }
                _ => false,
            })
        };
        let undone = (0..GRANTS.len()).filter(is_named).collect();
        self.memory.tasks.insert(revision, Task { attempt, undone });
        let metered = metered_by(attempt.order);
        state.edit(|grant| Some(grant) == metered, |it| it.budgets_under_way += 1);
        let rescoped = rescoped_by(attempt.order);
        state.edit(|grant| Some(grant) == rescoped, |it| it.scopes_under_way += 1);
        metered.or(rescoped).is_some()
    }

    pub(super) fn apply_chunk(&mut self, now: Micros, entry: &Entry, task: u64, is_last: bool) {
        let (mut state, mut under_way) = (*self.now(), self.memory.tasks.remove(&task).unwrap());
        for event in entry.events().into_iter().skip(1) {
            let index = self.grant_ids[&event.grant().unwrap()];
            assert!(under_way.undone.remove(&index), "{event:?} is no part of its order");
            let grant = state.grants[index].as_mut().unwrap();
            match event {
                Event::Paused { .. } => grant.is_paused = true,
                Event::Released { .. } => grant.is_quarantined = false,
                Event::Archived { .. } => {
                    grant.is_archived = true;
                    self.forget_unmetered(|other| other == index);
                }
                _ => panic!("{event:?} is in a chunk"),
            }
        }
        let Attempt { id, order, .. } = under_way.attempt;
        if is_last {
            let is_moot = |index: &usize| state.grants[*index].is_some_and(|it| it.is_archived);
            assert!(under_way.undone.iter().all(is_moot), "order {id} was left half done");
            state.edit(|grant| Some(grant) == metered_by(order), |it| it.budgets_under_way -= 1);
            state.edit(|grant| Some(grant) == rescoped_by(order), |it| it.scopes_under_way -= 1);
        } else {
            self.memory.tasks.insert(task, under_way);
        }
        self.push(now, entry.header.revision, state, Some(order));
        let latest = self.latest();
        self.memory.commits.entry(id).and_modify(|commit| commit.state = latest);
    }

    pub(crate) fn has_tasks(&self) -> bool {
        !self.memory.tasks.is_empty()
    }

    /// A restore ends them, since they would lift its quarantine.
    pub(super) fn drop_releases(&mut self) {
        let is_release = |order| matches!(order, Order::On(_, GrantChange::Release));
        self.memory.tasks.retain(|_, task| !is_release(task.attempt.order));
    }
}

fn metered_by(order: Order) -> Option<usize> {
    use GrantChange::{SetBudget, SetCheckIn, SetPeriod, SetRate, TopUp};
    match order {
        Order::On(top, SetBudget(_) | TopUp(_) | SetRate(_) | SetPeriod(..) | SetCheckIn(_)) => {
            Some(top)
        }
        _ => None,
    }
}

fn rescoped_by(order: Order) -> Option<usize> {
    if let Order::On(top, GrantChange::SetModels(_)) = order { Some(top) } else { None }
}
