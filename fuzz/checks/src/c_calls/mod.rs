//! Any sequence of C calls that the header permits: NULLs, bad text, odd sizes, any order of frees.

#![allow(unsafe_code, reason = "it plays a C caller")]
#![allow(clippy::cast_possible_truncation, reason = "C converts numbers in the same way")]

mod memory;
mod options;
mod plane;

use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::LazyLock;

use arbitrary::Arbitrary;
use gate_ffi::*;

use self::memory::{Bytes, Text, copy_out, with_error, with_reason};
use self::options::{Options, SILENT_PLANE};
use self::plane::{Event, KEYS, MODEL, Plane};
use crate::{Below, Number, Rarely, Script};

/// The first two gates have planes. The last is whatever `Start` made, and never has a lease.
type GateSlot = Below<3>;
type PermitSlot = Below<4>;

/// An empty slot is passed as NULL.
#[derive(Arbitrary, Debug)]
pub enum Step {
    Admit { gate: GateSlot, into: PermitSlot, grant: Below<3>, key: Text, model: Option<Text> },
    Attach { gate: GateSlot, into: PermitSlot, from: PermitSlot, ticket: Text, model: Option<Text> },
    Check(PermitSlot),
    Spend(PermitSlot, Number),
    SetPrompt(PermitSlot, Number),
    Wait(PermitSlot),
    Batch(Batch),
    Describe { gate: GateSlot, permit: PermitSlot, capacity: Option<u16>, reason: Number },
    ClosePermit(PermitSlot),
    FreePermit(PermitSlot),
    Wakeups(GateSlot),
    EndGate(Rarely<(GateSlot, bool)>),
    Start(Rarely<Options>),
    Plane(Below<2>, Event),
}

#[derive(Arbitrary, Debug)]
pub struct Batch {
    gate: GateSlot,
    entries: Vec<(PermitSlot, Number)>,
    /// Repeats the entries, past the length of a run.
    times: Rarely<u8>,
    spends: bool,
    /// Which of the permits, tokens, verdicts and reasons is NULL.
    null: Rarely<Below<4>>,
    too_many: Rarely<Number>,
}

pub fn run(script: Script<Step>) {
    LazyLock::force(&SILENT_PLANE);
    let planes = [Plane::new(), Plane::new()];
    let gates = [Some(planes[0].gate()), Some(planes[1].gate()), None];
    let mut host =
        Host { planes, gates, closed: [false; 3], permits: <_>::default(), wakeups: None };
    script.0.into_iter().for_each(|step| host.take(step));
    host.gates.into_iter().for_each(|gate| haltgate_gate_free(gate));
    haltgate_wakeups_free(host.wakeups);
    host.permits.into_iter().flatten().for_each(|it| haltgate_permit_free(Some(it.handle)));
}

struct Host {
    planes: [Plane; 2],
    gates: [Option<Box<haltgate_gate>>; 3],
    closed: [bool; 3],
    permits: [Option<Permit>; 4],
    wakeups: Option<Box<haltgate_wakeups>>,
}

struct Permit {
    handle: Box<haltgate_permit>,
    gate: usize,
    has_ended: bool,
}

impl Host {
    fn take(&mut self, step: Step) {
        match step {
            Step::Admit { gate, into, grant, key, model } => {
                let key = Bytes::new(KEYS[grant.index()], &key);
                self.admit(gate, into, &key, model.map(|model| Bytes::new(MODEL, &model)));
            }
            Step::Attach { gate, into, from, ticket, model } => {
                let ticket =
                    Bytes::new(&self.ticket(from, Some(HALTGATE_TICKET_SIZE as u16)), &ticket);
                self.attach(gate, into, &ticket, model.map(|model| Bytes::new(MODEL, &model)));
            }
            Step::Check(slot) => self.ask(slot, 0, |it, reason| haltgate_permit_check(it, reason)),
            Step::Spend(slot, Number(tokens)) => {
                self.ask(slot, tokens, |it, reason| haltgate_permit_spend(it, tokens, reason));
            }
            Step::SetPrompt(slot, Number(tokens)) => {
                haltgate_permit_set_prompt(self.permit(slot), tokens);
            }
            Step::Wait(slot) => self.ask(slot, 0, |it, reason| haltgate_permit_wait(it, 0, reason)),
            Step::Batch(batch) => self.batch(&batch),
            Step::Describe { gate, permit, capacity, reason } => {
                self.describe(gate, capacity);
                self.ticket(permit, capacity);
                let grace_ms = haltgate_permit_grace_remaining_ms(self.permit(permit));
                assert!(self.permit(permit).is_some() || grace_ms == 0, "grace for NULL");
                check_reason(reason.0 as haltgate_reason);
            }
            Step::ClosePermit(slot) => {
                haltgate_permit_close(self.permit(slot));
                self.permits[slot.index()].iter_mut().for_each(|it| it.has_ended = true);
            }
            Step::FreePermit(slot) => self.keep(slot, Below(0), None, false),
            Step::Wakeups(gate) => {
                haltgate_wakeups_clear(self.wakeups.as_deref());
                let (new, _) = with_error(|error| haltgate_gate_wakeups(self.gate(gate), error));
                assert_eq!(haltgate_wakeups_fd(new.as_deref()) >= 0, self.gate(gate).is_some());
                haltgate_wakeups_free(std::mem::replace(&mut self.wakeups, new));
            }
            Step::EndGate(Rarely(Some((gate, true)))) => {
                haltgate_gate_free(self.gates[gate.index()].take());
            }
            Step::EndGate(Rarely(Some((gate, false)))) => {
                haltgate_gate_close(self.gate(gate));
                self.closed[gate.index()] |= self.gate(gate).is_some();
            }
            Step::Start(Rarely(Some(options))) => {
                haltgate_gate_free(std::mem::replace(&mut self.gates[2], options.start()));
            }
            Step::Plane(plane, event) => self.planes[plane.index()].take(event),
            Step::EndGate(_) | Step::Start(_) => {}
        }
    }

    fn admit(&mut self, slot: GateSlot, into: PermitSlot, key: &Bytes, model: Option<Bytes>) {
        let (gate, at, length) = (self.gate(slot), key.pointer(), key.length);
        let (permit, _) = with_reason(
            // SAFETY: each pointer is NULL or has its length, unless that is past the limit.
            |reason| unsafe {
                match &model {
                    Some(it) => {
                        haltgate_gate_admit(gate, at, length, it.pointer(), it.length, reason)
                    }
                    None => haltgate_gate_admit_ignoring_scope(gate, at, length, reason),
                }
            },
            Option::is_some,
        );
        let is_due = (0..).zip(KEYS).any(|(id, it)| key.is(it) && self.allows(slot.index(), id));
        let is_due = is_due && gate.is_some() && model.is_none_or(|model| model.is(MODEL));
        assert_eq!(permit.is_some(), is_due, "a wrong admission or refusal");
        self.keep(into, slot, permit, false);
    }

    fn attach(&mut self, slot: GateSlot, into: PermitSlot, ticket: &Bytes, model: Option<Bytes>) {
        let (gate, at, length) = (self.gate(slot), ticket.pointer(), ticket.length);
        let (permit, _) = with_reason(
            // SAFETY: as in `admit`.
            |reason| unsafe {
                match &model {
                    Some(it) => {
                        haltgate_gate_attach(gate, at, length, it.pointer(), it.length, reason)
                    }
                    None => haltgate_gate_attach_ignoring_scope(gate, at, length, reason),
                }
            },
            Option::is_some,
        );
        self.keep(into, slot, permit, model.is_some_and(|model| !model.is(MODEL)));
    }

    fn ask(
        &mut self,
        slot: PermitSlot,
        tokens: u64,
        call: impl FnOnce(Option<&haltgate_permit>, Option<&mut MaybeUninit<u32>>) -> u8,
    ) {
        let (verdict, reason) =
            with_reason(|reason| call(self.permit(slot), reason), |it| *it != 0);
        self.judged(slot, verdict, tokens);
        let must_end = haltgate_permit_must_end(self.permit(slot), reason);
        assert!(reason == HALTGATE_REASON_STALE || must_end == haltgate_reason_is_final(reason));
        if let Some(permit) = &mut self.permits[slot.index()] {
            permit.has_ended |= haltgate_reason_is_final(reason);
        }
    }

    fn batch(&mut self, batch: &Batch) {
        let count = batch.entries.len() * batch.times.0.map_or(1, usize::from);
        let entries = || batch.entries.iter().cycle().take(count);
        let pointer = |slot| self.permit(slot).map_or(ptr::null(), ptr::from_ref);
        let mut permits = Box::from_iter(entries().map(|(slot, _)| pointer(*slot)));
        let mut tokens = Box::from_iter(entries().map(|(_, tokens)| tokens.0));
        let mut verdicts = vec![1; count].into_boxed_slice();
        let mut reasons = vec![HALTGATE_REASON_NONE; count].into_boxed_slice();
        let null = batch.null.0.map(Below::index);
        let excess =
            batch.too_many.0.map(|it| (HALTGATE_MAX_BATCH + 1).saturating_add(it.0 as usize));

        let (gate, claimed) = (self.gate(batch.gate), excess.unwrap_or(count));
        let (permits, amounts) =
            (array(&mut permits, null == Some(0)), array(&mut tokens, null == Some(1)));
        let (out, why) =
            (array(&mut verdicts, null == Some(2)), array(&mut reasons, null == Some(3)));
        // SAFETY: each array is NULL or has `claimed` elements, unless that is past the limit.
        let all = unsafe {
            match batch.spends {
                true => haltgate_gate_spend_batch(gate, permits, amounts, claimed, out, why),
                false => haltgate_gate_check_batch(gate, permits, claimed, out, why),
            }
        };
        if excess.is_some() {
            return assert_eq!(all, 0, "allowed a batch past the limit");
        }
        if null == Some(2) {
            verdicts = reasons.iter().map(|it| (*it == HALTGATE_REASON_NONE).into()).collect();
        }
        let is_misuse = gate.is_none() || null == Some(0) || (null == Some(1) && batch.spends);
        assert_eq!(all, u8::from(gate.is_some() && !verdicts.contains(&0)));
        for (((slot, tokens), verdict), reason) in entries().zip(verdicts).zip(reasons) {
            assert!(null == Some(3) || (verdict == 1) == (reason == HALTGATE_REASON_NONE));
            let permit = self.permits[slot.index()].as_ref();
            let is_own = permit.is_some_and(|permit| permit.gate == batch.gate.index());
            assert!(verdict == 0 || (is_own && !is_misuse), "misuse was not denied");
            self.judged(*slot, verdict, if batch.spends { tokens.0 } else { 0 });
        }
    }

    fn judged(&mut self, slot: PermitSlot, verdict: haltgate_verdict, tokens: u64) {
        if verdict != 0 {
            let permit = self.permits[slot.index()].as_ref().expect("allowed NULL");
            let grant = permit.handle.0.ticket().grant_id();
            assert!(verdict == 1 && !permit.has_ended, "allowed a permit that had ended");
            assert!(self.allows(permit.gate, grant), "allowed a stopped grant or gate");
            self.planes[permit.gate].charge(grant, tokens);
        }
    }

    fn describe(&self, slot: GateSlot, capacity: Option<u16>) {
        for call in [haltgate_gate_problem, haltgate_gate_metrics] {
            // SAFETY: the buffer is NULL, or has that capacity.
            copy_out(capacity, |buffer, capacity| unsafe {
                call(self.gate(slot), buffer, capacity)
            });
        }
        let may_be_leased = slot.index() < self.planes.len() && !self.closed[slot.index()];
        assert!(may_be_leased || haltgate_gate_lease_remaining_ms(self.gate(slot)) == 0);
    }

    fn ticket(&self, slot: PermitSlot, capacity: Option<u16>) -> String {
        // SAFETY: the buffer is NULL, or has that capacity.
        copy_out(capacity, |buffer, capacity| unsafe {
            haltgate_permit_ticket(self.permit(slot), buffer, capacity)
        })
    }

    fn keep(
        &mut self,
        slot: PermitSlot,
        gate: GateSlot,
        new: Option<Box<haltgate_permit>>,
        has_ended: bool,
    ) {
        let new = new.map(|handle| Permit { handle, gate: gate.index(), has_ended });
        let old = std::mem::replace(&mut self.permits[slot.index()], new);
        haltgate_permit_free(old.map(|old| old.handle));
    }

    fn allows(&self, gate: usize, grant: u64) -> bool {
        !self.closed[gate] && self.planes.get(gate).is_some_and(|plane| plane.allows(grant))
    }

    fn gate(&self, slot: GateSlot) -> Option<&haltgate_gate> {
        self.gates[slot.index()].as_deref()
    }

    fn permit(&self, slot: PermitSlot) -> Option<&haltgate_permit> {
        self.permits[slot.index()].as_ref().map(|permit| &*permit.handle)
    }
}

fn array<T>(items: &mut [T], is_null: bool) -> *mut T {
    if is_null { ptr::null_mut() } else { items.as_mut_ptr() }
}

/// No code but zero reads as success, whether or not the library knows it.
fn check_reason(reason: haltgate_reason) {
    let texts = [haltgate_reason_name(reason), haltgate_reason_description(reason)];
    // SAFETY: the header promises static text that ends in a NUL.
    let [name, description] = texts.map(|text| unsafe { CStr::from_ptr(text) });
    let is_none =
        [name == c"none", description.is_empty(), haltgate_reason_http_status(reason) == 200];
    assert_eq!(is_none, [reason == HALTGATE_REASON_NONE; 3]);
    assert!(!(haltgate_reason_is_final(reason) && haltgate_reason_is_held(reason)));
}
