//! How a call fails. No message holds a key or a token.

use model::api::{Code, Problem};

/// After any of these but `OutcomeUnknown`, nothing was changed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The caller's settings or arguments are wrong, so nothing was sent.
    #[error("{0}")]
    Config(String),
    /// The request was turned down.
    #[error(transparent)]
    Refused(#[from] Problem),
    /// A read got no usable answer, or a write certainly did not arrive.
    #[error("cannot reach the control plane at {url} ({cause}); {cure}")]
    Unreachable { url: String, cause: String, cure: &'static str },
    /// A write may have been committed. Repeating it under this key is safe.
    #[error(
        "the change may or may not have been made ({cause}); \
         repeat it with the idempotency key {idempotency_key}"
    )]
    OutcomeUnknown { idempotency_key: String, cause: String },
}

impl Error {
    /// The code of a refusal.
    pub fn code(&self) -> Option<Code> {
        match self {
            Self::Refused(problem) => Some(problem.code),
            _ => None,
        }
    }
}

pub(super) fn invalid(message: &str) -> Error {
    Error::Config(message.to_owned())
}
