//! What each gate is sent: the grants that changed since its revision, then its lease.
//!
//! A first sync, a resume and the live stream are one walk along the ledger's order of changes. It
//! never reads the log, so no snapshot or archiving can hide a revocation from a gate that was away.

use std::collections::HashMap;
use std::time::Duration;

use gate_protocol::restriction;
use gate_protocol::wire::{self, down};
use ledger::{Digest, Grant, GrantId, Ledger};

use super::frame::{Frame, Grants};
use super::renewal::nanos;
use super::session::Session;
use super::tombstones::Tombstones;
use super::{Now, Output, Plane};

/// A gate that asks for tokens may wait this much longer.
const LONGEST_LINGER: Duration = Duration::from_millis(10);
const TIMER_GRAIN: Duration = Duration::from_millis(1);

/// How much is sent at a time.
#[derive(Clone, Copy, Debug)]
pub struct FeedLimits {
    pub grants_per_part: usize,
    /// Parts that one gate may have unconfirmed. Past that, its changes gather in the ledger.
    pub window: usize,
    /// Grants of first syncs in one step, over all gates, so that they delay no heartbeat or stop.
    /// A gate that comes back and has missed none takes no turn.
    pub sync_grants_per_step: usize,
    /// How long a step waits for more of the gates' messages, for each gate. Every step looks at
    /// every gate, so a large fleet would otherwise keep the driver busy with one heartbeat each.
    pub linger_per_gate: Duration,
    /// How many evictions a gate can miss, and still resume.
    pub tombstones: usize,
}

impl Default for FeedLimits {
    fn default() -> Self {
        Self {
            grants_per_part: 512,
            window: 16,
            sync_grants_per_step: 2048,
            linger_per_gate: Duration::from_micros(10),
            tombstones: 65_536,
        }
    }
}

/// The grants of one part of an update.
#[derive(Clone, Default)]
struct Part {
    grants: Grants,
    count: usize,
    /// The last that it covers, if more follow.
    breaks_at: Option<Place>,
}

/// Those made in this step, by their first grant and the revision to which archived ones are left out.
type Parts = HashMap<(Place, u64), Part>;

/// In the order of changes.
type Place = (u64, GrantId);

impl Plane {
    /// How long gates' messages may wait for others. Zero in a small fleet.
    pub fn linger(&self) -> Duration {
        let linger =
            self.feed_limits.linger_per_gate * u32::try_from(self.sessions.len()).unwrap_or(0);
        let most = if self.waits.is_empty() { LONGEST_LINGER } else { TIMER_GRAIN };
        Some(linger.min(most).min(self.lease / 50))
            .filter(|it| *it >= TIMER_GRAIN)
            .unwrap_or_default()
    }

    pub(super) fn feed(&mut self, now: Now) {
        let head = self.ledger.revision();
        let (mut sync_grants, mut parts) = (0, Parts::new());
        let changes = Changes { ledger: &self.ledger, tombstones: &self.tombstones };
        let last_change = self.ledger.tree().last_change().max(self.tombstones.last());
        for (&id, session) in &mut self.sessions {
            session.behind |= session.sent < self.awaited
                || (std::mem::take(&mut session.wants_head) && session.sent < head)
                || !session.slices.is_empty()
                || !session.settled.is_empty()
                || last_change > Some(session.cursor);

            if session.can_continue(self.feed_limits)
                && let enrolled = self.ledger.is_enrolled(session.gate)
                && (enrolled
                    || last_change <= Some(session.cursor)
                    || sync_grants < self.feed_limits.sync_grants_per_step)
            {
                let part = session.next_grants(changes, self.feed_limits, &mut parts);
                sync_grants += if enrolled { 0 } else { part.count };
                let frame = session.frame(part, &self.ledger, self.hash);
                self.outputs.push_back(Output::Send(id, frame));
            }
            if !session.behind && !std::mem::replace(&mut session.is_synced, true) {
                self.outputs.push_back(Output::Synced(id));
            }
        }
        self.answer_heartbeats(now);
    }

    /// Only behind every change that was committed before they arrived.
    fn answer_heartbeats(&mut self, now: Now) {
        if self.sessions.values().all(|session| session.heartbeat.is_none()) {
            return;
        }
        let terms = self.lease_terms();
        let answers = self.renewable().filter_map(|stream| {
            let nonce = self.sessions.get(&stream.session)?.heartbeat?;
            Some((stream, terms.lease(stream, nonce, now, Vec::new())?))
        });
        for (stream, lease) in Vec::from_iter(answers) {
            self.note_lease(stream, lease.nonce, now.clock);
            self.send(stream.session, down::Kind::Lease(lease));
        }
    }
}

/// The ledger's order of changes, with the evictions in their places.
#[derive(Clone, Copy)]
struct Changes<'a> {
    ledger: &'a Ledger,
    tombstones: &'a Tombstones,
}

impl<'a> Changes<'a> {
    /// Up to `most`, each with its grant unless that is evicted.
    fn after(self, cursor: Place, most: usize) -> Vec<(Place, Option<&'a Grant>)> {
        let grants = self.ledger.tree().changed_after(cursor).take(most);
        let grants = grants.map(|grant| ((grant.changed_at, grant.id), Some(grant)));
        let evicted = self.tombstones.after(cursor).take(most).map(|place| (place, None));
        let mut all = Vec::from_iter(grants.chain(evicted));
        all.sort_by_key(|(place, _)| *place);
        all.truncate(most);
        all
    }
}

impl Session {
    pub(super) fn can_continue(&self, feed_limits: FeedLimits) -> bool {
        self.behind && self.in_flight.len() < feed_limits.window
    }

    fn next_grants(&self, changes: Changes<'_>, limits: FeedLimits, parts: &mut Parts) -> Part {
        let [(first, _)] = changes.after(self.cursor, 1)[..] else { return Part::default() };
        // Gates that came before the part's first change all get the same.
        let skips_to = self.skips_archived_to.max(first.0.saturating_sub(1));
        let make = || {
            let mut covered = changes.after(self.cursor, limits.grants_per_part + 1);
            let has_more = covered.drain(covered.len().min(limits.grants_per_part)..).count() > 0;
            let sent = covered.iter().filter_map(|&((revision, id), grant)| {
                match grant.filter(|it| it.is_current()) {
                    Some(grant) => Some(record(changes.ledger, grant)),
                    None => (revision > skips_to).then(|| forgetting(id, grant)),
                }
            });
            Part {
                grants: Grants::encode(sent.collect()),
                count: covered.len(),
                breaks_at: covered.last().filter(|_| has_more).map(|(place, _)| *place),
            }
        };
        parts.entry((first, skips_to)).or_insert_with(make).clone()
    }

    fn frame(&mut self, part: Part, ledger: &Ledger, hash: Digest) -> Frame {
        let mut update =
            wire::Update { from: self.sent, sequence: self.updates, ..Default::default() };
        self.updates += 1;
        if let Some(cursor) = part.breaks_at {
            self.cursor = cursor;
        } else {
            let meta = ledger.meta();
            let (origin, history, revision) = (meta.origin, meta.history, meta.revision);
            update.to = Some(wire::Position { origin, history, revision, hash: hash.0.to_vec() });
            (update.fleet_paused, update.fleet_stopped_at) =
                (meta.fleet_paused, meta.fleet_stopped_at);
            let paused = |(model, &stopped_at): (&String, _)| wire::PausedModel {
                model: model.clone(),
                stopped_at,
            };
            update.paused_models = meta.paused_models.iter().map(paused).collect();
            // A gate of the first release cannot hold one model, so it holds them all.
            if let Some(&at) = meta.paused_models.values().max().filter(|_| !self.obeys_lease_terms)
            {
                (update.fleet_paused, update.fleet_stopped_at) =
                    (true, at.max(meta.fleet_stopped_at));
            }
            update.settled = std::mem::take(&mut self.settled);
            update.slices = std::mem::take(&mut self.slices).into_values().collect();
            (self.sent, self.cursor, self.behind) = (revision, (revision, GrantId::MAX), false);
        }
        self.in_flight.push_back(update.to.as_ref().map(|to| to.revision));
        Frame::update(update, part.grants)
    }
}

/// Tells a gate to forget a grant. A request that it still has for it ends.
fn forgetting(id: GrantId, grant: Option<&Grant>) -> wire::Grant {
    let known = grant.map(|it| (it.generation, sent_restrictions(it), it.stopped_at));
    let (generation, restrictions, stopped_at) = known.unwrap_or_default();
    wire::Grant { id: id.0, generation, restrictions, stopped_at, ..wire::Grant::default() }
}

fn record(ledger: &Ledger, grant: &Grant) -> wire::Grant {
    wire::Grant {
        id: grant.id.0,
        parent: grant.parent.map(|parent| parent.0),
        key_digest: grant.digest.0.to_vec(),
        generation: grant.generation,
        restrictions: sent_restrictions(grant),
        unattended: grant.unattended && !grant.paused,
        checks_in: grant.limits.check_in.is_some(),
        models: ledger.scope_of(grant.id),
        metered: ledger.tree().is_metered(grant.id),
        stopped_at: grant.stopped_at,
        narrowed_at: ledger.tree().ancestors(grant.id).map(|it| it.narrowed_at).max().unwrap_or(0),
        deadline_ns: grant.next_due().map(nanos),
    }
}

fn sent_restrictions(grant: &Grant) -> u32 {
    let stand_in = if grant.unattended { restriction::PAUSED } else { 0 };
    grant.restrictions() & !restriction::UNATTENDED | stand_in
}
