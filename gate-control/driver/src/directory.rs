//! Which secrets and names the ledger knows, readable without the driver's thread.
//!
//! It turns strangers away and decides who waits for whom. It permits nothing, since the ledger
//! authorizes every read and write itself.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use gate_protocol::Instant;
use ledger::{Digest, GrantId, Permission};
use model::api::{Role, State};
use model::limits;
use plane::Plane;
use tokio::sync::Semaphore;

/// Enough for one busy caller's writes to share a sync, and few enough to keep no other waiting.
const QUEUED_PER_CALLER: usize = 32;

#[derive(Debug, Default)]
pub struct Directory {
    listing: Mutex<Listing>,
    /// Present if other replicas issue secrets too: when the last look for those began.
    pub(super) refreshed_at: Option<tokio::sync::Mutex<Instant>>,
}

#[derive(Debug, Default)]
struct Listing {
    revision: u64,
    /// A revoked token is nobody's.
    tokens: HashMap<Digest, Holder>,
    /// From the start of each key's digest.
    keys: HashMap<u64, GrantId>,
    /// From the hash of each grant's name.
    names: HashMap<u64, GrantId>,
    grants: HashMap<GrantId, ListedGrant>,
    shares: HashMap<CallerId, Arc<Share>>,
}

#[derive(Clone, Copy, Debug)]
struct ListedGrant {
    /// Where it is in those two maps.
    key: u64,
    name: u64,
    parent: Option<GrantId>,
    /// Whether the ledger refuses its key, and every key below it.
    is_refused: bool,
}

/// An agent can make keys at will, so all the keys of a tree count as one caller.
#[derive(Debug, PartialEq, Eq, Hash)]
enum CallerId {
    Token(Digest),
    Tree(GrantId),
}

/// What a secret is good for.
#[derive(Clone, Copy, Debug, Default)]
pub(super) enum Holder {
    #[default]
    Nobody,
    /// With the top of the tree that it is confined to.
    Token(Role, Option<GrantId>),
    Agent,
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
        Self {
            turn: Arc::new(Semaphore::new(QUEUED_PER_CALLER)),
            reads: requests(),
            writes: requests(),
        }
    }
}

impl Listing {
    /// From that grant up to its root.
    fn path(&self, id: GrantId) -> impl Iterator<Item = GrantId> {
        std::iter::successors(Some(id), |id| self.grants.get(id)?.parent)
    }

    fn unlist(&mut self, id: GrantId) {
        if let Some(ListedGrant { key, name, .. }) = self.grants.remove(&id) {
            self.keys.remove(&key);
            // An erased grant's name may be another's by now.
            if self.names.get(&name) == Some(&id) {
                self.names.remove(&name);
            }
        }
    }
}

impl Directory {
    pub fn new(is_shared: bool) -> Self {
        Self { refreshed_at: is_shared.then(Default::default), ..Self::default() }
    }

    /// Catches up with a committed ledger. Call before any secret that it has issued is revealed.
    pub fn follow(&self, plane: &Plane) {
        let ledger = plane.ledger();
        let (mut listing, tree) = (self.lock(), ledger.tree());
        let listed = std::mem::replace(&mut listing.revision, ledger.meta().revision);
        if listed == listing.revision {
            return;
        }
        let tokens = ledger.tokens().map(|it| {
            (it.digest, if it.revoked { Holder::Nobody } else { Holder::Token(it.role, it.under) })
        });
        listing.tokens.extend(tokens);
        drop(listing);
        // Locked for one grant at a time, so that an import keeps no stop waiting.
        for id in plane.evicted_after(listed) {
            let listing = &mut *self.lock();
            listing.unlist(id);
            listing.shares.remove(&CallerId::Tree(id));
        }
        for grant in tree.changed_after((listed, GrantId::MAX)) {
            let listing = &mut *self.lock();
            listing.unlist(grant.id);
            let (key, name) =
                (grant.digest.prefix(), listing.names.hasher().hash_one(&grant.details.name));
            listing.keys.insert(key, grant.id);
            listing.names.insert(name, grant.id);
            let is_refused = grant.state().is_denied() || grant.state() == State::Quarantined;
            listing
                .grants
                .insert(grant.id, ListedGrant { key, name, parent: grant.parent, is_refused });
        }
    }

    /// The grant that has that path or `id:HEX`.
    pub(super) fn grant_named(&self, name: &str) -> Option<GrantId> {
        if let Some(id) = name.strip_prefix("id:") {
            return GrantId::try_from(id.to_owned()).ok();
        }
        let names = &self.lock().names;
        names.get(&names.hasher().hash_one(name)).copied()
    }

    /// For an operator's token: the top of the tree that it is confined to, if it is.
    pub(super) fn operates(&self, credential: &Digest) -> Option<Option<GrantId>> {
        match self.lock().tokens.get(credential) {
            Some(&Holder::Token(role, under)) if Permission::Operate.roles().contains(&role) => {
                Some(under)
            }
            _ => None,
        }
    }

    pub(super) fn is_within(&self, grant: GrantId, top: GrantId) -> bool {
        self.lock().path(grant).any(|above| above == top)
    }

    /// Whether that is the key of this grant, or of one above it, and the grant has yet to be stopped.
    pub(super) fn reaches(&self, credential: &Digest, grant: GrantId) -> bool {
        let listing = self.lock();
        let own = listing.keys.get(&credential.prefix());
        let is_live = |id| listing.grants.get(&id).is_some_and(|it| !it.is_refused);
        own.is_some_and(|own| listing.path(grant).any(|above| above == *own))
            && listing.path(grant).all(is_live)
    }

    /// What anyone who is listed is, and their share.
    pub(super) fn find(&self, credential: &Digest) -> Option<(Holder, Arc<Share>)> {
        let mut listing = self.lock();
        let (role, caller) = match listing.tokens.get(credential) {
            Some(&holder) => (holder, CallerId::Token(*credential)),
            None => (
                Holder::Agent,
                CallerId::Tree(listing.path(*listing.keys.get(&credential.prefix())?).last()?),
            ),
        };
        Some((role, Arc::clone(listing.shares.entry(caller).or_default())))
    }

    fn lock(&self) -> MutexGuard<'_, Listing> {
        self.listing.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
