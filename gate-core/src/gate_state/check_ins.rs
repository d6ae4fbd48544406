//! Holds grants that have missed a check-in, ahead of the update that says so.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use gate_protocol::wire;

use super::grants::{Base, PendingGrant};
use crate::shared::Shared;
use crate::token_path::{Cell, Restrictions};

#[derive(Debug, Default)]
pub(super) struct CheckIns {
    /// The grants that must check in.
    awaited: BTreeSet<u64>,
    /// Those that leases have named, since the last lease that was taken.
    missed: BTreeMap<u64, Arc<Cell>>,
}

impl CheckIns {
    /// Call for each whole update.
    pub(super) fn follow(&mut self, grants: &[PendingGrant], base: Base) {
        if base != Base::Revision {
            self.awaited.clear();
        }
        for PendingGrant { record, .. } in grants {
            match record.checks_in {
                true => self.awaited.insert(record.id),
                false => self.awaited.remove(&record.id),
            };
        }
    }

    /// Call before that lease takes effect.
    pub(super) fn hold(&mut self, shared: &Shared, lease: &wire::Lease) {
        let unnamed = self.awaited.iter().take_while(|_| lease.all_overdue);
        let mut any = false;
        for (cell, _) in lease.overdue.iter().chain(unnamed).filter_map(|id| shared.grants.get(id))
        {
            shared.atomics.set_hold(&cell, Restrictions::SILENT, true);
            any |= self.missed.insert(cell.id, cell).is_none();
        }
        if any {
            shared.wake_waiters();
        }
    }

    /// Lets the others go. Call once that lease has replaced the last.
    pub(super) fn retain(&mut self, shared: &Shared, lease: &wire::Lease) {
        let named = BTreeSet::from_iter(&lease.overdue);
        let is_overdue = |grant: &u64| {
            named.contains(grant) || (lease.all_overdue && self.awaited.contains(grant))
        };
        let others = self.missed.extract_if(.., |grant, _| !is_overdue(grant));
        let release =
            |(_, cell): (_, Arc<Cell>)| shared.atomics.set_hold(&cell, Restrictions::SILENT, false);
        if others.map(release).count() > 0 {
            shared.wake_waiters();
        }
    }
}
