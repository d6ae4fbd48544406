//! The Haltgate control plane, its client, and the `haltgate` command.

pub mod api;
pub mod bench;
pub mod chaos;
pub mod cli;
pub mod client;
mod console;
mod driver;
pub mod import;
mod ledger;
pub mod limits;
mod plane;
mod policy;
mod problem;
mod secret;
pub mod server;
mod store;
mod text_file;
mod webhooks;
pub mod when;

#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub use driver::fuzzing;
