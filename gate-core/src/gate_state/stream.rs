//! One stream to the control plane: its handshake, the order of its messages, and its end.

use std::collections::VecDeque;
use std::time::Duration;

use gate_protocol::wire::{self, down, up};
use gate_protocol::{Instant, VERSION};

use super::grants::PendingGrant;
use super::renewal::Heartbeats;
use super::{GateState, Redial};
use crate::error::LinkError;

/// The least silence that ends a stream when there is no lease to save. A whole fleet may be coming
/// back, and if each gate left the queue before its turn, none would ever be served.
const STALE_SILENCE: Duration = Duration::from_secs(2);
/// The least silence that ends a stream, since with a short lease reconnecting would only add load.
const MIN_SILENCE: Duration = Duration::from_millis(500);

/// What lasts only as long as one connection.
#[derive(Debug, Default)]
pub(super) struct Stream {
    pub(super) welcome: Option<wire::Welcome>,
    pub(super) silent_at: Instant,
    pub(super) heartbeats: Heartbeats,
    pub(super) updates: u64,
    /// The earlier parts of an unfinished update.
    pub(super) records: Vec<PendingGrant>,
    /// Whether a whole update has arrived, which brings the recalls that fell due while away.
    pub(super) synced: bool,
}

impl Stream {
    /// Whether it is in the middle of something that any lease must wait behind.
    fn is_catching_up(&self) -> bool {
        !self.synced || !self.records.is_empty()
    }
}

impl GateState {
    /// A step of dialling has begun.
    pub fn handle_dialling(&mut self, now: Instant) {
        self.note_progress(now);
    }

    /// A new stream is open.
    pub fn handle_connected(&mut self, now: Instant) {
        self.stream = Some(Stream { silent_at: now + STALE_SILENCE, ..Stream::default() });
        self.note_progress(now);
        self.outbox = VecDeque::from([up::Kind::Hello(wire::Hello {
            protocol: VERSION,
            secret: self.identity.secret(),
            stream: self.identity.next_stream(),
            name: self.name.clone(),
            position: self.position.clone(),
            holds: self.holds.operations(),
            obeys_lease_terms: true,
            observes: self.has_observer_token,
            // An observer has kept no grant's budget.
            starts_over: self.shared.atomics.observes() && !self.has_observer_token,
        })]);
    }

    /// The stream has ended. The lease runs on, and is not renewed.
    pub fn handle_disconnected(&mut self, cause: LinkError) {
        self.stream = None;
        self.outbox.clear();
        if cause == LinkError::Cloned {
            self.identity.replace(self.shared.atomics.lease.until());
        }
        if let Some(problem) = self.failover.ended(cause) {
            self.shared.set_problem(problem);
        }
    }

    /// Ends the stream, for one under other credentials. A gate that enforces never goes back.
    pub fn handle_new_credentials(&mut self, observes: bool) {
        self.stream = None;
        self.outbox.clear();
        self.has_observer_token &= observes;
    }

    /// What to do once a stream has ended.
    pub fn poll_redial(&self) -> Redial {
        self.failover.redial(self.renewal.lease_length(), self.renewal.is_leased())
    }

    /// Applies one message. After an error, nothing more is accepted from this stream.
    pub fn handle_message(&mut self, message: wire::Down, now: Instant) -> Result<(), LinkError> {
        let mut stream = self.stream.take().ok_or(LinkError::Protocol("the stream has ended"))?;
        let was_catching_up = stream.is_catching_up();
        match (message.kind, stream.welcome.clone()) {
            (Some(down::Kind::Welcome(welcome)), None) => {
                self.apply_welcome(&mut stream, welcome, now)?
            }
            (Some(down::Kind::Update(update)), Some(welcome)) => {
                self.apply_update(&mut stream, &welcome, update.try_into()?, now)?;
            }
            (Some(down::Kind::Lease(lease)), Some(_)) => {
                self.apply_lease(&mut stream, lease, now)?
            }
            // One that finds no room is ignored, since its stop follows in any case.
            (Some(down::Kind::Hold(hold)), Some(_)) => _ = self.holds.begin(&self.shared, hold),
            (Some(_), _) => return Err(LinkError::Protocol("a message out of order")),
            (None, _) => return Err(LinkError::Protocol("an unknown message")),
        }
        let least_silence = if self.renewal.is_leased() { MIN_SILENCE } else { STALE_SILENCE };
        stream.silent_at = now + self.renewal.lease_length().max(least_silence);
        if was_catching_up || stream.is_catching_up() {
            self.note_progress(now);
        }
        self.stream = Some(stream);
        Ok(())
    }

    fn note_progress(&mut self, now: Instant) {
        let left = self.shared.atomics.lease.until().since(now);
        self.failover.progressed(now, self.renewal.lease_length(), left);
    }

    fn apply_welcome(
        &mut self,
        stream: &mut Stream,
        mut welcome: wire::Welcome,
        now: Instant,
    ) -> Result<(), LinkError> {
        if welcome.protocol != VERSION {
            return Err(LinkError::Protocol("another protocol version"));
        }
        if let Some(own) = &self.position
            && (own.origin != welcome.origin || own.history > welcome.history)
        {
            return Err(LinkError::Protocol("a history that does not extend this gate's"));
        }
        self.renewal.set_lease_length(welcome.lease_ms)?;
        if welcome.known {
            self.permits.report_again();
        } else {
            self.permits.count_from_zero(now);
        }
        if !welcome.fleet_secret.is_empty() {
            _ = self.shared.fleet_secret.set(std::mem::take(&mut welcome.fleet_secret));
        }
        stream.welcome = Some(welcome);
        Ok(())
    }

    fn apply_lease(
        &mut self,
        stream: &mut Stream,
        lease: wire::Lease,
        now: Instant,
    ) -> Result<(), LinkError> {
        let applied = self.position.as_ref().filter(|_| stream.synced).map(|own| own.revision);
        let answer = self.renewal.verify(&mut stream.heartbeats, applied, &lease, now)?;
        // What restricts is obeyed first, and even if the lease is not taken.
        self.deadlines.advance(&self.shared, lease.wall_ns);
        self.check_ins.hold(&self.shared, &lease);
        let mut has_room = true;
        for &hold in &lease.holds {
            has_room &= self.holds.begin(&self.shared, hold);
        }
        let Some(answer) = answer.filter(|_| has_room) else { return Ok(()) };
        if self.renewal.renew(&self.shared, answer, now) {
            self.failover.renewed();
            self.note_progress(now);
        }
        self.deadlines.rewind(&self.shared, lease.wall_ns);
        self.check_ins.retain(&self.shared, &lease);
        Ok(())
    }
}
