//! The call ids that may have run, or that a person withdrew, whose requests are no longer kept.
//! Each takes eight bytes until its grant ends, so that no number of later calls lets it run.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::RangeInclusive;

use model::limits::TREE_CLAIMS;
use model::problem::Result;

use super::Approval;
use crate::{Digest, GrantId, Ledger, RowKey};

/// A snapshot rewrites a whole page for a new id, and a grant's end deletes a row for each page.
const PAGE_CALLS: usize = 256;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct ClaimedCalls {
    /// Each is sorted. Only a grant's last page has room.
    pages: BTreeMap<ClaimsPage, Vec<u64>>,
    /// By root.
    counts: HashMap<GrantId, u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ClaimsPage {
    pub root: GrantId,
    pub grant: GrantId,
    pub number: u32,
}

impl ClaimedCalls {
    pub(super) fn contains(&self, root: GrantId, grant: GrantId, call_id: &str) -> bool {
        let call = hash(grant, call_id);
        self.of(root, grant..=grant).any(|(_, calls)| calls.binary_search(&call).is_ok())
    }

    /// It is checked at a request, so the requests that are still kept can take a tree past it.
    pub(super) fn check_room(&self, root: GrantId) -> Result<()> {
        let what = "the number of calls that this tree's live grants have claimed";
        TREE_CLAIMS.check(what, self.counts.get(&root).copied().unwrap_or(0) + 1)
    }

    pub(crate) fn pages(&self) -> impl Iterator<Item = ClaimsPage> {
        self.pages.keys().copied()
    }

    pub(crate) fn get(&self, page: ClaimsPage) -> Option<&Vec<u64>> {
        self.pages.get(&page)
    }

    pub(crate) fn insert(&mut self, page: ClaimsPage, calls: Vec<u64>) {
        *self.counts.entry(page.root).or_default() += calls.len() as u64;
        self.pages.insert(page, calls);
    }

    pub(crate) fn remove(&mut self, page: ClaimsPage) -> Vec<u64> {
        let calls = self.pages.remove(&page).unwrap_or_default();
        let left = self.counts.remove(&page.root).unwrap_or(0).saturating_sub(calls.len() as u64);
        self.counts.extend((left > 0).then_some((page.root, left)));
        calls
    }

    fn of(
        &self,
        root: GrantId,
        grants: RangeInclusive<GrantId>,
    ) -> impl DoubleEndedIterator<Item = (&ClaimsPage, &Vec<u64>)> {
        let page = |grant, number| ClaimsPage { root, grant, number };
        self.pages.range(page(*grants.start(), 0)..=page(*grants.end(), u32::MAX))
    }
}

impl Ledger {
    /// Call for a request that is dropped. If a replay finds its text erased, its grant's end lies
    /// ahead, which would forget the id in any case.
    pub(super) fn remember_call(&mut self, dropped: &Approval) {
        let &Approval { root, grant, .. } = dropped;
        let is_barred = dropped.may_have_run() || dropped.is_withdrawn_by_a_person();
        let is_needed = is_barred && !self.state(grant).0.is_ended();
        let Some(request) = dropped.request().filter(|_| is_needed) else { return };
        if self.claimed.contains(root, grant, &request.call_id) {
            return;
        }
        let last = self.claimed.of(root, grant..=grant).next_back();
        let number = last.map_or(0, |(it, calls)| it.number + u32::from(calls.len() >= PAGE_CALLS));
        let (page, call) = (ClaimsPage { root, grant, number }, hash(grant, &request.call_id));
        self.will_change(RowKey::Claims(page));
        let mut calls = self.claimed.remove(page);
        calls.insert(calls.partition_point(|other| *other < call), call);
        self.claimed.insert(page, calls);
    }

    /// Call with the grants that an entry has revoked or completed.
    pub(super) fn forget_calls_under(&mut self, ended: &[GrantId]) {
        // Sub-agents end all the time, and most have nothing below them to look for.
        let spans = ended.iter().filter_map(|id| self.tree.get(*id)).map(|it| {
            let is_leaf = self.tree.children(it.id).next().is_none();
            if is_leaf { (it.root, it.id, it.id) } else { (it.root, GrantId::MIN, GrantId::MAX) }
        });
        let spans = BTreeSet::from_iter(spans).into_iter();
        let pages = spans.flat_map(|(root, first, last)| self.claimed.of(root, first..=last));
        let gone = pages.map(|(page, _)| *page).filter(|it| self.state(it.grant).0.is_ended());
        for page in Vec::from_iter(gone) {
            self.will_change(RowKey::Claims(page));
            self.claimed.remove(page);
        }
    }
}

/// Two ids that collide deny a call, and never allow one.
fn hash(grant: GrantId, call_id: &str) -> u64 {
    Digest::of([&grant.0.to_be_bytes(), call_id.as_bytes()].concat()).prefix()
}
