//! A producer and a task whose every move a test can see.

use std::io::{self, Read};
use std::pin::Pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use futures_util::{Stream, StreamExt, stream};
use gate_core::Config;
use gate_core::protocol::{Instant, Restrictions, wire};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use crate::support::{Plane, grant, with};

/// A stream of what is sent. The sender `is_closed` once the stream has been dropped.
pub fn producer<T>() -> (UnboundedSender<T>, impl Stream<Item = T>) {
    let (sender, mut receiver) = unbounded_channel();
    (sender, stream::poll_fn(move |context| receiver.poll_recv(context)))
}

/// What `work` logs on this thread.
pub fn logged(work: impl FnOnce()) -> String {
    // With just one subscriber, tracing lets whichever thread first reaches a line of the log
    // decide for all of them whether it is wanted.
    let _second = tracing::Dispatch::new(tracing_subscriber::registry());
    let (mut reader, writer) = io::pipe().expect("a pipe");
    let subscriber = tracing_subscriber::fmt().with_writer(Mutex::new(writer)).finish();
    tracing::subscriber::with_default(subscriber, work);
    let mut log = String::new();
    reader.read_to_string(&mut log).expect("text");
    log
}

pub const GRACE: Duration = Config::DEFAULT_OUTAGE_GRACE;

/// Replaces the lease with one that ran out so long ago.
pub fn stale_for(plane: &mut Plane, time: Duration) {
    let ended_ns =
        Instant::now().as_nanos() - u64::try_from(time.as_nanos()).expect("a short time");
    (plane.now, plane.lease_ms) = (Instant::from_nanos(ended_ns - 1_000_000_000), 1000);
    plane.connect();
    plane.push([]);
    let nonce = plane.heartbeat();
    plane.now = Instant::now();
    plane.answer(nonce).expect("a lease");
}

pub fn revoked() -> [wire::Grant; 1] {
    [with(Restrictions::REVOKED, grant(1))]
}

pub fn paused() -> [wire::Grant; 1] {
    [with(Restrictions::PAUSED, grant(1))]
}

/// Polls a stream as an executor would: after `Pending`, only once it has been woken.
pub struct Task<S> {
    stream: Pin<Box<S>>,
    runnable: Arc<Flag>,
}

impl<S: Stream> Task<S> {
    pub fn new(stream: S) -> Self {
        Self { stream: Box::pin(stream), runnable: Arc::new(Flag(AtomicBool::new(true))) }
    }

    pub fn poll(&mut self) -> Poll<Option<S::Item>> {
        let waker = Waker::from(Arc::clone(&self.runnable));
        for _ in 0..10 {
            if !self.runnable.0.swap(false, Relaxed) {
                return Poll::Pending;
            }
            let next = self.stream.poll_next_unpin(&mut Context::from_waker(&waker));
            if next.is_ready() {
                waker.wake();
                return next;
            }
        }
        panic!("the stream spins");
    }
}

/// Every access is Relaxed: one thread does them all.
struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}
