//! Drives the replica over tonic, on a thread and runtime of its own, so that a busy engine cannot
//! delay a stop. If that thread fails, the gate denies.

mod dial;
mod doorbell;

use std::future::pending;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::pin;
use std::sync::{Arc, Mutex, PoisonError, mpsc as blocking};
use std::time::Duration;
use std::{io, thread};

use tokio::net::UnixDatagram;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tonic::Streaming;

use self::dial::Dialer;
pub(crate) use self::doorbell::Doorbell;
use crate::cache::Cache;
use crate::clock::Instant;
use crate::config::Config;
use crate::error::{ConnectError, LinkError};
use crate::protocol::wire::{Down, Up};
use crate::replica::{Redial, Replica};

const GOODBYE_TIMEOUT: Duration = Duration::from_secs(1);
/// A stream that is this many messages behind is as good as dead.
const SEND_QUEUE: usize = 1024;
/// Each dial that is given up can leave a name look-up stuck, on a thread in the host's process.
const LOOK_UP_THREADS: usize = 4;

/// The host's handle on the link thread. Dropping it closes the gate.
#[derive(Debug)]
pub(crate) struct Link {
    cache: Arc<Cache>,
    /// Disconnects when the thread has finished.
    finished: Mutex<blocking::Receiver<()>>,
}

impl Link {
    pub(crate) fn spawn(config: &Config, replica: Replica) -> Result<Self, ConnectError> {
        let dialer = Dialer::new(config)?;
        let replica = replica.among(dialer.servers());
        let cache = Arc::clone(replica.cache());
        let (running, finished) = blocking::channel();
        thread::Builder::new().name("haltgate-link".to_owned()).spawn(move || {
            let _running = running;
            let cache = Arc::clone(replica.cache());
            if !matches!(catch_unwind(AssertUnwindSafe(|| run(replica, &dialer))), Ok(Ok(()))) {
                cache.authority.fail();
                cache.set_problem(LinkError::Failed);
            }
        })?;
        Ok(Self { cache, finished: Mutex::new(finished) })
    }

    pub(crate) fn close(&self) {
        self.cache.close();
        if self.cache.is_forked() {
            return;
        }
        self.cache.doorbell.ring();
        let finished = self.finished.lock().unwrap_or_else(PoisonError::into_inner);
        _ = finished.recv_timeout(2 * GOODBYE_TIMEOUT);
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.close();
    }
}

fn run(replica: Replica, dialer: &Dialer) -> io::Result<()> {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.max_blocking_threads(LOOK_UP_THREADS).enable_all().build()?;
    let drive = async {
        let bell = replica.cache().doorbell.listen()?;
        Driver { replica, bell }.run(dialer).await;
        Ok(())
    };
    let outcome = catch_unwind(AssertUnwindSafe(|| runtime.block_on(drive)));
    // A name look-up may be stuck, and must hold up neither the host's exit nor word of a panic.
    runtime.shutdown_background();
    outcome.unwrap_or_else(|panic| resume_unwind(panic))
}

/// Why the link stopped what it was doing.
enum Interruption {
    Closed,
    Lost(LinkError),
}

impl<E: Into<LinkError>> From<E> for Interruption {
    fn from(error: E) -> Self {
        Self::Lost(error.into())
    }
}

struct Driver {
    replica: Replica,
    bell: UnixDatagram,
}

impl Driver {
    async fn run(mut self, dialer: &Dialer) {
        while let Err(Interruption::Lost(cause)) = self.follow(dialer).await {
            self.replica.handle_disconnected(cause);
            let pause = jitter(self.replica.poll_redial().back_off);
            if self.meanwhile(sleep(pause), None).await.is_err() {
                return;
            }
        }
    }

    /// One stream, from dialling to its end. `Ok` means that the gate has closed.
    async fn follow(&mut self, dialer: &Dialer) -> Result<(), Interruption> {
        let (up, queue) = mpsc::channel(SEND_QUEUE);
        let Redial { server, .. } = self.replica.poll_redial();
        self.replica.handle_connected(Instant::now());
        let mut down = self.meanwhile(dialer.open(server, queue), Some(&up)).await??;
        loop {
            match self.meanwhile(down.message(), Some(&up)).await {
                Ok(message) => {
                    let ended = || LinkError::Unreachable("it ended the stream".to_owned());
                    self.replica.handle_message(message?.ok_or_else(ended)?, Instant::now())?;
                }
                Err(Interruption::Closed) => return self.say_goodbye(&up, down).await,
                Err(lost) => return Err(lost),
            }
        }
    }

    async fn say_goodbye(
        &mut self,
        up: &mpsc::Sender<Up>,
        mut down: Streaming<Down>,
    ) -> Result<(), Interruption> {
        self.replica.handle_close(Instant::now());
        if self.flush(up).is_ok() {
            // The control plane ends the stream once it has recorded the farewell.
            let heard = async { while let Ok(Some(_)) = down.message().await {} };
            _ = timeout(GOODBYE_TIMEOUT, heard).await;
        }
        Ok(())
    }

    /// Awaits `work` while serving the replica's timers and the doorbell.
    async fn meanwhile<T>(
        &mut self,
        work: impl Future<Output = T>,
        up: Option<&mpsc::Sender<Up>>,
    ) -> Result<T, Interruption> {
        let mut work = pin!(work);
        loop {
            self.replica.cache().doorbell.answer();
            if self.replica.cache().authority.ending().is_some() {
                return Err(Interruption::Closed);
            }
            let now = Instant::now();
            self.replica.handle_timeout(now)?;
            up.map_or(Ok(()), |up| self.flush(up))?;
            tokio::select! {
                biased;
                output = &mut work => return Ok(output),
                () = rung(&self.bell) => {}
                () = sleep(self.replica.poll_timeout(now).since(now)) => {}
            }
        }
    }

    fn flush(&mut self, up: &mpsc::Sender<Up>) -> Result<(), LinkError> {
        while let Some(message) = self.replica.poll_message() {
            // A closed queue is no error here: the other direction is about to say why.
            if let Err(mpsc::error::TrySendError::Full(_)) = up.try_send(message) {
                return Err(LinkError::Silent);
            }
        }
        Ok(())
    }
}

async fn rung(bell: &UnixDatagram) {
    if bell.recv(&mut [0]).await.is_err() {
        // The timers still run; returning would spin.
        pending().await
    }
}

/// Between half of `delay` and all of it, so that a fleet does not return in step.
fn jitter(delay: Duration) -> Duration {
    let fraction = f64::from(getrandom::u32().unwrap_or(u32::MAX)) / f64::from(u32::MAX);
    delay.mul_f64(0.5 + fraction / 2.0)
}
