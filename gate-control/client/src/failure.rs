//! Why one attempt failed, and what that proves.

use model::api::{Code, Problem};

use super::tls::is_handshake_failure;

pub(super) enum Failure {
    Refused(Problem),
    /// `delivered` is false only when the control plane cannot have acted on the request.
    Link {
        error: ureq::Error,
        delivered: bool,
    },
    /// An answer that the API never gives, perhaps from a proxy.
    Foreign {
        status: u16,
    },
    /// The replica stopped being ready before it had answered.
    Abandoned,
    /// The write is committed, but the replica had to stop waiting for the gates.
    CutShort,
}

impl Failure {
    pub(super) fn cause(&self) -> String {
        match self {
            Self::Refused(problem) => problem.message.clone(),
            Self::Link { error: ureq::Error::Io(error), .. } => error.to_string(),
            Self::Link { error: ureq::Error::Protocol(_), .. } => {
                "the answer is not HTTP; if the port serves TLS, the URL must be https".to_owned()
            }
            Self::Link { error, .. } => error.to_string(),
            Self::Foreign { status } => format!("HTTP {status}, with a body that is not the API's"),
            Self::Abandoned | Self::CutShort => {
                "a replica is silent, stopping or cut off from its store".to_owned()
            }
        }
    }

    pub(super) fn may_have_committed(&self) -> bool {
        match self {
            Self::Refused(problem) => problem.code == Code::OutcomeUnknown,
            Self::Link { delivered, .. } => *delivered,
            Self::Foreign { status } => !(300..500).contains(status),
            Self::Abandoned | Self::CutShort => true,
        }
    }

    /// Whether this proves that an earlier attempt at the same replica failed too. Only the
    /// ledger's own refusals do, since it looks the idempotency key up first. A write can revoke
    /// the token that sent it.
    pub(super) fn settles_doubt(&self) -> bool {
        use Code::{Conflict, Denied, Invalid, LimitExceeded, NotFound, VersionMismatch};
        matches!(
            self,
            Self::Refused(Problem {
                code: Conflict | Denied | Invalid | LimitExceeded | NotFound | VersionMismatch,
                ..
            })
        )
    }

    /// Whether it is about the request, so that every replica would say the same.
    pub(super) fn is_final(&self) -> bool {
        use Code::{Busy, OutcomeUnknown, Unavailable};
        matches!(self, Self::Refused(problem) if !matches!(problem.code, Busy | OutcomeUnknown | Unavailable))
    }

    /// Whether the same replica may do better shortly.
    pub(super) fn is_worth_retrying(&self, is_replicated: bool) -> bool {
        match self {
            // It has used up the caller's time already.
            Self::Link { error: ureq::Error::Timeout(_), .. } => false,
            Self::Link { error, .. } => !is_handshake_failure(error),
            // Replicas are all unavailable during an election, and a lone server for longer.
            Self::Refused(problem) => is_replicated || problem.code != Code::Unavailable,
            Self::Foreign { status } => *status >= 500,
            Self::Abandoned | Self::CutShort => true,
        }
    }
}
