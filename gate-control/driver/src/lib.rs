//! The one thread that owns the plane and the store, and the queues that lead to it.
//!
//! A lone control plane's heartbeats are answered beside it, by [`Renewals`]. A replica's are answered
//! on it, after a read of the head. A failed store ends every stream until it can be written again.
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
mod relay;
mod renewals;
mod step;
mod step_loop;
mod traffic;
mod view;

pub use self::directory::Directory;
pub use self::driver::Driver;
pub use self::early_holds::{EarlyHolds, PeerLink};
pub use self::handle::Handle;
pub use self::host::{CompletedStop, Host, Inbox, Input, Progress, read_clocks};
pub use self::jobs::{Committed, Job, PendingWrite, unavailable};
pub use self::relay::Relay;
pub use self::renewals::{LONGEST_STALL, Renewals};
pub use self::step_loop::Settings;
pub use self::traffic::{Outgoing, Traffic};
pub use self::view::{Fleet, View};
