//! The gate's half of the protocol: messages and time in, messages out, and no I/O.
//!
//! This file has the state and its timers. `stream` takes each message, and hands it to `updates`,
//! `renewal`, `holds`, `deadlines` or `check_ins`. `permits` keeps the accounts, in the order that
//! `agenda` gives, and `failover` chooses the replica to dial.

mod account;
mod agenda;
mod check_ins;
mod deadlines;
mod decode;
mod failover;
mod forecast;
mod grants;
mod holds;
mod identity;
mod impacts;
mod observations;
mod permits;
mod renewal;
mod stream;
mod updates;
mod usage;

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use gate_protocol::Instant;
use gate_protocol::wire::{self, up};

use self::check_ins::CheckIns;
use self::deadlines::Deadlines;
use self::failover::Failover;
pub(crate) use self::failover::Redial;
use self::holds::Holds;
use self::identity::Identity;
pub(crate) use self::identity::random_secret;
use self::permits::Permits;
use self::renewal::Renewal;
use self::stream::Stream;
use crate::config::Config;
use crate::error::LinkError;
use crate::shared::Shared;
use crate::table::SHARDS;

/// A spend may not wake the link, so the link looks this often while a budget is in use.
const METERING_PERIOD: Duration = Duration::from_millis(5);

/// Applies the control plane's stream to one gate. It belongs to that gate's link thread.
///
/// Call `handle_*` as things happen, send what [`poll_message`](Self::poll_message) returns, and
/// end the stream on any error.
#[derive(Debug)]
pub struct GateState {
    shared: Arc<Shared>,
    name: String,
    identity: Identity,
    /// By its token. The gate itself goes on observing until it has synced under a gate's.
    has_observer_token: bool,
    position: Option<wire::Position>,
    renewal: Renewal,
    stream: Option<Stream>,
    failover: Failover,
    permits: Permits,
    holds: Holds,
    deadlines: Deadlines,
    check_ins: CheckIns,
    outbox: VecDeque<up::Kind>,
}

impl GateState {
    /// The state of a gate that knows nothing, and so is stale.
    pub fn new(name: &str) -> io::Result<Self> {
        let shared = Shared::new(Config::DEFAULT_OUTAGE_GRACE, SHARDS)?;
        Ok(Self::from_parts(shared, name, random_secret()?, Instant::now()))
    }

    pub(crate) fn from_parts(shared: Shared, name: &str, secret: [u8; 16], now: Instant) -> Self {
        let shared = Arc::new(shared);
        shared.atomics.lease.set(now);
        Self {
            permits: Permits::new(Arc::clone(&shared)),
            holds: Holds::default(),
            deadlines: Deadlines::default(),
            check_ins: CheckIns::default(),
            shared,
            name: name.to_owned(),
            identity: Identity::new(secret),
            has_observer_token: false,
            position: None,
            renewal: Renewal::new(),
            stream: None,
            failover: Failover::new(1),
            outbox: VecDeque::new(),
        }
    }

    /// For a control plane with that many replicas: the gate leaves a silent one well inside its
    /// lease.
    #[must_use]
    pub fn with_replicas(mut self, replicas: usize) -> Self {
        self.failover = Failover::new(replicas);
        self
    }

    /// For a gate that starts with an observer's token.
    #[must_use]
    pub fn observing(mut self, observes: bool) -> Self {
        self.has_observer_token = observes;
        self.shared.atomics.set_observing(observes);
        self
    }

    /// Does whatever is due. Call at [`poll_timeout`](Self::poll_timeout), or earlier.
    pub fn handle_timeout(&mut self, now: Instant) -> Result<(), LinkError> {
        self.renewal.notice_lapse(&self.shared, now);
        let heartbeat = (self.stream.as_mut().filter(|stream| stream.welcome.is_some()))
            .and_then(|stream| self.renewal.poll_heartbeat(&mut stream.heartbeats, now));
        let heartbeat_due = heartbeat.is_some();
        if let Some(heartbeat) = heartbeat {
            self.outbox.push_back(up::Kind::Heartbeat(heartbeat));
            self.failover.asked(now, self.renewal.lease_length());
        }
        // The turns also let go of permits that have ended, so they go on without heartbeats.
        if heartbeat_due || !self.is_welcomed() {
            self.permits.request_usage_in_turn(now);
        }
        self.permits.maintain(now);
        if self.stream.as_ref().is_some_and(|stream| stream.synced) {
            self.report();
            self.outbox.extend(self.permits.report_observations(now).map(up::Kind::Report));
        }
        let silent_at = self.stream.as_ref().map(|stream| stream.silent_at);
        let is_silent = silent_at.into_iter().chain(self.failover.leave_at()).any(|at| now >= at);
        if is_silent { Err(LinkError::Silent) } else { Ok(()) }
    }

    /// Denies everything, gives back every token, and queues the `Goodbye`.
    pub fn handle_close(&mut self, now: Instant) {
        self.shared.close();
        self.permits.close(now);
        if self.is_welcomed() {
            self.report();
            self.outbox.push_back(up::Kind::Goodbye(wire::Goodbye {}));
        }
    }

    /// The next message to send.
    pub fn poll_message(&mut self) -> Option<wire::Up> {
        self.outbox.pop_front().map(|kind| wire::Up { kind: Some(kind) })
    }

    /// When [`handle_timeout`](Self::handle_timeout) is next due.
    pub fn poll_timeout(&self, now: Instant) -> Instant {
        let period =
            if self.permits.is_metering() { METERING_PERIOD } else { self.renewal.lease_length() };
        let stream = self.stream.as_ref();
        [
            self.renewal.is_leased().then(|| self.shared.atomics.lease.until()),
            stream.map(|stream| stream.silent_at),
            self.failover.leave_at(),
            stream.filter(|stream| stream.welcome.is_some()).map(|it| it.heartbeats.due_at()),
        ]
        .into_iter()
        .flatten()
        .fold(now + period, Instant::min)
    }

    pub(crate) fn shared(&self) -> &Arc<Shared> {
        &self.shared
    }

    fn is_welcomed(&self) -> bool {
        self.stream.as_ref().is_some_and(|stream| stream.welcome.is_some())
    }

    fn report(&mut self) {
        self.outbox.extend(self.permits.reports().into_iter().map(up::Kind::Report));
    }
}
