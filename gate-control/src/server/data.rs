//! Puts a store in a data folder: a new one at the first start, or a backup.
//!
//! Either is built under another name and renamed last, so a store that exists is whole.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{io, thread};

use jiff::Timestamp;
use serde::Serialize;

use super::StartError;
use crate::api::types::Role;
use crate::ledger::{Digest, Event, Ledger, Token};
use crate::plane::with_drift;
use crate::secret;
use crate::store::{Folder, Head, Store, StoreError};

/// What [`restore`] did.
#[derive(Clone, Debug, Serialize)]
pub struct Restored {
    /// How many grants are now quarantined.
    pub grants: u64,
    /// The backup's tokens that work again. Some may have been revoked in a store that is lost.
    pub tokens: Vec<String>,
    /// A new admin token, written because the folder had none that the backup knows.
    pub admin_token: Option<PathBuf>,
    /// Where the store that was in the folder has been moved.
    pub replaced: Option<PathBuf>,
}

/// Makes `backup` the store of `data`, as a new history in which every grant is quarantined: any
/// of them may have been stopped after the backup was taken.
pub fn restore(backup: &Path, data: &Path) -> Result<Restored, StartError> {
    let mut source = File::open(backup).map_err(|error| StartError::store(backup, error))?;
    let folder = lock(data)?;
    let unusable = |error: StoreError| StartError::store(data, error);
    let draft = folder.restoring();
    let copied = Folder::blank(&draft).and_then(|mut file| io::copy(&mut source, &mut file));
    copied.map_err(|error| unusable(error.into()))?;
    let (store, mut ledger, head) = load_verified(&draft).map_err(|error| {
        _ = Folder::discard(&draft);
        StartError::store(backup, error)
    })?;

    let current = Store::open(&folder.store()).and_then(|store| store.load());
    let current = current.ok().map(|(ledger, ..)| ledger);
    let metas = || current.iter().chain([&ledger]).map(Ledger::meta);
    // Gates follow only a later history than their own, which may be that of the current store.
    let history = metas().map(|meta| meta.history + 1).fold(history_now(), u64::max);
    let leases = metas().map(|meta| Duration::from_millis(meta.longest_lease_ms));
    let lease = leases.chain(folder.noted_lease()).max().unwrap_or_default();

    let mut events = vec![Event::Restored { history }];
    let (revoked, live) = sort_tokens(&ledger, current.as_ref());
    events.extend(revoked.iter().map(|token| Event::TokenRevoked { token: token.name.clone() }));
    let held = fs::read_to_string(folder.token("admin")).ok().map(|token| Digest::of(token.trim()));
    let mut admin_token = None;
    if !live.iter().any(|token| token.role == Role::Admin && Some(token.digest) == held) {
        let name = format!("admin-{history}");
        let file = if held.is_some() { name.as_str() } else { "admin" };
        let (event, path) = issue_token(&folder, file, &name, Role::Admin).map_err(unusable)?;
        events.push(event);
        admin_token = Some(path);
    }
    let tokens = live.iter().map(|token| token.name.clone()).collect();
    finish(store, &mut ledger, head, events).map_err(unusable)?;
    // Gates that enrolled after the backup are in no log now, so their leases are waited out here.
    thread::sleep(with_drift(lease));

    let replaced = set_aside(&folder, history).and_then(|old| folder.adopt(&draft).map(|()| old));
    let quarantined = ledger.tree().iter().filter(|grant| grant.quarantined && grant.is_current());
    Ok(Restored {
        grants: quarantined.count() as u64,
        tokens,
        admin_token,
        replaced: replaced.map_err(|error| unusable(error.into()))?,
    })
}

/// The backup's live tokens: those that `current` has since revoked, and the rest.
fn sort_tokens<'a>(
    backup: &'a Ledger,
    current: Option<&Ledger>,
) -> (Vec<&'a Token>, Vec<&'a Token>) {
    let now = || current.into_iter().flat_map(Ledger::tokens);
    let live = backup.tokens().filter(|token| !token.revoked);
    live.partition(|token| now().any(|same| same.digest == token.digest && same.revoked))
}

pub(super) fn lock(data: &Path) -> Result<Folder, StartError> {
    Folder::lock(data).map_err(|error| match error {
        TryLockError::WouldBlock => StartError::Locked(data.to_owned()),
        TryLockError::Error(error) => StartError::store(data, error),
    })
}

/// Opens the folder's store, founding one at the first start.
pub(super) fn open(folder: &Folder) -> Result<Store, StartError> {
    if !folder.store().exists() {
        // With a draft, these are left from a first start that was cut short.
        if folder.token("admin").exists() && !folder.draft().exists() {
            return Err(StartError::StoreMissing(folder.path().to_owned()));
        }
        found(folder).map_err(|error| StartError::store(folder.path(), error))?;
    }
    // One left by a crash could hold text that is later erased.
    Folder::discard(&folder.backup())?;
    Store::open(&folder.store()).map_err(|error| StartError::store(&folder.store(), error))
}

fn found(folder: &Folder) -> Result<(), StoreError> {
    Folder::blank(&folder.draft())?;
    let store = Store::create(&folder.draft())?;
    // 53 bits, which any JSON reader keeps exact.
    let origin = u64::from_be_bytes(secret::random()?) >> 11;
    let mut events = vec![Event::Founded { origin, history: history_now() }];
    for role in [Role::Admin, Role::Gate] {
        let (event, path) = issue_token(folder, role.as_str(), role.as_str(), role)?;
        tracing::info!(?path, "wrote the first {} token", role.as_str());
        events.push(event);
    }
    finish(store, &mut Ledger::default(), Head::default(), events)?;
    Folder::journals(&folder.store()).try_for_each(|journal| Folder::discard(&journal))?;
    Ok(folder.adopt(&folder.draft())?)
}

fn load_verified(path: &Path) -> Result<(Store, Ledger, Head), StoreError> {
    let store = Store::open(path)?;
    let (ledger, head, _) = store.load()?;
    let mut verified = Head::default();
    while verified.0 < head.0 {
        store.verify_page(&mut verified, &ledger)?;
    }
    Ok((store, ledger, head))
}

fn issue_token(
    folder: &Folder,
    file: &str,
    name: &str,
    role: Role,
) -> Result<(Event, PathBuf), StoreError> {
    let token = secret::spell(secret::TOKEN_PREFIX, secret::random()?);
    let event = Event::TokenCreated { token: name.to_owned(), role, digest: Digest::of(&token) };
    Ok((event, folder.write_token(file, &token)?))
}

fn finish(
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

/// Moves the current store and its journals out of the way, deleting nothing.
fn set_aside(folder: &Folder, history: u64) -> io::Result<Option<PathBuf>> {
    let (store, aside) = (folder.store(), folder.path().join(format!("replaced-{history}.db")));
    let existed = store.exists();
    let moves = [(store.clone(), aside.clone())]
        .into_iter()
        .chain(Folder::journals(&store).zip(Folder::journals(&aside)));
    moves.filter(|(from, _)| from.exists()).try_for_each(|(from, to)| fs::rename(from, to))?;
    Ok(existed.then_some(aside))
}

fn history_now() -> u64 {
    Timestamp::now().as_millisecond().try_into().unwrap_or(0)
}
