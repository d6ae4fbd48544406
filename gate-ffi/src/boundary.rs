//! What every export does at the edge: catch panics, read the caller's bytes, and write text back.

use std::ffi::c_char;
use std::mem::{self, MaybeUninit};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;
use std::{ptr, slice};

/// The longest key, model, ticket or option. A longer one is refused without being read.
pub const HALTGATE_MAX_TEXT_BYTES: usize = 4096;

/// A time that never runs out.
pub const HALTGATE_FOREVER: u64 = u64::MAX;

/// Runs `body`, and gives `None` if it panics. Unwinding out of an export would abort the host.
#[inline]
pub(crate) fn guard<T>(body: impl FnOnce() -> T) -> Option<T> {
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        #[cfg(test)]
        crate::panics::maybe_panic();
        body()
    }));
    // Dropping the payload could panic again.
    outcome.map_err(mem::forget).ok()
}

/// Writes an out-parameter, unless the caller passed NULL.
#[inline]
pub(crate) fn put<T>(out: Option<&mut MaybeUninit<T>>, value: T) {
    if let Some(out) = out {
        out.write(value);
    }
}

/// The caller's bytes, or `None` for NULL or a length past the limit.
///
/// # Safety
/// Otherwise `data` must point to `length` bytes that do not change during `'a`.
pub(crate) unsafe fn bytes<'a>(data: *const c_char, length: usize) -> Option<&'a [u8]> {
    let usable = !data.is_null() && length <= HALTGATE_MAX_TEXT_BYTES;
    // SAFETY: the pointer is not NULL, the length is small, and the caller promises the rest.
    usable.then(|| unsafe { slice::from_raw_parts(data.cast(), length) })
}

/// [`bytes`] that must also be UTF-8.
///
/// # Safety
/// As for [`bytes`].
pub(crate) unsafe fn text<'a>(data: *const c_char, length: usize) -> Option<&'a str> {
    // SAFETY: the caller's promise is passed on.
    str::from_utf8(unsafe { bytes(data, length) }?).ok()
}

/// Writes what `produce` gives and a NUL, if both fit, and returns its length. Never a part of it:
/// the start of a ticket can be another ticket.
///
/// # Safety
/// `buffer` must be NULL, or have room for `capacity` bytes.
pub(crate) unsafe fn copy_out(
    buffer: *mut c_char,
    capacity: usize,
    produce: impl FnOnce() -> Option<String>,
) -> usize {
    // No object is that large, so it is a negative number that was converted.
    let capacity = if buffer.is_null() || capacity.cast_signed() < 0 { 0 } else { capacity };
    let text = guard(produce).flatten().unwrap_or_default();
    let written = if text.len() < capacity { text.len() } else { 0 };
    if capacity > 0 {
        // SAFETY: `written` is less than the capacity, and `text` is ours, so they do not overlap.
        unsafe {
            ptr::copy_nonoverlapping(text.as_ptr(), buffer.cast(), written);
            buffer.add(written).write(0);
        }
    }
    text.len()
}

/// Rounds up, so that zero means that no time is left.
pub(crate) fn whole_ms(duration: Duration) -> u64 {
    duration.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(HALTGATE_FOREVER)
}
