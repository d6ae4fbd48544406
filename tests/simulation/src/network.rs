//! Streams between gates and the control plane. Like TCP's, each direction keeps its order, and
//! loses only a tail; a faulty proxy may also drop one message on its way down.

use std::task::{Context, Poll, Waker};

use driver::{Outgoing, Traffic};
use gate_core::LinkError;
use gate_core::protocol::wire::{self, down, up};
use ledger::Digest;
use plane::{Dismissal, Frame, SessionId};
use tokio::sync::mpsc;

use super::trace::Seen;
use super::world::{Event, Micros, World};

const DOWNLINK: usize = 64;
pub(super) const UP: usize = 0;
pub(super) const DOWN: usize = 1;

#[derive(Default)]
pub(super) struct Stream {
    gate: usize,
    server: usize,
    pipes: [Pipe; 2],
    /// Present while the control plane has this stream open.
    downlink: Option<Outgoing>,
    inlet: Option<mpsc::WeakSender<Result<Frame, Dismissal>>>,
    /// Whether it has lost something other than a lease or a hold, which excuses a protocol error.
    pub(super) has_gap: bool,
    /// Whether an old copy has sent on it. That excuses one too, even after a restore.
    pub(super) is_of_old_copy: bool,
    pub(super) is_clogged: bool,
}

#[derive(Clone, Copy, Default)]
struct Pipe {
    last_arrival: Micros,
    is_severed: bool,
}

/// The state of the path between one gate and the control plane, in one direction.
#[derive(Clone, Copy, Default)]
pub(super) struct Route {
    /// Messages take `delay` longer until `delayed_until`.
    pub(super) delay: Micros,
    pub(super) delayed_until: Micros,
    /// Messages wait until then.
    pub(super) blocked_until: Micros,
    /// A message vanishes, with all that follows it on its stream.
    pub(super) swallows_until: Micros,
    pub(super) drops_next: bool,
}

pub(super) enum Downward {
    /// With the number of the oracle's state at its revision.
    Message(wire::Down, usize),
    End(LinkError),
}

impl World {
    pub(super) fn open_stream(&mut self, gate: usize) -> u64 {
        self.dialled += 1;
        // Each gate numbers the servers in its own order.
        let server = (gate + self.gate(gate).state.poll_redial().replica) % self.servers.len();
        let stream = Stream { gate, server, ..Stream::default() };
        self.streams.insert(self.dialled, stream);
        self.dialled
    }

    pub(super) fn send_up(&mut self, id: u64, message: Option<wire::Up>) {
        match self.arrival(id, UP) {
            Some(at) => self.plan(at, Event::Up(id, message)),
            None if message.is_none() => self.forget_unless_open(id),
            None => {}
        }
    }

    pub(super) fn arrive_up(&mut self, id: u64, message: Option<wire::Up>) {
        let Some(stream) = self.streams.get_mut(&id) else { return };
        let server = stream.server;
        let traffic = match message {
            Some(wire::Up { kind: Some(up::Kind::Hello(hello)) }) => {
                if !self.servers[server].is_running {
                    return self.end_stream(id, LinkError::Unreachable("refused".to_owned()));
                }
                trace!(self, "gate-{} > Hello, to server-{server} on stream {id}", stream.gate);
                self.trace.count_if(!hello.holds.is_empty(), Seen::HoldOutlivedItsStream);
                let (downlink, receiver) = mpsc::channel(DOWNLINK);
                (stream.downlink, stream.inlet) =
                    (Some(Outgoing::new(receiver)), Some(downlink.downgrade()));
                let credential = Digest::of(if hello.observes { "observer" } else { "gate" });
                Traffic::Hello { credential, hello, downlink }
            }
            None if stream.downlink.is_none() => return self.forget_unless_open(id),
            _ if stream.downlink.is_none() => return,
            Some(message) => {
                trace!(self, "gate-{} > {}", stream.gate, describe_up(&message));
                if let Some(up::Kind::Heartbeat(heartbeat)) = message.kind {
                    let now = self.clocks(server, self.now);
                    let is_done =
                        self.servers[server].renewals.renew(SessionId(id), heartbeat.nonce, now);
                    self.collect_downlinks();
                    if is_done {
                        return;
                    }
                }
                Traffic::Message(message)
            }
            None => {
                self.streams.remove(&id);
                Traffic::Disconnected
            }
        };
        self.servers[server].traffic.push_back((SessionId(id), traffic));
    }

    pub(super) fn arrive_down(&mut self, id: u64, message: Downward) {
        let listener = self.gates.iter_mut().find(|(_, gate)| gate.stream == Some(id));
        if let Some((&number, gate)) = listener {
            gate.inbox.push_back(message);
            self.run_link(number);
        }
    }

    pub(super) fn collect_downlinks(&mut self) {
        let mut sent = Vec::new();
        for (&id, stream) in &mut self.streams {
            while let Some(downlink) = &mut stream.downlink {
                self.trace.count_if(downlink.has_overflowed(), Seen::DownlinkOverflowed);
                match downlink.poll_next(&mut Context::from_waker(Waker::noop())) {
                    Poll::Ready(Some(Ok(frame))) => sent.push((id, Ok(frame.read()))),
                    Poll::Pending => break,
                    Poll::Ready(end) => {
                        sent.push((id, Err(end.and_then(Result::err))));
                        stream.downlink = None;
                    }
                }
            }
        }
        for (id, message) in sent {
            match message {
                Ok(message) => self.send_down(id, message),
                Err(dismissal) => {
                    let cause = self.explain(id, dismissal);
                    self.end_stream(id, cause);
                }
            }
        }
    }

    /// Without power, the control plane's machine does not even close its sockets.
    pub(super) fn drop_streams(&mut self, server: usize, lost_power: bool) {
        let mut open = Vec::new();
        for (&id, stream) in &mut self.streams {
            if stream.server == server && stream.downlink.take().is_some() {
                stream.pipes[DOWN].is_severed |= lost_power;
                open.push(id);
            }
        }
        open.into_iter().for_each(|id| self.end_stream(id, LinkError::Unreachable("reset".into())));
    }

    /// Fills the control plane's queue for a gate, as a slow reader does, but for `room` messages.
    pub(super) fn clog(&mut self, gate: usize, room: usize) {
        if let Some(stream) = self.gates[&gate].stream.and_then(|id| self.streams.get_mut(&id))
            && let Some(sender) = stream.inlet.as_ref().and_then(mpsc::WeakSender::upgrade)
        {
            stream.is_clogged = true;
            std::mem::forget(sender.try_reserve_many(sender.capacity().saturating_sub(room)));
        }
    }

    /// When the last message now on its way arrives.
    pub(super) fn last_arrival(&self) -> Micros {
        let pipes = self.streams.values().flat_map(|stream| stream.pipes);
        pipes.map(|pipe| pipe.last_arrival).fold(self.now, Micros::max)
    }

    pub(super) fn server_of(&self, gate: usize) -> Option<usize> {
        Some(self.streams.get(&self.gates[&gate].stream?)?.server)
    }

    pub(super) fn is_sound(&self, id: u64) -> bool {
        let stream = &self.streams[&id];
        stream.downlink.is_some()
            && !stream.has_gap
            && stream.pipes.iter().all(|pipe| !pipe.is_severed)
    }

    fn send_down(&mut self, id: u64, message: wire::Down) {
        let revision = match &message.kind {
            Some(down::Kind::Update(wire::Update { to: Some(to), .. })) => to.revision,
            Some(down::Kind::Lease(lease)) => lease.revision,
            _ => 0,
        };
        let is_committed = revision <= self.disk.head().0 || self.is_rolled_back();
        assert!(is_committed, "revision {revision} left before its commit");
        let state = self.oracle.state_at(revision);
        if let Some(down::Kind::Lease(lease)) = &message.kind
            && !self.is_shared()
        {
            self.trace.count_if(state < self.oracle.latest(), Seen::LeaseDuringAnAppend);
            let gate = self.gates.get(&self.streams[&id].gate);
            let obeyed = gate.is_none_or(|it| !it.is_of_first_release).then_some(&lease.holds[..]);
            self.oracle.judge_lease_behind(state, obeyed.unwrap_or_default());
        }
        let stream = self.streams.get_mut(&id).unwrap();
        stream.is_of_old_copy |= self.oracle.is_on_old_copy();
        let gate = self.gates.get_mut(&stream.gate);
        if gate.is_some_and(|gate| std::mem::take(&mut gate.routes[DOWN].drops_next)) {
            trace!(self, "gate-{} never gets {}", stream.gate, describe_down(&message));
            stream.has_gap |=
                !matches!(message.kind, Some(down::Kind::Lease(_) | down::Kind::Hold(_)));
        } else if let Some(at) = self.arrival(id, DOWN) {
            self.plan(at, Event::Down(id, Downward::Message(message, state)));
        }
    }

    fn end_stream(&mut self, id: u64, cause: LinkError) {
        if let Some(at) = self.arrival(id, DOWN) {
            self.plan(at, Event::Down(id, Downward::End(cause)));
        }
    }

    /// The control plane must never accuse a gate that follows the protocol.
    fn explain(&mut self, id: u64, dismissal: Option<Dismissal>) -> LinkError {
        match &dismissal {
            Some(Dismissal::Replaced) => {
                self.trace.count(Seen::StreamReplaced);
                return LinkError::Cloned;
            }
            Some(Dismissal::Silent) => self.trace.count(Seen::GateSilent),
            Some(Dismissal::Incompatible(_)) if self.oracle.is_on_old_copy() => {
                self.trace.count(Seen::OldCopyRefused);
            }
            Some(Dismissal::Incompatible(_)) if self.is_rolled_back() => {}
            // The Hello of a stream that its gate has left, from before it began to enforce.
            Some(Dismissal::Incompatible(why))
                if why.contains("observer")
                    && self
                        .gates
                        .get(&self.streams[&id].gate)
                        .is_none_or(|it| it.stream != Some(id)) => {}
            Some(Dismissal::Closed) | None => {}
            Some(other) => {
                let Stream { gate, has_gap, .. } = self.streams[&id];
                let is_excused =
                    has_gap || self.oracle.is_clone(gate) || self.oracle.is_on_old_copy();
                assert!(is_excused, "gate-{gate} was dismissed without cause: {other:?}");
            }
        }
        LinkError::Unreachable(format!("dismissed: {dismissal:?}"))
    }

    fn arrival(&mut self, id: u64, direction: usize) -> Option<Micros> {
        let stream = self.streams.get_mut(&id)?;
        let route = self.gates.get(&stream.gate).map(|gate| gate.routes[direction]);
        let (route, pipe) = (route.unwrap_or_default(), &mut stream.pipes[direction]);
        pipe.is_severed |= self.now < route.swallows_until;
        let delay = if self.now < route.delayed_until { route.delay } else { 0 };
        let at = (self.now + delay).max(route.blocked_until) + self.rng.u64(20..200);
        (!pipe.is_severed).then(|| {
            pipe.last_arrival = pipe.last_arrival.max(at);
            pipe.last_arrival
        })
    }

    fn forget_unless_open(&mut self, id: u64) {
        let is_over = |it: &Stream| it.downlink.is_none() && it.pipes[UP].last_arrival <= self.now;
        if self.streams.get(&id).is_some_and(is_over) {
            self.streams.remove(&id);
        }
    }
}

fn describe_up(message: &wire::Up) -> String {
    match &message.kind {
        Some(up::Kind::Heartbeat(heartbeat)) => format!("{heartbeat:?}"),
        Some(up::Kind::Confirm(confirm)) => format!("{confirm:?}"),
        Some(up::Kind::Report(report)) => format!("{report:?}"),
        other => format!("{other:?}"),
    }
}

/// Leaves out the chain's hash, which is salted, so that it differs from run to run.
pub(super) fn describe_down(message: &wire::Down) -> String {
    match &message.kind {
        Some(down::Kind::Update(update)) => {
            let grants = update.grants.iter().map(|grant| {
                let wire::Grant { id, generation, restrictions, metered, .. } = grant;
                format!(
                    "{id} generation={generation} restrictions={restrictions:06b} metered={metered}"
                )
            });
            let (to, grants) = (update.to.as_ref().map(|to| to.revision), Vec::from_iter(grants));
            let wire::Update { from, slices, settled, .. } = update;
            format!("Update {from} to {to:?} {grants:?} {slices:?}, settling {settled:?}")
        }
        Some(down::Kind::Welcome(welcome)) => format!("{welcome:?}"),
        Some(down::Kind::Lease(lease)) => format!("{lease:?}"),
        Some(down::Kind::Hold(hold)) => format!("{hold:?}"),
        None => "nothing".to_owned(),
    }
}
