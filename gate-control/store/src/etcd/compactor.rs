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

use super::chunked_kv::{ChunkedKv, KEY_BYTES};
use super::format::{self, Manifest, Segment};
use super::keys::{self, Series, get};
use super::lock::MaintenanceLock;
use super::point_in_time::PointInTime;
use super::quota::Quota;
use super::retention::Retention;
use crate::erasure::Erasures;
use crate::{EtcdOptions, Result};

const PERIOD: Duration = Duration::from_secs(1);
/// How long a lock may go unused before its holder is taken for dead.
const LOCK_TIMEOUT: Duration = Duration::from_secs(60);
/// An erasure takes a whole new snapshot, and each old one stays in etcd's history for minutes.
const ERASURE_BYTES_PER_SECOND: u64 = 512 << 10;
/// etcd applies nothing else while it deletes a range.
const KEYS_PER_DELETE: i64 = 512;

/// What a replica has seen of the log. These only prompt the compactor, so they need no ordering.
#[derive(Debug, Default)]
pub(super) struct Backlog {
    /// Roughly, since the last snapshot.
    bytes: AtomicU64,
    erased_at: AtomicU64,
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
    /// The snapshot's revision, and when that was first seen.
    snapshot: Option<(u64, Instant)>,
    /// The start before which nothing is left.
    swept: u64,
}

impl Compactor {
    pub(super) fn new(kv: Arc<ChunkedKv>, backlog: Arc<Backlog>, options: &EtcdOptions) -> Self {
        Self {
            kv,
            backlog,
            retention: Retention::new(options),
            quota: Quota::new(options.compacts),
            lock_timeout: LOCK_TIMEOUT,
            other_holder: None,
            snapshot: None,
            swept: 0,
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
        let at = point.manifest.head.0;
        if self.snapshot.take_if(|(seen, _)| *seen != at).is_some() {
            self.backlog.reset(0);
        }
        let age = self.snapshot.get_or_insert((at, Instant::now())).1.elapsed();
        let bytes = self.backlog.bytes.load(Relaxed);
        let is_affordable =
            age.as_secs() >= point.manifest.snapshot_bytes / ERASURE_BYTES_PER_SECOND;
        point.head.0 > at
            && (self.backlog.erased_at.load(Relaxed) > at && is_affordable
                || self.retention.wants_snapshot(&point.manifest, bytes, age))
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

    /// Returns the operations that put it in place.
    fn snapshot(
        &self,
        lock: &MaintenanceLock<'_>,
        point: &PointInTime<'_>,
        manifest: &mut Manifest,
    ) -> Result<Vec<TxnOp>> {
        let mut times = None;
        let state = point.replay(|_, entry| {
            times.get_or_insert((entry.header.at, entry.header.at)).1 = entry.header.at;
        })?;
        self.scrub(lock, point, &state.erasures)?;

        let mut bytes = state.tail_bytes;
        self.kv.walk(
            Series::Receipts,
            manifest.head.0,
            point.etcd_revision,
            |revision, receipt| {
                bytes += receipt.len() as u64 + KEY_BYTES;
                Ok(revision < point.head.0)
            },
        )?;
        if let Some((first_at, last_at)) = times {
            let segment = Segment { end: point.head, bytes, first_at, last_at };
            self.retention.extend(&mut manifest.segments, segment);
        }
        let snapshot = format::encode_snapshot(state.ledger.rows(), state.texts)?;
        (manifest.head, manifest.snapshot_bytes) = (point.head, snapshot.len() as u64);
        lock.stage(self.kv.keys.snapshot(), &snapshot)
    }

    /// Rewrites each append that holds erased text. The chain commits only to the texts' digests.
    fn scrub(
        &self,
        lock: &MaintenanceLock<'_>,
        point: &PointInTime<'_>,
        erasures: &Erasures,
    ) -> Result<()> {
        let mut used_at = Instant::now();
        self.kv.walk(Series::Log, point.start.0, point.etcd_revision, |revision, bytes| {
            let (mut batch, mut is_changed) = (format::decode_batch(&bytes)?, false);
            for sealed in &mut batch {
                is_changed |= sealed.erase(erasures)?;
            }
            if is_changed {
                let key = self.kv.keys.at(Series::Log, revision);
                lock.write(lock.stage(key, &format::encode_batch(&batch))?)?;
            } else if used_at.elapsed() > LOCK_TIMEOUT / 4 {
                lock.write(Vec::new())?;
                used_at = Instant::now();
            }
            Ok(erasures.reach(revision))
        })
    }

    /// Deletes what lies before the log's start, a little at a time.
    pub(super) fn sweep(&mut self, point: &PointInTime<'_>) -> Result<()> {
        let (keys, start) = (&self.kv.keys, point.start.0);
        if start == self.swept {
            return Ok(());
        }
        let is_current = [Compare::mod_revision(
            keys.manifest(),
            CompareOp::Equal,
            point.manifest_etcd_revision,
        )];
        for series in [Series::Log, Series::Receipts] {
            let mut after = 0;
            while after < start {
                let (from, to) = keys.between(series, after, start);
                let first = GetOptions::new().with_range(to).with_limit(KEYS_PER_DELETE);
                let found = self.kv.get([TxnOp::get(from, Some(first.with_keys_only()))])?.key();
                let through = found.as_ref().and_then(keys::revision_of).unwrap_or(start);
                if !self.kv.write_if(&is_current, keys.delete(series, after, through).into())? {
                    return Ok(());
                }
                after = through;
            }
        }
        self.swept = start;
        Ok(())
    }
}
