//! A snapshot is atomic, though no transaction is long. It is staged in pieces, and counts once the
//! last is there. Each piece is then folded into the tables by the transaction that deletes it, so
//! its usage is added exactly once. One snapshot is staged at a time.

use std::collections::btree_map;
use std::vec;

use ledger::{GrantId, Row, RowKey, Snapshot, Tokens, TrailKey, UsageKey};
use prost::Message;
use rusqlite::{Connection, OptionalExtension};

use super::{STEP_BYTES, STEP_ROWS, Sqlite, Writer, end_of_step, texts, usage};
use crate::{Result, StoreError, UsageRow, records};

/// How far the row `meta` of the table has come. It is in a snapshot's last piece.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Folded {
    pub(super) revision: u64,
    batches: u64,
}

/// It changes with every piece that is staged or folded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Progress {
    folded: Folded,
    /// The ids of the first and the last piece.
    staged: Option<(u64, u64)>,
    is_complete: bool,
}

/// A snapshot that is being cut into pieces.
#[derive(Debug)]
pub(super) struct Staging {
    rows: vec::IntoIter<(RowKey, Option<Row>)>,
    usage: btree_map::IntoIter<UsageKey, Tokens>,
    index: vec::IntoIter<(TrailKey, u64)>,
    /// Whether what an earlier one left has been folded or deleted.
    has_begun: bool,
    staged: u64,
    /// Kept until its transaction is known to have been committed, with whether it is the last.
    next: Option<(Vec<u8>, bool)>,
}

/// Part of the store's format, since a backup or a crash may leave one.
#[derive(Message)]
pub(super) struct Piece {
    #[prost(message, repeated, tag = 1)]
    pub(super) rows: Vec<PieceRow>,
    #[prost(message, repeated, tag = 2)]
    usage: Vec<PieceUsage>,
    /// The index: each key has the revision at the same place.
    #[prost(sfixed64, repeated, tag = 3)]
    keys: Vec<i64>,
    #[prost(uint64, repeated, tag = 4)]
    revisions: Vec<u64>,
}

#[derive(Message)]
pub(super) struct PieceRow {
    #[prost(string, tag = 1)]
    pub(super) key: String,
    /// Absent to delete the row.
    #[prost(string, optional, tag = 2)]
    pub(super) json: Option<String>,
}

#[derive(Message)]
struct PieceUsage {
    #[prost(int64, tag = 1)]
    hour: i64,
    #[prost(fixed64, tag = 2)]
    grant: u64,
    #[prost(string, tag = 3)]
    model: String,
    #[prost(uint64, tag = 4)]
    prompt: u64,
    #[prost(uint64, tag = 5)]
    output: u64,
}

impl Sqlite {
    /// Writes all of it now, after any that was staged before.
    pub fn write_snapshot(&mut self, snapshot: Snapshot) -> Result<()> {
        let mut staging = Staging::new(snapshot);
        while !staging.encode_next().and_then(|()| self.stage(&mut staging))? {}
        while self.fold()? {}
        Ok(())
    }

    /// Takes one step, after [`Staging::encode_next`]. Returns whether all of it is now staged.
    pub(super) fn stage(&mut self, staging: &mut Staging) -> Result<bool> {
        if !staging.has_begun && self.fold()? {
            return Ok(false);
        }
        staging.has_begun = true;
        let Some((ref body, is_last)) = staging.next else { return Ok(false) };
        self.write_pieces(|db| {
            let piece = (staging.staged, is_last, body);
            Ok(db.prepare_cached("REPLACE INTO pieces VALUES (?1, ?2, ?3)")?.execute(piece)?)
        })?;
        (staging.staged, staging.next) = (staging.staged + 1, None);
        Ok(is_last)
    }

    /// Folds the first piece, or deletes it if its snapshot was never completed. With none left, it
    /// deletes some of the batches that the snapshot has. Returns whether it did anything. Call only
    /// while no [`Staging`] has begun.
    pub(super) fn fold(&mut self) -> Result<bool> {
        let Progress { folded, staged, is_complete } = Progress::read(&self.db)?;
        if let Some((first, _)) = staged {
            return self.write_pieces(|db| {
                let mut take =
                    db.prepare_cached("DELETE FROM pieces WHERE id = ?1 RETURNING body")?;
                let body: Vec<u8> = take.query_row([first], |row| row.get(0))?;
                if is_complete {
                    Piece::read(&body)?.fold(db)?;
                }
                Ok(true)
            });
        }
        let old = "SELECT number, length(body) FROM batches WHERE number < ?1 ORDER BY number";
        let Some(last) = end_of_step(&self.db, old, folded.batches)? else { return Ok(false) };
        self.write(Writer::Aside, |db| {
            db.prepare_cached("DELETE FROM batches WHERE number <= ?1")?.execute([last])?;
            Ok(true)
        })
    }

    fn write_pieces<T>(&mut self, work: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
        let outcome = self.write(Writer::Aside, work);
        self.progress = Some(Progress::read(&self.db)?);
        outcome
    }
}

impl Progress {
    pub(super) fn read(db: &Connection) -> Result<Self> {
        let mut query = db.prepare_cached(
            "SELECT (SELECT min(id) FROM pieces), id, is_last FROM pieces ORDER BY id DESC LIMIT 1",
        )?;
        let last: Option<(u64, u64, bool)> =
            query.query_row([], |row| row.try_into()).optional()?;
        Ok(Self {
            folded: folded(db)?,
            staged: last.map(|(first, last, _)| (first, last)),
            is_complete: last.is_some_and(|(.., is_last)| is_last),
        })
    }
}

impl Staging {
    pub(super) fn new(Snapshot { mut rows, mut derived }: Snapshot) -> Self {
        if let Some(meta) = rows.iter().position(|(key, _)| *key == RowKey::Meta) {
            rows[meta..].rotate_left(1);
        }
        // So that each piece writes to few pages.
        derived.index.sort_unstable();
        Self {
            rows: rows.into_iter(),
            usage: derived.usage.into_iter(),
            index: derived.index.into_iter(),
            has_begun: false,
            staged: 0,
            next: None,
        }
    }

    /// It needs no connection. Rows come last, so that `meta` does.
    pub(super) fn encode_next(&mut self) -> Result<()> {
        if self.next.is_some() {
            return Ok(());
        }
        let mut piece = Piece::default();
        let index = self.index.by_ref().take(STEP_ROWS);
        (piece.keys, piece.revisions) = index.map(|(key, at)| (key.0.cast_signed(), at)).unzip();
        let usage = self.usage.by_ref().take(STEP_ROWS - piece.keys.len());
        piece.usage.extend(usage.map(|(UsageKey { hour, grant, model }, tokens)| PieceUsage {
            hour,
            grant: grant.0,
            model,
            prompt: tokens.prompt,
            output: tokens.output,
        }));
        let (room, mut bytes) = (STEP_ROWS - piece.keys.len() - piece.usage.len(), 0);
        while piece.rows.len() < room
            && bytes < STEP_BYTES
            && let Some((key, row)) = self.rows.next()
        {
            let json = row.as_ref().map(records::encode).transpose()?;
            bytes += json.as_ref().map_or(0, String::len);
            piece.rows.push(PieceRow { key: key.to_string(), json });
        }
        let is_last = self.index.len() + self.usage.len() + self.rows.len() == 0;
        self.next = Some((piece.encode_to_vec(), is_last));
        Ok(())
    }
}

impl Piece {
    pub(super) fn usage(self) -> impl Iterator<Item = UsageRow> {
        self.usage.into_iter().map(|PieceUsage { hour, grant, model, prompt, output }| {
            let key = UsageKey { hour, grant: GrantId(grant), model };
            UsageRow::hourly((key, Tokens { prompt, output }))
        })
    }

    fn read(body: &[u8]) -> Result<Self> {
        Self::decode(body).map_err(|error| {
            StoreError::Damaged(format!("a piece of a snapshot cannot be read: {error}"))
        })
    }

    fn fold(self, db: &Connection) -> Result<()> {
        let mut index = db.prepare_cached("INSERT OR IGNORE INTO trail VALUES (?1, ?2)")?;
        self.keys.iter().zip(&self.revisions).try_for_each(|row| index.execute(row).map(drop))?;
        self.rows.iter().try_for_each(|row| put(db, &row.key, row.json.as_deref()))?;
        self.usage().try_for_each(|row| usage::add(db, &row))
    }
}

pub(super) fn put(db: &Connection, key: &str, json: Option<&str>) -> Result<()> {
    // REPLACE would move the row, and so write to the index as well.
    let upsert = "INSERT INTO snapshot VALUES (?1, ?2) ON CONFLICT DO UPDATE SET value = ?2";
    match json {
        Some(json) => db.prepare_cached(upsert)?.execute([key, json])?,
        None => db.prepare_cached("DELETE FROM snapshot WHERE key = ?1")?.execute([key])?,
    };
    Ok(())
}

/// A row of the table, which may be from before the pieces that are staged.
pub(super) fn get(db: &Connection, key: &RowKey) -> Result<Option<String>> {
    let mut query = db.prepare_cached("SELECT value FROM snapshot WHERE key = ?1")?;
    Ok(query.query_row([key.to_string()], |row| row.get(0)).optional()?)
}

pub(super) fn folded(db: &Connection) -> Result<Folded> {
    Ok(match get(db, &RowKey::Meta)?.map(records::decode).transpose()? {
        Some(Row::Meta(meta)) => Folded { revision: meta.revision, batches: meta.batches },
        _ => Folded::default(),
    })
}

/// Shows the pieces that are yet to be folded, if their snapshot is complete.
pub(super) fn visit_staged(db: &Connection, mut visit: impl FnMut(Piece)) -> Result<()> {
    let progress = Progress::read(db)?;
    let Some((first, last)) = progress.staged.filter(|_| progress.is_complete) else {
        return Ok(());
    };
    let mut query = db.prepare_cached("SELECT body FROM pieces WHERE id = ?1")?;
    for id in first..=last {
        let mut rows = query.query([id])?;
        let missing = || StoreError::Damaged("a piece of a snapshot is missing".to_owned());
        visit(Piece::read(texts::bytes(rows.next()?.ok_or_else(missing)?.get_ref(0)?)?)?);
    }
    Ok(())
}
