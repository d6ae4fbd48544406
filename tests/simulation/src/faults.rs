//! What goes wrong, and when. Each seed allows its own few kinds, so that none drowns the others.

use std::time::Duration;

use driver::Job;
use gate_core::LinkError;
use jiff::SignedDuration;
use ledger::Bounds;
use plane::FeedLimits;

use super::deployment::Swap;
use super::gate::{FAST, SLOW, TRUE};
use super::injection::{Injection, PlannedInjection, Site};
use super::network::{DOWN, UP};
use super::oracle::{GrantChange, Order, SPARE};
use super::trace::Seen;
use super::world::{Event, MILLISECOND, Micros, SECOND, World};

pub(super) const LEASES: [Micros; 4] =
    [200 * MILLISECOND, 500 * MILLISECOND, 500 * MILLISECOND, 1200 * MILLISECOND];

const MOST_GATES: usize = 5;

pub(super) struct FaultPlan {
    faults: Vec<Fault>,
    /// The longest time from one to the next.
    longest_gap: Micros,
}

macro_rules! faults {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub(super) enum Fault {
            $($(#[$doc])* $name,)*
        }

        impl Fault {
            pub(super) const ALL: &[Self] = &[$(Self::$name,)*];
        }
    };
}

faults! {
    DelayUp,
    DelayDown,
    BlockUp,
    BlockDown,
    SwallowUp,
    SwallowDown,
    Partition,
    Reset,
    DropMessage,
    SlowReader,
    FreezeGate,
    /// The engine goes on checking.
    FreezeLink,
    KillGate,
    CloseGate,
    /// Another process starts with a gate's identity.
    CloneGate,
    /// A gate is cut off with a whole lease in hand, and a stop or a budget follows at once.
    CutAfterRenewal,
    Crash,
    Stall,
    StoreError,
    FullDisk,
    ShortOfRoom,
    Shutdown,
    ChangeLease,
    StepWallClock,
    Restore,
    OldCopy,
    RollBack,
    /// The rest need several servers.
    CutOff,
    LoseQuorum,
    LosePeerEvents,
}

impl World {
    /// Starts gates, engines and an operator, and lets faults strike them.
    pub(super) fn start_faults(&mut self) {
        let share = self.pick(&[2, 3, 6]);
        let faults = Vec::from_iter(Fault::ALL.iter().copied().filter(|_| self.one_in(share)));
        let longest_gap = self.pick(&[1, 2, 4]) * self.deployment.lease();
        if self.one_in(2) {
            let linger_per_gate = Duration::from_micros(self.pick(&[0, 1000]));
            let tombstones = self.pick(&[0, 1, 100]);
            let [grants_per_part, window] = [3, 4].map(|most| 1 + self.index(most));
            self.deployment.settings.feed_limits = FeedLimits {
                grants_per_part,
                window,
                sync_grants_per_step: 1,
                linger_per_gate,
                tombstones,
            };
        }
        let (chunk, kept_ended) = (self.pick(&[1, 1, 2, 256]), self.pick(&[0, 1, 100]));
        self.deployment.settings.bounds =
            Bounds { chunk, kept_ended, kept_lost: self.pick(&[0, 0, 1, 100]) };
        self.deployment.settings.snapshot_after = self.pick(&[3, 16, 256]);
        self.deployment.settings.small_fleet = self.pick(&[0, 16]);
        trace!(self, "{faults:?}, with {:?}", self.deployment.settings);
        self.fault_plan = Some(FaultPlan { faults, longest_gap });

        for grant in 0..SPARE {
            let order = Order::On(grant, self.random_creation());
            self.give(order);
        }
        for _ in 0..self.pick(&[0, 0, 2, 5]) {
            let order = Order::On(self.index(SPARE), self.random_limit());
            self.give(order);
        }
        self.plan_within(SECOND, Event::Agents);
        if self.one_in(3) {
            self.plan_within(SECOND, Event::Tools);
        }
        (0..self.rng.u8(1..=3)).for_each(|_| self.start_engine());
        self.plan_within(self.deployment.lease(), Event::Operator);
        self.plan_within(longest_gap, Event::Fault);
    }

    /// No new fault strikes, and those in force are lifted. Streams that they broke stay broken.
    pub(super) fn end_faults(&mut self) {
        trace!(self, "the faults end");
        self.fault_plan = None;
        for server in &mut self.servers {
            (server.injections, server.cut_off_until, server.drops_peer_events_until) =
                Default::default();
        }
        (self.deployment.full_until, self.deployment.short_of_room_until) = (0, 0);
        if !self.is_store_whole() {
            self.swap_store(Swap::Restore);
        }
        // Clones may have spoilt each other's accounts.
        for number in Vec::from_iter(self.gates.keys().copied()) {
            if self.oracle.is_clone(number) {
                self.apply_fault(Fault::KillGate, number, 0);
            }
        }
        for number in Vec::from_iter(self.gates.keys().copied()) {
            let gate = self.gate(number);
            (gate.routes, gate.cut_after_next_lease, gate.link_frozen_until) = Default::default();
            // A timer any later than this can make it leave a healthy replica.
            gate.link_delay = gate.link_delay.min(LEASES[0] / 4);
            // Its queue cannot be given its room back.
            if gate.stream.is_some_and(|stream| self.streams[&stream].is_clogged) {
                self.apply_fault(Fault::Reset, number, 0);
            }
            self.wake_link(number, self.now);
        }
    }

    pub(super) fn apply_random_fault(&mut self) {
        let Some(FaultPlan { faults, longest_gap }) = &self.fault_plan else { return };
        let (longest_gap, fault) = (*longest_gap, self.rng.choice(faults).copied());
        if let Some(fault) = fault {
            let (gate, lease) = (self.any_gate(), self.deployment.lease());
            let most = self.pick(&[lease / 2, 2 * lease, 2 * lease, 7 * lease]);
            let time = self.rng.u64(..most);
            trace!(self, "FAULT {fault:?} (gate-{gate}, {} ms)", time / MILLISECOND);
            self.trace.count(Seen::Fault(fault));
            self.apply_fault(fault, gate, time);
        }
        if self.one_in(4) && self.is_store_whole() {
            trace!(self, "store: backed up");
            self.back_up();
        }
        self.plan_within(longest_gap, Event::Fault);
    }

    /// Not every fault has a use for a gate or a time.
    pub(super) fn apply_fault(&mut self, fault: Fault, number: usize, time: Micros) {
        let (until, lease) = (self.now + time, self.deployment.lease());
        let server = self.any_server();
        let gate = self.gates.get_mut(&number).unwrap();
        match fault {
            Fault::DelayUp | Fault::DelayDown => {
                let route = &mut gate.routes[if fault == Fault::DelayUp { UP } else { DOWN }];
                (route.delay, route.delayed_until) = (time.min(2 * lease), until + 2 * lease);
            }
            Fault::BlockUp => gate.routes[UP].blocked_until = until,
            Fault::BlockDown => gate.routes[DOWN].blocked_until = until,
            Fault::SwallowUp => gate.routes[UP].swallows_until = until,
            Fault::SwallowDown => gate.routes[DOWN].swallows_until = until,
            Fault::Partition => gate.routes.iter_mut().for_each(|it| it.swallows_until = until),
            Fault::Reset => self.hang_up(number, LinkError::Unreachable("reset".to_owned())),
            Fault::DropMessage => gate.routes[DOWN].drops_next = true,
            Fault::SlowReader => {
                let room = self.index(2);
                self.clog(number, room);
            }
            Fault::FreezeGate => {
                (gate.engine_frozen_until, gate.link_frozen_until) = (until, until + 1);
            }
            Fault::FreezeLink => gate.link_frozen_until = until,
            Fault::KillGate => {
                self.kill_gate(number);
                self.start_engine();
            }
            Fault::CloseGate => {
                self.close_gate(number);
                self.start_engine();
            }
            Fault::CloneGate => {
                // Cut off, it cannot hear that its stream has been replaced.
                gate.cut_after_next_lease |= time < lease;
                if self.gates.len() < MOST_GATES {
                    let clone = self.clone_gate(number);
                    self.plan_within(lease / 4, Event::Engine(clone));
                }
            }
            Fault::CutAfterRenewal => gate.cut_after_next_lease = true,
            Fault::Crash => self.plan_injection(server, Injection::Crash),
            Fault::Stall => self.plan_injection(server, Injection::Stall(time)),
            Fault::StoreError => self.plan_injection(server, Injection::Error),
            Fault::FullDisk => self.deployment.full_until = until,
            Fault::ShortOfRoom => self.deployment.short_of_room_until = until,
            Fault::RollBack => self.roll_back(),
            Fault::Shutdown => self.servers[server].submit(Job::Stop),
            Fault::CutOff => self.servers[server].cut_off_until = until,
            Fault::LoseQuorum => self.servers.iter_mut().for_each(|it| it.cut_off_until = until),
            Fault::LosePeerEvents => self.servers[server].drops_peer_events_until = until,
            Fault::ChangeLease => {
                let lease = self.pick(&LEASES);
                self.restart(server, lease);
            }
            Fault::StepWallClock => {
                // The last is long enough for lost gates to be forgotten.
                let seconds = self.pick(&[-3600, -1, 1, 3600, 8 * 24 * 3600]);
                self.step_wall_clock(SignedDuration::from_secs(seconds));
            }
            Fault::OldCopy if !self.oracle.is_on_old_copy() && !self.is_rolled_back() => {
                self.swap_store(Swap::OldCopy)
            }
            Fault::Restore | Fault::OldCopy => self.swap_store(Swap::Restore),
        }
    }

    pub(super) fn cut_off_after_renewal(&mut self, number: usize) {
        trace!(self, "gate-{number} is cut off after its renewal");
        self.apply_fault(Fault::Partition, number, 2 * self.deployment.lease());
        let grant = self.gate(number).requests.last().map_or(0, |request| request.holder.grant);
        let change =
            if self.one_in(2) { GrantChange::Pause } else { self.random_tight_budget(grant) };
        self.give(Order::On(grant, change));
        if self.one_in(3) {
            let server = self.any_server();
            self.restart(server, LEASES[0]);
        }
    }

    /// Kills a server when it is next idle, and starts it with this lease.
    pub(super) fn restart(&mut self, server: usize, lease: Micros) {
        self.deployment.settings.lease = Duration::from_micros(lease);
        let server = &mut self.servers[server];
        if server.is_running {
            server.injections.insert(
                0,
                PlannedInjection { site: Site::Idle, skips: 0, injection: Injection::Crash },
            );
        }
    }

    pub(super) fn swap_store(&mut self, swap: Swap) {
        let Some((_, memory)) = &self.deployment.backup else { return };
        // A copy from before a restore has an older history, which every gate that knows of the
        // restore refuses without reading it.
        if swap == Swap::Restore || self.oracle.is_of_this_history(memory) {
            self.deployment.swap = Some(swap);
            (0..self.servers.len())
                .for_each(|server| self.restart(server, self.deployment.lease()));
        }
    }

    fn plan_injection(&mut self, server: usize, injection: Injection) {
        let fits = |site: &Site| site.can_fail() || !matches!(injection, Injection::Error);
        let site = self.pick(&Vec::from_iter(Site::ALL.into_iter().filter(fits)));
        let skips = self.rng.u32(..if site == Site::Clock { 40 } else { 2 });
        self.servers[server].injections.push(PlannedInjection { site, skips, injection });
    }

    fn start_engine(&mut self) {
        let rate = self.pick(&[SLOW, SLOW, TRUE, FAST]);
        let observes = self.one_in(12);
        let number = if observes { self.start_observer(rate) } else { self.start_gate(rate) };
        self.gate(number).is_of_first_release = !observes && self.one_in(6);
        // As a share of the shortest lease, which the gate must still be able to keep.
        self.gate(number).link_delay = self.rng.u64(LEASES[0] / 8..LEASES[0] / 3);
        self.plan_within(self.deployment.lease() / 4, Event::Engine(number));
    }
}
