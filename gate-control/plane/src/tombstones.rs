//! The grants that were evicted lately, which gates must be told to forget.
//!
//! Only so many are kept, and none across a start. A gate that has missed others starts over.

use std::collections::BTreeSet;
use std::ops::Bound::{Excluded, Unbounded};

use ledger::GrantId;

#[derive(Debug)]
pub(super) struct Tombstones {
    /// By the revision of the eviction.
    places: BTreeSet<(u64, GrantId)>,
    /// Those of every later revision are here.
    complete_after: u64,
}

impl Tombstones {
    pub(super) fn new(last_eviction: u64) -> Self {
        Self { places: BTreeSet::new(), complete_after: last_eviction }
    }

    pub(super) fn add(&mut self, revision: u64, grants: &[GrantId], most: usize) {
        self.places.extend(grants.iter().map(|id| (revision, *id)));
        while self.places.len() > most
            && let Some((dropped, _)) = self.places.pop_first()
        {
            self.complete_after = dropped;
        }
    }

    /// Whether a gate at that revision can be told of every eviction since.
    pub(super) fn reach(&self, revision: u64) -> bool {
        revision >= self.complete_after
    }

    pub(super) fn after(&self, place: (u64, GrantId)) -> impl Iterator<Item = (u64, GrantId)> {
        self.places.range((Excluded(place), Unbounded)).copied()
    }

    pub(super) fn last(&self) -> Option<(u64, GrantId)> {
        self.places.last().copied()
    }
}
