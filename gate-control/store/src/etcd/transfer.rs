//! Copies a store out of etcd and into it. A backup is a SQLite store, whichever engine it is from.

use std::path::Path;

use etcd_client::{Compare, CompareOp};

use super::chunked_kv::{ChunkedKv, KEY_BYTES, TxnBatch};
use super::format::{self, Manifest, Segment};
use super::keys::{Series, get, put};
use super::lock::MaintenanceLock;
use super::members::Priority;
use super::point_in_time::PointInTime;
use super::retention::Retention;
use crate::{
    EtcdOptions, Head, Result, Sealed, Sqlite, Storage, StoreError, StoreIdentity, records,
};

/// Copies the store, as it was at one instant, into an empty file. Writes go on.
pub(crate) fn back_up(options: &EtcdOptions, to: &Path) -> Result<()> {
    let kv = ChunkedKv::new(options, Priority::Bulk)?;
    let point = PointInTime::take(&kv)?;
    let state = point.replay(|_, _| {})?;
    let mut store = Sqlite::create(to)?;
    let copy = store.begin_copy(point.start, &state.texts)?;
    kv.walk(Series::Log, point.start.0, point.etcd_revision, |_, bytes| {
        for mut sealed in format::decode_batch(&bytes)? {
            sealed.erase(&state.erasures)?;
            copy.add_entry(&sealed)?;
        }
        Ok(true)
    })?;
    kv.walk(Series::Receipts, point.start.0, point.etcd_revision, |revision, json| {
        copy.add_receipt(revision, &json).map(|()| true)
    })?;
    copy.finish(&state.ledger)?;
    store.close()
}

/// A prefix that held no store when it was looked at.
#[derive(Debug)]
pub(crate) struct Destination {
    kv: ChunkedKv,
    retention: Retention,
}

impl Destination {
    pub(crate) fn find(options: &EtcdOptions) -> Result<Self> {
        let kv = ChunkedKv::new(options, Priority::Bulk)?;
        if kv.get([get(kv.keys.head())])?.key().is_some() {
            return Err(occupied());
        }
        Ok(Self { kv, retention: Retention::new(options) })
    }

    /// Copies `store` here, with as much of its log as the retention allows, and returns where that
    /// starts. The head is written last, so a store that exists is whole.
    pub(crate) fn fill(&self, store: &Sqlite) -> Result<Head> {
        let (ledger, head, _) = store.load()?;
        let (start, segments) = self.measure(store)?;
        let keys = &self.kv.keys;
        let used_at = self.kv.get([get(keys.lock())])?.key().map_or(0, |it| it.mod_revision());
        let is_empty = Compare::version(keys.head(), CompareOp::Equal, 0);
        let lock = MaintenanceLock::take(&self.kv, used_at, is_empty)?.ok_or_else(occupied)?;
        // What an earlier attempt left.
        lock.write(
            [Series::Log, Series::Receipts].map(|it| keys.delete(it, 0, u64::MAX)).concat(),
        )?;
        // A late copy of that request must not delete what follows.
        let lock = lock.rename()?;

        let mut batch = TxnBatch::default();
        for_each_page(store, start.0, |values, _| {
            for (series, revision, bytes) in values {
                if batch.add(lock.stage(keys.at(series, revision), &bytes)?, bytes.len()) {
                    lock.write(batch.take())?;
                }
            }
            Ok(())
        })?;
        lock.write(batch.take())?;

        let snapshot = format::encode_snapshot(ledger.rows(), store.grant_texts(&ledger)?)?;
        let mut writes = lock.stage(keys.snapshot(), &snapshot)?;
        writes.push(put(keys.origin(), serde_json::to_vec(&StoreIdentity::of(&ledger))?));
        writes.push(put(keys.head(), format::encode_head(head)?));
        let manifest = Manifest { head, snapshot_bytes: snapshot.len() as u64, segments };
        lock.finish(writes, &manifest, start)?;
        let is_ours = PointInTime::take(&self.kv)?.manifest.head == head;
        is_ours.then_some(start).ok_or_else(occupied)
    }

    fn measure(&self, store: &Sqlite) -> Result<(Head, Vec<Segment>)> {
        let (start, mut segments) = (store.start()?, Vec::new());
        for_each_page(store, start.0, |values, [first, last]| {
            let segment = Segment {
                end: (last.revision, last.hash),
                bytes: values.iter().map(|(.., bytes)| bytes.len() as u64 + KEY_BYTES).sum(),
                first_at: first.open()?.header.at,
                last_at: last.open()?.header.at,
            };
            self.retention.extend(&mut segments, segment);
            Ok(())
        })?;
        let pruned = self.retention.prune(&mut segments, jiff::Timestamp::now());
        Ok((pruned.unwrap_or(start), segments))
    }
}

/// Shows each page as what etcd will hold for it, with its first and last entries.
fn for_each_page(
    store: &Sqlite,
    mut after: u64,
    mut visit: impl FnMut(Vec<(Series, u64, Vec<u8>)>, [&Sealed; 2]) -> Result<()>,
) -> Result<()> {
    while let page = store.read(after)?
        && let Some((first, last)) = page.first().zip(page.last())
    {
        let mut values = vec![(Series::Log, last.revision, format::encode_batch(&page))];
        for revision in first.revision..=last.revision {
            if let Some(record) = store.receipt(revision)? {
                values.push((Series::Receipts, revision, records::encode(&record)?.into()));
            }
        }
        visit(values, [first, last])?;
        after = last.revision;
    }
    Ok(())
}

fn occupied() -> StoreError {
    StoreError::Etcd("the prefix already holds a store; pass another --etcd-prefix".to_owned())
}
