//! What one step takes in. All of it is taken before the step reads or writes the store, so one
//! read of the head is fresh for every heartbeat and caller in it.

use std::time::Duration;

use model::problem::Result;
use plane::{Notice, Now, Plane, SessionId, Written};
use store::{PeerEvent, Reader};

use super::jobs::{Job, PendingWrite, PlaneEdit, Read, Reply};
use super::{Host, Input, Traffic};

/// Writes that share one sync of the log.
const WRITES_PER_STEP: usize = 64;
const QUEUED_READS: usize = 64;
const PEER_EVENTS_PER_STEP: usize = 256;

#[derive(Default)]
pub(super) struct Step {
    pub(super) traffic: Vec<(SessionId, Traffic)>,
    pub(super) notices: Vec<Notice>,
    /// The furthest that another replica is known to have taken the log.
    pub(super) grown_to: u64,
    /// The same, for the batches of accounts.
    pub(super) batches: u64,
    pub(super) writes: Vec<PendingWrite>,
    edits: Vec<PlaneEdit>,
    has_large_edit: bool,
    pub(super) reads: Vec<Read>,
    pub(super) must_stop: bool,
}

/// What the latest attempt made of a step's jobs. It counts only once it is committed.
#[derive(Default)]
pub(super) struct Outcomes {
    pub(super) writes: Vec<Result<Written>>,
    pub(super) edits: Vec<Reply>,
}

impl Step {
    /// Waits for one input, then takes what else is queued. `reads` are left from earlier steps.
    pub(super) fn gather(
        host: &mut dyn Host,
        timeout: Duration,
        linger: Duration,
        reads: usize,
    ) -> Self {
        let mut step = Self::default();
        step.take(host.next(timeout));
        if !step.traffic.is_empty() && !linger.is_zero() {
            step.take(host.linger(linger.min(timeout)));
        }
        step.traffic.extend((0..host.queued_traffic()).map_while(|_| host.try_traffic()));
        (0..PEER_EVENTS_PER_STEP)
            .map_while(|_| host.try_peer_event())
            .for_each(|event| step.take_peer_event(event));
        while (step.reads.is_empty() || reads + step.reads.len() < QUEUED_READS)
            && !step.has_large_edit
            && !step.writes.last().is_some_and(PendingWrite::is_large)
            && step.writes.len() + step.edits.len() < WRITES_PER_STEP
            && let Some(job) = host.try_job()
        {
            step.take_job(job);
        }
        step
    }

    pub(super) fn has_callers(&self) -> bool {
        !self.writes.is_empty() || !self.edits.is_empty() || !self.reads.is_empty()
    }

    pub(super) fn has_hello(&self) -> bool {
        self.traffic.iter().any(|(_, traffic)| matches!(traffic, Traffic::Hello { .. }))
    }

    pub(super) fn attempt(&mut self, plane: &mut Plane, store: &dyn Reader, now: Now) -> Outcomes {
        Outcomes {
            writes: self.writes.iter().map(|write| write.apply(plane, store, now)).collect(),
            edits: self.edits.iter_mut().map(|edit| edit(plane, store, now)).collect(),
        }
    }

    /// Answers the writes that `admit` refuses, and forgets them.
    pub(super) fn screen_writes(&mut self, admit: impl Fn(&PendingWrite) -> Result<()>) {
        for write in std::mem::take(&mut self.writes) {
            match admit(&write) {
                Ok(()) => self.writes.push(write),
                Err(problem) => write.refuse(problem),
            }
        }
    }

    fn take(&mut self, input: Option<Input>) {
        match input {
            Some(Input::Traffic(id, traffic)) => self.traffic.push((id, traffic)),
            Some(Input::PeerEvent(event)) => self.take_peer_event(event),
            Some(Input::Job(job)) => self.take_job(job),
            None => {}
        }
    }

    fn take_job(&mut self, job: Job) {
        match job {
            Job::Write(write) => self.writes.push(*write),
            Job::PlaneEdit(edit) => {
                self.edits.push(edit);
                self.has_large_edit = true;
            }
            Job::SmallEdit(edit) => self.edits.push(edit),
            Job::Read(read) => self.reads.push(read),
            Job::Stop => self.must_stop = true,
        }
    }

    fn take_peer_event(&mut self, event: PeerEvent) {
        match event {
            PeerEvent::Grew { revision, batches } => {
                (self.grown_to, self.batches) =
                    (self.grown_to.max(revision), self.batches.max(batches));
            }
            PeerEvent::Notice(bytes) => match serde_json::from_slice::<Notice>(&bytes) {
                Ok(notice) => {
                    self.grown_to = self.grown_to.max(notice.revision);
                    self.notices.push(notice);
                }
                Err(error) => tracing::debug!(%error, "ignored another replica's notice"),
            },
        }
    }
}
