//! A map that is read without a lock: immutable sorted shards, each swapped whole by one writer.

use std::collections::BTreeMap;
use std::sync::Arc;

use arc_swap::ArcSwap;

use crate::key::KeyDigest;

/// At a million entries, an edit copies about 250 of them.
pub(crate) const SHARDS: usize = 4096;

/// A key whose bits are already evenly spread.
pub(crate) trait Spread: Copy + Ord {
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
pub(crate) type Edits<K, V> = BTreeMap<K, Option<V>>;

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
        let index = shard.binary_search_by(|(other, _)| other.cmp(key)).ok()?;
        Some(shard[index].1.clone())
    }

    pub(crate) fn keys(&self) -> Vec<K> {
        let mut keys = Vec::new();
        for shard in &self.shards {
            keys.extend(shard.load().iter().map(|(key, _)| *key));
        }
        keys
    }

    /// Copies each shard that is touched once, however many edits fall in it.
    pub(crate) fn apply(&self, edits: Edits<K, V>) {
        let mut by_shard = BTreeMap::<usize, Edits<K, V>>::new();
        for (key, value) in edits {
            by_shard.entry(self.shard_of(&key)).or_default().insert(key, value);
        }
        for (index, edits) in by_shard {
            let old = self.shards[index].load();
            let mut new = Vec::with_capacity(old.len() + edits.len());
            new.extend(old.iter().filter(|(key, _)| !edits.contains_key(key)).cloned());
            new.extend(edits.into_iter().filter_map(|(key, value)| Some((key, value?))));
            new.sort_by_key(|(key, _)| *key);
            self.shards[index].store(Arc::new(new));
        }
    }

    #[inline]
    #[expect(clippy::cast_possible_truncation, reason = "only the low bits are used")]
    fn shard_of(&self, key: &K) -> usize {
        key.bits() as usize & (self.shards.len() - 1)
    }
}
