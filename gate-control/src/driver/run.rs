//! One plane's life, step by step, from a successful start to a stop or a failure of the store.

use std::collections::{BTreeMap, HashMap};
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use gate_core::protocol::Instant;

use super::handle::{Done, Downlink, Job, PendingWrite, Read, Reply, outcome_unknown, unavailable};
use super::herald::Herald;
use super::owed::OwedStops;
use super::{Host, Input, Settings, Traffic, View};
use crate::ledger::{Entry, Event, Request};
use crate::plane::{Dismissal, Now, Output, Plane, Record, SessionId, WaitId, Written};
use crate::problem::Result;
use crate::store::{Appended, Head, Storage, StoreError};

/// Writes that share one sync of the log.
const WRITES_PER_STEP: usize = 32;
/// How long a stop lets waiting writes finish.
const DRAIN: Duration = Duration::from_secs(5);

pub(super) struct Run {
    plane: Plane,
    head: Head,
    snapshot_at: u64,
    snapshot_after: u64,
    downlinks: HashMap<SessionId, Downlink>,
    herald: Arc<Herald>,
    waiting: BTreeMap<WaitId, (Entry, Box<PendingWrite>)>,
    stop_at: Option<Instant>,
    /// The stops of a step whose commit failed.
    unstored: Vec<Request>,
}

/// What one step took in, and owes once it is committed.
#[derive(Default)]
struct Step {
    writes: Vec<(Box<PendingWrite>, Result<Written>)>,
    replies: Vec<Reply>,
    read: Option<Read>,
}

/// What one step learned about receipts.
#[derive(Default)]
struct Receipts {
    changed: BTreeMap<u64, Record>,
    completed: Vec<(WaitId, Record)>,
}

impl Receipts {
    fn earlier(
        &mut self,
        store: &impl Storage,
        revision: u64,
    ) -> Result<Option<Record>, StoreError> {
        self.changed
            .remove(&revision)
            .map_or_else(|| store.receipt(revision), |record| Ok(Some(record)))
    }
}

impl Run {
    pub(super) fn begin(
        store: &mut impl Storage,
        settings: Settings,
        herald: &Arc<Herald>,
        owed_stops: &[Request],
        now: impl Fn() -> Now,
    ) -> Result<Self, StoreError> {
        let Settings { lease, pace, snapshot_after } = settings;
        let (ledger, head, snapshot_at) = store.load()?;
        let plane = Plane::new(ledger, head.1, lease, pace, now());
        let (downlinks, waiting, stop_at, unstored) = Default::default();
        let mut run = Self {
            plane,
            head,
            snapshot_at,
            snapshot_after,
            downlinks,
            herald: Arc::clone(herald),
            waiting,
            stop_at,
            unstored,
        };
        for stop in owed_stops {
            if let Err(problem) = run.plane.handle_write(stop, now()) {
                tracing::debug!(code = ?problem.code, "refused a stop that had waited for the store");
            }
        }
        run.commit(store, now())?;
        Ok(run)
    }

    /// One step. After a break or an error, the run is over.
    pub(super) fn advance(
        &mut self,
        store: &mut impl Storage,
        host: &mut impl Host,
    ) -> Result<ControlFlow<()>, StoreError> {
        let outcome = self.step(store, host);
        let is_drained = |at| self.waiting.is_empty() || host.now().clock >= at;
        if outcome.is_ok() && !self.stop_at.is_some_and(is_drained) {
            return Ok(ControlFlow::Continue(()));
        }
        // These are committed, whatever has happened since.
        self.answer_unfinished(store, host.now(), |_| true);
        outcome?;
        self.plane.log_usage(host.now());
        self.commit(store, host.now())?;
        self.snapshot(store).map(ControlFlow::Break)
    }

    pub(super) fn view<'a>(&'a self, store: &'a impl Storage, now: Now) -> View<'a> {
        View { plane: &self.plane, store, head: self.head, now }
    }

    pub(super) fn longest_lease(&self) -> Duration {
        Duration::from_millis(self.plane.ledger().meta().longest_lease_ms)
    }

    /// Call after an error.
    pub(super) fn owed_stops(&mut self) -> OwedStops {
        OwedStops::new(std::mem::take(&mut self.unstored), self.plane.ledger())
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.stop_at.is_some()
    }

    fn step(&mut self, store: &mut impl Storage, host: &mut impl Host) -> Result<(), StoreError> {
        let mut step = Step::default();
        let committed =
            self.gather(store, host, &mut step).and_then(|()| self.commit(store, host.now()));
        let outcome = committed.as_ref().copied().map_err(outcome_unknown);
        step.replies.into_iter().for_each(|reply| reply(outcome.clone()));
        if let Err(problem) = outcome {
            for (write, written) in step.writes {
                _ = write.reply.send(Err(problem.clone()));
                if written.is_ok() && write.request.command.is_stop() {
                    self.unstored.push(write.request);
                }
            }
            return committed;
        }

        // Gates hear first; everything about receipts can wait those microseconds.
        step.writes.iter_mut().for_each(|(write, _)| write.announcement = None);
        self.plane.settle(&self.herald.take_finished());
        let mut receipts = Receipts::default();
        self.deliver(store, host.now().clock, &mut receipts)?;
        host.publish_secrets(self.plane.ledger());
        if !step.writes.is_empty() {
            for (write, written) in step.writes {
                self.await_gates(store, write, written, host.now().clock)?;
            }
            self.deliver(store, host.now().clock, &mut receipts)?;
        }
        // Stored first, so that no crash can make a receipt say less than its caller was told.
        let Receipts { changed, completed } = receipts;
        let saved = if changed.is_empty() { Ok(()) } else { store.save_receipts(&changed) };
        let now = host.now();
        completed.into_iter().for_each(|(id, record)| self.answer(store, now, id, record));
        saved?;
        self.answer_unfinished(store, now, |write| {
            write.give_up_at.is_some_and(|at| now.clock >= at)
        });
        host.publish_head(self.head.0);

        if let Some(read) = step.read {
            read(&self.view(store, now));
        }
        let backlog = (self.head.0 - self.snapshot_at).max(self.plane.ledger().dirty_rows() as u64);
        if backlog >= self.snapshot_after {
            self.snapshot(store)?;
        }
        store.scrub()
    }

    /// Waits for one input, then takes what else is queued, up to the first read.
    fn gather(
        &mut self,
        store: &impl Storage,
        host: &mut impl Host,
        step: &mut Step,
    ) -> Result<(), StoreError> {
        let now = host.now();
        let impatient = self.waiting.values().filter_map(|(_, write)| write.give_up_at);
        let sleep = impatient
            .map(|at| at.since(now.clock))
            .fold(self.plane.poll_timeout(now), Duration::min);
        match host.next(sleep) {
            Some(Input::Traffic(id, traffic)) => {
                self.take_traffic(store, host.now(), id, traffic)?
            }
            Some(Input::Job(job)) => self.take_job(job, host.now(), step),
            None => {}
        }
        for _ in 0..host.queued_traffic() {
            let Some((id, traffic)) = host.try_traffic() else { break };
            self.take_traffic(store, host.now(), id, traffic)?;
        }
        while step.read.is_none()
            && step.replies.is_empty()
            && step.writes.len() < WRITES_PER_STEP
            && let Some(job) = host.try_job()
        {
            self.take_job(job, host.now(), step);
        }
        Ok(())
    }

    fn take_job(&mut self, job: Job, now: Now, step: &mut Step) {
        match job {
            Job::Write(write) if self.stop_at.is_some() => _ = write.reply.send(Err(unavailable())),
            Job::Write(write) if let Err(busy) = write.check_room(&self.plane) => {
                _ = write.reply.send(Err(busy));
            }
            Job::Write(write) => {
                let written = write.apply(&mut self.plane, now);
                step.writes.push((write, written));
            }
            Job::Change(change) => step.replies.push(change(&mut self.plane, now)),
            Job::Read(read) => step.read = Some(read),
            Job::Stop => _ = self.stop_at.get_or_insert(now.clock + DRAIN),
        }
    }

    fn take_traffic(
        &mut self,
        store: &impl Storage,
        now: Now,
        id: SessionId,
        traffic: Traffic,
    ) -> Result<(), StoreError> {
        match traffic {
            Traffic::Hello { credential, hello, downlink } => {
                let known_hash = match &hello.position {
                    Some(position) => store.hash_at(position.revision)?,
                    None => None,
                };
                self.downlinks.insert(id, downlink);
                self.plane.handle_hello(id, &credential, &hello, known_hash, now.clock);
                if self.plane.has_session(id) {
                    let orphans = self.herald.orphans(&hello.holds);
                    match store.is_shared() {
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

    fn commit(&mut self, store: &mut impl Storage, now: Now) -> Result<(), StoreError> {
        let entries = self.plane.prepare(now);
        if !entries.is_empty() || self.plane.needs_head() {
            let Appended::At(head) = store.append(self.head, &entries)? else {
                return Err(StoreError::Damaged("another program has changed the log".to_owned()));
            };
            self.head = head;
            self.plane.committed(self.head.1);
        }
        for entry in &entries {
            self.herald.observe(entry);
            self.plane.settle_abandoned(entry);
            trace(entry);
        }
        Ok(())
    }

    fn snapshot(&mut self, store: &mut impl Storage) -> Result<(), StoreError> {
        self.snapshot_at = self.head.0;
        store.snapshot(self.plane.ledger_mut().take_dirty_rows())
    }

    fn await_gates(
        &mut self,
        store: &impl Storage,
        write: Box<PendingWrite>,
        written: Result<Written>,
        now: Instant,
    ) -> Result<(), StoreError> {
        match written {
            Ok(written) => {
                let entry = store.entry(written.revision)?;
                let entry = entry.ok_or_else(|| {
                    StoreError::Damaged("a committed entry is missing".to_owned())
                })?;
                let id = self.plane.await_gates(&entry, written, write.arrived, now);
                self.waiting.insert(id, (entry, write));
            }
            Err(problem) => _ = write.reply.send(Err(problem)),
        }
        Ok(())
    }

    fn deliver(
        &mut self,
        store: &impl Storage,
        now: Instant,
        receipts: &mut Receipts,
    ) -> Result<(), StoreError> {
        for output in self.plane.poll_outputs(now) {
            match output {
                Output::Send(id, message) => {
                    // After a message that did not fit, nothing more may follow on that stream.
                    if self
                        .downlinks
                        .get(&id)
                        .is_none_or(|link| link.try_send(Ok(message)).is_err())
                    {
                        self.disconnect(id);
                    }
                }
                Output::Synced(id) => {
                    if let Some(link) = self.downlinks.get(&id) {
                        self.herald.listen(link);
                    }
                }
                Output::Dismiss(id, dismissal) => {
                    if dismissal != Dismissal::Closed {
                        tracing::warn!(?dismissal, "ended a gate's stream");
                    }
                    if let Some(link) = self.downlinks.remove(&id) {
                        _ = link.try_send(Err(dismissal));
                    }
                }
                Output::Complete(id, record) => {
                    // A repeat gets the first receipt, if that was ever completed.
                    let record = receipts.earlier(store, record.revision)?.unwrap_or(record);
                    receipts.changed.insert(record.revision, record.clone());
                    receipts.completed.push((id, record));
                }
                Output::Impact(gate, impact) => {
                    if let Some(mut record) = receipts.earlier(store, impact.revision)? {
                        record.note_impact(gate, impact);
                        receipts.changed.insert(impact.revision, record);
                    }
                }
            }
        }
        Ok(())
    }

    /// Answers with the receipt so far. The plane goes on waiting, and the receipt is kept.
    fn answer_unfinished(
        &mut self,
        store: &impl Storage,
        now: Now,
        is_due: impl Fn(&PendingWrite) -> bool,
    ) {
        let due = self.waiting.iter().filter(|(_, (_, write))| is_due(write));
        let records = due.filter_map(|(id, (entry, _))| {
            Some((*id, self.plane.unfinished(entry.header.revision)?))
        });
        for (id, record) in records.collect::<Vec<_>>() {
            self.answer(store, now, id, record);
        }
    }

    fn answer(&mut self, store: &impl Storage, now: Now, id: WaitId, record: Record) {
        if let Some((entry, write)) = self.waiting.remove(&id) {
            _ = write.reply.send(Ok(Done {
                receipt: self.view(store, now).receipt(&entry, record),
                nonce: entry.header.write.as_ref().map_or(write.request.nonce, |first| first.nonce),
                grant: entry.changes.first().and_then(|change| change.event.grant()),
            }));
        }
    }

    fn disconnect(&mut self, id: SessionId) {
        self.downlinks.remove(&id);
        self.plane.handle_disconnected(id);
    }
}

/// Names no grant, since the process's log cannot be erased.
fn trace(entry: &Entry) {
    let revision = entry.header.revision;
    if let Some(write) = &entry.header.write {
        tracing::info!(revision, action = write.action, "committed a write");
    }
    for change in &entry.changes {
        match &change.event {
            Event::GateEnrolled { gate, name } => tracing::info!(%gate, ?name, "a gate enrolled"),
            Event::GateStruckOff { gate } => tracing::warn!(%gate, "struck off a silent gate"),
            Event::GateClosed { gate } => tracing::info!(%gate, "a gate closed"),
            _ => {}
        }
    }
}
