//! Writes grants' records into their cells and the tables.
//!
//! An update holds only each grant's latest state, so the order of the original changes is lost.
//! Applying every restriction before any loosening never shows a state laxer than both ends.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use gate_protocol::{KeyDigest, MAX_DEPTH, wire};

use super::deadlines::Deadlines;
use super::decode::GrantRecord;
use crate::error::LinkError;
use crate::protocol::common_models;
use crate::shared::Shared;
use crate::table::Edits;
use crate::token_path::{Cell, Restrictions};

/// A record, with what the tables had for it. They do not change until its update ends, so the
/// look-ups are made part by part, and the end of a long update does not keep heartbeats waiting.
#[derive(Debug)]
pub(super) struct PendingGrant {
    pub(super) record: GrantRecord,
    pub(super) known: Option<KnownGrant>,
}

#[derive(Debug)]
pub(super) struct KnownGrant {
    pub(super) cell: Arc<Cell>,
    has_same_key: bool,
    /// Whether the table of keys needs no edit.
    is_listed: bool,
}

impl PendingGrant {
    pub(super) fn look_up(shared: &Shared, record: GrantRecord) -> Self {
        let known = shared.grants.get(&record.id).map(|(cell, key)| {
            let has_same_key = record.key == Some(key);
            let is_listed = has_same_key
                && shared.keys.get(&key).is_some_and(|(_, listed)| listed == record.generation);
            KnownGrant { cell, has_same_key, is_listed }
        });
        Self { record, known }
    }
}

/// What an update builds on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Base {
    /// The gate's own revision.
    Revision,
    /// Nothing, so a grant that it does not mention no longer exists.
    Scratch,
    /// The same, in a history that is new to the gate, where a generation may mean another key.
    NewHistory,
}

/// What one part of an update newly restricted.
#[derive(Default)]
pub(super) struct Stops {
    pub(super) grants: BTreeMap<u64, Stop>,
    /// The revision that paused the fleet.
    pub(super) fleet: Option<u64>,
    pub(super) models: Vec<wire::PausedModel>,
    /// The grants that have lost a model, each with the revision of that stop.
    pub(super) narrowed: Vec<(u64, u64)>,
}

pub(super) struct Stop {
    pub(super) revision: u64,
    /// Only the key changed, which ends the grant's own permits and none below it.
    pub(super) key_only: bool,
    pub(super) is_final: bool,
}

impl Stops {
    pub(super) fn is_empty(&self) -> bool {
        self.grants.is_empty() && self.fleet.is_none() && self.models.is_empty()
    }
}

/// Applies the restricting half of each record, at once.
pub(super) fn restrict(
    shared: &Shared,
    deadlines: &mut Deadlines,
    grants: &[PendingGrant],
) -> Stops {
    let (mut stops, mut any_overdue) = (Stops::default(), false);
    for PendingGrant { record, known } in grants {
        let Some(KnownGrant { cell, .. }) = known else { continue };
        if record.key.is_none() && cell.is_ended() {
            continue;
        }
        any_overdue |= record.deadline_ns.is_some_and(|it| deadlines.tighten(shared, cell, it));
        if record.key.is_some() && narrow(shared, cell, &record.models) {
            stops.narrowed.push((record.id, record.narrowed_at));
        }
        let before = cell.state();
        let added = record.restrictions.without(before.restrictions()).reason();
        let rotated = record.generation != before.generation();
        if added.is_some() || rotated {
            shared.atomics.restrict(cell, record.generation, record.restrictions);
            let is_final = rotated || added.is_some_and(|reason| reason.is_final());
            let stop = Stop { revision: record.stopped_at, key_only: added.is_none(), is_final };
            stops.grants.insert(record.id, stop);
        }
    }
    if any_overdue {
        shared.wake_waiters();
    }
    stops
}

/// Takes away the models that are not among these, and returns whether there were any.
fn narrow(shared: &Shared, cell: &Cell, models: &[String]) -> bool {
    let before = cell.models.load();
    let kept = (**before != models).then(|| common_models(&before, models));
    let Some(kept) = kept.filter(|kept| *kept != **before) else { return false };
    cell.models.store(kept.into());
    shared.atomics.note_narrowing(cell);
    true
}

/// Applies the rest of a whole update to the cells.
pub(super) fn apply(
    shared: &Shared,
    deadlines: &mut Deadlines,
    pending: Vec<PendingGrant>,
    base: Base,
) -> Result<TableEdits, LinkError> {
    // Only large, flat allocations are made for the work, since only those go back to the system.
    let mut places = Vec::from_iter(pending.iter().map(|grant| grant.record.id).zip(0_usize..));
    // A grant that changed while the update was being sent appears twice; the later one counts.
    places.sort_unstable_by_key(|&(id, place)| (id, Reverse(place)));
    places.dedup_by_key(|(id, _)| *id);
    let place_of = |id| Some(places[places.binary_search_by_key(&id, |&(id, _)| id).ok()?].1);
    let mut pending = Vec::from_iter(pending.into_iter().map(Some));
    let (keys, grants) = (Edits::with_capacity(places.len()), HashMap::with_capacity(places.len()));
    let mut edits = TableEdits { scopes: HashSet::new(), keys, grants };
    if base != Base::Revision {
        for id in shared.grants.keys().into_iter().filter(|&id| place_of(id).is_none()) {
            edits.forget(shared, id);
        }
        let gone = deadlines.grants().filter(|&id| place_of(id).is_none());
        Vec::from_iter(gone).into_iter().for_each(|id| deadlines.remove(id));
    }
    let mut chain = Vec::new();
    for &(_, place) in &places {
        // Parents first, since a cell points to its parent's.
        let mut next = Some(place);
        while let Some(grant) = next.and_then(|place| pending[place].take()) {
            next = grant.record.parent.and_then(place_of);
            chain.push(grant);
        }
        while let Some(grant) = chain.pop() {
            edits.store(shared, deadlines, grant, base)?;
        }
    }
    Ok(edits)
}

pub(super) struct TableEdits {
    /// Grants with the same models share one list.
    scopes: HashSet<Arc<Vec<String>>>,
    keys: Edits<KeyDigest, (Arc<Cell>, u32)>,
    grants: HashMap<u64, Option<(Arc<Cell>, KeyDigest)>>,
}

impl TableEdits {
    /// The revision goes between the tables. Whoever sees it finds its grants by id, and whoever
    /// finds a new key writes a ticket no older than that key.
    pub(super) fn publish(mut self, shared: &Shared, position: &wire::Position) {
        shared.grants.apply(&mut Vec::from_iter(self.grants));
        shared.applied.set(position.history, position.revision);
        shared.keys.apply(&mut self.keys);
    }

    fn find(&self, shared: &Shared, id: u64) -> Option<(Arc<Cell>, KeyDigest)> {
        self.grants.get(&id).cloned().unwrap_or_else(|| shared.grants.get(&id))
    }

    fn scope(&mut self, models: Vec<String>) -> Arc<Vec<String>> {
        self.scopes.get(&models).cloned().unwrap_or_else(|| {
            let scope = Arc::from(models);
            self.scopes.insert(Arc::clone(&scope));
            scope
        })
    }

    fn forget(&mut self, shared: &Shared, id: u64) {
        let Some((cell, key)) = self.find(shared, id) else { return };
        if !cell.is_ended() {
            shared.atomics.restrict(&cell, cell.state().generation(), Restrictions::REVOKED);
        }
        self.grants.insert(id, None);
        self.keys.push((key, None));
    }

    fn store(
        &mut self,
        shared: &Shared,
        deadlines: &mut Deadlines,
        PendingGrant { record, known }: PendingGrant,
        base: Base,
    ) -> Result<(), LinkError> {
        let Some(key) = record.key else {
            self.forget(shared, record.id);
            deadlines.remove(record.id);
            return Ok(());
        };
        let parent = record.parent.map(|id| {
            let parent = self.find(shared, id).map(|(cell, _)| cell);
            let parent = parent.filter(|parent| parent.ancestors().count() < MAX_DEPTH);
            parent.ok_or(LinkError::Protocol("a grant whose parent is missing, or too deep"))
        });
        let parent = parent.transpose()?;

        // A restored history can revive a grant, or give another key a generation that was used
        // before. The grant gets a new cell: permits on the old one, and below it, end for good.
        let is_new = known.is_none();
        let existing = known.filter(|KnownGrant { cell, has_same_key, .. }| {
            let lifted = cell.state().restrictions().without(record.restrictions);
            !lifted.intersects(Restrictions::PERMANENT)
                && (base != Base::NewHistory || *has_same_key)
                && cell.parent.as_ref().map(Arc::as_ptr) == parent.as_ref().map(Arc::as_ptr)
        });
        let cell = match existing {
            Some(KnownGrant { cell, is_listed, .. }) => {
                shared.atomics.set(&cell, record.generation, record.restrictions);
                deadlines.set(shared, &cell, record.deadline_ns);
                if **cell.models.load() != record.models {
                    // Its narrowing half was applied as it came.
                    cell.models.store(self.scope(record.models));
                }
                if is_listed {
                    return Ok(());
                }
                self.keys.extend(shared.grants.get(&record.id).map(|(_, old)| (old, None)));
                cell
            }
            None => {
                if !is_new {
                    self.forget(shared, record.id);
                }
                let GrantRecord { id, generation, restrictions, models, metered, .. } = record;
                let cell =
                    Arc::new(Cell::new(id, parent, generation, restrictions, self.scope(models)));
                cell.balance.reset(metered);
                deadlines.set(shared, &cell, record.deadline_ns);
                cell
            }
        };
        self.keys.push((key, Some((Arc::clone(&cell), record.generation))));
        self.grants.insert(record.id, Some((cell, key)));
        Ok(())
    }
}
