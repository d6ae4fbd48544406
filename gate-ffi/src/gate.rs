//! A gate's life cycle and health.

use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;

use gate_core::Gate;

use crate::boundary::{copy_out, guard, whole_ms};
use crate::error::{create, haltgate_error};
use crate::options::{config, haltgate_options};
use crate::signals;

/// A copy of the grants and a lease on it, kept fresh by a thread of its own.
#[derive(Debug)]
pub struct haltgate_gate(pub Gate);

/// Starts a gate, and blocks until it has its first lease. NULL `options` takes every setting from
/// the environment.
///
/// Returns a gate for `haltgate_gate_free`, or NULL with the cause in `error`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn haltgate_gate_connect(
    options: *const haltgate_options,
    error: Option<&mut MaybeUninit<haltgate_error>>,
) -> Option<Box<haltgate_gate>> {
    create(error, || {
        // SAFETY: the header's rules for pointers bind the caller.
        let config = unsafe { config(options) }?;
        signals::blocked(|| Gate::connect(config))?.map(haltgate_gate)
    })
}

/// `haltgate_gate_connect` without waiting for the network. The gate is stale until it has synced.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn haltgate_gate_start(
    options: *const haltgate_options,
    error: Option<&mut MaybeUninit<haltgate_error>>,
) -> Option<Box<haltgate_gate>> {
    create(error, || {
        // SAFETY: the header's rules for pointers bind the caller.
        let config = unsafe { config(options) }?;
        signals::blocked(|| Gate::start(config))?.map(haltgate_gate)
    })
}

/// What is left of the lease: 0 if the gate is stale, closed or NULL. For health checks.
#[unsafe(no_mangle)]
pub extern "C" fn haltgate_gate_lease_remaining_ms(gate: Option<&haltgate_gate>) -> u64 {
    guard(|| gate.map(|gate| whole_ms(gate.0.status().lease_remaining))).flatten().unwrap_or(0)
}

/// 1 if its token has the role `observer`, so that it refuses nothing. Say so in your log. Such a
/// gate is ready for requests even without a lease.
#[unsafe(no_mangle)]
pub extern "C" fn haltgate_gate_is_observing(gate: Option<&haltgate_gate>) -> c_int {
    guard(|| gate.is_some_and(|gate| gate.0.is_observing())).unwrap_or(false).into()
}

/// Copies out why the link to the control plane last failed, which is empty once it has recovered.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn haltgate_gate_problem(
    gate: Option<&haltgate_gate>,
    buffer: *mut c_char,
    capacity: usize,
) -> usize {
    // SAFETY: the header's rules for pointers bind the caller.
    unsafe { copy_out(buffer, capacity, || Some(gate?.0.status().problem?.to_string())) }
}

/// Copies out the gate's metrics, in Prometheus's text format. Their length varies between calls.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn haltgate_gate_metrics(
    gate: Option<&haltgate_gate>,
    buffer: *mut c_char,
    capacity: usize,
) -> usize {
    // SAFETY: the header's rules for pointers bind the caller.
    unsafe { copy_out(buffer, capacity, || Some(gate?.0.metrics().to_string())) }
}

/// Denies everything as `closed`, wakes all who wait, and returns unspent tokens to the control
/// plane. Blocks for two seconds at most. Other threads may go on using the gate.
#[unsafe(no_mangle)]
pub extern "C" fn haltgate_gate_close(gate: Option<&haltgate_gate>) {
    guard(|| gate.map(|gate| gate.0.close()));
}

/// Closes the gate, which may block, and frees it. Its permits and wake-ups stay valid, and the
/// permits deny.
#[unsafe(no_mangle)]
pub extern "C" fn haltgate_gate_free(gate: Option<Box<haltgate_gate>>) {
    guard(|| drop(gate));
}
