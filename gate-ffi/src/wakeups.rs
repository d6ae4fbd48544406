//! A file descriptor for the host's event loop.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;

use gate_core::{ConnectError, Wakeups};

use crate::boundary::guard;
use crate::error::{create, haltgate_error};
use crate::gate::haltgate_gate;

/// A descriptor that becomes readable when a verdict may have changed: at a stop, a resume, a
/// refill, or a lease lost or regained. It is only a prompt, and no check depends on it.
#[derive(Debug)]
pub struct haltgate_wakeups(pub Wakeups);

/// Returns wake-ups for one event loop, for `haltgate_wakeups_free`, or NULL with the cause in
/// `error`.
#[unsafe(no_mangle)]
pub extern "C" fn haltgate_gate_wakeups(
    gate: Option<&haltgate_gate>,
    error: Option<&mut MaybeUninit<haltgate_error>>,
) -> Option<Box<haltgate_wakeups>> {
    create(error, || {
        let gate = gate.ok_or_else(|| ConnectError::Config("the gate is NULL".to_owned()))?;
        Ok(haltgate_wakeups(gate.0.wakeups()?))
    })
}

/// The descriptor to poll for reading, or -1 for NULL. The library owns it: neither read nor close it.
#[unsafe(no_mangle)]
pub extern "C" fn haltgate_wakeups_fd(wakeups: Option<&haltgate_wakeups>) -> c_int {
    wakeups.map_or(-1, |wakeups| wakeups.0.as_raw_fd())
}

/// Makes the descriptor unreadable until the next change. Call this first, and then ask the permits.
#[unsafe(no_mangle)]
pub extern "C" fn haltgate_wakeups_clear(wakeups: Option<&haltgate_wakeups>) {
    guard(|| wakeups.map(|wakeups| wakeups.0.clear()));
}

/// Closes the descriptor, and frees the handle.
#[unsafe(no_mangle)]
pub extern "C" fn haltgate_wakeups_free(wakeups: Option<Box<haltgate_wakeups>>) {
    guard(|| drop(wakeups));
}
