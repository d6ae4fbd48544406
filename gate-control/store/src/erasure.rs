//! Which texts the log has erased, for a store that removes them later than the erasure itself.

use std::collections::HashMap;

use ledger::{ApprovalId, Entry, GrantId, Ledger};

use super::seal::NOTE_SLOT;
use super::{Result, Sealed};

/// A grant's text from one entry. It outlives the entry, when the log is pruned.
#[derive(Clone, Debug)]
pub struct GrantText {
    pub grant: GrantId,
    /// Present if it is about one of the grant's actions.
    pub approval: Option<ApprovalId>,
    pub revision: u64,
    pub slot: u64,
    pub salted: Vec<u8>,
}

#[derive(Clone, Debug, Default)]
pub struct Erasures {
    /// With the revision that erased each. That entry's own note is kept.
    grants: HashMap<GrantId, u64>,
    /// No later than any of those revisions.
    earliest: Option<u64>,
    /// The last of them, or 0.
    pub latest: u64,
}

impl GrantText {
    /// Once a grant or an approval has left memory, its texts last only as long as their entries.
    /// An evicted grant's row has a copy of its own.
    pub fn is_needed_by(&self, ledger: &Ledger) -> bool {
        let Some(id) = self.approval else { return ledger.tree().get(self.grant).is_some() };
        let kept = ledger.approvals().get(id);
        kept.is_some_and(|it| it.text_revisions().any(|revision| revision == self.revision))
    }
}

impl Erasures {
    pub fn note(&mut self, entry: &Entry) {
        for change in &entry.changes {
            if let Some(grant) = change.event.erases() {
                self.grants.insert(grant, entry.header.revision);
                self.earliest.get_or_insert(entry.header.revision);
                self.latest = self.latest.max(entry.header.revision);
            }
        }
    }

    pub fn grants(&self) -> impl Iterator<Item = GrantId> {
        self.grants.keys().copied()
    }

    pub fn has_any_through(&self, revision: u64) -> bool {
        self.earliest.is_some_and(|earliest| earliest <= revision)
    }

    /// Forgets the erasures up to that revision, and returns the last of them.
    pub fn forget_through(&mut self, revision: u64) -> u64 {
        let forgotten = self.grants.extract_if(|_, erased_at| *erased_at <= revision);
        let last = forgotten.map(|(_, erased_at)| erased_at).max().unwrap_or(0);
        self.grants.shrink_to_fit();
        self.earliest = self.grants.values().copied().min();
        self.latest = self.grants.values().copied().max().unwrap_or(0);
        last
    }

    /// Whether the entry at that revision may have lost any text.
    pub fn reach(&self, revision: u64) -> bool {
        revision < self.latest
    }

    /// Whether what that revision said about the grant is erased.
    pub fn cover(&self, grant: GrantId, revision: u64) -> bool {
        self.grants.get(&grant).is_some_and(|erased_at| revision < *erased_at)
    }
}

impl Sealed {
    /// `entry` is this one, opened.
    pub fn grant_texts(&self, entry: &Entry) -> impl Iterator<Item = GrantText> {
        (NOTE_SLOT + 1..).zip(&entry.changes).filter_map(|(slot, change)| {
            let (grant, salted) = (change.event.grant()?, self.texts.get(&slot)?.clone());
            let approval = change.event.approval();
            Some(GrantText { grant, approval, revision: self.revision, slot: slot as u64, salted })
        })
    }

    /// Drops the texts that have been erased since, and says whether there were any.
    pub fn erase(&mut self, erasures: &Erasures) -> Result<bool> {
        let before = self.texts.len();
        if before > 0 && erasures.reach(self.revision) {
            let revision = self.revision;
            let is_covered = |id| erasures.cover(id, revision);
            for (slot, change) in (NOTE_SLOT + 1..).zip(self.open()?.changes) {
                if change.event.grant().is_some_and(is_covered) {
                    self.texts.remove(&slot);
                }
                if change.event.subjects().any(is_covered) {
                    self.texts.remove(&NOTE_SLOT);
                }
            }
        }
        Ok(self.texts.len() < before)
    }
}
