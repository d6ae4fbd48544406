//! Keeps signals away from the gate's threads.
//!
//! A Rust program ignores SIGPIPE, but a C host would die of it when the link writes to a control
//! plane that has gone. Nor should the link take a signal that the host means to wait for.

use std::mem::MaybeUninit;
use std::{io, panic, ptr, thread};

/// A fault that is blocked kills the process without running the host's crash handler.
const FAULTS: [libc::c_int; 6] =
    [libc::SIGBUS, libc::SIGFPE, libc::SIGILL, libc::SIGSEGV, libc::SIGSYS, libc::SIGTRAP];

/// Runs `work` on a thread that blocks signals, so that any thread it starts blocks them too. The
/// caller's own mask is left alone, and it can still be interrupted while it waits.
pub(crate) fn blocked<T: Send>(work: impl FnOnce() -> T + Send) -> io::Result<T> {
    thread::scope(|scope| {
        let worker = thread::Builder::new().spawn_scoped(scope, || block().map(|()| work()))?;
        worker.join().unwrap_or_else(|payload| panic::resume_unwind(payload))
    })
}

fn block() -> io::Result<()> {
    let mut set = MaybeUninit::uninit();
    // SAFETY: `sigfillset` initialises the set before the others read it, and the mask that
    // changes is this thread's.
    let code = unsafe {
        libc::sigfillset(set.as_mut_ptr());
        for fault in FAULTS {
            libc::sigdelset(set.as_mut_ptr(), fault);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, set.as_ptr(), ptr::null_mut())
    };
    if code == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(code)) }
}
