//! Why a gate could not start, or has no lease. No message holds a key or a token.

use std::io;
use std::time::Duration;

/// Why [`Gate::connect`](crate::Gate::connect) failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ConnectError {
    /// The caller's settings are wrong.
    #[error("{0}")]
    Config(String),
    /// The control plane answered, and will not serve this gate.
    #[error(transparent)]
    Refused(LinkError),
    /// There was no lease in time.
    #[error("no lease from {url} within {timeout:?}: {cause}")]
    TimedOut { url: String, timeout: Duration, cause: LinkError },
    /// The system refused a thread, a socket or random bytes.
    #[error("cannot start the gate: {0}")]
    System(#[from] io::Error),
}

/// Why the stream to the control plane last ended.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum LinkError {
    #[error(
        "cannot reach the control plane ({0}); check the URL, and that `haltgate serve` is running"
    )]
    Unreachable(String),
    #[error("the control plane is silent; check the URL, the network and the control plane's log")]
    Silent,
    #[error("the control plane refused the token: {0}")]
    Unauthorized(String),
    #[error("the control plane refused this gate: {0}")]
    Incompatible(String),
    #[error("the control plane broke the protocol ({0}); check that it is no newer than this gate")]
    Protocol(&'static str),
    #[error("a copy of this process has the same identity, so this gate takes a new one")]
    Cloned,
    #[error("the gate's link thread failed, so it denies everything; connect a new gate")]
    Failed,
}

impl LinkError {
    /// Whether dialling again cannot help, so that `connect` gives up at once.
    pub(crate) fn is_fatal(&self) -> bool {
        matches!(self, Self::Unauthorized(_) | Self::Incompatible(_) | Self::Failed)
    }
}
