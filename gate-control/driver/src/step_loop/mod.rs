//! One plane's life, step by step, from a successful start to a stop or a failure of the store.

mod commit;
mod late_impacts;
mod outputs;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use gate_protocol::{Instant, wire};
use state::ledger::{Entry, Ledger, Request};
use state::plane::{FeedLimits, Now, Plane, ResumeCheck, Room, SessionId, WaitId};
use store::{Head, KnownHead, Storage, StoreError};

use self::commit::Freshness;
use self::late_impacts::LateImpacts;
use self::outputs::Receipts;
use super::deferred_stops::DeferredStops;
use super::early_holds::EarlyHolds;
use super::jobs::{PendingWrite, outcome_unknown, unavailable};
use super::step::{Outcomes, Step};
use super::traffic::Downlink;
use super::{Host, Progress, Traffic, View};

/// How long a stop lets waiting writes finish.
const DRAIN: Duration = Duration::from_secs(5);
/// An idle replica reads the head this often, since events about the others' appends may be lost.
const HEAD_PERIOD: Duration = Duration::from_secs(1);

type Result<T> = std::result::Result<T, StoreError>;

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub lease: Duration,
    pub feed_limits: FeedLimits,
    /// A snapshot follows this many entries or changed rows, which bounds it and the next replay.
    pub snapshot_after: u64,
}

impl Settings {
    pub fn new(lease: Duration) -> Self {
        Self { lease, feed_limits: FeedLimits::default(), snapshot_after: 256 }
    }
}

pub(super) struct StepLoop {
    plane: Plane,
    head: Head,
    known: KnownHead,
    head_read_at: Instant,
    snapshot_at: u64,
    snapshot_after: u64,
    downlinks: HashMap<SessionId, Downlink>,
    early_holds: Arc<EarlyHolds>,
    waiting: BTreeMap<WaitId, (Entry, PendingWrite)>,
    /// When each stop arrived whose receipt is not yet complete.
    stops: BTreeMap<WaitId, Instant>,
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
        early_holds: &Arc<EarlyHolds>,
        deferred_stops: &[Request],
        now: impl Fn() -> Now,
    ) -> Result<Self> {
        let Settings { lease, feed_limits, snapshot_after } = settings;
        let (ledger, head, snapshot_at) = store.load()?;
        known.check(store, &ledger)?;
        let began = now();
        let plane = Plane::new(ledger, head.1, lease, feed_limits, began);
        let (downlinks, waiting, own_receipts, stop_at, unstored) = Default::default();
        let mut steps = Self {
            plane: if store.is_shared() { plane.among_peers(began.clock) } else { plane },
            head,
            known: known.clone(),
            head_read_at: began.clock,
            snapshot_at,
            snapshot_after,
            downlinks,
            early_holds: Arc::clone(early_holds),
            waiting,
            stops: BTreeMap::new(),
            own_receipts,
            late_impacts: LateImpacts::default(),
            stop_at,
            unstored,
        };
        steps.note_room(store);
        let entries = steps.commit(store, Freshness::Enough, now, |plane, now| {
            for problem in deferred_stops.iter().filter_map(|it| plane.handle_write(it, now).err()) {
                tracing::debug!(code = ?problem.code, "refused a stop that had waited for the store");
            }
        })?;
        entries.iter().for_each(commit::trace);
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
        self.commit(store, Freshness::Enough, || host.now(), Plane::log_usage)?;
        self.snapshot(store).map(ControlFlow::Break)
    }

    pub(super) fn view<'a>(&'a self, store: &'a dyn Storage, now: Now) -> View<'a> {
        View::new(&self.plane, store, self.head, now, self.is_stopping())
    }

    pub(super) fn ledger(&self) -> &Ledger {
        self.plane.ledger()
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
        let mut step = Step::gather(host, timeout, self.plane.linger());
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
            let attempt = |plane: &mut Plane, now| outcomes = step.attempt(plane, now);
            self.commit(store, freshness, || host.now(), attempt)
        });
        if let Some(reply) = outcomes.change {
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
        self.plane.settle(&self.early_holds.take_finished());
        let mut receipts = Receipts::default();
        self.deliver(store, host.now().clock, &mut receipts)?;
        host.publish_secrets(self.plane.ledger());
        if !step.writes.is_empty() {
            for (write, written) in step.writes.into_iter().zip(outcomes.writes) {
                self.await_gates(store, &entries, write, written, host.now().clock)?;
            }
            self.deliver(store, host.now().clock, &mut receipts)?;
        }
        self.tell_peers(store, host.now().clock)?;
        self.add_late_impacts(store, &mut receipts)?;
        let now = self.issue(store, host, receipts)?;
        let decided_at = self.plane.ledger().meta().decided_at;
        host.publish_head(Progress { revision: self.head.0, decided_at });
        entries.iter().for_each(commit::trace);

        if let Some(read) = step.read {
            read(&self.view(store, now));
        }
        let backlog = (self.head.0 - self.snapshot_at).max(self.plane.ledger().dirty_rows() as u64);
        if backlog >= self.snapshot_after {
            self.snapshot(store)?;
        }
        store.scrub()
    }

    fn timeout(&self, now: Now) -> Duration {
        if !self.late_impacts.is_empty() {
            return Duration::ZERO;
        }
        let deadlines = self.waiting.values().filter_map(|(_, write)| write.give_up_at);
        deadlines.map(|at| at.since(now.clock)).fold(self.plane.poll_timeout(now), Duration::min)
    }

    /// Takes in what gates and other replicas have said.
    fn listen(
        &mut self,
        store: &mut dyn Storage,
        host: &dyn Host,
        step: &mut Step,
    ) -> Result<Freshness> {
        let mut freshness = Freshness::Enough;
        if self.plane.is_shared() {
            // A gate that comes from another replica may know more of the log than this one does.
            if step.has_hello() || step.grown_to > self.head.0 {
                self.catch_up(store, || host.now())?;
                freshness = Freshness::HasReadHead;
            } else if step.has_callers() || host.now().clock >= self.head_read_at + HEAD_PERIOD {
                freshness = Freshness::MustReadHead;
            }
        }
        for (id, traffic) in step.traffic.drain(..) {
            self.take_traffic(store, host.now(), id, traffic)?;
        }
        for notice in step.notices.drain(..) {
            self.plane.handle_notice(notice, host.now().clock);
        }
        Ok(freshness)
    }

    fn take_traffic(
        &mut self,
        store: &dyn Storage,
        now: Now,
        id: SessionId,
        traffic: Traffic,
    ) -> Result<()> {
        match traffic {
            // Dropping its downlink sends the gate on to the next replica.
            Traffic::Hello { .. } if self.is_stopping() && self.plane.is_shared() => {}
            Traffic::Hello { credential, hello, downlink } => {
                let resume_check = check_resume(store, &hello)?;
                self.downlinks.insert(id, downlink);
                self.plane.handle_hello(id, &credential, &hello, resume_check, now.clock);
                if self.plane.has_session(id) {
                    let orphans = self.early_holds.orphans(&hello.holds);
                    match self.plane.is_shared() {
                        true => self.plane.abandon(&orphans),
                        false => self.plane.settle(&orphans),
                    }
                }
            }
            Traffic::Message(message) => self.plane.handle_message(id, message, now),
            Traffic::Disconnected => self.disconnect(id),
        }
        Ok(())
    }

    /// A replica lets its gates go at once, while most of each lease is left to move in.
    fn begin_to_stop(&mut self, now: Instant) {
        self.stop_at.get_or_insert(now + DRAIN);
        if self.plane.is_shared() {
            self.downlinks.drain().for_each(|(id, _)| self.plane.handle_disconnected(id));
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

    fn snapshot(&mut self, store: &mut dyn Storage) -> Result<()> {
        if self.plane.room != Room::Plenty {
            return Ok(());
        }
        self.snapshot_at = self.head.0;
        store.snapshot(self.plane.ledger_mut().take_dirty_rows())
    }

    fn disconnect(&mut self, id: SessionId) {
        self.downlinks.remove(&id);
        self.plane.handle_disconnected(id);
    }
}

fn check_resume(store: &dyn Storage, hello: &wire::Hello) -> Result<ResumeCheck> {
    let Some(position) = &hello.position else { return Ok(ResumeCheck::Absent) };
    Ok(match store.hash_at(position.revision)? {
        Some(hash) => ResumeCheck::Hash(hash),
        None if position.revision < store.start()?.0 => ResumeCheck::Pruned,
        None => ResumeCheck::Absent,
    })
}
