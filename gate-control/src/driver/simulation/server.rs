//! The control plane's process: its clocks and queues, its starts and its ends.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use gate_core::protocol::Instant;
use jiff::{SignedDuration, Timestamp};

use super::disk::Disk;
use super::machine::Trap;
use super::oracle::Memory;
use super::trace::Seen;
use super::world::{MILLISECOND, Micros, World};
use crate::driver::{Directory, Herald, Job, Settings, Traffic};
use crate::ledger::tests::START;
use crate::ledger::{Entry, Event};
use crate::plane::{Now, SessionId};

pub(super) struct Server {
    /// For the next start.
    pub(super) settings: Settings,
    pub(super) is_running: bool,
    pub(super) starts_at: Micros,
    /// What the next start finds in the data folder, if not what the last one left.
    pub(super) swap: Option<Swap>,
    pub(super) backup: Option<(Disk, Memory)>,
    /// The driver wakes no later than this, so that its caller gets control back.
    pub(super) horizon: Micros,
    pub(super) jobs: VecDeque<Job>,
    pub(super) traffic: VecDeque<(SessionId, Traffic)>,
    pub(super) directory: Directory,
    pub(super) herald: Arc<Herald>,
    pub(super) traps: Vec<Trap>,
    pub(super) full_until: Micros,
    uptime_ns: u64,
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

impl Server {
    pub(super) fn new(lease: Micros) -> Self {
        Self {
            settings: Settings::new(Duration::from_micros(lease)),
            is_running: false,
            starts_at: 0,
            swap: None,
            backup: None,
            horizon: 0,
            jobs: VecDeque::new(),
            traffic: VecDeque::new(),
            directory: Directory::default(),
            herald: Arc::default(),
            traps: Vec::new(),
            full_until: 0,
            uptime_ns: 0,
            wall_error: SignedDuration::ZERO,
            history: 1,
        }
    }

    pub(super) fn lease(&self) -> Micros {
        self.settings.lease.as_micros().try_into().unwrap()
    }

    pub(super) fn clocks(&self, now: Micros) -> Now {
        Now { clock: Instant::from_nanos(self.uptime_ns + now * 1000), wall: self.wall(now) }
    }

    pub(super) fn wall(&self, now: Micros) -> Timestamp {
        START + (SignedDuration::from_micros(now.cast_signed()) + self.wall_error)
    }

    pub(super) fn has_input(&self) -> bool {
        !self.jobs.is_empty() || !self.traffic.is_empty()
    }

    /// Drops the job if nothing is listening.
    pub(super) fn submit(&mut self, job: Job) {
        if self.is_running {
            self.jobs.push_back(job);
        }
    }
}

impl World {
    /// Runs the world while there is no control plane. Returns its settings once it is due to start.
    pub(super) fn await_start(&mut self) -> Option<Settings> {
        self.run_until(self.server.starts_at.min(self.server.horizon), |_| false);
        if self.now < self.server.starts_at {
            return None;
        }
        match self.server.swap {
            // A restore waits until every lease has run out.
            Some(Swap::Restore) if self.now < self.oracle.old_leases_end() => {
                self.server.starts_at = self.oracle.old_leases_end();
                return None;
            }
            Some(swap) => self.put_backup_back(swap),
            None => {}
        }
        let lease = self.server.lease();
        trace!(self, "server: starts with a lease of {} ms", lease / MILLISECOND);
        self.trace.count_if(lease < self.oracle.lease(), Seen::ShorterLease);
        self.trace.count_if((1..lease).contains(&self.oracle.lease()), Seen::LongerLease);
        self.oracle.started(lease);
        // The machine may have rebooted, or be another.
        self.server.uptime_ns = self.dice.u64(..1 << 40);
        self.server.is_running = true;
        Some(self.server.settings)
    }

    /// What has been sent is on its way. Everything else that is not on disk is lost.
    pub(super) fn end_process(&mut self) {
        trace!(self, "server: gone");
        self.collect_output();
        self.server.is_running = false;
        self.server.jobs.clear();
        self.server.traffic.clear();
        (self.server.directory, self.server.herald) = Default::default();
        self.oracle.stopped(self.now);
        let (mut downtime, mut lost_power) = (MILLISECOND, false);
        if self.weather.is_some() {
            let longest = self.pick(&[1, 1, 10, 200]) * self.server.lease() / 100;
            (downtime, lost_power) = (self.dice.u64(..longest), self.one_in(4));
        }
        self.server.starts_at = self.now + downtime;
        self.drop_streams(lost_power);
        self.abandon_attempts();
    }

    /// The moment at which an entry becomes durable.
    pub(super) fn commit(&mut self, entry: &Entry) {
        trace!(self, "server: commits {} {}", entry.header.revision, describe(entry));
        self.disk.append(entry);
        for event in entry.events() {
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
        trace!(self, "server: the wall clock steps by {by:#}");
        self.server.wall_error += by;
        self.oracle.wall_stepped(self.now);
    }

    pub(super) fn back_up(&mut self) {
        self.server.backup = Some((self.disk.clone(), self.oracle.remember()));
    }

    fn put_backup_back(&mut self, swap: Swap) {
        trace!(self, "server: {swap:?}");
        let (disk, memory) = self.server.backup.clone().unwrap();
        (self.disk, self.server.swap) = (disk, None);
        if swap == Swap::OldCopy {
            return self.oracle.rolled_back(self.now, memory);
        }
        self.trace.count(Seen::Restored);
        self.server.history += 1;
        let (mut ledger, history) = (self.disk.load(), self.server.history);
        let restored = vec![Event::Restored { history }.into()];
        self.disk.append(&ledger.record(self.server.wall(self.now), restored));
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
