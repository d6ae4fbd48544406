//! Wakes the link thread without taking a lock, which a channel or a task's waker would.

use std::io;
use std::os::unix::net::UnixDatagram;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::AcqRel;

#[derive(Debug)]
pub(crate) struct LinkWaker {
    sender: UnixDatagram,
    receiver: UnixDatagram,
    /// Makes all but the first of a burst of wakes free of system calls.
    is_pending: AtomicBool,
}

impl LinkWaker {
    pub(crate) fn new() -> io::Result<Self> {
        let (sender, receiver) = UnixDatagram::pair()?;
        sender.set_nonblocking(true)?;
        receiver.set_nonblocking(true)?;
        Ok(Self { sender, receiver, is_pending: AtomicBool::new(false) })
    }

    pub(crate) fn wake(&self) {
        // AcqRel: pairs with `reset`, so the link sees what was written before a wake that sent nothing.
        if !self.is_pending.swap(true, AcqRel) {
            // If this fails, the link's next timer does the work instead.
            _ = self.sender.send(&[0]);
        }
    }

    /// The link's end. Call inside its runtime.
    pub(crate) fn receiver(&self) -> io::Result<tokio::net::UnixDatagram> {
        tokio::net::UnixDatagram::from_std(self.receiver.try_clone()?)
    }

    /// Call before looking for work.
    pub(crate) fn reset(&self) {
        // AcqRel: pairs with `wake`.
        self.is_pending.swap(false, AcqRel);
    }
}
