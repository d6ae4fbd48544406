//! The trail's index: for the entries that one snapshot took in, the revisions that have each key.
//!
//! The log has none before a migration or a restore, and none after the last snapshot.

use std::collections::BTreeSet;

use ledger::TrailKey;
use prost::Message;

#[derive(Message)]
pub(super) struct Index {
    /// It covers the entries after this one, up to the one that it is stored under.
    #[prost(uint64, tag = 1)]
    pub(super) after: u64,
    /// In the order of their keys.
    #[prost(message, repeated, tag = 2)]
    postings: Vec<Posting>,
}

#[derive(Message)]
struct Posting {
    #[prost(fixed64, tag = 1)]
    key: u64,
    /// Each revision less `after`, in order.
    #[prost(uint64, repeated, tag = 2)]
    offsets: Vec<u64>,
}

pub(super) fn encode(after: u64, mut pairs: Vec<(TrailKey, u64)>) -> Vec<u8> {
    pairs.sort_unstable();
    let postings = pairs.chunk_by(|one, other| one.0 == other.0).map(|same| Posting {
        key: same[0].0.0,
        offsets: same.iter().map(|(_, revision)| revision - after).collect(),
    });
    Index { after, postings: postings.collect() }.encode_to_vec()
}

impl Index {
    /// Those that have any of the keys.
    pub(super) fn revisions(&self, keys: &[TrailKey]) -> BTreeSet<u64> {
        let find = |key: &TrailKey| self.postings.binary_search_by_key(&key.0, |it| it.key).ok();
        let offsets = keys.iter().filter_map(find).flat_map(|place| &self.postings[place].offsets);
        offsets.map(|offset| self.after.saturating_add(*offset)).collect()
    }
}
