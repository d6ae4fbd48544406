//! Everything that runs once per token. Nothing here takes a lock, allocates or does I/O.
//!
//! Each atomic has one writer, the link's thread, except where its own comment says otherwise.

mod attention;
mod balance;
mod batch;
mod cell;
mod check;
mod lease;
mod models;

pub(crate) use attention::{Attention, FlagKey};
pub(crate) use balance::{Balance, RefillRequest};
pub(crate) use cell::Cell;
pub use cell::Restrictions;
pub(crate) use check::{GateAtomics, GateView, PermitAtomics};
pub(crate) use models::PausedModels;
