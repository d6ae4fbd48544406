//! Which secrets and names the ledger knows, readable without the driver's thread.
//!
//! It turns strangers away and decides who waits for whom. It permits nothing: a rotated key stays
//! listed until the next start, and the ledger authorizes every read and write itself.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use gate_protocol::Instant;
use model::api::Role;
use model::limits;
use state::ledger::{Digest, GrantId, Ledger, Permission};
use tokio::sync::Semaphore;

#[derive(Debug, Default)]
pub struct Directory {
    listing: Mutex<Listing>,
    /// Present if other replicas issue secrets too: when the last look for those began.
    pub(super) refreshed_at: Option<tokio::sync::Mutex<Instant>>,
}

#[derive(Debug, Default)]
struct Listing {
    revision: u64,
    /// A revoked token has no role.
    tokens: HashMap<Digest, Option<Role>>,
    /// From the start of each key's digest to the root of its tree.
    keys: HashMap<u64, GrantId>,
    /// From the hash of each grant's name.
    names: HashMap<u64, GrantId>,
    shares: HashMap<CallerId, Arc<Share>>,
}

/// An agent can make keys at will, so all the keys of a tree count as one caller.
#[derive(Debug, PartialEq, Eq, Hash)]
enum CallerId {
    Token(Digest),
    Tree(GrantId),
}

/// What one caller may have under way.
#[derive(Debug)]
pub(super) struct Share {
    pub(super) turn: Arc<Semaphore>,
    /// Counted apart, so that a token's own readers cannot shut out its stop.
    pub(super) reads: Arc<Semaphore>,
    pub(super) writes: Arc<Semaphore>,
}

impl Default for Share {
    fn default() -> Self {
        let requests = || Arc::new(Semaphore::new(limits::OPEN_REQUESTS.count()));
        Self { turn: Arc::new(Semaphore::new(1)), reads: requests(), writes: requests() }
    }
}

impl Directory {
    pub fn new(is_shared: bool) -> Self {
        Self { refreshed_at: is_shared.then(Default::default), ..Self::default() }
    }

    /// Catches up with a committed ledger. Call before any secret that it has issued is revealed.
    pub fn follow(&self, ledger: &Ledger) {
        let (mut listing, tree) = (self.lock(), ledger.tree());
        let listed = std::mem::replace(&mut listing.revision, ledger.meta().revision);
        if listed == listing.revision {
            return;
        }
        let tokens = ledger.tokens().map(|it| (it.digest, (!it.revoked).then_some(it.role)));
        listing.tokens.extend(tokens);
        drop(listing);
        // Locked for one grant at a time, so that an import keeps no stop waiting.
        for grant in tree.changed_after((listed, GrantId::MAX)) {
            let Listing { keys, names, .. } = &mut *self.lock();
            keys.insert(grant.digest.prefix(), grant.root);
            names.insert(names.hasher().hash_one(&grant.details.name), grant.id);
        }
    }

    /// The grant that has, or last had, that path or `id:HEX`.
    pub(super) fn grant_named(&self, name: &str) -> Option<GrantId> {
        if let Some(id) = name.strip_prefix("id:") {
            return GrantId::try_from(id.to_owned()).ok();
        }
        let names = &self.lock().names;
        names.get(&names.hasher().hash_one(name)).copied()
    }

    pub(super) fn may_operate(&self, credential: &Digest) -> bool {
        let role = self.lock().tokens.get(credential).copied().flatten();
        role.is_some_and(|role| Permission::Operate.roles().contains(&role))
    }

    /// The role of a live token, and the share of anyone who is listed.
    pub(super) fn find(&self, credential: &Digest) -> Option<(Option<Role>, Arc<Share>)> {
        let mut listing = self.lock();
        let (role, caller) = match listing.tokens.get(credential) {
            Some(&role) => (role, CallerId::Token(*credential)),
            None => (None, CallerId::Tree(*listing.keys.get(&credential.prefix())?)),
        };
        Some((role, Arc::clone(listing.shares.entry(caller).or_default())))
    }

    fn lock(&self) -> MutexGuard<'_, Listing> {
        self.listing.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
