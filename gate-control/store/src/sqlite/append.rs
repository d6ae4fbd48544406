//! An append: one synced transaction with the batch, the entries and the evicted grants.

use std::time::Instant;

use ledger::{Commit, Entry, Event};
use rusqlite::Connection;

use super::wal::SCRUB_DELAY;
use super::{Sqlite, Writer, evicted, log, texts};
use crate::{Position, Result, Sealed, StoreError, records};

impl Sqlite {
    /// Appends only if the store ends at `position`, and returns where it ends then.
    pub fn append(&mut self, position: Position, commit: &Commit) -> Result<Position> {
        Ok(self.append_measured(position, commit)?.0)
    }

    /// Also returns the size of the entries.
    pub(super) fn append_measured(
        &mut self,
        position: Position,
        commit: &Commit,
    ) -> Result<(Position, u64)> {
        self.position = position;
        let is_first = !std::mem::take(&mut self.is_accepted);
        self.check_files()?;
        let mut bytes = 0;
        if commit.is_empty() {
            log::check_position(&self.db, position)?;
            // Gates are about to be told of what was loaded.
            if is_first {
                self.make_wal_durable(Writer::Append)?;
            }
        } else {
            let entries = || commit.entries.iter();
            if entries().any(erases) {
                self.scrub_at.get_or_insert(Instant::now() + SCRUB_DELAY);
            }
            (self.position, bytes) = self.write(Writer::Append, |db| add(db, position, commit))?;
            if entries().any(ends_erasure) {
                self.scrub()?;
            }
        }
        self.is_accepted = true;
        Ok((self.position, bytes))
    }
}

fn add(db: &Connection, mut position: Position, commit: &Commit) -> Result<(Position, u64)> {
    log::check_position(db, position)?;
    if let Some(batch) = &commit.batch {
        if (batch.number, batch.after) != (position.batches + 1, position.head.0) {
            let problem = format!("batch {} of accounts is out of order", batch.number);
            return Err(StoreError::Damaged(problem));
        }
        (db.prepare_cached("INSERT INTO batches VALUES (?1, ?2)")?)
            .execute((batch.number, records::encode_batch(batch)?))?;
        position.batches = batch.number;
    }
    let (mut bytes, mut evicted_at) = (0, None);
    for entry in &commit.entries {
        let sealed = Sealed::new(entry, position.head.1)?;
        // First, since an erasure's own note is kept.
        texts::erase(db, entry.changes.iter().filter_map(|change| change.event.erases()))?;
        insert(db, entry, &sealed)?;
        position.head = (sealed.revision, sealed.hash);
        bytes += sealed.size() as u64;
        if entry.changes.iter().any(|change| matches!(change.event, Event::Evicted { .. })) {
            evicted_at = Some(sealed.revision);
        }
    }
    let last = position.head.0;
    commit.evicted.iter().try_for_each(|it| evicted::insert(db, it, evicted_at.unwrap_or(last)))?;
    commit.rewritten.iter().try_for_each(|it| evicted::rewrite(db, it, last))?;
    Ok((position, bytes))
}

pub(super) fn insert(db: &Connection, entry: &Entry, sealed: &Sealed) -> Result<()> {
    (db.prepare_cached("INSERT INTO log VALUES (?1, ?2, ?3)")?).execute((
        sealed.revision,
        &sealed.body,
        sealed.hash.0,
    ))?;
    texts::insert_all(db, entry, sealed)
}

fn erases(entry: &Entry) -> bool {
    entry.changes.iter().any(|change| change.event.erases().is_some())
}

/// Of a task's chunks, only the last waits for a scrub.
fn ends_erasure(entry: &Entry) -> bool {
    match entry.changes.first().map(|change| &change.event) {
        Some(Event::TaskAdvanced { is_last, .. }) => *is_last,
        _ => erases(entry),
    }
}
