//! A load: the snapshot, then the later batches and entries in the order that they were appended.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};
use std::thread;

use ledger::{AccountBatch, GrantId, Ledger, Row};
use rusqlite::Connection;

use super::log::Connected;
use super::{Sqlite, log, snapshot, texts};
use crate::{Position, Result, StoreError, records, seal};

/// Rows are parsed in blocks of about this size, by whichever of two threads is free.
const BLOCK_BYTES: usize = 256 << 10;

#[derive(Debug)]
pub(super) struct Loaded {
    pub(super) ledger: Ledger,
    pub(super) position: Position,
    /// The size of the entries after the snapshot.
    pub(super) tail_bytes: u64,
}

/// The snapshot's rows before they are parsed.
#[derive(Default)]
struct Unparsed {
    /// One row on each line.
    blocks: Vec<Vec<u8>>,
    grants: Vec<GrantId>,
    meta: Option<Vec<u8>>,
}

impl Sqlite {
    /// The snapshot, with the later entries and batches replayed over it.
    pub fn load(&self) -> Result<(Ledger, Position)> {
        self.view(load).map(|loaded| (loaded.ledger, loaded.position))
    }
}

/// Call in a transaction.
pub(super) fn load(db: &Connection) -> Result<Loaded> {
    let mut ledger = read_snapshot(db)?;
    let hash = log::hash_at(db, ledger.revision())?.ok_or_else(|| missing("the log's end"))?;
    let (mut head, mut tail_bytes) = ((ledger.revision(), hash), 0);

    let mut query = db.prepare("SELECT body FROM batches WHERE number > ?1 ORDER BY number")?;
    let decode = |row: &rusqlite::Row<'_>| records::decode_batch(texts::bytes(row.get_ref(0)?)?);
    let mut batches = query.query_and_then([ledger.meta().batches], decode)?.peekable();
    let mut apply_batches = |ledger: &mut Ledger| {
        let revision = ledger.revision();
        let is_due = |it: &Result<AccountBatch>| !it.as_ref().is_ok_and(|it| it.after != revision);
        while let Some(batch) = batches.next_if(is_due).transpose()? {
            if batch.number != ledger.meta().batches + 1 {
                return Err(missing_batch(ledger));
            }
            ledger.apply_batch(&batch);
        }
        Ok(())
    };
    apply_batches(&mut ledger)?;
    while let page = log::read(db, head.0)?
        && !page.is_empty()
    {
        for sealed in page {
            // An erasure may lie ahead in the tail, so lost text is looked for afterwards.
            sealed.verify(head, |_| true)?;
            ledger.apply(&sealed.open()?);
            apply_batches(&mut ledger)?;
            (head, tail_bytes) =
                ((sealed.revision, sealed.hash), tail_bytes + sealed.size() as u64);
        }
    }

    let position = Position { head, batches: ledger.meta().batches };
    if batches.peek().is_some() {
        return Err(missing("the entry that a batch of accounts follows"));
    }
    if log::position(db)?.batches != position.batches {
        return Err(missing("the last batch of accounts"));
    }
    match ledger.first_incomplete() {
        Some(grant) => Err(missing(&format!("part of the grant with id {grant}"))),
        None => Ok(Loaded { ledger, position, tail_bytes }),
    }
}

fn read_snapshot(db: &Connection) -> Result<Ledger> {
    let Unparsed { blocks, grants, meta } = Unparsed::read(db)?;
    let Some(Row::Meta(meta)) = meta.map(records::decode).transpose()? else {
        return Err(missing("the snapshot"));
    };
    let (is_large, blocks) = (blocks.len() > 1, Mutex::new(blocks));
    let parse = || {
        let (mut rows, next) =
            (Vec::new(), || blocks.lock().unwrap_or_else(PoisonError::into_inner).pop());
        while let Some(block) = next() {
            for row in serde_json::Deserializer::from_slice(&block).into_iter() {
                rows.push(row.map(|records::AsRecord::<Row>(row)| row)?);
            }
        }
        Ok::<_, StoreError>(rows)
    };
    let (mut rows, details) = thread::scope(|scope| {
        let second = is_large.then(|| thread::Builder::new().spawn_scoped(scope, parse));
        let details = texts::details(db, grants, meta.revision)?;
        let mut rows = parse()?;
        if let Some(Ok(second)) = second {
            rows.append(&mut second.join().map_err(|_| missing("part of the snapshot"))??);
        }
        Ok::<_, StoreError>((rows, details))
    })?;
    let text = |id, revision| Ok(texts::of_approval(db, id, revision)?.map(|(_, text)| text));
    seal::restore_approvals(&mut rows, text)?;
    Ok(Ledger::from_rows(rows, details))
}

impl Unparsed {
    fn read(db: &Connection) -> Result<Self> {
        let (mut all, mut staged) = (Self::default(), HashMap::new());
        snapshot::visit_staged(db, |piece| {
            staged.extend(piece.rows.into_iter().map(|row| (row.key.into_bytes(), row.json)));
        })?;
        let mut query = db.prepare("SELECT key, value FROM snapshot")?;
        let mut rows = query.query([])?;
        while let Some(row) = rows.next()? {
            let key = texts::bytes(row.get_ref(0)?)?;
            if !staged.contains_key(key) {
                all.add(key, texts::bytes(row.get_ref(1)?)?);
            }
        }
        for (key, json) in staged {
            json.inspect(|json| all.add(&key, json.as_bytes()));
        }
        Ok(all)
    }

    fn add(&mut self, key: &[u8], json: &[u8]) {
        if let Some(id) = key.strip_prefix(b"grant/") {
            let id = hex::FromHex::from_hex(id).map(u64::from_be_bytes);
            self.grants.extend(id.map(GrantId));
        } else if key == b"meta" {
            self.meta = Some(json.to_vec());
        }
        if self.blocks.last().is_none_or(|last| last.len() + json.len() >= BLOCK_BYTES) {
            self.blocks.push(Vec::with_capacity(BLOCK_BYTES));
        }
        if let Some(block) = self.blocks.last_mut() {
            block.extend_from_slice(json);
            block.push(b'\n');
        }
    }
}

fn missing(what: &str) -> StoreError {
    StoreError::Damaged(format!("{what} is missing"))
}

fn missing_batch(ledger: &Ledger) -> StoreError {
    missing(&format!("batch {} of accounts", ledger.meta().batches + 1))
}
