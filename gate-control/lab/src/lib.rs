//! Experiments on a real control plane and real gates: `haltgate chaos`, `bench` and `verify`.
//!
//! It reaches them only as a user could, through processes, files, the API and gate-core.

pub mod bench;
pub mod chaos;
pub mod sqlite;
pub mod tree;
pub mod verify;
