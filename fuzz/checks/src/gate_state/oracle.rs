//! What the gate has been told, worked out from the wire alone. Each `Allow` must fit it.
//!
//! A refused update may have been applied in part, so it can excuse an `Allow` and never forbid one.

use std::collections::BTreeMap;
use std::time::Duration;

use gate_core::protocol::wire::{self, down, up};
use gate_core::protocol::{Instant, KeyDigest, MAX_DEPTH, MAX_LEASE, Restrictions, VERSION};
use gate_core::{Permit, Verdict};

#[derive(Default)]
pub(super) struct Oracle {
    pub position: wire::Position,
    pub closed: bool,
    /// The operation of every hold so far.
    pub ever_held: Vec<u64>,
    /// The holds that may be open, and whether each is certainly on the whole fleet.
    holds: BTreeMap<u64, bool>,
    stream: Option<Stream>,
    leased_until: Instant,
    /// As the last lease named it.
    wall_ns: u64,
    fleet_paused: bool,
    /// As of the last whole update.
    grants: BTreeMap<u64, wire::Grant>,
    limits: BTreeMap<u64, Limits>,
}

#[derive(Default)]
struct Stream {
    welcome: Option<wire::Welcome>,
    heartbeats: Vec<(u64, Instant)>,
    parts: u64,
    unfinished: Vec<wire::Grant>,
    synced: bool,
}

/// What certainly binds one grant.
#[derive(Default)]
struct Limits {
    restricted: bool,
    deadline_ns: Option<u64>,
    generation: Option<u32>,
    metered: bool,
    lent: u64,
    returned: u64,
    spent: u64,
}

/// A permit's past.
pub(super) struct Watched {
    grant: u64,
    generation: u32,
    has_allowed: bool,
    has_ended: bool,
}

impl Watched {
    pub fn attached(grant: u64, generation: u32) -> Self {
        Self { grant, generation, has_allowed: false, has_ended: false }
    }
}

impl Oracle {
    pub fn connected(&mut self) {
        self.stream = Some(Stream::default());
    }

    pub fn disconnected(&mut self) {
        self.stream = None;
    }

    /// The history, the starting revision and the sequence number of a sound update.
    pub fn next_update(&self) -> (u64, u64, u64) {
        let stream = self.stream.as_ref();
        let history =
            stream.and_then(|stream| stream.welcome.as_ref()).map_or(0, |welcome| welcome.history);
        let from = if history == self.position.history { self.position.revision } else { 0 };
        (history, from, stream.map_or(0, |stream| stream.parts))
    }

    pub fn nonce(&self, age: usize) -> u64 {
        let heartbeat = self.stream.as_ref().and_then(|it| it.heartbeats.iter().nth_back(age));
        heartbeat.map_or(0, |(nonce, _)| *nonce)
    }

    pub fn lent(&self, grant: u64) -> u64 {
        self.limits.get(&grant).map_or(0, |limits| limits.lent)
    }

    pub fn delivered<'a>(
        &mut self,
        message: Option<down::Kind>,
        accepted: bool,
        permits: impl Iterator<Item = &'a mut Watched>,
    ) {
        if let Some(down::Kind::Update(update)) = &message {
            self.loosen(update);
        }
        let (_, from, sequence) = self.next_update();
        let stream = self.stream.take();
        if !accepted {
            return;
        }
        let mut stream = stream.expect("accepted a message after the stream's end");
        match (message, stream.welcome.clone()) {
            (Some(down::Kind::Welcome(welcome)), None) => {
                let own = &self.position;
                let extends = own.origin == welcome.origin && own.history <= welcome.history;
                assert!(welcome.protocol == VERSION && (extends || own.origin == 0), "a stranger");
                for limits in self.limits.values_mut().filter(|_| !welcome.known) {
                    (limits.lent, limits.returned, limits.spent) = (0, 0, 0);
                }
                stream.welcome = Some(welcome);
            }
            (Some(down::Kind::Update(update)), Some(_)) => {
                assert_eq!((update.from, update.sequence), (from, sequence), "accepted a gap");
                self.restrict(&update.grants, permits);
                stream.parts += 1;
                stream.unfinished.extend(update.grants);
                if let Some(to) = update.to {
                    self.holds.retain(|operation, _| !update.settled.contains(operation));
                    assert!(to.revision >= from, "went backwards");
                    self.conclude(std::mem::take(&mut stream.unfinished), to);
                    (self.fleet_paused, stream.synced) = (update.fleet_paused, true);
                }
            }
            (Some(down::Kind::Lease(lease)), Some(_)) => {
                let length = Duration::from_millis(lease.lease_ms);
                assert!(stream.synced && lease.revision == self.position.revision, "a false lease");
                assert!(length <= MAX_LEASE, "an endless lease");
                if let Some((_, sent)) = stream.heartbeats.iter().find(|it| it.0 == lease.nonce) {
                    self.leased_until = self.leased_until.max(*sent + length);
                }
                self.wall_ns = lease.wall_ns;
                lease.holds.into_iter().for_each(|hold| self.hold(hold));
            }
            (Some(down::Kind::Hold(hold)), Some(_)) => self.hold(hold),
            (message, _) => panic!("accepted {message:?} out of turn"),
        }
        self.stream = Some(stream);
    }

    pub fn heard(&mut self, message: up::Kind, now: Instant) {
        match (message, &mut self.stream) {
            (up::Kind::Heartbeat(beat), Some(stream)) => stream.heartbeats.push((beat.nonce, now)),
            (up::Kind::Confirm(confirm), _) => {
                assert_eq!(confirm.revision, self.next_update().1, "a false confirmation");
            }
            (up::Kind::Report(report), _) => {
                for account in report.accounts {
                    let limits = self.limits.entry(account.grant).or_default();
                    limits.returned = limits.returned.max(account.returned);
                    limits.charge(0);
                }
            }
            _ => {}
        }
    }

    pub fn admitted(&mut self, permit: &Permit, key: &str, model: &str, now: Instant) -> Watched {
        let grant = self.grants.get(&permit.ticket().grant_id()).expect("admitted no known grant");
        assert_eq!(grant.key_digest, KeyDigest::of(key).0, "admitted another key");
        let in_scope = grant.models.is_empty() || grant.models.iter().any(|it| it == model);
        assert!(in_scope, "admitted a model out of scope");
        let mut watched = Watched::attached(grant.id, grant.generation);
        self.judged(&mut watched, Verdict::Allow, 0, now);
        watched
    }

    pub fn judged(&mut self, permit: &mut Watched, verdict: Verdict, tokens: u64, now: Instant) {
        if !verdict.is_allowed() {
            permit.has_ended |= verdict.is_final();
            return;
        }
        permit.has_allowed = true;
        assert!(now < self.leased_until, "allowed without a lease");
        assert!(!self.closed && !self.fleet_paused, "allowed on a stopped gate");
        assert!(!self.holds.values().any(|is_fleet| *is_fleet), "allowed under a hold");
        assert!(!permit.has_ended, "allowed a permit that had ended");
        for id in self.ancestors(permit.grant) {
            assert!(self.grants.contains_key(&id), "allowed under the unknown grant {id}");
            assert!(!self.limits[&id].restricted, "allowed under the restricted grant {id}");
            let is_due = self.limits[&id].deadline_ns.is_some_and(|at| at <= self.wall_ns);
            assert!(!is_due, "allowed past the deadline of grant {id}");
        }
        let limits = self.limits.entry(permit.grant).or_default();
        assert!(limits.generation.is_none_or(|it| it == permit.generation), "allowed an old key");
        if limits.metered {
            limits.charge(tokens);
        }
    }

    fn hold(&mut self, hold: wire::Hold) {
        self.ever_held.push(hold.operation);
        self.holds.entry(hold.operation).or_insert(hold.grant.is_none());
    }

    /// Takes in whatever the last part of an update may have lifted or lent.
    fn loosen(&mut self, update: &wire::Update) {
        let Some(stream) = self.stream.as_ref().filter(|_| update.to.is_some()) else { return };
        self.fleet_paused &= update.fleet_paused;
        for grant in stream.unfinished.iter().chain(&update.grants) {
            let limits = self.limits.entry(grant.id).or_default();
            limits.restricted &= grant.restrictions != 0;
            limits.metered &= grant.metered;
            (limits.generation, limits.deadline_ns) = (None, None);
            if grant.key_digest.is_empty() {
                (limits.returned, limits.spent) = (0, 0);
            }
            if let Some(known) = self.grants.get_mut(&grant.id) {
                // An empty list stands for all models.
                match known.models.is_empty() || grant.models.is_empty() {
                    true => known.models.clear(),
                    false => known.models.extend_from_slice(&grant.models),
                }
            }
        }
        for slice in &update.slices {
            let limits = self.limits.entry(slice.grant).or_default();
            limits.lent = limits.lent.max(slice.lent);
        }
    }

    /// Restrictions bind from the part that carries them.
    fn restrict<'a>(
        &mut self,
        part: &[wire::Grant],
        permits: impl Iterator<Item = &'a mut Watched>,
    ) {
        for grant in part {
            let limits = self.limits.entry(grant.id).or_default();
            limits.restricted |= grant.restrictions != 0 || grant.key_digest.is_empty();
            limits.generation = Some(grant.generation);
        }
        let ends = |grant: &&wire::Grant| {
            grant.restrictions & Restrictions::PERMANENT.bits() != 0 || grant.key_digest.is_empty()
        };
        let ended = Vec::from_iter(part.iter().filter(ends).map(|grant| grant.id));
        for permit in permits.filter(|permit| permit.has_allowed) {
            permit.has_ended |= self.ancestors(permit.grant).any(|id| ended.contains(&id));
        }
    }

    fn conclude(&mut self, grants: Vec<wire::Grant>, to: wire::Position) {
        if to.history != self.position.history {
            self.grants.clear();
        }
        self.position = to;
        for grant in grants {
            let limits = self.limits.entry(grant.id).or_default();
            (limits.restricted, limits.metered) = (grant.restrictions != 0, grant.metered);
            limits.generation = Some(grant.generation);
            limits.deadline_ns = grant.deadline_ns;
            match grant.key_digest.is_empty() {
                true => self.grants.remove(&grant.id),
                false => self.grants.insert(grant.id, grant),
            };
        }
        // The gate keeps no account for a grant that it has forgotten.
        for (_, limits) in self.limits.iter_mut().filter(|(id, _)| !self.grants.contains_key(id)) {
            (limits.returned, limits.spent) = (0, 0);
        }
    }

    fn ancestors(&self, id: u64) -> impl Iterator<Item = u64> {
        std::iter::successors(Some(id), |id| self.grants.get(id)?.parent).take(MAX_DEPTH)
    }
}

impl Limits {
    fn charge(&mut self, tokens: u64) {
        let used = u128::from(self.spent) + u128::from(tokens) + u128::from(self.returned);
        assert!(used <= self.lent.into(), "spent and returned {used} of {} lent", self.lent);
        self.spent += tokens;
    }
}
