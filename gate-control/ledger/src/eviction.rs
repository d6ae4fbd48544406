//! Ended grants leave memory, the oldest first, and stay in the store.
//!
//! A write that names one has it loaded for as long as the write is decided, so that it meets the same
//! rules as any other grant. A replay does not load it, and there its events change nothing.

use jiff::Timestamp;
use model::api::{ImportRow, NewGrant};

use super::{Command, Digest, Entry, Event, Grant, GrantId, Ledger, Request, RowKey, Stage};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EvictedGrant {
    /// With its text, and with the ending of the ancestor that ended it if it has none of its own.
    pub grant: Grant,
    /// The ids from its root down to itself.
    pub path: Vec<GrantId>,
    /// The digest of its name. Once it is erased, that of the name which the store must now let go.
    pub name_digest: Digest,
}

/// What a store finds an evicted grant by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EvictedKey {
    Id(GrantId),
    /// The digest of its path. An erased grant has none.
    Name(Digest),
    /// The digest of its key, unless an agent delegated it.
    Key(Digest),
}

impl EvictedKey {
    /// For a path, or `id:HEX`.
    pub fn named(name: &str) -> Self {
        let id = name.strip_prefix("id:").and_then(|id| GrantId::try_from(id.to_owned()).ok());
        id.map_or_else(|| Self::Name(Digest::of(name)), Self::Id)
    }
}

impl EvictedGrant {
    /// Whether a caller who reaches only that tree, or with `None` every tree, may know of it.
    pub fn is_visible_from(&self, top: Option<GrantId>) -> bool {
        top.is_none_or(|top| self.path.contains(&top))
    }

    pub(super) fn erased(mut self) -> Self {
        (self.grant.stage, self.grant.details) = (Stage::Erased, Default::default());
        self
    }
}

impl Ledger {
    /// What to look for in the store before that write is decided.
    pub fn evicted_keys(&self, request: &Request) -> Vec<EvictedKey> {
        match &request.command {
            _ if self.meta.evicted_at == 0 => Vec::new(),
            Command::Create(new) => self.keys_of_new(&request.credential, new),
            Command::Act { name, .. } => Vec::from_iter(self.key_unless_in_memory(name)),
            _ => Vec::new(),
        }
    }

    /// The same, for the rows of an import.
    pub fn evicted_keys_of_rows(&self, rows: &[(ImportRow, Digest)]) -> Vec<EvictedKey> {
        let rows = rows.iter().filter(|_| self.meta.evicted_at > 0);
        rows.flat_map(|(row, _)| self.keys_of_new(&Digest::default(), &row.grant)).collect()
    }

    /// Runs `decide` with these in memory. Also returns those that it has changed.
    pub fn with_evicted<T>(
        &mut self,
        found: &[EvictedGrant],
        decide: impl FnOnce(&mut Self) -> T,
    ) -> (T, Vec<EvictedGrant>) {
        for evicted in found {
            let Grant { id, digest, details, .. } = &evicted.grant;
            let is_clear = self.tree.get(*id).is_none()
                && self.tree.named(&details.name).is_none()
                && self.tree.with_digest(digest).is_none();
            if is_clear {
                self.will_change(RowKey::Grant(*id));
                self.tree.insert(evicted.grant.clone());
                self.loaded.push(evicted.clone());
            }
        }
        let outcome = decide(self);
        let changed = std::mem::take(&mut self.loaded).into_iter().filter_map(|before| {
            let grant = self.tree.remove(before.grant.id).filter(|it| *it != before.grant)?;
            Some(EvictedGrant { grant, ..before })
        });
        (outcome, changed.collect())
    }

    /// Whether more ended grants are in memory than are kept, by enough to fill an entry.
    pub fn has_surplus(&self) -> bool {
        self.tree.ended_count() >= self.bounds.kept_ended + self.bounds.chunk
            && self.tasks.is_empty()
            && self.tree.staged().len() == 0
    }

    /// Evicts what [`Self::evictable`] gave, and returns it as it is to be stored.
    pub fn evict(&mut self, at: Timestamp, chosen: Vec<GrantId>) -> (Entry, Vec<EvictedGrant>) {
        let evicted = Vec::from_iter(chosen.iter().filter_map(|&id| {
            let mut grant = self.tree.get(id)?.clone();
            grant.ending = self.tree.ancestors(id).find_map(|it| it.ending);
            grant.details.models = self.scope_of(id);
            let name_digest = Digest::of(&grant.details.name);
            Some(EvictedGrant { grant, path: self.path_to(id), name_digest })
        }));
        (self.record(at, vec![Event::Evicted { grants: chosen }.into()]), evicted)
    }

    /// The next to evict, of those that have not changed since `settled`. Children come first.
    pub fn evictable(&self, settled: u64, now: Timestamp) -> Vec<GrantId> {
        let mut chosen = Vec::new();
        for top in self.tree.ended().take_while(|top| top.stopped_at <= settled) {
            if chosen.len() == self.bounds.chunk {
                break;
            }
            self.choose_under(top, settled, now, &mut chosen);
        }
        chosen
    }

    /// The ids from the grant's root down to itself.
    pub fn path_to(&self, id: GrantId) -> Vec<GrantId> {
        if let Some(loaded) = self.loaded.iter().find(|it| it.grant.id == id) {
            return loaded.path.clone();
        }
        let mut path = Vec::from_iter(self.tree.ancestors(id).map(|it| it.id));
        path.reverse();
        path
    }

    pub(super) fn apply_eviction(&mut self, revision: u64, grants: &[GrantId]) {
        for &id in grants {
            self.close_accounts_of(id);
            self.remove_grant(id);
        }
        self.meta.evicted_at = revision;
        self.tail.changes += grants.len();
    }

    /// Whether a gate may yet settle some of its tokens.
    fn awaits_a_gate(&self, grant: GrantId, now: Timestamp) -> bool {
        self.holders_of(grant).any(|id| self.gate(id).is_none_or(|gate| !gate.is_long_lost(now)))
    }

    /// Returns whether the grant is chosen, which takes all that is below it.
    fn choose_under(
        &self,
        grant: &Grant,
        settled: u64,
        now: Timestamp,
        chosen: &mut Vec<GrantId>,
    ) -> bool {
        if chosen.contains(&grant.id) {
            return true;
        }
        let mut is_bare = true;
        for child in self.tree.children(grant.id) {
            if chosen.len() == self.bounds.chunk {
                return false;
            }
            is_bare &= self.choose_under(child, settled, now, chosen);
        }
        // Its agent may yet report an outcome, and a lost gate may yet settle its slice.
        let is_chosen = is_bare
            && chosen.len() < self.bounds.chunk
            && grant.changed_at <= settled
            && self.approvals.latest_of(grant.id).is_none()
            && !self.awaits_a_gate(grant.id, now);
        chosen.extend(is_chosen.then_some(grant.id));
        is_chosen
    }

    fn keys_of_new(&self, credential: &Digest, new: &NewGrant) -> Vec<EvictedKey> {
        let own = self.tree.with_digest(credential).map(|it| it.details.name.as_str());
        let (parent, segment) = match new.name.rsplit_once('/') {
            Some((parent, segment)) => (Some(parent), segment),
            None => (new.parent.as_deref().or(own), new.name.as_str()),
        };
        let name = match parent.map(|parent| self.tree.find(parent)) {
            None => self.key_unless_in_memory(segment),
            Some(Some(it)) => self.key_unless_in_memory(&format!("{}/{segment}", it.details.name)),
            Some(None) => parent.map(EvictedKey::named),
        };
        let adopted = new.key_sha256.as_ref().and_then(|it| hex::FromHex::from_hex(it.trim()).ok());
        name.into_iter().chain(adopted.map(|it| EvictedKey::Key(Digest(it)))).collect()
    }

    fn key_unless_in_memory(&self, name: &str) -> Option<EvictedKey> {
        self.tree.find(name).is_none().then(|| EvictedKey::named(name))
    }
}
