//! Opens the store in a data folder, and founds it at the first start.
//!
//! It is built under another name and renamed last, so a store that exists is whole.

use std::fs::TryLockError;
use std::path::{Path, PathBuf};

use jiff::Timestamp;

use super::StartError;
use crate::api::types::Role;
use crate::ledger::{Digest, Event, Ledger};
use crate::secret;
use crate::store::{Folder, Head, KnownHead, Store, StoreError};

/// Each gets a token, in a file named after it, at the first start.
pub(super) const FIRST_ROLES: [Role; 2] = [Role::Admin, Role::Gate];

pub(super) fn lock(data: &Path) -> Result<Folder, StartError> {
    Folder::lock(data).map_err(|error| match error {
        TryLockError::WouldBlock => StartError::Locked(data.to_owned()),
        TryLockError::Error(error) => StartError::store(data, error),
    })
}

/// Opens the folder's store, founding one at the first start.
pub(super) fn open(folder: &Folder) -> Result<(Store, KnownHead), StartError> {
    if !folder.store().exists() {
        if folder.origin().exists() {
            return Err(StartError::OnEtcd(folder.path().to_owned()));
        }
        // With a draft, these are left from a first start that was cut short.
        if folder.token("admin").exists() && !folder.draft().exists() {
            return Err(StartError::StoreMissing(folder.path().to_owned()));
        }
        found(folder).map_err(|error| StartError::store(folder.path(), error))?;
    }
    // One left by a crash could hold text that is later erased.
    Folder::discard(&folder.backup())?;
    let unusable = |error| StartError::store(&folder.store(), error);
    let known = KnownHead::read(folder.known_head()).map_err(unusable)?;
    Ok((Store::serve(&folder.store()).map_err(unusable)?, known))
}

fn found(folder: &Folder) -> Result<(), StoreError> {
    Folder::blank(&folder.draft())?;
    let store = Store::create(&folder.draft())?;
    finish(store, &mut Ledger::default(), Head::default(), first_events(folder)?)?;
    Folder::journals(&folder.store()).try_for_each(|journal| Folder::discard(&journal))?;
    Folder::discard(&folder.known_head())?;
    folder.adopt(&folder.draft())?;
    announce_tokens(folder);
    Ok(())
}

/// Writes the first tokens.
pub(super) fn first_events(folder: &Folder) -> Result<Vec<Event>, StoreError> {
    // 53 bits, which any JSON reader keeps exact.
    let origin = u64::from_be_bytes(secret::random()?) >> 11;
    let mut events = vec![Event::Founded { origin, history: history_now() }];
    for role in FIRST_ROLES {
        events.push(issue_token(folder, role.as_str(), role.as_str(), role)?.0);
    }
    Ok(events)
}

pub(super) fn announce_tokens(folder: &Folder) {
    for role in FIRST_ROLES.map(Role::as_str) {
        tracing::info!(path = ?folder.token(role), "wrote the first {role} token");
    }
}

pub(super) fn issue_token(
    folder: &Folder,
    file: &str,
    name: &str,
    role: Role,
) -> Result<(Event, PathBuf), StoreError> {
    let token = secret::spell(secret::TOKEN_PREFIX, secret::random()?);
    let event = Event::TokenCreated { token: name.to_owned(), role, digest: Digest::of(&token) };
    Ok((event, folder.write_token(file, &token)?))
}

pub(super) fn finish(
    mut store: Store,
    ledger: &mut Ledger,
    head: Head,
    events: Vec<Event>,
) -> Result<(), StoreError> {
    let entry = ledger.record(Timestamp::now(), events.into_iter().map(Into::into).collect());
    store.append(head, &[entry])?;
    store.snapshot(ledger.take_dirty_rows())?;
    store.close()
}

pub(super) fn history_now() -> u64 {
    Timestamp::now().as_millisecond().try_into().unwrap_or(0)
}
