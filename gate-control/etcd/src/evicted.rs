//! Grants that have left memory: a row by id, and empty keys that lead to it by name, key and path.
//!
//! A row is written before the append that evicts its grant, so one may exist for a grant that is
//! still in memory. Each later change is conditional on the row that it read, so a late request can
//! bring back neither erased text nor a forgotten row.

use std::collections::{BTreeSet, HashMap};

use etcd_client::{Compare, CompareOp, GetOptions, KeyValue, Txn, TxnOp};
use ledger::{Details, Digest, Event, EvictedGrant, EvictedKey, GrantId, Stage};
use prost::Message;
use store::{Result, Sealed, StoreError, records};

use super::chunked_kv::{ChunkedKv, TXN_OPS, TxnBatch};
use super::keys::{self, Keys, delete, get_at, put};

/// How often a change is tried, while others change the same rows.
const ATTEMPTS: usize = 16;
const PAGE_ROWS: u8 = 100;

#[derive(Clone, Debug)]
struct Row {
    evicted: EvictedGrant,
    /// That of the append which last changed it. A new row has the one before its eviction, which
    /// is the same for every replica that races to write it.
    revision: u64,
}

#[derive(Message)]
struct StoredRow {
    #[prost(string, tag = 1)]
    record: String,
    /// Absent once it is erased.
    #[prost(string, optional, tag = 2)]
    details: Option<String>,
    #[prost(uint64, tag = 3)]
    revision: u64,
}

/// One request for ids, and two for names and keys, for each hundred.
pub(super) fn find(kv: &ChunkedKv, wanted: &[EvictedKey]) -> Result<Vec<EvictedGrant>> {
    let (mut ids, mut prefixes) = (Vec::new(), Vec::new());
    for key in wanted {
        match *key {
            EvictedKey::Id(id) => ids.push(id),
            EvictedKey::Name(digest) => prefixes.push(kv.keys.evicted_by_name(digest)),
            EvictedKey::Key(digest) => prefixes.push(kv.keys.evicted_by_key(digest)),
        }
    }
    let mut asked = HashMap::<GrantId, Vec<&str>>::new();
    for prefixes in prefixes.chunks(TXN_OPS) {
        let read = |it: &String| TxnOp::get(it.as_str(), Some(GetOptions::new().with_prefix()));
        let mut answer = kv.get(Vec::from_iter(prefixes.iter().map(read)))?;
        for prefix in prefixes {
            for found in answer.range() {
                asked.entry(GrantId(keys::number_of(&found)?)).or_default().push(prefix);
            }
        }
    }
    let by_id = BTreeSet::from_iter(ids);
    let all = Vec::from_iter(BTreeSet::from_iter(by_id.iter().chain(asked.keys()).copied()));
    let is_wanted = |row: &Row| {
        let id = row.evicted.grant.id;
        // The row may have lost its name or its key since the first read.
        let still_leads = |prefix: &&str| row.leads(&kv.keys).any(|it| it.starts_with(prefix));
        by_id.contains(&id) || asked.get(&id).is_some_and(|it| it.iter().any(still_leads))
    };
    let rows = read(kv, &all, 0)?.into_iter().map(|(row, _)| row);
    Ok(rows.filter(is_wanted).map(|row| row.evicted).collect())
}

pub(super) fn under(kv: &ChunkedKv, path: &[GrantId], most: usize) -> Result<Vec<EvictedGrant>> {
    // To etcd, a limit of 0 is none.
    if most == 0 {
        return Ok(Vec::new());
    }
    let first = GetOptions::new().with_prefix().with_limit(most.try_into().unwrap_or(i64::MAX));
    let mut answer = kv.get([TxnOp::get(kv.keys.evicted_by_path(path), Some(first))])?;
    let ids = answer.range().into_iter().map(|found| keys::number_of(&found).map(GrantId));
    // At the same instant, since an empty answer ends an erasure.
    let rows = read(kv, &ids.collect::<Result<Vec<_>>>()?, answer.etcd_revision)?;
    Ok(rows.into_iter().map(|(row, _)| row.evicted).collect())
}

/// Visits every row that there was at that etcd revision.
pub(super) fn for_each(
    kv: &ChunkedKv,
    etcd_revision: i64,
    mut visit: impl FnMut(EvictedGrant) -> Result<()>,
) -> Result<()> {
    // etcd walks the whole of a range to count it, so each spans only a few pages' worth of ids.
    let (mut next, mut span) = (Some(0_u64), u64::MAX);
    while let Some(first) = next {
        let mut last = first.saturating_add(span);
        let past = format!("{}~", kv.keys.evicted_row(GrantId(last)));
        let options = GetOptions::new().with_range(past).with_limit(PAGE_ROWS.into());
        let from = kv.keys.evicted_row(GrantId(first));
        let page = kv.get([TxnOp::get(from, Some(options.with_revision(etcd_revision)))])?.range();
        if let Some(found) = page.get(usize::from(PAGE_ROWS) - 1) {
            last = keys::number_of(found)?;
        }
        page.iter().try_for_each(|found| visit(Row::decode(found)?.evicted))?;
        (next, span) = (last.checked_add(1), (last - first).saturating_mul(8));
    }
    Ok(())
}

/// Writes new rows through `write`, which guards them. False once that has returned false.
pub(super) fn add(
    kv: &ChunkedKv,
    grants: &[EvictedGrant],
    revision: u64,
    write: impl Fn(Vec<TxnOp>) -> Result<bool>,
) -> Result<bool> {
    // Only the row of an eviction that lost still knows the name that such a grant had.
    let erased_ids = grants.iter().filter(|it| is_erased(it)).map(|it| it.grant.id);
    erase(kv, &Vec::from_iter(erased_ids))?;
    let rows = grants.iter().map(|it| Row { evicted: it.clone(), revision });
    let writes = rows.map(|row| row.replace(&kv.keys, None)).collect::<Result<Vec<_>>>()?;
    for writes in TxnBatch::split(writes) {
        if !write(writes)? {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Stores what the append at `revision` did to those rows, unless a later one has changed them. An
/// erasure outlasts any other change, in whichever order they come.
pub(super) fn rewrite(kv: &ChunkedKv, grants: &[EvictedGrant], revision: u64) -> Result<()> {
    let changed = HashMap::<_, _>::from_iter(grants.iter().map(|it| (it.grant.id, it)));
    edit(kv, &Vec::from_iter(changed.keys().copied()), |stored| {
        let Some(&new) = changed.get(&stored.evicted.grant.id) else { return stored };
        let must_erase = is_erased(new) || is_erased(&stored.evicted);
        let is_later = revision >= stored.revision;
        let row = if is_later { Row { evicted: new.clone(), revision } } else { stored };
        if must_erase { Row { evicted: erased(row.evicted), ..row } } else { row }
    })
}

/// Erases the rows that those grants have, if any.
pub(super) fn erase(kv: &ChunkedKv, ids: &[GrantId]) -> Result<()> {
    edit(kv, ids, |row| Row { evicted: erased(row.evicted), ..row })
}

/// Deletes those that an agent delegated, unless an entry after `through` has changed them, whose text
/// an erasure must still reach. Says whether the guard held.
pub(super) fn forget_delegated(
    kv: &ChunkedKv,
    ids: &[GrantId],
    through: u64,
    guard: &[Compare],
) -> Result<bool> {
    for ids in ids.chunks(TXN_OPS) {
        let rows = read(kv, ids, 0)?
            .into_iter()
            .filter(|(row, _)| row.evicted.grant.delegated && row.revision <= through);
        let deletes = Vec::from_iter(rows.map(|(row, _)| {
            let all = row.leads(&kv.keys).chain([kv.keys.evicted_row(row.evicted.grant.id)]);
            TxnOp::txn(Txn::new().and_then(Vec::from_iter(all.map(delete))))
        }));
        if !deletes.is_empty() && !kv.write_if(guard, deletes)? {
            return Ok(false);
        }
    }
    Ok(true)
}

/// The grants that those entries evicted.
pub(super) fn listed_in(entries: &[Sealed]) -> Result<Vec<GrantId>> {
    let mut all = Vec::new();
    for sealed in entries {
        for change in sealed.open()?.changes {
            if let Event::Evicted { grants } = change.event {
                all.extend(grants);
            }
        }
    }
    Ok(all)
}

pub(super) fn erased(mut evicted: EvictedGrant) -> EvictedGrant {
    (evicted.grant.stage, evicted.grant.details) = (Stage::Erased, Details::default());
    evicted
}

fn is_erased(evicted: &EvictedGrant) -> bool {
    evicted.grant.stage == Stage::Erased
}

/// Applies `change` to each row that exists, until it would change none.
fn edit(kv: &ChunkedKv, ids: &[GrantId], change: impl Fn(Row) -> Row) -> Result<()> {
    for _ in 0..ATTEMPTS {
        let mut writes = Vec::new();
        for (old, found) in read(kv, ids, 0)? {
            let new = change(old.clone());
            if new.encode()? != found.value() {
                writes.push(new.replace(&kv.keys, Some((&old, found.mod_revision())))?);
            }
        }
        if writes.is_empty() {
            return Ok(());
        }
        for writes in TxnBatch::split(writes) {
            kv.write_if(&[], writes)?;
        }
    }
    Err(StoreError::Etcd("other replicas keep changing an evicted grant".to_owned()))
}

/// The rows that those have. An etcd revision of 0 is the present.
fn read(kv: &ChunkedKv, ids: &[GrantId], etcd_revision: i64) -> Result<Vec<(Row, KeyValue)>> {
    let mut rows = Vec::new();
    for ids in ids.chunks(TXN_OPS) {
        let reads = ids.iter().map(|id| get_at(kv.keys.evicted_row(*id), etcd_revision));
        let mut answer = kv.get(Vec::from_iter(reads))?;
        for found in ids.iter().filter_map(|_| answer.key()) {
            rows.push((Row::decode(&found)?, found));
        }
    }
    Ok(rows)
}

impl Row {
    /// The keys that lead to it.
    fn leads(&self, keys: &Keys) -> impl Iterator<Item = String> + use<> {
        let EvictedGrant { grant, path, .. } = &self.evicted;
        let (with_id, has_text) =
            (|prefix| format!("{prefix}{:016x}", grant.id.0), !is_erased(&self.evicted));
        let name = has_text.then(|| with_id(keys.evicted_by_name(Digest::of(&grant.details.name))));
        let key = (!grant.delegated).then(|| with_id(keys.evicted_by_key(grant.digest)));
        [name, key, has_text.then(|| keys.evicted_by_path(path))].into_iter().flatten()
    }

    /// The write, and its size. If there was a row, it holds only while that is still the one written
    /// at that etcd revision. A nested transaction counts as one operation, whatever it has.
    fn replace(&self, keys: &Keys, old: Option<(&Self, i64)>) -> Result<(TxnOp, usize)> {
        let (key, value) = (keys.evicted_row(self.evicted.grant.id), self.encode()?);
        let guard = old.map(|(_, at)| Compare::mod_revision(key.clone(), CompareOp::Equal, at));
        let before = BTreeSet::from_iter(old.into_iter().flat_map(|(row, _)| row.leads(keys)));
        let after = BTreeSet::from_iter(self.leads(keys));
        let names = before.symmetric_difference(&after).chain([&key]);
        let bytes = value.len() + names.map(String::len).sum::<usize>();
        let writes = (before.difference(&after).cloned().map(delete))
            .chain(after.difference(&before).map(|lead| put(lead.clone(), [])))
            .chain([put(key, value)]);
        let txn = Txn::new().when(Vec::from_iter(guard)).and_then(Vec::from_iter(writes));
        Ok((TxnOp::txn(txn), bytes))
    }

    fn encode(&self) -> Result<Vec<u8>> {
        let details = Some(&self.evicted.grant.details).filter(|_| !is_erased(&self.evicted));
        let stored = StoredRow {
            record: records::encode(&self.evicted)?,
            details: details.map(records::encode).transpose()?,
            revision: self.revision,
        };
        Ok(stored.encode_to_vec())
    }

    fn decode(found: &KeyValue) -> Result<Self> {
        let StoredRow { record, details, revision } = StoredRow::decode(found.value())?;
        let details = details.map(records::decode).transpose()?.unwrap_or_default();
        Ok(Self { evicted: records::decode_evicted(record, |_| Ok(details))?, revision })
    }
}
