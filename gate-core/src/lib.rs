//! The Haltgate gate: what an inference engine links to check every token.
//!
//! ```no_run
//! use gate_core::{Config, Gate};
//! # fn next_token() -> Option<&'static str> { None }
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let key = "hg_…";
//! let gate = Gate::connect(Config::from_env()?)?;
//! let permit = gate.admit(key, "smollm2")?;
//! while let Some(token) = next_token() {
//!     let mut verdict = permit.spend(1);
//!     while !verdict.is_allowed() && !permit.must_end(verdict) {
//!         permit.wait(std::time::Duration::from_millis(100));
//!         verdict = permit.spend(1);
//!     }
//!     verdict.into_result()?;
//!     print!("{token}");
//! }
//! # Ok(()) }
//! ```
//!
//! No check that begins after a stop has returned allows that grant, and a gate that has lost its
//! control plane for one lease denies everything.

mod applied;
mod cache;
mod clock;
mod config;
mod error;
mod fork;
mod gate;
mod key;
mod link;
mod metrics;
mod permit;
mod refusal;
mod replica;
#[cfg(feature = "server")]
pub mod server;
mod table;
mod ticket;
mod token_path;
mod verdict;
mod wakeups;

pub use config::{Config, Tls};
pub use error::{ConnectError, LinkError};
pub use gate::{Gate, Status};
pub use metrics::Metrics;
pub use permit::Permit;
pub use ticket::{InvalidTicket, Ticket};
pub use verdict::{Denied, Reason, Verdict};
pub use wakeups::Wakeups;

/// What the control plane and tests share with the gate. Engines need none of it.
#[doc(hidden)]
pub mod protocol {
    pub use crate::clock::Instant;
    pub use crate::key::{KeyDigest, MAX_KEY_BYTES};
    pub use crate::replica::{GateAt, Redial, Replica};
    pub use crate::token_path::Restrictions;

    /// The version of the stream's protocol.
    pub const VERSION: u32 = 1;
    /// The most levels in a tree of grants, the root included.
    pub const MAX_DEPTH: usize = 16;
    /// The most uncommitted stops that a gate holds for at a time.
    pub const MAX_HOLDS: usize = 256;
    /// The longest lease that a gate accepts.
    pub const MAX_LEASE: std::time::Duration = std::time::Duration::from_secs(60);
    /// The largest budget, and the most that one gate holds of it: exact in any JSON reader.
    pub const MAX_TOKENS: u64 = (1 << 53) - 1;

    /// The messages of `proto/haltgate.proto`.
    #[allow(unused_qualifications, clippy::all)]
    pub mod wire {
        tonic::include_proto!("haltgate.v1");
    }
}

/// The atomics of the token path. `tests/loom.rs` compiles the same code over loom's.
mod sync {
    pub(crate) use std::sync::atomic::AtomicU64;
}
