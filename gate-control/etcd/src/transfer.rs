//! Copies a store out of etcd and into it. A backup is a SQLite store, whichever engine it is from.

use std::collections::HashSet;
use std::path::Path;

use etcd_client::{Compare, CompareOp};
use jiff::Timestamp;
use ledger::{GrantId, Ledger};
use store::retention::Segment;
use store::{
    EtcdOptions, Head, Reader, Result, Retention, Sealed, Sqlite, StoreError, StoreIdentity,
    records,
};

use super::chunked_kv::{ChunkedKv, KEY_BYTES, TxnBatch};
use super::evicted;
use super::format::{self, Manifest};
use super::keys::{Series, delete_prefix, get, put};
use super::lock::MaintenanceLock;
use super::members::Priority;
use super::point_in_time::PointInTime;
use super::usage::UsageTotals;

/// Copies the store, as it was at one instant, into an empty file. Writes go on.
pub fn back_up(options: &EtcdOptions, to: &Path) -> Result<()> {
    let kv = ChunkedKv::new(options, Priority::Bulk)?;
    let point = PointInTime::take(&kv)?;
    let mut state = point.replay(|_, _| {})?;
    let mut store = Sqlite::create(to)?;
    let copy = store.begin_copy(point.start, &state.texts)?;
    kv.walk(Series::Log, point.start.0, point.etcd_revision, |_, bytes| {
        for mut sealed in format::decode_entries(&bytes)? {
            sealed.erase(&state.erasures)?;
            copy.add_entry(&sealed)?;
        }
        Ok(true)
    })?;
    kv.walk(Series::Receipts, point.start.0, point.etcd_revision, |revision, json| {
        copy.add_receipt(revision, &json).map(|()| true)
    })?;
    evicted::for_each(&kv, point.etcd_revision, |it| match it.grant.id {
        // Its eviction lost.
        id if state.ledger.tree().get(id).is_some() => Ok(()),
        // The row of one that has just been erased may not yet say so.
        id if state.erasures.cover(id, 0) => copy.add_evicted(&evicted::erased(it)),
        _ => copy.add_evicted(&it),
    })?;
    let mut usage = UsageTotals::read(&kv, point.etcd_revision)?;
    usage.add_hours(state.ledger.take_derived().usage);
    usage.into_rows().try_for_each(|row| copy.add_usage(&row))?;
    copy.finish(&state.ledger)?;
    store.close()
}

/// A prefix that held no store when it was looked at.
#[derive(Debug)]
pub struct Destination {
    kv: ChunkedKv,
    retention: Retention,
}

impl Destination {
    pub fn find(options: &EtcdOptions) -> Result<Self> {
        let kv = ChunkedKv::new(options, Priority::Bulk)?;
        if kv.get([get(kv.keys.head())])?.key().is_some() {
            return Err(occupied());
        }
        Ok(Self { kv, retention: options.retention() })
    }

    /// Copies `store` here, with as much of its log as the retention allows, and returns where that
    /// starts. The head is written last, so a store that exists is whole. That log gets no index.
    pub fn fill(&self, store: &Sqlite) -> Result<Head> {
        let (mut ledger, position) = store.load()?;
        let (start, segments) = self.measure(store)?;
        let keys = &self.kv.keys;
        let used_at = self.kv.get([get(keys.lock())])?.key().map_or(0, |it| it.mod_revision());
        let is_empty = Compare::version(keys.head(), CompareOp::Equal, 0);
        let lock = MaintenanceLock::take(&self.kv, used_at, is_empty)?.ok_or_else(occupied)?;
        // What an earlier attempt left.
        let all = [Series::Log, Series::Receipts, Series::Index, Series::Batches];
        let mut deletes = all.map(|series| keys.delete(series, 0, u64::MAX)).concat();
        deletes.push(delete_prefix(keys.evicted()));
        lock.write(deletes)?;
        // A late copy of that request must not delete what follows.
        let lock = lock.rename()?;

        let (mut batch, mut evicted_since) = (TxnBatch::default(), HashSet::new());
        for_each_page(store, start.0, |values, page| {
            evicted_since.extend(evicted::listed_in(page)?);
            for (series, revision, bytes) in values {
                if batch.add(lock.stage(keys.at(series, revision), &bytes)?, bytes.len()) {
                    lock.write(batch.take())?;
                }
            }
            Ok(())
        })?;
        lock.write(batch.take())?;
        self.copy_evicted(&lock, store, &ledger, &evicted_since)?;

        let mut usage = UsageTotals::default();
        store.usage()?.into_iter().for_each(|row| usage.add(row));
        usage.add_hours(ledger.take_derived().usage);
        let usage = usage.encode(Timestamp::now(), self.retention);
        let snapshot = format::encode_snapshot(ledger.rows(), store.grant_texts(&ledger)?)?;
        let mut writes = lock.stage(keys.snapshot(), &snapshot)?;
        writes.extend(lock.stage(keys.usage(), &usage)?);
        writes.push(put(keys.origin(), serde_json::to_vec(&StoreIdentity::of(&ledger))?));
        writes.push(put(keys.head(), format::encode_position(position)?));
        let manifest = Manifest {
            head: position.head,
            batches: position.batches,
            earlier_batches: position.batches,
            snapshot_bytes: snapshot.len() as u64,
            usage_bytes: usage.len() as u64,
            segments,
        };
        lock.finish(writes, &manifest, start)?;
        let is_ours = PointInTime::take(&self.kv)?.manifest.head == position.head;
        is_ours.then_some(start).ok_or_else(occupied)
    }

    /// A delegated grant is left behind with the entry that evicted it.
    fn copy_evicted(
        &self,
        lock: &MaintenanceLock<'_>,
        store: &Sqlite,
        ledger: &Ledger,
        evicted_since: &HashSet<GrantId>,
    ) -> Result<()> {
        let mut after = None;
        while let mut page = store.all_evicted(after)?
            && let Some(last) = page.last()
        {
            after = Some(last.grant.id);
            page.retain(|it| !it.grant.delegated || evicted_since.contains(&it.grant.id));
            let write = |writes| lock.write(writes).map(|()| true);
            evicted::add(&self.kv, &page, ledger.revision(), write)?;
        }
        Ok(())
    }

    fn measure(&self, store: &Sqlite) -> Result<(Head, Vec<Segment>)> {
        let (start, mut segments) = (store.start()?, Vec::new());
        for_each_page(store, start.0, |values, page| {
            let Some((first, last)) = page.first().zip(page.last()) else { return Ok(()) };
            let segment = Segment {
                end: (last.revision, last.hash),
                bytes: values.iter().map(|(.., bytes)| bytes.len() as u64 + KEY_BYTES).sum(),
                first_at: first.open()?.header.at,
                last_at: last.open()?.header.at,
            };
            self.retention.extend(&mut segments, segment);
            Ok(())
        })?;
        let pruned = self.retention.prune(&mut segments, Timestamp::now());
        Ok((pruned.unwrap_or(start), segments))
    }
}

/// Shows each page as what etcd will hold for it, with its entries.
fn for_each_page(
    store: &Sqlite,
    mut after: u64,
    mut visit: impl FnMut(Vec<(Series, u64, Vec<u8>)>, &[Sealed]) -> Result<()>,
) -> Result<()> {
    while let page = store.read(after)?
        && let Some((first, last)) = page.first().zip(page.last())
    {
        let mut values = vec![(Series::Log, last.revision, format::encode_entries(&page))];
        for revision in first.revision..=last.revision {
            if let Some(record) = store.receipt(revision)? {
                values.push((Series::Receipts, revision, records::encode(&record)?.into()));
            }
        }
        visit(values, &page)?;
        after = last.revision;
    }
    Ok(())
}

fn occupied() -> StoreError {
    StoreError::Etcd("the prefix already holds a store; pass another --etcd-prefix".to_owned())
}
