//! Makes a backup the store, as a new history in which every grant is quarantined: any of them may
//! have been stopped after the backup was taken.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{io, thread};

use ledger::{Digest, Event, Ledger, Token};
use model::api::Role;
use plane::with_drift;
use serde::Serialize;
use store::revoked_tokens::RevokedTokens;
use store::{EtcdOptions, Folder, Position, Reader, Sqlite, StoreError, verify_page};

use super::OpenError;
use super::start::{finish, history_now, issue_token, lock};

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

/// Makes `backup` the store of the folder `data`.
pub fn restore(backup: &Path, data: &Path) -> Result<Restored, OpenError> {
    let (folder, history, mut restored) = prepare(backup, data)?;
    let mut adopt = || {
        restored.replaced = set_aside(&folder, history)?;
        folder.adopt(&folder.restoring())?;
        Folder::discard(&folder.known_head())?;
        Folder::discard(&folder.origin())
    };
    adopt().map_err(|error| OpenError::at(data, error))?;
    Ok(restored)
}

/// Puts `backup` under a prefix that holds no store. `data` is the folder of one of its replicas.
#[cfg_attr(not(feature = "etcd"), expect(unused_variables))]
pub fn restore_to_etcd(
    backup: &Path,
    data: &Path,
    etcd: &EtcdOptions,
) -> Result<Restored, OpenError> {
    #[cfg(not(feature = "etcd"))]
    return Err(OpenError::BuiltWithoutEtcd);
    #[cfg(feature = "etcd")]
    {
        use super::join::unusable;

        super::Location::check(etcd)?;
        let destination = etcd::Destination::find(etcd).map_err(unusable(etcd))?;
        let (folder, history, mut restored) = prepare(backup, data)?;
        let mut fill = || {
            // First, so that the old history is never served beside the new one.
            restored.replaced = set_aside(&folder, history)?;
            let store = Sqlite::open(&folder.restoring())?;
            folder.note_identity(store::StoreIdentity::of(&store.load()?.0))?;
            destination.fill(&store)?;
            store.close()?;
            Folder::discard(&folder.known_head())?;
            Ok(Folder::discard(&folder.restoring())?)
        };
        fill().map_err(unusable(etcd))?;
        Ok(restored)
    }
}

/// Builds the new history in the folder's `restoring` file, and returns its number.
fn prepare(backup: &Path, data: &Path) -> Result<(Folder, u64, Restored), OpenError> {
    let mut source = File::open(backup).map_err(|error| OpenError::at(backup, error))?;
    let folder = lock(data)?;
    let unusable = |error: StoreError| OpenError::at(data, error);
    let draft = folder.restoring();
    let copied = Folder::blank(&draft).and_then(|mut file| io::copy(&mut source, &mut file));
    copied.map_err(|error| unusable(error.into()))?;
    let loaded = Sqlite::copy_wal(backup, &draft).and_then(|()| load_verified(&draft));
    let (store, mut ledger, position) = loaded.map_err(|error| {
        _ = Folder::discard(&draft);
        OpenError::at(backup, error)
    })?;

    let current = Sqlite::peek(&folder.store()).ok();
    let metas = || current.iter().chain([&ledger]).map(Ledger::meta);
    // Gates follow only a later history than their own, which may be that of the current store.
    let history = metas().map(|meta| meta.history + 1).fold(history_now(), u64::max);
    let leases = metas().map(|meta| Duration::from_millis(meta.longest_lease_ms));
    let lease = leases.chain(folder.noted_lease()).max().unwrap_or_default();

    let mut events = vec![Event::Restored { history }];
    let noted = RevokedTokens::read(&folder.revoked_tokens()).map_err(|it| unusable(it.into()))?;
    let (revoked, live) = sort_tokens(&ledger, current.as_ref(), &noted);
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
    finish(store, &mut ledger, position, events).map_err(unusable)?;
    // Gates that enrolled after the backup are in no log now, so their leases are waited out here.
    thread::sleep(with_drift(lease));

    let quarantined = ledger.tree().iter().filter(|grant| grant.quarantined && grant.is_current());
    let grants = quarantined.count() as u64;
    Ok((folder, history, Restored { grants, tokens, admin_token, replaced: None }))
}

/// The backup's live tokens: those that are known to have been revoked since, and the rest.
fn sort_tokens<'a>(
    backup: &'a Ledger,
    current: Option<&Ledger>,
    noted: &RevokedTokens,
) -> (Vec<&'a Token>, Vec<&'a Token>) {
    let now = || current.into_iter().flat_map(Ledger::tokens);
    let live = backup.tokens().filter(|token| !token.revoked);
    live.partition(|token| {
        noted.contains(&token.digest)
            || now().any(|same| same.digest == token.digest && same.revoked)
    })
}

fn load_verified(path: &Path) -> Result<(Sqlite, Ledger, Position), StoreError> {
    let store = Sqlite::open(path)?;
    let (ledger, position) = store.load()?;
    let mut verified = store.start()?;
    while verified.0 < position.head.0 {
        verify_page(&store, &mut verified, &ledger)?;
    }
    Ok((store, ledger, position))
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
