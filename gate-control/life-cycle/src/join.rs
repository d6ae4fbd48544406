//! Joins the store on etcd, and founds it if this is the first replica.

use std::path::Path;

use etcd::Etcd;
use jiff::Timestamp;
use ledger::Ledger;
use store::{EtcdOptions, Folder, KnownHead, StoreError, StoreIdentity};

use super::OpenError;
use super::start::{FIRST_ROLES, announce_tokens, first_events};

pub(super) fn join(folder: &Folder, options: &EtcdOptions) -> Result<(Etcd, KnownHead), OpenError> {
    if folder.store().exists() {
        return Err(OpenError::OnSqlite(folder.path().to_owned()));
    }
    let store = Etcd::open(options).map_err(unusable(options))?;
    let found = store.identity().map_err(unusable(options))?;
    // The draft marks a first start that was cut short.
    let (noted, is_founding) = (folder.noted_identity(), folder.draft().exists());
    let is_new = is_founding || (noted.is_none() && !folder.token("admin").exists());
    let settled = match found {
        Some(identity) if is_founding || noted.is_none_or(|noted| identity.succeeds(noted)) => {
            settle(folder, identity)
        }
        None if is_new => propose(folder, &store).and_then(|identity| settle(folder, identity)),
        // Founding another would leave gates refusing it, and overwrite the admin's token.
        _ => return Err(OpenError::NotInEtcd(folder.path().to_owned())),
    };
    settled.map_err(unusable(options))?;
    Ok((store, KnownHead::read(folder).map_err(unusable(options))?))
}

pub(super) fn unusable(options: &EtcdOptions) -> impl Fn(StoreError) -> OpenError {
    |error| OpenError::at(Path::new(&format!("{} on etcd", options.prefix)), error)
}

/// Returns the identity of the store that was founded, which may be another replica's.
fn propose(folder: &Folder, store: &Etcd) -> Result<StoreIdentity, StoreError> {
    Folder::blank(&folder.draft())?;
    Folder::discard(&folder.known_head())?;
    let changes = first_events(folder)?.into_iter().map(Into::into).collect();
    let mut ledger = Ledger::default();
    let first = ledger.record(Timestamp::now(), changes);
    folder.note_identity(StoreIdentity::of(&ledger))?;
    store.found(StoreIdentity::of(&ledger), &first)
}

fn settle(folder: &Folder, identity: StoreIdentity) -> Result<(), StoreError> {
    if folder.draft().exists() {
        if folder.noted_identity() == Some(identity) {
            announce_tokens(folder);
        } else {
            tracing::info!("another replica came first, and has the first tokens in its folder");
            FIRST_ROLES
                .iter()
                .try_for_each(|role| Folder::discard(&folder.token(role.as_str())))?;
        }
    }
    folder.note_identity(identity)?;
    // One left by a crash could hold text that is later erased.
    Folder::discard(&folder.backup())?;
    Ok(Folder::discard(&folder.draft())?)
}
