//! How the network's tasks reach the driver's thread. Both queues are bounded.

use std::time::Duration;

use gate_core::protocol::{Instant, wire};
use tokio::sync::{mpsc, oneshot, watch};

use super::View;
use crate::api::types::{Code, Problem, Receipt};
use crate::ledger::{Digest, GrantId, Request};
use crate::plane::{Dismissal, Now, Plane, SessionId};
use crate::problem::Result;

#[derive(Clone, Debug)]
pub(crate) struct Handle {
    pub(super) jobs: mpsc::Sender<Job>,
    pub(super) traffic: mpsc::Sender<(SessionId, Traffic)>,
    pub(super) head: watch::Receiver<u64>,
}

/// Called once the step's append has succeeded or failed.
pub(super) type Reply = Box<dyn FnOnce(Result<()>) + Send>;

pub(super) type Change = Box<dyn FnOnce(&mut Plane, Now) -> Reply + Send>;
pub(super) type Read = Box<dyn FnOnce(&View<'_>) + Send>;

pub(super) enum Job {
    Write(Box<PendingWrite>),
    Change(Change),
    Read(Read),
    /// Lets waiting writes finish, then ends the driver.
    Stop,
}

pub(super) struct PendingWrite {
    pub(super) request: Request,
    pub(super) arrived: Instant,
    pub(super) give_up_at: Option<Instant>,
    pub(super) reply: oneshot::Sender<Result<Done>>,
}

/// A committed write.
#[derive(Debug)]
pub(crate) struct Done {
    pub(crate) receipt: Receipt,
    /// From the write's first attempt.
    pub(crate) nonce: Digest,
    /// The grant of its first event.
    pub(crate) grant: Option<GrantId>,
}

pub(crate) type Downlink = mpsc::Sender<Result<wire::Down, Dismissal>>;

#[derive(Debug)]
pub(crate) enum Traffic {
    Hello { credential: Digest, hello: wire::Hello, downlink: Downlink },
    Message(wire::Up),
    Disconnected,
}

impl Handle {
    /// Commits a write, and waits for the gates: to the end, or for `patience`.
    pub(crate) async fn write(&self, request: Request, patience: Option<Duration>) -> Result<Done> {
        let (reply, answer) = oneshot::channel();
        let arrived = Instant::now();
        let give_up_at = patience.map(|patience| arrived + patience);
        self.submit(Job::Write(Box::new(PendingWrite { request, arrived, give_up_at, reply })))
            .await?;
        answer.await.map_err(|_| outcome_unknown("the control plane stopped"))?
    }

    /// Runs `change` inside a step, and returns once that step is committed.
    pub(crate) async fn change<T: Send + 'static>(
        &self,
        change: impl FnOnce(&mut Plane, Now) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        self.submit(Job::Change(Box::new(|plane, now| {
            let outcome = change(plane, now);
            Box::new(|committed| _ = reply.send(committed.and(outcome)))
        })))
        .await?;
        answer.await.map_err(|_| unavailable())?
    }

    /// Runs `read` between steps, where it sees only what is committed. It must be quick.
    pub(crate) async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&View<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        self.submit(Job::Read(Box::new(|view| _ = reply.send(read(view))))).await?;
        answer.await.map_err(|_| unavailable())?
    }

    /// Whether the driver took it.
    pub(crate) async fn relay(&self, session: SessionId, traffic: Traffic) -> bool {
        self.traffic.send((session, traffic)).await.is_ok()
    }

    /// Returns when the log has passed that revision, or the driver has ended.
    pub(crate) async fn passed(&self, revision: u64) {
        _ = self.head.clone().wait_for(|head| *head > revision).await;
    }

    /// Returns when the driver has ended.
    pub(crate) async fn ended(&self) {
        self.jobs.closed().await;
    }

    pub(crate) async fn stop(&self) {
        _ = self.submit(Job::Stop).await;
        self.ended().await;
    }

    async fn submit(&self, job: Job) -> Result<()> {
        self.jobs.send(job).await.map_err(|_| unavailable())
    }
}

pub(super) fn unavailable() -> Problem {
    Code::Unavailable.because(
        "the control plane is stopping, or cannot use its store; see its log, and try again",
    )
}

pub(super) fn outcome_unknown(cause: impl std::fmt::Display) -> Problem {
    Code::OutcomeUnknown.because(format!(
        "the write may or may not have been stored ({cause}); repeat it under the same idempotency key"
    ))
}
