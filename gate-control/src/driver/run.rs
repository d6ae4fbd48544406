//! One plane's life, step by step, from a successful start to a stop or a failure of the store.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use gate_core::protocol::Instant;

use super::handle::{Done, Downlink, Job, PendingWrite, Read, Reply, outcome_unknown, unavailable};
use super::{Inbox, Input, Traffic, View};
use crate::ledger::{Entry, Event};
use crate::plane::{Dismissal, Now, Output, Plane, Record, SessionId, WaitId, Written};
use crate::problem::Result;
use crate::store::{Head, Store, StoreError};

/// Writes that share one sync of the log.
const WRITES_PER_STEP: usize = 32;
/// A snapshot follows this many entries or changed rows, which bounds it and the next start's replay.
const SNAPSHOT_AFTER: u64 = 256;
/// How long a stop lets waiting writes finish.
const DRAIN: Duration = Duration::from_secs(5);

pub(super) struct Run {
    plane: Plane,
    head: Head,
    snapshot_at: u64,
    downlinks: HashMap<SessionId, Downlink>,
    waiting: BTreeMap<WaitId, (Entry, Box<PendingWrite>)>,
    stop_at: Option<Instant>,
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
    fn earlier(&mut self, store: &Store, revision: u64) -> Result<Option<Record>, StoreError> {
        self.changed
            .remove(&revision)
            .map_or_else(|| store.receipt(revision), |record| Ok(Some(record)))
    }
}

impl Run {
    pub(super) fn begin(store: &mut Store, lease: Duration) -> Result<Self, StoreError> {
        let (ledger, head, snapshot_at) = store.load()?;
        let plane = Plane::new(ledger, head.1, lease, Now::read());
        let (downlinks, waiting) = Default::default();
        let mut run = Self { plane, head, snapshot_at, downlinks, waiting, stop_at: None };
        run.commit(store)?;
        Ok(run)
    }

    pub(super) fn serve(&mut self, store: &mut Store, inbox: &mut Inbox) -> Result<(), StoreError> {
        let mut outcome = Ok(());
        while outcome.is_ok() && !self.is_drained() {
            outcome = self.step(store, inbox);
        }
        // These are committed, whatever has happened since.
        self.answer_unfinished(store, |_| true);
        outcome?;
        self.plane.log_usage(Now::read());
        self.commit(store)?;
        self.snapshot(store)
    }

    pub(super) fn longest_lease(&self) -> Duration {
        Duration::from_millis(self.plane.ledger().meta().longest_lease_ms)
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.stop_at.is_some()
    }

    fn is_drained(&self) -> bool {
        self.stop_at.is_some_and(|at| self.waiting.is_empty() || Instant::now() >= at)
    }

    fn step(&mut self, store: &mut Store, inbox: &mut Inbox) -> Result<(), StoreError> {
        let mut step = Step::default();
        let committed = self.gather(store, inbox, &mut step).and_then(|()| self.commit(store));
        let outcome = committed.as_ref().copied().map_err(outcome_unknown);
        step.replies.into_iter().for_each(|reply| reply(outcome.clone()));
        if let Err(problem) = outcome {
            for (write, _) in step.writes {
                _ = write.reply.send(Err(problem.clone()));
            }
            return committed;
        }

        // Gates hear first; everything about receipts can wait those microseconds.
        let mut receipts = Receipts::default();
        self.deliver(store, &mut receipts)?;
        if !step.writes.is_empty() {
            for (write, written) in step.writes {
                self.await_gates(store, write, written)?;
            }
            self.deliver(store, &mut receipts)?;
        }
        // Stored first, so that no crash can make a receipt say less than its caller was told.
        let Receipts { changed, completed } = receipts;
        let saved = if changed.is_empty() { Ok(()) } else { store.save_receipts(&changed) };
        completed.into_iter().for_each(|(id, record)| self.answer(store, id, record));
        saved?;
        let now = Instant::now();
        self.answer_unfinished(store, |write| write.give_up_at.is_some_and(|at| now >= at));
        inbox.head.send_if_modified(|head| std::mem::replace(head, self.head.0) != self.head.0);

        if let Some(read) = step.read {
            read(&self.view(store));
        }
        let backlog = (self.head.0 - self.snapshot_at).max(self.plane.ledger().dirty_rows() as u64);
        if backlog >= SNAPSHOT_AFTER {
            self.snapshot(store)?;
        }
        store.scrub()
    }

    /// Waits for one input, then takes what else is queued, up to the first read.
    fn gather(
        &mut self,
        store: &Store,
        inbox: &mut Inbox,
        step: &mut Step,
    ) -> Result<(), StoreError> {
        let now = Now::read();
        let impatient = self.waiting.values().filter_map(|(_, write)| write.give_up_at);
        let sleep = impatient
            .map(|at| at.since(now.clock))
            .fold(self.plane.poll_timeout(now), Duration::min);
        match inbox.next(sleep) {
            Some(Input::Traffic(id, traffic)) => self.take_traffic(store, id, traffic)?,
            Some(Input::Job(job)) => self.take_job(job, step),
            None => {}
        }
        for _ in 0..inbox.traffic.len() {
            let Ok((id, traffic)) = inbox.traffic.try_recv() else { break };
            self.take_traffic(store, id, traffic)?;
        }
        while step.read.is_none()
            && step.replies.is_empty()
            && step.writes.len() < WRITES_PER_STEP
            && let Ok(job) = inbox.jobs.try_recv()
        {
            self.take_job(job, step);
        }
        Ok(())
    }

    fn take_job(&mut self, job: Job, step: &mut Step) {
        match job {
            Job::Write(write) if self.stop_at.is_some() => _ = write.reply.send(Err(unavailable())),
            Job::Write(write) => {
                let written = self.plane.handle_write(&write.request, Now::read());
                step.writes.push((write, written));
            }
            Job::Change(change) => step.replies.push(change(&mut self.plane, Now::read())),
            Job::Read(read) => step.read = Some(read),
            Job::Stop => _ = self.stop_at.get_or_insert(Instant::now() + DRAIN),
        }
    }

    fn take_traffic(
        &mut self,
        store: &Store,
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
                self.plane.handle_hello(id, &credential, &hello, known_hash, Instant::now());
            }
            Traffic::Message(message) => self.plane.handle_message(id, message, Now::read()),
            Traffic::Disconnected => self.disconnect(id),
        }
        Ok(())
    }

    fn commit(&mut self, store: &mut Store) -> Result<(), StoreError> {
        let entries = self.plane.prepare(Now::read());
        if !entries.is_empty() || self.plane.needs_head() {
            self.head = store.append(self.head, &entries)?;
            self.plane.committed(self.head.1);
        }
        entries.iter().for_each(trace);
        Ok(())
    }

    fn snapshot(&mut self, store: &mut Store) -> Result<(), StoreError> {
        self.snapshot_at = self.head.0;
        store.snapshot(self.plane.ledger_mut().take_dirty_rows())
    }

    fn await_gates(
        &mut self,
        store: &Store,
        write: Box<PendingWrite>,
        written: Result<Written>,
    ) -> Result<(), StoreError> {
        match written {
            Ok(written) => {
                let entry = store.entry(written.revision)?;
                let entry = entry.ok_or_else(|| {
                    StoreError::Damaged("a committed entry is missing".to_owned())
                })?;
                let id = self.plane.await_gates(&entry, written, write.arrived, Instant::now());
                self.waiting.insert(id, (entry, write));
            }
            Err(problem) => _ = write.reply.send(Err(problem)),
        }
        Ok(())
    }

    fn deliver(&mut self, store: &Store, receipts: &mut Receipts) -> Result<(), StoreError> {
        for output in self.plane.poll_outputs(Instant::now()) {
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
    fn answer_unfinished(&mut self, store: &Store, is_due: impl Fn(&PendingWrite) -> bool) {
        let due = self.waiting.iter().filter(|(_, (_, write))| is_due(write));
        let records = due.filter_map(|(id, (entry, _))| {
            Some((*id, self.plane.unfinished(entry.header.revision)?))
        });
        for (id, record) in records.collect::<Vec<_>>() {
            self.answer(store, id, record);
        }
    }

    fn answer(&mut self, store: &Store, id: WaitId, record: Record) {
        if let Some((entry, write)) = self.waiting.remove(&id) {
            _ = write.reply.send(Ok(Done {
                receipt: self.view(store).receipt(&entry, record),
                nonce: entry.header.write.as_ref().map_or(write.request.nonce, |first| first.nonce),
                grant: entry.changes.first().and_then(|change| change.event.grant()),
            }));
        }
    }

    fn disconnect(&mut self, id: SessionId) {
        self.downlinks.remove(&id);
        self.plane.handle_disconnected(id);
    }

    fn view<'a>(&'a self, store: &'a Store) -> View<'a> {
        View { plane: &self.plane, store, head: self.head, now: Now::read() }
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
