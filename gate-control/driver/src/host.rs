//! All that the driver takes from its process, the store aside: the clocks and the queues.

use std::sync::Arc;
use std::time::Duration;

use gate_protocol::Instant;
use jiff::Timestamp;
use plane::{Now, Plane, SessionId};
use store::PeerEvent;
use tokio::runtime;
use tokio::sync::{mpsc, watch};

use super::directory::Directory;
use super::jobs::Job;
use super::queues::{Jobs, Uplinks};
use super::traffic::Traffic;

#[expect(missing_debug_implementations, reason = "a job holds closures")]
pub enum Input {
    Job(Job),
    Traffic(SessionId, Traffic),
    PeerEvent(PeerEvent),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    pub revision: u64,
    /// The last revision at which an approval stopped being pending.
    pub decided_at: u64,
}

/// How many gates confirmed a stop and how many were fenced, and how long that took.
#[derive(Clone, Copy, Debug)]
pub struct CompletedStop {
    pub confirmed: u64,
    pub fenced: u64,
    pub took: Duration,
}

pub fn read_clocks() -> Now {
    Now { clock: Instant::now(), wall: Timestamp::now() }
}

/// The driver reads no clock and waits for nothing except through this, so that it can be simulated.
pub trait Host {
    fn now(&self) -> Now;

    /// Waits for one input. Gates come first, so that a busy API cannot delay their heartbeats.
    fn next(&mut self, timeout: Duration) -> Option<Input>;

    /// Waits for any input but the gates' messages, which gather meanwhile.
    fn linger(&mut self, _time: Duration) -> Option<Input> {
        None
    }

    fn queued_traffic(&self) -> usize;

    fn try_traffic(&mut self) -> Option<(SessionId, Traffic)>;

    fn try_job(&mut self) -> Option<Job>;

    fn try_peer_event(&mut self) -> Option<PeerEvent> {
        None
    }

    /// Tells those who wait how far the log has come.
    fn publish_head(&mut self, progress: Progress);

    /// Tells those who screen callers which secrets this plane has committed.
    fn publish_secrets(&mut self, _plane: &Plane) {}

    /// Once for each stop, when its receipt is complete, even if its caller has stopped waiting.
    fn note_stop(&self, _stop: CompletedStop) {}
}

/// The driver's ends of a [`Handle`](super::Handle)'s channels.
#[expect(missing_debug_implementations, reason = "it holds a closure")]
pub struct Inbox {
    pub(super) jobs: Jobs,
    pub(super) traffic: Uplinks,
    pub(super) peer_events: mpsc::Receiver<PeerEvent>,
    pub(super) directory: Arc<Directory>,
    pub(super) head: watch::Sender<Progress>,
    pub(super) runtime: runtime::Handle,
    pub(super) on_stop: Box<dyn Fn(CompletedStop) + Send>,
}

impl Inbox {
    fn wait(&mut self, timeout: Duration, takes_traffic: bool) -> Option<Input> {
        self.runtime.block_on(async {
            tokio::select! {
                biased;
                Some((id, traffic)) = self.traffic.recv(), if takes_traffic => Some(Input::Traffic(id, traffic)),
                Some(event) = self.peer_events.recv() => Some(Input::PeerEvent(event)),
                job = self.jobs.recv() => Some(Input::Job(job.unwrap_or(Job::Stop))),
                () = tokio::time::sleep(timeout) => None,
            }
        })
    }
}

impl Host for Inbox {
    fn now(&self) -> Now {
        read_clocks()
    }

    fn next(&mut self, timeout: Duration) -> Option<Input> {
        self.jobs.begin_step();
        if timeout.is_zero() {
            return None;
        }
        self.wait(timeout, true)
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

    fn try_peer_event(&mut self) -> Option<PeerEvent> {
        self.peer_events.try_recv().ok()
    }

    fn publish_secrets(&mut self, plane: &Plane) {
        self.directory.follow(plane);
    }

    fn note_stop(&self, stop: CompletedStop) {
        (self.on_stop)(stop);
    }

    fn publish_head(&mut self, progress: Progress) {
        self.head.send_if_modified(|head| std::mem::replace(head, progress) != progress);
    }
}
