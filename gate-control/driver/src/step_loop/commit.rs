//! Makes a step durable, however often another replica appends first.

use ledger::{AccountBatch, Actor, Commit, Entry, Event};
use plane::{Now, Plane};
use store::{Appended, Position, Reader, Storage, StoreError};

use super::{Result, StepLoop};

/// What a step knows of the store's head, should it have nothing to append.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Freshness {
    /// Enough, unless a heartbeat is waiting.
    Enough,
    MustReadHead,
    /// It has read the head since it took its inputs.
    HasReadHead,
}

impl StepLoop {
    /// Returns the entries of the last attempt, which are then in the log. Renewals are left paused.
    pub(super) fn commit(
        &mut self,
        store: &mut dyn Storage,
        mut freshness: Freshness,
        now: impl Fn() -> Now,
        mut attempt: impl FnMut(&mut Plane, &dyn Reader, Now),
    ) -> Result<Vec<Entry>> {
        loop {
            let began = now();
            self.plane.begin_attempt(began);
            attempt(&mut self.plane, store.reader(), began);
            let chunk = self.plane.ledger().bounds.chunk;
            let evicted = self.plane.wants_evicted_under(began.clock);
            let evicted =
                evicted.map(|path| store.reader().evicted_under(path, chunk)).transpose()?;
            let commit = self.plane.prepare(&evicted.unwrap_or_default(), began);
            let must_read_head = match freshness {
                Freshness::Enough => self.plane.needs_head(),
                Freshness::MustReadHead => true,
                Freshness::HasReadHead => false,
            };
            if must_read_head || !commit.is_empty() {
                self.renewals.begin_append(self.plane.holds_for(&commit));
                if !self.append(store, &commit, began, &now)? {
                    freshness = Freshness::HasReadHead;
                    continue;
                }
            }
            self.pause_renewals();
            self.plane.committed(&commit.entries, self.position.head.1, now().clock);
            commit.entries.iter().for_each(|entry| self.renewals.early_holds().observe(entry));
            return Ok(commit.entries);
        }
    }

    pub(super) fn catch_up(
        &mut self,
        store: &mut dyn Storage,
        now: impl Fn() -> Now,
    ) -> Result<()> {
        self.append(store, &Commit::default(), now(), now).map(drop)
    }

    /// Returns false if another replica came first. What that one appended has then been followed.
    fn append(
        &mut self,
        store: &mut dyn Storage,
        commit: &Commit,
        began: Now,
        now: impl Fn() -> Now,
    ) -> Result<bool> {
        let (position, has_won) = match store.append(self.position, commit)? {
            Appended::At(position) => (position, true),
            Appended::Overtaken { batches, entries, position } => {
                self.check_goes_on(&batches, &entries, position)?;
                self.plane.follow(&batches, &entries, position.head.1, now());
                entries.iter().for_each(|entry| self.renewals.early_holds().observe(entry));
                (position, false)
            }
        };
        (self.position, self.head_read_at) = (position, began.clock);
        if self.plane.is_shared()
            && let ended = now().clock
            && ended.since(began.clock) > self.plane.lease() / 5
        {
            self.stalled_until = ended;
        }
        self.known.advance(self.plane.ledger(), position.head);
        Ok(has_won)
    }

    fn check_goes_on(
        &self,
        batches: &[AccountBatch],
        entries: &[Entry],
        to: Position,
    ) -> Result<()> {
        let (from, revisions) = (self.position, entries.iter().map(|entry| entry.header.revision));
        let goes_on = to != from
            && to.head.0 >= from.head.0
            && revisions.eq(from.head.0 + 1..=to.head.0)
            && batches.iter().map(|batch| batch.number).eq(from.batches + 1..=to.batches);
        // No stream may outlive its history, so a new one takes a new start.
        let begins_a_history = (entries.iter().flat_map(|entry| &entry.changes))
            .any(|change| matches!(change.event, Event::Founded { .. } | Event::Restored { .. }));
        if !self.plane.is_shared() || !goes_on || begins_a_history {
            return Err(StoreError::Damaged("another program has changed the log".to_owned()));
        }
        Ok(())
    }
}

/// Names no grant, since the process's log cannot be erased.
pub(super) fn trace(entry: &Entry) {
    let revision = entry.header.revision;
    if let Some(write) = &entry.header.write {
        match entry.header.actor {
            // Agents make thousands a second.
            Actor::Grant(_) => {
                tracing::debug!(revision, action = write.action, "committed a write")
            }
            _ => tracing::info!(revision, action = write.action, "committed a write"),
        }
    }
    for change in &entry.changes {
        match &change.event {
            Event::GateEnrolled { gate, name, .. } => {
                tracing::info!(%gate, ?name, "a gate enrolled")
            }
            Event::GateStruckOff { gate } => tracing::warn!(%gate, "struck off a silent gate"),
            Event::GateClosed { gate } => tracing::info!(%gate, "a gate closed"),
            _ => {}
        }
    }
}
