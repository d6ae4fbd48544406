//! What all of the control plane's servers have in common: settings, the wall clock, and the store.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};

use super::disk::Disk;
use super::oracle::Memory;
use super::trace::Seen;
use super::world::{MILLISECOND, Micros, World};
use crate::driver::Settings;
use crate::ledger::tests::START;
use crate::ledger::{Entry, Event};

pub(super) struct Deployment {
    /// For the next start.
    pub(super) settings: Settings,
    /// What the next start finds in the store, if not what the last one left.
    pub(super) swap: Option<Swap>,
    pub(super) swaps: u32,
    pub(super) backup: Option<(Disk, Memory)>,
    pub(super) full_until: Micros,
    wall_error: SignedDuration,
    /// Grows with each restore.
    history: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Swap {
    /// `haltgate restore`.
    Restore,
    /// The backup is copied over the store, as it never should be.
    OldCopy,
}

impl Deployment {
    pub(super) fn new(lease: Micros) -> Self {
        Self {
            settings: Settings::new(Duration::from_micros(lease)),
            swap: None,
            swaps: 0,
            backup: None,
            full_until: 0,
            wall_error: SignedDuration::ZERO,
            history: 1,
        }
    }

    pub(super) fn lease(&self) -> Micros {
        self.settings.lease.as_micros().try_into().unwrap()
    }

    pub(super) fn wall(&self, now: Micros) -> Timestamp {
        START + (SignedDuration::from_micros(now.cast_signed()) + self.wall_error)
    }
}

impl World {
    /// The moment at which an entry becomes durable.
    pub(super) fn commit(&mut self, entry: &Entry) {
        trace!(self, "store: commits {} {}", entry.header.revision, describe(entry));
        self.disk.append(entry);
        for event in entry.events() {
            if let Event::Started { lease_ms } = event {
                let (old, new) = (self.oracle.lease(), lease_ms * MILLISECOND);
                self.trace.count_if(new < old, Seen::ShorterLease);
                self.trace.count_if((1..new).contains(&old), Seen::LongerLease);
                self.oracle.started(self.is_shared().then_some(self.now), new);
            }
            self.trace.count(match event {
                Event::GateStruckOff { .. } => Seen::GateStruckOff,
                Event::GateLost { .. } => Seen::GateLost,
                Event::GateForgotten { .. } => Seen::GateForgotten,
                Event::GateClosed { .. } => Seen::GateSaidGoodbye,
                Event::GateEnrolled { gate, .. } if self.oracle.was_lost(*gate) => {
                    Seen::GateCameBack
                }
                Event::Archived { .. } if self.gates.values().any(|it| it.stream.is_none()) => {
                    Seen::ArchivedWhileAway
                }
                _ => continue,
            });
        }
        let attempt = entry.header.write.as_ref().map(|write| self.operator.identify(write.nonce));
        if self.oracle.committed(self.now, entry, attempt) {
            self.audit_leases();
        }
    }

    pub(super) fn step_wall_clock(&mut self, by: SignedDuration) {
        trace!(self, "store: the wall clock steps by {by:#}");
        self.deployment.wall_error += by;
        self.oracle.wall_stepped(self.now);
    }

    pub(super) fn back_up(&mut self) {
        self.deployment.backup = Some((self.disk.clone(), self.oracle.remember()));
    }

    pub(super) fn put_backup_back(&mut self, swap: Swap) {
        trace!(self, "store: {swap:?}");
        let (disk, memory) = self.deployment.backup.clone().unwrap();
        (self.disk, self.deployment.swap) = (disk, None);
        self.deployment.swaps += 1;
        if swap == Swap::OldCopy {
            return self.oracle.rolled_back(self.now, memory);
        }
        self.trace.count(Seen::Restored);
        self.deployment.history += 1;
        let (mut ledger, history) =
            (self.disk.load_until(self.disk.head().0), self.deployment.history);
        let restored = vec![Event::Restored { history }.into()];
        self.disk.append(&ledger.record(self.deployment.wall(self.now), restored));
        self.disk.snapshot(ledger.take_dirty_rows());
        self.oracle.restored(self.now, memory);
        self.audit_leases();
    }
}

fn describe(entry: &Entry) -> String {
    let describe = |event: &Event| match event {
        Event::Created { grant, .. } => format!("Created {grant:?}"),
        Event::Rotated { grant, .. } => format!("Rotated {grant:?}"),
        other => format!("{other:?}"),
    };
    Vec::from_iter(entry.events().into_iter().map(describe)).join(", ")
}
