//! The grants and their indexes. Every edit passes through here, so the indexes cannot drift.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Bound::{Excluded, Included, Unbounded};

use jiff::Timestamp;

use super::grant::{Grant, Stage, Usage};
use super::{Digest, GrantId};

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Tree {
    grants: BTreeMap<GrantId, Grant>,
    names: BTreeMap<String, GrantId>,
    digests: HashMap<Digest, GrantId>,
    children: BTreeSet<(GrantId, GrantId)>,
    live_children: HashMap<GrantId, u64>,
    tree_sizes: HashMap<GrantId, u64>,
    changes: BTreeSet<(u64, GrantId)>,
    timers: BTreeSet<(Timestamp, GrantId)>,
    staged: BTreeSet<(u64, GrantId)>,
}

impl Tree {
    pub fn get(&self, id: GrantId) -> Option<&Grant> {
        self.grants.get(&id)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Grant> {
        self.grants.values()
    }

    pub fn len(&self) -> usize {
        self.grants.len()
    }

    /// Staged grants are found too, since their names are taken.
    pub fn named(&self, name: &str) -> Option<&Grant> {
        self.get(*self.names.get(name)?)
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
        self.ancestors(id).any(|grant| grant.budget.is_some())
    }

    pub fn children(&self, id: GrantId) -> impl Iterator<Item = &Grant> {
        let pairs = self.children.range((id, GrantId::MIN)..=(id, GrantId::MAX));
        pairs.filter_map(|(_, child)| self.get(*child)).filter(|child| !child.is_staged())
    }

    /// The grant and all below it, parents first.
    pub(crate) fn subtree(&self, id: GrantId) -> impl Iterator<Item = &Grant> {
        let mut stack = Vec::from_iter(self.get(id));
        std::iter::from_fn(move || {
            let grant = stack.pop()?;
            stack.extend(self.children(grant.id));
            Some(grant)
        })
    }

    /// Those of `ids` that are not below another of them, without repeats.
    pub(crate) fn topmost(&self, ids: impl IntoIterator<Item = GrantId>) -> Vec<GrantId> {
        let ids = BTreeSet::from_iter(ids);
        let covered = |id| self.ancestors(id).skip(1).any(|above| ids.contains(&above.id));
        ids.iter().copied().filter(|id| !covered(*id)).collect()
    }

    pub fn live_children(&self, id: GrantId) -> u64 {
        self.live_children.get(&id).copied().unwrap_or(0)
    }

    pub(crate) fn tree_size(&self, root: GrantId) -> u64 {
        self.tree_sizes.get(&root).copied().unwrap_or(0)
    }

    /// Grants in the order of their last change, after that place in it.
    pub fn changed_after(&self, place: (u64, GrantId)) -> impl Iterator<Item = &Grant> {
        self.changes.range((Excluded(place), Unbounded)).filter_map(|(_, id)| self.get(*id))
    }

    /// The place of the last that [`Self::changed_after`] would give.
    pub(crate) fn last_change(&self) -> Option<(u64, GrantId)> {
        self.changes.last().copied()
    }

    /// Grants in the order in which they fall due.
    pub(crate) fn timers(&self) -> impl Iterator<Item = (Timestamp, &Grant)> {
        self.timers.iter().filter_map(|(due, id)| Some((*due, self.get(*id)?)))
    }

    /// In the order of creation, so parents first.
    pub fn staged(&self) -> impl DoubleEndedIterator<Item = GrantId> + ExactSizeIterator {
        self.staged.iter().map(|(_, id)| *id)
    }

    pub(super) fn insert(&mut self, grant: Grant) {
        let id = grant.id;
        if !grant.details.name.is_empty() {
            self.names.insert(grant.details.name.clone(), id);
        }
        self.digests.insert(grant.digest, id);
        self.children.extend(grant.parent.map(|parent| (parent, id)));
        self.timers.extend(grant.next_due().map(|due| (due, id)));
        match grant.stage {
            Stage::Staged(order) => self.staged.insert((order, id)),
            _ => self.changes.insert((grant.changed_at, id)),
        };
        self.count(&grant, 1);
        self.grants.insert(id, grant);
    }

    pub(super) fn remove(&mut self, id: GrantId) -> Option<Grant> {
        let grant = self.grants.remove(&id)?;
        self.names.remove(&grant.details.name);
        self.digests.remove(&grant.digest);
        if let Some(parent) = grant.parent {
            self.children.remove(&(parent, id));
        }
        if let Some(due) = grant.next_due() {
            self.timers.remove(&(due, id));
        }
        match grant.stage {
            Stage::Staged(order) => self.staged.remove(&(order, id)),
            _ => self.changes.remove(&(grant.changed_at, id)),
        };
        self.count(&grant, -1);
        Some(grant)
    }

    pub(super) fn edit(&mut self, id: GrantId, edit: impl FnOnce(&mut Grant)) {
        if let Some(mut grant) = self.remove(id) {
            edit(&mut grant);
            self.insert(grant);
        }
    }

    /// No index depends on usage.
    pub(super) fn usage_mut(&mut self, id: GrantId) -> Option<&mut Usage> {
        self.grants.get_mut(&id).map(|grant| &mut grant.usage)
    }

    fn count(&mut self, grant: &Grant, step: i64) {
        let Some(parent) = grant.parent else { return };
        if matches!(grant.stage, Stage::Archived | Stage::Erased) {
            return;
        }
        let bump = |counts: &mut HashMap<GrantId, u64>, id| {
            let count = counts.remove(&id).unwrap_or(0).saturating_add_signed(step);
            counts.extend((count > 0).then_some((id, count)));
        };
        bump(&mut self.tree_sizes, grant.root);
        if grant.ending.is_none() {
            bump(&mut self.live_children, parent);
        }
    }
}
