//! Users' text, and whose erasure takes each. `schema.sql` says what may be done to a row.

use std::collections::{BTreeMap, HashMap, HashSet};

use ledger::{ApprovalId, Details, Entry, Event, GrantId};
use rusqlite::Connection;
use rusqlite::types::ValueRef;

use super::{clamp, pack, unpack};
use crate::seal::{self, NOTE_SLOT};
use crate::{Result, Sealed};

/// As many as fit in a row that needs no overflow page.
const SUBJECTS_PER_ROW: usize = 128;

/// Where a text is from, and what it is about.
#[derive(Clone, Copy, Debug)]
pub(super) struct Source {
    pub(super) revision: u64,
    pub(super) slot: u64,
    /// Absent for a note.
    pub(super) grant: Option<GrantId>,
    pub(super) approval: Option<ApprovalId>,
}

/// Returns its id. Text about an action stays out of `texts_by_grant`, since a load reads through that.
pub(super) fn insert(db: &Connection, source: Source, salted: &[u8]) -> Result<i64> {
    let Source { revision, slot, grant, approval } = source;
    let described = grant.filter(|_| approval.is_none()).map(|id| id.0.cast_signed());
    let row = (revision, slot, described, approval.map(|id| id.0.cast_signed()), salted);
    let id =
        db.prepare_cached("INSERT INTO texts VALUES (NULL, ?1, ?2, ?3, ?4, ?5)")?.insert(row)?;
    link(db, id, grant.filter(|_| approval.is_some()))?;
    Ok(id)
}

/// The note of a task is linked to its grants by the chunks, so that no entry has to link them all.
pub(super) fn insert_all(db: &Connection, entry: &Entry, sealed: &Sealed) -> Result<()> {
    let (revision, events) = (sealed.revision, || entry.changes.iter().map(|change| &change.event));
    for (&slot, salted) in &sealed.texts {
        let event = slot
            .checked_sub(NOTE_SLOT + 1)
            .and_then(|index| Some(&entry.changes.get(index)?.event));
        let (grant, approval) = (event.and_then(Event::grant), event.and_then(Event::approval));
        let id = insert(db, Source { revision, slot: slot as u64, grant, approval }, salted)?;
        for event in events().take_while(|_| slot == NOTE_SLOT) {
            match event {
                Event::TaskBegun { .. } => defer_links(db, revision, id, event)?,
                _ => link(db, id, event.subjects())?,
            }
        }
    }
    if let Some(&Event::TaskAdvanced { task, done, .. }) = events().next() {
        let mut take = db.prepare_cached(
            "DELETE FROM unlinked_subjects WHERE task = ?1 AND place < ?2 RETURNING text_id, grants",
        )?;
        let rows = take.query_map((task, done), |row| Ok((row.get(0)?, row.get(1)?)))?;
        for (id, grants) in rows.collect::<rusqlite::Result<Vec<(i64, Vec<u8>)>>>()? {
            link(db, id, unpack(&grants))?;
        }
    }
    Ok(())
}

/// Overwrites all text about those grants.
pub(super) fn erase(db: &Connection, grants: impl IntoIterator<Item = GrantId>) -> Result<()> {
    let grants = HashSet::<GrantId>::from_iter(grants);
    if grants.is_empty() {
        return Ok(());
    }
    let mut overwrite = db.prepare_cached(
        "UPDATE texts SET text = zeroblob(length(text))
         WHERE grant_id = ?1 OR id IN (SELECT text_id FROM note_subjects WHERE grant_id = ?1)",
    )?;
    grants.iter().try_for_each(|id| overwrite.execute([id.0.cast_signed()]).map(drop))?;

    let mut unlinked = db.prepare_cached("SELECT text_id, grants FROM unlinked_subjects")?;
    let (mut rows, mut notes) = (unlinked.query([])?, HashSet::new());
    while let Some(row) = rows.next()? {
        if unpack(bytes(row.get_ref(1)?)?).any(|id| grants.contains(&id)) {
            notes.insert(row.get::<_, u64>(0)?);
        }
    }
    for id in notes {
        zero(db, id)?;
        db.execute("DELETE FROM unlinked_subjects WHERE text_id = ?1", [id])?;
    }
    Ok(())
}

pub(super) fn zero(db: &Connection, id: u64) -> Result<()> {
    let overwrite = "UPDATE texts SET text = zeroblob(length(text)) WHERE id = ?1";
    Ok(db.prepare_cached(overwrite)?.execute([id]).map(drop)?)
}

/// By slot, less those that are erased.
pub(super) fn of_entry(db: &Connection, revision: u64) -> Result<BTreeMap<usize, Vec<u8>>> {
    let mut query = db.prepare_cached("SELECT slot, text FROM texts WHERE revision = ?1")?;
    let texts = query.query_map([revision], |row| Ok((row.get(0)?, row.get(1)?)))?;
    let mut texts = texts.collect::<rusqlite::Result<BTreeMap<_, Vec<u8>>>>()?;
    texts.retain(|_, text| !is_erased(text));
    Ok(texts)
}

/// With its slot. Pruning leaves zeros where a text was before it was moved.
pub(super) fn of_approval(
    db: &Connection,
    id: ApprovalId,
    revision: u64,
) -> Result<Option<(u64, Vec<u8>)>> {
    let mut query =
        db.prepare_cached("SELECT slot, text FROM texts WHERE revision = ?1 AND approval = ?2")?;
    let key = (revision, id.0.cast_signed());
    let texts = query.query_map(key, |row| Ok((row.get(0)?, row.get::<_, Vec<u8>>(1)?)))?;
    let texts = texts.collect::<rusqlite::Result<Vec<_>>>()?;
    Ok(texts.into_iter().find(|(_, text)| !is_erased(text)))
}

/// The details of those grants as of that revision. An erased grant has none.
pub(super) fn details(
    db: &Connection,
    grants: Vec<GrantId>,
    revision: u64,
) -> Result<HashMap<GrantId, Details>> {
    let mut all = HashMap::<_, Details>::with_capacity(grants.len());
    visit_details(db, grants, revision, |grant, _, _, salted| {
        all.entry(grant).or_default().merge(seal::unsalt(salted)?);
        Ok(())
    })?;
    Ok(all)
}

/// Shows each text that their details are made of, with its revision and slot, the oldest first.
pub(super) fn visit_details(
    db: &Connection,
    mut grants: Vec<GrantId>,
    revision: u64,
    mut visit: impl FnMut(GrantId, u64, u64, &[u8]) -> Result<()>,
) -> Result<()> {
    let mut query = db.prepare_cached(
        "SELECT grant_id, revision, slot, text FROM texts INDEXED BY texts_by_grant
         WHERE grant_id BETWEEN ?1 AND ?2 AND approval IS NULL AND revision <= ?3
         ORDER BY grant_id, revision",
    )?;
    let signed = |id: &GrantId| id.0.cast_signed();
    grants.sort_unstable_by_key(signed);
    for run in grants.chunk_by(|one, next| signed(one).checked_add(1) == Some(signed(next))) {
        let range = (run.first().map(signed), run.last().map(signed), clamp(revision));
        let mut rows = query.query(range)?;
        while let Some(row) = rows.next()? {
            let grant = GrantId(row.get::<_, i64>(0)?.cast_unsigned());
            let salted = bytes(row.get_ref(3)?)?;
            if !is_erased(salted) {
                visit(grant, row.get(1)?, row.get(2)?, salted)?;
            }
        }
    }
    Ok(())
}

pub(super) fn is_erased(text: &[u8]) -> bool {
    text.iter().all(|byte| *byte == 0)
}

/// A column of text or a blob, without a copy.
pub(super) fn bytes(value: ValueRef<'_>) -> rusqlite::Result<&[u8]> {
    Ok(value.as_bytes()?)
}

fn link(db: &Connection, text: i64, grants: impl IntoIterator<Item = GrantId>) -> Result<()> {
    for grant in grants {
        (db.prepare_cached("INSERT OR IGNORE INTO note_subjects VALUES (?1, ?2)")?)
            .execute([grant.0.cast_signed(), text])?;
    }
    Ok(())
}

fn defer_links(db: &Connection, task: u64, text: i64, begun: &Event) -> Result<()> {
    let mut add =
        db.prepare_cached("INSERT INTO unlinked_subjects VALUES (NULL, ?1, ?2, ?3, ?4)")?;
    for (row, grants) in Vec::from_iter(begun.subjects()).chunks(SUBJECTS_PER_ROW).enumerate() {
        add.execute((task, row * SUBJECTS_PER_ROW, text, pack(grants)))?;
    }
    Ok(())
}
