//! Notes when each of a gate's permits is first refused, without spinning.
//!
//! A checker that spins takes a core from what it measures, and one that sleeps adds its own
//! waking. So the check is made by a waker, on the thread that has just applied the change. No
//! engine could have been refused much sooner, and any check after it is refused.

use std::future::poll_fn;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use gate_core::protocol::Instant;
use gate_core::{Permit, Reason};

use super::{LANES, Span};

/// How often a stale gate is looked at, since all of its waits end at once.
const WHILE_STALE: Duration = Duration::from_millis(1);

/// Its permits are in the order of the schedule.
pub(super) struct Watch {
    permits: Vec<(Permit, OnceLock<Instant>)>,
    /// A lane stops its grants in order, so only its next permit needs checking.
    next: [AtomicUsize; LANES],
}

impl Watch {
    pub(super) fn new(permits: Vec<Permit>) -> Arc<Self> {
        let permits = permits.into_iter().map(|permit| (permit, OnceLock::new())).collect();
        Arc::new(Self { permits, next: std::array::from_fn(AtomicUsize::new) })
    }

    /// Keeps a waker registered with the gate. Abort it when the round is over.
    pub(super) async fn keep(self: Arc<Self>) {
        while !self.look() {
            let awaited = self.next.iter().filter_map(|next| self.permits.get(next.load(Relaxed)));
            let mut waits = Vec::from_iter(awaited.map(|(it, _)| Box::pin(it.interrupted())));
            let refusal = poll_fn(|task| {
                let (watch, task) = (Arc::clone(&self), task.waker().clone());
                let waker = Waker::from(Arc::new(Checker { watch, task }));
                let mut context = Context::from_waker(&waker);
                let mut polls = waits.iter_mut().map(|wait| wait.as_mut().poll(&mut context));
                polls.find(Poll::is_ready).unwrap_or(Poll::Pending)
            });
            if refusal.await.reason() == Some(Reason::Stale) {
                tokio::time::sleep(WHILE_STALE).await;
            }
        }
    }

    pub(super) fn allows_any(&self) -> bool {
        self.permits.iter().any(|(permit, _)| permit.check().is_allowed())
    }

    /// `None` until every permit has been refused.
    pub(super) fn refusals(&self) -> Option<Vec<Span>> {
        self.look();
        self.permits.iter().map(|(_, refused)| refused.get().copied().map(Span::at)).collect()
    }

    /// Returns whether all have been refused. Being stale does not show a stop.
    fn look(&self) -> bool {
        let is_done = |next: &AtomicUsize| loop {
            // Relaxed: this is only where to look. The time is published by its `OnceLock`.
            let at = next.load(Relaxed);
            let Some((permit, refused)) = self.permits.get(at) else { return true };
            if permit.check().reason().is_none_or(|reason| reason == Reason::Stale) {
                return false;
            }
            refused.get_or_init(Instant::now);
            next.fetch_max(at + LANES, Relaxed);
        };
        self.next.iter().filter(|next| is_done(next)).count() == LANES
    }
}

struct Checker {
    watch: Arc<Watch>,
    task: Waker,
}

impl Wake for Checker {
    fn wake(self: Arc<Self>) {
        if !self.watch.look() {
            self.task.wake_by_ref();
        }
    }
}
