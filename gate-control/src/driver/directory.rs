//! Which secrets the ledger knows, readable without the driver's thread.
//!
//! It turns strangers away and decides who waits for whom. It permits nothing: a rotated key stays
//! listed until the next start, and the ledger authorizes every read and write itself.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::queues::Share;
use crate::api::types::Role;
use crate::ledger::{Digest, GrantId, Ledger};

#[derive(Debug, Default)]
pub(super) struct Directory(Mutex<Listing>);

#[derive(Debug, Default)]
struct Listing {
    revision: u64,
    /// A revoked token has no role.
    tokens: HashMap<Digest, Option<Role>>,
    /// From the start of each key's digest to the root of its tree.
    keys: HashMap<u64, GrantId>,
    shares: HashMap<Party, Arc<Share>>,
}

/// An agent can make keys at will, so all the keys of a tree count as one caller.
#[derive(Debug, PartialEq, Eq, Hash)]
enum Party {
    Token(Digest),
    Tree(GrantId),
}

impl Directory {
    /// Catches up with a committed ledger. Call before any secret that it has issued is revealed.
    pub(super) fn follow(&self, ledger: &Ledger) {
        let (mut listing, tree) = (self.lock(), ledger.tree());
        let listed = std::mem::replace(&mut listing.revision, ledger.meta().revision);
        if listed == listing.revision {
            return;
        }
        let tokens = ledger.tokens().map(|it| (it.digest, (!it.revoked).then_some(it.role)));
        listing.tokens.extend(tokens);
        listing.keys.extend(tree.changed_after((listed, GrantId::MAX)).map(|grant| {
            (grant.digest.prefix(), tree.lineage(grant.id).last().unwrap_or(grant).id)
        }));
    }

    /// The role of a live token, and the share of anyone who is listed.
    pub(super) fn find(&self, credential: &Digest) -> Option<(Option<Role>, Arc<Share>)> {
        let mut listing = self.lock();
        let (role, party) = match listing.tokens.get(credential) {
            Some(&role) => (role, Party::Token(*credential)),
            None => (None, Party::Tree(*listing.keys.get(&credential.prefix())?)),
        };
        Some((role, Arc::clone(listing.shares.entry(party).or_default())))
    }

    fn lock(&self) -> MutexGuard<'_, Listing> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
