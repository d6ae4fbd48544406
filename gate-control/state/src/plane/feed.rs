//! What each gate is sent: the grants that changed since its revision, then its lease.
//!
//! A first sync, a resume and the live stream are one walk along the ledger's order of changes. It
//! never reads the log, so no snapshot or archiving can hide a revocation from a gate that was away.

use std::collections::HashMap;
use std::time::Duration;

use gate_protocol::Instant;
use gate_protocol::wire::{self, down};
use model::time::millis;

use super::frame::{Frame, Grants};
use super::session::Session;
use super::{Output, Plane, with_drift};
use crate::ledger::{Digest, Grant, GrantId, Ledger};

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
}

impl Default for FeedLimits {
    fn default() -> Self {
        Self {
            grants_per_part: 512,
            window: 16,
            sync_grants_per_step: 2048,
            linger_per_gate: Duration::from_micros(10),
        }
    }
}

/// The grants of one part of an update.
#[derive(Clone, Default)]
struct Part {
    grants: Grants,
    count: usize,
    /// The last that it covers, if more follow.
    breaks_at: Option<(u64, GrantId)>,
}

/// Those made in this step, by their first grant and the revision to which archived ones are left out.
type Parts = HashMap<((u64, GrantId), u64), Part>;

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

    pub(super) fn feed(&mut self, now: Instant) {
        let head = self.ledger.meta().revision;
        let (mut sync_grants, mut parts) = (0, Parts::new());
        let last_change = self.ledger.tree().last_change();
        for (&id, session) in &mut self.sessions {
            let mut send = |frame| self.outputs.push_back(Output::Send(id, frame));
            let wants_lease = session.heartbeat.is_some()
                && !self.is_overdue
                && session.is_latest
                && self.ledger.is_enrolled(session.gate);
            session.behind |= session.sent < self.awaited
                || (wants_lease && session.sent < head)
                || !session.slices.is_empty()
                || !session.settled.is_empty()
                || last_change > Some(session.cursor);

            if session.can_continue(self.feed_limits)
                && let enrolled = self.ledger.is_enrolled(session.gate)
                && (enrolled
                    || last_change <= Some(session.cursor)
                    || sync_grants < self.feed_limits.sync_grants_per_step)
            {
                let part = session.next_grants(&self.ledger, self.feed_limits, &mut parts);
                sync_grants += if enrolled { 0 } else { part.count };
                send(session.frame(part, &self.ledger, self.hash));
            }
            // Only behind every change that was committed before the heartbeat arrived.
            if wants_lease
                && !session.behind
                && let Some((nonce, tracked)) =
                    session.heartbeat.take().zip(self.roster.get_mut(&session.gate))
            {
                tracked.leased(now, now + with_drift(self.lease));
                let lease = wire::Lease { nonce, revision: head, lease_ms: millis(self.lease) };
                send(down::Kind::Lease(lease).into());
            }
            if !session.behind && !std::mem::replace(&mut session.is_synced, true) {
                self.outputs.push_back(Output::Synced(id));
            }
        }
    }
}

impl Session {
    pub(super) fn can_continue(&self, feed_limits: FeedLimits) -> bool {
        self.behind && self.in_flight.len() < feed_limits.window
    }

    pub(super) fn is_idle(&self) -> bool {
        !self.behind && self.in_flight.is_empty()
    }

    fn next_grants(&self, ledger: &Ledger, feed_limits: FeedLimits, parts: &mut Parts) -> Part {
        let mut changed = ledger.tree().changed_after(self.cursor).peekable();
        let Some(first) = changed.peek().copied().map(place) else { return Part::default() };
        // Gates that came before the part's first change all get the same.
        let skips_to = self.skips_archived_to.max(first.0.saturating_sub(1));
        let make = || {
            let covered = Vec::from_iter(changed.by_ref().take(feed_limits.grants_per_part));
            let sent = covered.iter().filter(|it| it.is_current() || it.changed_at > skips_to);
            Part {
                grants: Grants::encode(sent.map(|grant| record(ledger, grant)).collect()),
                count: covered.len(),
                breaks_at: changed.next().and(covered.last().copied()).map(place),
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
            update.settled = std::mem::take(&mut self.settled);
            update.slices = std::mem::take(&mut self.slices).into_values().collect();
            (self.sent, self.cursor, self.behind) = (revision, (revision, GrantId::MAX), false);
        }
        self.in_flight.push_back(update.to.as_ref().map(|to| to.revision));
        Frame::update(update, part.grants)
    }
}

/// In the order of changes.
fn place(grant: &Grant) -> (u64, GrantId) {
    (grant.changed_at, grant.id)
}

fn record(ledger: &Ledger, grant: &Grant) -> wire::Grant {
    wire::Grant {
        id: grant.id.0,
        parent: grant.parent.map(|parent| parent.0),
        key_digest: if grant.is_current() { grant.digest.0.to_vec() } else { Vec::new() },
        generation: grant.generation,
        restrictions: grant.restrictions(),
        models: grant.details.models.clone(),
        metered: ledger.tree().is_metered(grant.id),
        stopped_at: grant.stopped_at,
    }
}
