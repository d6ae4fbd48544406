//! Snapshots, erasure and pruning, on a thread and connections of their own.
//!
//! Every replica has a compactor, and whichever holds the lock does the work. It builds the snapshot
//! from etcd alone, so the driver is never held up and no replica's memory is trusted.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use etcd_client::{Compare, CompareOp, GetOptions, TxnOp};
use jiff::Timestamp;
use store::erasure::Erasures;
use store::retention::Segment;
use store::{EtcdOptions, Position, Result, Retention};

use super::chunked_kv::{ChunkedKv, KEY_BYTES};
use super::format::{self, Manifest};
use super::keys::{self, Series, get};
use super::lock::MaintenanceLock;
use super::point_in_time::PointInTime;
use super::quota::Quota;
use super::usage::UsageTotals;
use super::{evicted, index};

const PERIOD: Duration = Duration::from_secs(1);
/// How long a lock may go unused before its holder is taken for dead.
const LOCK_TIMEOUT: Duration = Duration::from_secs(60);
/// An erasure takes a whole new snapshot, and each old one stays in etcd's history for minutes.
const ERASURE_BYTES_PER_SECOND: u64 = 512 << 10;
const SHORTEST_TAIL_BYTES: u64 = 4 << 20;
/// How many erased grants are looked for among the evicted, between two uses of the lock.
const ERASURES_PER_STEP: usize = 4096;
/// etcd applies nothing else while it deletes a range.
const KEYS_PER_DELETE: i64 = 512;

/// What a replica has seen of the log. Each is a hint by itself, so they need no ordering.
#[derive(Debug, Default)]
pub(super) struct Backlog {
    /// Roughly, of entries, receipts and batches since the last snapshot.
    bytes: AtomicU64,
    erased_at: AtomicU64,
    /// The snapshot's revision, as last read from etcd.
    scrubbed: AtomicU64,
}

impl Backlog {
    pub(super) fn grow(&self, bytes: u64) {
        self.bytes.fetch_add(bytes, Relaxed);
    }

    pub(super) fn reset(&self, bytes: u64) {
        self.bytes.store(bytes, Relaxed);
    }

    pub(super) fn note(&self, erasures: &Erasures) {
        self.erased_at.store(erasures.latest, Relaxed);
    }

    pub(super) fn note_snapshot(&self, manifest: &Manifest) {
        self.scrubbed.store(manifest.head.0, Relaxed);
    }

    /// etcd holds none of the text that was erased up to this revision.
    pub(super) fn scrubbed(&self) -> u64 {
        self.scrubbed.load(Relaxed)
    }
}

#[derive(Debug)]
pub(super) struct Compactor {
    kv: Arc<ChunkedKv>,
    backlog: Arc<Backlog>,
    retention: Retention,
    quota: Quota,
    pub(super) lock_timeout: Duration,
    /// Another's lock: the etcd revision of its last use, and when that was first seen.
    other_holder: Option<(i64, Instant)>,
    /// The snapshot's position, and when that was first seen.
    snapshot: Option<(Position, Instant)>,
    /// The revision and the batch up to which nothing is left.
    swept: (u64, u64),
}

impl Compactor {
    pub(super) fn new(kv: Arc<ChunkedKv>, backlog: Arc<Backlog>, options: &EtcdOptions) -> Self {
        Self {
            kv,
            backlog,
            retention: options.retention(),
            quota: Quota::new(options.compacts),
            lock_timeout: LOCK_TIMEOUT,
            other_holder: None,
            snapshot: None,
            swept: (0, 0),
        }
    }

    /// Runs until the sender is dropped.
    pub(super) fn run(mut self, running: &Receiver<()>) {
        let mut was_ok = true;
        while running.recv_timeout(PERIOD) == Err(RecvTimeoutError::Timeout) {
            // A full etcd refuses maintenance, and is just when the quota needs attention.
            let outcome = self.maintain().and(self.quota.maintain(&self.kv));
            match &outcome {
                Err(error) if was_ok && !self.kv.members.is_closed() => {
                    tracing::warn!(%error, "cannot take snapshots or prune the log for now");
                }
                _ => {}
            }
            was_ok = outcome.is_ok();
        }
    }

    fn maintain(&mut self) -> Result<()> {
        let kv = Arc::clone(&self.kv);
        let point = PointInTime::take(&kv)?;
        // The earlier release may go on serving it, and must find nothing of this format.
        if point.is_outdated {
            return Ok(());
        }
        self.backlog.note_snapshot(&point.manifest);
        self.sweep(&point)?;
        let wants_snapshot = self.wants_snapshot(&point);
        let mut segments = point.manifest.segments.clone();
        if wants_snapshot || self.retention.prune(&mut segments, Timestamp::now()).is_some() {
            self.snapshot_and_prune(&point, wants_snapshot)?;
        }
        Ok(())
    }

    /// Prunes, after a new snapshot if one is wanted, unless another compactor is at it.
    pub(super) fn snapshot_and_prune(
        &mut self,
        point: &PointInTime<'_>,
        wants_snapshot: bool,
    ) -> Result<()> {
        let kv = Arc::clone(&self.kv);
        let Some(lock) = self.lock(&kv, point)? else { return Ok(()) };
        let mut manifest = point.manifest.clone();
        let writes =
            if wants_snapshot { self.snapshot(&lock, point, &mut manifest)? } else { Vec::new() };
        let start = self.retention.prune(&mut manifest.segments, Timestamp::now());
        lock.finish(writes, &manifest, start.unwrap_or(point.start))?;
        if let Some((revision, _)) = start {
            tracing::info!("the audit trail now begins after revision {revision}");
        }
        Ok(())
    }

    fn wants_snapshot(&mut self, point: &PointInTime<'_>) -> bool {
        let (at, cost) = (point.manifest.position(), point.manifest.cost_bytes());
        if self.snapshot.take_if(|(seen, _)| *seen != at).is_some() {
            self.backlog.reset(0);
        }
        let age = self.snapshot.get_or_insert((at, Instant::now())).1.elapsed();
        let bytes = self.backlog.bytes.load(Relaxed);
        // A snapshot is whole, so it waits for half its own size: it then adds little to the cost of
        // writing, and the tail little to that of a load.
        let is_worthwhile = bytes >= (cost / 2).max(SHORTEST_TAIL_BYTES);
        let is_affordable = age.as_secs() >= cost / ERASURE_BYTES_PER_SECOND;
        let has_erased = self.backlog.erased_at.load(Relaxed) > at.head.0;
        point.position != at
            && (is_worthwhile
                || has_erased && is_affordable
                || self.retention.needs_snapshot(bytes, age))
    }

    fn lock<'a>(
        &mut self,
        kv: &'a ChunkedKv,
        point: &PointInTime<'_>,
    ) -> Result<Option<MaintenanceLock<'a>>> {
        let used_at = kv.get([get(kv.keys.lock())])?.key().map_or(0, |it| it.mod_revision());
        self.other_holder.take_if(|(seen, _)| *seen != used_at);
        let idle = self.other_holder.get_or_insert((used_at, Instant::now())).1.elapsed();
        if used_at != 0 && idle < self.lock_timeout {
            return Ok(None);
        }
        let is_current = Compare::mod_revision(
            kv.keys.manifest(),
            CompareOp::Equal,
            point.manifest_etcd_revision,
        );
        MaintenanceLock::take(kv, used_at, is_current)
    }

    /// Returns the operations that put it in place, with its part of the index and the usage.
    fn snapshot(
        &self,
        lock: &MaintenanceLock<'_>,
        point: &PointInTime<'_>,
        manifest: &mut Manifest,
    ) -> Result<Vec<TxnOp>> {
        let (keys, Position { head, batches }) = (&self.kv.keys, point.position);
        let (mut times, mut writes) = (None, Vec::new());
        let mut state = point.replay(|_, entry| {
            times.get_or_insert((entry.header.at, entry.header.at)).1 = entry.header.at;
        })?;
        self.scrub(lock, point, &state.erasures)?;
        let derived = state.ledger.take_derived();

        if let Some((first_at, last_at)) = times {
            let index = index::encode(manifest.head.0, derived.index);
            writes.extend(lock.stage(keys.at(Series::Index, head.0), &index)?);
            let mut bytes = state.entry_bytes + index.len() as u64 + KEY_BYTES;
            self.kv.walk(
                Series::Receipts,
                manifest.head.0,
                point.etcd_revision,
                |at, receipt| {
                    bytes += receipt.len() as u64 + KEY_BYTES;
                    Ok(at < head.0)
                },
            )?;
            let segment = Segment { end: head, bytes, first_at, last_at };
            self.retention.extend(&mut manifest.segments, segment);
        }
        if !derived.usage.is_empty() {
            let mut usage = UsageTotals::read(&self.kv, point.etcd_revision)?;
            usage.add_hours(derived.usage);
            let usage = usage.encode(Timestamp::now(), self.retention);
            manifest.usage_bytes = usage.len() as u64;
            writes.extend(lock.stage(keys.usage(), &usage)?);
        }
        let snapshot = format::encode_snapshot(state.ledger.rows(), state.texts)?;
        (manifest.earlier_batches, manifest.batches) = (manifest.batches, batches);
        (manifest.head, manifest.snapshot_bytes) = (head, snapshot.len() as u64);
        writes.extend(lock.stage(keys.snapshot(), &snapshot)?);
        Ok(writes)
    }

    /// Rewrites each append that holds erased text. The chain commits only to the texts' digests.
    fn scrub(
        &self,
        lock: &MaintenanceLock<'_>,
        point: &PointInTime<'_>,
        erasures: &Erasures,
    ) -> Result<()> {
        // An eviction that lost may have left a row for a grant that was then erased in memory.
        for grants in Vec::from_iter(erasures.grants()).chunks(ERASURES_PER_STEP) {
            evicted::erase(&self.kv, grants)?;
            lock.write(Vec::new())?;
        }
        let mut used_at = Instant::now();
        self.kv.walk(Series::Log, point.start.0, point.etcd_revision, |revision, bytes| {
            let (mut entries, mut is_changed) = (format::decode_entries(&bytes)?, false);
            for sealed in &mut entries {
                is_changed |= sealed.erase(erasures)?;
            }
            if is_changed {
                let key = self.kv.keys.at(Series::Log, revision);
                lock.write(lock.stage(key, &format::encode_entries(&entries))?)?;
            } else if used_at.elapsed() > LOCK_TIMEOUT / 4 {
                lock.write(Vec::new())?;
                used_at = Instant::now();
            }
            Ok(erasures.reach(revision))
        })
    }

    /// Deletes what lies before the log's start, and the batches that two snapshots have, a little at
    /// a time.
    pub(super) fn sweep(&mut self, point: &PointInTime<'_>) -> Result<()> {
        let (start, batches) = (point.start.0, point.manifest.earlier_batches);
        if batches != self.swept.1 && self.delete(point, Series::Batches, batches)? {
            self.swept.1 = batches;
        }
        if start != self.swept.0
            && self.delete(point, Series::Log, start)?
            && self.delete(point, Series::Receipts, start)?
            && self.delete(point, Series::Index, start)?
        {
            self.swept.0 = start;
        }
        Ok(())
    }

    /// Deletes a series up to `last`. False if the manifest has changed meanwhile.
    fn delete(&self, point: &PointInTime<'_>, series: Series, last: u64) -> Result<bool> {
        let (keys, mut after) = (&self.kv.keys, 0);
        let written_at = point.manifest_etcd_revision;
        let is_current = [Compare::mod_revision(keys.manifest(), CompareOp::Equal, written_at)];
        while after < last {
            let (from, to) = keys.between(series, after, last);
            let first = GetOptions::new().with_range(to).with_limit(KEYS_PER_DELETE);
            let mut answer = self.kv.get([TxnOp::get(from, Some(first.with_keys_only()))])?;
            let found = answer.key().as_ref().map(keys::number_of).transpose()?;
            // First, since only these entries say which grants go with them.
            if let (Series::Log, Some(through)) = (series, found)
                && !self.forget_evicted(after, through, answer.etcd_revision, &is_current)?
            {
                return Ok(false);
            }
            let through = found.unwrap_or(last);
            if !self.kv.write_if(&is_current, keys.delete(series, after, through).into())? {
                return Ok(false);
            }
            after = through;
        }
        Ok(true)
    }

    /// Forgets the delegated grants that those entries evicted. Says whether the guard held.
    fn forget_evicted(
        &self,
        after: u64,
        through: u64,
        etcd_revision: i64,
        guard: &[Compare],
    ) -> Result<bool> {
        let mut all = Vec::new();
        self.kv.walk(Series::Log, after, etcd_revision, |revision, bytes| {
            all.extend(evicted::listed_in(&format::decode_entries(&bytes)?)?);
            Ok(revision < through)
        })?;
        evicted::forget_delegated(&self.kv, &all, through, guard)
    }
}
