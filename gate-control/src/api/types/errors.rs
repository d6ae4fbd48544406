//! Refusals.

use serde::{Deserialize, Serialize};

/// The body of every answer that is not a success.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ErrorBody {
    pub error: Problem,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Problem {
    pub code: Code,
    /// The cause and the cure.
    pub message: String,
}

/// After any of these but `OutcomeUnknown`, nothing was changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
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
    /// 412
    VersionMismatch,
    /// 429: too much is under way. Try again shortly.
    Busy,
    /// 503
    Unavailable,
    /// 500: the store failed during the write. Repeat it under the same idempotency key.
    OutcomeUnknown,
}
