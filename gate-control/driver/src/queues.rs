//! The order in which the driver is given work, so that no sender can crowd out another.
//!
//! Gates come first, then operators' writes. All other callers take turns at what
//! is left of each step. A sender that has used its room waits in its own task, and not in a queue.

use plane::SessionId;
use tokio::sync::mpsc::error::TryRecvError;
use tokio::sync::{OwnedSemaphorePermit, mpsc};

use super::jobs::Job;
use super::traffic::Traffic;

const CAPACITY: usize = 4096;
/// After this many of operators' writes in one step, another caller gets its turn.
const URGENT_RUN: usize = 24;

/// Holds its sender's room until the driver takes it.
type Queued<T> = (T, OwnedSemaphorePermit);

#[derive(Clone, Debug)]
pub(super) struct Senders {
    pub(super) urgent: mpsc::Sender<Job>,
    pub(super) shared: mpsc::Sender<Queued<Job>>,
    pub(super) traffic: mpsc::Sender<Queued<(SessionId, Traffic)>>,
}

#[derive(Debug)]
pub(super) struct Jobs {
    urgent: mpsc::Receiver<Job>,
    shared: mpsc::Receiver<Queued<Job>>,
    urgent_taken: usize,
}

#[derive(Debug)]
pub(super) struct Uplinks(mpsc::Receiver<Queued<(SessionId, Traffic)>>);

pub(super) fn open() -> (Senders, Jobs, Uplinks) {
    let (urgent, shared, traffic) =
        (mpsc::channel(CAPACITY), mpsc::channel(CAPACITY), mpsc::channel(CAPACITY));
    (
        Senders { urgent: urgent.0, shared: shared.0, traffic: traffic.0 },
        Jobs { urgent: urgent.1, shared: shared.1, urgent_taken: 0 },
        Uplinks(traffic.1),
    )
}

impl Jobs {
    pub(super) fn begin_step(&mut self) {
        self.urgent_taken = 0;
    }

    pub(super) async fn recv(&mut self) -> Option<Job> {
        tokio::select! {
            biased;
            job = self.urgent.recv() => job,
            Some((job, _turn)) = self.shared.recv() => Some(job),
        }
    }

    pub(super) fn try_recv(&mut self) -> Result<Job, TryRecvError> {
        let is_shared_due = self.urgent.is_empty() || self.urgent_taken >= URGENT_RUN;
        if is_shared_due && let Ok((job, _turn)) = self.shared.try_recv() {
            self.urgent_taken = 0;
            return Ok(job);
        }
        self.urgent_taken += 1;
        self.urgent.try_recv()
    }
}

impl Uplinks {
    pub(super) async fn recv(&mut self) -> Option<(SessionId, Traffic)> {
        self.0.recv().await.map(|(traffic, _room)| traffic)
    }

    pub(super) fn try_recv(&mut self) -> Result<(SessionId, Traffic), TryRecvError> {
        self.0.try_recv().map(|(traffic, _room)| traffic)
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }
}
