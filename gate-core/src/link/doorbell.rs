//! Wakes the link thread without taking a lock, which a channel or a task's waker would.

use std::io;
use std::os::unix::net::UnixDatagram;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::AcqRel;

#[derive(Debug)]
pub(crate) struct Doorbell {
    button: UnixDatagram,
    bell: UnixDatagram,
    /// Makes all but the first of a burst of rings free of system calls.
    ringing: AtomicBool,
}

impl Doorbell {
    pub(crate) fn new() -> io::Result<Self> {
        let (button, bell) = UnixDatagram::pair()?;
        button.set_nonblocking(true)?;
        bell.set_nonblocking(true)?;
        Ok(Self { button, bell, ringing: AtomicBool::new(false) })
    }

    pub(crate) fn ring(&self) {
        // AcqRel: pairs with `answer`, so the link sees what was written before a silent ring too.
        if !self.ringing.swap(true, AcqRel) {
            // If this fails, the link's next timer does the work instead.
            _ = self.button.send(&[0]);
        }
    }

    /// The link's end. Call inside its runtime.
    pub(super) fn listen(&self) -> io::Result<tokio::net::UnixDatagram> {
        tokio::net::UnixDatagram::from_std(self.bell.try_clone()?)
    }

    /// Call before looking for work.
    pub(super) fn answer(&self) {
        // AcqRel: pairs with `ring`.
        self.ringing.swap(false, AcqRel);
    }
}
