//! The calls that make permits.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use gate_core::{Gate, Permit, Reason, Ticket};

use crate::boundary::{bytes, guard, put, text};
use crate::gate::haltgate_gate;
use crate::permit::haltgate_permit;
use crate::reason::{encode, haltgate_reason};

/// Admits a request that presents `key` to run `model`. Budgets are not consulted: spend the
/// prompt next.
///
/// Returns a permit for `haltgate_permit_free`, or NULL with the refusal in `reason`. One that is
/// not final may be retried. A key that is NULL or too long is `unknown_key`; a model that is NULL,
/// too long or not UTF-8 is `out_of_scope`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn haltgate_gate_admit(
    gate: Option<&haltgate_gate>,
    key: *const c_char,
    key_length: usize,
    model: *const c_char,
    model_length: usize,
    reason: Option<&mut MaybeUninit<haltgate_reason>>,
) -> Option<Box<haltgate_permit>> {
    issue(gate, reason, |gate| {
        // SAFETY: the header's rules for pointers bind the caller.
        let (key, model) = unsafe { (bytes(key, key_length), text(model, model_length)) };
        let admitted = gate.admit(key.ok_or(Reason::UnknownKey)?, model.ok_or(Reason::OutOfScope)?);
        admitted.map_err(|denied| denied.reason())
    })
}

/// `haltgate_gate_admit` for a front end that does not know the model yet. Whatever runs the model
/// must then attach with its name.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn haltgate_gate_admit_ignoring_scope(
    gate: Option<&haltgate_gate>,
    key: *const c_char,
    key_length: usize,
    reason: Option<&mut MaybeUninit<haltgate_reason>>,
) -> Option<Box<haltgate_permit>> {
    issue(gate, reason, |gate| {
        // SAFETY: the header's rules for pointers bind the caller.
        let key = unsafe { bytes(key, key_length) }.ok_or(Reason::UnknownKey)?;
        gate.admit_ignoring_scope(key).map_err(|denied| denied.reason())
    })
}

/// A permit for a request that another process of this engine admitted. A ticket proves nothing,
/// so never accept one from a client.
///
/// Returns a permit for `haltgate_permit_free`. A stopped grant shows in its checks, and it holds as
/// `syncing` while this gate is behind the ticket. Only bad arguments give NULL and a `reason`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn haltgate_gate_attach(
    gate: Option<&haltgate_gate>,
    ticket: *const c_char,
    ticket_length: usize,
    model: *const c_char,
    model_length: usize,
    reason: Option<&mut MaybeUninit<haltgate_reason>>,
) -> Option<Box<haltgate_permit>> {
    issue(gate, reason, |gate| {
        // SAFETY: the header's rules for pointers bind the caller.
        let (ticket, model) = unsafe { (text(ticket, ticket_length), text(model, model_length)) };
        Ok(gate.attach(parse(ticket)?, model.ok_or(Reason::OutOfScope)?))
    })
}

/// `haltgate_gate_attach`, where the model was tested at admission.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn haltgate_gate_attach_ignoring_scope(
    gate: Option<&haltgate_gate>,
    ticket: *const c_char,
    ticket_length: usize,
    reason: Option<&mut MaybeUninit<haltgate_reason>>,
) -> Option<Box<haltgate_permit>> {
    issue(gate, reason, |gate| {
        // SAFETY: the header's rules for pointers bind the caller.
        Ok(gate.attach_ignoring_scope(parse(unsafe { text(ticket, ticket_length) })?))
    })
}

fn issue(
    gate: Option<&haltgate_gate>,
    reason: Option<&mut MaybeUninit<haltgate_reason>>,
    make: impl FnOnce(&Gate) -> Result<Permit, Reason>,
) -> Option<Box<haltgate_permit>> {
    let outcome = guard(|| make(&gate.ok_or(Reason::Internal)?.0)).unwrap_or(Err(Reason::Internal));
    put(reason, encode(outcome.as_ref().err().copied()));
    outcome.ok().map(|permit| Box::new(haltgate_permit(permit)))
}

/// Tickets come from the engine itself, so a malformed one is misuse.
fn parse(ticket: Option<&str>) -> Result<Ticket, Reason> {
    ticket.and_then(|ticket| ticket.parse().ok()).ok_or(Reason::Internal)
}
