//! The one thread that owns the plane and the store, and the queues that lead to it.
//!
//! Heartbeats are answered on this thread, after its own append or read of the head. So a stalled
//! store means silence, and a failed one ends every stream until it can be written again.
//!
//! It runs over any [`Host`] and any store, so the simulation drives the code that the network does.
//! It knows nothing of HTTP or gRPC, nor of how an answer looks.

mod deferred_stops;
mod directory;
mod driver;
mod early_holds;
mod handle;
mod host;
mod jobs;
mod queues;
mod step;
mod step_loop;
mod traffic;
mod view;

pub use self::directory::Directory;
pub use self::driver::Driver;
pub use self::early_holds::EarlyHolds;
pub use self::handle::{Handle, Relay};
pub use self::host::{CompletedStop, Host, Inbox, Input, Progress, read_clocks};
pub use self::jobs::{Committed, Job, PendingWrite, unavailable};
pub use self::step_loop::Settings;
pub use self::traffic::Traffic;
pub use self::view::{Fleet, Trail, View};
