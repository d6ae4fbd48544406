//! One gate's stream: who may open it, what may arrive on it, and when it ends.

use std::collections::{BTreeMap, VecDeque};

use gate_protocol::wire::{self, down, up};
use gate_protocol::{Instant, MAX_HOLDS, VERSION};
use ledger::{Digest, GateId, GrantId, Permission, Principal};
use model::api::Role;
use model::time::millis;
use model::{limits, secret};

use super::{Now, Output, Plane};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SessionId(pub u64);

/// Why a stream is ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Dismissal {
    Unauthorized(String),
    /// It takes a person to mend it.
    Incompatible(String),
    Violation(&'static str),
    Silent,
    /// Its gate has opened a later one. Only a clone is still listening.
    Replaced,
    Closed,
}

/// What the log has at the revision that a gate names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ResumeCheck {
    Hash(Digest),
    /// The log no longer reaches back that far.
    Pruned,
    Absent,
}

#[derive(Debug)]
pub(super) struct Session {
    pub(super) gate: GateId,
    pub(super) name: String,
    pub(super) token: String,
    /// The gate's own count of its streams, or 0 if it keeps none.
    pub(super) number: u64,
    /// Only a gate's latest stream is granted leases. Among replicas, the log says which that is.
    pub(super) is_latest: bool,
    /// The revision that the gate will have once it applies what has been sent.
    pub(super) sent: u64,
    /// The last grant sent, in the order of changes.
    pub(super) cursor: (u64, GrantId),
    /// A gate that starts from nothing need not hear of what was archived up to this revision.
    pub(super) skips_archived_to: u64,
    pub(super) updates: u64,
    /// Whether an update has been begun, or is owed, and not concluded.
    pub(super) behind: bool,
    /// For each part not yet confirmed, the revision that it concludes with.
    pub(super) in_flight: VecDeque<Option<u64>>,
    pub(super) confirmed: Option<u64>,
    /// The nonce of the latest heartbeat not yet answered.
    pub(super) heartbeat: Option<u64>,
    pub(super) answered: Option<u64>,
    /// A heartbeat also brings the gate's position up to date.
    pub(super) wants_head: bool,
    /// False for a gate of the first release, which also names no models.
    pub(super) obeys_lease_terms: bool,
    pub(super) slices: BTreeMap<GrantId, wire::Slice>,
    /// Whether it has been sent a whole update.
    pub(super) is_synced: bool,
    /// The operations that the gate was holding for when it came.
    pub(super) holds: Vec<u64>,
    /// Operations for the next conclusion to settle.
    pub(super) settled: Vec<u64>,
    /// When the gate last showed that it is keeping up.
    pub(super) progress_at: Instant,
}

impl Plane {
    pub fn handle_hello(
        &mut self,
        id: SessionId,
        credential: &Digest,
        hello: &wire::Hello,
        resume_check: ResumeCheck,
        now: Instant,
    ) {
        let session = match self.open_session(credential, hello, resume_check, now) {
            Ok(session) => session,
            Err(dismissal) => return self.dismiss(id, dismissal),
        };
        let (gate, starts_over) = (session.gate, hello.position.is_some() && session.sent == 0);
        if self.session_of(gate).is_some_and(|other| other.number > session.number) {
            return self.dismiss(id, Dismissal::Replaced);
        }
        self.dismiss_gate(gate, Dismissal::Replaced);
        if session.is_latest {
            let fence = self.fence(now);
            self.roster.entry(gate).and_modify(|tracked| tracked.begin_stream(fence));
        }
        self.handle_disconnected(id);
        self.sessions.insert(id, session);
        self.session_ids.insert(gate, id);
        let meta = self.ledger.meta();
        let welcome = wire::Welcome {
            protocol: VERSION,
            origin: meta.origin,
            history: meta.history,
            lease_ms: millis(self.lease),
            known: self.ledger.gate(gate).is_some(),
            starts_over,
            fleet_secret: self.ledger.fleet_secret().0.to_vec(),
        };
        self.send(id, down::Kind::Welcome(welcome));
        // A budget may have shrunk while the gate was away, so it settles before its first lease.
        self.recall_all_of(gate);
    }

    pub fn has_session(&self, id: SessionId) -> bool {
        self.sessions.contains_key(&id)
    }

    pub fn handle_message(&mut self, id: SessionId, message: wire::Up, now: Now) {
        if let Err(dismissal) = self.receive(id, message, now) {
            self.dismiss(id, dismissal);
        }
    }

    /// A heartbeat arrived at that time, whoever answers it.
    pub fn note_heartbeat(&mut self, id: SessionId, at: Instant) {
        if let Some(session) = self.sessions.get_mut(&id) {
            session.wants_head = true;
            if session.in_flight.is_empty() {
                session.progress_at = session.progress_at.max(at);
            }
        }
    }

    /// The gate stays on the roster: it may still hold a lease.
    pub fn handle_disconnected(&mut self, id: SessionId) {
        if let Some(session) = self.sessions.remove(&id) {
            self.session_ids.remove(&session.gate);
            self.lending.forget(session.gate);
        }
    }

    pub(super) fn dismiss_unfit(&mut self, now: Instant) {
        let unfit = self.sessions.iter().filter_map(|(&id, session)| {
            if !self.ledger.is_live_token(&session.token) {
                let message = "this token was revoked; ask an admin for a new one";
                return Some((id, Dismissal::Unauthorized(message.to_owned())));
            }
            let told_to = session.sent.max(session.skips_archived_to);
            (now.since(session.progress_at) >= self.silence_limit()
                || !self.tombstones.reach(told_to))
            .then_some((id, Dismissal::Silent))
        });
        for (id, dismissal) in unfit.collect::<Vec<_>>() {
            self.dismiss(id, dismissal);
        }
    }

    pub(super) fn session_of(&mut self, gate: GateId) -> Option<&mut Session> {
        self.sessions.get_mut(self.session_ids.get(&gate)?)
    }

    pub(super) fn send(&mut self, id: SessionId, kind: down::Kind) {
        self.outputs.push_back(Output::Send(id, kind.into()));
    }

    pub(super) fn dismiss_gate(&mut self, gate: GateId, dismissal: Dismissal) {
        if let Some(&id) = self.session_ids.get(&gate) {
            self.dismiss(id, dismissal);
        }
    }

    fn dismiss(&mut self, id: SessionId, dismissal: Dismissal) {
        self.handle_disconnected(id);
        self.outputs.push_back(Output::Dismiss(id, dismissal));
    }

    fn open_session(
        &self,
        credential: &Digest,
        hello: &wire::Hello,
        resume_check: ResumeCheck,
        now: Instant,
    ) -> Result<Session, Dismissal> {
        let incompatible = |message: &str| Err(Dismissal::Incompatible(message.to_owned()));
        let (token, observes) = match self.ledger.authorize(credential, Permission::Connect) {
            Ok(Principal::Token { name, role, .. }) => (name, role == Role::Observer),
            Ok(Principal::Agent(_)) => return Err(Dismissal::Violation("a key is no gate token")),
            Err(problem) => return Err(Dismissal::Unauthorized(problem.message)),
        };
        if hello.protocol != VERSION {
            return incompatible(
                "it speaks another version of the protocol; upgrade the control plane first, then the gates",
            );
        }
        if let Err(problem) = limits::FIELD_BYTES.check("the gate's name", hello.name.len()) {
            return incompatible(&problem.message);
        }
        if hello.observes != observes {
            return incompatible("it would not act as its token's role says; upgrade it");
        }
        let gate = GateId(Digest::of(&hello.secret).prefix());
        // Receipts would count on it until it was enrolled again.
        if observes && self.ledger.gate(gate).is_some_and(|it| !self.ledger.observes(it)) {
            return incompatible("a gate that enforces cannot become an observer; restart it");
        }
        if hello.holds.len() > MAX_HOLDS {
            return Err(Dismissal::Violation("it has too many holds"));
        }
        let meta = self.ledger.meta();
        let resumed = match &hello.position {
            Some(own) if own.origin != meta.origin => {
                return incompatible(
                    "it was synced from a different store; restart the gate to follow this one",
                );
            }
            None => None,
            Some(own) if own.history < meta.history => None,
            Some(own) if own.history == meta.history && resume_check == ResumeCheck::Pruned => None,
            Some(own)
                if own.history == meta.history
                    && matches!(resume_check, ResumeCheck::Hash(hash) if own.hash == hash.0) =>
            {
                Some(own.revision).filter(|revision| self.tombstones.reach(*revision))
            }
            Some(_) => {
                return incompatible(
                    "the store's history does not extend the gate's, so an old copy was put back and stops may be \
                     missing; put the current store back, or declare the copy with `haltgate restore`",
                );
            }
        };
        let resumed = resumed.filter(|_| !hello.starts_over);
        Ok(Session {
            gate,
            name: secret::redact(hello.name.clone()),
            token,
            number: hello.stream,
            is_latest: !self.is_shared(),
            sent: resumed.unwrap_or(0),
            cursor: (resumed.unwrap_or(0), GrantId::MAX),
            skips_archived_to: if resumed.is_some() { 0 } else { meta.revision },
            updates: 0,
            behind: true,
            in_flight: VecDeque::new(),
            confirmed: None,
            heartbeat: None,
            answered: None,
            wants_head: false,
            obeys_lease_terms: hello.obeys_lease_terms,
            slices: BTreeMap::new(),
            is_synced: false,
            holds: hello.holds.clone(),
            settled: Vec::new(),
            progress_at: now,
        })
    }

    fn receive(&mut self, id: SessionId, message: wire::Up, now: Now) -> Result<(), Dismissal> {
        let Some(session) = self.sessions.get_mut(&id) else { return Ok(()) };
        let Session { gate, is_latest, obeys_lease_terms: names_models, .. } = *session;
        match message.kind {
            Some(up::Kind::Heartbeat(wire::Heartbeat { nonce })) => {
                session.heartbeat = Some(nonce).filter(|nonce| Some(*nonce) > session.answered);
                self.note_heartbeat(id, now.clock);
            }
            Some(up::Kind::Confirm(wire::Confirm { revision })) => {
                session.progress_at = now.clock;
                match session.in_flight.pop_front() {
                    Some(None) => {}
                    Some(Some(expected)) if expected == revision => {
                        let before = session.confirmed.replace(revision);
                        self.note_confirmation(gate, revision, is_latest, 0, now.clock);
                        self.relay_confirmation(gate, before);
                    }
                    _ => return Err(Dismissal::Violation("it confirmed what it was not sent")),
                }
            }
            Some(up::Kind::Report(wire::Report { accounts, impacts, observations })) => {
                self.take_observations(gate, observations)?;
                accounts
                    .into_iter()
                    .try_for_each(|it| self.take_account(gate, it, names_models, now))?;
                impacts.into_iter().try_for_each(|impact| self.take_impact(gate, impact))?;
            }
            Some(up::Kind::Goodbye(_)) => {
                if let Some(tracked) = self.roster.get_mut(&gate).filter(|_| is_latest) {
                    tracked.close_stream(now.clock);
                }
                return Err(Dismissal::Closed);
            }
            Some(up::Kind::Hello(_)) | None => {
                return Err(Dismissal::Violation("an unexpected message"));
            }
        }
        Ok(())
    }
}
