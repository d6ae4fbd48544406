//! A C caller's memory. Each buffer is an allocation of its exact size, so that AddressSanitizer
//! sees a step past it, and each output starts out saying "allow".

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;
use std::ptr;

use arbitrary::Arbitrary;
use gate_ffi::*;

use crate::{Number, Rarely};

/// A pointer and a length: the right text, unless it is flawed.
pub type Text = Rarely<Flaw>;

#[derive(Arbitrary, Debug)]
pub enum Flaw {
    Null(Number),
    /// A length past the limit, which must be refused unread.
    Overlong(Number),
    Cut(u8),
    Other(Vec<u8>),
}

pub struct Bytes {
    data: Option<Box<[u8]>>,
    pub length: usize,
}

impl Bytes {
    pub fn new(right: &str, text: &Text) -> Self {
        let whole = |bytes: &[u8]| Self { data: Some(bytes.into()), length: bytes.len() };
        match &text.0 {
            None => whole(right.as_bytes()),
            Some(Flaw::Null(length)) => Self { data: None, length: length.0 as usize },
            Some(Flaw::Overlong(more)) => {
                let length = (HALTGATE_MAX_TEXT_BYTES + 1).saturating_add(more.0 as usize);
                Self { length, ..whole(right.as_bytes()) }
            }
            Some(Flaw::Cut(at)) => whole(&right.as_bytes()[..right.len().min((*at).into())]),
            Some(Flaw::Other(bytes)) => whole(bytes),
        }
    }

    pub fn pointer(&self) -> *const c_char {
        self.data.as_ref().map_or(ptr::null(), |data| data.as_ptr().cast())
    }

    pub fn is(&self, text: &str) -> bool {
        self.length == text.len() && self.data.as_deref() == Some(text.as_bytes())
    }
}

/// Makes a call that has a `reason`, which must agree with whether it `allows`.
pub fn with_reason<T>(
    call: impl FnOnce(Option<&mut MaybeUninit<haltgate_reason>>) -> T,
    allows: impl FnOnce(&T) -> bool,
) -> (T, haltgate_reason) {
    let mut reason = Box::new(MaybeUninit::new(HALTGATE_REASON_NONE));
    let outcome = call(Some(&mut reason));
    // SAFETY: it was initialised above.
    let reason = unsafe { *reason.assume_init() };
    assert_eq!(allows(&outcome), reason == HALTGATE_REASON_NONE, "the reason is {reason}");
    (outcome, reason)
}

/// Makes a call that returns a handle or an error. Gives the error's message too.
pub fn with_error<T>(
    call: impl FnOnce(Option<&mut MaybeUninit<haltgate_error>>) -> Option<T>,
) -> (Option<T>, String) {
    let message = [1; HALTGATE_ERROR_MESSAGE_SIZE];
    let mut error = Box::new(MaybeUninit::new(haltgate_error { code: 0, message }));
    let handle = call(Some(&mut error));
    // SAFETY: it was initialised above.
    let error = unsafe { error.assume_init() };
    assert_eq!(handle.is_some(), error.code == HALTGATE_ERROR_NONE);
    (handle, terminated(&error.message.map(|byte| byte.to_ne_bytes()[0])).to_owned())
}

/// Makes a call that copies text out, into a buffer of that size or NULL.
pub fn copy_out(capacity: Option<u16>, call: impl FnOnce(*mut c_char, usize) -> usize) -> String {
    let Some(capacity) = capacity.map(usize::from) else {
        call(ptr::null_mut(), HALTGATE_TICKET_SIZE);
        return String::new();
    };
    let mut buffer = vec![1_u8; capacity].into_boxed_slice();
    let length = call(buffer.as_mut_ptr().cast(), capacity);
    let text = if capacity > 0 { terminated(&buffer) } else { "" };
    assert_eq!(text.len(), if length < capacity { length } else { 0 }, "copied out a part");
    text.to_owned()
}

fn terminated(bytes: &[u8]) -> &str {
    CStr::from_bytes_until_nul(bytes).expect("a NUL").to_str().expect("UTF-8")
}
