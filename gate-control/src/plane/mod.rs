//! The control plane's half of the protocol: commands, gates' messages and time in; entries,
//! messages and receipts out. It does no I/O.
//!
//! A driver repeats one step: any number of `handle_*` calls, [`Plane::prepare`], a durable append
//! of those entries, [`Plane::committed`], and then the `poll_*` calls. The ledger runs ahead of the
//! store only inside a step, and nothing leaves the plane until the store has caught up. If the
//! append fails, the plane is thrown away and rebuilt from the store.

mod feed;
mod holds;
mod lending;
mod receipts;
mod roster;
mod session;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use gate_core::protocol::{Instant, wire};
use jiff::Timestamp;

pub(crate) use self::feed::Pace;
use self::lending::Lending;
use self::receipts::Wait;
pub(crate) use self::receipts::{Record, WaitId};
use self::roster::Presence;
use self::session::Session;
pub(crate) use self::session::{Dismissal, SessionId};
use crate::api::types::ImportRow;
use crate::ledger::{Change, Decision, Digest, Entry, Event, GateId, Ledger, Request};
use crate::problem::Result;

/// The most grants that one step of an import handles, so that it delays no heartbeat or stop.
pub(crate) const IMPORT_STEP: usize = 200;
/// Housekeeping runs at least this often.
const TICK: Duration = Duration::from_millis(100);

/// Leases and fences use `clock`. Only expiries, reviews and the audit trail use `wall`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Now {
    pub(crate) clock: Instant,
    pub(crate) wall: Timestamp,
}

impl Now {
    pub(crate) fn read() -> Self {
        Self { clock: Instant::now(), wall: Timestamp::now() }
    }
}

/// A write that has been applied, in this step or an earlier one.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Written {
    pub(crate) revision: u64,
    /// The revision that gates must confirm. For a repeat, that is the head.
    through: u64,
    /// Read at once, so that a caller cannot mistake a later write's version for its own.
    version: Option<u64>,
    is_repeat: bool,
}

#[derive(Debug)]
pub(crate) enum Output {
    Send(SessionId, wire::Down),
    /// The stream has had a whole update, so stops may now be pushed on it ahead of their commit.
    Synced(SessionId),
    Dismiss(SessionId, Dismissal),
    /// Every gate has confirmed the write, or is fenced.
    Complete(WaitId, Record),
    /// News for a receipt that is already complete.
    Impact(GateId, wire::Impact),
}

#[derive(Debug)]
pub(crate) struct Plane {
    ledger: Ledger,
    /// The chain's hash at the last commit.
    hash: Digest,
    /// Applied to the ledger, and not yet handed to the store.
    journal: Vec<Entry>,
    lease: Duration,
    pace: Pace,
    /// When every lease from before this start has run out.
    inherited_fence: Instant,
    /// Gates are sent at least this revision at once, because a write waits for them.
    awaited: u64,
    sessions: BTreeMap<SessionId, Session>,
    roster: BTreeMap<GateId, Presence>,
    lending: Lending,
    waits: BTreeMap<WaitId, Wait>,
    next_wait: u64,
    /// Whether someone is still staging the staged grants. If not, they are discarded.
    staging: bool,
    /// Operations that gates hold for, and that the log has yet to abandon.
    orphans: BTreeSet<u64>,
    outputs: VecDeque<Output>,
}

impl Plane {
    /// Takes over from whatever ran before, which must have stopped granting leases.
    pub(crate) fn new(ledger: Ledger, hash: Digest, lease: Duration, pace: Pace, now: Now) -> Self {
        let inherited = Duration::from_millis(ledger.meta().longest_lease_ms);
        let mut plane = Self {
            roster: ledger.gates().map(|gate| (gate.id, Presence::new(now.clock))).collect(),
            ledger,
            hash,
            journal: Vec::new(),
            lease,
            pace,
            inherited_fence: now.clock + with_drift(inherited),
            awaited: 0,
            sessions: BTreeMap::new(),
            lending: Lending::new(now.clock),
            waits: BTreeMap::new(),
            next_wait: 0,
            staging: false,
            orphans: BTreeSet::new(),
            outputs: VecDeque::new(),
        };
        plane.record(now, [Event::Started { lease_ms: millis(lease) }]);
        plane
    }

    pub(crate) fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    pub(crate) fn ledger_mut(&mut self) -> &mut Ledger {
        &mut self.ledger
    }

    pub(crate) fn handle_write(&mut self, request: &Request, now: Now) -> Result<Written> {
        self.record_due(now);
        self.log_usage_before(&request.command, now);
        let decision = self.ledger.execute(request, now.wall)?;
        self.awaited = self.ledger.meta().revision;
        let is_repeat = matches!(decision, Decision::Repeat(_));
        let (revision, version) = match decision {
            Decision::Repeat(revision) => (revision, None),
            Decision::Applied(entry) => {
                let version = self.ledger.version_after(&entry, &request.command);
                self.log(entry);
                (self.awaited, version)
            }
        };
        Ok(Written { revision, through: self.awaited, version, is_repeat })
    }

    /// Stages the next rows of an import.
    pub(crate) fn handle_rows(
        &mut self,
        credential: &Digest,
        rows: &[(ImportRow, Digest)],
        now: Now,
    ) -> Result<()> {
        self.staging = true;
        let (entry, problem) = self.ledger.stage(credential, rows, now.wall)?;
        self.log(entry);
        problem.map_or(Ok(()), Err)
    }

    /// From here the staged grants are published if they were accepted, and otherwise discarded.
    pub(crate) fn handle_rows_ended(&mut self) {
        self.staging = false;
    }

    /// Does what has fallen due, and returns the entries to append.
    pub(crate) fn prepare(&mut self, now: Now) -> Vec<Entry> {
        self.record_due(now);
        if self.ledger.meta().longest_lease_ms > millis(self.lease)
            && now.clock >= self.inherited_fence
        {
            self.record(now, [Event::LeaseSettled]);
        }
        self.dismiss_unfit(now.clock);
        self.review_roster(now);
        self.record_orphans(now);
        self.advance_import(now);
        self.lend(now);
        std::mem::take(&mut self.journal)
    }

    /// Whether a heartbeat is waiting. It may be answered only if this step reads the store's head.
    pub(crate) fn needs_head(&self) -> bool {
        self.sessions.values().any(|session| session.heartbeat.is_some())
    }

    /// The store holds every entry, and this is its hash.
    pub(crate) fn committed(&mut self, hash: Digest) {
        self.hash = hash;
    }

    /// Everything that may now leave the plane, in order.
    pub(crate) fn poll_outputs(&mut self, now: Instant) -> VecDeque<Output> {
        self.feed(now);
        self.finish_waits(now);
        std::mem::take(&mut self.outputs)
    }

    /// How long the driver may sleep if nothing arrives.
    pub(crate) fn poll_timeout(&self, now: Now) -> Duration {
        if self.import_can_advance()
            || self.sessions.values().any(|session| session.can_continue(self.pace))
        {
            return Duration::ZERO;
        }
        let timer = self.ledger.tree().timers().next();
        let timer =
            timer.map(|(due, _)| due.duration_since(now.wall).try_into().unwrap_or_default());
        let fences = self.waits.values().map(|wait| wait.fence.since(now.clock));
        fences.chain(timer).fold(TICK, Duration::min)
    }

    /// When a gate can no longer hold a lease that was granted before `now`.
    fn fence(&self, now: Instant) -> Instant {
        (now + with_drift(self.lease)).max(self.inherited_fence)
    }

    fn record_due(&mut self, now: Now) {
        let due = self.ledger.due(now.wall);
        self.record(now, due);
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
        self.journal.push(entry);
    }

    /// An import goes at the pace of the slowest gate, whose heartbeats queue behind it.
    fn import_can_advance(&self) -> bool {
        !self.staging
            && self.ledger.tree().staged().len() > 0
            && self
                .sessions
                .values()
                .all(|session| session.is_idle() || !self.ledger.is_enrolled(session.gate))
    }

    fn advance_import(&mut self, now: Now) {
        if !self.import_can_advance() {
            return;
        }
        let staged = self.ledger.tree().staged();
        let events = if self.ledger.meta().import_accepted {
            let grants = staged.len().min(IMPORT_STEP);
            drop(staged);
            vec![Event::ImportPublished { grants }]
        } else {
            staged.rev().take(IMPORT_STEP).map(|grant| Event::Discarded { grant }).collect()
        };
        self.record(now, events);
    }
}

/// How long a lease can last on a gate whose clock counts only 99% of the time, and 2 ms more.
pub fn with_drift(lease: Duration) -> Duration {
    lease + lease / 99 + Duration::from_millis(2)
}

pub(crate) fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}
