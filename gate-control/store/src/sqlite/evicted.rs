//! Grants that have left memory.

use std::collections::HashSet;

use ledger::{Digest, EvictedGrant, EvictedKey, GrantId, Stage};
use rusqlite::{Connection, Params};

use super::{STEP_ROWS, Sqlite, Writer, clamp, pack, texts};
use crate::{Result, records};

impl Sqlite {
    /// The next page of them, in an order of the store's own. Empty at the end.
    pub fn all_evicted(&self, after: Option<GrantId>) -> Result<Vec<EvictedGrant>> {
        let first = after.map_or(Some(i64::MIN), |id| id.0.cast_signed().checked_add(1));
        let page = "SELECT body FROM evicted WHERE id >= ?1 ORDER BY id LIMIT ?2";
        select(&self.db, page, (first, STEP_ROWS))
    }

    /// Deletes some of the delegated grants that no entry after `start` is about, text and all.
    /// Returns whether there were any.
    pub(super) fn forget_evicted(&mut self, start: u64) -> Result<bool> {
        let due = "SELECT id FROM evicted WHERE forget_at <= ?1 ORDER BY forget_at LIMIT ?2";
        let due = (self.db.prepare_cached(due)?.query_map((start, STEP_ROWS), |row| row.get(0))?)
            .collect::<rusqlite::Result<Vec<i64>>>()?;
        if due.is_empty() {
            return Ok(false);
        }
        self.write(Writer::Aside, |db| {
            let mut delete = db.prepare_cached("DELETE FROM evicted WHERE id = ?1")?;
            due.iter().try_for_each(|id| delete.execute([id]).map(drop))?;
            texts::erase(db, due.iter().map(|id| GrantId(id.cast_unsigned())))?;
            Ok(true)
        })
    }
}

pub(super) fn insert(db: &Connection, evicted: &EvictedGrant, revision: u64) -> Result<()> {
    store(db, "REPLACE INTO evicted VALUES (?1, ?2, ?3, ?4, ?5, ?6)", evicted, revision)
}

/// It is then kept as long as the entry at `revision`, so that an erasure still reaches that entry's text.
pub(super) fn rewrite(db: &Connection, evicted: &EvictedGrant, revision: u64) -> Result<()> {
    let update =
        "UPDATE evicted SET path = ?2, name_hint = ?3, key_hint = ?4, forget_at = ?5, body = ?6
                  WHERE id = ?1";
    store(db, update, evicted, revision)
}

/// Each once, in the order of the keys.
pub(super) fn find(db: &Connection, keys: &[EvictedKey]) -> Result<Vec<EvictedGrant>> {
    let (mut all, mut seen) = (Vec::new(), HashSet::new());
    for key in keys {
        let (query, value) = match key {
            EvictedKey::Id(id) => ("SELECT body FROM evicted WHERE id = ?1", id.0.cast_signed()),
            EvictedKey::Name(it) => ("SELECT body FROM evicted WHERE name_hint = ?1", hint(it)),
            EvictedKey::Key(it) => ("SELECT body FROM evicted WHERE key_hint = ?1", hint(it)),
        };
        let matches = |found: &EvictedGrant| match key {
            EvictedKey::Id(_) => true,
            EvictedKey::Name(digest) => found.name_digest == *digest,
            EvictedKey::Key(digest) => found.grant.digest == *digest,
        };
        let found = select(db, query, [value])?.into_iter();
        all.extend(found.filter(|it| matches(it) && seen.insert(it.grant.id)));
    }
    Ok(all)
}

pub(super) fn under(db: &Connection, path: &[GrantId], most: usize) -> Result<Vec<EvictedGrant>> {
    /// It sorts after every path that can follow a prefix.
    const BEYOND: [u8; 1024] = [u8::MAX; 1024];
    let first = pack(path);
    let bounds = (&first, [&first[..], &BEYOND].concat(), clamp(most as u64));
    select(db, "SELECT body FROM evicted WHERE path >= ?1 AND path < ?2 LIMIT ?3", bounds)
}

pub(super) fn contains(db: &Connection, id: GrantId) -> Result<bool> {
    let mut query = db.prepare_cached("SELECT 1 FROM evicted WHERE id = ?1")?;
    Ok(query.exists([id.0.cast_signed()])?)
}

fn store(db: &Connection, statement: &str, evicted: &EvictedGrant, revision: u64) -> Result<()> {
    let EvictedGrant { grant, path, name_digest } = evicted;
    let has_text = grant.stage != Stage::Erased;
    db.prepare_cached(statement)?.execute((
        grant.id.0.cast_signed(),
        has_text.then(|| pack(path)),
        has_text.then(|| hint(name_digest)),
        (!grant.delegated).then(|| hint(&grant.digest)),
        grant.delegated.then_some(revision),
        records::encode(evicted)?,
    ))?;
    Ok(())
}

fn select(db: &Connection, query: &str, params: impl Params) -> Result<Vec<EvictedGrant>> {
    let details = |evicted: &EvictedGrant| {
        let id = evicted.grant.id;
        Ok(texts::details(db, vec![id], u64::MAX)?.remove(&id).unwrap_or_default())
    };
    let mut query = db.prepare_cached(query)?;
    let decode =
        |row: &rusqlite::Row<'_>| records::decode_evicted(row.get::<_, String>(0)?, details);
    query.query_and_then(params, decode)?.collect()
}

/// Enough to find a row by, and short, since an index that is in no order is costly to write.
fn hint(digest: &Digest) -> i64 {
    digest.prefix().cast_signed() >> 32
}
