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
mod config;
mod error;
mod fork;
mod gate;
mod gate_state;
mod link;
mod link_waker;
mod metrics;
mod permit;
mod permit_state;
mod refusal;
#[cfg(feature = "server")]
pub mod server;
mod shared;
mod simulated;
mod status;
mod table;
mod ticket;
mod token_path;
mod verdict;
mod wakeups;

pub use config::{Config, Tls};
pub use error::{ConnectError, LinkError};
pub use gate::Gate;
pub use metrics::Metrics;
pub use permit::Permit;
pub use status::Status;
pub use ticket::{InvalidTicket, Ticket};
pub use verdict::{Denied, Reason, Verdict};
pub use wakeups::Wakeups;

/// The protocol, and the parts of the gate that tests drive by hand. Engines need none of it.
#[doc(hidden)]
pub mod protocol {
    pub use gate_protocol::*;

    pub use crate::gate_state::GateState;
    pub use crate::link::follow;
    pub use crate::simulated::GateAt;
    pub use crate::token_path::Restrictions;
}

/// The atomics of the token path. `tests/loom.rs` compiles the same code over loom's.
mod sync {
    pub(crate) use std::sync::atomic::AtomicU64;
}
