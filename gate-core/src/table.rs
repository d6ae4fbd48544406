//! A map that is read without a lock: immutable sorted shards, each swapped whole by one writer.

use std::sync::Arc;

use arc_swap::ArcSwap;
use gate_protocol::KeyDigest;

/// At a million entries, an edit copies about 250 of them.
pub(crate) const SHARDS: usize = 4096;

/// A key whose bits are already evenly spread.
pub(crate) trait UniformKey: Copy + Ord {
    fn bits(&self) -> u64;
}

impl UniformKey for u64 {
    fn bits(&self) -> u64 {
        *self
    }
}

impl UniformKey for KeyDigest {
    #[inline]
    fn bits(&self) -> u64 {
        self.prefix()
    }
}

/// Pending changes to a table. `None` removes a key, unless it is also given a value. Of several
/// values, the last counts.
pub(crate) type Edits<K, V> = Vec<(K, Option<V>)>;

type Shard<K, V> = ArcSwap<Vec<(K, V)>>;

pub(crate) struct Table<K, V> {
    shards: Box<[Shard<K, V>]>,
}

impl<K: UniformKey, V: Clone> Table<K, V> {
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
        edits.sort_by(|(a, a_value), (b, b_value)| {
            let order = (self.shard_of(a), a.bits()).cmp(&(self.shard_of(b), b.bits()));
            order.then_with(|| (a, a_value.is_some()).cmp(&(b, b_value.is_some())))
        });
        for edits in edits.chunk_by_mut(|a, b| self.shard_of(&a.0) == self.shard_of(&b.0)) {
            let shard = &self.shards[self.shard_of(&edits[0].0)];
            let old = shard.load();
            let is_edited = |key: &K| {
                edits.binary_search_by_key(&(key.bits(), *key), |(it, _)| (it.bits(), *it)).is_ok()
            };
            let mut new = Vec::with_capacity(old.len() + edits.len());
            new.extend(old.iter().filter(|(key, _)| !is_edited(key)).cloned());
            let lasts = edits.chunk_by_mut(|a, b| a.0 == b.0).filter_map(<[_]>::last_mut);
            new.extend(lasts.filter_map(|(key, value)| Some((*key, value.take()?))));
            new.sort_by_key(|(key, _)| key.bits());
            new.shrink_to_fit();
            shard.store(Arc::new(new));
        }
    }

    #[inline]
    #[expect(clippy::cast_possible_truncation, reason = "only the low bits are used")]
    fn shard_of(&self, key: &K) -> usize {
        key.bits() as usize & (self.shards.len() - 1)
    }
}
