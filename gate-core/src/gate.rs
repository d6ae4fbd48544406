//! The library's instance in one process: admission, batches, and its life cycle.

use std::borrow::Borrow;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use event_listener::Listener;
use gate_protocol::{Instant, KeyDigest, MAX_KEY_BYTES};

use crate::config::Config;
use crate::error::{ConnectError, LinkError};
use crate::gate_state::{GateState, random_secret};
use crate::link::Link;
use crate::metrics::Metrics;
use crate::permit::Permit;
use crate::protocol::is_observer_token;
use crate::shared::Shared;
use crate::status::Status;
use crate::table::SHARDS;
use crate::ticket::Ticket;
use crate::token_path::Cell;
use crate::verdict::{Denied, Reason, Verdict};
use crate::wakeups::Wakeups;

/// How many permits of a batch are tested with one branch.
const CHUNK: usize = 16;
const OBSERVERS_WAIT: Duration = Duration::from_secs(2);

/// A copy of the grants and a lease on it, kept fresh by a thread of its own.
///
/// Clones share one gate. Dropping the last one closes it, and its permits then deny.
#[derive(Clone, Debug)]
pub struct Gate {
    shared: Arc<Shared>,
    link: Option<Arc<Link>>,
}

impl Gate {
    /// Starts a gate, and blocks until it has its first lease. Needs no async runtime.
    ///
    /// An [observer](Self::is_observing) waits two seconds at most, and starts without a lease too.
    pub fn connect(config: Config) -> Result<Self, ConnectError> {
        let (began, gate) = (Instant::now(), Self::start(config.clone())?);
        let observes = gate.is_observing();
        let deadline =
            began + if observes { config.timeout.min(OBSERVERS_WAIT) } else { config.timeout };
        loop {
            let changed = gate.shared.changed.listen();
            let Status { lease_remaining, problem, .. } = gate.status();
            let left = deadline.since(Instant::now());
            match problem {
                _ if !lease_remaining.is_zero() => return Ok(gate),
                _ if observes && (problem.is_some() || left.is_zero()) => return Ok(gate),
                Some(problem) if problem.is_fatal() => {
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
        let shared = Shared::new(config.outage_grace, SHARDS)?;
        let state = GateState::from_parts(shared, &config.name, secret, Instant::now())
            .observing(is_observer_token(&config.token));
        let shared = Arc::clone(state.shared());
        Ok(Self { shared, link: Some(Arc::new(Link::spawn(&config, state)?)) })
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

    /// [`admit_ignoring_scope`](Self::admit_ignoring_scope), for a server that lets requests wait:
    /// a held grant gets a permit too, whose checks hold. Run nothing until one allows.
    pub fn admit_or_hold(&self, key: impl AsRef<[u8]>) -> Result<Permit, Denied> {
        let refuses = |verdict: Verdict| !verdict.is_held();
        self.counting_refusals(self.try_admit(Instant::now(), Some(key.as_ref()), None, refuses))
    }

    /// [`admit_or_hold`](Self::admit_or_hold), for a request that presents several keys. Some clients
    /// send a placeholder beside their own, so those that no grant has are ignored. Two grants' keys
    /// are `unknown_key`, since a proxy and the gate could each trust another.
    pub fn admit_one_of(&self, keys: &[impl AsRef<[u8]>]) -> Result<Permit, Denied> {
        let is_candidate = |key: &&[u8]| keys.len() == 1 || self.find_key(key).is_some();
        let mut known =
            keys.iter().map(AsRef::as_ref).filter(|key| !key.is_empty()).filter(is_candidate);
        match known.next().filter(|key| known.all(|other| other == *key)) {
            Some(key) => self.admit_or_hold(key),
            None => self.counting_refusals(self.try_admit(Instant::now(), None, None, |_| true)),
        }
    }

    /// A permit for a request that another process of this engine admitted. Any refusal shows in
    /// its checks; it holds, as `syncing`, while this gate is behind the ticket.
    pub fn attach(&self, ticket: Ticket, model: &str) -> Permit {
        self.attach_for(ticket, Some(model))
    }

    /// [`attach`](Self::attach), where the model was tested at admission. Any model's pause holds it.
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

    /// Whether its token has the role `observer`, so that it refuses nothing and only counts what it
    /// would have refused. That ends, for good, once its token's file holds a gate's token.
    pub fn is_observing(&self) -> bool {
        self.shared.atomics.observes()
    }

    /// A secret that all gates of one control plane share, whatever their tokens, for signing what
    /// passes between them through a client. `None` until it has reached one.
    pub fn fleet_secret(&self) -> Option<&[u8]> {
        self.shared.fleet_secret.get().map(Vec::as_slice)
    }

    /// The lease, the revision, and what is wrong with the link, if anything.
    pub fn status(&self) -> Status {
        self.status_at(Instant::now())
    }

    /// The gate's status and counters, as of now. `to_string` gives Prometheus's text format.
    pub fn metrics(&self) -> Metrics {
        self.shared.counters.read(self.status())
    }

    /// A descriptor that wakes one event loop when a verdict may have changed.
    pub fn wakeups(&self) -> io::Result<Wakeups> {
        Wakeups::new(&self.shared)
    }

    /// Denies everything, then returns unspent tokens and tells the control plane, so that stops
    /// no longer wait for this gate. Blocks for two seconds at most.
    pub fn close(&self) {
        match &self.link {
            Some(link) => link.close(),
            None => self.shared.close(),
        }
    }

    pub(crate) fn unlinked(shared: Arc<Shared>) -> Self {
        Self { shared, link: None }
    }

    pub(crate) fn issued(&self, permit: &Permit) -> bool {
        permit.belongs_to(&self.shared)
    }

    pub(crate) fn status_at(&self, now: Instant) -> Status {
        let until = self.shared.atomics.lease.until();
        let usable = now < until && !self.has_ended();
        Status {
            lease_remaining: if usable { until.since(now) } else { Duration::ZERO },
            stale_for: (now >= until).then(|| now.since(until)),
            grace_remaining: self.shared.grace_remaining(now),
            revision: self.shared.applied.get().1,
            is_observing: self.is_observing(),
            is_closed: self.shared.atomics.shutdown_reason() == Some(Reason::Closed),
            problem: self.shared.problem.load().as_deref().cloned(),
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
        self.counting_refusals(self.try_admit(now, Some(key), model, |_| true))
    }

    fn counting_refusals(&self, admitted: Result<Permit, Reason>) -> Result<Permit, Denied> {
        admitted
            .inspect_err(|reason| self.shared.counters.count_refusal(*reason))
            .map_err(Denied::from)
    }

    fn has_ended(&self) -> bool {
        self.shared.is_forked() || self.shared.atomics.shutdown_reason().is_some()
    }

    fn find_key(&self, key: &[u8]) -> Option<(Arc<Cell>, u32)> {
        (key.len() <= MAX_KEY_BYTES).then(|| self.shared.keys.get(&KeyDigest::of(key)))?
    }

    /// `refuses` says which verdicts, other than `Allow`, end the admission.
    fn try_admit(
        &self,
        now: Instant,
        key: Option<&[u8]>,
        model: Option<&str>,
        refuses: fn(Verdict) -> bool,
    ) -> Result<Permit, Reason> {
        let shared = &self.shared;
        let find = || key.and_then(|key| self.find_key(key));
        let view = shared.atomics.view(now, |view| view);
        let of_gate = shared.is_forked().then_some(Reason::Forked).or(view.gate_refusal());
        let found = match of_gate {
            // A stale observer still counts usage, under the grants that it last knew.
            Some(Reason::Stale) if view.observes() => find().ok_or(Reason::Stale),
            Some(reason) => Err(reason),
            None => find().ok_or(Reason::UnknownKey),
        };
        let (cell, generation) = match found {
            Err(reason) if view.observes() && reason != Reason::Closed => {
                return Ok(self.observed_without_grant(reason, model));
            }
            found => found?,
        };
        let (history, revision) = shared.applied.get();
        let ticket = Ticket { grant: cell.id, generation, history, revision };
        let permit = Permit::new(shared, ticket, Some(Ok(cell)), model);
        let verdict = permit.check_at(now);
        if let Some(reason) = verdict.reason().filter(|_| refuses(verdict)) {
            return Err(reason);
        }
        permit.register();
        Ok(permit)
    }

    fn observed_without_grant(&self, reason: Reason, model: Option<&str>) -> Permit {
        let permit =
            Permit::new(&self.shared, Ticket::OF_NO_GRANT, Some(Err(Reason::UnknownKey)), model);
        permit.note_objection(reason);
        if !self.has_ended() {
            permit.register();
        }
        permit
    }

    fn attach_for(&self, ticket: Ticket, model: Option<&str>) -> Permit {
        if self.has_ended() {
            return Permit::new(&self.shared, ticket, None, model);
        }
        let binding = self.shared.resolve(&ticket, model);
        let refusal = binding.as_ref().and_then(|it| it.as_ref().err().copied());
        let permit = Permit::new(&self.shared, ticket, binding, model);
        // The gate that admitted it has counted an unknown key.
        refusal.filter(|_| ticket != Ticket::OF_NO_GRANT).inspect(|it| permit.note_objection(*it));
        if model.is_none() {
            permit.run_any_model();
        }
        permit.register();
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
        let shared = &self.shared;
        if shared.is_forked() && !self.is_observing() {
            verdicts.fill(Verdict::Deny(Reason::Forked));
            return false;
        }
        let check = |permit: &P, view| match permit.borrow() {
            permit if permit.belongs_to(shared) => permit.check_with_view(view),
            _ => Verdict::Deny(Reason::Internal),
        };
        shared.atomics.check_batch::<CHUNK, P>(
            now,
            permits,
            verdicts,
            |p| p.borrow().atomics(),
            check,
        )
    }
}

#[cold]
fn deny_all(verdicts: &mut [Verdict]) -> bool {
    verdicts.fill(Verdict::Deny(Reason::Internal));
    false
}
