//! Holds grants whose expiry or review has fallen due, ahead of the update that says so.
//!
//! A cell is marked overdue exactly while its deadline here is no later than `wall_ns`. The gate's
//! own wall clock plays no part.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Included};
use std::sync::Arc;

use crate::shared::Shared;
use crate::token_path::{Cell, Restrictions};

#[derive(Debug, Default)]
pub(super) struct Deadlines {
    /// The control plane's wall clock, as its leases have told it.
    wall_ns: u64,
    by_grant: BTreeMap<u64, u64>,
    by_time: BTreeMap<(u64, u64), Arc<Cell>>,
}

impl Deadlines {
    /// Holds what has fallen due by `wall_ns`. Call before the lease that names it takes effect.
    pub(super) fn advance(&mut self, shared: &Shared, wall_ns: u64) {
        if wall_ns > self.wall_ns {
            if shared.atomics.hold_overdue(self.between(self.wall_ns, wall_ns)) {
                shared.wake_waiters();
            }
            self.wall_ns = wall_ns;
        }
    }

    /// Follows a clock that was set back. Call once the lease that names it has replaced the last.
    pub(super) fn rewind(&mut self, shared: &Shared, wall_ns: u64) {
        if wall_ns < self.wall_ns {
            let released = self.between(wall_ns, self.wall_ns);
            let released = released.map(|cell| set_overdue(shared, cell, false)).count();
            if released > 0 {
                shared.wake_waiters();
            }
            self.wall_ns = wall_ns;
        }
    }

    /// Takes the deadline only if it is the earlier, which restricts. Returns whether a hold began.
    pub(super) fn tighten(&mut self, shared: &Shared, cell: &Arc<Cell>, deadline_ns: u64) -> bool {
        let is_earlier = self.by_grant.get(&cell.id).is_none_or(|&known| deadline_ns < known);
        if is_earlier {
            self.set(shared, cell, Some(deadline_ns));
        }
        is_earlier && deadline_ns <= self.wall_ns
    }

    /// May end a hold, so call it only after every restriction of the same update.
    pub(super) fn set(&mut self, shared: &Shared, cell: &Arc<Cell>, deadline_ns: Option<u64>) {
        self.remove(cell.id);
        if let Some(deadline_ns) = deadline_ns {
            self.by_grant.insert(cell.id, deadline_ns);
            self.by_time.insert((deadline_ns, cell.id), Arc::clone(cell));
        }
        set_overdue(shared, cell, deadline_ns.is_some_and(|it| it <= self.wall_ns));
    }

    /// For a grant that has ended for good. Its cell stays as it is.
    pub(super) fn remove(&mut self, grant: u64) {
        if let Some(deadline_ns) = self.by_grant.remove(&grant) {
            self.by_time.remove(&(deadline_ns, grant));
        }
    }

    pub(super) fn grants(&self) -> impl Iterator<Item = u64> {
        self.by_grant.keys().copied()
    }

    /// The cells that are due by `until_ns`, and were not by `after_ns`.
    fn between(&self, after_ns: u64, until_ns: u64) -> impl Iterator<Item = &Cell> {
        let range = (Excluded((after_ns, u64::MAX)), Included((until_ns, u64::MAX)));
        self.by_time.range(range).map(|(_, cell)| &**cell)
    }
}

fn set_overdue(shared: &Shared, cell: &Cell, is_overdue: bool) {
    shared.atomics.set_hold(cell, Restrictions::OVERDUE, is_overdue);
}
