//! Joins the store on etcd, and founds it if this is the first replica.

use std::path::Path;

use jiff::Timestamp;

use super::StartError;
use super::data::{FIRST_ROLES, announce_tokens, first_events};
use crate::ledger::Ledger;
use crate::store::etcd::Etcd;
use crate::store::{EtcdOptions, Folder, KnownHead, Lineage, StoreError};

pub(super) fn join(
    folder: &Folder,
    options: &EtcdOptions,
) -> Result<(Etcd, KnownHead), StartError> {
    if folder.store().exists() {
        return Err(StartError::OnSqlite(folder.path().to_owned()));
    }
    let store = Etcd::open(options).map_err(unusable(options))?;
    let found = store.lineage().map_err(unusable(options))?;
    // The draft marks a first start that was cut short.
    let (noted, is_founding) = (folder.noted_lineage(), folder.draft().exists());
    let is_new = is_founding || (noted.is_none() && !folder.token("admin").exists());
    let settled = match found {
        Some(lineage) if is_founding || noted.is_none_or(|noted| lineage.succeeds(noted)) => {
            settle(folder, lineage)
        }
        None if is_new => propose(folder, &store).and_then(|lineage| settle(folder, lineage)),
        // Founding another would leave gates refusing it, and overwrite the admin's token.
        _ => return Err(StartError::NotInEtcd(folder.path().to_owned())),
    };
    settled.map_err(unusable(options))?;
    Ok((store, KnownHead::read(folder.known_head()).map_err(unusable(options))?))
}

pub(super) fn unusable(options: &EtcdOptions) -> impl Fn(StoreError) -> StartError {
    |error| StartError::store(Path::new(&format!("{} on etcd", options.prefix)), error)
}

/// Returns the lineage of the store that was founded, which may be another replica's.
fn propose(folder: &Folder, store: &Etcd) -> Result<Lineage, StoreError> {
    Folder::blank(&folder.draft())?;
    Folder::discard(&folder.known_head())?;
    let changes = first_events(folder)?.into_iter().map(Into::into).collect();
    let mut ledger = Ledger::default();
    let first = ledger.record(Timestamp::now(), changes);
    folder.note_lineage(Lineage::of(&ledger))?;
    store.found(Lineage::of(&ledger), &first)
}

fn settle(folder: &Folder, lineage: Lineage) -> Result<(), StoreError> {
    if folder.draft().exists() {
        if folder.noted_lineage() == Some(lineage) {
            announce_tokens(folder);
        } else {
            tracing::info!("another replica came first, and has the first tokens in its folder");
            FIRST_ROLES
                .iter()
                .try_for_each(|role| Folder::discard(&folder.token(role.as_str())))?;
        }
    }
    folder.note_lineage(lineage)?;
    // One left by a crash could hold text that is later erased.
    Folder::discard(&folder.backup())?;
    Ok(Folder::discard(&folder.draft())?)
}
