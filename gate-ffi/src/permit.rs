//! One admitted request's handle. A permit that has panicked never allows again.

use std::borrow::Borrow;
use std::ffi::c_char;
use std::mem::MaybeUninit;
use std::time::{Duration, UNIX_EPOCH};

use gate_core::{Permit, Reason, Verdict};

use crate::boundary::{HALTGATE_FOREVER, copy_out, guard, text, whole_ms};
use crate::reason::{FAILED, decode, haltgate_reason, haltgate_verdict, split_verdict};

/// Room for any ticket and its NUL.
pub const HALTGATE_TICKET_SIZE: usize = 128;

/// The right of one request to generate, for as long as its checks allow.
#[derive(Debug)]
pub struct haltgate_permit(pub Permit);

impl Borrow<Permit> for &haltgate_permit {
    #[inline]
    fn borrow(&self) -> &Permit {
        &self.0
    }
}

/// May a token be released now? Ignores budgets. Takes no lock, allocates nothing and does no I/O.
#[must_use]
#[unsafe(no_mangle)]
pub extern "C" fn haltgate_permit_check(
    permit: Option<&haltgate_permit>,
    reason: Option<&mut MaybeUninit<haltgate_reason>>,
) -> haltgate_verdict {
    split_verdict(guarded_verdict(permit, Permit::check), reason)
}

/// Checks, and on 1 charges all of `tokens`; otherwise charges nothing. It is as cheap as a check.
///
/// `refilling` means that the gate is fetching more tokens, and `throttled` that a rate is keeping
/// them back: spend again later.
#[must_use]
#[unsafe(no_mangle)]
pub extern "C" fn haltgate_permit_spend(
    permit: Option<&haltgate_permit>,
    tokens: u64,
    reason: Option<&mut MaybeUninit<haltgate_reason>>,
) -> haltgate_verdict {
    split_verdict(guarded_verdict(permit, |permit| permit.spend(tokens)), reason)
}

/// Says that the next `tokens` that this permit is charged are a prompt, and the rest output. Call
/// it before charging each prompt. It only divides reported usage, and charges nothing.
#[unsafe(no_mangle)]
pub extern "C" fn haltgate_permit_set_prompt(permit: Option<&haltgate_permit>, tokens: u64) {
    guard(|| permit.map(|permit| permit.0.set_prompt(tokens)));
}

/// Gives the engine's own id for the request, by which a receipt names it. Only the first call
/// counts, and only the id's first 128 bytes. One that is NULL, too long or not UTF-8 is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn haltgate_permit_set_request_id(
    permit: Option<&haltgate_permit>,
    id: *const c_char,
    id_length: usize,
) {
    // SAFETY: the header's rules for pointers bind the caller.
    let id = unsafe { text(id, id_length) };
    guard(|| permit.zip(id).map(|(permit, id)| permit.0.set_request_id(id)));
}

/// After `exhausted`: when a new period brings the tokens, in seconds since the Unix epoch. 0 if
/// none will.
#[unsafe(no_mangle)]
pub extern "C" fn haltgate_permit_resets_at(permit: Option<&haltgate_permit>) -> u64 {
    let time = || permit?.0.denied(Reason::Exhausted).resets_at()?.duration_since(UNIX_EPOCH).ok();
    guard(time).flatten().map_or(0, |time| time.as_secs())
}

/// Blocks until the verdict is 1 or final, or for `timeout_ms`, and returns it. After a held spend
/// it also waits for the refill. It charges nothing, so spend again.
#[unsafe(no_mangle)]
pub extern "C" fn haltgate_permit_wait(
    permit: Option<&haltgate_permit>,
    timeout_ms: u64,
    reason: Option<&mut MaybeUninit<haltgate_reason>>,
) -> haltgate_verdict {
    let timeout = Duration::from_millis(timeout_ms);
    split_verdict(guarded_verdict(permit, |permit| permit.wait(timeout)), reason)
}

/// Whether the request must end after `reason`, which a check, a spend, a wait or a batch gave for
/// this permit: it is final, or it is `stale` and the outage grace has run out. True for NULL.
///
/// False is no verdict: after any other refusal, keep the request and spend again. Takes no lock,
/// allocates nothing and does no I/O.
#[must_use]
#[unsafe(no_mangle)]
pub extern "C" fn haltgate_permit_must_end(
    permit: Option<&haltgate_permit>,
    reason: haltgate_reason,
) -> bool {
    let verdict = decode(reason).map_or(Verdict::Allow, Verdict::from);
    guard(|| permit.is_none_or(|permit| permit.0.must_end(verdict))).unwrap_or(true)
}

/// What is left of the outage grace, or `HALTGATE_FOREVER` while the gate has a lease. No wake-up
/// marks its end, so wait no longer than this before asking `haltgate_permit_must_end` again.
#[unsafe(no_mangle)]
pub extern "C" fn haltgate_permit_grace_remaining_ms(permit: Option<&haltgate_permit>) -> u64 {
    let remaining = || Some(permit?.0.grace_remaining().map_or(HALTGATE_FOREVER, whole_ms));
    guard(remaining).flatten().unwrap_or(0)
}

/// The id of the grant's root, which is the same on every gate. Salt caches with it. An attached
/// permit gives its grant's own id while it holds as `syncing`, or if its ticket was refused: no
/// other tree has that id. 0 for NULL.
#[unsafe(no_mangle)]
pub extern "C" fn haltgate_permit_tree(permit: Option<&haltgate_permit>) -> u64 {
    guard(|| permit.map(|permit| permit.0.tree())).flatten().unwrap_or(0)
}

/// Copies out a ticket, which names this grant for `haltgate_gate_attach` in another process.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn haltgate_permit_ticket(
    permit: Option<&haltgate_permit>,
    buffer: *mut c_char,
    capacity: usize,
) -> usize {
    // SAFETY: the header's rules for pointers bind the caller.
    unsafe { copy_out(buffer, capacity, || Some(permit?.0.ticket().to_string())) }
}

/// Ends the permit: it denies as `closed`, and a wait on another thread returns.
#[unsafe(no_mangle)]
pub extern "C" fn haltgate_permit_close(permit: Option<&haltgate_permit>) {
    guard(|| permit.map(|permit| permit.0.close()));
}

/// Ends the permit and frees it. Receipts count its request as open until then.
#[unsafe(no_mangle)]
pub extern "C" fn haltgate_permit_free(permit: Option<Box<haltgate_permit>>) {
    guard(|| drop(permit));
}

#[inline]
fn guarded_verdict(
    permit: Option<&haltgate_permit>,
    call: impl FnOnce(&Permit) -> Verdict,
) -> Verdict {
    let Some(permit) = permit else { return FAILED };
    guard(|| call(&permit.0)).unwrap_or_else(|| close_after_panic(permit))
}

/// Makes a denial after a panic as final as its reason says.
#[cold]
pub(crate) fn close_after_panic(permit: &haltgate_permit) -> Verdict {
    guard(|| permit.0.close());
    FAILED
}
