//! A map that is read without a lock: immutable sorted shards, each swapped whole by one writer.

use std::sync::Arc;

use arc_swap::ArcSwap;
use gate_protocol::KeyDigest;

pub(crate) const SHARDS: usize = 4096;
/// An edit copies its shard, so one that outgrows this becomes a small table itself.
const MOST_ENTRIES: usize = 24;
const INNER_SHARDS: usize = 16;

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

pub(crate) struct Table<K, V> {
    shards: Box<[ArcSwap<Shard<K, V>>]>,
    /// How many of a key's low bits the tables around this one have used.
    shift: u32,
}

enum Shard<K, V> {
    Entries(Box<[(K, V)]>),
    Split(Table<K, V>),
}

impl<K: UniformKey, V: Clone> Table<K, V> {
    /// `shards` must be a power of two.
    pub(crate) fn new(shards: usize) -> Self {
        let empty = Arc::new(Shard::Entries(Box::default()));
        Self { shards: (0..shards).map(|_| ArcSwap::new(Arc::clone(&empty))).collect(), shift: 0 }
    }

    #[inline]
    pub(crate) fn get(&self, key: &K) -> Option<V> {
        match &**self.shards[self.shard_of(key)].load() {
            Shard::Split(inner) => inner.get(key),
            Shard::Entries(entries) => {
                // By its bits first, which are quicker to compare than a whole digest.
                let first = entries.partition_point(|(other, _)| other.bits() < key.bits());
                let mut alike = entries[first..].iter().take_while(|it| it.0.bits() == key.bits());
                alike.find(|(other, _)| other == key).map(|(_, value)| value.clone())
            }
        }
    }

    pub(crate) fn keys(&self) -> Vec<K> {
        let mut keys = Vec::new();
        for shard in &self.shards {
            match &**shard.load() {
                Shard::Split(inner) => keys.extend(inner.keys()),
                Shard::Entries(entries) => keys.extend(entries.iter().map(|(key, _)| *key)),
            }
        }
        keys
    }

    /// Copies each shard that is touched once, however many edits fall in it.
    pub(crate) fn apply(&self, edits: &mut [(K, Option<V>)]) {
        edits.sort_by(|(a, a_value), (b, b_value)| {
            let order = (self.shard_of(a), a.bits()).cmp(&(self.shard_of(b), b.bits()));
            order.then_with(|| (a, a_value.is_some()).cmp(&(b, b_value.is_some())))
        });
        for edits in edits.chunk_by_mut(|a, b| self.shard_of(&a.0) == self.shard_of(&b.0)) {
            let shard = &self.shards[self.shard_of(&edits[0].0)];
            match &*shard.load_full() {
                Shard::Split(inner) => inner.apply(edits),
                Shard::Entries(old) => {
                    let shift = self.shift + self.shards.len().ilog2();
                    shard.store(Arc::new(Shard::of(edited(old, edits), shift)));
                }
            }
        }
    }

    #[inline]
    fn shard_of(&self, key: &K) -> usize {
        place(key, self.shift, self.shards.len())
    }
}

impl<K: UniformKey, V: Clone> Shard<K, V> {
    /// The entries agree in that many of their low bits.
    fn of(mut entries: Vec<(K, V)>, shift: u32) -> Self {
        if entries.len() <= MOST_ENTRIES || shift >= u64::BITS {
            entries.sort_by_key(|(key, _)| key.bits());
            return Self::Entries(entries.into());
        }
        let mut parts = [const { Vec::new() }; INNER_SHARDS];
        for entry in entries {
            parts[place(&entry.0, shift, INNER_SHARDS)].push(entry);
        }
        let shard = |part| ArcSwap::from_pointee(Self::of(part, shift + INNER_SHARDS.ilog2()));
        Self::Split(Table { shards: parts.map(shard).into(), shift })
    }
}

#[inline]
#[expect(clippy::cast_possible_truncation, reason = "only the low bits are used")]
fn place(key: &impl UniformKey, shift: u32, shards: usize) -> usize {
    (key.bits() >> shift) as usize & (shards - 1)
}

/// Takes the values out of `edits`, which must be sorted.
fn edited<K: UniformKey, V: Clone>(old: &[(K, V)], edits: &mut [(K, Option<V>)]) -> Vec<(K, V)> {
    let is_edited = |key: &K| {
        edits.binary_search_by_key(&(key.bits(), *key), |(it, _)| (it.bits(), *it)).is_ok()
    };
    let mut new = Vec::with_capacity(old.len() + edits.len());
    new.extend(old.iter().filter(|(key, _)| !is_edited(key)).cloned());
    let lasts = edits.chunk_by_mut(|a, b| a.0 == b.0).filter_map(<[_]>::last_mut);
    new.extend(lasts.filter_map(|(key, value)| Some((*key, value.take()?))));
    new
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn it_agrees_with_a_map_as_its_shards_split_however_uneven_the_keys() {
        for spread in [0x9e37_79b9_7f4a_7c15, 1, 1 << 54] {
            let (table, mut map) = (Table::new(2), BTreeMap::new());
            let key = |number: u64| number.wrapping_mul(spread);
            for round in 1..=20 {
                let edit = |it: u64| (key(it), (!it.is_multiple_of(round)).then_some(round));
                let mut edits = Vec::from_iter((30 * round..50 * round).map(edit));
                map.extend(edits.iter().copied());
                table.apply(&mut edits);
                assert!(map.iter().all(|(key, value)| table.get(key) == *value));
            }
            let mut keys = table.keys();
            keys.sort_unstable();
            assert_eq!(keys, Vec::from_iter(map.into_iter().filter_map(|it| it.1.and(Some(it.0)))));
        }
    }
}
