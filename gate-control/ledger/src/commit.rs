//! What one step hands to the store, to keep whole or not at all.

use jiff::Timestamp;

use super::{Account, Entry, EvictedGrant, GateId, GrantId, Meter};

#[derive(Clone, Debug, Default)]
pub struct Commit {
    /// It is applied before the entries.
    pub batch: Option<AccountBatch>,
    pub entries: Vec<Entry>,
    /// Grants that these entries take out of memory. No replay needs them.
    pub evicted: Vec<EvictedGrant>,
    /// Grants that had left memory before, and that these entries have changed.
    pub rewritten: Vec<EvictedGrant>,
}

/// Loans, usage and meters. Batches are a journal beside the log: outside the hash chain and the audit trail,
/// and deleted once a snapshot has them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AccountBatch {
    /// Counts from 1, with no gap.
    pub number: u64,
    /// It follows the entry with this revision.
    pub after: u64,
    pub at: Timestamp,
    pub readings: Vec<Reading>,
    pub meters: Vec<(GrantId, Meter)>,
}

/// One account's cumulative counts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reading {
    pub gate: GateId,
    pub grant: GrantId,
    pub account: Account,
    pub models: Vec<ModelUsage>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ModelUsage {
    /// Empty if the engine named none.
    pub model: String,
    pub tokens: Tokens,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tokens {
    pub prompt: u64,
    pub output: u64,
}

impl Commit {
    pub fn is_empty(&self) -> bool {
        self.batch.is_none() && self.entries.is_empty()
    }
}

impl From<Vec<Entry>> for Commit {
    fn from(entries: Vec<Entry>) -> Self {
        Self { entries, ..Self::default() }
    }
}

impl std::ops::AddAssign for Tokens {
    fn add_assign(&mut self, more: Self) {
        self.prompt = self.prompt.saturating_add(more.prompt);
        self.output = self.output.saturating_add(more.output);
    }
}
