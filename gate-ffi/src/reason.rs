//! Verdicts and reasons, as C sees them. The codes are gate-core's.

use std::ffi::{CString, c_char};
use std::mem::MaybeUninit;

use gate_core::{Reason, Verdict};
use once_cell::race::OnceBox;

use crate::boundary::{guard, put};

/// 1 if a token may be released, and 0 otherwise.
pub type haltgate_verdict = u8;

/// Why a verdict is 0. Codes are never renumbered, and more may be added.
pub type haltgate_reason = u32;

/// The verdict was 1.
pub const HALTGATE_REASON_NONE: haltgate_reason = 0;
pub const HALTGATE_REASON_UNKNOWN_KEY: haltgate_reason = 1;
pub const HALTGATE_REASON_OUT_OF_SCOPE: haltgate_reason = 2;
pub const HALTGATE_REASON_REVOKED: haltgate_reason = 3;
pub const HALTGATE_REASON_COMPLETED: haltgate_reason = 4;
pub const HALTGATE_REASON_EXPIRED: haltgate_reason = 5;
pub const HALTGATE_REASON_EXHAUSTED: haltgate_reason = 6;
pub const HALTGATE_REASON_FORKED: haltgate_reason = 7;
pub const HALTGATE_REASON_CLOSED: haltgate_reason = 8;
pub const HALTGATE_REASON_INTERNAL: haltgate_reason = 9;
pub const HALTGATE_REASON_STALE: haltgate_reason = 32;
pub const HALTGATE_REASON_PAUSED: haltgate_reason = 64;
pub const HALTGATE_REASON_REVIEW_DUE: haltgate_reason = 65;
pub const HALTGATE_REASON_AWAITING_APPROVAL: haltgate_reason = 66;
pub const HALTGATE_REASON_QUARANTINED: haltgate_reason = 67;
pub const HALTGATE_REASON_STOPPING: haltgate_reason = 68;
pub const HALTGATE_REASON_REFILLING: haltgate_reason = 69;
pub const HALTGATE_REASON_SYNCING: haltgate_reason = 70;
pub const HALTGATE_REASON_THROTTLED: haltgate_reason = 71;
pub const HALTGATE_REASON_UNATTENDED: haltgate_reason = 72;

/// The stable name, such as "unknown_key". The text is static and ends in a NUL.
///
/// Here and below, a code that the library does not know is taken for `internal`.
#[unsafe(no_mangle)]
pub extern "C" fn haltgate_reason_name(reason: haltgate_reason) -> *const c_char {
    let name = || match decode(reason) {
        Some(reason) => Some(text_of(reason)?.name.as_c_str()),
        None => Some(c"none"),
    };
    guard(name).flatten().unwrap_or(c"internal").as_ptr()
}

/// One sentence for the person who was refused. The text is static and ends in a NUL.
#[unsafe(no_mangle)]
pub extern "C" fn haltgate_reason_description(reason: haltgate_reason) -> *const c_char {
    let description = || Some(text_of(decode(reason)?)?.description.as_c_str());
    guard(description).flatten().unwrap_or_default().as_ptr()
}

/// Whether the permit will never allow again, so that the request must end.
#[unsafe(no_mangle)]
pub extern "C" fn haltgate_reason_is_final(reason: haltgate_reason) -> bool {
    decode(reason).is_some_and(Reason::is_final)
}

/// Whether the request should be kept, and checked again later. `stale` is neither held nor
/// final: see `haltgate_permit_must_end`.
#[unsafe(no_mangle)]
pub extern "C" fn haltgate_reason_is_held(reason: haltgate_reason) -> bool {
    decode(reason).is_some_and(|reason| Verdict::from(reason).is_held())
}

/// The status with which an HTTP server answers for this reason.
#[unsafe(no_mangle)]
pub extern "C" fn haltgate_reason_http_status(reason: haltgate_reason) -> u16 {
    decode(reason).map_or(200, Reason::http_status)
}

/// The answer to misuse, and to a panic.
pub(crate) const FAILED: Verdict = Verdict::Deny(Reason::Internal);

#[inline]
pub(crate) fn encode(reason: Option<Reason>) -> haltgate_reason {
    reason.map_or(HALTGATE_REASON_NONE, |reason| reason.code().into())
}

/// Splits a verdict into a return value and an out-parameter.
#[inline]
pub(crate) fn split_verdict(
    verdict: Verdict,
    reason: Option<&mut MaybeUninit<haltgate_reason>>,
) -> haltgate_verdict {
    put(reason, encode(verdict.reason()));
    verdict.is_allowed().into()
}

pub(crate) fn decode(code: haltgate_reason) -> Option<Reason> {
    let known = u8::try_from(code).ok().and_then(Reason::from_code);
    (code != HALTGATE_REASON_NONE).then(|| known.unwrap_or(Reason::Internal))
}

/// gate-core's text for one reason, with the NULs that C needs.
struct ReasonText {
    reason: Reason,
    name: CString,
    description: CString,
}

fn text_of(reason: Reason) -> Option<&'static ReasonText> {
    // Not a `OnceLock`, which a forked child could inherit locked.
    static ALL: OnceBox<Vec<ReasonText>> = OnceBox::new();
    let terminated = |text: &str| CString::new(text).unwrap_or_default();
    let of = |&reason: &Reason| ReasonText {
        reason,
        name: terminated(reason.as_str()),
        description: terminated(reason.description()),
    };
    let all = ALL.get_or_init(|| Box::new(Reason::ALL.iter().map(of).collect()));
    all.iter().find(|text| text.reason == reason)
}
