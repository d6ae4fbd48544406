//! Shorthand for refusals. Each message names the cause and, where there is one, the cure.

use crate::api::types::{Code, Problem};

pub(crate) type Result<T, E = Problem> = std::result::Result<T, E>;

impl Code {
    pub(crate) fn because(self, message: impl Into<String>) -> Problem {
        Problem { code: self, message: message.into(), denial: None, idempotency_key: None }
    }
}

/// Returns early with a [`Problem`] of that [`Code`].
macro_rules! refuse {
    ($code:ident, $($message:tt)*) => {
        return Err($crate::api::types::Code::$code.because(format!($($message)*)))
    };
}
pub(crate) use refuse;
