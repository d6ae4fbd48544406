//! Everything outside the driver, and the schedule that moves it through time.

use std::collections::BTreeMap;

use fastrand::Rng;
use gate_core::protocol::wire;
use ledger::Commit;
use store::{PeerEvent, Position};

use super::deployment::Deployment;
use super::disk::Disk;
use super::faults::FaultPlan;
use super::gate::Gate;
use super::network::{Downward, Stream};
use super::operator::Operator;
use super::oracle::Oracle;
use super::process::Server;
use super::tools::Tools;
use super::trace::Trace;

/// True time, which is also the rate of the control plane's clock.
pub(super) type Micros = u64;
pub(super) const MILLISECOND: Micros = 1000;
pub(super) const SECOND: Micros = 1000 * MILLISECOND;

pub(super) struct World {
    pub(super) now: Micros,
    /// The only source of chance.
    pub(super) rng: Rng,
    /// Events of one instant happen in the order in which they were planned.
    schedule: BTreeMap<(Micros, u64), Event>,
    planned: u64,
    pub(super) deployment: Deployment,
    pub(super) servers: Vec<Server>,
    pub(super) disk: Disk,
    pub(super) streams: BTreeMap<u64, Stream>,
    pub(super) dialled: u64,
    /// The gates that are running, by number. No number is used twice.
    pub(super) gates: BTreeMap<usize, Gate>,
    pub(super) gates_started: usize,
    pub(super) operator: Operator,
    pub(super) tools: Tools,
    /// Absent while nothing happens at random.
    pub(super) fault_plan: Option<FaultPlan>,
    pub(super) oracle: Oracle,
    pub(super) trace: Trace,
}

pub(super) enum Event {
    /// `None` ends the stream.
    Up(u64, Option<wire::Up>),
    Down(u64, Downward),
    FromPeer(usize, PeerEvent),
    HoldFromPeer(usize, wire::Hold),
    /// That operation has been waiting for its commit.
    Spread(usize, u64),
    /// An append that reaches the store after its call has failed, and how many swaps came before.
    LateAppend(Position, Box<Commit>, u32),
    Save(usize),
    Link(usize),
    Engine(usize),
    Attempt(usize),
    Operator,
    Agents,
    Tools,
    Fault,
}

impl World {
    pub(super) fn new(seed: u64, lease: Micros, servers: usize, trace: Trace) -> Self {
        Self {
            now: 0,
            rng: Rng::with_seed(seed),
            schedule: BTreeMap::new(),
            planned: 0,
            deployment: Deployment::new(lease),
            servers: (0..servers).map(|_| Server::default()).collect(),
            disk: Disk::founded(),
            streams: BTreeMap::new(),
            dialled: 0,
            gates: BTreeMap::new(),
            gates_started: 0,
            operator: Operator::default(),
            tools: Tools::default(),
            fault_plan: None,
            oracle: Oracle::new(),
            trace,
        }
    }

    pub(super) fn plan(&mut self, at: Micros, event: Event) {
        self.planned += 1;
        self.schedule.insert((at, self.planned), event);
    }

    /// Plans an event for some time within `window` from now.
    pub(super) fn plan_within(&mut self, window: Micros, event: Event) {
        let at = self.now + self.rng.u64(..=window);
        self.plan(at, event);
    }

    /// Returns which server should run next, or `None` at `end`.
    pub(super) fn run_until_a_server_wakes(&mut self, end: Micros) -> Option<usize> {
        self.collect_output();
        loop {
            if let Some(number) = self.servers.iter().position(|it| it.is_awake(self.now)) {
                return Some(number);
            }
            let until = self.servers.iter().map(|server| server.wakes_at).fold(end, Micros::min);
            let Some(next) = self.schedule.first_entry().filter(|next| next.key().0 <= until)
            else {
                if self.now == end {
                    return None;
                }
                self.now = until;
                continue;
            };
            let ((at, _), event) = next.remove_entry();
            self.now = at;
            match event {
                Event::Up(stream, message) => self.arrive_up(stream, message),
                Event::Down(stream, message) => self.arrive_down(stream, message),
                Event::FromPeer(server, event) => self.arrive_peer_event(server, event),
                Event::HoldFromPeer(server, hold) => self.arrive_peer_hold(server, hold),
                Event::Spread(server, operation) => self.spread(server, operation),
                Event::LateAppend(at, commit, swaps) => self.land_late_append(at, &commit, swaps),
                Event::Save(server) => self.save(server),
                Event::Link(gate) => self.run_link_timer(gate),
                Event::Engine(gate) => self.run_engine(gate),
                Event::Attempt(order) => self.attempt(order),
                Event::Operator => self.run_operator(),
                Event::Agents => self.run_agents(),
                Event::Tools => self.run_tools(),
                Event::Fault => self.apply_random_fault(),
            }
        }
    }

    /// Takes what the driver has sent and answered, before any time passes.
    pub(super) fn collect_output(&mut self) {
        self.collect_downlinks();
        self.collect_answers();
        self.collect_claims();
    }

    pub(super) fn one_in(&mut self, times: u32) -> bool {
        self.rng.u32(..times) == 0
    }

    pub(super) fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.index(choices.len())]
    }

    /// Drawn as a `u32`, so that a seed means the same on every platform.
    pub(super) fn index(&mut self, length: usize) -> usize {
        self.rng.u32(..u32::try_from(length).unwrap()) as usize
    }

    pub(super) fn any_server(&mut self) -> usize {
        self.index(self.servers.len())
    }

    pub(super) fn any_gate(&mut self) -> usize {
        let index = self.index(self.gates.len());
        *self.gates.keys().nth(index).unwrap()
    }

    pub(super) fn gate(&mut self, number: usize) -> &mut Gate {
        self.gates.get_mut(&number).unwrap()
    }
}
