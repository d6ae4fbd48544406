//! Joins the store on etcd, and founds it if this is the first replica.

use std::fs;
use std::path::Path;

use jiff::Timestamp;

use super::StartError;
use super::data::{FIRST_ROLES, announce_tokens, first_events, new_origin};
use crate::ledger::Ledger;
use crate::store::etcd::Etcd;
use crate::store::{EtcdOptions, Folder, StoreError};

pub(super) fn join(folder: &Folder, options: &EtcdOptions) -> Result<Etcd, StartError> {
    if folder.store().exists() {
        return Err(StartError::OnSqlite(folder.path().to_owned()));
    }
    let store = Etcd::open(options).map_err(unusable(options))?;
    let found = store.origin().map_err(unusable(options))?;
    // The draft marks a first start that was cut short.
    let (noted, is_founding) = (noted_origin(folder), folder.draft().exists());
    let is_new = is_founding || (noted.is_none() && !folder.token("admin").exists());
    let settled = match found {
        Some(origin) if is_founding || noted.is_none_or(|noted| noted == origin) => {
            settle(folder, origin)
        }
        None if is_new => propose(folder, &store).and_then(|origin| settle(folder, origin)),
        // Founding another would leave gates refusing it, and overwrite the admin's token.
        _ => return Err(StartError::NotInEtcd(folder.path().to_owned())),
    };
    settled.map_err(unusable(options))?;
    Ok(store)
}

pub(super) fn unusable(options: &EtcdOptions) -> impl Fn(StoreError) -> StartError {
    |error| StartError::store(Path::new(&format!("{} on etcd", options.prefix)), error)
}

/// Returns the origin of the store that was founded, which may be another replica's.
fn propose(folder: &Folder, store: &Etcd) -> Result<u64, StoreError> {
    let origin = new_origin()?;
    Folder::blank(&folder.draft())?;
    folder.note_origin(origin)?;
    let changes = first_events(folder, origin)?.into_iter().map(Into::into).collect();
    store.found(origin, &Ledger::default().record(Timestamp::now(), changes))
}

fn settle(folder: &Folder, origin: u64) -> Result<(), StoreError> {
    if folder.draft().exists() {
        if noted_origin(folder) == Some(origin) {
            announce_tokens(folder);
        } else {
            tracing::info!("another replica came first, and has the first tokens in its folder");
            FIRST_ROLES
                .iter()
                .try_for_each(|role| Folder::discard(&folder.token(role.as_str())))?;
        }
    }
    folder.note_origin(origin)?;
    // One left by a crash could hold text that is later erased.
    Folder::discard(&folder.backup())?;
    Ok(Folder::discard(&folder.draft())?)
}

fn noted_origin(folder: &Folder) -> Option<u64> {
    fs::read_to_string(folder.origin()).ok()?.trim().parse().ok()
}
