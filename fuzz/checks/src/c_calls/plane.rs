//! A sound control plane for one gate, without I/O, which knows what that gate may allow.

use std::time::Duration;

use arbitrary::Arbitrary;
use gate_core::protocol::wire::{self, down, up};
use gate_core::protocol::{GateState, Instant, KeyDigest, MAX_LEASE, Restrictions, VERSION};
use gate_ffi::haltgate_gate;

use crate::Below;

/// By grant. The last has a budget.
pub const KEYS: [&str; 3] = ["hg_0", "hg_1", "hg_2"];
pub const MODEL: &str = "small";
const METERED: u64 = 2;

#[derive(Arbitrary, Debug)]
pub enum Event {
    Revoke(Below<3>),
    Pause(Below<3>, bool),
    Lend(u8),
    Lapse,
    Renew,
}

pub struct Plane {
    state: GateState,
    revision: u64,
    restrictions: [Restrictions; KEYS.len()],
    leased: bool,
    lent: u64,
    spent: u64,
}

impl Plane {
    pub fn new() -> Self {
        let state = GateState::simulated("fuzz", [0; 16], Instant::now()).expect("a gate");
        let restrictions = Default::default();
        let mut plane = Self { state, revision: 0, restrictions, leased: true, lent: 0, spent: 0 };
        plane.sync();
        plane
    }

    pub fn gate(&self) -> Box<haltgate_gate> {
        Box::new(haltgate_gate(self.state.gate()))
    }

    pub fn allows(&self, grant: u64) -> bool {
        self.leased && self.restrictions.get(grant as usize) == Some(&Restrictions::NONE)
    }

    pub fn charge(&mut self, grant: u64, tokens: u64) {
        if grant == METERED {
            self.spent = self.spent.saturating_add(tokens);
            assert!(self.spent <= self.lent, "spent {} of {} lent", self.spent, self.lent);
        }
    }

    pub fn take(&mut self, event: Event) {
        match event {
            Event::Revoke(grant) => self.restrictions[grant.index()] = Restrictions::REVOKED,
            Event::Pause(grant, paused) => {
                let all = &mut self.restrictions[grant.index()];
                *all = if paused {
                    *all | Restrictions::PAUSED
                } else {
                    all.without(Restrictions::PAUSED)
                };
            }
            Event::Lend(tokens) => self.lent += u64::from(tokens),
            Event::Lapse => self.leased = false,
            Event::Renew => self.leased = true,
        }
        self.sync();
    }

    /// Opens a stream, and sends all there is. Checks read the real clock, so a lease is the longest
    /// allowed, or one that has run out already.
    fn sync(&mut self) {
        let (now, lease) = match self.leased {
            true => (Instant::now(), MAX_LEASE),
            false => (Instant::default(), Duration::from_millis(1)),
        };
        let (origin, history, lease_ms) = (7, 1, lease.as_millis() as u64);
        let (from, revision) = (self.revision, self.revision + 1);
        self.revision = revision;
        let grants = (0..).zip(KEYS).zip(self.restrictions).map(|((id, key), all)| wire::Grant {
            id,
            key_digest: KeyDigest::of(key).0.to_vec(),
            restrictions: all.bits(),
            models: vec![MODEL.to_owned()],
            metered: id == METERED,
            ..Default::default()
        });
        let update = wire::Update {
            from,
            grants: grants.collect(),
            to: Some(wire::Position { origin, history, revision, hash: Vec::new() }),
            slices: vec![wire::Slice { grant: METERED, lent: self.lent, ..Default::default() }],
            ..Default::default()
        };
        let welcome = wire::Welcome {
            protocol: VERSION,
            origin,
            history,
            lease_ms,
            known: true,
            starts_over: false,
            fleet_secret: Vec::new(),
        };

        self.state.handle_connected(now);
        self.send(down::Kind::Welcome(welcome), now);
        self.send(down::Kind::Update(update), now);
        self.state.handle_timeout(now).expect("a live stream");
        while let Some(message) = self.state.poll_message() {
            if let Some(up::Kind::Heartbeat(wire::Heartbeat { nonce })) = message.kind {
                let lease = wire::Lease { nonce, revision, lease_ms, ..Default::default() };
                self.send(down::Kind::Lease(lease), now);
            }
        }
    }

    fn send(&mut self, kind: down::Kind, now: Instant) {
        self.state.handle_message(wire::Down { kind: Some(kind) }, now).expect("a sound message");
    }
}
