//! Snapshots, erasure and pruning, on a thread and connections of their own.
//!
//! Every replica has a keeper, and whichever holds the claim does the work. It builds the snapshot
//! from etcd alone, so the driver is never held up and no replica's memory is trusted.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use etcd_client::{Compare, CompareOp, GetOptions, TxnOp};
use jiff::Timestamp;

use super::claim::Claim;
use super::format::{self, Manifest, Stretch};
use super::image::Image;
use super::keys::{self, Series, get};
use super::quota::Quota;
use super::retention::Retention;
use super::space::{KEY_BYTES, Space};
use crate::store::erasure::Erasures;
use crate::store::{EtcdOptions, Result};

const PERIOD: Duration = Duration::from_secs(1);
/// How long a claim may go unused before its holder is taken for dead.
const CLAIM_PATIENCE: Duration = Duration::from_secs(60);
/// An erasure takes a whole new snapshot, and each old one stays in etcd's history for minutes.
const ERASURE_BYTES_PER_SECOND: u64 = 512 << 10;
/// etcd applies nothing else while it deletes a range.
const KEYS_PER_DELETE: i64 = 512;

/// What a replica has seen of the log. These only prompt the keeper, so they need no ordering.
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
pub(super) struct Keeper {
    space: Arc<Space>,
    backlog: Arc<Backlog>,
    retention: Retention,
    quota: Quota,
    pub(super) claim_patience: Duration,
    /// Another's claim: the moment of its last use, and when that was first seen.
    rival: Option<(i64, Instant)>,
    /// The snapshot's revision, and when that was first seen.
    snapshot: Option<(u64, Instant)>,
    /// The start before which nothing is left.
    swept: u64,
}

impl Keeper {
    pub(super) fn new(space: Arc<Space>, backlog: Arc<Backlog>, options: &EtcdOptions) -> Self {
        Self {
            space,
            backlog,
            retention: Retention::new(options),
            quota: Quota::new(options.compacts),
            claim_patience: CLAIM_PATIENCE,
            rival: None,
            snapshot: None,
            swept: 0,
        }
    }

    /// Runs until the sender is dropped.
    pub(super) fn run(mut self, alive: &Receiver<()>) {
        let mut was_well = true;
        while alive.recv_timeout(PERIOD) == Err(RecvTimeoutError::Timeout) {
            // A full etcd refuses the chores, and is just when the quota needs tending.
            let outcome = self.tend().and(self.quota.tend(&self.space));
            match &outcome {
                Err(error) if was_well && !self.space.members.is_closed() => {
                    tracing::warn!(%error, "cannot take snapshots or prune the log for now");
                }
                _ => {}
            }
            was_well = outcome.is_ok();
        }
    }

    fn tend(&mut self) -> Result<()> {
        let space = Arc::clone(&self.space);
        let image = Image::take(&space)?;
        self.sweep(&image)?;
        let wants_snapshot = self.wants_snapshot(&image);
        let mut stretches = image.manifest.stretches.clone();
        if wants_snapshot || self.retention.prune(&mut stretches, Timestamp::now()).is_some() {
            self.renew(&image, wants_snapshot)?;
        }
        Ok(())
    }

    /// Prunes, after a new snapshot if one is wanted, unless another keeper is at it.
    pub(super) fn renew(&mut self, image: &Image<'_>, wants_snapshot: bool) -> Result<()> {
        let space = Arc::clone(&self.space);
        let Some(claim) = self.claim(&space, image)? else { return Ok(()) };
        let mut manifest = image.manifest.clone();
        let writes =
            if wants_snapshot { self.snapshot(&claim, image, &mut manifest)? } else { Vec::new() };
        let start = self.retention.prune(&mut manifest.stretches, Timestamp::now());
        claim.finish(writes, &manifest, start.unwrap_or(image.start))?;
        if let Some((revision, _)) = start {
            tracing::info!("the audit trail now begins after revision {revision}");
        }
        Ok(())
    }

    fn wants_snapshot(&mut self, image: &Image<'_>) -> bool {
        let at = image.manifest.head.0;
        if self.snapshot.take_if(|(seen, _)| *seen != at).is_some() {
            self.backlog.reset(0);
        }
        let age = self.snapshot.get_or_insert((at, Instant::now())).1.elapsed();
        let bytes = self.backlog.bytes.load(Relaxed);
        let is_affordable =
            age.as_secs() >= image.manifest.snapshot_bytes / ERASURE_BYTES_PER_SECOND;
        image.head.0 > at
            && (self.backlog.erased_at.load(Relaxed) > at && is_affordable
                || self.retention.wants_snapshot(&image.manifest, bytes, age))
    }

    fn claim<'a>(&mut self, space: &'a Space, image: &Image<'_>) -> Result<Option<Claim<'a>>> {
        let used_at = space.get([get(space.keys.claim())])?.key().map_or(0, |it| it.mod_revision());
        self.rival.take_if(|(seen, _)| *seen != used_at);
        let idle = self.rival.get_or_insert((used_at, Instant::now())).1.elapsed();
        if used_at != 0 && idle < self.claim_patience {
            return Ok(None);
        }
        let is_current =
            Compare::mod_revision(space.keys.manifest(), CompareOp::Equal, image.manifest_moment);
        Claim::take(space, used_at, is_current)
    }

    /// Returns the operations that put it in place.
    fn snapshot(
        &self,
        claim: &Claim<'_>,
        image: &Image<'_>,
        manifest: &mut Manifest,
    ) -> Result<Vec<TxnOp>> {
        let mut times = None;
        let state = image.replay(|_, entry| {
            times.get_or_insert((entry.header.at, entry.header.at)).1 = entry.header.at;
        })?;
        self.scrub(claim, image, &state.erasures)?;

        let mut bytes = state.tail_bytes;
        self.space.walk(Series::Receipts, manifest.head.0, image.moment, |revision, receipt| {
            bytes += receipt.len() as u64 + KEY_BYTES;
            Ok(revision < image.head.0)
        })?;
        if let Some((first_at, last_at)) = times {
            let stretch = Stretch { end: image.head, bytes, first_at, last_at };
            self.retention.extend(&mut manifest.stretches, stretch);
        }
        let snapshot = format::encode_snapshot(state.ledger.rows(), state.texts)?;
        (manifest.head, manifest.snapshot_bytes) = (image.head, snapshot.len() as u64);
        claim.stage(self.space.keys.snapshot(), &snapshot)
    }

    /// Rewrites each append that holds erased text. The chain commits only to the texts' digests.
    fn scrub(&self, claim: &Claim<'_>, image: &Image<'_>, erasures: &Erasures) -> Result<()> {
        let mut used_at = Instant::now();
        self.space.walk(Series::Log, image.start.0, image.moment, |revision, bytes| {
            let (mut batch, mut is_changed) = (format::decode_batch(&bytes)?, false);
            for sealed in &mut batch {
                is_changed |= sealed.erase(erasures)?;
            }
            if is_changed {
                let key = self.space.keys.at(Series::Log, revision);
                claim.write(claim.stage(key, &format::encode_batch(&batch))?)?;
            } else if used_at.elapsed() > CLAIM_PATIENCE / 4 {
                claim.write(Vec::new())?;
                used_at = Instant::now();
            }
            Ok(erasures.reach(revision))
        })
    }

    /// Deletes what lies before the log's start, a little at a time.
    pub(super) fn sweep(&mut self, image: &Image<'_>) -> Result<()> {
        let (keys, start) = (&self.space.keys, image.start.0);
        if start == self.swept {
            return Ok(());
        }
        let is_current =
            [Compare::mod_revision(keys.manifest(), CompareOp::Equal, image.manifest_moment)];
        for series in [Series::Log, Series::Receipts] {
            let mut after = 0;
            while after < start {
                let (from, to) = keys.between(series, after, start);
                let first = GetOptions::new().with_range(to).with_limit(KEYS_PER_DELETE);
                let found = self.space.get([TxnOp::get(from, Some(first.with_keys_only()))])?.key();
                let through = found.as_ref().and_then(keys::revision_of).unwrap_or(start);
                if !self.space.write_if(&is_current, keys.delete(series, after, through).into())? {
                    return Ok(());
                }
                after = through;
            }
        }
        self.swept = start;
        Ok(())
    }
}
