//! What a gate and its control plane must agree on: the messages, their limits, the lease clock
//! and how a key is hashed. It opens no connection, and links no runtime.

mod clock;
mod key;
mod scope;

pub use self::clock::Instant;
pub use self::key::{KeyDigest, MAX_KEY_BYTES, OBSERVER_PREFIX, is_observer_token};
pub use self::scope::common_models;

/// The gRPC method of a gate's stream.
pub const FOLLOW_PATH: &str = "/haltgate.v1.Feed/Follow";
/// The version of the stream's protocol.
pub const VERSION: u32 = 1;
/// The most levels in a tree of grants, the root included.
pub const MAX_DEPTH: usize = 16;
/// The most uncommitted stops that a gate holds for at a time.
pub const MAX_HOLDS: usize = 256;
/// The most models that one account names, and the longest name. The rest counts as unnamed.
pub const MAX_ACCOUNT_MODELS: usize = 32;
pub const MAX_MODEL_BYTES: usize = 256;
/// The most models that are paused at a time.
pub const MAX_PAUSED_MODELS: usize = 32;
/// The most requests that a gate names for one stop, and the longest id that it names one by.
pub const MAX_CUT_REQUESTS: usize = 32;
pub const MAX_REQUEST_ID_BYTES: usize = 128;
/// The most rows in an observer's table of what it would have refused.
pub const MAX_OBSERVATIONS: usize = 128;
/// The only model of a grant whose list and its ancestors' have none in common. No grant can list it.
pub const NO_MODEL: &str = "(no model)";
/// The longest lease that a gate accepts.
pub const MAX_LEASE: std::time::Duration = std::time::Duration::from_secs(60);
/// The largest budget, and the most that one gate holds of it: exact in any JSON reader.
pub const MAX_TOKENS: u64 = (1 << 53) - 1;

/// The bits of [`wire::Grant::restrictions`].
pub mod restriction {
    pub const REVOKED: u32 = 1;
    pub const COMPLETED: u32 = 1 << 1;
    pub const EXPIRED: u32 = 1 << 2;
    pub const QUARANTINED: u32 = 1 << 3;
    pub const PAUSED: u32 = 1 << 4;
    pub const REVIEW_DUE: u32 = 1 << 5;
    pub const AWAITING_APPROVAL: u32 = 1 << 6;
    /// Never sent, since a gate of the first release would refuse it: see [`wire::Grant::unattended`].
    ///
    /// [`wire::Grant::unattended`]: crate::wire::Grant::unattended
    pub const UNATTENDED: u32 = 1 << 7;
}

/// The messages of `haltgate.proto`.
#[allow(unused_qualifications, clippy::all)]
pub mod wire {
    include!(concat!(env!("OUT_DIR"), "/haltgate.v1.rs"));
}
