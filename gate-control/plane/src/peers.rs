//! What replicas tell each other outside the log: what their gates have confirmed, and who waits.
//!
//! A notice may be late, repeated or lost. That can make a receipt wait for its fence, or a waiter
//! for its tokens, but no lease and no loan rests on one.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use gate_protocol::{Instant, wire};
use ledger::GateId;
use model::time::millis;
use serde::{Deserialize, Serialize};

use super::lending::Waiter;
use super::{Observation, Plane, TICK};

/// Every gate is mentioned this often in a lease, so that a few lost notices strike none off.
const FULL_REPORTS_PER_LEASE: u32 = 5;
/// These keep a notice far below the size of a request to etcd.
const GATES_PER_NOTICE: usize = 100;
const WAITERS_PER_NOTICE: usize = 1000;
const IMPACTS_PER_GATE: usize = 32;
/// In all the notices of one step. A receipt names no more than a tenth of that.
const REQUESTS_PER_STEP: usize = 1000;
const OBSERVATIONS_PER_STEP: usize = 1000;

/// Fields may be added, since replicas of two versions run side by side during an upgrade.
#[derive(Clone, Default, Serialize, Deserialize)]
#[expect(missing_debug_implementations, reason = "its contact holds a secret")]
pub struct Notice {
    origin: u64,
    history: u64,
    /// The sender's head. It means nothing to a replica that has yet to follow the log that far.
    pub revision: u64,
    /// A write waits for gates to confirm this revision.
    awaited: u64,
    gates: Vec<PeerGate>,
    waiters: Vec<Waiter>,
    /// Stops that the sender passed on ahead of their commit, and that it has not committed and
    /// never will.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    withdrawn: Vec<u64>,
    /// Where to pass stops on to the sender.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub contact: Option<String>,
}

/// A gate that is connected to the sender.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct PeerGate {
    gate: GateId,
    confirmed: Option<u64>,
    leased_ms_ago: Option<u64>,
    /// Each stop's revision, the requests that it cut, and those still open.
    impacts: Vec<[u64; 3]>,
    /// Each cut request's stop, grant, model and id.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    requests: Vec<(u64, u64, String, String)>,
    /// Of the stops up to this one, the gate may have said more than `impacts` holds.
    told_to: u64,
    /// All of them, or none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    observations: Vec<Observation>,
}

#[derive(Debug)]
pub(super) struct Peers {
    /// The latest revision that one of them waits for.
    awaited: u64,
    /// Gates with changes that cannot wait for the full report.
    gates_due: BTreeSet<GateId>,
    is_due: bool,
    full_report_at: Instant,
    waiters_at: Instant,
}

/// What one gate has said of its stops, on its way to the other replicas.
#[derive(Debug, Default)]
pub(super) struct UnsentImpacts {
    impacts: Vec<wire::Impact>,
    told_to: u64,
}

impl Peers {
    pub(super) fn new(now: Instant) -> Self {
        let gates_due = BTreeSet::new();
        Self { awaited: 0, gates_due, is_due: false, full_report_at: now, waiters_at: now }
    }
}

impl UnsentImpacts {
    pub(super) fn push(&mut self, impact: wire::Impact) {
        self.impacts.push(impact);
        if self.impacts.len() > IMPACTS_PER_GATE {
            self.told_to = self.told_to.max(self.impacts.remove(0).revision);
        }
    }

    /// Also returns what `told_to` was.
    fn take(&mut self) -> (Vec<wire::Impact>, u64) {
        let earlier = self.told_to;
        self.told_to = self.impacts.iter().map(|it| it.revision).fold(earlier, u64::max);
        (std::mem::take(&mut self.impacts), earlier)
    }
}

impl Plane {
    /// Returns the operations whose holds may now be settled.
    pub fn handle_notice(&mut self, notice: Notice, now: Instant) -> Vec<u64> {
        let meta = self.ledger.meta();
        if (notice.origin, notice.history) != (meta.origin, meta.history)
            || notice.revision.max(notice.awaited) > meta.revision
        {
            return Vec::new();
        }
        if let Some(peers) = self.peers.as_mut().filter(|peers| peers.awaited < notice.awaited) {
            // A repeated write appends nothing, so gates may have confirmed this already.
            peers.full_report_at = now;
            self.await_for_peers(notice.awaited);
        }
        for PeerGate {
            gate,
            confirmed,
            leased_ms_ago,
            impacts,
            mut requests,
            told_to,
            observations,
        } in notice.gates
        {
            if let Some(tracked) = self.roster.get_mut(&gate).filter(|_| !observations.is_empty()) {
                tracked.observations = observations.into();
            }
            self.note_peer_gate(gate, leased_ms_ago.map(Duration::from_millis), now);
            for [revision, cut, open] in impacts {
                let own = requests.extract_if(.., |it| it.0 == revision);
                let requests = own.map(|(_, grant, model, request_id)| wire::CutRequest {
                    grant,
                    model,
                    request_id,
                });
                self.note_impact(
                    gate,
                    wire::Impact { revision, cut, open, requests: requests.collect() },
                );
            }
            if let Some(revision) = confirmed {
                // The sender speaks for the stream that was the latest at its own head.
                let is_latest =
                    self.roster.get(&gate).is_some_and(|it| it.enrolled_at <= notice.revision);
                self.note_confirmation(gate, revision, is_latest, told_to, now);
            }
        }
        self.lending.add_peer_waiters(notice.waiters, now);
        notice.withdrawn
    }

    /// What the others should hear. Call once the step is committed.
    pub fn poll_notices(&mut self, withdrawn: Vec<u64>, now: Instant) -> Vec<Notice> {
        let Some(peers) = &mut self.peers else { return Vec::new() };
        let (due, is_due) =
            (std::mem::take(&mut peers.gates_due), std::mem::take(&mut peers.is_due));
        let is_full_report = now >= peers.full_report_at;
        if is_full_report {
            peers.full_report_at = now + self.lease / FULL_REPORTS_PER_LEASE;
        }
        let mut waiters = Vec::new();
        if self.lending.take_has_new_waiter() || now >= peers.waiters_at {
            peers.waiters_at = now + TICK;
            waiters.extend(self.lending.own_waiters().take(WAITERS_PER_NOTICE));
        }
        let (mut gates, mut room) = (Vec::new(), REQUESTS_PER_STEP);
        let mut observed = 0;
        if is_full_report || !due.is_empty() {
            for session in self.sessions.values() {
                if (is_full_report || due.contains(&session.gate))
                    && let Some(tracked) = self.roster.get_mut(&session.gate)
                {
                    let (impacts, told_to) = tracked.unsent_impacts.take();
                    // Each report of a stop names all that the last did.
                    let named = impacts.iter().filter(|it| !it.requests.is_empty());
                    let named = BTreeMap::from_iter(named.map(|it| (it.revision, &it.requests)));
                    let requests = named.into_iter().flat_map(|(stop, requests)| {
                        requests.iter().map(move |it| {
                            (stop, it.grant, it.model.clone(), it.request_id.clone())
                        })
                    });
                    let requests = Vec::from_iter(requests.take(room));
                    room -= requests.len();
                    let tells = observed < OBSERVATIONS_PER_STEP
                        && std::mem::take(&mut tracked.are_observations_unsent);
                    let observations =
                        if tells { tracked.observations.to_vec() } else { Vec::new() };
                    observed += observations.len();
                    gates.push(PeerGate {
                        observations,
                        gate: session.gate,
                        confirmed: session.confirmed.filter(|_| session.is_latest),
                        leased_ms_ago: tracked.leased_at.map(|at| millis(now.since(at))),
                        impacts: impacts.iter().map(|it| [it.revision, it.cut, it.open]).collect(),
                        requests,
                        told_to,
                    });
                }
            }
        }

        // A repeat's notice may have been lost, and nothing else would tell of it.
        let is_due = is_due || (is_full_report && !self.waits.is_empty());
        let about = |gates: &[PeerGate]| Notice { gates: gates.to_vec(), ..self.notice() };
        let mut notices = Vec::from_iter(gates.chunks(GATES_PER_NOTICE).map(about));
        if !waiters.is_empty() || !withdrawn.is_empty() || (is_due && notices.is_empty()) {
            notices.push(Notice { waiters, withdrawn, ..self.notice() });
        }
        notices
    }

    pub(super) fn await_for_peers(&mut self, revision: u64) {
        self.awaited = self.awaited.max(revision);
        if let Some(peers) = &mut self.peers {
            peers.awaited = peers.awaited.max(revision);
        }
    }

    /// Has the others hear at once of what this replica waits for.
    pub(super) fn alert_peers(&mut self) {
        if let Some(peers) = &mut self.peers {
            peers.is_due = true;
        }
    }

    /// Passes a confirmation on at once if another replica may be waiting for it.
    pub(super) fn relay_confirmation(&mut self, gate: GateId, before: Option<u64>) {
        if let Some(peers) = self.peers.as_mut().filter(|peers| before < Some(peers.awaited)) {
            peers.gates_due.insert(gate);
        }
    }

    fn notice(&self) -> Notice {
        let meta = self.ledger.meta();
        Notice {
            origin: meta.origin,
            history: meta.history,
            revision: meta.revision,
            awaited: self.waits.values().map(|wait| wait.through).max().unwrap_or(0),
            ..Notice::default()
        }
    }
}
