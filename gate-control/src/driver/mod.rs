//! The one thread that owns the plane and the store.
//!
//! Heartbeats are answered on this thread, after its own append or read of the head. So a stalled
//! store means silence, and a failed one ends every stream until it can be written again.

mod directory;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod handle;
mod herald;
mod host;
mod owed;
mod queues;
mod run;
#[cfg(test)]
mod simulation;
mod step;
mod view;

use std::mem::{Discriminant, discriminant};
use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use gate_core::protocol::Instant;
use tokio::runtime;
use tokio::sync::{mpsc, watch};

use self::directory::Directory;
pub(crate) use self::handle::{Done, Handle, Relay, Traffic, unavailable};
use self::handle::{Job, outcome_unknown};
use self::herald::Herald;
use self::host::{Host, Inbox, Input, Progress};
use self::owed::OwedStops;
use self::run::Run;
pub(crate) use self::view::{ShownApproval, StoredAction, View};
use crate::api::Metrics;
use crate::plane::{Now, Pace};
use crate::store::{KnownHead, Storage, Store, StoreError};

const RETRY_PERIOD: Duration = Duration::from_millis(500);
/// More than this is dropped, as any news may be.
const QUEUED_NEWS: usize = 1024;

pub(crate) struct Driver<S = Store> {
    store: S,
    known: KnownHead,
    settings: Settings,
    state: State,
    owed: OwedStops,
    herald: Arc<Herald>,
}

#[derive(Clone, Copy, Debug)]
struct Settings {
    lease: Duration,
    pace: Pace,
    /// A snapshot follows this many entries or changed rows, which bounds it and the next replay.
    snapshot_after: u64,
}

enum State {
    Serving(Box<Run>),
    /// The store has failed, and everything is refused.
    Failed(Failure),
}

impl<S: Storage + Send + 'static> Driver<S> {
    /// Loads the store, and logs this start.
    pub(crate) fn new(store: S, known: KnownHead, lease: Duration) -> Result<Self, StoreError> {
        Self::begin(store, known, Settings::new(lease), Now::read)
    }

    /// The longest lease that a gate may hold, from this run or an earlier one.
    pub(crate) fn longest_lease(&self) -> Duration {
        match &self.state {
            State::Serving(run) => run.longest_lease(),
            State::Failed(_) => gate_core::protocol::MAX_LEASE,
        }
    }

    pub(crate) fn spawn(
        mut self,
        runtime: runtime::Handle,
        metrics: Metrics,
    ) -> io::Result<(Handle, thread::JoinHandle<()>)> {
        let (senders, jobs, traffic) = queues::open();
        let (reporter, news) = mpsc::channel(QUEUED_NEWS);
        self.store.listen(Box::new(move |news| _ = reporter.try_send(news)));
        let directory = Arc::new(Directory::new(self.store.is_shared()));
        if let State::Serving(run) = &self.state {
            directory.follow(run.view(&self.store, Now::read()).ledger());
        }
        let (publisher, head) = watch::channel(Progress::default());
        let herald = Arc::clone(&self.herald);
        let handle = Handle::new(senders, Arc::clone(&directory), herald, head, runtime.clone());
        let inbox = Inbox { jobs, traffic, news, directory, head: publisher, runtime, metrics };
        let thread = thread::Builder::new()
            .name("haltgate-driver".to_owned())
            .spawn(|| self.serve(inbox))?;
        Ok((handle, thread))
    }

    fn serve(mut self, mut inbox: Inbox) {
        while self.turn(&mut inbox).is_continue() {}
        if let State::Serving(_) = self.state
            && let Err(error) = self.store.close()
        {
            tracing::warn!(%error, "the store was not closed cleanly; the next start recovers it");
        }
    }
}

impl<S: Storage> Driver<S> {
    fn begin(
        mut store: S,
        known: KnownHead,
        settings: Settings,
        now: impl Fn() -> Now,
    ) -> Result<Self, StoreError> {
        let herald = Arc::default();
        let run = Run::begin(&mut store, &known, settings, &herald, &[], now)?;
        let state = State::Serving(Box::new(run));
        Ok(Self { store, known, settings, state, owed: OwedStops::default(), herald })
    }

    /// One step, or one move towards recovery. It breaks when the driver has been stopped.
    fn turn(&mut self, host: &mut impl Host) -> ControlFlow<()> {
        let run = match &mut self.state {
            State::Serving(run) => run,
            &mut State::Failed(failure) => return self.recover(failure, host),
        };
        let error = match run.advance(&mut self.store, host) {
            Ok(flow) => return flow,
            Err(error) => error,
        };
        tracing::error!(%error, "the store failed; gates will deny everything until it recovers");
        let flow = if run.is_stopping() { Break(()) } else { Continue(()) };
        self.owed = run.owed_stops();
        // Dropping the run ends every stream.
        self.fail(&error, None, host.now());
        self.herald.lose_track();
        flow
    }

    /// Dropping a job or a downlink tells its sender.
    fn recover(&mut self, failure: Failure, host: &mut impl Host) -> ControlFlow<()> {
        let retry_at = failure.retry_at;
        match host.next(retry_at.since(host.now().clock)) {
            Some(Input::Job(Job::Stop)) => return Break(()),
            Some(Input::Job(Job::Write(write))) => {
                let kept =
                    || outcome_unknown("the store has failed, and it is kept for when it is back");
                let is_kept = self.owed.offer(write.request);
                _ = write.reply.send(Err(if is_kept { kept() } else { unavailable() }));
            }
            _ => {}
        }
        if host.now().clock >= retry_at {
            let Self { store, known, settings, herald, owed, .. } = self;
            let begin =
                |store| Run::begin(store, known, *settings, herald, &owed.requests, || host.now());
            match store.reopen().and_then(|()| begin(store)) {
                Ok(run) => {
                    self.owed = OwedStops::default();
                    tracing::info!("the store has recovered");
                    self.state = State::Serving(Box::new(run));
                }
                Err(error) => self.fail(&error, Some(failure), host.now()),
            }
        }
        Continue(())
    }

    fn fail(&mut self, error: &StoreError, earlier: Option<Failure>, now: Now) {
        self.known.note_failure(error);
        let kind = discriminant(error);
        if error.is_damage() && earlier.is_none_or(|earlier| earlier.kind != kind) {
            tracing::error!(%error, "the store cannot be trusted; see `haltgate restore`");
        } else {
            tracing::debug!(%error, "the store is failing");
        }
        self.state = State::Failed(Failure { retry_at: now.clock + RETRY_PERIOD, kind });
    }
}

#[derive(Clone, Copy)]
struct Failure {
    retry_at: Instant,
    /// Damage needs a person, so each new kind of it is logged.
    kind: Discriminant<StoreError>,
}

impl Settings {
    fn new(lease: Duration) -> Self {
        Self { lease, pace: Pace::default(), snapshot_after: 256 }
    }
}
