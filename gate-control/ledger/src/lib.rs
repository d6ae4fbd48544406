//! The state that the log describes. Commands become events, and events become state; neither step
//! does I/O or reads a clock.

mod access;
mod accounts;
mod apply;
mod approvals;
mod change;
mod command;
mod commit;
mod confinement;
mod create;
mod derived;
mod edit;
mod entry;
mod event;
mod eviction;
#[cfg(any(test, feature = "fixtures"))]
pub mod fixtures;
mod grant;
mod grant_limits;
mod idempotency;
mod meter;
mod planning;
mod resending;
mod rules;
mod selector;
mod snapshot;
mod stops;
mod tasks;
#[cfg(test)]
mod tests;
mod tree;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use jiff::Timestamp;
use model::api::State;
pub use model::ids::{ApprovalId, Digest, GateId, GrantId};
use model::limits;

pub use self::access::{Permission, Principal, Token};
pub use self::accounts::{Account, Gate, Standing};
pub use self::approvals::{
    Approval, ApprovalAction, ApprovalRequest, ApprovalStep, ApprovalText, Claimed, ClaimsPage,
    Disposition, RequestText, Terms,
};
use self::approvals::{ApprovalIndex, ClaimedCalls};
pub use self::command::{Command, Decision, Request};
pub use self::commit::{AccountBatch, Commit, ModelUsage, Reading, Tokens};
pub use self::create::Origin;
pub use self::derived::{Derived, TrailKey, UsageKey};
pub use self::entry::*;
pub use self::event::{Event, Review, ScopeChange};
pub use self::eviction::{EvictedGrant, EvictedKey};
pub use self::grant::{Ending, Grant, Stage, Usage};
pub use self::grant_limits::{Limits, TopUp};
use self::idempotency::KeptWrites;
pub use self::idempotency::Stamp;
pub use self::meter::{Balance, Meter, Reached};
pub use self::planning::{Drafter, Edits, Excerpt, Plan};
use self::rules::Rules;
pub use self::rules::{PolicyVersion, RulesChange};
pub use self::selector::Selector;
use self::snapshot::Tail;
pub use self::snapshot::{Row, RowKey, Snapshot};
pub use self::tasks::{Task, TaskAction, TaskPlan};
use self::tree::Tree;

#[derive(Debug, Default)]
pub struct Ledger {
    meta: Meta,
    tree: Tree,
    tokens: BTreeMap<String, Token>,
    gates: BTreeMap<GateId, Gate>,
    accounts: BTreeMap<(GrantId, GateId), Reading>,
    /// The accounts that have tokens out.
    slices: BTreeSet<(GateId, GrantId)>,
    meters: BTreeMap<GrantId, Meter>,
    /// What each account had spent when it first moved since this was taken, and has spent now. So a
    /// step that is tried again counts once.
    spending: BTreeMap<(GrantId, GateId), (u64, u64)>,
    approvals: ApprovalIndex,
    claimed: ClaimedCalls,
    rules: Rules,
    writes: KeptWrites,
    tasks: BTreeMap<u64, Task>,
    pub bounds: Bounds,
    /// The evicted grants that are in memory while one write is decided.
    loaded: Vec<EvictedGrant>,
    /// What the next snapshot must write.
    dirty: BTreeSet<RowKey>,
    derived: Derived,
    /// The work that a replay would have to do since the last snapshot.
    tail: Tail,
    /// During an attempt, each row that has changed, as it was before.
    undo: Option<BTreeMap<RowKey, Option<Row>>>,
}

/// How much one entry does, and how much memory keeps. They bear on decisions, and on no replay.
#[derive(Clone, Copy, Debug)]
pub struct Bounds {
    /// The most grants that one entry changes. Gates apply that many between two heartbeats.
    pub chunk: usize,
    pub kept_ended: usize,
    /// Only while more gates than this are lost are those that have been gone for a week forgotten.
    pub kept_lost: usize,
}

impl Default for Bounds {
    fn default() -> Self {
        Self { chunk: 256, kept_ended: limits::KEPT_ENDED_GRANTS.count(), kept_lost: 1000 }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Meta {
    pub origin: u64,
    pub history: u64,
    pub revision: u64,
    pub lease_ms: u64,
    /// The longest lease that a gate may still hold.
    pub longest_lease_ms: u64,
    pub fleet_paused: bool,
    pub fleet_version: u64,
    pub fleet_stopped_at: u64,
    /// Each with the revision that paused it.
    pub paused_models: BTreeMap<String, u64>,
    pub import_accepted: bool,
    /// The revisions of the latest stops that have a receipt, oldest first.
    pub recent_stops: VecDeque<u64>,
    /// For those of them that stayed within one tree, its top.
    pub recent_stop_tops: BTreeMap<u64, GrantId>,
    /// The revisions of the latest start, of the latest end to a pending approval, and of the latest
    /// change to the policy or its cases.
    pub started_at: u64,
    pub decided_at: u64,
    pub rules_changed_at: u64,
    pub grants_created: u64,
    /// The number of the last batch of accounts.
    pub batches: u64,
    /// The revisions of the latest eviction, and of the last entry of the latest task to end.
    pub evicted_at: u64,
    pub task_ended_at: u64,
}

impl Ledger {
    pub fn meta(&self) -> &Meta {
        &self.meta
    }

    pub fn revision(&self) -> u64 {
        self.meta.revision
    }

    pub fn tree(&self) -> &Tree {
        &self.tree
    }

    pub fn approvals(&self) -> &ApprovalIndex {
        &self.approvals
    }

    pub fn rules(&self) -> &Rules {
        &self.rules
    }

    /// A grant's state as gates see it, and the grant that imposes it: `None` for the fleet's switch.
    pub fn state(&self, id: GrantId) -> (State, Option<&Grant>) {
        let tightest =
            self.tree.ancestors(id).min_by_key(|grant| u8::MAX - grant.state().severity());
        match tightest.map_or(State::Erased, Grant::state) {
            state if self.meta.fleet_paused && state.severity() <= State::Unattended.severity() => {
                (State::Paused, None)
            }
            state => (state, tightest),
        }
    }

    /// A grant's name, whatever has become of it.
    pub fn name_of(&self, id: GrantId) -> String {
        self.tree.get(id).map_or_else(|| format!("id:{id}"), Grant::name)
    }

    /// Sorted.
    pub fn names_of(&self, ids: &[GrantId]) -> Vec<String> {
        let mut names = Vec::from_iter(ids.iter().map(|id| self.name_of(*id)));
        names.sort();
        names
    }

    pub fn next_due(&self) -> Option<Timestamp> {
        let grant = self.tree.timers().next().map(|(due, _)| due);
        grant.into_iter().chain(self.approvals.timers().next().map(|(due, _)| due)).min()
    }

    /// What has fallen due: every escalation, and a chunk of expiries and reviews.
    pub fn due(&self, now: Timestamp) -> Vec<Change> {
        let timers = self.tree.timers().take_while(|(due, _)| *due <= now).take(self.bounds.chunk);
        let grants = timers.flat_map(|(_, grant)| grant.due(now)).map(Change::from);
        self.approvals_due(now).chain(grants).collect()
    }

    /// The part of that on which a write's decision can rest, however much else is due.
    pub fn due_before(&self, request: &Request, now: Timestamp) -> Vec<Change> {
        let named = match &request.command {
            Command::Act { name, .. } => Some(name.as_str()),
            Command::Create(new) => {
                new.name.rsplit_once('/').map(|it| it.0).or(new.parent.as_deref())
            }
            _ => None,
        };
        let own = self.tree.with_digest(&request.credential);
        let grants = own.into_iter().chain(named.and_then(|name| self.tree.find(name)));
        let above = grants.flat_map(|it| self.tree.ancestors(it.id)).map(|it| (it.id, it));
        let grants = BTreeMap::from_iter(above).into_values().flat_map(|grant| grant.due(now));
        self.approvals_due(now).chain(grants.map(Change::from)).collect()
    }

    /// Applies changes that the control plane makes of its own accord.
    pub fn record(&mut self, at: Timestamp, changes: Vec<Change>) -> Entry {
        let entry = Entry { header: self.next_header(at, Actor::System), changes, note: None };
        self.apply(&entry);
        entry
    }

    /// Whether gates must hear of the entry that was just applied. Most about actions change nothing
    /// for them, and a silent gate should not delay every tool call.
    pub fn concerns_gates(&self, entry: &Entry) -> bool {
        let is_about_actions = |change: &Change| change.event.approval().is_some();
        entry.changes.is_empty()
            || !entry.changes.iter().all(is_about_actions)
            || self.tree.last_change().is_some_and(|(at, _)| at == entry.header.revision)
    }

    fn next_header(&self, at: Timestamp, actor: Actor) -> Header {
        Header { revision: self.meta.revision + 1, at, actor, write: None }
    }
}
