//! How the network's tasks reach the driver's thread.

use std::sync::Arc;
use std::time::Duration;

use gate_protocol::Instant;
use ledger::{Digest, Origin, Permission, Request};
use model::api::{CheckIn, ImportRow};
use model::limits;
use model::problem::{Result, refuse};
use plane::{Now, Plane, Room, SessionId};
use store::Reader;
use tokio::runtime;
use tokio::sync::{OwnedSemaphorePermit, mpsc, oneshot, watch};
use tokio::time::timeout;

use super::directory::{Directory, Holder, Share};
use super::early_holds::{EarlyHold, EarlyHolds};
use super::host::Progress;
use super::jobs::{
    Committed, Job, PendingWrite, PlaneEdit, find_evicted, outcome_unknown, unavailable,
};
use super::queues::Senders;
use super::relay::Relay;
use super::renewals::Renewals;
use super::view::View;

const READ_TIMEOUT: Duration = Duration::from_secs(30);
/// Twice the longest lease, so that only a stalled store reaches it.
const WRITE_TIMEOUT: Duration = Duration::from_secs(120);
/// An operator's stop that takes longer than this to commit is pushed to every gate.
const SLOW_COMMIT: Duration = Duration::from_millis(20);

#[derive(Clone, Debug)]
pub struct Handle {
    senders: Senders,
    directory: Arc<Directory>,
    renewals: Arc<Renewals>,
    head: watch::Receiver<Progress>,
    runtime: runtime::Handle,
    /// These two are the caller's, in a handle that acts for one.
    holder: Holder,
    share: Arc<Share>,
}

impl Handle {
    pub(super) fn new(
        senders: Senders,
        directory: Arc<Directory>,
        renewals: Arc<Renewals>,
        head: watch::Receiver<Progress>,
        runtime: runtime::Handle,
    ) -> Self {
        Self {
            senders,
            directory,
            renewals,
            head,
            runtime,
            holder: Holder::Nobody,
            share: Arc::default(),
        }
    }

    /// As [`Self::acting_for`], but it knows a secret that another replica issued a moment ago.
    /// Strangers share the read that this takes.
    pub async fn identify(&self, credential: &Digest) -> Result<Self> {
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
    pub fn acting_for(&self, credential: &Digest) -> Result<Self> {
        let Some((holder, share)) = self.directory.find(credential) else {
            refuse!(
                Unauthenticated,
                "unknown token; use one that this control plane issued, such as admin.token in its \
                 data folder or, for a gate, gate.token"
            );
        };
        Ok(Self { holder, share, ..self.clone() })
    }

    pub fn is_operator(&self) -> bool {
        self.is_listed_for(Permission::Operate)
    }

    /// The same for every secret of one caller.
    pub fn caller(&self) -> usize {
        Arc::as_ptr(&self.share).addr()
    }

    /// Counts that many of this caller's requests as open, for as long as the result is kept.
    pub fn open_requests(&self, is_write: bool, count: u64) -> Result<OwnedSemaphorePermit> {
        let open = Arc::clone(if is_write { &self.share.writes } else { &self.share.reads });
        open.try_acquire_many_owned(count.try_into().unwrap_or(u32::MAX))
            .map_err(|_| limits::OPEN_REQUESTS.reached("this caller"))
    }

    /// Refuses a caller before it costs any more. What it then asks for is authorized again.
    pub async fn recognize(&self, credential: Digest, permission: Permission) -> Result<()> {
        if !self.is_listed_for(permission) {
            self.read(move |view| view.ledger.recognize(&credential, permission)).await?;
        }
        Ok(())
    }

    /// Commits a write, and waits for the gates: to the end, or for `wait`.
    pub async fn write<T: Send + 'static>(
        &self,
        request: Request,
        wait: Option<Duration>,
        present: impl FnOnce(Committed<'_>) -> T + Send + 'static,
    ) -> Result<T> {
        let arrived = Instant::now();
        let give_up_at = wait.map(|wait| arrived + wait);
        let (mut write, mut answer) = PendingWrite::new(request, arrived, give_up_at, present);
        let stopped = |_| outcome_unknown("the control plane stopped");
        let early_holds = self.early_holds();
        // Each takes its place first, so that no gate holds for a stop that is not on its way.
        let done = async {
            if self.is_operator() {
                let place = self.senders.urgent.reserve().await.map_err(|_| unavailable())?;
                write.early_hold = early_holds.push(&self.directory, &write.request);
                let operation = write.early_hold.as_ref().map(EarlyHold::operation);
                place.send(Job::Write(write));
                if let Some(operation) = operation {
                    match timeout(SLOW_COMMIT, &mut answer).await {
                        Ok(answer) => return answer.map_err(stopped)?,
                        Err(_) => early_holds.spread(operation),
                    }
                }
            } else {
                self.submit(|| {
                    write.early_hold = early_holds.push(&self.directory, &write.request);
                    Job::Write(write)
                })
                .await?;
            }
            answer.await.map_err(stopped)?
        };
        timeout(WRITE_TIMEOUT, done).await.map_err(|_| outcome_unknown("the store is stalled"))?
    }

    /// Stages the next rows of an import, which has staged `earlier` rows so far.
    pub async fn stage_rows(
        &self,
        credential: Digest,
        earlier: usize,
        rows: Vec<(ImportRow, Digest)>,
        origin: Origin,
    ) -> Result<()> {
        self.change(Job::PlaneEdit, move |plane, store, now| {
            let evicted = find_evicted(store, &plane.ledger().evicted_keys_of_rows(&rows))?;
            plane.handle_rows(&credential, earlier, &rows, origin, &evicted, now)
        })
        .await
    }

    /// Has the staged rows published if `accept` succeeds, and otherwise discarded.
    pub async fn end_rows(&self, accept: Result<Request>) -> Result<()> {
        self.change(Job::PlaneEdit, move |plane, _, now| {
            plane.handle_rows_ended(accept.as_ref().map_err(Clone::clone), now).map(drop)
        })
        .await
    }

    pub async fn check_in(&self, credential: Digest) -> Result<CheckIn> {
        let done = self
            .change(Job::SmallEdit, move |plane, _, now| plane.handle_check_in(&credential, now));
        timeout(READ_TIMEOUT, done).await.map_err(|_| unavailable())?
    }

    /// Puts all the usage that gates have reported into the store, unless its room is kept for stops.
    pub async fn post_usage(&self) -> Result<()> {
        self.change(Job::PlaneEdit, |plane, _, now| {
            if plane.room == Room::Plenty {
                plane.post_usage(now);
            }
            Ok(())
        })
        .await
    }

    /// Runs `read` between steps, where it sees only what is committed. It must be quick.
    pub async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&View<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        let done = async {
            self.submit(|| Job::Read(Box::new(|view| _ = reply.send(read(view))))).await?;
            answer.await.map_err(|_| unavailable())?
        };
        timeout(READ_TIMEOUT, done).await.map_err(|_| unavailable())?
    }

    pub fn relay(&self, session: SessionId) -> Relay {
        Relay::spawn(&self.runtime, self.senders.clone(), Arc::clone(&self.renewals), session)
    }

    pub fn early_holds(&self) -> &Arc<EarlyHolds> {
        self.renewals.early_holds()
    }

    /// The runtime that serves only the driver and the gates.
    pub fn runtime(&self) -> &runtime::Handle {
        &self.runtime
    }

    /// Returns when the log has passed that revision, or the driver has ended.
    pub async fn passed(&self, revision: u64) {
        _ = self.head.clone().wait_for(|head| head.revision > revision).await;
    }

    /// The same, for the end of any approval's wait.
    pub async fn decided_after(&self, revision: u64) {
        _ = self.head.clone().wait_for(|head| head.decided_at > revision).await;
    }

    /// Returns when the driver has ended.
    pub async fn ended(&self) {
        self.senders.urgent.closed().await;
    }

    pub async fn stop(&self) {
        _ = self.senders.urgent.send(Job::Stop).await;
        self.ended().await;
    }

    fn is_listed_for(&self, permission: Permission) -> bool {
        match self.holder {
            Holder::Nobody => false,
            Holder::Token(role, under) => {
                permission.roles().contains(&role)
                    && (under.is_none() || permission.is_open_to_confined_tokens())
            }
            Holder::Agent => permission.is_open_to_agents(),
        }
    }

    /// Runs `change` inside a step, and returns once that step is committed. It has no time-out,
    /// since an import that skipped a step would leave its rows staged. It may run more than once.
    async fn change<T: Send + 'static>(
        &self,
        job: fn(PlaneEdit) -> Job,
        change: impl Fn(&mut Plane, &dyn Reader, Now) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (reply, mut answer) = mpsc::channel(1);
        self.submit(|| {
            job(Box::new(move |plane, store, now| {
                let (outcome, reply) = (change(plane, store, now), reply.clone());
                Box::new(move |committed| _ = reply.try_send(committed.and(outcome)))
            }))
        })
        .await?;
        answer.recv().await.ok_or_else(unavailable)?
    }

    /// Makes the job once it is sure of its place.
    async fn submit(&self, job: impl FnOnce() -> Job) -> Result<()> {
        let turn = Arc::clone(&self.share.turn).acquire_owned().await.map_err(|_| unavailable())?;
        self.senders.shared.reserve().await.map_err(|_| unavailable())?.send((job(), turn));
        Ok(())
    }
}
