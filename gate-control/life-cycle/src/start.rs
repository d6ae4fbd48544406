//! Opens the store in a data folder, and founds it at the first start.
//!
//! It is built under another name and renamed last, so a store that exists is whole.

use std::fs::TryLockError;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use ledger::{Digest, Event, Ledger};
use model::api::Role;
use model::secret;
use store::{Folder, KnownHead, Position, Retention, ServedSqlite, Sqlite, StoreError};

use super::OpenError;

/// Each gets a token, in a file named after it, at the first start.
pub(super) const FIRST_ROLES: [Role; 2] = [Role::Admin, Role::Gate];

/// Creates the data folder if need be, and locks it.
pub fn lock(data: &Path) -> Result<Folder, OpenError> {
    Folder::lock(data).map_err(|error| match error {
        TryLockError::WouldBlock => OpenError::Locked(data.to_owned()),
        TryLockError::Error(error) => OpenError::at(data, error),
    })
}

/// Opens the folder's store, founding one at the first start.
pub(super) fn open(
    folder: &Folder,
    retention: Retention,
) -> Result<(ServedSqlite, KnownHead), OpenError> {
    if !folder.store().exists() {
        if folder.origin().exists() {
            return Err(OpenError::OnEtcd(folder.path().to_owned()));
        }
        // With a draft, these are left from a first start that was cut short.
        if folder.token("admin").exists() && !folder.draft().exists() {
            return Err(OpenError::StoreMissing(folder.path().to_owned()));
        }
        found(folder).map_err(|error| OpenError::at(folder.path(), error))?;
    }
    // One left by a crash could hold text that is later erased.
    Folder::discard(&folder.backup()).map_err(|error| OpenError::at(folder.path(), error))?;
    let unusable = |error| OpenError::at(&folder.store(), error);
    let known = KnownHead::read(folder).map_err(unusable)?;
    Ok((ServedSqlite::open(&folder.store(), retention).map_err(unusable)?, known))
}

fn found(folder: &Folder) -> Result<(), StoreError> {
    Folder::blank(&folder.draft())?;
    let store = Sqlite::create(&folder.draft())?;
    finish(store, &mut Ledger::default(), Position::default(), first_events(folder)?)?;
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
    let event = Event::TokenCreated {
        token: name.to_owned(),
        role,
        digest: Digest::of(&token),
        under: None,
    };
    Ok((event, folder.write_token(file, &token)?))
}

pub(super) fn finish(
    mut store: Sqlite,
    ledger: &mut Ledger,
    position: Position,
    events: Vec<Event>,
) -> Result<(), StoreError> {
    let entry = ledger.record(Timestamp::now(), events.into_iter().map(Into::into).collect());
    store.append(position, &vec![entry].into())?;
    store.write_snapshot(ledger.take_snapshot())?;
    store.close()
}

pub(super) fn history_now() -> u64 {
    Timestamp::now().as_millisecond().try_into().unwrap_or(0)
}
