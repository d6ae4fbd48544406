//! Checks a whole step without allocating: gate-core's verdicts pass through the stack.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::slice;

use gate_core::Verdict;

use crate::boundary::guard;
use crate::gate::haltgate_gate;
use crate::permit::{close_after_panic, haltgate_permit};
use crate::reason::{FAILED, HALTGATE_REASON_INTERNAL, encode, haltgate_reason, haltgate_verdict};

/// A larger count can only be a mistake, so the call returns 0 and touches no array.
pub const HALTGATE_MAX_BATCH: usize = 16777216;

/// How many permits share a clock read.
const CHUNK: usize = 256;

/// Checks `count` permits, and returns 1 if all are allowed. Takes no lock, allocates nothing, does
/// no I/O, and reads the clock once for each 256 permits.
///
/// Fills `verdicts` and `reasons`, either of which may be NULL. An entry that is NULL, or another
/// gate's permit, is denied as `internal`, and the rest are unaffected. No two arrays may overlap.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn haltgate_gate_check_batch(
    gate: Option<&haltgate_gate>,
    permits: *const *const haltgate_permit,
    count: usize,
    verdicts: *mut haltgate_verdict,
    reasons: *mut haltgate_reason,
) -> haltgate_verdict {
    // SAFETY: the header's rules for pointers bind the caller.
    let batch = unsafe { Batch::denied(permits, count, verdicts, reasons) };
    let (Some(gate), Some(batch)) = (gate, batch) else { return 0 };
    batch.decide(|_, permits, verdicts| gate.0.check_batch(permits, verdicts))
}

/// `haltgate_gate_check_batch`, charging `tokens[i]` to each permit that it allows, in order. Those
/// are charged even when the call returns 0, so act on `verdicts`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn haltgate_gate_spend_batch(
    gate: Option<&haltgate_gate>,
    permits: *const *const haltgate_permit,
    tokens: *const u64,
    count: usize,
    verdicts: *mut haltgate_verdict,
    reasons: *mut haltgate_reason,
) -> haltgate_verdict {
    // SAFETY: the header's rules for pointers bind the caller.
    let (batch, tokens) =
        unsafe { (Batch::denied(permits, count, verdicts, reasons), input(tokens, count)) };
    let (Some(gate), Some(batch), Some(tokens)) = (gate, batch, tokens) else { return 0 };
    batch.decide(|chunk, permits, verdicts| gate.0.spend_batch(permits, &tokens[chunk], verdicts))
}

/// The caller's arrays. An output that was NULL is empty.
struct Batch<'a> {
    permits: &'a [Option<&'a haltgate_permit>],
    verdicts: &'a mut [MaybeUninit<haltgate_verdict>],
    reasons: &'a mut [MaybeUninit<haltgate_reason>],
}

impl Batch<'_> {
    /// Writes a denial to every output, even if there turn out to be no permits.
    ///
    /// # Safety
    /// Each array must be NULL or have `count` elements, and each permit must be NULL or live.
    #[inline]
    unsafe fn denied(
        permits: *const *const haltgate_permit,
        count: usize,
        verdicts: *mut haltgate_verdict,
        reasons: *mut haltgate_reason,
    ) -> Option<Self> {
        // SAFETY: the caller's promise is passed on. `Option<&T>` is laid out as a pointer.
        let (permits, verdicts, reasons) = unsafe {
            (input(permits.cast(), count), output(verdicts, count), output(reasons, count))
        };
        verdicts.fill(MaybeUninit::new(0));
        reasons.fill(MaybeUninit::new(HALTGATE_REASON_INTERNAL));
        Some(Self { permits: permits?, verdicts, reasons })
    }

    /// Calls `check` on each chunk of permits, with its place in the batch.
    #[inline]
    fn decide(
        mut self,
        check: impl Fn(Range<usize>, &[&haltgate_permit], &mut [Verdict]) -> bool,
    ) -> haltgate_verdict {
        let mut buffer = [FAILED; CHUNK];
        let (mut next, mut all_allowed) = (0, true);
        while next < self.permits.len() {
            let permits = leading_chunk(&self.permits[next..]);
            let (chunk, verdicts) = (next..next + permits.len(), &mut buffer[..permits.len()]);
            if permits.is_empty() {
                (next, all_allowed) = (next + 1, false);
                continue;
            }
            let allowed = guard(|| check(chunk.clone(), permits, verdicts)).unwrap_or_else(|| {
                for (permit, out) in permits.iter().zip(&mut *verdicts) {
                    *out = close_after_panic(permit);
                }
                false
            });
            if allowed {
                self.write(chunk.start, verdicts.iter().map(|_| Verdict::Allow));
            } else {
                self.write(chunk.start, verdicts.iter().copied());
            }
            (next, all_allowed) = (chunk.end, all_allowed && allowed);
        }
        all_allowed.into()
    }

    /// Generic, so that a chunk that is all allowed compiles to two fills.
    #[inline]
    fn write(&mut self, start: usize, verdicts: impl Iterator<Item = Verdict> + Clone) {
        let outputs = self.verdicts.get_mut(start..).unwrap_or_default();
        for (out, verdict) in outputs.iter_mut().zip(verdicts.clone()) {
            out.write(verdict.is_allowed().into());
        }
        let outputs = self.reasons.get_mut(start..).unwrap_or_default();
        for (out, verdict) in outputs.iter_mut().zip(verdicts) {
            out.write(encode(verdict.reason()));
        }
    }
}

/// The permits before the first NULL, and no more than a chunk.
#[inline]
fn leading_chunk<'a>(entries: &'a [Option<&'a haltgate_permit>]) -> &'a [&'a haltgate_permit] {
    let entries = &entries[..entries.len().min(CHUNK)];
    // A scan that cannot stop early is vectorised, and most chunks have no NULL.
    let length = match entries.iter().fold(true, |full, entry| full & entry.is_some()) {
        true => entries.len(),
        false => entries.iter().take_while(|entry| entry.is_some()).count(),
    };
    // SAFETY: that many entries are `Some`, and `Some(&T)` is laid out as `&T`.
    unsafe { slice::from_raw_parts(entries.as_ptr().cast(), length) }
}

/// An empty array may be NULL, as an empty `std::vector`'s is.
///
/// # Safety
/// `array` must be NULL, or hold `count` elements that do not change during `'a`.
#[inline]
unsafe fn input<'a, T>(array: *const T, count: usize) -> Option<&'a [T]> {
    match count {
        0 => Some(&[]),
        _ if array.is_null() || count > HALTGATE_MAX_BATCH => None,
        // SAFETY: the pointer is not NULL, the count is small, and the caller promises the rest.
        _ => Some(unsafe { slice::from_raw_parts(array, count) }),
    }
}

/// # Safety
/// `array` must be NULL, or have room for `count` elements that nothing else uses during `'a`.
#[inline]
unsafe fn output<'a, T>(array: *mut T, count: usize) -> &'a mut [MaybeUninit<T>] {
    if array.is_null() || count > HALTGATE_MAX_BATCH {
        return &mut [];
    }
    // SAFETY: the pointer is not NULL, the count is small, and the caller promises the rest.
    unsafe { slice::from_raw_parts_mut(array.cast(), count) }
}
