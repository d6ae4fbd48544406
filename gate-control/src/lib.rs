//! The Haltgate control plane, its client, and the `haltgate` command.

pub mod api;
#[doc(hidden)]
pub mod bench;
#[doc(hidden)]
pub mod chaos;
#[doc(hidden)]
pub mod cli;
pub mod client;
mod console;
mod driver;
#[doc(hidden)]
pub mod import;
mod json;
mod ledger;
#[doc(hidden)]
pub mod limits;
mod loopback;
mod plane;
mod policy;
mod problem;
mod secret;
pub mod server;
mod store;
mod text_file;
mod webhooks;
mod when;

#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub use driver::fuzzing;
