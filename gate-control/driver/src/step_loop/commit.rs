//! Makes a step durable, however often another replica appends first.

use state::ledger::{Entry, Event};
use state::plane::{Now, Plane};
use store::{Appended, Head, Storage, StoreError};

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
    /// Returns the entries of the last attempt, which are then in the log.
    pub(super) fn commit(
        &mut self,
        store: &mut dyn Storage,
        mut freshness: Freshness,
        now: impl Fn() -> Now,
        mut attempt: impl FnMut(&mut Plane, Now),
    ) -> Result<Vec<Entry>> {
        loop {
            let began = now();
            self.plane.begin_attempt(began);
            attempt(&mut self.plane, began);
            let entries = self.plane.prepare(began);
            let must_read_head = match freshness {
                Freshness::Enough => self.plane.needs_head(),
                Freshness::MustReadHead => true,
                Freshness::HasReadHead => false,
            };
            if must_read_head || !entries.is_empty() {
                self.head_read_at = began.clock;
                match store.append(self.head, &entries)? {
                    Appended::At(head) => self.advance_to(head),
                    Appended::Overtaken { entries, head } => {
                        self.follow(&entries, head, now())?;
                        freshness = Freshness::HasReadHead;
                        continue;
                    }
                }
            }
            self.plane.committed(&entries, self.head.1, now().clock);
            entries.iter().for_each(|entry| self.early_holds.observe(entry));
            return Ok(entries);
        }
    }

    pub(super) fn catch_up(
        &mut self,
        store: &mut dyn Storage,
        now: impl Fn() -> Now,
    ) -> Result<()> {
        self.head_read_at = now().clock;
        match store.append(self.head, &[])? {
            Appended::At(_) => Ok(()),
            Appended::Overtaken { entries, head } => self.follow(&entries, head, now()),
        }
    }

    fn follow(&mut self, entries: &[Entry], head: Head, now: Now) -> Result<()> {
        let revisions = entries.iter().map(|entry| entry.header.revision);
        // No stream may outlive its history, so a new one takes a new start.
        let begins_a_history = (entries.iter().flat_map(|entry| &entry.changes))
            .any(|change| matches!(change.event, Event::Founded { .. } | Event::Restored { .. }));
        let goes_on = head.0 > self.head.0 && revisions.eq(self.head.0 + 1..=head.0);
        if !self.plane.is_shared() || !goes_on || begins_a_history {
            return Err(StoreError::Damaged("another program has changed the log".to_owned()));
        }
        self.plane.follow(entries, head.1, now.clock);
        entries.iter().for_each(|entry| self.early_holds.observe(entry));
        self.advance_to(head);
        Ok(())
    }

    fn advance_to(&mut self, head: Head) {
        self.head = head;
        self.known.advance(self.plane.ledger(), head);
    }
}

/// Names no grant, since the process's log cannot be erased.
pub(super) fn trace(entry: &Entry) {
    let revision = entry.header.revision;
    if let Some(write) = &entry.header.write {
        tracing::info!(revision, action = write.action, "committed a write");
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
