//! Everything that runs once per token. Nothing here takes a lock, allocates or does I/O.
//!
//! Each word has one writer, the replica, except where its own comment says otherwise.

mod allowance;
mod batch;
mod cell;
mod check;
mod lease;

pub(crate) use allowance::{Balance, Claim};
pub(crate) use cell::Cell;
pub use cell::Restrictions;
pub(crate) use check::{Authority, Pass, View};
