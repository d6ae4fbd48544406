//! What the control plane knows and decides: the [`ledger`] that the log describes, and the
//! [`plane`], which is the control side of the protocol with gates.
//!
//! Neither does I/O or reads a clock, and neither knows how it is stored or served.

pub mod ledger;
pub mod plane;
