//! A map that is read without a lock: immutable sorted shards, each swapped whole by one writer.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;

use arc_swap::ArcSwap;

use crate::key::KeyDigest;

/// At a million entries, an edit copies about 250 of them.
pub(crate) const SHARDS: usize = 4096;

/// A key whose bits are already evenly spread.
pub(crate) trait Spread: Copy + Ord + Hash {
    fn bits(&self) -> u64;
}

impl Spread for u64 {
    fn bits(&self) -> u64 {
        *self
    }
}

impl Spread for KeyDigest {
    #[inline]
    fn bits(&self) -> u64 {
        self.prefix()
    }
}

/// Pending changes to a table. `None` removes.
pub(crate) type Edits<K, V> = HashMap<K, Option<V>>;

type Shard<K, V> = ArcSwap<Vec<(K, V)>>;

pub(crate) struct Table<K, V> {
    shards: Box<[Shard<K, V>]>,
}

impl<K: Spread, V: Clone> Table<K, V> {
    /// `shards` must be a power of two.
    pub(crate) fn new(shards: usize) -> Self {
        let empty = Arc::new(Vec::new());
        Self { shards: (0..shards).map(|_| ArcSwap::new(Arc::clone(&empty))).collect() }
    }

    #[inline]
    pub(crate) fn get(&self, key: &K) -> Option<V> {
        let shard = self.shards[self.shard_of(key)].load();
        // By its bits first, which are quicker to compare than a whole digest.
        let first = shard.partition_point(|(other, _)| other.bits() < key.bits());
        let mut alike = shard[first..].iter().take_while(|(other, _)| other.bits() == key.bits());
        alike.find(|(other, _)| other == key).map(|(_, value)| value.clone())
    }

    pub(crate) fn keys(&self) -> Vec<K> {
        let mut keys = Vec::new();
        for shard in &self.shards {
            keys.extend(shard.load().iter().map(|(key, _)| *key));
        }
        keys
    }

    /// Copies each shard that is touched once, however many edits fall in it.
    pub(crate) fn apply(&self, mut edits: Edits<K, V>) {
        let mut keys = Vec::from_iter(edits.keys().copied());
        keys.sort_unstable_by_key(|key| (self.shard_of(key), key.bits(), *key));
        for keys in keys.chunk_by(|one, other| self.shard_of(one) == self.shard_of(other)) {
            let shard = &self.shards[self.shard_of(&keys[0])];
            let (old, is_edited) = (shard.load(), |key: &K| {
                keys.binary_search_by_key(&(key.bits(), *key), |it| (it.bits(), *it)).is_ok()
            });
            let mut new = Vec::with_capacity(old.len() + keys.len());
            new.extend(old.iter().filter(|(key, _)| !is_edited(key)).cloned());
            new.extend(keys.iter().filter_map(|key| Some((*key, edits.remove(key)??))));
            new.sort_by_key(|(key, _)| key.bits());
            shard.store(Arc::new(new));
        }
    }

    #[inline]
    #[expect(clippy::cast_possible_truncation, reason = "only the low bits are used")]
    fn shard_of(&self, key: &K) -> usize {
        key.bits() as usize & (self.shards.len() - 1)
    }
}
