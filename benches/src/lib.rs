//! What the benchmarks share: one table, in which each figure stands beside its floor or peer.

mod figure;
mod report;

pub use figure::Figure;
pub use report::{Report, Row, Target};
