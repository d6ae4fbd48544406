//! The control plane's half of the protocol: commands, gates' messages and time in; entries,
//! messages and receipts out. It does no I/O.
//!
//! A driver repeats one step: the gates' messages, [`Plane::begin_attempt`], the writes,
//! [`Plane::prepare`], a durable append of that commit, [`Plane::committed`], and then the `poll_*`
//! calls. The ledger runs ahead of the store only inside a step, and nothing leaves the plane until
//! the store has caught up. If the append fails, the plane is thrown away and rebuilt from the store.

mod buckets;
mod bulk;
mod check_ins;
mod feed;
mod frame;
mod holds;
mod import;
mod leases;
mod lending;
mod loans;
mod meters;
mod observations;
mod peers;
mod receipts;
mod renewal;
mod roster;
mod session;
mod sharing;
mod spending;
mod status;
mod tombstones;
mod usage;
mod waits;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use gate_protocol::{Instant, wire};
use jiff::Timestamp;
use ledger::{
    Change, Commit, Decision, Digest, Entry, Event, EvictedGrant, GateId, GrantId, Ledger, Reading,
    Request,
};
use model::problem::{Result, refuse};
use model::time::millis;

use self::buckets::Buckets;
use self::bulk::Pace;
use self::check_ins::CheckIns;
pub use self::feed::FeedLimits;
pub use self::frame::Frame;
pub use self::import::IMPORT_STEP;
use self::import::Importer;
use self::lending::Lending;
use self::meters::Meters;
pub use self::observations::Observation;
pub use self::peers::Notice;
use self::peers::Peers;
pub use self::receipts::{CutRequest, ReceiptRecord, merge_impact};
pub use self::renewal::{LeaseTerms, Renewable};
use self::roster::TrackedGate;
use self::session::Session;
pub use self::session::{Dismissal, ResumeCheck, SessionId};
use self::sharing::BeforeAttempt;
pub use self::spending::RecentSpending;
pub use self::status::{GateHealth, GateStatus};
use self::tombstones::Tombstones;
use self::usage::UnpostedUsage;
pub use self::waits::WaitId;
use self::waits::{Settled, Wait};

/// Housekeeping runs at least this often.
pub const TICK: Duration = Duration::from_millis(100);
/// How often to look whether the store has caught up.
const STORE_POLL: Duration = Duration::from_millis(5);

/// Leases, fences and rates use `clock`. Expiries, reviews, periods and the audit trail use `wall`.
#[derive(Clone, Copy, Debug)]
pub struct Now {
    pub clock: Instant,
    pub wall: Timestamp,
}

/// What the store has room for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Room {
    #[default]
    Plenty,
    /// Operators' stops, deadlines and starts. Leases go on, but no gate is enrolled and no token is
    /// lent.
    StopsAndDeadlines,
    /// So little that a deadline is logged only with the next stop.
    Stops,
}

/// A write that has been applied, in this step or an earlier one.
#[derive(Clone, Copy, Debug)]
pub struct Written {
    pub revision: u64,
    /// The revision that gates must confirm, if any. For a repeat, that is the head.
    through: Option<u64>,
    /// Read at once, so that a caller cannot mistake a later write's version for its own.
    version: Option<u64>,
    pub is_repeat: bool,
}

#[derive(Debug)]
pub enum Output {
    Send(SessionId, Frame),
    /// The stream has had a whole update, so stops may now be pushed on it ahead of their commit.
    Synced(SessionId),
    Dismiss(SessionId, Dismissal),
    /// Every gate has confirmed the write, or is fenced.
    Complete(WaitId, ReceiptRecord),
    /// Later counts for a receipt that is already complete.
    Impact(GateId, wire::Impact),
}

#[derive(Debug)]
pub struct Plane {
    ledger: Ledger,
    /// The chain's hash at the last commit.
    hash: Digest,
    /// Applied to the ledger, and not yet handed to the store.
    journal: Commit,
    readings: Vec<Reading>,
    /// The length that the latest start has logged, on whichever replica.
    lease: Duration,
    /// This replica's own, until its start is logged.
    starting: Option<Duration>,
    /// The head once it was. Each later write of this replica waits for the gates here.
    started_at: u64,
    feed_limits: FeedLimits,
    pub room: Room,
    /// Whether the store has much to save that it cannot take yet.
    pub is_store_behind: bool,
    /// When the plane last ran, to tell its own stalls from gates' silence.
    ran_at: Instant,
    /// When every lease from before the latest start has run out.
    inherited_fence: Instant,
    /// Gates are sent at least this revision at once, because a write waits for them.
    awaited: u64,
    sessions: BTreeMap<SessionId, Session>,
    /// A gate has one session at most.
    session_ids: BTreeMap<GateId, SessionId>,
    roster: BTreeMap<GateId, TrackedGate>,
    lending: Lending,
    meters: Meters,
    buckets: Buckets,
    check_ins: CheckIns,
    usage: UnpostedUsage,
    spending: RecentSpending,
    waits: BTreeMap<WaitId, Wait>,
    next_wait: u64,
    settled: Settled,
    tombstones: Tombstones,
    /// Operations that gates hold for, and that the log has yet to abandon.
    orphans: BTreeSet<u64>,
    importer: Importer,
    pace: Pace,
    /// Absent if no other replica can use the store.
    peers: Option<Peers>,
    before_attempt: Option<BeforeAttempt>,
    outputs: VecDeque<Output>,
}

impl Written {
    pub fn concerns_gates(self) -> bool {
        self.through.is_some()
    }
}

impl Plane {
    /// Takes over from whatever ran before. Its first step logs this start.
    pub fn new(
        mut ledger: Ledger,
        hash: Digest,
        lease: Duration,
        feed_limits: FeedLimits,
        now: Now,
    ) -> Self {
        let inherited = Duration::from_millis(ledger.meta().longest_lease_ms);
        let inherited_fence = now.clock + with_drift(inherited);
        let tracked = |gate| TrackedGate::inherited(gate, now.clock, inherited_fence);
        Self {
            roster: ledger.gates().map(|gate| (gate.id, tracked(gate))).collect(),
            tombstones: Tombstones::new(ledger.meta().evicted_at),
            check_ins: CheckIns::new(&ledger, now),
            buckets: Buckets::new(&ledger, now.clock),
            spending: RecentSpending::new(&mut ledger, now.clock),
            ledger,
            hash,
            journal: Commit::default(),
            readings: Vec::new(),
            lease,
            starting: Some(lease),
            started_at: u64::MAX,
            feed_limits,
            room: Room::Plenty,
            is_store_behind: false,
            ran_at: now.clock,
            inherited_fence,
            awaited: 0,
            sessions: BTreeMap::new(),
            session_ids: BTreeMap::new(),
            lending: Lending::default(),
            meters: Meters::new(now.clock),
            usage: UnpostedUsage::new(now.clock),
            waits: BTreeMap::new(),
            next_wait: 0,
            settled: Settled::default(),
            orphans: BTreeSet::new(),
            importer: Importer::Nobody,
            pace: Pace::default(),
            peers: None,
            before_attempt: None,
            outputs: VecDeque::new(),
        }
    }

    /// Makes it one of several replicas, which may be granting leases already.
    pub fn among_peers(mut self, now: Instant) -> Self {
        let enrolled = self.roster.iter_mut().filter(|(gate, _)| self.ledger.is_enrolled(**gate));
        enrolled.for_each(|(_, tracked)| tracked.leases.grant_unseen());
        let importer = Importer::Peer { until: now + self.silence_limit() };
        Self { peers: Some(Peers::new(now)), importer, ..self }
    }

    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    pub fn spending(&self) -> &RecentSpending {
        &self.spending
    }

    pub fn lease(&self) -> Duration {
        self.lease
    }

    pub fn ledger_mut(&mut self) -> &mut Ledger {
        &mut self.ledger
    }

    /// The grants that have been evicted since that revision, as far as they are remembered.
    pub fn evicted_after(&self, revision: u64) -> impl Iterator<Item = GrantId> {
        self.tombstones.after((revision, GrantId::MAX)).map(|(_, id)| id)
    }

    /// `evicted` is what the store has for [`Ledger::evicted_keys`].
    pub fn handle_write(
        &mut self,
        request: &Request,
        evicted: &[EvictedGrant],
        now: Now,
    ) -> Result<Written> {
        let is_agent = self.ledger.tree().with_digest(&request.credential).is_some();
        if is_agent || !self.ledger.would_stop(&request.command) {
            self.check_room()?;
        }
        self.record(now, self.ledger.due_before(request, now.wall));
        self.check_is_away(&request.command)?;
        self.post_usage_before(&request.command, now);
        let meters = self.meters_for_edits(&request.command, now);
        let (decision, version) = self.with_evicted(evicted, |ledger| {
            let decision = ledger.execute(request, now.wall)?;
            let version = match &decision {
                Decision::Applied(entry) => ledger.version_after(entry, &request.command),
                Decision::Repeat(_) => None,
            };
            Result::Ok((decision, version))
        })?;
        let head = self.ledger.revision();
        let is_repeat = matches!(decision, Decision::Repeat(_));
        let (revision, through) = match decision {
            Decision::Repeat(revision) => (revision, Some(head)),
            Decision::Applied(entry) => {
                let through = self.ledger.concerns_gates(&entry).then_some(head);
                for (grant, meter) in meters {
                    self.set_meter(grant, meter);
                    self.watch_periods_above(grant);
                }
                self.log(entry);
                (head, through)
            }
        };
        self.awaited = through.unwrap_or(self.awaited);
        Ok(Written { revision, through, version, is_repeat })
    }

    /// Does what has fallen due, and returns what to append. `evicted` is what the store has for
    /// [`Self::wants_evicted_under`].
    pub fn prepare(&mut self, evicted: &[EvictedGrant], now: Now) -> Commit {
        self.advance_bulk_work(evicted, now);
        if self.starting.is_none()
            && self.ledger.meta().longest_lease_ms > millis(self.lease)
            && now.clock >= self.inherited_fence
        {
            self.record(now, [Event::LeaseSettled]);
        }
        if self.room == Room::Plenty {
            self.post_round(now);
            // Before any gate is enrolled or removed, since a replay applies the loans first.
            self.lend(now);
            self.review_roster(now);
            self.record_orphans(now);
            self.store_debts(now);
            self.record_budget_alerts(now);
        }
        let mut commit = std::mem::take(&mut self.journal);
        let has_meters = self.room == Room::Plenty && !self.meters.changed.is_empty();
        if has_meters || !self.readings.is_empty() {
            let after = self.ledger.revision() - commit.entries.len() as u64;
            let readings = std::mem::take(&mut self.readings);
            let meters = std::mem::take(&mut self.meters.changed);
            commit.batch = Some(self.ledger.seal_batch(after, now.wall, readings, meters));
        }
        commit
    }

    /// Whether a heartbeat is waiting that may be answered only if this step reads the store's head.
    pub fn needs_head(&self) -> bool {
        self.is_shared() && self.sessions.values().any(|session| session.heartbeat.is_some())
    }

    /// The store holds these entries, and this is its hash. `now` must have been read since.
    pub fn committed(&mut self, entries: &[Entry], hash: Digest, now: Instant) {
        (self.hash, self.starting, self.before_attempt) = (hash, None, None);
        self.started_at = self.started_at.min(self.ledger.revision());
        self.ledger.end_attempt();
        self.usage.committed();
        self.discount_stall(now);
        entries.iter().for_each(|entry| self.observe(entry, now));
        entries.iter().for_each(|entry| self.accept_enrolled_streams(entry, now));
        self.dismiss_unfit(now);
        self.hand_out_slices();
    }

    /// Everything that may now leave the plane, in order. `now` must have been read after every
    /// heartbeat so far had arrived, and every lease so far was [noted](Self::note_lease).
    pub fn poll_outputs(&mut self, now: Now) -> VecDeque<Output> {
        self.check_ins.follow(&self.ledger, now);
        self.spending.follow(&mut self.ledger, now.clock);
        self.await_ended_tasks(now.clock);
        self.feed(now);
        self.finish_waits(now.clock);
        std::mem::take(&mut self.outputs)
    }

    /// How long the driver may sleep if nothing arrives.
    pub fn poll_timeout(&self, now: Now) -> Duration {
        let has_room = self.room == Room::Plenty;
        if self.has_bulk_work(now.clock)
            || (has_room && self.usage.is_in_round() && self.waits.is_empty())
            || self.sessions.values().any(|session| session.can_continue(self.feed_limits))
        {
            return Duration::ZERO;
        }
        let timer = (self.ledger.next_due().filter(|_| self.may_record_due(now.clock)))
            .map(|due| due.duration_since(now.wall).try_into().unwrap_or_default());
        let loans = self.next_loans_at().filter(|_| has_room).map(|at| at.since(now.clock));
        let fences = self.waits.values().map(|wait| wait.review_at.since(now.clock));
        let store = self.is_store_behind.then_some(STORE_POLL);
        let check_in = self.check_ins.deadlines().next().filter(|_| self.may_record_due(now.clock));
        let check_in = check_in.map(|(deadline, _)| deadline.since(now.clock));
        fences.chain(timer).chain(check_in).chain(loans).chain(store).fold(TICK, Duration::min)
    }

    /// Has `decide` see those grants as this step has left them, and stores what it changes.
    fn with_evicted<T>(
        &mut self,
        found: &[EvictedGrant],
        decide: impl FnOnce(&mut Ledger) -> T,
    ) -> T {
        let latest = found.iter().map(|stored| {
            let rewritten =
                self.journal.rewritten.iter().rfind(|it| it.grant.id == stored.grant.id);
            rewritten.unwrap_or(stored).clone()
        });
        let (outcome, changed) = self.ledger.with_evicted(&Vec::from_iter(latest), decide);
        self.journal.rewritten.extend(changed);
        outcome
    }

    fn check_room(&self) -> Result<()> {
        if self.room != Room::Plenty {
            refuse!(
                Unavailable,
                "the control plane's disk is full, and the room that is left is kept for \
                 operators' stops; make room, and try again"
            );
        }
        Ok(())
    }

    /// When a gate can no longer hold a lease that was granted before `now`.
    fn fence(&self, now: Instant) -> Instant {
        (now + with_drift(self.lease)).max(self.inherited_fence)
    }

    /// Notes a committed entry, whichever replica made it. `now` is no earlier than its commit.
    fn observe(&mut self, entry: &Entry, now: Instant) {
        let (mut moves_usage, mut reached) = (false, BTreeSet::new());
        for change in &entry.changes {
            match change.event {
                Event::Started { lease_ms } => {
                    let longest = Duration::from_millis(self.ledger.meta().longest_lease_ms);
                    self.inherited_fence = self.inherited_fence.max(now + with_drift(longest));
                    self.lease = Duration::from_millis(lease_ms);
                }
                Event::HoldAbandoned { operation } => self.settle_abandoned(operation),
                Event::Evicted { ref grants } => {
                    self.tombstones.add(entry.header.revision, grants, self.feed_limits.tombstones);
                }
                Event::BudgetSet { grant, .. } | Event::LimitsSet { grant, .. } => {
                    self.observe_limits(grant, now);
                    moves_usage |= reached.insert(grant);
                }
                Event::Paused { grant } | Event::Revoked { grant } | Event::Completed { grant } => {
                    moves_usage |= reached.insert(grant)
                }
                Event::FleetPaused => moves_usage = true,
                ref event => self.observe_standing(event, entry.header.revision, now),
            }
        }
        if moves_usage && self.is_shared() {
            self.mark_readings_urgent(&reached);
        }
    }

    fn record(&mut self, now: Now, changes: impl IntoIterator<Item = impl Into<Change>>) {
        let changes = Vec::from_iter(changes.into_iter().map(Into::into));
        if !changes.is_empty() {
            let entry = self.ledger.record(now.wall, changes);
            self.log(entry);
        }
    }

    fn log(&mut self, entry: Entry) {
        self.recall_for(&entry);
        self.journal.entries.push(entry);
    }
}

/// How long a lease can last on a gate whose clock counts only 99% of the time, and 2 ms more.
pub fn with_drift(lease: Duration) -> Duration {
    lease + lease / 99 + Duration::from_millis(2)
}
