//! A scripted control plane, which drives one gate with wire messages and no I/O.
//!
//! The state's time is `Plane::now`, but checks read the real clock. So leases here are the
//! longest allowed, and one is made to lapse by granting it in the past.

#![allow(dead_code, reason = "each test binary uses its own part")]

use std::time::Duration;

use gate_core::protocol::wire::{self, down, up};
use gate_core::protocol::{GateState, Instant, KeyDigest, Restrictions, VERSION};
use gate_core::{Config, Gate, LinkError, Permit, Reason};

pub const ORIGIN: u64 = 7;
pub const LEASE_MS: u64 = 60_000;
pub const MODEL: &str = "model";

pub fn key(id: u64) -> String {
    format!("hg_{id:064x}")
}

pub fn digest(key: &str) -> Vec<u8> {
    KeyDigest::of(key).0.to_vec()
}

pub fn grant(id: u64) -> wire::Grant {
    wire::Grant { id, key_digest: digest(&key(id)), ..Default::default() }
}

pub fn child(id: u64, parent: u64) -> wire::Grant {
    wire::Grant { parent: Some(parent), ..grant(id) }
}

pub fn metered(id: u64) -> wire::Grant {
    wire::Grant { metered: true, ..grant(id) }
}

pub fn with(restrictions: Restrictions, grant: wire::Grant) -> wire::Grant {
    wire::Grant { restrictions: restrictions.bits(), ..grant }
}

pub fn loan(grant: u64, lent: u64) -> wire::Slice {
    wire::Slice { grant, lent, ..Default::default() }
}

pub fn seconds_ago(seconds: u64) -> Instant {
    Instant::from_nanos(Instant::now().as_nanos() - seconds * 1_000_000_000)
}

pub struct Plane {
    pub state: GateState,
    pub gate: Gate,
    pub now: Instant,
    pub lease_ms: u64,
    pub history: u64,
    pub revision: u64,
    pub fleet_paused: bool,
    pub wall_ns: u64,
    sequence: u64,
}

impl Plane {
    /// A gate that has yet to connect.
    pub fn new() -> Self {
        Self::with_replicas(1)
    }

    /// The same, where the control plane has that many replicas.
    pub fn with_replicas(replicas: usize) -> Self {
        let state = GateState::new("test").expect("a gate").with_replicas(replicas);
        Self {
            gate: state.gate(),
            state,
            now: Instant::now(),
            lease_ms: LEASE_MS,
            history: 1,
            revision: 0,
            fleet_paused: false,
            wall_ns: 0,
            sequence: 0,
        }
    }

    /// A gate that has these grants and a lease.
    pub fn serving(grants: impl IntoIterator<Item = wire::Grant>) -> Self {
        let mut plane = Self::new();
        plane.connect();
        plane.push(grants);
        plane.renew();
        plane
    }

    pub fn admit(&self, id: u64) -> Permit {
        self.gate.admit(key(id), MODEL).expect("an admission")
    }

    pub fn refusal(&self, id: u64) -> Option<Reason> {
        self.gate.admit(key(id), MODEL).err().map(|denied| denied.reason())
    }

    pub fn send(&mut self, kind: down::Kind) -> Result<(), LinkError> {
        self.state.handle_message(wire::Down { kind: Some(kind) }, self.now)
    }

    pub fn welcome(&self) -> wire::Welcome {
        let Self { history, lease_ms, .. } = *self;
        wire::Welcome {
            protocol: VERSION,
            origin: ORIGIN,
            history,
            lease_ms,
            known: true,
            starts_over: false,
            fleet_secret: Vec::new(),
        }
    }

    /// Opens a new stream, and answers its Hello.
    pub fn connect_with(&mut self, welcome: wire::Welcome) -> Result<(), LinkError> {
        self.state.handle_connected(self.now);
        self.sequence = 0;
        self.send(down::Kind::Welcome(welcome))
    }

    pub fn connect(&mut self) {
        self.connect_with(self.welcome()).expect("a welcome");
    }

    /// Connects as a store restored from a backup, which must now send every grant.
    pub fn restore(&mut self) {
        (self.history, self.revision) = (self.history + 1, 0);
        self.connect_with(wire::Welcome { known: false, ..self.welcome() }).expect("a welcome");
    }

    /// The next part of an update, with more to follow.
    pub fn part(&mut self, grants: impl IntoIterator<Item = wire::Grant>) -> wire::Update {
        self.sequence += 1;
        wire::Update {
            from: self.revision,
            sequence: self.sequence - 1,
            grants: grants.into_iter().collect(),
            ..Default::default()
        }
    }

    /// The last part of an update, which leads to the next revision.
    pub fn update(&mut self, grants: impl IntoIterator<Item = wire::Grant>) -> wire::Update {
        let mut update = self.part(grants);
        self.revision += 1;
        let Self { history, revision, fleet_paused, .. } = *self;
        update.grants.iter_mut().for_each(|grant| grant.stopped_at = revision);
        let to = wire::Position { origin: ORIGIN, history, revision, hash: vec![1; 32] };
        wire::Update { to: Some(to), fleet_paused, fleet_stopped_at: revision, ..update }
    }

    pub fn deliver(&mut self, update: wire::Update) -> Result<(), LinkError> {
        self.send(down::Kind::Update(update))
    }

    pub fn push(&mut self, grants: impl IntoIterator<Item = wire::Grant>) {
        let update = self.update(grants);
        self.deliver(update).expect("an update");
    }

    pub fn push_slice(&mut self, slice: wire::Slice) {
        let update = wire::Update { slices: vec![slice], ..self.update([]) };
        self.deliver(update).expect("a slice");
    }

    pub fn pause_fleet(&mut self, paused: bool) {
        self.fleet_paused = paused;
        self.push([]);
    }

    /// Lets the gate do what is due.
    pub fn tick(&mut self) {
        self.state.handle_timeout(self.now).expect("a live stream");
    }

    pub fn advance(&mut self, by: Duration) {
        self.now = self.now + by;
        self.tick();
    }

    /// Takes what the gate has sent.
    pub fn sent(&mut self) -> Vec<up::Kind> {
        std::iter::from_fn(|| self.state.poll_message()?.kind).collect()
    }

    /// Takes what the gate has sent, and returns the nonce of the heartbeat that is due.
    pub fn heartbeat(&mut self) -> u64 {
        self.tick();
        let nonce = self.sent().into_iter().find_map(|kind| match kind {
            up::Kind::Heartbeat(heartbeat) => Some(heartbeat.nonce),
            _ => None,
        });
        nonce.expect("a heartbeat")
    }

    pub fn answer(&mut self, nonce: u64) -> Result<(), LinkError> {
        self.send(down::Kind::Lease(self.lease(nonce)))
    }

    pub fn lease(&self, nonce: u64) -> wire::Lease {
        let Self { revision, lease_ms, wall_ns, .. } = *self;
        wire::Lease { nonce, revision, lease_ms, wall_ns, ..wire::Lease::default() }
    }

    /// Moves on to the next heartbeat, and returns its nonce.
    pub fn next_heartbeat(&mut self) -> u64 {
        self.now = self.now + Duration::from_millis(self.lease_ms / 5);
        self.heartbeat()
    }

    /// Moves on to the next heartbeat and answers it. Returns the reports sent until then.
    pub fn beat(&mut self) -> Vec<wire::Report> {
        self.advance(Duration::from_millis(self.lease_ms / 5));
        let mut reports = Vec::new();
        for kind in self.sent() {
            match kind {
                up::Kind::Heartbeat(beat) => self.answer(beat.nonce).expect("a lease"),
                up::Kind::Report(report) => reports.push(report),
                _ => {}
            }
        }
        reports
    }

    pub fn renew(&mut self) {
        let nonce = self.heartbeat();
        self.answer(nonce).expect("a lease");
    }

    /// Replaces the lease with one that began two seconds ago and lasted one.
    pub fn lapse(&mut self) {
        self.resume_at(seconds_ago(2), 1000);
    }

    /// Replaces the lease with one that ended a second more than the outage grace ago.
    pub fn lapse_past_the_grace(&mut self) {
        self.resume_at(seconds_ago(Config::DEFAULT_OUTAGE_GRACE.as_secs() + 2), 1000);
    }

    /// Reconnects, and grants a full lease.
    pub fn recover(&mut self) {
        self.resume_at(Instant::now(), LEASE_MS);
    }

    fn resume_at(&mut self, now: Instant, lease_ms: u64) {
        (self.now, self.lease_ms) = (now, lease_ms);
        self.connect();
        self.push([]);
        self.renew();
    }
}
