//! One engine's process: a real gate on a clock of its own, and the link's loop around it.

use std::collections::VecDeque;
use std::time::Duration;

use gate_core::protocol::wire::{self, down, up};
use gate_core::protocol::{GateAt, GateState, Instant};
use gate_core::{LinkError, Permit};

use super::engine::Request;
use super::network::{Downward, Route, describe_down};
use super::trace::Seen;
use super::world::{Event, MILLISECOND, Micros, World};

/// Nanoseconds on a gate's clock in a true microsecond. The slowest is at the guarantee's limit.
pub(super) const SLOW: u64 = 990;
pub(super) const TRUE: u64 = 1000;
pub(super) const FAST: u64 = 1010;

pub(super) struct Gate {
    pub(super) state: GateState,
    secret: [u8; 16],
    dials: u64,
    rate: u64,
    uptime_ns: u64,
    /// It is sent no deadlines and no holds in its leases, and names no models.
    pub(super) is_of_first_release: bool,
    pub(super) routes: [Route; 2],
    pub(super) stream: Option<u64>,
    pub(super) inbox: VecDeque<Downward>,
    dials_at: Micros,
    rings_at: Micros,
    is_mid_update: bool,
    /// The server that last renewed its lease.
    leased_by: Option<usize>,
    /// The link's timer fires no more often than this, as on a busy machine.
    pub(super) link_delay: Micros,
    pub(super) link_frozen_until: Micros,
    pub(super) engine_frozen_until: Micros,
    /// Whether its next lease triggers [`World::cut_off_after_renewal`].
    pub(super) cut_after_next_lease: bool,
    /// The oracle's state that it has been told in full.
    pub(super) knows: usize,
    pub(super) requests: Vec<Request>,
    pub(super) has_observer_token: bool,
    /// The requests that it admitted as an observer.
    pub(super) observed: VecDeque<Permit>,
}

impl Gate {
    pub(super) fn at(&self, now: Micros) -> GateAt {
        self.state.at(self.clock(now))
    }

    /// The first true instant without a lease, if it has one now.
    pub(super) fn lease_end(&self, now: Micros) -> Option<Micros> {
        let remaining = self.at(now).status().lease_remaining;
        (!remaining.is_zero()).then(|| now + self.true_time(remaining))
    }

    fn clock(&self, now: Micros) -> Instant {
        Instant::from_nanos(self.uptime_ns + now * self.rate)
    }

    fn true_time(&self, by_own_clock: Duration) -> Micros {
        u64::try_from(by_own_clock.as_nanos()).unwrap().div_ceil(self.rate)
    }
}

impl World {
    pub(super) fn start_gate(&mut self, rate: u64) -> usize {
        let secret = self.rng.u128(..).to_be_bytes();
        self.start_gate_as(secret, rate, false)
    }

    pub(super) fn start_observer(&mut self, rate: u64) -> usize {
        let secret = self.rng.u128(..).to_be_bytes();
        self.start_gate_as(secret, rate, true)
    }

    /// A copy of the gate as it started, which may have dialled as often since. It has no lease.
    pub(super) fn clone_gate(&mut self, original: usize) -> usize {
        let Gate { secret, dials, rate, link_delay, has_observer_token, .. } = *self.gate(original);
        let (number, now) = (self.start_gate_as(secret, rate, has_observer_token), self.now);
        trace!(self, "gate-{number} is a clone of gate-{original}");
        self.oracle.cloned(original, number);
        let dials = dials.saturating_sub(self.rng.u64(..3));
        let clone = self.gate(number);
        (clone.dials, clone.link_delay) = (dials, link_delay);
        for _ in 0..dials {
            clone.state.handle_connected(clone.clock(now));
            clone.state.handle_disconnected(LinkError::Silent);
        }
        number
    }

    fn start_gate_as(&mut self, secret: [u8; 16], rate: u64, observes: bool) -> usize {
        let (number, uptime_ns) = (self.gates_started, self.rng.u64(..1 << 50));
        self.gates_started += 1;
        trace!(self, "gate-{number} starts, with a clock that counts {rate} ns in a microsecond");
        let started = Instant::from_nanos(uptime_ns + self.now * rate);
        let state = GateState::simulated(&format!("gate-{number}"), secret, started).unwrap();
        let gate = Gate {
            state: state.with_replicas(self.servers.len()).observing(observes),
            secret,
            dials: 0,
            rate,
            uptime_ns,
            is_of_first_release: false,
            routes: Default::default(),
            stream: None,
            inbox: VecDeque::new(),
            dials_at: self.now,
            rings_at: Micros::MAX,
            is_mid_update: false,
            leased_by: None,
            link_delay: 0,
            link_frozen_until: 0,
            engine_frozen_until: 0,
            cut_after_next_lease: false,
            knows: 0,
            requests: Vec::new(),
            has_observer_token: observes,
            observed: VecDeque::new(),
        };
        self.gates.insert(number, gate);
        self.wake_link(number, self.now);
        number
    }

    pub(super) fn kill_gate(&mut self, number: usize) {
        trace!(self, "gate-{number} is gone");
        self.hang_up(number, LinkError::Failed);
        self.gates.remove(&number);
    }

    pub(super) fn close_gate(&mut self, number: usize) {
        let now = self.now;
        let gate = self.gate(number);
        gate.state.handle_close(gate.clock(now));
        self.flush(number);
        for request in 0..self.gate(number).requests.len() {
            assert!(self.check(number, request).is_final(), "gate-{number} closed, and goes on");
        }
        self.kill_gate(number);
    }

    pub(super) fn hang_up(&mut self, number: usize, cause: LinkError) {
        // As often as not, it is slower to dial again than the real link.
        let most = self.deployment.lease() / if self.one_in(2) { 2 } else { 50 };
        let dials_at = self.now + self.rng.u64(MILLISECOND..=most);
        let Some(stream) = self.gate(number).stream.take() else { return };
        trace!(self, "gate-{number} loses stream {stream}: {cause:?}");
        if cause == LinkError::Cloned {
            assert!(self.oracle.is_clone(number), "gate-{number} was taken for a clone");
            self.trace.count(Seen::CloneTookANewIdentity);
        }
        self.send_up(stream, None);
        let gate = self.gate(number);
        gate.inbox.clear();
        gate.state.handle_disconnected(cause);
        (gate.dials_at, gate.is_mid_update) = (dials_at, false);
        self.wake_link(number, dials_at);
    }

    pub(super) fn wake_link(&mut self, number: usize, at: Micros) {
        let gate = self.gate(number);
        if at < gate.rings_at {
            gate.rings_at = at;
            self.plan(at, Event::Link(number));
        }
    }

    pub(super) fn run_link_timer(&mut self, number: usize) {
        if let Some(gate) = self.gates.get_mut(&number).filter(|gate| gate.rings_at == self.now) {
            gate.rings_at = Micros::MAX;
            self.run_link(number);
        }
    }

    pub(super) fn run_link(&mut self, number: usize) {
        let now = self.now;
        let Gate { link_frozen_until, stream, dials_at, .. } = *self.gate(number);
        if now < link_frozen_until {
            return self.wake_link(number, link_frozen_until);
        }
        if stream.is_none() && now >= dials_at {
            let stream = self.open_stream(number);
            let gate = self.gate(number);
            (gate.stream, gate.dials) = (Some(stream), gate.dials + 1);
            gate.state.handle_connected(gate.clock(now));
        }
        if let Err(cause) = self.follow(number) {
            self.hang_up(number, cause);
        }
        let gate = self.gate(number);
        let timeout = gate.state.poll_timeout(gate.clock(now)).since(gate.clock(now));
        let due = now + gate.true_time(timeout).max(gate.link_delay).max(1);
        let due = if gate.stream.is_some() { due } else { due.min(gate.dials_at) };
        self.wake_link(number, due);
    }

    /// Timers, then sending, then one message, as the real link does.
    fn follow(&mut self, number: usize) -> Result<(), LinkError> {
        let now = self.now;
        loop {
            let gate = self.gate(number);
            gate.state.handle_timeout(gate.clock(now))?;
            self.flush(number);
            match self.gate(number).inbox.pop_front() {
                Some(Downward::Message(message, state)) => self.receive(number, message, state)?,
                Some(Downward::End(cause)) => return Err(cause),
                None => return Ok(()),
            }
        }
    }

    fn flush(&mut self, number: usize) {
        while let Some(stream) = self.gate(number).stream
            && let Some(mut message) = self.gate(number).state.poll_message()
        {
            match &mut message.kind {
                _ if !self.gate(number).is_of_first_release => {}
                Some(up::Kind::Hello(hello)) => hello.obeys_lease_terms = false,
                Some(up::Kind::Report(it)) => {
                    it.accounts.iter_mut().for_each(|it| it.models.clear())
                }
                _ => {}
            }
            self.send_up(stream, Some(message));
        }
    }

    fn receive(
        &mut self,
        number: usize,
        mut message: wire::Down,
        state: usize,
    ) -> Result<(), LinkError> {
        trace!(self, "gate-{number} < {}", describe_down(&message));
        let (mut concludes, is_lease) = (false, matches!(message.kind, Some(down::Kind::Lease(_))));
        let mut settled = Vec::new();
        let holds = match &mut message.kind {
            Some(down::Kind::Hold(hold)) => {
                self.trace.count_if(self.gates[&number].is_mid_update, Seen::HoldOvertookAnUpdate);
                vec![*hold]
            }
            Some(down::Kind::Lease(lease)) if self.gates[&number].is_of_first_release => {
                (lease.wall_ns, lease.holds, lease.overdue, lease.all_overdue) = Default::default();
                Vec::new()
            }
            Some(down::Kind::Lease(lease)) => {
                self.trace.count_if(!lease.holds.is_empty(), Seen::LeaseCarriedAHold);
                self.trace.count_if(!lease.overdue.is_empty(), Seen::LeaseNamedAMissedCheckIn);
                self.oracle.told_the_time(number, lease.wall_ns);
                lease.holds.clone()
            }
            Some(down::Kind::Welcome(welcome)) => {
                self.trace.count_if(welcome.starts_over, Seen::StartedOver);
                Vec::new()
            }
            _ => Vec::new(),
        };
        if let Some(down::Kind::Update(update @ wire::Update { to, slices, .. })) = &message.kind {
            settled.clone_from(&update.settled);
            concludes = to.is_some();
            self.gate(number).is_mid_update = !concludes;
            self.trace.count_if(!concludes, Seen::UpdateInParts);
            self.trace.count_if(slices.iter().any(|slice| slice.recall != 0), Seen::SliceRecalled);
            let is_lent = slices.iter().any(|slice| slice.lent > 0);
            assert!(
                !(is_lent && self.gate(number).has_observer_token),
                "an observer was lent tokens"
            );
        }

        let server = self.server_of(number).unwrap();
        let gate = self.gates.get_mut(&number).unwrap();
        let had_lease = gate.lease_end(self.now).is_some();
        if let Err(error) = gate.state.handle_message(message, gate.clock(self.now)) {
            // An old copy can have the whole log, and still lack loans.
            let stream = gate.stream.map(|id| &self.streams[&id]);
            let is_excused = stream.is_some_and(|it| it.has_gap || it.is_of_old_copy)
                || self.oracle.is_clone(number)
                || self.oracle.is_on_old_copy();
            assert!(is_excused, "gate-{number} refused a sound stream: {error}");
            self.trace.count(Seen::GapNoticed);
            return Err(error);
        }
        for hold in holds {
            let attempt = self.operator.attempt(hold.operation.try_into().unwrap());
            self.oracle.held(number, gate.knows, attempt, hold);
        }
        if concludes {
            self.oracle.judge_move(number, std::mem::replace(&mut gate.knows, state), state);
        }
        for operation in settled {
            let attempt = self.operator.attempt(operation.try_into().unwrap());
            match self.oracle.judge_settlement(number, gate.knows, attempt) {
                Some(true) => self.trace.count(Seen::HoldBecameAStop),
                Some(false) => self.trace.count(Seen::HoldCameToNothing),
                None => {}
            }
        }
        if is_lease {
            let lease_end = gate.lease_end(self.now);
            self.trace.count_if(lease_end.is_none(), Seen::LateAnswerToHeartbeat);
            self.oracle.judge_lease(self.now, number, gate.knows, lease_end);
            let last = gate.leased_by.replace(server);
            self.trace.count_if(had_lease && last != Some(server), Seen::GateMovedWithinItsLease);
            if std::mem::take(&mut gate.cut_after_next_lease) {
                self.cut_off_after_renewal(number);
            }
        }
        Ok(())
    }

    pub(super) fn audit_leases(&self) {
        for (&number, gate) in &self.gates {
            self.oracle.judge_lease(self.now, number, gate.knows, gate.lease_end(self.now));
        }
    }
}
