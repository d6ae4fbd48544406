//! The gate's side of the protocol, driven with wire messages: no network, and no sleeps.

mod budgets;
mod deadlines;
mod ending;
mod failover;
mod forecasts;
mod holds;
mod impacts;
mod lease;
mod limits;
mod observing;
mod permits;
mod scope;
mod simulated;
mod stream;
#[path = "../support/mod.rs"]
mod support;
mod usage;
mod verdicts;
mod waiting;
