//! One of the control plane's processes: its clock and queues, its starts and its ends.

use std::collections::VecDeque;
use std::sync::Arc;

use driver::{Directory, Job, Renewals, Settings, Traffic};
use gate_core::protocol::Instant;
use plane::{Now, Room, SessionId};
use store::{KnownHead, PeerEvent};

use super::aside::Unsaved;
use super::deployment::Swap;
use super::injection::PlannedInjection;
use super::sharing::PassedHolds;
use super::world::{MILLISECOND, Micros, World};

#[derive(Default)]
pub(super) struct Server {
    pub(super) is_running: bool,
    pub(super) wakes_at: Micros,
    pub(super) wakes_for_input: bool,
    pub(super) jobs: VecDeque<Job>,
    pub(super) traffic: VecDeque<(SessionId, Traffic)>,
    pub(super) peer_events: VecDeque<PeerEvent>,
    pub(super) directory: Directory,
    pub(super) renewals: Arc<Renewals>,
    pub(super) passed_holds: Arc<PassedHolds>,
    pub(super) unsaved: Unsaved,
    /// Its file, which outlives the process.
    pub(super) known: KnownHead,
    /// What the store last told it.
    pub(super) room: Room,
    pub(super) injections: Vec<PlannedInjection>,
    /// The last revision that the store has shown it.
    pub(super) head: u64,
    pub(super) batches: u64,
    /// The last that it has acted on, in this process or an earlier one.
    pub(super) published: (u64, u64),
    /// From a shared store.
    pub(super) cut_off_until: Micros,
    pub(super) drops_peer_events_until: Micros,
    pub(super) orderly_stops: u32,
    uptime_ns: u64,
}

impl Server {
    pub(super) fn is_awake(&self, now: Micros) -> bool {
        let has_input =
            !(self.jobs.is_empty() && self.traffic.is_empty() && self.peer_events.is_empty());
        self.wakes_at <= now || (self.wakes_for_input && has_input)
    }

    /// Drops the job if nothing is listening.
    pub(super) fn submit(&mut self, job: Job) {
        if self.is_running {
            self.jobs.push_back(job);
        }
    }
}

impl World {
    pub(super) fn show_position(&mut self, number: usize) {
        let (server, position) = (&mut self.servers[number], self.disk.position());
        (server.head, server.batches) = (position.head.0, position.batches);
    }

    pub(super) fn clocks(&self, number: usize, at: Micros) -> Now {
        let clock = Instant::from_nanos(self.servers[number].uptime_ns + at * 1000);
        Now { clock, wall: self.deployment.wall(at) }
    }

    /// The settings to start with, or how long to wait before asking again.
    pub(super) fn start_process(&mut self, number: usize) -> Result<Settings, Micros> {
        match self.deployment.swap {
            Some(_) if self.servers.iter().any(|server| server.is_running) => {
                return Err(MILLISECOND);
            }
            // A restore waits until every lease has run out.
            Some(Swap::Restore) if self.now < self.oracle.old_leases_end() => {
                return Err(self.oracle.old_leases_end() - self.now);
            }
            Some(swap) => self.put_backup_back(swap),
            None => {}
        }
        let lease_ms = self.deployment.lease() / MILLISECOND;
        trace!(self, "server-{number}: starts with a lease of {lease_ms} ms");
        let directory = Directory::new(self.is_shared());
        let server = &mut self.servers[number];
        // The machine may have rebooted, or be another.
        server.uptime_ns = self.rng.u64(..1 << 40);
        (server.is_running, server.directory) = (true, directory);
        Ok(self.deployment.settings)
    }

    /// What has been sent is on its way. Everything else that is not in the store is lost.
    /// Returns how long it stays down.
    pub(super) fn end_process(&mut self, number: usize) -> Micros {
        trace!(self, "server-{number}: gone");
        self.collect_output();
        let server = &mut self.servers[number];
        (server.is_running, server.jobs, server.traffic, server.peer_events) = Default::default();
        (server.directory, server.renewals) = Default::default();
        self.lose_unsaved(number);
        self.oracle.handed_over(self.now);
        self.oracle.stopped(self.now);
        let (mut downtime, mut lost_power) = (MILLISECOND, false);
        if self.fault_plan.is_some() {
            let longest = self.pick(&[1, 1, 10, 200]) * self.deployment.lease() / 100;
            (downtime, lost_power) = (self.rng.u64(..longest), self.one_in(4));
        }
        self.drop_streams(number, lost_power);
        self.abandon_attempts(number);
        self.tools.abandon(number);
        downtime
    }
}
