//! Takes an import through its steps: rows are staged, then all published or all discarded.

use gate_protocol::Instant;
use ledger::{Digest, Entry, Event, EvictedGrant, Origin, Request};
use model::api::ImportRow;
use model::problem::{Result, refuse};

use super::{Now, Plane, Written};

/// The most grants that one step of an import handles, so that it delays no heartbeat or stop.
pub const IMPORT_STEP: usize = 50;

/// Who is looking after the staged grants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Importer {
    /// So this replica publishes or discards them.
    Nobody,
    /// A caller of this replica, who staged them all and may have more.
    Caller,
    /// Another replica, unless it stays silent until then.
    Peer { until: Instant },
}

impl Plane {
    /// Stages the next rows of an import, which has staged `earlier` rows so far.
    pub fn handle_rows(
        &mut self,
        credential: &Digest,
        earlier: usize,
        rows: &[(ImportRow, Digest)],
        origin: Origin,
        evicted: &[EvictedGrant],
        now: Now,
    ) -> Result<()> {
        self.check_room()?;
        if earlier > 0 {
            self.check_uninterrupted()?;
        }
        if earlier != self.ledger.tree().staged().len() {
            refuse!(Unavailable, "another import is under way; try again when it has finished");
        }
        self.importer = Importer::Caller;
        let (entry, problem) =
            self.with_evicted(evicted, |ledger| ledger.stage(credential, rows, origin, now.wall))?;
        self.log(entry);
        problem.map_or(Ok(()), Err)
    }

    /// From here the staged grants are published if `accept` succeeds, and otherwise discarded.
    pub fn handle_rows_ended(&mut self, accept: Result<&Request>, now: Now) -> Result<Written> {
        let uninterrupted = self.check_uninterrupted();
        if uninterrupted.is_ok() {
            self.importer = Importer::Nobody;
        }
        let accept = accept?;
        uninterrupted.and_then(|()| self.handle_write(accept, &[], now))
    }

    pub(super) fn follow_import(&mut self, entry: &Entry, now: Instant) {
        let moves_an_import = entry.changes.iter().any(|change| {
            matches!(
                change.event,
                Event::Created { staged: true, .. }
                    | Event::ImportAccepted { .. }
                    | Event::ImportPublished { .. }
                    | Event::ImportDiscarded { .. }
            )
        });
        if moves_an_import {
            self.importer = Importer::Peer { until: now + self.silence_limit() };
        }
    }

    pub(super) fn import_is_ready(&self, now: Instant) -> bool {
        let is_unattended = match self.importer {
            Importer::Nobody => true,
            Importer::Caller => false,
            Importer::Peer { until } => now >= until,
        };
        is_unattended && self.has_room_for_bulk() && self.ledger.tree().staged().len() > 0
    }

    pub(super) fn advance_import(&mut self, now: Now) {
        if !self.import_is_ready(now.clock) {
            return;
        }
        let staged = self.ledger.tree().staged();
        let events = if self.ledger.meta().import_accepted {
            let grants = staged.len().min(IMPORT_STEP);
            drop(staged);
            vec![Event::ImportPublished { grants }]
        } else {
            staged.rev().take(IMPORT_STEP).map(|grant| Event::ImportDiscarded { grant }).collect()
        };
        self.record(now, events);
    }

    /// Otherwise what is staged may be another import's.
    fn check_uninterrupted(&self) -> Result<()> {
        if self.importer != Importer::Caller {
            refuse!(Unavailable, "the import was interrupted; run it again");
        }
        Ok(())
    }
}
