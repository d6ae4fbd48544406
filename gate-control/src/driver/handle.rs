//! How the network's tasks reach the driver's thread.

use std::sync::Arc;
use std::time::Duration;

use gate_core::protocol::{Instant, wire};
use tokio::runtime;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot, watch};
use tokio::time::timeout;

use super::herald::{Announcement, Herald};
use super::queues::{GATE_WINDOW, Senders, Share};
use super::{Directory, Progress, View};
use crate::api::types::{Code, Problem, Receipt, Role};
use crate::ledger::{Digest, GrantId, Permission, Request};
use crate::limits;
use crate::plane::{Dismissal, Frame, Now, Plane, SessionId, Written};
use crate::problem::{Result, refuse};

const READ_TIMEOUT: Duration = Duration::from_secs(30);
/// Twice the longest lease, so that only a stalled store reaches it.
const WRITE_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Clone, Debug)]
pub(crate) struct Handle {
    senders: Senders,
    directory: Arc<Directory>,
    herald: Arc<Herald>,
    head: watch::Receiver<Progress>,
    runtime: runtime::Handle,
    /// These two are the caller's, in a handle that acts for one.
    role: Option<Role>,
    share: Arc<Share>,
}

/// One gate's way to the driver.
pub(crate) struct Relay {
    senders: Senders,
    session: SessionId,
    window: Arc<Semaphore>,
}

/// Called once the step's append has succeeded or failed.
pub(super) type Reply = Box<dyn FnOnce(Result<()>) + Send>;

/// It runs again whenever another replica appends first, and only its last reply is called.
pub(super) type Change = Box<dyn FnMut(&mut Plane, Now) -> Reply + Send>;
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
    /// Present while gates hold for this write.
    pub(super) announcement: Option<Announcement>,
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

pub(crate) type Downlink = mpsc::Sender<Result<Frame, Dismissal>>;

#[derive(Debug)]
pub(crate) enum Traffic {
    Hello { credential: Digest, hello: wire::Hello, downlink: Downlink },
    Message(wire::Up),
    Disconnected,
}

impl Handle {
    pub(super) fn new(
        senders: Senders,
        directory: Arc<Directory>,
        herald: Arc<Herald>,
        head: watch::Receiver<Progress>,
        runtime: runtime::Handle,
    ) -> Self {
        Self { senders, directory, herald, head, runtime, role: None, share: Arc::default() }
    }

    /// As [`Self::acting_for`], but it knows a secret that another replica issued a moment ago.
    /// Strangers share the read that this takes.
    pub(crate) async fn identify(&self, credential: &Digest) -> Result<Self> {
        if let Some(refreshed_at) = &self.directory.refreshed_at
            && self.directory.find(credential).is_none()
        {
            let arrived = Instant::now();
            let mut refreshed_at =
                timeout(READ_TIMEOUT, refreshed_at.lock()).await.map_err(|_| unavailable())?;
            if *refreshed_at <= arrived {
                let began = Instant::now();
                self.read(|_| Ok(())).await?;
                *refreshed_at = began;
            }
        }
        self.acting_for(credential)
    }

    /// A handle whose jobs wait their turn as that caller's. A stranger costs the driver nothing.
    pub(crate) fn acting_for(&self, credential: &Digest) -> Result<Self> {
        let Some((role, share)) = self.directory.find(credential) else {
            refuse!(
                Unauthenticated,
                "unknown token; use one that this control plane issued, such as admin.token in its \
                 data folder or, for a gate, gate.token"
            );
        };
        Ok(Self { role, share, ..self.clone() })
    }

    pub(crate) fn is_operator(&self) -> bool {
        self.has_role_for(Permission::Operate)
    }

    /// The same for every secret of one caller.
    pub(crate) fn party(&self) -> usize {
        Arc::as_ptr(&self.share).addr()
    }

    /// Counts one of this caller's requests as open, for as long as the result is kept.
    pub(crate) fn open_request(&self, is_write: bool) -> Result<OwnedSemaphorePermit> {
        let open = Arc::clone(if is_write { &self.share.writes } else { &self.share.reads });
        open.try_acquire_owned().map_err(|_| limits::OPEN_REQUESTS.reached("this caller"))
    }

    /// Refuses a caller before it costs any more. What it then asks for is authorized again.
    pub(crate) async fn recognize(&self, credential: Digest, permission: Permission) -> Result<()> {
        if !self.has_role_for(permission) {
            self.read(move |view| view.ledger().recognize(&credential, permission)).await?;
        }
        Ok(())
    }

    /// Commits a write, and waits for the gates: to the end, or for `patience`.
    pub(crate) async fn write(&self, request: Request, patience: Option<Duration>) -> Result<Done> {
        let (reply, answer) = oneshot::channel();
        let arrived = Instant::now();
        let give_up_at = patience.map(|patience| arrived + patience);
        let mut write =
            Box::new(PendingWrite { request, arrived, give_up_at, reply, announcement: None });
        let done = async {
            if self.is_operator() {
                // The place comes first, so that no gate holds for a stop that is not on its way.
                let place = self.senders.urgent.reserve().await.map_err(|_| unavailable())?;
                write.announcement = self.herald.announce(&self.directory, &write.request);
                place.send(Job::Write(write));
            } else {
                self.submit(Job::Write(write)).await?;
            }
            answer.await.map_err(|_| outcome_unknown("the control plane stopped"))?
        };
        timeout(WRITE_TIMEOUT, done).await.map_err(|_| outcome_unknown("the store is stalled"))?
    }

    /// Runs `change` inside a step, and returns once that step is committed. It has no time-out,
    /// since an import that skipped a step would leave its rows staged. It may run more than once.
    pub(crate) async fn change<T: Send + 'static>(
        &self,
        change: impl Fn(&mut Plane, Now) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (reply, mut answer) = mpsc::channel(1);
        self.submit(Job::Change(Box::new(move |plane, now| {
            let (outcome, reply) = (change(plane, now), reply.clone());
            Box::new(move |committed| _ = reply.try_send(committed.and(outcome)))
        })))
        .await?;
        answer.recv().await.ok_or_else(unavailable)?
    }

    /// Runs `read` between steps, where it sees only what is committed. It must be quick.
    pub(crate) async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&View<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        let done = async {
            self.submit(Job::Read(Box::new(|view| _ = reply.send(read(view))))).await?;
            answer.await.map_err(|_| unavailable())?
        };
        timeout(READ_TIMEOUT, done).await.map_err(|_| unavailable())?
    }

    pub(crate) fn relay(&self, session: SessionId) -> Relay {
        let window = Arc::new(Semaphore::new(GATE_WINDOW as usize));
        Relay { senders: self.senders.clone(), session, window }
    }

    /// The runtime that serves only the driver and the gates.
    pub(crate) fn runtime(&self) -> &runtime::Handle {
        &self.runtime
    }

    /// Returns when the log has passed that revision, or the driver has ended.
    pub(crate) async fn passed(&self, revision: u64) {
        _ = self.head.clone().wait_for(|head| head.revision > revision).await;
    }

    /// The same, for the end of any approval's wait.
    pub(crate) async fn decided_after(&self, revision: u64) {
        _ = self.head.clone().wait_for(|head| head.decided_at > revision).await;
    }

    /// Returns when the driver has ended.
    pub(crate) async fn ended(&self) {
        self.senders.urgent.closed().await;
    }

    pub(crate) async fn stop(&self) {
        _ = self.senders.urgent.send(Job::Stop).await;
        self.ended().await;
    }

    fn has_role_for(&self, permission: Permission) -> bool {
        self.role.is_some_and(|role| permission.roles().contains(&role))
    }

    async fn submit(&self, job: Job) -> Result<()> {
        let turn = Arc::clone(&self.share.turn).acquire_owned().await.map_err(|_| unavailable())?;
        self.senders.shared.send((job, turn)).await.map_err(|_| unavailable())
    }
}

impl PendingWrite {
    /// One attempt at it, within a step.
    pub(super) fn apply(&self, plane: &mut Plane, now: Now) -> Result<Written> {
        self.announcement.as_ref().map_or(Ok(()), Announcement::check)?;
        plane.handle_write(&self.request, now)
    }

    /// Writes pile up while a gate is silent, and the last places are kept for tokens. That is just
    /// when a stop is needed, so one needs no place; an agent's are bounded by what it can end.
    pub(super) fn check_room(&self, plane: &Plane) -> Result<()> {
        let is_token = plane.ledger().tree().with_digest(&self.request.credential).is_none();
        let limit = if is_token { limits::WAITING_WRITES } else { limits::WAITING_AGENT_WRITES };
        let needs_no_place = || match is_token {
            true => self.request.command.is_stop(),
            false => plane.ledger().would_end_something(&self.request),
        };
        if plane.waiting_writes() >= limit.count() && !needs_no_place() {
            return Err(limit.reached("the queue of writes that wait for a gate"));
        }
        Ok(())
    }
}

impl Relay {
    /// Waits while the driver has yet to take this gate's earlier messages.
    pub(crate) async fn send(&self, traffic: Traffic) {
        for piece in traffic.into_pieces() {
            let room = Arc::clone(&self.window).acquire_many_owned(piece.weight()).await;
            let Ok(room) = room else { return };
            // If the driver has ended, it has dropped the downlink, which ends the stream.
            _ = self.senders.traffic.send(((self.session, piece), room)).await;
        }
    }
}

pub(crate) fn unavailable() -> Problem {
    Code::Unavailable.because(
        "the control plane is stopping, or cannot use its store; see its log, and try again",
    )
}

pub(super) fn outcome_unknown(cause: impl std::fmt::Display) -> Problem {
    Code::OutcomeUnknown.because(format!(
        "the write may or may not have been stored ({cause}); repeat it under the same idempotency key"
    ))
}
