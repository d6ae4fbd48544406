//! Tells a gate that it is in a forked child, where its link thread does not exist.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

static FORKS: AtomicU64 = AtomicU64::new(0);
static COUNTING: AtomicBool = AtomicBool::new(false);

/// A number that differs between a process and its forked children.
#[inline]
pub(crate) fn count() -> u64 {
    // Relaxed: it changes only in a child that has one thread, before it can start another.
    FORKS.load(Relaxed)
}

/// Starts counting forks. Not a `Once`, which a fork could inherit half run; if threads race and
/// register twice, the count merely moves by two.
#[allow(unsafe_code)]
pub(crate) fn start_counting() -> io::Result<()> {
    extern "C" fn in_child() {
        FORKS.fetch_add(1, Relaxed);
    }

    // Relaxed: the flag guards no data of ours, and libc orders its own list of handlers.
    if COUNTING.load(Relaxed) {
        return Ok(());
    }
    // SAFETY: the handler is a static function, and one atomic add is async-signal-safe.
    match unsafe { libc::pthread_atfork(None, None, Some(in_child)) } {
        0 => COUNTING.store(true, Relaxed),
        code => return Err(io::Error::from_raw_os_error(code)),
    }
    Ok(())
}
