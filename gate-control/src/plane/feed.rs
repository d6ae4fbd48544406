//! What each gate is sent: the grants that changed since its revision, then its lease.
//!
//! A first sync, a resume and the live stream are one walk along the ledger's order of changes. It
//! never reads the log, so no snapshot or archiving can hide a revocation from a gate that was away.

use gate_core::protocol::Instant;
use gate_core::protocol::wire::{self, down};

use super::session::Session;
use super::{Output, Plane, millis};
use crate::ledger::{Digest, Grant, GrantId, Ledger};

/// How much is sent at a time.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pace {
    pub(crate) grants_per_part: usize,
    /// Parts that one gate may have unconfirmed. Past that, its changes gather in the ledger.
    pub(crate) window: usize,
    /// Parts of first syncs in one step, over all gates, so that they delay no heartbeat or stop.
    pub(crate) sync_parts_per_step: usize,
}

impl Default for Pace {
    fn default() -> Self {
        Self { grants_per_part: 512, window: 16, sync_parts_per_step: 4 }
    }
}

impl Plane {
    pub(super) fn feed(&mut self, now: Instant) {
        let head = self.ledger.meta().revision;
        let mut sync_parts = 0;
        for (&id, session) in &mut self.sessions {
            let mut send =
                |kind| self.outputs.push_back(Output::Send(id, wire::Down { kind: Some(kind) }));
            let wants_lease = session.heartbeat.is_some() && self.ledger.is_enrolled(session.gate);
            session.behind |= session.sent < self.awaited
                || (wants_lease && session.sent < head)
                || !session.slices.is_empty()
                || !session.settled.is_empty()
                || self.ledger.tree().changed_after(session.cursor).next().is_some();

            let enrolled = self.ledger.is_enrolled(session.gate);
            if session.can_continue(self.pace)
                && (enrolled || sync_parts < self.pace.sync_parts_per_step)
            {
                sync_parts += usize::from(!enrolled);
                send(down::Kind::Update(session.next_part(&self.ledger, self.hash, self.pace)));
            }
            // Only behind every change that was committed before the heartbeat arrived.
            if wants_lease
                && !session.behind
                && let Some((nonce, presence)) =
                    session.heartbeat.take().zip(self.roster.get_mut(&session.gate))
            {
                presence.leased(now);
                send(down::Kind::Lease(wire::Lease {
                    nonce,
                    revision: head,
                    lease_ms: millis(self.lease),
                }));
            }
            if !session.behind && !std::mem::replace(&mut session.is_synced, true) {
                self.outputs.push_back(Output::Synced(id));
            }
        }
    }
}

impl Session {
    pub(super) fn can_continue(&self, pace: Pace) -> bool {
        self.behind && self.in_flight.len() < pace.window
    }

    pub(super) fn is_idle(&self) -> bool {
        !self.behind && self.in_flight.is_empty()
    }

    fn next_part(&mut self, ledger: &Ledger, hash: Digest, pace: Pace) -> wire::Update {
        let mut update =
            wire::Update { from: self.sent, sequence: self.updates, ..Default::default() };
        self.updates += 1;
        let mut changed = ledger.tree().changed_after(self.cursor);
        for grant in changed.by_ref().take(pace.grants_per_part) {
            self.cursor = (grant.changed_at, grant.id);
            if grant.is_current() || grant.changed_at > self.skips_archived_to {
                update.grants.push(record(ledger, grant));
            }
        }
        if changed.next().is_none() {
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
        update
    }
}

fn record(ledger: &Ledger, grant: &Grant) -> wire::Grant {
    wire::Grant {
        id: grant.id.0,
        parent: grant.parent.map(|parent| parent.0),
        key_digest: if grant.is_current() { grant.digest.0.to_vec() } else { Vec::new() },
        generation: grant.generation,
        restrictions: grant.restrictions().bits(),
        models: grant.details.models.clone(),
        metered: ledger.tree().is_metered(grant.id),
        stopped_at: grant.stopped_at,
    }
}
