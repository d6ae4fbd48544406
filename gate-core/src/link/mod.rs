//! Drives a `GateState` over tonic, on a thread and runtime of its own, so that a busy engine cannot
//! delay a stop. If that thread fails, the gate denies.

mod alarm;
mod credentials;
mod dial;
mod tcp;

use std::future::pending;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::{Arc, Mutex, PoisonError, mpsc as blocking};
use std::time::Duration;
use std::{io, thread};

use gate_protocol::Instant;
use gate_protocol::wire::{Down, Up};
use tokio::net::UnixDatagram;
use tokio::sync::{Notify, mpsc};
use tokio::time::{sleep, timeout};
use tonic::Streaming;

use self::alarm::Alarm;
use self::dial::Dialer;
pub use self::dial::follow;
use crate::config::Config;
use crate::error::{ConnectError, LinkError};
use crate::gate_state::{GateState, Redial};
use crate::shared::Shared;

const GOODBYE_TIMEOUT: Duration = Duration::from_secs(1);
/// A stream that is this many messages behind is as good as dead.
const SEND_QUEUE: usize = 1024;
/// Each dial that is given up can leave a name look-up stuck, on a thread in the host's process.
const LOOK_UP_THREADS: usize = 4;

/// The host's handle on the link thread. Dropping it closes the gate.
#[derive(Debug)]
pub(crate) struct Link {
    shared: Arc<Shared>,
    /// Disconnects when the thread has finished.
    finished: Mutex<blocking::Receiver<()>>,
}

impl Link {
    pub(crate) fn spawn(config: &Config, state: GateState) -> Result<Self, ConnectError> {
        let (dialer, config) = (Dialer::new(config)?, config.clone());
        let state = state.with_replicas(dialer.replicas());
        let shared = Arc::clone(state.shared());
        let (running, finished) = blocking::channel();
        thread::Builder::new().name("haltgate-link".to_owned()).spawn(move || {
            let _running = running;
            let shared = Arc::clone(state.shared());
            if !matches!(catch_unwind(AssertUnwindSafe(|| run(state, dialer, config))), Ok(Ok(())))
            {
                shared.atomics.fail();
                shared.set_problem(LinkError::Failed);
            }
        })?;
        Ok(Self { shared, finished: Mutex::new(finished) })
    }

    pub(crate) fn close(&self) {
        self.shared.close();
        if self.shared.is_forked() {
            return;
        }
        self.shared.link_waker.wake();
        let finished = self.finished.lock().unwrap_or_else(PoisonError::into_inner);
        _ = finished.recv_timeout(2 * GOODBYE_TIMEOUT);
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.close();
    }
}

fn run(state: GateState, dialer: Dialer, config: Config) -> io::Result<()> {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.max_blocking_threads(LOOK_UP_THREADS).enable_all().build()?;
    let ((dialers, new_dialers), stream_ended) = (mpsc::channel(1), Arc::<Notify>::default());
    runtime.spawn(credentials::follow_files(
        config,
        dialer.clone(),
        Arc::clone(&stream_ended),
        dialers,
    ));
    // A task of its own, since each wake of the runtime's main future costs a system call.
    let drive = runtime.spawn(async move {
        let wakes = state.shared().link_waker.receiver()?;
        Driver { state, wakes, alarm: Alarm::new()?, new_dialers, stream_ended }.run(dialer).await
    });
    let outcome = runtime.block_on(drive);
    // A name look-up may be stuck, and must hold up neither the host's exit nor the report of a panic.
    runtime.shutdown_background();
    outcome?
}

/// Why the link stopped what it was doing.
enum Interruption {
    Closed,
    /// Without its timer it cannot go on.
    Failed(io::Error),
    Lost(LinkError),
    /// The token or the TLS files have changed.
    Rotated(Box<Dialer>),
}

impl<E: Into<LinkError>> From<E> for Interruption {
    fn from(error: E) -> Self {
        Self::Lost(error.into())
    }
}

struct Driver {
    state: GateState,
    wakes: UnixDatagram,
    alarm: Alarm,
    new_dialers: mpsc::Receiver<Dialer>,
    stream_ended: Arc<Notify>,
}

impl Driver {
    async fn run(mut self, mut dialer: Dialer) -> io::Result<()> {
        let mut outcome = self.follow(&dialer).await;
        loop {
            outcome = match outcome {
                Ok(()) | Err(Interruption::Closed) => return Ok(()),
                Err(Interruption::Failed(error)) => return Err(error),
                Err(Interruption::Rotated(new)) => {
                    dialer = *new;
                    self.state.handle_new_credentials(dialer.observes());
                    self.follow(&dialer).await
                }
                Err(Interruption::Lost(cause)) => {
                    self.stream_ended.notify_one();
                    self.state.handle_disconnected(cause);
                    let pause = jitter(self.state.poll_redial().back_off);
                    match self.await_with_timers(sleep(pause), None).await {
                        Ok(()) => self.follow(&dialer).await,
                        interrupted => interrupted,
                    }
                }
            };
        }
    }

    /// One stream, from dialling to its end. `Ok` means that the gate has closed.
    async fn follow(&mut self, dialer: &Dialer) -> Result<(), Interruption> {
        let (up, queue) = mpsc::channel(SEND_QUEUE);
        let Redial { replica, .. } = self.state.poll_redial();
        let addresses = self.dial_step(dialer.look_up(replica)).await??;
        let socket = self.dial_step(tcp::connect_to_any(addresses)).await?;
        let socket = socket.map_err(|error| LinkError::Unreachable(error.to_string()))?;
        let channel = self.dial_step(dialer.handshake(replica, socket)).await??;
        self.state.handle_connected(Instant::now());
        let mut down = self.await_with_timers(dialer.open(channel, queue), Some(&up)).await??;
        loop {
            match self.await_with_timers(down.message(), Some(&up)).await {
                Ok(message) => {
                    let ended = || LinkError::Unreachable("it ended the stream".to_owned());
                    self.state.handle_message(message?.ok_or_else(ended)?, Instant::now())?;
                }
                Err(Interruption::Closed) => return self.say_goodbye(&up, down).await,
                Err(lost) => return Err(lost),
            }
        }
    }

    /// Each step has its own time-out. The state cuts it short only to try another replica.
    async fn dial_step<T>(&mut self, step: impl Future<Output = T>) -> Result<T, Interruption> {
        self.state.handle_dialling(Instant::now());
        self.await_with_timers(step, None).await
    }

    async fn say_goodbye(
        &mut self,
        up: &mpsc::Sender<Up>,
        mut down: Streaming<Down>,
    ) -> Result<(), Interruption> {
        self.state.handle_close(Instant::now());
        if self.flush(up).is_ok() {
            // The control plane ends the stream once it has recorded the `Goodbye`.
            let drained = async { while let Ok(Some(_)) = down.message().await {} };
            _ = timeout(GOODBYE_TIMEOUT, drained).await;
        }
        Ok(())
    }

    /// Awaits `work` while serving the state's timers and the waker.
    async fn await_with_timers<T>(
        &mut self,
        work: impl Future<Output = T>,
        up: Option<&mpsc::Sender<Up>>,
    ) -> Result<T, Interruption> {
        let mut work = pin!(work);
        loop {
            self.state.shared().link_waker.reset();
            if self.state.shared().atomics.shutdown_reason().is_some() {
                return Err(Interruption::Closed);
            }
            let now = Instant::now();
            self.state.handle_timeout(now)?;
            up.map_or(Ok(()), |up| self.flush(up))?;
            tokio::select! {
                biased;
                output = &mut work => return Ok(output),
                () = woken(&self.wakes) => {}
                Some(new) = self.new_dialers.recv() => return Err(Interruption::Rotated(new.into())),
                rung = self.alarm.ring_by(self.state.poll_timeout(now)) => rung.map_err(Interruption::Failed)?,
            }
        }
    }

    fn flush(&mut self, up: &mpsc::Sender<Up>) -> Result<(), LinkError> {
        while let Some(message) = self.state.poll_message() {
            // A closed queue is no error here: the other direction is about to say why.
            if let Err(mpsc::error::TrySendError::Full(_)) = up.try_send(message) {
                return Err(LinkError::Silent);
            }
        }
        Ok(())
    }
}

async fn woken(wakes: &UnixDatagram) {
    if wakes.recv(&mut [0]).await.is_err() {
        // The timers still run; returning would spin.
        pending().await
    }
}

/// Between half of `delay` and all of it, so that a fleet does not return in step.
fn jitter(delay: Duration) -> Duration {
    let fraction = f64::from(getrandom::u32().unwrap_or(u32::MAX)) / f64::from(u32::MAX);
    delay.mul_f64(0.5 + fraction / 2.0)
}
