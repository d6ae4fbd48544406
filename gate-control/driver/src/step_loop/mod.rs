//! One plane's life, step by step, from a successful start to a stop or a failure of the store.

mod commit;
mod late_impacts;
mod outputs;
mod traffic;

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use gate_protocol::Instant;
use ledger::{Bounds, Entry, Request};
use plane::{FeedLimits, Now, Plane, Room, SessionId, WaitId};
use store::{KnownHead, Position, Reader, SnapshotNeed, Storage, StoreError};

use self::commit::Freshness;
use self::late_impacts::LateImpacts;
use self::outputs::{Awaited, Receipts};
use super::deferred_stops::DeferredStops;
use super::jobs::{PendingWrite, Read, outcome_unknown, unavailable};
use super::renewals::Renewals;
use super::step::{Outcomes, Step};
use super::traffic::Downlink;
use super::{Host, Progress, View};

/// How long a stop lets waiting writes finish.
const DRAIN: Duration = Duration::from_secs(5);
/// After this much of a step's reads, the rest wait for the next.
const READ_TIME: Duration = Duration::from_millis(2);
/// Work over many grants waits while this many snapshots' worth of it is unsaved.
const UNSAVED_SNAPSHOTS: usize = 32;

type Result<T> = std::result::Result<T, StoreError>;

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub lease: Duration,
    pub feed_limits: FeedLimits,
    pub bounds: Bounds,
    /// A snapshot follows no fewer events than this.
    pub snapshot_after: usize,
    /// Up to this many gates all get each stop ahead of its commit.
    pub small_fleet: usize,
}

impl Settings {
    pub fn new(lease: Duration) -> Self {
        Self {
            lease,
            feed_limits: FeedLimits::default(),
            bounds: Bounds::default(),
            snapshot_after: 256,
            small_fleet: 16,
        }
    }
}

pub(super) struct StepLoop {
    plane: Plane,
    position: Position,
    known: KnownHead,
    /// When the last append, or read of the head, that succeeded began.
    head_read_at: Instant,
    /// When the last of those that was slow ended.
    stalled_until: Instant,
    snapshot_after: usize,
    downlinks: HashMap<SessionId, Downlink>,
    renewals: Arc<Renewals>,
    /// Those that are fresh enough, and have yet to run.
    reads: VecDeque<Read>,
    waiting: BTreeMap<WaitId, (Entry, PendingWrite)>,
    awaited: BTreeMap<WaitId, Awaited>,
    /// The latest receipts that this replica made. Only it updates them, so no update is lost.
    own_receipts: BTreeSet<u64>,
    late_impacts: LateImpacts,
    stop_at: Option<Instant>,
    /// The stops of a step whose commit failed.
    unstored: Vec<Request>,
}

impl StepLoop {
    pub(super) fn begin(
        store: &mut dyn Storage,
        known: &KnownHead,
        settings: Settings,
        renewals: &Arc<Renewals>,
        deferred_stops: &[Request],
        now: impl Fn() -> Now,
    ) -> Result<Self> {
        let Settings { lease, feed_limits, bounds, snapshot_after, .. } = settings;
        let (mut ledger, position) = store.load()?;
        known.check(store.reader(), &ledger)?;
        ledger.bounds = bounds;
        let began = now();
        let plane = Plane::new(ledger, position.head.1, lease, feed_limits, began);
        let (downlinks, waiting, own_receipts, stop_at, unstored) = Default::default();
        let mut steps = Self {
            plane: if store.is_shared() { plane.among_peers(began.clock) } else { plane },
            position,
            known: known.clone(),
            head_read_at: began.clock,
            stalled_until: began.clock,
            snapshot_after,
            downlinks,
            renewals: Arc::clone(renewals),
            reads: VecDeque::new(),
            waiting,
            awaited: BTreeMap::new(),
            own_receipts,
            late_impacts: LateImpacts::default(),
            stop_at,
            unstored,
        };
        steps.note_room(store);
        let entries = steps.commit(store, Freshness::Enough, now, |plane, _, now| {
            // One that names an evicted grant has nothing to stop.
            for problem in deferred_stops.iter().filter_map(|it| plane.handle_write(it, &[], now).err()) {
                tracing::debug!(code = ?problem.code, "refused a stop that had waited for the store");
            }
        })?;
        entries.iter().for_each(commit::trace);
        renewals.early_holds().begin_following();
        Ok(steps)
    }

    /// One step. After a break or an error, the loop is over.
    pub(super) fn advance(
        &mut self,
        store: &mut dyn Storage,
        host: &mut dyn Host,
    ) -> Result<ControlFlow<()>> {
        let outcome = self.step(store, host);
        let is_drained = |at| self.waiting.is_empty() || host.now().clock >= at;
        if outcome.is_ok() && !self.stop_at.is_some_and(is_drained) {
            return Ok(ControlFlow::Continue(()));
        }
        // These are committed, whatever has happened since.
        self.answer_unfinished(|_| true);
        outcome?;
        self.commit(
            store,
            Freshness::Enough,
            || host.now(),
            |plane, _, now| plane.post_usage(now),
        )?;
        self.save_snapshot(store, true);
        Ok(ControlFlow::Break(()))
    }

    pub(super) fn view(&self, now: Now) -> View<'_> {
        View::new(&self.plane, self.position.head, now, self.is_stopping())
    }

    pub(super) fn plane(&self) -> &Plane {
        &self.plane
    }

    /// Call after an error. A replica defers nothing: its callers turn to another, and a stop that
    /// was applied late could undo what they have done there since.
    pub(super) fn deferred_stops(&mut self) -> DeferredStops {
        if self.plane.is_shared() {
            return DeferredStops::default();
        }
        DeferredStops::new(std::mem::take(&mut self.unstored), self.plane.ledger())
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.stop_at.is_some()
    }

    fn step(&mut self, store: &mut dyn Storage, host: &mut dyn Host) -> Result<()> {
        let timeout = self.timeout(host.now());
        let mut step = Step::gather(host, timeout, self.plane.linger(), self.reads.len());
        step.screen_writes(|write| match self.stop_at {
            Some(_) => Err(unavailable()),
            None => write.check_room(&self.plane),
        });
        if step.must_stop {
            self.begin_to_stop(host.now().clock);
        }
        self.note_room(store);
        let mut outcomes = Outcomes::default();
        let committed = self.listen(store, host, &mut step).and_then(|freshness| {
            let attempt = |plane: &mut Plane, store: &dyn Reader, now| {
                outcomes = step.attempt(plane, store, now)
            };
            self.commit(store, freshness, || host.now(), attempt)
        });
        for reply in outcomes.edits {
            reply(committed.as_ref().map(drop).map_err(outcome_unknown));
        }
        let entries = match committed {
            Ok(entries) => entries,
            Err(error) => {
                self.fail_writes(step.writes, &outcomes.writes, &error);
                return Err(error);
            }
        };

        // Gates hear first; everything about receipts can wait those microseconds.
        step.writes.iter_mut().for_each(|write| write.early_hold = None);
        self.plane.settle(&self.renewals.early_holds().take_finished());
        let mut receipts = Receipts::default();
        self.deliver(host, &mut receipts);
        host.publish_secrets(&self.plane);
        if !step.writes.is_empty() {
            for (write, written) in step.writes.into_iter().zip(outcomes.writes) {
                self.await_gates(store.reader(), &entries, write, written, host.now().clock)?;
            }
            self.deliver(host, &mut receipts);
        }
        self.tell_peers(store, host.now().clock)?;
        self.issue(store, host, receipts)?;
        let decided_at = self.plane.ledger().meta().decided_at;
        host.publish_head(Progress { revision: self.position.head.0, decided_at });
        entries.iter().for_each(commit::trace);

        self.reads.extend(step.reads);
        self.run_reads(host);
        self.save_snapshot(store, false);
        Ok(())
    }

    fn run_reads(&mut self, host: &dyn Host) {
        let mut began = None;
        while let Some(read) = self.reads.pop_front() {
            let now = host.now();
            read(&self.view(now));
            if now.clock.since(*began.get_or_insert(now.clock)) >= READ_TIME {
                break;
            }
        }
    }

    fn timeout(&self, now: Now) -> Duration {
        if !self.late_impacts.is_empty() || !self.reads.is_empty() {
            return Duration::ZERO;
        }
        let deadlines = self.waiting.values().filter_map(|(_, write)| write.give_up_at);
        deadlines.map(|at| at.since(now.clock)).fold(self.plane.poll_timeout(now), Duration::min)
    }

    /// A replica lets its gates go at once, while most of each lease is left to move in.
    fn begin_to_stop(&mut self, now: Instant) {
        self.stop_at.get_or_insert(now + DRAIN);
        if self.plane.is_shared() {
            Vec::from_iter(self.downlinks.keys().copied())
                .into_iter()
                .for_each(|id| self.disconnect(id));
        }
    }

    fn note_room(&mut self, store: &mut dyn Storage) {
        let room = store.room();
        match room {
            _ if std::mem::replace(&mut self.plane.room, room) == room => {}
            Room::Plenty => tracing::info!("the disk has room again"),
            Room::StopsAndDeadlines => {
                tracing::error!("the disk is full; only stops are stored until it has room")
            }
            Room::Stops => tracing::error!(
                "the disk is full and its reserve is low; only stops are stored, and gates deny once a grant's deadline passes"
            ),
        }
    }

    /// Hands the store what has changed, if it is time. The store writes it aside.
    fn save_snapshot(&mut self, store: &mut dyn Storage, is_last: bool) {
        let (has_room, need) = (self.plane.room == Room::Plenty, store.snapshot_need());
        let ledger = self.plane.ledger_mut();
        let is_due =
            is_last || need == SnapshotNeed::Now || ledger.is_snapshot_due(self.snapshot_after);
        match need {
            SnapshotNeed::Never => drop(ledger.take_derived()),
            SnapshotNeed::WhenDue | SnapshotNeed::Now if is_due && has_room => {
                store.snapshot(ledger.take_snapshot());
            }
            _ => {}
        }
        self.plane.is_store_behind = need == SnapshotNeed::Busy
            && ledger.unsaved_changes() >= UNSAVED_SNAPSHOTS * self.snapshot_after;
    }
}
