//! `libhaltgate`: the gate's C ABI, with a file for each C object.
//!
//! The doc comments here become `include/haltgate.h` (`make header`), which opens with the rules
//! that every call shares. Those are also each `unsafe` export's contract. This crate only
//! translates: it can turn bad input or a panic into a denial, and nothing into an `Allow`.

#![allow(unsafe_code, reason = "this is the boundary with C")]
#![allow(non_camel_case_types, reason = "types have their C names")]
#![allow(clippy::missing_safety_doc, reason = "the header states the rules once")]

#[cfg(panic = "abort")]
compile_error!("a panic must deny, and not abort the host: build with panic = \"unwind\"");

mod admission;
mod batch;
mod boundary;
mod error;
mod gate;
mod options;
#[cfg(test)]
mod panics;
mod permit;
mod reason;
mod signals;
mod wakeups;

pub use admission::*;
pub use batch::*;
pub use boundary::{HALTGATE_FOREVER, HALTGATE_MAX_TEXT_BYTES};
pub use error::*;
pub use gate::*;
pub use options::haltgate_options;
pub use permit::*;
pub use reason::*;
pub use wakeups::*;

/// Changes, with the soname, only when a program built for the last version would break.
pub const HALTGATE_ABI_VERSION: u32 = 1;

/// The `HALTGATE_ABI_VERSION` of the library that was loaded.
#[unsafe(no_mangle)]
pub extern "C" fn haltgate_abi_version() -> u32 {
    HALTGATE_ABI_VERSION
}
