//! The one thread that owns the plane and the store.
//!
//! Heartbeats are answered on this thread, after its own append or read of the head. So a stalled
//! store means silence, and a failed one ends every stream until it can be written again.

mod handle;
mod run;
mod view;

use std::time::Duration;
use std::{io, thread};

use tokio::runtime;
use tokio::sync::{mpsc, watch};

pub(crate) use self::handle::{Done, Handle, Traffic};
use self::handle::{Job, unavailable};
use self::run::Run;
pub(crate) use self::view::View;
use crate::plane::SessionId;
use crate::store::{Store, StoreError};

const QUEUE: usize = 4096;
const RETRY_PERIOD: Duration = Duration::from_millis(500);

pub(crate) struct Driver {
    store: Store,
    lease: Duration,
    run: Run,
}

struct Inbox {
    jobs: mpsc::Receiver<Job>,
    traffic: mpsc::Receiver<(SessionId, Traffic)>,
    head: watch::Sender<u64>,
    runtime: runtime::Handle,
}

impl Driver {
    /// Loads the store, and logs this start.
    pub(crate) fn new(mut store: Store, lease: Duration) -> Result<Self, StoreError> {
        let run = Run::begin(&mut store, lease)?;
        Ok(Self { store, lease, run })
    }

    /// The longest lease that a gate may hold, from this run or an earlier one.
    pub(crate) fn longest_lease(&self) -> Duration {
        self.run.longest_lease()
    }

    pub(crate) fn spawn(
        self,
        runtime: runtime::Handle,
    ) -> io::Result<(Handle, thread::JoinHandle<()>)> {
        let ((jobs, job_queue), (traffic, traffic_queue)) =
            (mpsc::channel(QUEUE), mpsc::channel(QUEUE));
        let (publisher, head) = watch::channel(0);
        let inbox = Inbox { jobs: job_queue, traffic: traffic_queue, head: publisher, runtime };
        let thread = thread::Builder::new()
            .name("haltgate-driver".to_owned())
            .spawn(|| self.serve(inbox))?;
        Ok((Handle { jobs, traffic, head }, thread))
    }

    fn serve(self, mut inbox: Inbox) {
        let Self { mut store, lease, mut run } = self;
        while let Err(error) = run.serve(&mut store, &mut inbox) {
            tracing::error!(%error, "the store failed; gates will deny everything until it recovers");
            if run.is_stopping() {
                return;
            }
            // This ends every stream.
            drop(run);
            run = loop {
                if !inbox.refuse_all_for(RETRY_PERIOD) {
                    return;
                }
                match Run::begin(&mut store, lease) {
                    Ok(run) => break run,
                    Err(error) => tracing::debug!(%error, "the store is still failing"),
                }
            };
            tracing::info!("the store has recovered");
        }
        if let Err(error) = store.close() {
            tracing::warn!(%error, "the store was not closed cleanly; the next start recovers it");
        }
    }
}

enum Input {
    Job(Job),
    Traffic(SessionId, Traffic),
}

impl Inbox {
    /// Gates come first, so that a busy API cannot delay their heartbeats.
    fn next(&mut self, patience: Duration) -> Option<Input> {
        if patience.is_zero() {
            return None;
        }
        self.runtime.block_on(async {
            tokio::select! {
                biased;
                Some((id, traffic)) = self.traffic.recv() => Some(Input::Traffic(id, traffic)),
                job = self.jobs.recv() => Some(Input::Job(job.unwrap_or(Job::Stop))),
                () = tokio::time::sleep(patience) => None,
            }
        })
    }

    /// Returns false when told to stop. Dropping a job or a downlink tells its sender.
    fn refuse_all_for(&mut self, period: Duration) -> bool {
        let start = std::time::Instant::now();
        while let Some(input) = self.next(period.saturating_sub(start.elapsed())) {
            match input {
                Input::Job(Job::Stop) => return false,
                Input::Job(Job::Write(write)) => _ = write.reply.send(Err(unavailable())),
                _ => {}
            }
        }
        true
    }
}
