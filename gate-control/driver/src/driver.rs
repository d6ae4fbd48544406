//! The driver's life: it serves until it is stopped, and starts over after its store has failed.

use std::mem::{Discriminant, discriminant};
use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::Arc;
use std::time::Duration;

use gate_protocol::{Instant, MAX_LEASE};
use plane::Now;
use store::{KnownHead, Storage, StoreError};
use tokio::runtime;
use tokio::sync::{mpsc, watch};

use super::deferred_stops::DeferredStops;
use super::directory::Directory;
use super::early_holds::EarlyHolds;
use super::handle::Handle;
use super::host::{CompletedStop, Host, Inbox, Input, Progress};
use super::jobs::{Job, outcome_unknown, unavailable};
use super::queues;
use super::renewals::Renewals;
use super::step_loop::{Settings, StepLoop};
use super::view::View;

const RETRY_PERIOD: Duration = Duration::from_millis(500);
/// More than this is dropped, as any of them may be.
const QUEUED_PEER_EVENTS: usize = 1024;

#[expect(missing_debug_implementations, reason = "it holds callers' closures")]
pub struct Driver<S> {
    store: S,
    known: KnownHead,
    settings: Settings,
    state: State,
    deferred: DeferredStops,
    renewals: Arc<Renewals>,
}

enum State {
    Serving(Box<StepLoop>),
    /// The store has failed, and everything is refused.
    Failed(Failure),
}

impl<S: Storage> Driver<S> {
    /// Loads the store, and logs this start.
    pub fn new(
        mut store: S,
        known: KnownHead,
        settings: Settings,
        now: impl Fn() -> Now,
    ) -> Result<Self, StoreError> {
        let renewals = Arc::new(Renewals::new(EarlyHolds::new(settings.small_fleet)));
        let steps = StepLoop::begin(&mut store, &known, settings, &renewals, &[], now)?;
        let state = State::Serving(Box::new(steps));
        Ok(Self { store, known, settings, state, deferred: DeferredStops::default(), renewals })
    }

    /// The longest lease that a gate may hold, from this run or an earlier one.
    pub fn longest_lease(&self) -> Duration {
        match &self.state {
            State::Serving(steps) => {
                Duration::from_millis(steps.plane().ledger().meta().longest_lease_ms)
            }
            State::Failed(_) => MAX_LEASE,
        }
    }

    pub fn renewals(&self) -> Arc<Renewals> {
        Arc::clone(&self.renewals)
    }

    /// `None` while the store has failed.
    pub fn view(&self, now: Now) -> Option<View<'_>> {
        match &self.state {
            State::Serving(steps) => Some(steps.view(now)),
            State::Failed(_) => None,
        }
    }

    /// The two ends of the queues between the network's tasks and this driver.
    pub fn connect(
        &mut self,
        runtime: runtime::Handle,
        on_stop: impl Fn(CompletedStop) + Send + 'static,
    ) -> (Handle, Inbox) {
        let (senders, jobs, traffic) = queues::open();
        let (peer_sender, peer_events) = mpsc::channel(QUEUED_PEER_EVENTS);
        self.store.listen(Box::new(move |event| _ = peer_sender.try_send(event)));
        let directory = Arc::new(Directory::new(self.store.is_shared()));
        if let State::Serving(steps) = &self.state {
            directory.follow(steps.plane());
        }
        let (publisher, head) = watch::channel(Progress::default());
        let handle =
            Handle::new(senders, Arc::clone(&directory), self.renewals(), head, runtime.clone());
        let on_stop = Box::new(on_stop);
        (handle, Inbox { jobs, traffic, peer_events, directory, head: publisher, runtime, on_stop })
    }

    /// Takes turns until it is stopped, and closes the store.
    pub fn serve(mut self, mut inbox: Inbox) {
        while self.turn(&mut inbox).is_continue() {}
        if let State::Serving(_) = self.state
            && let Err(error) = self.store.close()
        {
            tracing::warn!(%error, "the store was not closed cleanly; the next start recovers it");
        }
    }

    /// One step, or one move towards recovery. It breaks when the driver has been stopped.
    pub fn turn(&mut self, host: &mut dyn Host) -> ControlFlow<()> {
        let steps = match &mut self.state {
            State::Serving(steps) => steps,
            &mut State::Failed(failure) => return self.recover(failure, host),
        };
        let error = match steps.advance(&mut self.store, host) {
            Ok(flow) => return flow,
            Err(error) => error,
        };
        self.renewals.pause();
        tracing::error!(%error, "the store failed; gates will deny everything until it recovers");
        let flow = if steps.is_stopping() { Break(()) } else { Continue(()) };
        self.deferred = steps.deferred_stops();
        // Dropping the step loop ends every stream.
        self.fail(&error, None, host.now());
        self.renewals.early_holds().abandon_all();
        flow
    }

    /// Forgets all that is not in the store, apart from the stops that are waiting for it.
    pub fn restart(&mut self, now: impl Fn() -> Now) -> Result<(), StoreError> {
        let Self { store, known, settings, renewals, deferred, .. } = self;
        store.reopen()?;
        let steps = StepLoop::begin(store, known, *settings, renewals, &deferred.requests, now)?;
        (self.state, self.deferred) = (State::Serving(Box::new(steps)), DeferredStops::default());
        Ok(())
    }

    /// Dropping a job or a downlink tells its sender.
    fn recover(&mut self, failure: Failure, host: &mut dyn Host) -> ControlFlow<()> {
        let retry_at = failure.retry_at;
        match host.next(retry_at.since(host.now().clock)) {
            Some(Input::Job(Job::Stop)) => return Break(()),
            Some(Input::Job(Job::Write(write))) => {
                let kept =
                    || outcome_unknown("the store has failed, and it is kept for when it is back");
                let is_kept = self.deferred.offer(write.request);
                (write.reply)(Err(if is_kept { kept() } else { unavailable() }));
            }
            _ => {}
        }
        if host.now().clock >= retry_at {
            match self.restart(|| host.now()) {
                Ok(()) => tracing::info!("the store has recovered"),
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
