//! What is written aside: receipts, snapshots, roll-ups, pruning, and scrubs that had to wait.
//!
//! Each job takes the connection for one small transaction, and the driver gets its turn between any two.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use ledger::Snapshot;
use plane::Room;
use rusqlite::{Connection, ErrorCode};

use super::fair_mutex::FairMutex;
use super::log::Connected;
use super::prune::Pruner;
use super::snapshot::Staging;
use super::{STEP_ROWS, Sqlite, Writer, log};
use crate::unsaved::UnsavedReceipts;
use crate::{Result, Retention, StoreError, records};

/// How often it looks for work that nothing announces, and retries what has failed.
const PERIOD: Duration = Duration::from_secs(1);
/// How soon it tries again when another program has the lock.
const LOCK_RETRY: Duration = Duration::from_millis(50);

/// What the driver and the upkeep both use. As a reader, it uses the one connection.
#[derive(Debug)]
pub(super) struct Shared {
    pub(super) store: FairMutex<Sqlite>,
    pub(super) unsaved: UnsavedReceipts,
    inbox: Mutex<Inbox>,
}

#[derive(Debug, Default)]
pub(super) struct Inbox {
    /// One at most, while the driver heeds `is_busy`.
    pub(super) snapshots: VecDeque<Snapshot>,
    /// Until every snapshot is folded.
    pub(super) is_busy: bool,
}

#[derive(Debug)]
pub(super) struct Upkeep {
    staging: Option<Staging>,
    /// Whether pieces or old batches may be left.
    may_fold: bool,
    pruner: Pruner,
    /// When to look at usage, retention and the scrub again. Absent while they have work.
    idle_until: Option<Instant>,
    /// For each of [`JOBS`], whether its failure has been logged.
    has_failed: [bool; JOBS.len()],
}

/// What to do after a round.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Next {
    Continue,
    /// Even if there is more work.
    Sleep(Duration),
    /// Until there is more work.
    Idle(Duration),
}

/// Takes one step, and returns whether there was anything to do.
type Job = fn(&mut Upkeep, &Shared, Timestamp) -> Result<bool>;

const JOBS: [(&str, Job); 3] = [
    ("save receipts", Upkeep::save_receipts),
    ("write a snapshot", Upkeep::write_snapshot),
    ("roll up usage, prune the log or empty the write-ahead log", Upkeep::tidy),
];

impl Shared {
    pub(super) fn new(store: Sqlite, unsaved: UnsavedReceipts) -> Self {
        Self { store: FairMutex::new(store), unsaved, inbox: Mutex::default() }
    }

    pub(super) fn inbox(&self) -> MutexGuard<'_, Inbox> {
        self.inbox.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs `step` if the store may be written to. Files that have changed are left to the driver.
    fn if_sound(&self, step: impl FnOnce(&mut Sqlite) -> Result<bool>) -> Result<bool> {
        let store = &mut *self.store.lock();
        let is_sound = store.is_accepted && store.is_wal_unchanged().unwrap_or(false);
        if is_sound { step(store) } else { Ok(false) }
    }

    /// The same, unless that would use the room that is kept for stops.
    fn if_roomy(&self, step: impl FnOnce(&mut Sqlite) -> Result<bool>) -> Result<bool> {
        self.if_sound(|store| if store.room() == Room::Plenty { step(store) } else { Ok(false) })
    }
}

impl Connected for Shared {
    fn with_connection<T>(&self, work: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
        work(&self.store.lock().db)
    }

    fn unsaved(&self) -> Option<&UnsavedReceipts> {
        Some(&self.unsaved)
    }
}

impl Upkeep {
    pub(super) fn new(retention: Retention) -> Self {
        let pruner = Pruner::new(retention);
        Self {
            staging: None,
            may_fold: true,
            pruner,
            idle_until: None,
            has_failed: Default::default(),
        }
    }

    /// One step of each job. A job that fails holds back no other.
    pub(super) fn round(&mut self, shared: &Shared, now: Timestamp) -> Next {
        self.run(&JOBS, shared, now)
    }

    fn run(&mut self, jobs: &[(&str, Job)], shared: &Shared, now: Timestamp) -> Next {
        let mut next = Next::Idle(PERIOD);
        for (index, (what, job)) in jobs.iter().enumerate() {
            match job(self, shared, now) {
                Ok(false) => {}
                Ok(true) => (next, self.has_failed[index]) = (Next::Continue, false),
                Err(error) if is_locked(&error) => next = next.min(Next::Sleep(LOCK_RETRY)),
                Err(error) => {
                    if !std::mem::replace(&mut self.has_failed[index], true) {
                        tracing::warn!(%error, "cannot {what} for now");
                    }
                    next = next.min(Next::Sleep(PERIOD));
                }
            }
        }
        next
    }

    /// Does all that there is to do, as far as it can.
    #[cfg(test)]
    pub(super) fn catch_up(&mut self, shared: &Shared, now: Timestamp) {
        self.idle_until = None;
        while self.round(shared, now) == Next::Continue {}
    }

    /// Saves the receipts and the snapshots, as far as it can. The rest can wait for the next run.
    pub(super) fn finish(&mut self, shared: &Shared) {
        while self.run(&JOBS[..2], shared, Timestamp::now()) == Next::Continue {}
    }

    /// Drops the snapshots of a ledger that a load is about to replace. One that was staged whole is
    /// part of that load, and the pieces of any other are deleted.
    pub(super) fn reset(&mut self, shared: &Shared) {
        (self.staging, self.may_fold) = (None, true);
        self.pruner.reset();
        *shared.inbox() = Inbox::default();
    }

    fn save_receipts(&mut self, shared: &Shared, _: Timestamp) -> Result<bool> {
        let receipts = shared.unsaved.oldest(STEP_ROWS);
        if receipts.is_empty() {
            return Ok(false);
        }
        let encoded = receipts.iter().map(|(at, record)| Ok((*at, records::encode(record)?)));
        let encoded = encoded.collect::<Result<Vec<_>>>()?;
        shared.if_sound(|store| {
            store.write(Writer::Aside, |db| {
                let start = log::start(db)?.0;
                let mut save = db.prepare_cached("REPLACE INTO receipts VALUES (?1, ?2)")?;
                let mut kept = encoded.into_iter().filter(|(revision, _)| *revision > start);
                Ok(kept.try_for_each(|row| save.execute(row).map(drop))?)
            })?;
            shared.unsaved.mark_saved(&receipts);
            Ok(true)
        })
    }

    fn write_snapshot(&mut self, shared: &Shared, _: Timestamp) -> Result<bool> {
        if self.staging.is_none() {
            let next = shared.inbox().snapshots.pop_front();
            self.staging = next.map(Staging::new);
        }
        if let Some(staging) = &mut self.staging {
            staging.encode_next()?;
            let mut is_staged = false;
            let has_stepped = shared.if_roomy(|store| {
                is_staged = store.stage(staging)?;
                Ok(true)
            })?;
            self.staging.take_if(|_| is_staged);
            self.may_fold = true;
            return Ok(has_stepped);
        }
        if !self.may_fold {
            return Ok(false);
        }
        shared.if_roomy(|store| {
            self.may_fold = store.fold()?;
            let mut inbox = shared.inbox();
            inbox.is_busy = self.may_fold || !inbox.snapshots.is_empty();
            // A snapshot may let more be pruned.
            self.idle_until.take_if(|_| !self.may_fold);
            Ok(inbox.is_busy)
        })
    }

    fn tidy(&mut self, shared: &Shared, now: Timestamp) -> Result<bool> {
        if self.idle_until.is_some_and(|until| Instant::now() < until) {
            return Ok(false);
        }
        let steps = [
            shared.if_roomy(|store| store.roll_up(now)),
            shared.if_roomy(|store| self.pruner.measure(store, now)),
            shared.if_roomy(|store| self.pruner.cut(store)),
            shared.if_roomy(|store| self.pruner.clear(store)),
            shared.if_roomy(|store| store.retry_scrub().map(|()| false)),
        ];
        let has_more = steps.iter().any(|step| matches!(step, Ok(true)));
        self.idle_until = (!has_more).then(|| Instant::now() + PERIOD);
        // A step that has failed says so once the others are done.
        if has_more { Ok(true) } else { steps.into_iter().try_fold(false, |_, step| step) }
    }
}

fn is_locked(error: &StoreError) -> bool {
    matches!(error, StoreError::Sqlite(it) if it.sqlite_error_code() == Some(ErrorCode::DatabaseBusy))
}
