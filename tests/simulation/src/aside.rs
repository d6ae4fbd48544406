//! What a store writes aside: snapshots and receipts. They reach the disk late, or never.

use std::collections::BTreeMap;

use ledger::Snapshot;
use plane::ReceiptRecord;

use super::trace::Seen;
use super::world::{Event, MILLISECOND, World};

#[derive(Default)]
pub(super) struct Unsaved {
    pub(super) snapshot: Option<Snapshot>,
    pub(super) receipts: BTreeMap<u64, ReceiptRecord>,
}

impl World {
    pub(super) fn plan_saving(&mut self, server: usize) {
        let is_slow = self.fault_plan.is_some() && self.one_in(4);
        let window = if is_slow { self.deployment.lease() } else { MILLISECOND };
        self.plan_within(window, Event::Save(server));
    }

    pub(super) fn save(&mut self, server: usize) {
        if self.now < self.deployment.full_until {
            return self.plan(self.deployment.full_until, Event::Save(server));
        }
        let Unsaved { snapshot, receipts } = std::mem::take(&mut self.servers[server].unsaved);
        if !self.is_rolled_back() {
            self.disk.receipts.extend(receipts);
            if let Some(snapshot) = snapshot {
                self.disk.snapshot(snapshot);
                trace!(self, "store: snapshot at {}", self.disk.snapshot_at().revision);
            }
        }
    }

    pub(super) fn lose_unsaved(&mut self, server: usize) {
        let lost = std::mem::take(&mut self.servers[server].unsaved);
        self.trace.count_if(lost.snapshot.is_some(), Seen::SnapshotLost);
    }
}
