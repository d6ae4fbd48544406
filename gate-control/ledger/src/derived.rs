//! What the ledger works out for the store and does not keep: usage by the hour, and the index of the
//! audit trail. Both travel with the next snapshot, so a replay of the log's tail makes them again.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use super::{Digest, Entry, Event, GrantId, Ledger, Tokens};

#[derive(Clone, Debug, Default)]
pub struct Derived {
    /// To be added to what the store has.
    pub usage: BTreeMap<UsageKey, Tokens>,
    /// Each with an entry's revision.
    pub index: Vec<(TrailKey, u64)>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct UsageKey {
    /// Since the Unix epoch.
    pub hour: i64,
    /// The grant whose key was used, and not those above it.
    pub grant: GrantId,
    pub model: String,
}

/// What the trail can be searched by. Two may collide, so a reader checks what it finds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TrailKey(pub u64);

impl UsageKey {
    pub fn hour_of(time: Timestamp) -> i64 {
        time.as_second().div_euclid(3600)
    }
}

impl TrailKey {
    /// Finds the entries about that grant, or any below it.
    pub fn grant(id: GrantId) -> Self {
        Self(id.0)
    }

    /// Finds the events that the grants below that one inherit or, without one, that all grants do.
    pub fn inherited(from: Option<GrantId>) -> Self {
        Self(!from.map_or(0, |id| id.0))
    }

    pub fn kind(kind: &str) -> Self {
        Self(Digest::of(kind).prefix())
    }
}

impl Ledger {
    /// Call once the entry's events have been applied.
    pub(super) fn index(&mut self, entry: &Entry) {
        let events = || entry.changes.iter().map(|change| &change.event);
        let kinds = BTreeSet::from_iter(events().flat_map(Event::kinds));
        let mut keys = BTreeSet::from_iter(kinds.into_iter().map(TrailKey::kind));
        for grant in events().filter_map(Event::grant) {
            let above = self.tree.ancestors(grant).skip(1).map(|it| it.id);
            // Above a grant that is listed already, so are the rest.
            _ = [grant].into_iter().chain(above).all(|id| keys.insert(TrailKey::grant(id)));
        }
        let has_heirs =
            |from: &Option<GrantId>| from.is_none_or(|id| self.tree.children(id).next().is_some());
        let inherited = events().filter(|it| it.is_inherited()).map(Event::grant);
        keys.extend(inherited.filter(has_heirs).map(TrailKey::inherited));
        keys.extend(entry.plan().iter().flat_map(|plan| &plan.top).copied().map(TrailKey::grant));
        self.derived.index.extend(keys.into_iter().map(|key| (key, entry.header.revision)));
    }
}
