//! Which texts the log has erased, for a store that removes them later than the erasure itself.

use std::collections::HashMap;

use state::ledger::{ApprovalId, Entry, GrantId, Ledger};

use super::seal::NOTE_SLOT;
use super::{Result, Sealed};

/// A grant's text from one entry. It outlives the entry, when the log is pruned.
#[derive(Clone, Debug)]
pub(super) struct GrantText {
    pub(super) grant: GrantId,
    /// Present if it is about one of the grant's actions.
    pub(super) approval: Option<ApprovalId>,
    pub(super) revision: u64,
    pub(super) slot: u64,
    pub(super) salted: Vec<u8>,
}

#[derive(Debug, Default)]
pub(super) struct Erasures {
    /// With the revision that erased each. That entry's own note is kept.
    grants: HashMap<GrantId, u64>,
    /// The last revision that erased a grant, or 0.
    pub(super) latest: u64,
}

impl GrantText {
    /// Once an approval is no longer kept, its texts last only as long as their entries.
    pub(super) fn is_needed_by(&self, ledger: &Ledger) -> bool {
        self.approval.is_none_or(|id| {
            let kept = ledger.approvals().get(id);
            kept.is_some_and(|it| it.text_revisions().any(|revision| revision == self.revision))
        })
    }
}

impl Erasures {
    pub(super) fn note(&mut self, entry: &Entry) {
        for change in &entry.changes {
            if let Some(grant) = change.event.erases() {
                self.grants.insert(grant, entry.header.revision);
                self.latest = self.latest.max(entry.header.revision);
            }
        }
    }

    /// Whether the entry at that revision may have lost any text.
    pub(super) fn reach(&self, revision: u64) -> bool {
        revision < self.latest
    }

    /// Whether what that revision said about the grant is erased.
    pub(super) fn cover(&self, grant: GrantId, revision: u64) -> bool {
        self.grants.get(&grant).is_some_and(|erased_at| revision < *erased_at)
    }
}

impl Sealed {
    /// `entry` is this one, opened.
    pub(super) fn grant_texts(&self, entry: &Entry) -> impl Iterator<Item = GrantText> {
        (NOTE_SLOT + 1..).zip(&entry.changes).filter_map(|(slot, change)| {
            let (grant, salted) = (change.event.grant()?, self.texts.get(&slot)?.clone());
            let approval = change.event.approval();
            Some(GrantText { grant, approval, revision: self.revision, slot: slot as u64, salted })
        })
    }

    /// Drops the texts that have been erased since, and says whether there were any.
    pub(super) fn erase(&mut self, erasures: &Erasures) -> Result<bool> {
        let before = self.texts.len();
        if before > 0 && erasures.reach(self.revision) {
            for (slot, change) in (NOTE_SLOT + 1..).zip(self.open()?.changes) {
                if change.event.grant().is_some_and(|id| erasures.cover(id, self.revision)) {
                    self.texts.remove(&slot);
                    self.texts.remove(&NOTE_SLOT);
                }
            }
        }
        Ok(self.texts.len() < before)
    }
}
