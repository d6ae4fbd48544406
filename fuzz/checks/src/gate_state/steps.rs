//! What can happen to a gate. Each message is the sound one at that point, unless it has a flaw.

use arbitrary::Arbitrary;
use gate_core::protocol::{KeyDigest, wire};

use super::oracle::Oracle;
use crate::{Below, Number, Rarely};

pub const ORIGIN: u64 = 7;
pub const LEASE_MS: u64 = 1000;
pub const MODELS: [&str; 2] = ["small", "large"];
const GRANTS: u8 = 5;
const OPERATIONS: u8 = 3;
const TIMES: u8 = 4;
const PARENTS: [Option<u64>; GRANTS as usize] = [None, Some(0), Some(1), Some(0), None];

pub fn key(grant: u64, version: u8) -> String {
    format!("hg_{grant}_{version}")
}

#[derive(Arbitrary, Debug)]
pub enum Step {
    Connect { known: bool, restored: Rarely<()>, flaw: Rarely<WelcomeFlaw> },
    Disconnect,
    Update(Update),
    Hold(Hold),
    Renew { age: Below<3>, wall: Below<TIMES>, hold: Rarely<Hold>, flaw: Rarely<LeaseFlaw> },
    Raw(Vec<u8>),
    Wait { millis: u8 },
    Admit { grant: Below<GRANTS>, key: Below<2>, model: Below<2> },
    Attach { grant: Below<GRANTS>, generation: Below<2>, ahead: Below<3> },
    Spend { permit: u8, tokens: Number },
    SpendBatch { tokens: Below<4> },
    Drop { permit: Below<8> },
    Close(Rarely<()>),
}

#[derive(Arbitrary, Debug)]
pub struct Hold {
    operation: Below<OPERATIONS>,
    grant: Option<Below<GRANTS>>,
}

#[derive(Arbitrary, Debug)]
pub enum WelcomeFlaw {
    Protocol(u32),
    Origin(Number),
    History(u8),
    Lease(Number),
}

#[derive(Arbitrary, Debug)]
pub enum LeaseFlaw {
    Nonce(Number),
    Revision(Number),
    Length(Number),
}

#[derive(Arbitrary, Debug)]
pub struct Update {
    grants: Vec<Grant>,
    slices: Vec<Slice>,
    settled: Option<Below<OPERATIONS>>,
    unfinished: Rarely<()>,
    fleet_paused: Rarely<()>,
    flaw: Rarely<UpdateFlaw>,
}

#[derive(Arbitrary, Debug)]
enum UpdateFlaw {
    From(Number),
    Sequence(Number),
    To { origin: Number, history: u8, revision: Number },
}

#[derive(Arbitrary, Debug)]
struct Grant {
    id: Below<GRANTS>,
    metered: bool,
    change: Option<Change>,
}

#[derive(Arbitrary, Debug)]
enum Change {
    /// Two of these bits are unknown.
    Restrict(Below<8>),
    Rotate {
        keep_permits: bool,
    },
    Archive,
    Deadline(Below<TIMES>),
    Parent(Option<Below<GRANTS>>),
    Model(Below<2>),
    Digest(Vec<u8>),
}

#[derive(Arbitrary, Debug)]
struct Slice {
    grant: Below<GRANTS>,
    more: Number,
    recall: Rarely<Below<4>>,
    available: Rarely<Number>,
    in_all: Rarely<Number>,
    resets_at: Rarely<Number>,
    throttled: Rarely<()>,
}

impl Hold {
    pub fn to_wire(&self) -> wire::Hold {
        wire::Hold { operation: self.operation.0.into(), grant: self.grant.map(|id| id.0.into()) }
    }
}

impl WelcomeFlaw {
    pub fn spoil(&self, welcome: &mut wire::Welcome) {
        match *self {
            Self::Protocol(protocol) => welcome.protocol = protocol,
            Self::Origin(Number(origin)) => welcome.origin = origin,
            Self::History(history) => welcome.history = history.into(),
            Self::Lease(Number(millis)) => welcome.lease_ms = millis,
        }
    }
}

impl LeaseFlaw {
    pub fn spoil(&self, lease: &mut wire::Lease) {
        match *self {
            Self::Nonce(Number(nonce)) => lease.nonce = nonce,
            Self::Revision(Number(revision)) => lease.revision = revision,
            Self::Length(Number(millis)) => lease.lease_ms = millis,
        }
    }
}

impl Update {
    /// Every grant, unrestricted, and every other one with a budget.
    pub fn everything() -> Self {
        let grant = |id| Grant { id: Below(id), metered: id % 2 == 1, change: None };
        Self {
            grants: (0..GRANTS).map(grant).collect(),
            slices: Vec::new(),
            settled: None,
            unfinished: Rarely(None),
            fleet_paused: Rarely(None),
            flaw: Rarely(None),
        }
    }

    pub(super) fn to_wire(&self, oracle: &Oracle) -> wire::Update {
        let (history, from, sequence) = oracle.next_update();
        let revision = from.saturating_add(1);
        let to = wire::Position { origin: ORIGIN, history, revision, hash: Vec::new() };
        let mut update = wire::Update {
            from,
            sequence,
            grants: self.grants.iter().map(|grant| grant.to_wire(revision)).collect(),
            to: self.unfinished.0.is_none().then_some(to),
            fleet_paused: self.fleet_paused.0.is_some(),
            fleet_stopped_at: revision,
            slices: self.slices.iter().map(|slice| slice.to_wire(oracle)).collect(),
            settled: self.settled.iter().map(|operation| operation.0.into()).collect(),
            paused_models: Vec::new(),
        };
        match self.flaw.0 {
            Some(UpdateFlaw::From(Number(from))) => update.from = from,
            Some(UpdateFlaw::Sequence(Number(sequence))) => update.sequence = sequence,
            Some(UpdateFlaw::To {
                origin: Number(origin),
                history,
                revision: Number(revision),
            }) => {
                let history = history.into();
                update.to = Some(wire::Position { origin, history, revision, hash: Vec::new() });
            }
            None => {}
        }
        update
    }
}

impl Grant {
    fn to_wire(&self, stopped_at: u64) -> wire::Grant {
        let (id, parent, metered) = (self.id.0.into(), PARENTS[self.id.index()], self.metered);
        let digest = |version| KeyDigest::of(key(id, version)).0.to_vec();
        let mut grant = wire::Grant {
            id,
            parent,
            key_digest: digest(0),
            metered,
            stopped_at,
            ..<_>::default()
        };
        match &self.change {
            Some(Change::Restrict(Below(bit))) => grant.restrictions = 1 << bit,
            Some(Change::Rotate { keep_permits }) => {
                (grant.key_digest, grant.generation) = (digest(1), (!keep_permits).into());
            }
            Some(Change::Archive) => grant.key_digest.clear(),
            Some(Change::Deadline(at)) => grant.deadline_ns = Some(at.0.into()),
            Some(Change::Parent(parent)) => grant.parent = parent.map(|id| id.0.into()),
            Some(Change::Model(model)) => grant.models.push(MODELS[model.index()].to_owned()),
            Some(Change::Digest(bytes)) => grant.key_digest.clone_from(bytes),
            None => {}
        }
        grant
    }
}

impl Slice {
    fn to_wire(&self, oracle: &Oracle) -> wire::Slice {
        let grant = self.grant.0.into();
        let lent = oracle.lent(grant).saturating_add(self.more.0);
        wire::Slice {
            grant,
            lent: self.in_all.0.map_or(lent, |number| number.0),
            recall: self.recall.0.map_or(0, |recall| recall.0.into()),
            available: self.available.0.map(|number| number.0),
            resets_at: self.resets_at.0.map_or(0, |number| number.0),
            throttled: self.throttled.0.is_some(),
        }
    }
}
