//! The order in which the driver is given work, so that no sender can crowd out another.
//!
//! Gates come first, then operators' writes. Everything else gets one job into each step, and its
//! callers take turns. A sender that has used its room waits in its own task, and not in a queue.

use std::sync::Arc;

use gate_core::protocol::wire::{Report, Up, up};
use tokio::sync::mpsc::error::TryRecvError;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use super::handle::{Job, Traffic};
use crate::limits;
use crate::plane::SessionId;

const CAPACITY: usize = 4096;
/// The most weight that one gate has queued: one full piece of a report, or 16 small messages.
pub(super) const GATE_WINDOW: u32 = 1024;
/// After this many of operators' writes in one step, another caller gets its turn.
const URGENT_RUN: usize = 24;
const PIECE_ACCOUNTS: usize = 512;
const PIECE_IMPACTS: usize = 32;

/// Holds its sender's room until the driver takes it.
type Queued<T> = (T, OwnedSemaphorePermit);

#[derive(Clone, Debug)]
pub(super) struct Senders {
    pub(super) urgent: mpsc::Sender<Job>,
    pub(super) shared: mpsc::Sender<Queued<Job>>,
    pub(super) traffic: mpsc::Sender<Queued<(SessionId, Traffic)>>,
}

/// What one caller may have under way.
#[derive(Debug)]
pub(super) struct Share {
    pub(super) turn: Arc<Semaphore>,
    /// Counted apart, so that a token's own readers cannot shut out its stop.
    pub(super) reads: Arc<Semaphore>,
    pub(super) writes: Arc<Semaphore>,
}

pub(super) struct Jobs {
    urgent: mpsc::Receiver<Job>,
    shared: mpsc::Receiver<Queued<Job>>,
    has_shared: bool,
    urgent_taken: usize,
}

pub(super) struct Uplinks(mpsc::Receiver<Queued<(SessionId, Traffic)>>);

pub(super) fn open() -> (Senders, Jobs, Uplinks) {
    let (urgent, shared, traffic) =
        (mpsc::channel(CAPACITY), mpsc::channel(CAPACITY), mpsc::channel(CAPACITY));
    (
        Senders { urgent: urgent.0, shared: shared.0, traffic: traffic.0 },
        Jobs { urgent: urgent.1, shared: shared.1, has_shared: false, urgent_taken: 0 },
        Uplinks(traffic.1),
    )
}

impl Default for Share {
    fn default() -> Self {
        let requests = || Arc::new(Semaphore::new(limits::OPEN_REQUESTS.count()));
        Self { turn: Arc::new(Semaphore::new(1)), reads: requests(), writes: requests() }
    }
}

impl Jobs {
    pub(super) fn begin_step(&mut self) {
        (self.has_shared, self.urgent_taken) = (false, 0);
    }

    pub(super) async fn recv(&mut self) -> Option<Job> {
        tokio::select! {
            biased;
            job = self.urgent.recv() => job,
            Some((job, _turn)) = self.shared.recv() => {
                self.has_shared = true;
                Some(job)
            }
        }
    }

    pub(super) fn try_recv(&mut self) -> Result<Job, TryRecvError> {
        let is_shared_due = self.urgent.is_empty() || self.urgent_taken >= URGENT_RUN;
        if is_shared_due
            && !self.has_shared
            && let Ok((job, _turn)) = self.shared.try_recv()
        {
            self.has_shared = true;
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

impl Traffic {
    /// Cuts a long report up, so that other gates are served in between. Its items stand alone.
    pub(super) fn into_pieces(self) -> Vec<Self> {
        match self {
            Self::Message(Up { kind: Some(up::Kind::Report(Report { accounts, impacts })) }) => {
                let accounts = accounts.chunks(PIECE_ACCOUNTS).map(|piece| (piece, &[][..]));
                let impacts = impacts.chunks(PIECE_IMPACTS).map(|piece| (&[][..], piece));
                let pieces = accounts.chain(impacts).map(|(accounts, impacts)| {
                    let report = Report { accounts: accounts.to_vec(), impacts: impacts.to_vec() };
                    Self::Message(Up { kind: Some(up::Kind::Report(report)) })
                });
                pieces.collect()
            }
            whole => vec![whole],
        }
    }

    /// Roughly its cost to the driver, in accounts. An impact reads and writes the store.
    pub(super) fn weight(&self) -> u32 {
        let items = match self {
            Self::Message(message) if let Some(up::Kind::Report(report)) = &message.kind => {
                report.accounts.len() + 16 * report.impacts.len()
            }
            _ => 0,
        };
        u32::try_from(items + 64).map_or(GATE_WINDOW, |weight| weight.min(GATE_WINDOW))
    }
}
