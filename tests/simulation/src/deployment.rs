//! What all of the control plane's servers have in common: settings, the wall clock, and the store.

use std::time::Duration;

use driver::Settings;
use jiff::{SignedDuration, Timestamp};
use ledger::fixtures::START;
use ledger::{Entry, Event};
use plane::Room;
use store::KnownHead;

use super::disk::Disk;
use super::oracle::Memory;
use super::trace::Seen;
use super::world::{MILLISECOND, Micros, World};

pub(super) struct Deployment {
    /// For the next start.
    pub(super) settings: Settings,
    /// What the next start finds in the store, if not what the last one left.
    pub(super) swap: Option<Swap>,
    pub(super) swaps: u32,
    pub(super) backup: Option<(Disk, Memory)>,
    pub(super) full_until: Micros,
    /// Until then, only the room that is kept for stops is left.
    pub(super) short_of_room_until: Micros,
    /// Whether the store is older than what every server has known.
    is_rolled_back: bool,
    wall_error: SignedDuration,
    /// Grows with each restore.
    history: u64,
    /// The revision of the last start.
    started_at: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Swap {
    /// `haltgate restore`.
    Restore,
    /// Every data folder goes back with the store, so that no server can tell.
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
            short_of_room_until: 0,
            is_rolled_back: false,
            wall_error: SignedDuration::ZERO,
            history: 1,
            started_at: 0,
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
                self.deployment.started_at = entry.header.revision;
                let (old, new) = (self.oracle.lease(), lease_ms * MILLISECOND);
                self.trace.count_if(new < old, Seen::ShorterLease);
                self.trace.count_if((1..new).contains(&old), Seen::LongerLease);
                self.oracle.started(self.is_shared().then_some(self.now), new);
            }
            self.trace.count(match event {
                Event::GateStruckOff { .. } => Seen::GateStruckOff,
                Event::GateLapsed { .. } => Seen::GateLapsed,
                Event::TaskBegun { plan } if plan.action == ledger::TaskAction::Narrow => {
                    Seen::NarrowedInChunks
                }
                Event::TaskBegun { .. } => Seen::WriteInChunks,
                Event::TaskAdvanced { task, .. } if *task < self.deployment.started_at => {
                    Seen::ChunkAfterARestart
                }
                Event::Attended { .. } => Seen::Attended,
                Event::Evicted { .. } => Seen::Evicted,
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
        let nonce = entry.header.write.as_ref().map(|write| write.nonce);
        let step = nonce.and_then(|nonce| self.tools.identify(nonce));
        let attempt = nonce.filter(|_| step.is_none()).map(|nonce| self.operator.identify(nonce));
        self.oracle.follow_approvals(entry, step.as_ref());
        if self.oracle.committed(self.now, entry, attempt) {
            // No replica grants a lease without looking at the store.
            if self.is_shared() {
                self.oracle.handed_over(self.now);
            }
            self.audit_leases();
        }
    }

    pub(super) fn step_wall_clock(&mut self, by: SignedDuration) {
        trace!(self, "store: the wall clock steps by {by:#}");
        self.deployment.wall_error += by;
        self.oracle.wall_stepped(self.now);
        if by.is_negative() {
            self.oracle.limits_went_back();
        }
    }

    pub(super) fn back_up(&mut self) {
        self.deployment.backup = Some((self.disk.clone(), self.oracle.remember()));
    }

    pub(super) fn is_rolled_back(&self) -> bool {
        self.deployment.is_rolled_back
    }

    /// Whether the store has all that was ever committed to its history.
    pub(super) fn is_store_whole(&self) -> bool {
        !self.oracle.is_on_old_copy() && !self.is_rolled_back() && self.deployment.swap.is_none()
    }

    /// Puts the backup under the running servers, if each has acted on something later.
    pub(super) fn roll_back(&mut self) {
        if let Some((disk, memory)) = &self.deployment.backup
            && self.is_store_whole()
            && self.oracle.is_of_this_history(memory)
            && self
                .servers
                .iter()
                .all(|server| server.published > (disk.head().0, disk.position().batches))
        {
            trace!(self, "store: rolled back to {}", disk.head().0);
            (self.disk, self.deployment.is_rolled_back) = (disk.clone(), true);
            self.deployment.swaps += 1;
        }
    }

    pub(super) fn check_append(&mut self, server: usize, entries: &[Entry]) {
        assert!(!self.is_rolled_back(), "server-{server} serves a store that has gone back");
        if self.servers[server].room != Room::Plenty {
            self.trace.count_if(entries.iter().any(Entry::is_stop), Seen::StopStoredInReserve);
            let enrols = |event: &Event| matches!(event, Event::GateEnrolled { .. });
            for entry in entries {
                let is_other_write = entry.header.write.is_some() && !entry.is_stop();
                let is_needless = is_other_write || entry.events().into_iter().any(enrols);
                assert!(!is_needless, "{} took the room of stops", describe(entry));
            }
        }
    }

    pub(super) fn put_backup_back(&mut self, swap: Swap) {
        trace!(self, "store: {swap:?}");
        let (disk, memory) = self.deployment.backup.clone().unwrap();
        (self.disk, self.deployment.swap) = (disk, None);
        self.deployment.swaps += 1;
        self.deployment.is_rolled_back = false;
        self.servers.iter_mut().for_each(|server| server.published = (0, 0));
        if swap == Swap::OldCopy {
            self.servers.iter_mut().for_each(|server| server.known = KnownHead::default());
            return self.oracle.rolled_back(self.now, memory);
        }
        self.trace.count(Seen::Restored);
        self.deployment.history += 1;
        let (mut ledger, history) = (self.disk.load(), self.deployment.history);
        let restored = vec![Event::Restored { history }.into()];
        self.disk.append(&ledger.record(self.deployment.wall(self.now), restored));
        self.disk.snapshot(ledger.take_snapshot());
        self.oracle.limits_restored(|grant| ledger.meter(grant).opened_at);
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
