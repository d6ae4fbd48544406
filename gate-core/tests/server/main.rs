//! The layer and the stream adapter, polled by hand against a scripted control plane.

mod layer;
mod probes;
mod socket;
mod stream;
#[path = "../support/mod.rs"]
mod support;
mod waiting;
