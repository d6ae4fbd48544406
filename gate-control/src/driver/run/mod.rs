//! One plane's life, step by step, from a successful start to a stop or a failure of the store.

mod commit;
mod outputs;
mod revisions;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use gate_core::protocol::{Instant, wire};

use self::commit::Freshness;
use self::outputs::Receipts;
use self::revisions::Revisions;
use super::handle::{Downlink, PendingWrite, outcome_unknown, unavailable};
use super::herald::Herald;
use super::owed::OwedStops;
use super::step::{Outcomes, Step};
use super::{Host, Progress, Settings, Traffic, View};
use crate::ledger::{Entry, Request};
use crate::plane::{Now, Plane, Recollection, SessionId, WaitId};
use crate::store::{Head, KnownHead, Storage, StoreError};

/// How long a stop lets waiting writes finish.
const DRAIN: Duration = Duration::from_secs(5);
/// An idle replica reads the head this often, since news of the others' appends may be lost.
const HEAD_PERIOD: Duration = Duration::from_secs(1);

type Result<T> = std::result::Result<T, StoreError>;

pub(super) struct Run {
    plane: Plane,
    head: Head,
    known: KnownHead,
    head_read_at: Instant,
    snapshot_at: u64,
    snapshot_after: u64,
    downlinks: HashMap<SessionId, Downlink>,
    herald: Arc<Herald>,
    waiting: BTreeMap<WaitId, (Entry, PendingWrite)>,
    /// When each stop arrived whose receipt is not yet complete.
    stops: BTreeMap<WaitId, Instant>,
    /// The latest receipts that this replica made. Only it revises them, so no revision is lost.
    own_receipts: BTreeSet<u64>,
    revisions: Revisions,
    stop_at: Option<Instant>,
    /// The stops of a step whose commit failed.
    unstored: Vec<Request>,
}

impl Run {
    pub(super) fn begin(
        store: &mut impl Storage,
        known: &KnownHead,
        settings: Settings,
        herald: &Arc<Herald>,
        owed_stops: &[Request],
        now: impl Fn() -> Now,
    ) -> Result<Self> {
        let Settings { lease, pace, snapshot_after } = settings;
        let (ledger, head, snapshot_at) = store.load()?;
        known.check(store, &ledger)?;
        let began = now();
        let plane = Plane::new(ledger, head.1, lease, pace, began);
        let (downlinks, waiting, own_receipts, stop_at, unstored) = Default::default();
        let mut run = Self {
            plane: if store.is_shared() { plane.among_peers(began.clock) } else { plane },
            head,
            known: known.clone(),
            head_read_at: began.clock,
            snapshot_at,
            snapshot_after,
            downlinks,
            herald: Arc::clone(herald),
            waiting,
            stops: BTreeMap::new(),
            own_receipts,
            revisions: Revisions::default(),
            stop_at,
            unstored,
        };
        run.note_room(store);
        let entries = run.commit(store, Freshness::Enough, now, |plane, now| {
            for problem in owed_stops.iter().filter_map(|it| plane.handle_write(it, now).err()) {
                tracing::debug!(code = ?problem.code, "refused a stop that had waited for the store");
            }
        })?;
        entries.iter().for_each(commit::trace);
        Ok(run)
    }

    /// One step. After a break or an error, the run is over.
    pub(super) fn advance(
        &mut self,
        store: &mut impl Storage,
        host: &mut impl Host,
    ) -> Result<ControlFlow<()>> {
        let outcome = self.step(store, host);
        let is_drained = |at| self.waiting.is_empty() || host.now().clock >= at;
        if outcome.is_ok() && !self.stop_at.is_some_and(is_drained) {
            return Ok(ControlFlow::Continue(()));
        }
        // These are committed, whatever has happened since.
        self.answer_unfinished(store, host.now(), |_| true);
        outcome?;
        self.commit(store, Freshness::Enough, || host.now(), Plane::log_usage)?;
        self.snapshot(store).map(ControlFlow::Break)
    }

    pub(super) fn view<'a>(&'a self, store: &'a impl Storage, now: Now) -> View<'a> {
        View { plane: &self.plane, store, head: self.head, now, is_stopping: self.is_stopping() }
    }

    pub(super) fn longest_lease(&self) -> Duration {
        Duration::from_millis(self.plane.ledger().meta().longest_lease_ms)
    }

    /// Call after an error. A replica owes nothing: its callers turn to another, and a stop that
    /// was applied late could undo what they have done there since.
    pub(super) fn owed_stops(&mut self) -> OwedStops {
        if self.plane.is_shared() {
            return OwedStops::default();
        }
        OwedStops::new(std::mem::take(&mut self.unstored), self.plane.ledger())
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.stop_at.is_some()
    }

    fn step(&mut self, store: &mut impl Storage, host: &mut impl Host) -> Result<()> {
        let patience = self.patience(host.now());
        let mut step = Step::gather(host, patience, self.plane.linger());
        step.screen_writes(|write| match self.stop_at {
            Some(_) => Err(unavailable()),
            None => write.check_room(&self.plane),
        });
        if step.is_told_to_stop {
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
        step.writes.iter_mut().for_each(|write| write.announcement = None);
        self.plane.settle(&self.herald.take_finished());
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
        self.revise(store, &mut receipts)?;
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

    fn patience(&self, now: Now) -> Duration {
        if !self.revisions.is_empty() {
            return Duration::ZERO;
        }
        let impatient = self.waiting.values().filter_map(|(_, write)| write.give_up_at);
        impatient.map(|at| at.since(now.clock)).fold(self.plane.poll_timeout(now), Duration::min)
    }

    /// Takes in what gates and other replicas have said.
    fn listen(
        &mut self,
        store: &mut impl Storage,
        host: &impl Host,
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
        store: &impl Storage,
        now: Now,
        id: SessionId,
        traffic: Traffic,
    ) -> Result<()> {
        match traffic {
            // Dropping its downlink sends the gate on to the next replica.
            Traffic::Hello { .. } if self.is_stopping() && self.plane.is_shared() => {}
            Traffic::Hello { credential, hello, downlink } => {
                let recollection = recollect(store, &hello)?;
                self.downlinks.insert(id, downlink);
                self.plane.handle_hello(id, &credential, &hello, recollection, now.clock);
                if self.plane.has_session(id) {
                    let orphans = self.herald.orphans(&hello.holds);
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

    fn note_room(&mut self, store: &mut impl Storage) {
        match (self.plane.has_room, store.has_room()) {
            (true, false) => {
                tracing::error!("the disk is full; only stops are stored until it has room")
            }
            (false, true) => tracing::info!("the disk has room again"),
            _ => return,
        }
        self.plane.has_room = !self.plane.has_room;
    }

    fn snapshot(&mut self, store: &mut impl Storage) -> Result<()> {
        if !self.plane.has_room {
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

fn recollect(store: &impl Storage, hello: &wire::Hello) -> Result<Recollection> {
    let Some(position) = &hello.position else { return Ok(Recollection::Absent) };
    Ok(match store.hash_at(position.revision)? {
        Some(hash) => Recollection::Hash(hash),
        None if position.revision < store.start()?.0 => Recollection::Pruned,
        None => Recollection::Absent,
    })
}
