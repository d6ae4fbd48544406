//! Stops that were pushed ahead of their commit.
//!
//! A hold outlives its stream and the lease. Only an update that names its operation ends it, and
//! only after all else in that update has been applied.

use std::collections::BTreeMap;
use std::sync::Arc;

use gate_protocol::{MAX_HOLDS, wire};

use crate::shared::Shared;
use crate::token_path::{Cell, Restrictions};

/// By operation.
#[derive(Debug, Default)]
pub(super) struct Holds(BTreeMap<u64, Target>);

#[derive(Debug)]
enum Target {
    Fleet,
    Grant(Arc<Cell>),
}

impl Holds {
    /// Returns false if there was no room for it. A repeat, or an unknown grant, needs none.
    pub(super) fn begin(&mut self, shared: &Shared, hold: wire::Hold) -> bool {
        let wire::Hold { operation, grant } = hold;
        if self.0.contains_key(&operation) {
            return true;
        }
        let target = match grant.map(|id| shared.grants.get(&id)) {
            Some(Some((cell, _))) => Target::Grant(cell),
            Some(None) => return true,
            None => Target::Fleet,
        };
        if self.0.len() >= MAX_HOLDS {
            return false;
        }
        target.set_stopping(shared, true);
        self.0.insert(operation, target);
        shared.wake_waiters();
        true
    }

    /// Returns whether any hold has ended.
    pub(super) fn settle(&mut self, shared: &Shared, operations: &[u64]) -> bool {
        let before = self.0.len();
        for operation in operations {
            if let Some(target) = self.0.remove(operation)
                && !self.0.values().any(|other| other.is(&target))
            {
                target.set_stopping(shared, false);
            }
        }
        self.0.len() < before
    }

    pub(super) fn operations(&self) -> Vec<u64> {
        self.0.keys().copied().collect()
    }
}

impl Target {
    fn set_stopping(&self, shared: &Shared, stopping: bool) {
        match self {
            Self::Fleet => shared.atomics.set_fleet_stopping(stopping),
            Self::Grant(cell) => shared.atomics.set_hold(cell, Restrictions::STOPPING, stopping),
        }
    }

    fn is(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Fleet, Self::Fleet) => true,
            (Self::Grant(one), Self::Grant(other)) => Arc::ptr_eq(one, other),
            _ => false,
        }
    }
}
