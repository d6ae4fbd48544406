//! Holds grants that have missed a check-in, ahead of the update that says so.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::shared::Shared;
use crate::token_path::{Cell, Restrictions};

/// Those that leases have named, since the last lease that was taken.
#[derive(Debug, Default)]
pub(super) struct MissedCheckIns(BTreeMap<u64, Arc<Cell>>);

impl MissedCheckIns {
    /// Call before the lease that names them takes effect.
    pub(super) fn hold(&mut self, shared: &Shared, overdue: &[u64]) {
        let mut any = false;
        for (cell, _) in overdue.iter().filter_map(|grant| shared.grants.get(grant)) {
            shared.atomics.set_hold(&cell, Restrictions::SILENT, true);
            any |= self.0.insert(cell.id, cell).is_none();
        }
        if any {
            shared.wake_waiters();
        }
    }

    /// Lets the others go. Call once the lease that names these has replaced the last.
    pub(super) fn retain(&mut self, shared: &Shared, overdue: &[u64]) {
        let overdue = BTreeSet::from_iter(overdue);
        let others = self.0.extract_if(.., |grant, _| !overdue.contains(grant));
        let release =
            |(_, cell): (_, Arc<Cell>)| shared.atomics.set_hold(&cell, Restrictions::SILENT, false);
        if others.map(release).count() > 0 {
            shared.wake_waiters();
        }
    }
}
