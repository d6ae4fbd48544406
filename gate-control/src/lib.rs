//! The Haltgate control plane, its client, and the `haltgate` command.
//!
//! ```no_run
//! use gate_control::api::types::{Action, ActionRequest};
//! use gate_control::client::Client;
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let client = Client::new(&gate_core::Config::from_env()?)?;
//! let receipt = client.act("team/agent-7", Action::Revoke, &ActionRequest::default())?;
//! assert!(receipt.complete);
//! # Ok(()) }
//! ```

#[doc(hidden)]
pub mod cli;

pub use client;
pub use server;

/// The JSON API under `/v1`.
pub mod api {
    pub use model::api as types;
}
