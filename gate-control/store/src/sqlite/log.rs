//! Reads of the log and the receipts, on any connection.

use std::fmt::Debug;

use ledger::{Digest, Entry, EvictedGrant, EvictedKey, GrantId, TrailKey};
use plane::ReceiptRecord;
use rusqlite::{Connection, OptionalExtension, Statement};

use super::{Sqlite, clamp, evicted, marks, snapshot, texts};
use crate::unsaved::UnsavedReceipts;
use crate::{
    Found, Head, PAGE_BYTES, PAGE_ENTRIES, Position, Reader, Result, Sealed, StoreError, records,
};

/// Lends a connection, and so is a [`Reader`].
pub(super) trait Connected: Debug {
    fn with_connection<T>(&self, work: impl FnOnce(&Connection) -> Result<T>) -> Result<T>;

    fn unsaved(&self) -> Option<&UnsavedReceipts>;

    /// All that `work` reads is of one instant.
    fn view<T>(&self, work: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
        self.with_connection(|db| {
            let _view = db.unchecked_transaction()?;
            work(db)
        })
    }
}

impl Connected for Sqlite {
    fn with_connection<T>(&self, work: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
        work(&self.db)
    }

    fn unsaved(&self) -> Option<&UnsavedReceipts> {
        None
    }
}

impl<C: Connected> Reader for C {
    fn start(&self) -> Result<Head> {
        self.with_connection(start)
    }

    fn read(&self, after: u64) -> Result<Vec<Sealed>> {
        self.view(|db| read(db, after))
    }

    fn find(&self, keys: &[TrailKey], after: u64) -> Result<Found> {
        self.view(|db| find(db, keys, after))
    }

    fn find_before(&self, keys: &[TrailKey], before: u64) -> Result<Found> {
        self.view(|db| find_before(db, keys, before))
    }

    fn entry(&self, revision: u64) -> Result<Option<Entry>> {
        let sealed = self.view(|db| first_after(db, revision.saturating_sub(1)))?;
        sealed.filter(|sealed| sealed.revision == revision).map(|sealed| sealed.open()).transpose()
    }

    fn hash_at(&self, revision: u64) -> Result<Option<Digest>> {
        self.with_connection(|db| hash_at(db, revision))
    }

    fn receipt(&self, revision: u64) -> Result<Option<ReceiptRecord>> {
        if let Some(receipt) = self.unsaved().and_then(|unsaved| unsaved.get(revision)) {
            return Ok(Some(receipt));
        }
        let body: Option<String> = self.with_connection(|db| {
            let mut query = db.prepare_cached("SELECT body FROM receipts WHERE revision = ?1")?;
            Ok(query.query_row([clamp(revision)], |row| row.get(0)).optional()?)
        })?;
        body.map(records::decode).transpose()
    }

    fn evicted(&self, keys: &[EvictedKey]) -> Result<Vec<EvictedGrant>> {
        if keys.is_empty() { Ok(Vec::new()) } else { self.view(|db| evicted::find(db, keys)) }
    }

    fn evicted_under(&self, path: &[GrantId], most: usize) -> Result<Vec<EvictedGrant>> {
        self.view(|db| evicted::under(db, path, most))
    }
}

pub(super) fn position(db: &Connection) -> Result<Position> {
    let last = "SELECT revision, hash FROM log ORDER BY revision DESC LIMIT 1";
    let head = db.prepare_cached(last)?.query_row([], |row| Ok((row.get(0)?, Digest(row.get(1)?))));
    let last = "SELECT coalesce(max(number), 0) FROM batches";
    let batches = db.prepare_cached(last)?.query_row([], |row| row.get(0))?;
    Ok(Position { head: head.optional()?.unwrap_or_default(), batches })
}

pub(super) fn check_position(db: &Connection, expected: Position) -> Result<()> {
    let changed = || StoreError::Damaged("another program has changed the log".to_owned());
    (position(db)? == expected).then_some(()).ok_or_else(changed)
}

pub(super) fn start(db: &Connection) -> Result<Head> {
    let first = "SELECT revision, hash, octet_length(body) = 0 FROM log ORDER BY revision LIMIT 1";
    let anchor = db.prepare_cached(first)?.query_row([], |row| {
        let head = (row.get(0)?, Digest(row.get(1)?));
        Ok(row.get::<_, bool>(2)?.then_some(head))
    });
    Ok(anchor.optional()?.flatten().unwrap_or_default())
}

pub(super) fn hash_at(db: &Connection, revision: u64) -> Result<Option<Digest>> {
    let mut query = db.prepare_cached("SELECT hash FROM log WHERE revision = ?1")?;
    Ok(query.query_row([clamp(revision)], |row| row.get(0)).optional()?.map(Digest))
}

pub(super) fn read(db: &Connection, after: u64) -> Result<Vec<Sealed>> {
    Ok(page(after, |last| first_after(db, last))?.0)
}

fn find(db: &Connection, keys: &[TrailKey], after: u64) -> Result<Found> {
    let (kept, folded) = (after.max(start(db)?.0), snapshot::folded(db)?.revision);
    let (entries, end) = if (marks::INDEXED_AFTER.get(db)?..folded).contains(&kept) {
        let mut next = db.prepare_cached(
            "SELECT min(revision) FROM trail WHERE key = ?1 AND revision > ?2 AND revision <= ?3",
        )?;
        let (entries, is_full) = page(kept, |last| {
            let found = nearest(&mut next, keys, last, folded)?.min();
            found.map_or(Ok(None), |revision| first_after(db, revision - 1))
        })?;
        (entries, (!is_full).then_some(folded))
    } else {
        (read(db, after)?, None)
    };
    let through = end.or(entries.last().map(|last| last.revision)).unwrap_or(after);
    Ok(Found { entries, through })
}

fn find_before(db: &Connection, keys: &[TrailKey], before: u64) -> Result<Found> {
    let (start, before) = (start(db)?.0, before.min(position(db)?.head.0 + 1));
    let (indexed_after, folded) = (marks::INDEXED_AFTER.get(db)?, snapshot::folded(db)?.revision);
    let is_indexed = !keys.is_empty() && (indexed_after + 2..=folded + 1).contains(&before);
    // A page stays on one side of the index's ends.
    let floor = match is_indexed {
        true => start.max(indexed_after),
        false if !keys.is_empty() && before > folded + 1 => start.max(folded),
        false => start,
    };
    let mut previous = db.prepare_cached(
        "SELECT max(revision) FROM trail WHERE key = ?1 AND revision > ?2 AND revision <= ?3",
    )?;
    let (entries, is_full) = page(before, |last| {
        let found = match is_indexed {
            true => nearest(&mut previous, keys, floor, last - 1)?.max(),
            false => last.checked_sub(1).filter(|it| *it > floor),
        };
        found.map_or(Ok(None), |revision| first_after(db, revision - 1))
    })?;
    let oldest = entries.last().filter(|_| is_full).map(|it| it.revision);
    Ok(Found { entries, through: oldest.unwrap_or(before.min(floor + 1)) })
}

/// What that query of the index finds for each key, among the revisions `after + 1..=last`.
fn nearest(
    query: &mut Statement<'_>,
    keys: &[TrailKey],
    after: u64,
    last: u64,
) -> Result<impl Iterator<Item = u64> + use<>> {
    let find =
        |key: &TrailKey| query.query_row((key.0.cast_signed(), after, last), |row| row.get(0));
    Ok(keys.iter().map(find).collect::<rusqlite::Result<Vec<Option<u64>>>>()?.into_iter().flatten())
}

/// `next` gives the entry that follows a revision. Also returns whether the page is full.
fn page(
    after: u64,
    mut next: impl FnMut(u64) -> Result<Option<Sealed>>,
) -> Result<(Vec<Sealed>, bool)> {
    let (mut page, mut bytes) = (Vec::<Sealed>::new(), 0);
    while (page.len() as u64) < PAGE_ENTRIES && bytes < PAGE_BYTES {
        let last = page.last().map_or(after, |sealed| sealed.revision);
        let Some(sealed) = next(last)? else { return Ok((page, false)) };
        bytes += sealed.size();
        page.push(sealed);
    }
    Ok((page, true))
}

fn first_after(db: &Connection, revision: u64) -> Result<Option<Sealed>> {
    let mut query = db.prepare_cached(
        "SELECT revision, body, hash FROM log WHERE revision > ?1 AND body != ''
         ORDER BY revision LIMIT 1",
    )?;
    let found = query.query_row([clamp(revision)], |row| row.try_into());
    let Some((revision, body, hash)) = found.optional()? else { return Ok(None) };
    Ok(Some(Sealed { revision, body, hash: Digest(hash), texts: texts::of_entry(db, revision)? }))
}
