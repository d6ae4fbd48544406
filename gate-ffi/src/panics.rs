//! No input is known to panic, so these tests plant a panic inside each export.

#[path = "../../gate-core/tests/support/mod.rs"]
mod support;

use std::cell::Cell;
use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;
use std::ptr;

use self::support::{MODEL, Plane, grant, key};
use crate::*;

thread_local! {
    static PLANTED: Cell<bool> = const { Cell::new(false) };
}

/// Called first in every guarded body.
pub(crate) fn maybe_panic() {
    assert!(!PLANTED.take(), "a planted panic");
}

fn panicking<T>(call: impl FnOnce() -> T) -> T {
    PLANTED.set(true);
    let outcome = call();
    assert!(!PLANTED.get(), "the call is not guarded");
    outcome
}

/// A call's result and its out-parameter, which starts as `before`.
fn with_out<T, O>(before: O, call: impl FnOnce(Option<&mut MaybeUninit<O>>) -> T) -> (T, O) {
    let mut out = MaybeUninit::new(before);
    let outcome = panicking(|| call(Some(&mut out)));
    // SAFETY: it was initialised above, and exports write only whole values.
    (outcome, unsafe { out.assume_init() })
}

fn healthy() -> (Plane, haltgate_gate, haltgate_permit) {
    let plane = Plane::serving([grant(1)]);
    let (gate, permit) = (haltgate_gate(plane.gate.clone()), haltgate_permit(plane.admit(1)));
    assert_eq!(haltgate_permit_check(Some(&permit), None), 1);
    (plane, gate, permit)
}

#[test]
fn panic_in_a_verdict_denies_for_good() {
    type Reason<'a> = Option<&'a mut MaybeUninit<haltgate_reason>>;
    let calls: [fn(Option<&haltgate_permit>, Reason) -> haltgate_verdict; 3] = [
        |permit, reason| haltgate_permit_check(permit, reason),
        |permit, reason| haltgate_permit_spend(permit, 1, reason),
        |permit, reason| haltgate_permit_wait(permit, 0, reason),
    ];
    for call in calls {
        let (_plane, _, permit) = healthy();
        let outcome = with_out(0, |reason| call(Some(&permit), reason));
        assert_eq!(outcome, (0, HALTGATE_REASON_INTERNAL));
        assert!(permit.0.check().is_final());
    }
}

#[test]
fn panic_in_a_batch_denies_for_good() {
    for spending in [false, true] {
        let (_plane, gate, permit) = healthy();
        let (permits, tokens) = ([&raw const permit; 2], [1; 2]);
        let (mut verdicts, mut reasons) = ([1; 2], [0; 2]);
        let (gate, permits) = (Some(&gate), permits.as_ptr());
        let (out, why) = (verdicts.as_mut_ptr(), reasons.as_mut_ptr());
        // SAFETY: every array has two elements.
        let all = panicking(|| unsafe {
            match spending {
                true => haltgate_gate_spend_batch(gate, permits, tokens.as_ptr(), 2, out, why),
                false => haltgate_gate_check_batch(gate, permits, 2, out, why),
            }
        });
        assert_eq!((all, verdicts, reasons), (0, [0; 2], [HALTGATE_REASON_INTERNAL; 2]));
        assert!(permit.0.check().is_final());
    }
}

#[test]
fn panic_in_admission_refuses() {
    let (_plane, gate, permit) = healthy();
    let (gate, key, ticket) = (Some(&gate), key(1), permit.0.ticket().to_string());
    let [(key, k), (ticket, t), (model, m)] =
        [&key, &ticket, MODEL].map(|text| (text.as_ptr().cast(), text.len()));
    // SAFETY: each pointer has its own length.
    let outcomes = unsafe {
        [
            with_out(0, |reason| haltgate_gate_admit(gate, key, k, model, m, reason)),
            with_out(0, |reason| haltgate_gate_admit_ignoring_scope(gate, key, k, reason)),
            with_out(0, |reason| haltgate_gate_attach(gate, ticket, t, model, m, reason)),
            with_out(0, |reason| haltgate_gate_attach_ignoring_scope(gate, ticket, t, reason)),
        ]
    };
    for (permit, reason) in outcomes {
        assert_eq!((permit.is_some(), reason), (false, HALTGATE_REASON_INTERNAL));
    }
}

#[test]
fn panic_in_a_constructor_is_an_error() {
    let (_plane, gate, _) = healthy();
    let blank = || haltgate_error { code: 0, message: [0; _] };
    // These would be refused, so nothing is dialled even if the panic is not.
    let options = haltgate_options::default();
    // SAFETY: the options hold no pointers.
    let outcomes = unsafe {
        [
            with_out(blank(), |error| haltgate_gate_connect(&options, error).is_some()),
            with_out(blank(), |error| haltgate_gate_start(&options, error).is_some()),
            with_out(blank(), |error| haltgate_gate_wakeups(Some(&gate), error).is_some()),
        ]
    };
    for (made, error) in outcomes {
        assert_eq!((made, error.code), (false, HALTGATE_ERROR_INTERNAL));
    }
}

#[test]
fn panic_in_a_reading_gives_nothing() {
    let (_plane, gate, permit) = healthy();
    let (gate, permit) = (Some(&gate), Some(&permit));
    assert_eq!(panicking(|| haltgate_gate_lease_remaining_ms(gate)), 0);
    assert_eq!(panicking(|| haltgate_permit_grace_remaining_ms(permit)), 0);
    assert!(panicking(|| haltgate_permit_must_end(permit, HALTGATE_REASON_PAUSED)));
    let mut buffer: [c_char; 1] = [1];
    // SAFETY: each buffer has its own capacity, and the name is static text.
    unsafe {
        assert_eq!(panicking(|| haltgate_permit_ticket(permit, buffer.as_mut_ptr(), 1)), 0);
        assert_eq!(panicking(|| haltgate_gate_metrics(gate, ptr::null_mut(), 0)), 0);
        assert_eq!(panicking(|| haltgate_gate_problem(gate, ptr::null_mut(), 0)), 0);
        assert_eq!(CStr::from_ptr(panicking(|| haltgate_reason_name(0))), c"internal");
    }
    assert_eq!(buffer, [0]);
}

#[test]
fn panic_in_a_clean_up_stays_inside() {
    let (_plane, gate, permit) = healthy();
    let wakeups = haltgate_gate_wakeups(Some(&gate), None);
    panicking(|| haltgate_wakeups_clear(wakeups.as_deref()));
    panicking(|| haltgate_wakeups_free(wakeups));
    panicking(|| haltgate_permit_close(Some(&permit)));
    panicking(|| haltgate_permit_free(Some(Box::new(permit))));
    panicking(|| haltgate_gate_close(Some(&gate)));
    panicking(|| haltgate_gate_free(Some(Box::new(gate))));
}
