//! The library's instance in one process: admission, batches, and its life cycle.

use std::borrow::Borrow;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use event_listener::Listener;

use crate::cache::Cache;
use crate::clock::Instant;
use crate::config::Config;
use crate::error::{ConnectError, LinkError};
use crate::key::{KeyDigest, MAX_KEY_BYTES};
use crate::link::Link;
use crate::metrics::Metrics;
use crate::permit::Permit;
use crate::replica::{Replica, random_secret};
use crate::table::SHARDS;
use crate::ticket::Ticket;
use crate::verdict::{Denied, Reason, Verdict};
use crate::wakeups::Wakeups;

/// How many permits of a batch are tested with one branch.
const RUN: usize = 16;

/// A replica of the grants and a lease on it, kept fresh by a thread of its own.
///
/// Clones share one gate. Dropping the last one closes it, and its permits then deny.
#[derive(Clone, Debug)]
pub struct Gate {
    cache: Arc<Cache>,
    link: Option<Arc<Link>>,
}

/// How a gate is doing, for health checks and logs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Status {
    /// Zero when the gate is stale or closed.
    pub lease_remaining: Duration,
    /// How long ago the lease ran out, if it has.
    pub stale_for: Option<Duration>,
    /// While stale, what is left of [`Config::outage_grace`]. At zero, end running requests.
    pub grace_remaining: Option<Duration>,
    /// The last revision applied.
    pub revision: u64,
    /// Why the stream last ended, until a lease is granted again.
    pub problem: Option<LinkError>,
}

impl Gate {
    /// Starts a gate, and blocks until it has its first lease. Needs no async runtime.
    pub fn connect(config: Config) -> Result<Self, ConnectError> {
        let deadline = Instant::now() + config.timeout;
        let gate = Self::start(config.clone())?;
        loop {
            let changed = gate.cache.changed.listen();
            let Status { lease_remaining, problem, .. } = gate.status();
            let left = deadline.since(Instant::now());
            match problem {
                _ if !lease_remaining.is_zero() => return Ok(gate),
                Some(problem) if problem.is_lasting() => {
                    return Err(ConnectError::Refused(problem));
                }
                _ if left.is_zero() => {
                    let Config { url, timeout, .. } = config;
                    let cause = problem.unwrap_or(LinkError::Silent);
                    return Err(ConnectError::TimedOut { url, timeout, cause });
                }
                _ => _ = changed.wait_timeout(left),
            }
        }
    }

    /// Starts a gate without waiting. It is stale until it has synced.
    pub fn start(config: Config) -> Result<Self, ConnectError> {
        Self::start_as(config, random_secret()?)
    }

    /// [`start`](Self::start) with a given identity, for testing what cloned processes do.
    #[doc(hidden)]
    pub fn start_as(config: Config, secret: [u8; 16]) -> Result<Self, ConnectError> {
        let cache = Cache::new(config.outage_grace, SHARDS)?;
        let replica = Replica::around(cache, &config.name, secret, Instant::now());
        let cache = Arc::clone(replica.cache());
        Ok(Self { cache, link: Some(Arc::new(Link::spawn(&config, replica)?)) })
    }

    /// Admits a request that presents `key` to run `model`. Takes no lock.
    ///
    /// A held grant is refused, as retryable. Budgets are not consulted: spend the prompt next.
    pub fn admit(&self, key: impl AsRef<[u8]>, model: &str) -> Result<Permit, Denied> {
        self.admit_at(Instant::now(), key.as_ref(), Some(model))
    }

    /// Admits without testing the model, for a front end that does not know it yet. Whatever runs
    /// the model must then [`attach`](Self::attach) with its name.
    pub fn admit_ignoring_scope(&self, key: impl AsRef<[u8]>) -> Result<Permit, Denied> {
        self.admit_at(Instant::now(), key.as_ref(), None)
    }

    /// A permit for a request that another process of this engine admitted. Any refusal shows in
    /// its checks; it holds, as `syncing`, while this gate is behind the ticket.
    pub fn attach(&self, ticket: Ticket, model: &str) -> Permit {
        self.attach_for(ticket, Some(model))
    }

    /// [`attach`](Self::attach), where the model was tested at admission.
    pub fn attach_ignoring_scope(&self, ticket: Ticket) -> Permit {
        self.attach_for(ticket, None)
    }

    /// Checks a whole step with one clock read, and returns whether every permit is allowed.
    ///
    /// Another gate's permit is denied as `internal`; so are all, if the lengths differ.
    pub fn check_batch<P: Borrow<Permit>>(&self, permits: &[P], verdicts: &mut [Verdict]) -> bool {
        self.check_batch_at(Instant::now(), permits, verdicts)
    }

    /// [`Permit::spend`] for a whole step, in order, under the rules of
    /// [`check_batch`](Self::check_batch). An amount of zero only checks, so a permit that sits a
    /// step out keeps its place in the queue for a refill.
    pub fn spend_batch<P: Borrow<Permit>>(
        &self,
        permits: &[P],
        tokens: &[u64],
        verdicts: &mut [Verdict],
    ) -> bool {
        self.spend_batch_at(Instant::now(), permits, tokens, verdicts)
    }

    /// The lease, the revision, and what is wrong with the link, if anything.
    pub fn status(&self) -> Status {
        self.status_at(Instant::now())
    }

    /// The gate's status and counters, as of now. `to_string` gives Prometheus's text format.
    pub fn metrics(&self) -> Metrics {
        self.cache.counters.read(self.status())
    }

    /// A descriptor that wakes one event loop when a verdict may have changed.
    pub fn wakeups(&self) -> io::Result<Wakeups> {
        Wakeups::new(&self.cache)
    }

    /// Denies everything, then returns unspent tokens and tells the control plane, so that stops
    /// no longer wait for this gate. Blocks for two seconds at most.
    pub fn close(&self) {
        match &self.link {
            Some(link) => link.close(),
            None => self.cache.close(),
        }
    }

    pub(crate) fn unlinked(cache: Arc<Cache>) -> Self {
        Self { cache, link: None }
    }

    pub(crate) fn issued(&self, permit: &Permit) -> bool {
        permit.belongs_to(&self.cache)
    }

    pub(crate) fn status_at(&self, now: Instant) -> Status {
        let until = self.cache.authority.lease.until();
        let usable = now < until && !self.has_ended();
        Status {
            lease_remaining: if usable { until.since(now) } else { Duration::ZERO },
            stale_for: (now >= until).then(|| now.since(until)),
            grace_remaining: self.cache.grace_remaining(now),
            revision: self.cache.applied.get().1,
            problem: self.cache.problem.load().as_deref().cloned(),
        }
    }

    #[inline]
    pub(crate) fn spend_batch_at<P: Borrow<Permit>>(
        &self,
        now: Instant,
        permits: &[P],
        tokens: &[u64],
        verdicts: &mut [Verdict],
    ) -> bool {
        if tokens.len() != permits.len() {
            return deny_all(verdicts);
        }
        let mut all_allowed = self.check_batch_at(now, permits, verdicts);
        for ((permit, &tokens), verdict) in permits.iter().zip(tokens).zip(verdicts) {
            if verdict.is_allowed() && tokens > 0 {
                *verdict = permit.borrow().charge(tokens, now);
                all_allowed &= verdict.is_allowed();
            }
        }
        all_allowed
    }

    pub(crate) fn admit_at(
        &self,
        now: Instant,
        key: &[u8],
        model: Option<&str>,
    ) -> Result<Permit, Denied> {
        let count = |denied: &Denied| self.cache.counters.count_refusal(denied.reason());
        self.judge_key(now, key, model).inspect_err(count)
    }

    fn has_ended(&self) -> bool {
        self.cache.is_forked() || self.cache.authority.ending().is_some()
    }

    fn judge_key(&self, now: Instant, key: &[u8], model: Option<&str>) -> Result<Permit, Denied> {
        let cache = &self.cache;
        if cache.is_forked() {
            return Err(Denied(Reason::Forked));
        }
        if let Some(reason) = cache.authority.view(now, |view| view.outage()) {
            return Err(Denied(reason));
        }
        let found = (key.len() <= MAX_KEY_BYTES).then(|| cache.keys.get(&KeyDigest::of(key)));
        let (cell, generation) = found.flatten().ok_or(Denied(Reason::UnknownKey))?;
        let in_scope = model.is_none_or(|model| cell.covers(model));
        let (history, revision) = cache.applied.get();
        let ticket = Ticket { grant: cell.id, generation, history, revision };
        let permit = Permit::new(cache, ticket, Some(Ok(cell)));
        let verdict = permit.check_at(now);
        if !in_scope && !verdict.is_final() {
            return Err(Denied(Reason::OutOfScope));
        }
        verdict.into_result()?;
        permit.announce(None);
        Ok(permit)
    }

    fn attach_for(&self, ticket: Ticket, model: Option<&str>) -> Permit {
        if self.has_ended() {
            return Permit::new(&self.cache, ticket, None);
        }
        let permit = Permit::new(&self.cache, ticket, self.cache.resolve(&ticket, model));
        permit.announce(model);
        permit
    }

    #[inline]
    fn check_batch_at<P: Borrow<Permit>>(
        &self,
        now: Instant,
        permits: &[P],
        verdicts: &mut [Verdict],
    ) -> bool {
        if verdicts.len() != permits.len() {
            return deny_all(verdicts);
        }
        let cache = &self.cache;
        if cache.is_forked() {
            verdicts.fill(Verdict::Deny(Reason::Forked));
            return false;
        }
        let check = |permit: &P, view| match permit.borrow() {
            permit if permit.belongs_to(cache) => permit.check_in(view),
            _ => Verdict::Deny(Reason::Internal),
        };
        cache.authority.check_batch::<RUN, P>(now, permits, verdicts, |p| p.borrow().pass(), check)
    }
}

#[cold]
fn deny_all(verdicts: &mut [Verdict]) -> bool {
    verdicts.fill(Verdict::Deny(Reason::Internal));
    false
}
