//! A file descriptor for event loops that know nothing of Rust's futures.

use std::future::Future;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::os::unix::net::UnixDatagram;
use std::pin::Pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Wake, Waker};

use event_listener::EventListener;

use crate::shared::Shared;

/// Becomes readable when a verdict of its gate may have changed: a stop, a resume, a refill, or a
/// lease lost or regained.
///
/// When it is readable, call [`clear`](Self::clear), and then check the permits. It is only a
/// prompt: no check depends on it.
#[derive(Debug)]
pub struct Wakeups {
    shared: Arc<Shared>,
    socket: UnixDatagram,
    waker: Waker,
    listener: Mutex<Option<EventListener>>,
}

impl Wakeups {
    /// Makes the descriptor unreadable until the next change. Never blocks.
    pub fn clear(&self) {
        // The socket is the parent's too, and its wake-ups are not ours to take.
        if self.shared.is_forked() {
            return;
        }
        let mut current = self.listener.lock().unwrap_or_else(PoisonError::into_inner);
        while self.socket.recv(&mut [0]).is_ok() {}
        let mut context = Context::from_waker(&self.waker);
        // A listener that has fired is polled before it is replaced: dropped unpolled, it would
        // hand its notification on to the next.
        while current
            .as_mut()
            .is_none_or(|listener| Pin::new(listener).poll(&mut context).is_ready())
        {
            *current = Some(self.shared.changed.listen());
        }
    }

    pub(crate) fn new(shared: &Arc<Shared>) -> io::Result<Self> {
        let (sender, socket) = UnixDatagram::pair()?;
        sender.set_nonblocking(true)?;
        socket.set_nonblocking(true)?;
        let waker = Waker::from(Arc::new(Sender(sender)));
        let wakeups =
            Self { shared: Arc::clone(shared), socket, waker, listener: Mutex::default() };
        wakeups.clear();
        Ok(wakeups)
    }
}

impl Drop for Wakeups {
    fn drop(&mut self) {
        if self.shared.is_forked() {
            // Dropping it would take a lock that a thread of the parent may have held.
            std::mem::forget(std::mem::take(&mut self.listener));
        }
    }
}

impl AsFd for Wakeups {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl AsRawFd for Wakeups {
    fn as_raw_fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }
}

struct Sender(UnixDatagram);

impl Wake for Sender {
    fn wake(self: Arc<Self>) {
        // A full socket is readable already.
        _ = self.0.send(&[0]);
    }
}
