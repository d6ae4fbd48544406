//! Reads of the store, made beside the driver so that they delay no write.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use driver::{Handle, View};
use ledger::{Actor, Entry, EvictedGrant, EvictedKey, GrantId, Stage};
use model::api::Receipt;
use model::problem::Result;
use store::{Reader, StoreError};

use crate::workers::Workers;

/// What one request to etcd can look up.
pub(crate) const KEYS_PER_READ: usize = 100;

#[derive(Clone, Debug)]
pub struct Trail {
    reader: Arc<dyn Reader + Send + Sync>,
    workers: Workers,
}

/// What the trail shows of some grants, whether or not they are in memory.
#[derive(Debug, Default)]
pub(crate) struct Names(HashMap<GrantId, Named>);

#[derive(Debug)]
struct Named {
    name: String,
    /// The ids from its root down to itself.
    path: Vec<GrantId>,
    is_erased: bool,
}

impl Trail {
    pub fn new(reader: Arc<dyn Reader + Send + Sync>) -> Self {
        Self { reader, workers: Workers::default() }
    }

    /// For work that is too long to take a worker's turn.
    pub(crate) fn reader(&self) -> Arc<dyn Reader + Send + Sync> {
        Arc::clone(&self.reader)
    }

    pub(crate) async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&dyn Reader) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T> {
        let reader = Arc::clone(&self.reader);
        self.workers.run(move || Ok(read(&*reader)?)).await
    }

    pub(crate) async fn evicted(&self, keys: Vec<EvictedKey>) -> Result<Vec<EvictedGrant>> {
        if keys.is_empty() {
            return Ok(Vec::new());
        }
        self.read(move |store| {
            let found = keys.chunks(KEYS_PER_READ).map(|keys| store.evicted(keys));
            Ok(found.collect::<Result<Vec<_>, _>>()?.concat())
        })
        .await
    }

    /// Memory is asked first, since a grant reaches the store before it leaves.
    pub(crate) async fn names(&self, driver: &Handle, ids: BTreeSet<GrantId>) -> Result<Names> {
        let (mut names, mut missing) = (HashMap::new(), Vec::new());
        for ids in Vec::from_iter(ids).chunks(1024).map(Vec::from) {
            let look = move |&View { ledger, .. }: &View<'_>| {
                let named = |id| {
                    let grant = ledger.tree().get(id)?;
                    let is_erased = grant.stage == Stage::Erased;
                    Some(Named { name: grant.name(), path: ledger.path_to(id), is_erased })
                };
                Ok(Vec::from_iter(ids.into_iter().map(|id| (id, named(id)))))
            };
            for (id, named) in driver.read(look).await? {
                match named {
                    Some(named) => _ = names.insert(id, named),
                    None => missing.push(EvictedKey::Id(id)),
                }
            }
        }
        for EvictedGrant { grant, path, .. } in self.evicted(missing).await? {
            let is_erased = grant.stage == Stage::Erased;
            names.insert(grant.id, Named { name: grant.name(), path, is_erased });
        }
        Ok(Names(names))
    }

    /// Puts names in the place of those ids. If the store cannot be read, the ids will do.
    pub(crate) async fn name_evicted(&self, receipt: &mut Receipt, ids: Vec<GrantId>) {
        let found = self.evicted(ids.into_iter().map(EvictedKey::Id).collect()).await;
        let names =
            found.into_iter().flatten().map(|it| (format!("id:{}", it.grant.id), it.grant.name()));
        let names = HashMap::<_, _>::from_iter(names);
        if let Some(name) = receipt.actor.strip_prefix("grant:").and_then(|id| names.get(id)) {
            receipt.actor = format!("grant:{name}");
        }
        for shown in
            receipt.grants.iter_mut().chain(receipt.requests.iter_mut().map(|it| &mut it.grant))
        {
            names.get(shown).inspect(|name| shown.clone_from(name));
        }
        receipt.grants.sort();
    }
}

impl Names {
    /// The grants that showing that entry names.
    pub(crate) fn needed_by(entry: &Entry) -> impl Iterator<Item = GrantId> {
        let actor = if let Actor::Grant(id) = entry.header.actor { Some(id) } else { None };
        let within = entry.header.write.as_ref().and_then(|write| write.within);
        entry.changes.iter().filter_map(|change| change.event.grant()).chain(actor).chain(within)
    }

    pub(crate) fn of(&self, id: GrantId) -> String {
        self.0.get(&id).map_or_else(|| format!("id:{id}"), |it| it.name.clone())
    }

    pub(crate) fn ancestors_of(&self, id: GrantId) -> impl Iterator<Item = GrantId> {
        self.0.get(&id).into_iter().flat_map(|it| &it.path).copied().filter(move |it| *it != id)
    }

    pub(crate) fn is_within(&self, id: GrantId, top: GrantId) -> bool {
        id == top || self.0.get(&id).is_some_and(|it| it.path.contains(&top))
    }

    /// So is one that was discarded or forgotten.
    pub(crate) fn is_erased(&self, id: GrantId) -> bool {
        self.0.get(&id).is_none_or(|it| it.is_erased)
    }
}
