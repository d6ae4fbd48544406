//! Refusals. Each message names the cause and, where there is one, the cure.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub type Result<T, E = Problem> = std::result::Result<T, E>;

/// The body of every answer that is not a success.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ErrorBody {
    pub error: Problem,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, thiserror::Error)]
#[error("{message}")]
pub struct Problem {
    pub code: Code,
    /// The cause and the cure.
    pub message: String,
    /// Present with the code `denied`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub denial: Option<Denial>,
    /// With `outcome_unknown`, for a rotation that came without a key: the one to repeat it under.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub idempotency_key: Option<String>,
}

/// Why an action may not run.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Denial {
    /// Such as `rejected`, `already_claimed` or `revoked`.
    pub reason: String,
    /// Whether waiting, and then asking again under the same call id, may help.
    pub retryable: bool,
}

/// After any of these but `OutcomeUnknown`, nothing was changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Code {
    /// 400
    Invalid,
    /// 400, or 413 for a body
    LimitExceeded,
    /// 401
    Unauthenticated,
    /// 403
    Forbidden,
    /// 404
    NotFound,
    /// 409
    Conflict,
    /// 409: an agent's action may not run. A claim for a changed action has voided its approval.
    Denied,
    /// 412
    VersionMismatch,
    /// 429: too much is under way. Try again shortly.
    Busy,
    /// 503
    Unavailable,
    /// 500: the store failed during the write. Repeat it under the same idempotency key.
    OutcomeUnknown,
}

impl Code {
    pub fn because(self, message: impl Into<String>) -> Problem {
        Problem { code: self, message: message.into(), denial: None, idempotency_key: None }
    }
}

impl Problem {
    /// The same refusal, about that row of a file.
    #[must_use]
    pub fn in_row(self, row: u64) -> Self {
        self.code.because(format!("row {row}: {self}"))
    }
}

/// Returns early with a [`Problem`] of that [`Code`].
#[macro_export]
macro_rules! refuse {
    ($code:ident, $($message:tt)*) => {
        return Err($crate::problem::Code::$code.because(format!($($message)*)))
    };
}
pub use refuse;
