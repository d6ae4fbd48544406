//! Why a call that makes a handle returned NULL. The caller owns the memory, so none is freed.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use gate_core::ConnectError;

use crate::boundary::{guard, put};

/// What kind of failure an error is. Codes are never renumbered, and more may be added.
pub type haltgate_error_code = u32;

/// The call succeeded.
pub const HALTGATE_ERROR_NONE: haltgate_error_code = 0;
/// An argument, an option or an environment variable is wrong.
pub const HALTGATE_ERROR_CONFIG: haltgate_error_code = 1;
/// The control plane answered, and will not serve this gate.
pub const HALTGATE_ERROR_REFUSED: haltgate_error_code = 2;
/// There was no lease in time.
pub const HALTGATE_ERROR_TIMED_OUT: haltgate_error_code = 3;
/// The system refused a thread, a socket or random bytes.
pub const HALTGATE_ERROR_SYSTEM: haltgate_error_code = 4;
/// The library failed.
pub const HALTGATE_ERROR_INTERNAL: haltgate_error_code = 5;

pub const HALTGATE_ERROR_MESSAGE_SIZE: usize = 508;

/// Why a call returned NULL. Its layout never changes.
#[derive(Debug)]
#[repr(C)]
pub struct haltgate_error {
    pub code: haltgate_error_code,
    /// UTF-8 that ends in a NUL. It never holds a key or a token.
    pub message: [c_char; HALTGATE_ERROR_MESSAGE_SIZE],
}

impl haltgate_error {
    fn new(code: haltgate_error_code, text: &str) -> Self {
        let mut message = [0; HALTGATE_ERROR_MESSAGE_SIZE];
        let fitting = text.floor_char_boundary(HALTGATE_ERROR_MESSAGE_SIZE - 1);
        for (place, byte) in message.iter_mut().zip(text.bytes().take(fitting)) {
            *place = c_char::from_ne_bytes([byte]);
        }
        Self { code, message }
    }

    fn describing(error: &ConnectError) -> Self {
        let code = match error {
            ConnectError::Config(_) => HALTGATE_ERROR_CONFIG,
            ConnectError::Refused(_) => HALTGATE_ERROR_REFUSED,
            ConnectError::TimedOut { .. } => HALTGATE_ERROR_TIMED_OUT,
            ConnectError::System(_) => HALTGATE_ERROR_SYSTEM,
            _ => HALTGATE_ERROR_INTERNAL,
        };
        Self::new(code, &error.to_string())
    }
}

/// Makes a handle, or says in `error` why not.
pub(crate) fn create<T>(
    error: Option<&mut MaybeUninit<haltgate_error>>,
    make: impl FnOnce() -> Result<T, ConnectError>,
) -> Option<Box<T>> {
    let (handle, outcome) = guard(|| match make() {
        Ok(handle) => (Some(Box::new(handle)), haltgate_error::new(HALTGATE_ERROR_NONE, "")),
        Err(cause) => (None, haltgate_error::describing(&cause)),
    })
    .unwrap_or_else(|| (None, haltgate_error::new(HALTGATE_ERROR_INTERNAL, "the gate panicked")));
    put(error, outcome);
    handle
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_message_is_cut_between_characters() {
        let error = haltgate_error::new(HALTGATE_ERROR_CONFIG, &"é".repeat(1000));
        let bytes = error.message.map(|byte| byte.to_ne_bytes()[0]);
        let text = std::ffi::CStr::from_bytes_until_nul(&bytes).unwrap().to_str();
        assert_eq!(text, Ok("é".repeat(253).as_str()));
    }
}
