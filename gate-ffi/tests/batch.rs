//! Batches through the C ABI: each entry gets its own verdict, and nothing allocates.

#![allow(unsafe_code)]

#[path = "../../gate-core/tests/support/counting.rs"]
mod counting;
#[path = "../../gate-core/tests/support/mod.rs"]
mod support;

use std::hint::black_box;
use std::ptr;

use counting::counted;
use gate_core::protocol::Restrictions;
use gate_ffi::*;
use support::{Plane, grant, loan, metered, with};

#[test]
fn each_entry_gets_its_own_verdict_wherever_the_runs_break() {
    let mut plane = Plane::serving([grant(1), grant(2)]);
    let other = Plane::serving([grant(1)]);
    let [live, paused, foreign] =
        [plane.admit(1), plane.admit(2), other.admit(1)].map(haltgate_permit);
    plane.push([with(Restrictions::PAUSED, grant(2))]);
    let gate = haltgate_gate(plane.gate.clone());

    for count in [0, 1, 255, 256, 257, 600] {
        let all = (1, vec![1; count], vec![HALTGATE_REASON_NONE; count]);
        assert_eq!(step(&gate, &vec![&raw const live; count], None), all);
    }
    for (odd, reason) in [
        (&raw const paused, HALTGATE_REASON_PAUSED),
        (&raw const foreign, HALTGATE_REASON_INTERNAL),
        (ptr::null(), HALTGATE_REASON_INTERNAL),
    ] {
        for place in [0, 1, 255, 256, 257, 599] {
            let mut permits = [&raw const live; 600];
            let mut expected = (0, vec![1; 600], vec![HALTGATE_REASON_NONE; 600]);
            (permits[place], expected.1[place], expected.2[place]) = (odd, 0, reason);
            assert_eq!(step(&gate, &permits, None), expected);
            assert_eq!(step(&gate, &permits, Some(&[1; 600])), expected);
        }
    }
}

#[test]
fn each_entry_is_charged_its_own_tokens() {
    let mut plane = Plane::serving([grant(1), metered(2)]);
    let [free, capped] = [plane.admit(1), plane.admit(2)].map(haltgate_permit);
    plane.push_slice(loan(2, 10));
    let (mut permits, mut tokens) = ([&raw const free; 300], [1000; 300]);
    permits[3] = ptr::null();
    (permits[290], tokens[290]) = (&raw const capped, 7);

    let (_, verdicts, _) = step(&haltgate_gate(plane.gate.clone()), &permits, Some(&tokens));

    assert_eq!(verdicts[290], 1);
    assert_eq!([3, 1].map(|tokens| haltgate_permit_spend(Some(&capped), tokens, None)), [1, 0]);
}

#[test]
fn single_calls_allocate_nothing() {
    let plane = Plane::serving([grant(1)]);
    let permit = haltgate_permit(plane.admit(1));
    assert_eq!(counted(|| haltgate_permit_check(Some(&permit), None)), (1, 0));
    assert_eq!(counted(|| haltgate_permit_spend(Some(&permit), 1, None)), (1, 0));
    let must_end = || haltgate_permit_must_end(Some(&permit), HALTGATE_REASON_STALE);
    assert_eq!(counted(must_end), (false, 0));
    assert_eq!(counted(|| *black_box(Box::new(7))), (7, 1), "the counter is blind");
}

/// Checks, or spends `tokens`, and fails if that allocates.
fn step(
    gate: &haltgate_gate,
    permits: &[*const haltgate_permit],
    tokens: Option<&[u64]>,
) -> (haltgate_verdict, Vec<haltgate_verdict>, Vec<haltgate_reason>) {
    let (gate, count, permits) = (Some(gate), permits.len(), permits.as_ptr());
    let (mut verdicts, mut reasons) = (vec![7; count], vec![777; count]);
    let (out, why) = (verdicts.as_mut_ptr(), reasons.as_mut_ptr());
    // SAFETY: every array has `count` elements, and every permit is NULL or live.
    let (all, allocations) = counted(|| unsafe {
        match tokens.map(|tokens| tokens[..count].as_ptr()) {
            Some(tokens) => haltgate_gate_spend_batch(gate, permits, tokens, count, out, why),
            None => haltgate_gate_check_batch(gate, permits, count, out, why),
        }
    });
    assert_eq!(allocations, 0);
    (all, verdicts, reasons)
}
