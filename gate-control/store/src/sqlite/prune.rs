//! Retention. The log is measured up to the snapshot and cut from its start, and then what the cut
//! entries left in other tables is cleared. Each step is small, and a restart may repeat any.

use std::time::Duration;

use jiff::Timestamp;
use ledger::{ApprovalId, Digest, GrantId, Row, RowKey};
use rusqlite::{Connection, OptionalExtension};
use serde::{Deserialize, Serialize};

use super::texts::{self, Source};
use super::{STEP_BYTES, STEP_ROWS, Sqlite, Writer, end_of_step, evicted, log, marks, snapshot};
use crate::retention::Segment;
use crate::{Result, Retention, StoreError, records};

/// A sweep only reads most of the rows that it passes.
const SWEEP_ROWS: usize = 4 * STEP_ROWS;
/// When a row is deleted, SQLite may move those on its page and the next two.
const MARGIN_PAGES: u64 = 4;

/// The log up to the snapshot, as far as it has been measured.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Measured {
    /// Segments are cut to suit these, so others start the measuring again.
    limits: (Option<u64>, Option<Duration>),
    /// The entries up to here are past a limit.
    cut_to: u64,
    segments: Vec<Segment>,
}

#[derive(Debug)]
pub(super) struct Pruner {
    retention: Retention,
    /// The start that is being cleared up to, and how far that has come.
    clearing: Option<(u64, Phase)>,
}

#[derive(Clone, Copy, Debug)]
enum Phase {
    /// No further than this id, so that a text is moved once.
    ZeroTexts(u64),
    DeleteTexts,
    /// After that key.
    SweepSubjects(Key),
    SweepTrail(Key),
}

type Key = (i64, i64);
const FIRST_KEY: Key = (i64::MIN, i64::MIN);

impl Pruner {
    pub(super) fn new(retention: Retention) -> Self {
        Self { retention, clearing: None }
    }

    /// Measures some more of the log, and decides what is past a limit. Returns whether it did.
    pub(super) fn measure(&self, store: &mut Sqlite, now: Timestamp) -> Result<bool> {
        let Some(mut measured) = self.measured(&store.db)? else { return Ok(false) };
        let last = measured.segments.last().map_or(measured.cut_to, |last| last.end.0);
        let entries = sizes(&store.db, last.max(log::start(&store.db)?.0))?;
        entries.iter().for_each(|it| self.retention.extend(&mut measured.segments, *it));
        let start = self.retention.prune(&mut measured.segments, now);
        if entries.is_empty() && start.is_none() {
            return Ok(false);
        }
        measured.cut_to = start.map_or(measured.cut_to, |(revision, _)| revision);
        store.write(Writer::Aside, |db| marks::MEASURED.set(db, &measured))?;
        Ok(true)
    }

    /// Deletes some of the entries that are past a limit. Returns whether there were any.
    pub(super) fn cut(&self, store: &mut Sqlite) -> Result<bool> {
        let Some(Measured { cut_to, .. }) = self.measured(&store.db)? else { return Ok(false) };
        let due = "SELECT revision, octet_length(body) FROM log
                   WHERE revision <= ?1 AND octet_length(body) > 0 ORDER BY revision";
        let Some(start) = end_of_step(&store.db, due, cut_to)? else { return Ok(false) };
        store.write(Writer::Aside, |db| {
            db.execute("DELETE FROM log WHERE revision < ?1", [start])?;
            db.execute("UPDATE log SET body = '' WHERE revision = ?1", [start])?;
            Ok(db.execute("DELETE FROM receipts WHERE revision <= ?1", [start])?)
        })?;
        if start == cut_to {
            tracing::info!("the audit trail now begins after revision {start}");
        }
        Ok(true)
    }

    /// Clears some of what cut entries have left. Returns whether there was any.
    pub(super) fn clear(&mut self, store: &mut Sqlite) -> Result<bool> {
        let Some((start, phase)) = self.clearing else { return self.begin_clearing(store) };
        let next = store.write(Writer::Aside, |db| {
            Ok(match phase {
                Phase::ZeroTexts(last) if zero_texts(db, start, last)? => Some(phase),
                Phase::ZeroTexts(_) => Some(Phase::DeleteTexts),
                Phase::DeleteTexts if delete_texts(db)? => Some(phase),
                Phase::DeleteTexts => Some(Phase::SweepSubjects(FIRST_KEY)),
                Phase::SweepSubjects(after) => {
                    let (columns, zeroed) = (["grant_id", "text_id"], marks::ZEROED.get(db)?);
                    let next = sweep(db, "note_subjects", columns, after, zeroed)?;
                    Some(next.map_or(Phase::SweepTrail(FIRST_KEY), Phase::SweepSubjects))
                }
                Phase::SweepTrail(after) => {
                    let next = sweep(db, "trail", ["key", "revision"], after, start)?;
                    if next.is_none() {
                        let unlinked = "DELETE FROM unlinked_subjects WHERE task <= ?1";
                        db.execute(unlinked, [start])?;
                        marks::CLEARED.set(db, &start)?;
                    }
                    next.map(Phase::SweepTrail)
                }
            })
        })?;
        self.clearing = next.map(|phase| (start, phase));
        Ok(true)
    }

    /// Forgets how far it had come, since the store may have lost its last steps.
    pub(super) fn reset(&mut self) {
        self.clearing = None;
    }

    /// It waits until the cut is done, since each pass reads the whole index.
    fn begin_clearing(&mut self, store: &mut Sqlite) -> Result<bool> {
        let start = log::start(&store.db)?.0;
        if store.forget_evicted(start)? {
            return Ok(true);
        }
        let is_cutting = self.measured(&store.db)?.is_some_and(|it| it.cut_to > start);
        if !is_cutting && marks::CLEARED.get(&store.db)? < start {
            let last = "SELECT coalesce(max(id), 0) FROM texts";
            let last = store.db.query_row(last, [], |row| row.get(0))?;
            self.clearing = Some((start, Phase::ZeroTexts(last)));
        }
        Ok(self.clearing.is_some())
    }

    /// Absent if everything is kept.
    fn measured(&self, db: &Connection) -> Result<Option<Measured>> {
        if self.retention == Retention::default() {
            return Ok(None);
        }
        let limits = (self.retention.max_bytes, self.retention.max_age);
        let kept = Some(marks::MEASURED.get(db)?).filter(|it| it.limits == limits);
        Ok(Some(kept.unwrap_or(Measured { limits, ..Measured::default() })))
    }
}

/// The next entries that the snapshot has, each as a segment.
fn sizes(db: &Connection, after: u64) -> Result<Vec<Segment>> {
    let mut query = db.prepare_cached(
        "SELECT revision, hash, body ->> '$.header.at', octet_length(body),
             (SELECT coalesce(sum(length(text)), 0) FROM texts WHERE revision = log.revision)
             + coalesce((SELECT octet_length(body) FROM receipts WHERE revision = log.revision), 0)
         FROM log WHERE revision > ?1 AND revision <= ?2 ORDER BY revision LIMIT ?3",
    )?;
    let mut rows = query.query((after, snapshot::folded(db)?.revision, STEP_ROWS))?;
    let (mut entries, mut parsed) = (Vec::new(), 0);
    while parsed < STEP_BYTES
        && let Some(row) = rows.next()?
    {
        let (revision, hash, at, body, beside): (u64, _, String, usize, u64) = row.try_into()?;
        let untimed = |_| StoreError::Damaged(format!("revision {revision} has no time"));
        let (end, at) = ((revision, Digest(hash)), at.parse().map_err(untimed)?);
        entries.push(Segment { end, bytes: body as u64 + beside, first_at: at, last_at: at });
        parsed += body;
    }
    Ok(entries)
}

/// Zeroes the next texts of pruned entries, after copying to the end those that are still needed.
/// Returns whether there were any.
fn zero_texts(db: &Connection, start: u64, last: u64) -> Result<bool> {
    let mut next = db.prepare_cached(
        "SELECT id, revision, slot, grant_id, approval, text FROM texts
         WHERE id > ?1 AND id <= ?2 ORDER BY id LIMIT 1",
    )?;
    let (mut zeroed, mut count, mut bytes) = (marks::ZEROED.get(db)?, 0, 0);
    while count < STEP_ROWS
        && bytes < STEP_BYTES
        && let Some(row) = next.query_row([zeroed, last], |row| row.try_into()).optional()?
    {
        let (id, revision, slot, grant, approval, text): (
            _,
            _,
            _,
            Option<i64>,
            Option<i64>,
            Vec<u8>,
        ) = row;
        if revision > start {
            break;
        }
        if !texts::is_erased(&text) {
            let grant = grant.map(|id| GrantId(id.cast_unsigned()));
            let approval = approval.map(|id| ApprovalId(id.cast_unsigned()));
            if let Some(source) = still_needed(db, Source { revision, slot, grant, approval })? {
                texts::insert(db, source, &text)?;
            }
            texts::zero(db, id)?;
        }
        (zeroed, count, bytes) = (id, count + 1, bytes + text.len());
    }
    marks::ZEROED.set(db, &zeroed)?;
    Ok(count > 0)
}

/// With its grant. A row of the snapshot may be older than a piece that is staged, and then needs more.
fn still_needed(db: &Connection, source: Source) -> Result<Option<Source>> {
    let grant = match (source.approval, source.grant) {
        (Some(id), _) => {
            match snapshot::get(db, &RowKey::Approval(id))?.map(records::decode).transpose()? {
                Some(Row::Approval(it)) => {
                    it.text_revisions().any(|at| at == source.revision).then_some(it.grant)
                }
                _ => None,
            }
        }
        (None, Some(id)) => {
            let is_known = snapshot::get(db, &RowKey::Grant(id))?.is_some();
            (is_known || evicted::contains(db, id)?).then_some(id)
        }
        (None, None) => None,
    };
    Ok(grant.map(|_| Source { grant, ..source }))
}

/// Deletes some rows of zeros, but none so near to text that SQLite would move it. Returns whether
/// there were any.
fn delete_texts(db: &Connection) -> Result<bool> {
    let page_bytes: u64 = db.pragma_query_value(None, "page_size", |row| row.get(0))?;
    let mut back =
        db.prepare_cached("SELECT id, length(text) FROM texts WHERE id <= ?1 ORDER BY id DESC")?;
    let (mut rows, mut margin) = (back.query([marks::ZEROED.get(db)?])?, 0);
    let last = loop {
        let Some(row) = rows.next()? else { return Ok(false) };
        if margin >= MARGIN_PAGES * page_bytes {
            break row.get(0)?;
        }
        // However long a row is, more than a tenth of a page of it is on the table's own page.
        margin += row.get::<_, u64>(1)?.min(page_bytes / 10);
    };
    drop(rows);
    let due = "SELECT id, length(text) FROM texts WHERE id <= ?1 ORDER BY id";
    let last = end_of_step(db, due, last)?;
    Ok(db.execute("DELETE FROM texts WHERE id <= ?1", [last])? > 0)
}

/// Of the next rows of a table whose key is those columns, deletes the ones whose second is at most
/// `most`. Returns the key to go on after, unless that was the end.
fn sweep(
    db: &Connection,
    table: &str,
    [first, second]: [&str; 2],
    after: Key,
    most: u64,
) -> Result<Option<Key>> {
    let rest = format!("FROM {table} WHERE ({first}, {second}) > (?1, ?2)");
    let end = format!("SELECT {first}, {second} {rest} ORDER BY 1, 2 LIMIT 1 OFFSET {SWEEP_ROWS}");
    let end = db.query_row(&end, after, |row| row.try_into()).optional()?;
    let last: Key = end.unwrap_or((i64::MAX, i64::MAX));
    let delete = format!("DELETE {rest} AND ({first}, {second}) <= (?3, ?4) AND {second} <= ?5");
    db.execute(&delete, (after.0, after.1, last.0, last.1, most))?;
    Ok(end)
}
