//! All that the driver takes from its process, the store aside: the clocks and the queues.

use std::sync::Arc;
use std::time::Duration;

use tokio::runtime;
use tokio::sync::{mpsc, watch};

use super::directory::Directory;
use super::handle::{Job, Traffic};
use super::queues::{Jobs, Uplinks};
use crate::api::Metrics;
use crate::ledger::Ledger;
use crate::plane::{Now, SessionId};
use crate::store::News;

pub(super) enum Input {
    Job(Job),
    Traffic(SessionId, Traffic),
    News(News),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Progress {
    pub(super) revision: u64,
    /// The last revision at which an approval stopped being pending.
    pub(super) decided_at: u64,
}

/// The driver reads no clock and waits for nothing except through this, so that it can be simulated.
pub(super) trait Host {
    fn now(&self) -> Now;

    /// Waits for one input. Gates come first, so that a busy API cannot delay their heartbeats.
    fn next(&mut self, patience: Duration) -> Option<Input>;

    /// Waits for any input but the gates' messages, which gather meanwhile.
    fn linger(&mut self, _time: Duration) -> Option<Input> {
        None
    }

    fn queued_traffic(&self) -> usize;

    fn try_traffic(&mut self) -> Option<(SessionId, Traffic)>;

    fn try_job(&mut self) -> Option<Job>;

    fn try_news(&mut self) -> Option<News> {
        None
    }

    /// Tells those who wait how far the log has come.
    fn publish_head(&mut self, progress: Progress);

    /// Tells those who screen callers which secrets this committed ledger knows.
    fn publish_secrets(&mut self, _ledger: &Ledger) {}

    /// Once for each stop, when its receipt is complete, even if its caller has stopped waiting.
    fn note_stop(&self, _confirmed: usize, _fenced: usize, _took: Duration) {}
}

/// The driver's ends of a [`Handle`](super::Handle)'s channels.
pub(super) struct Inbox {
    pub(super) jobs: Jobs,
    pub(super) traffic: Uplinks,
    pub(super) news: mpsc::Receiver<News>,
    pub(super) directory: Arc<Directory>,
    pub(super) head: watch::Sender<Progress>,
    pub(super) runtime: runtime::Handle,
    pub(super) metrics: Metrics,
}

impl Inbox {
    fn wait(&mut self, patience: Duration, hears_gates: bool) -> Option<Input> {
        self.runtime.block_on(async {
            tokio::select! {
                biased;
                Some((id, traffic)) = self.traffic.recv(), if hears_gates => Some(Input::Traffic(id, traffic)),
                Some(news) = self.news.recv() => Some(Input::News(news)),
                job = self.jobs.recv() => Some(Input::Job(job.unwrap_or(Job::Stop))),
                () = tokio::time::sleep(patience) => None,
            }
        })
    }
}

impl Host for Inbox {
    fn now(&self) -> Now {
        Now::read()
    }

    fn next(&mut self, patience: Duration) -> Option<Input> {
        self.jobs.begin_step();
        if patience.is_zero() {
            return None;
        }
        self.wait(patience, true)
    }

    fn linger(&mut self, time: Duration) -> Option<Input> {
        self.wait(time, false)
    }

    fn queued_traffic(&self) -> usize {
        self.traffic.len()
    }

    fn try_traffic(&mut self) -> Option<(SessionId, Traffic)> {
        self.traffic.try_recv().ok()
    }

    fn try_job(&mut self) -> Option<Job> {
        self.jobs.try_recv().ok()
    }

    fn try_news(&mut self) -> Option<News> {
        self.news.try_recv().ok()
    }

    fn publish_secrets(&mut self, ledger: &Ledger) {
        self.directory.follow(ledger);
    }

    fn note_stop(&self, confirmed: usize, fenced: usize, took: Duration) {
        self.metrics.note_stop(confirmed, fenced, took);
    }

    fn publish_head(&mut self, progress: Progress) {
        self.head.send_if_modified(|head| std::mem::replace(head, progress) != progress);
    }
}
