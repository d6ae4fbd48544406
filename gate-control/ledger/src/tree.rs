//! The grants and their indexes. Every edit passes through here, so the indexes cannot drift.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Bound::{Excluded, Included, Unbounded};

use gate_protocol::MAX_DEPTH;
use jiff::Timestamp;

use super::grant::{Grant, Stage, Usage};
use super::{Digest, GrantId};

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Tree {
    grants: BTreeMap<GrantId, Box<Grant>>,
    names: BTreeMap<String, GrantId>,
    digests: HashMap<Digest, GrantId>,
    children: BTreeSet<(GrantId, GrantId)>,
    live_children: HashMap<GrantId, u64>,
    /// How many grants have not ended, by themselves or with an ancestor.
    live: u64,
    /// Those with an ending of their own, by the revision that stopped them.
    ended: BTreeSet<(u64, GrantId)>,
    changes: BTreeSet<(u64, GrantId)>,
    timers: BTreeSet<(Timestamp, GrantId)>,
    staged: BTreeSet<(u64, GrantId)>,
}

impl Tree {
    pub fn get(&self, id: GrantId) -> Option<&Grant> {
        self.grants.get(&id).map(Box::as_ref)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Grant> {
        self.grants.values().map(Box::as_ref)
    }

    /// In the order of ids, from `first` on.
    pub fn by_id(&self, first: GrantId) -> impl Iterator<Item = &Grant> {
        self.grants.range(first..).map(|(_, grant)| grant.as_ref())
    }

    pub fn len(&self) -> usize {
        self.grants.len()
    }

    /// Staged grants are found too, since their names are taken.
    pub fn named(&self, name: &str) -> Option<&Grant> {
        self.get(*self.names.get(name)?)
    }

    /// By its path, or by `id:HEX`.
    pub fn find(&self, name: &str) -> Option<&Grant> {
        match name.strip_prefix("id:") {
            Some(id) => self.get(GrantId::try_from(id.to_owned()).ok()?),
            None => self.named(name),
        }
    }

    pub fn with_digest(&self, digest: &Digest) -> Option<&Grant> {
        self.get(*self.digests.get(digest)?)
    }

    /// In the order of names, from `first` on.
    pub fn by_name(&self, first: &str) -> impl Iterator<Item = &Grant> + use<'_> {
        self.names.range::<str, _>((Included(first), Unbounded)).filter_map(|(_, id)| self.get(*id))
    }

    /// The same, for those right below `prefix`: a path and a slash, or nothing. It jumps over
    /// what is below them.
    pub fn level<'a>(
        &'a self,
        prefix: &'a str,
        first: &str,
    ) -> impl Iterator<Item = &'a Grant> + use<'a> {
        let mut from = prefix.max(first).to_owned();
        std::iter::from_fn(move || {
            loop {
                let grant = self.by_name(&from).next()?;
                let name = &grant.details.name;
                match name.strip_prefix(prefix)?.split_once('/') {
                    // `0` follows `/`.
                    Some((above, _)) => from = format!("{prefix}{above}0"),
                    None => {
                        from = format!("{name}\0");
                        return Some(grant);
                    }
                }
            }
        })
    }

    /// The grant, then each ancestor.
    pub fn ancestors(&self, id: GrantId) -> impl Iterator<Item = &Grant> {
        std::iter::successors(self.get(id), |grant| self.get(grant.parent?))
    }

    pub fn is_within(&self, id: GrantId, top: GrantId) -> bool {
        self.ancestors(id).any(|grant| grant.id == top)
    }

    pub fn is_metered(&self, id: GrantId) -> bool {
        self.ancestors(id).any(Grant::is_limited)
    }

    pub fn children(&self, id: GrantId) -> impl Iterator<Item = &Grant> {
        let pairs = self.children.range((id, GrantId::MIN)..=(id, GrantId::MAX));
        pairs.filter_map(|(_, child)| self.get(*child)).filter(|child| !child.is_staged())
    }

    /// The grant and all below it, parents first.
    pub fn subtree(&self, id: GrantId) -> impl Iterator<Item = &Grant> {
        let mut levels = Vec::new();
        std::iter::successors(self.get(id), move |last| {
            levels.push(self.children(last.id));
            loop {
                match levels.last_mut()?.next() {
                    None => levels.pop(),
                    next => return next,
                };
            }
        })
    }

    /// Those of `ids` that are not below another of them, without repeats.
    pub fn topmost(&self, ids: impl IntoIterator<Item = GrantId>) -> Vec<GrantId> {
        let ids = BTreeSet::from_iter(ids);
        let covered = |id| self.ancestors(id).skip(1).any(|above| ids.contains(&above.id));
        ids.iter().copied().filter(|id| !covered(*id)).collect()
    }

    pub fn live_children(&self, id: GrantId) -> u64 {
        self.live_children.get(&id).copied().unwrap_or(0)
    }

    /// How many have ended, by themselves or with an ancestor.
    pub(super) fn ended_count(&self) -> usize {
        self.grants.len().saturating_sub(self.live.try_into().unwrap_or(usize::MAX))
    }

    /// Those with an ending of their own, the earliest first.
    pub(super) fn ended(&self) -> impl Iterator<Item = &Grant> {
        self.ended.iter().filter_map(|(_, id)| self.get(*id))
    }

    /// Grants in the order of their last change, after that place in it.
    pub fn changed_after(&self, place: (u64, GrantId)) -> impl Iterator<Item = &Grant> {
        self.changes.range((Excluded(place), Unbounded)).filter_map(|(_, id)| self.get(*id))
    }

    /// The place of the last that [`Self::changed_after`] would give.
    pub fn last_change(&self) -> Option<(u64, GrantId)> {
        self.changes.last().copied()
    }

    /// Grants in the order in which they fall due.
    pub fn timers(&self) -> impl Iterator<Item = (Timestamp, &Grant)> {
        self.timers.iter().filter_map(|(due, id)| Some((*due, self.get(*id)?)))
    }

    /// In the order of creation, so parents first.
    pub fn staged(&self) -> impl DoubleEndedIterator<Item = GrantId> + ExactSizeIterator {
        self.staged.iter().map(|(_, id)| *id)
    }

    /// Builds every index at once, which is several times quicker than inserting each grant.
    pub(super) fn of(mut grants: Vec<Grant>) -> Self {
        grants.sort_unstable_by_key(|grant| grant.id);
        count_live(&mut grants);
        let mut tree = Self::default();
        let marks = Vec::from_iter(grants.iter().map(Marks::of));
        marks.iter().for_each(|it| tree.count(it, 1));
        let named = grants.iter().filter(|it| !it.details.name.is_empty());
        Self {
            names: named.map(|it| (it.details.name.clone(), it.id)).collect(),
            digests: marks.iter().map(|it| (it.digest, it.id)).collect(),
            children: grants.iter().filter_map(|it| Some((it.parent?, it.id))).collect(),
            ended: marks.iter().filter_map(|it| it.ended).collect(),
            changes: marks.iter().filter_map(|it| it.changed).collect(),
            timers: marks.iter().filter_map(|it| it.due).collect(),
            staged: marks.iter().filter_map(|it| it.staged).collect(),
            grants: grants.into_iter().map(|it| (it.id, Box::new(it))).collect(),
            ..tree
        }
    }

    pub(super) fn insert(&mut self, grant: Grant) {
        let (id, marks) = (grant.id, Marks::of(&grant));
        if !grant.details.name.is_empty() {
            self.names.insert(grant.details.name.clone(), id);
        }
        self.digests.insert(grant.digest, id);
        self.children.extend(grant.parent.map(|parent| (parent, id)));
        self.mark(None, Some(marks));
        self.grants.insert(id, Box::new(grant));
    }

    pub(super) fn remove(&mut self, id: GrantId) -> Option<Grant> {
        let grant = self.grants.remove(&id)?;
        self.names.remove(&grant.details.name);
        self.digests.remove(&grant.digest);
        if let Some(parent) = grant.parent {
            self.children.remove(&(parent, id));
        }
        self.mark(Some(Marks::of(&grant)), None);
        Some(*grant)
    }

    /// `edit` leaves the grant's name and parent alone.
    pub(super) fn edit(&mut self, id: GrantId, edit: impl FnOnce(&mut Grant)) {
        let Some(grant) = self.grants.get_mut(&id) else { return };
        let before = Marks::of(grant);
        edit(grant);
        let after = Marks::of(grant);
        if before.digest != after.digest {
            self.digests.remove(&before.digest);
            self.digests.insert(after.digest, id);
        }
        self.mark(Some(before), Some(after));
    }

    pub(super) fn erase_text(&mut self, id: GrantId) {
        if let Some(grant) = self.grants.get_mut(&id) {
            self.names.remove(&std::mem::take(&mut grant.details).name);
        }
    }

    /// No index depends on usage.
    pub(super) fn usage_mut(&mut self, id: GrantId) -> Option<&mut Usage> {
        self.grants.get_mut(&id).map(|grant| &mut grant.usage)
    }

    fn mark(&mut self, before: Option<Marks>, after: Option<Marks>) {
        fn shift<T: Ord>(index: &mut BTreeSet<T>, [before, after]: [Option<T>; 2]) {
            if before != after {
                before.map(|it| index.remove(&it));
                index.extend(after);
            }
        }
        let both = [before, after];
        shift(&mut self.ended, both.map(|it| it?.ended));
        shift(&mut self.changes, both.map(|it| it?.changed));
        shift(&mut self.timers, both.map(|it| it?.due));
        shift(&mut self.staged, both.map(|it| it?.staged));
        before.inspect(|it| self.count(it, -1));
        after.inspect(|it| self.count(it, 1));
    }

    fn count(&mut self, marks: &Marks, step: i64) {
        self.live = self.live.saturating_add_signed(step * marks.live.cast_signed());
        if let Some(parent) = marks.live_under {
            let count = self.live_children.remove(&parent).unwrap_or(0).saturating_add_signed(step);
            self.live_children.extend((count > 0).then_some((parent, count)));
        }
    }
}

/// One grant's places in the indexes that an edit can move.
#[derive(Clone, Copy)]
struct Marks {
    id: GrantId,
    digest: Digest,
    ended: Option<(u64, GrantId)>,
    changed: Option<(u64, GrantId)>,
    due: Option<(Timestamp, GrantId)>,
    staged: Option<(u64, GrantId)>,
    /// The parent, if it counts as one of that grant's live children.
    live_under: Option<GrantId>,
    /// For a root, the live grants of its tree.
    live: u64,
}

impl Marks {
    fn of(grant: &Grant) -> Self {
        let id = grant.id;
        let is_retired = matches!(grant.stage, Stage::Archived | Stage::Erased);
        Self {
            id,
            digest: grant.digest,
            ended: grant.ending.map(|_| (grant.stopped_at, id)),
            changed: (!grant.is_staged()).then_some((grant.changed_at, id)),
            due: grant.next_due().map(|due| (due, id)),
            staged: if let Stage::Staged(order) = grant.stage { Some((order, id)) } else { None },
            live_under: grant.parent.filter(|_| grant.ending.is_none() && !is_retired),
            live: if grant.parent.is_none() { grant.live_weight() } else { 0 },
        }
    }
}

/// Sets each `live_below`, of grants that are sorted by id.
fn count_live(grants: &mut [Grant]) {
    let find = |id| grants.binary_search_by_key(&id, |it| it.id).ok();
    // For each that passes its count up, the parent's place.
    let up =
        Vec::from_iter(grants.iter().map(|it| find(it.parent.filter(|_| it.ending.is_none())?)));
    grants.iter_mut().for_each(|grant| grant.live_below = 0);
    for first in &up {
        for above in std::iter::successors(*first, |at| up[*at]).take(MAX_DEPTH) {
            grants[above].live_below += 1;
        }
    }
}
