//! The gate's half of the protocol: messages and time in, messages out, and no I/O.
//!
//! The lease is renewed in one place, and only behind every change that its answer names.

mod account;
mod at;
mod failover;
mod grants;
mod holds;
mod identity;
mod permits;
mod update;

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

pub use self::at::GateAt;
use self::failover::Failover;
pub use self::failover::Redial;
use self::holds::Holds;
use self::identity::Identity;
pub(crate) use self::identity::random_secret;
use self::permits::Permits;
use self::update::{Conclusion, Part, Record};
use crate::cache::Cache;
use crate::clock::Instant;
use crate::config::Config;
use crate::error::LinkError;
use crate::gate::Gate;
use crate::protocol::wire::{self, down, up};
use crate::protocol::{MAX_LEASE, VERSION};
use crate::table::SHARDS;

const HEARTBEATS_PER_LEASE: u32 = 5;
/// An answer to an older heartbeat than these would grant a lease that has already run out.
const REMEMBERED_HEARTBEATS: usize = 2 * HEARTBEATS_PER_LEASE as usize;
/// The least silence that ends a stream when there is no lease to save. A whole fleet may be coming
/// back, and if each gate left the queue before its turn, none would ever be served.
const STALE_SILENCE: Duration = Duration::from_secs(2);
/// The least silence that ends a stream, since with a short lease reconnecting would only add load.
const MIN_SILENCE: Duration = Duration::from_millis(500);
/// A spend may not wake the link, so the link looks this often while a budget is in use.
const METERING_PERIOD: Duration = Duration::from_millis(5);

/// Applies the control plane's stream to one gate.
///
/// Call `handle_*` as things happen, send what [`poll_message`](Self::poll_message) returns, and
/// end the stream on any error.
#[derive(Debug)]
pub struct Replica {
    cache: Arc<Cache>,
    name: String,
    identity: Identity,
    position: Option<wire::Position>,
    lease: Duration,
    leased: bool,
    /// The end of the lease that was just replaced, which may have passed before its renewal landed.
    replaced_lease: Option<Instant>,
    next_nonce: u64,
    stream: Option<Stream>,
    failover: Failover,
    permits: Permits,
    holds: Holds,
    outbox: VecDeque<up::Kind>,
}

/// What lasts only as long as one connection.
#[derive(Debug, Default)]
struct Stream {
    welcome: Option<wire::Welcome>,
    silent_at: Instant,
    heartbeat_at: Instant,
    /// Nonces, and when each was sent.
    heartbeats: VecDeque<(u64, Instant)>,
    updates: u64,
    /// The earlier parts of an unfinished update.
    records: Vec<Record>,
    /// Whether a whole update has arrived, which brings the recalls that fell due while away.
    synced: bool,
    /// Whether any part of the unfinished update has stopped something.
    has_stops: bool,
}

impl Stream {
    /// Whether it is in the middle of something that any lease must wait behind.
    fn is_catching_up(&self) -> bool {
        !self.synced || !self.records.is_empty()
    }
}

impl Replica {
    /// A replica that knows nothing, so its gate is stale.
    pub fn new(name: &str) -> io::Result<Self> {
        let cache = Cache::new(Config::DEFAULT_OUTAGE_GRACE, SHARDS)?;
        Ok(Self::around(cache, name, random_secret()?, Instant::now()))
    }

    pub(crate) fn around(cache: Cache, name: &str, secret: [u8; 16], now: Instant) -> Self {
        let cache = Arc::new(cache);
        cache.authority.lease.set(now);
        Self {
            permits: Permits::new(Arc::clone(&cache)),
            holds: Holds::default(),
            cache,
            name: name.to_owned(),
            identity: Identity::new(secret),
            position: None,
            lease: MIN_SILENCE,
            leased: false,
            replaced_lease: None,
            next_nonce: 0,
            stream: None,
            failover: Failover::among(1),
            outbox: VecDeque::new(),
        }
    }

    /// For a control plane with that many servers: it leaves a silent one well inside its lease.
    #[must_use]
    pub fn among(mut self, servers: usize) -> Self {
        self.failover = Failover::among(servers);
        self
    }

    /// The gate that this replica feeds.
    pub fn gate(&self) -> Gate {
        Gate::unlinked(Arc::clone(&self.cache))
    }

    /// A new stream is open.
    pub fn handle_connected(&mut self, now: Instant) {
        self.stream = Some(Stream { silent_at: now + STALE_SILENCE, ..Stream::default() });
        self.note_progress(now);
        self.outbox = VecDeque::from([up::Kind::Hello(wire::Hello {
            protocol: VERSION,
            secret: self.identity.secret(),
            stream: self.identity.next_stream(),
            name: self.name.clone(),
            position: self.position.clone(),
            holds: self.holds.operations(),
        })]);
    }

    /// The stream has ended. The lease runs on, and is not renewed.
    pub fn handle_disconnected(&mut self, cause: LinkError) {
        self.stream = None;
        self.outbox.clear();
        if cause == LinkError::Cloned {
            self.identity.replace(self.cache.authority.lease.until());
        }
        if let Some(problem) = self.failover.ended(cause) {
            self.cache.set_problem(problem);
        }
    }

    /// What to do once a stream has ended.
    pub fn poll_redial(&self) -> Redial {
        self.failover.redial(self.lease, self.leased)
    }

    /// Applies one message. After an error, nothing more is accepted from this stream.
    pub fn handle_message(&mut self, message: wire::Down, now: Instant) -> Result<(), LinkError> {
        let mut stream = self.stream.take().ok_or(LinkError::Protocol("the stream has ended"))?;
        let was_catching_up = stream.is_catching_up();
        match (message.kind, stream.welcome) {
            (Some(down::Kind::Welcome(welcome)), None) => self.welcome(&mut stream, welcome)?,
            (Some(down::Kind::Update(update)), Some(welcome)) => {
                self.update(&mut stream, &welcome, update.try_into()?, now)?;
            }
            (Some(down::Kind::Lease(lease)), Some(_)) => self.renew(&mut stream, lease, now)?,
            (Some(down::Kind::Hold(hold)), Some(_)) => self.holds.begin(&self.cache, hold),
            (Some(_), _) => return Err(LinkError::Protocol("a message out of order")),
            (None, _) => return Err(LinkError::Protocol("an unknown message")),
        }
        stream.silent_at =
            now + self.lease.max(if self.leased { MIN_SILENCE } else { STALE_SILENCE });
        if was_catching_up || stream.is_catching_up() {
            self.note_progress(now);
        }
        self.stream = Some(stream);
        Ok(())
    }

    /// Does whatever is due. Call at [`poll_timeout`](Self::poll_timeout), or earlier.
    pub fn handle_timeout(&mut self, now: Instant) -> Result<(), LinkError> {
        if self.leased && now >= self.cache.authority.lease.until() {
            // Only a courtesy to those who wait: checks read the clock themselves.
            self.leased = false;
            self.cache.counters.count_lapse();
            self.cache.wake_waiters();
        }
        if self.replaced_lease.take().is_some_and(|until| now >= until) {
            self.cache.wake_waiters();
        }
        let mut heartbeat_due = false;
        if let Some(stream) = self.stream.as_mut().filter(|stream| stream.welcome.is_some())
            && now >= stream.heartbeat_at
        {
            heartbeat_due = true;
            self.next_nonce += 1;
            stream.heartbeat_at = now + self.lease / HEARTBEATS_PER_LEASE;
            if stream.heartbeats.len() == REMEMBERED_HEARTBEATS {
                stream.heartbeats.pop_front();
            }
            stream.heartbeats.push_back((self.next_nonce, now));
            self.outbox.push_back(up::Kind::Heartbeat(wire::Heartbeat { nonce: self.next_nonce }));
        }
        let synced = self.stream.as_ref().is_some_and(|stream| stream.synced);
        self.permits.tend(now, heartbeat_due || !synced);
        if synced {
            self.report(heartbeat_due);
        }
        match &self.stream {
            Some(stream) if now >= stream.silent_at => Err(LinkError::Silent),
            Some(_) if self.failover.leave_at().is_some_and(|at| now >= at) => {
                Err(LinkError::Silent)
            }
            _ => Ok(()),
        }
    }

    /// Denies everything, gives back every token, and queues the farewell.
    pub fn handle_close(&mut self, now: Instant) {
        self.cache.close();
        self.permits.close(now);
        if self.stream.as_ref().is_some_and(|stream| stream.welcome.is_some()) {
            self.report(true);
            self.outbox.push_back(up::Kind::Goodbye(wire::Goodbye {}));
        }
    }

    /// The next message to send.
    pub fn poll_message(&mut self) -> Option<wire::Up> {
        self.outbox.pop_front().map(|kind| wire::Up { kind: Some(kind) })
    }

    /// When [`handle_timeout`](Self::handle_timeout) is next due.
    pub fn poll_timeout(&self, now: Instant) -> Instant {
        let period = if self.permits.is_metering() { METERING_PERIOD } else { self.lease };
        let stream = self.stream.as_ref();
        [
            self.leased.then(|| self.cache.authority.lease.until()),
            stream.map(|stream| stream.silent_at),
            self.failover.leave_at(),
            stream.filter(|stream| stream.welcome.is_some()).map(|stream| stream.heartbeat_at),
        ]
        .into_iter()
        .flatten()
        .fold(now + period, Instant::min)
    }

    pub(crate) fn cache(&self) -> &Arc<Cache> {
        &self.cache
    }

    fn note_progress(&mut self, now: Instant) {
        let left = self.cache.authority.lease.until().since(now);
        self.failover.progressed(now, self.lease, left);
    }

    fn welcome(&mut self, stream: &mut Stream, welcome: wire::Welcome) -> Result<(), LinkError> {
        if welcome.protocol != VERSION {
            return Err(LinkError::Protocol("another protocol version"));
        }
        if let Some(own) = &self.position
            && (own.origin != welcome.origin || own.history > welcome.history)
        {
            return Err(LinkError::Protocol("a history that does not extend this gate's"));
        }
        self.lease = lease_length(welcome.lease_ms)?;
        if welcome.known {
            self.permits.report_again();
        } else {
            self.permits.count_from_zero();
        }
        stream.welcome = Some(welcome);
        Ok(())
    }

    fn update(
        &mut self,
        stream: &mut Stream,
        welcome: &wire::Welcome,
        part: Part,
        now: Instant,
    ) -> Result<(), LinkError> {
        // In a restored history this gate's revisions mean nothing, so it starts again from none.
        let own = self.position.as_ref().filter(|own| own.history == welcome.history);
        let revision = own.map_or(0, |own| own.revision);
        let from_scratch = own.is_none() || (welcome.starts_over && !stream.synced);
        if part.sequence != stream.updates || part.from != if from_scratch { 0 } else { revision } {
            return Err(LinkError::Protocol("a gap in the updates"));
        }
        stream.updates += 1;

        let mut stops = grants::restrict(&self.cache, &part.records);
        if part.conclusion.as_ref().is_some_and(|end| end.fleet_paused) {
            stops.fleet = !self.cache.authority.fleet_paused();
            self.cache.authority.set_fleet_paused(true);
        }
        if !stops.is_empty() {
            stream.has_stops = true;
            self.cache.wake_waiters();
            let fleet_stopped_at = part.conclusion.as_ref().map_or(0, |end| end.fleet_stopped_at);
            self.permits.count_cuts(&stops, fleet_stopped_at, now);
        }
        stream.records.extend(part.records);

        let mut confirmed = revision;
        if let Some(end) = part.conclusion {
            let to = &end.position;
            if (to.origin, to.history) != (welcome.origin, welcome.history)
                || to.revision < revision
            {
                return Err(LinkError::Protocol("an update that leads backwards"));
            }
            confirmed = to.revision;
            self.conclude(std::mem::take(&mut stream.records), end, from_scratch, now)?;
            // Ahead of the confirmation, since the control plane takes silence to mean no cuts.
            self.report(std::mem::take(&mut stream.has_stops) || !stream.synced);
            stream.synced = true;
        }
        self.outbox.push_back(up::Kind::Confirm(wire::Confirm { revision: confirmed }));
        Ok(())
    }

    /// Applies all of an update that is not a restriction.
    fn conclude(
        &mut self,
        records: Vec<Record>,
        end: Conclusion,
        from_scratch: bool,
        now: Instant,
    ) -> Result<(), LinkError> {
        let changed =
            !records.is_empty() || self.cache.authority.fleet_paused() != end.fleet_paused;
        // Budgets restrict too, so they tighten before anything loosens.
        self.permits.set_metering(&records, now);
        self.permits.apply_slices(&end.slices, now)?;
        let edits = grants::apply(&self.cache, records, from_scratch)?;
        self.cache.authority.set_fleet_paused(end.fleet_paused);
        edits.publish(&self.cache, &end.position);
        self.position = Some(end.position);
        let released = self.holds.settle(&self.cache, &end.settled);
        self.permits.tend(now, changed || released);
        if changed || released {
            self.cache.wake_waiters();
        }
        Ok(())
    }

    fn renew(
        &mut self,
        stream: &mut Stream,
        lease: wire::Lease,
        now: Instant,
    ) -> Result<(), LinkError> {
        let applied = self.position.as_ref().map(|position| position.revision);
        if !stream.synced || applied != Some(lease.revision) {
            return Err(LinkError::Protocol(
                "a lease on a revision that this gate has not applied",
            ));
        }
        if lease.nonce > self.next_nonce {
            return Err(LinkError::Protocol("an answer to a heartbeat that was never sent"));
        }
        self.lease = lease_length(lease.lease_ms)?;
        // A shorter lease could run out before the heartbeat that was planned under the longer one.
        stream.heartbeat_at = stream.heartbeat_at.min(now + self.lease / HEARTBEATS_PER_LEASE);
        if let Some(&(_, sent)) = stream.heartbeats.iter().find(|(nonce, _)| *nonce == lease.nonce)
        {
            let replaced = self.cache.authority.lease.until();
            let was_stale = now >= replaced;
            if was_stale && self.leased {
                // This thread was starved or frozen, so no timer saw the lease end.
                self.cache.counters.count_lapse();
            }
            self.cache.counters.set_lag(now.since(sent));
            self.replaced_lease = (!was_stale).then_some(replaced);
            // Counting from the sending means that a delayed answer extends nothing.
            let until = sent + self.lease;
            self.cache.authority.lease.set(until);
            self.cache.clear_problem();
            if was_stale || !self.leased || now >= until {
                self.cache.wake_waiters();
            }
            self.leased = now < until;
            if self.leased {
                self.failover.renewed();
                self.note_progress(now);
            }
        }
        Ok(())
    }

    fn report(&mut self, usage_too: bool) {
        self.outbox.extend(self.permits.reports(usage_too).into_iter().map(up::Kind::Report));
    }
}

fn lease_length(millis: u64) -> Result<Duration, LinkError> {
    Some(Duration::from_millis(millis))
        .filter(|lease| !lease.is_zero() && *lease <= MAX_LEASE)
        .ok_or(LinkError::Protocol("a lease of impossible length"))
}
