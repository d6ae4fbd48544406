//! Writes grants' records into their cells and the tables.
//!
//! An update holds only each grant's latest state, so the order of the original changes is lost.
//! Applying every restriction before any loosening never shows a state laxer than both ends.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::update::Record;
use crate::cache::Cache;
use crate::error::LinkError;
use crate::key::KeyDigest;
use crate::protocol::{MAX_DEPTH, wire};
use crate::table::Edits;
use crate::token_path::{Cell, Restrictions};

/// What one part of an update newly restricted.
#[derive(Default)]
pub(super) struct Stops {
    pub(super) grants: HashMap<u64, Stop>,
    pub(super) fleet: bool,
}

pub(super) struct Stop {
    pub(super) revision: u64,
    /// Only the key changed, which ends the grant's own permits and none below it.
    pub(super) key_only: bool,
    pub(super) is_final: bool,
}

impl Stops {
    pub(super) fn is_empty(&self) -> bool {
        self.grants.is_empty() && !self.fleet
    }
}

/// Applies the restricting half of each record, at once.
pub(super) fn restrict(cache: &Cache, records: &[Record]) -> Stops {
    let mut stops = Stops::default();
    for record in records {
        let Some((cell, _)) = cache.grants.get(&record.id) else { continue };
        let before = cell.state();
        let added = record.restrictions.without(before.restrictions()).reason();
        let rotated = record.generation != before.generation();
        if added.is_some() || rotated {
            cache.authority.restrict(&cell, record.generation, record.restrictions);
            let is_final = rotated || added.is_some_and(|reason| reason.is_final());
            let stop = Stop { revision: record.stopped_at, key_only: added.is_none(), is_final };
            stops.grants.insert(record.id, stop);
        }
    }
    stops
}

/// Applies the rest of a whole update to the cells. With `from_scratch`, a grant that it does not
/// mention no longer exists.
pub(super) fn apply(
    cache: &Cache,
    records: Vec<Record>,
    from_scratch: bool,
) -> Result<TableEdits, LinkError> {
    // A grant that changed while the update was being sent appears twice; the later one counts.
    let mut records: BTreeMap<u64, Record> = records.into_iter().map(|r| (r.id, r)).collect();
    let mut edits = TableEdits::default();
    if from_scratch {
        for id in cache.grants.keys().into_iter().filter(|id| !records.contains_key(id)) {
            edits.forget(cache, id);
        }
    }
    while let Some((_, record)) = records.pop_first() {
        // Parents first, since a cell points to its parent's.
        let mut line = vec![record];
        while let Some(parent) = line.last().and_then(|last| records.remove(&last.parent?)) {
            line.push(parent);
        }
        line.into_iter().rev().try_for_each(|record| edits.store(cache, record, from_scratch))?;
    }
    Ok(edits)
}

#[derive(Default)]
pub(super) struct TableEdits {
    keys: Edits<KeyDigest, (Arc<Cell>, u32)>,
    grants: Edits<u64, (Arc<Cell>, KeyDigest)>,
}

impl TableEdits {
    /// The revision goes between the tables. Whoever sees it finds its grants by id, and whoever
    /// finds a new key writes a ticket no older than that key.
    pub(super) fn publish(self, cache: &Cache, position: &wire::Position) {
        cache.grants.apply(self.grants);
        cache.applied.store(Arc::new((position.history, position.revision)));
        cache.keys.apply(self.keys);
    }

    fn find(&self, cache: &Cache, id: u64) -> Option<(Arc<Cell>, KeyDigest)> {
        self.grants.get(&id).cloned().unwrap_or_else(|| cache.grants.get(&id))
    }

    fn forget(&mut self, cache: &Cache, id: u64) {
        let Some((cell, key)) = self.find(cache, id) else { return };
        if !cell.is_ended() {
            cache.authority.restrict(&cell, cell.state().generation(), Restrictions::REVOKED);
        }
        self.grants.insert(id, None);
        self.keys.entry(key).or_insert(None);
    }

    fn store(
        &mut self,
        cache: &Cache,
        record: Record,
        from_scratch: bool,
    ) -> Result<(), LinkError> {
        let Some(key) = record.key else {
            self.forget(cache, record.id);
            return Ok(());
        };
        let parent = record.parent.map(|id| {
            let parent = self.find(cache, id).map(|(cell, _)| cell);
            let parent = parent.filter(|parent| parent.lineage().count() < MAX_DEPTH);
            parent.ok_or(LinkError::Protocol("a grant whose parent is missing, or too deep"))
        });
        let parent = parent.transpose()?;

        // A restored history can revive a grant, or give another key a generation that was used
        // before. The grant gets a new cell: permits on the old one, and below it, end for good.
        let existing = self.find(cache, record.id).filter(|(cell, old_key)| {
            let lifted = cell.state().restrictions().without(record.restrictions);
            !lifted.intersects(Restrictions::PERMANENT)
                && (!from_scratch || *old_key == key)
                && cell.models == record.models // A scope is fixed with its cell.
                && cell.parent.as_ref().map(Arc::as_ptr) == parent.as_ref().map(Arc::as_ptr)
        });
        let cell = match existing {
            Some((cell, old_key)) => {
                cache.authority.set(&cell, record.generation, record.restrictions);
                let listed = cache.keys.get(&key).map(|(_, generation)| generation);
                if old_key == key && listed == Some(record.generation) {
                    return Ok(());
                }
                self.keys.entry(old_key).or_insert(None);
                cell
            }
            None => {
                self.forget(cache, record.id);
                let Record { id, generation, restrictions, models, metered, .. } = record;
                let cell = Cell::new(id, parent, generation, restrictions, models);
                cell.balance.reset(metered);
                Arc::new(cell)
            }
        };
        self.keys.insert(key, Some((Arc::clone(&cell), record.generation)));
        self.grants.insert(record.id, Some((cell, key)));
        Ok(())
    }
}
