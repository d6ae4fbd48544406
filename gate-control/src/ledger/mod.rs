//! The state that the log describes. Commands become events, and events become state; neither step
//! does I/O or reads a clock.

mod access;
mod accounts;
mod apply;
mod approvals;
mod change;
mod command;
mod create;
mod entry;
mod grant;
mod idempotency;
mod ids;
mod rules;
mod selector;
mod snapshot;
mod stops;
#[cfg(test)]
pub(crate) mod tests;
pub(crate) mod text;
mod tree;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub(crate) use self::access::{Permission, Principal, Token};
pub(crate) use self::accounts::{Account, Gate, Standing};
pub(crate) use self::approvals::{Approval, ApprovalText, Asking, Move, RequestText, Step};
use self::approvals::{ClaimedCalls, ClaimsPage, Register};
pub(crate) use self::command::{Command, Decision, Request};
pub(crate) use self::entry::*;
pub(crate) use self::grant::{Grant, Stage};
use self::idempotency::{KeptWrites, Stamp};
pub(crate) use self::ids::{ApprovalId, Digest, GateId, GrantId};
use self::rules::Rules;
pub(crate) use self::rules::{PolicyVersion, RulesChange};
pub(crate) use self::selector::Selector;
pub(crate) use self::snapshot::{Row, RowKey};
use self::tree::Tree;
use crate::api::types::State;

#[derive(Debug, Default)]
pub(crate) struct Ledger {
    meta: Meta,
    tree: Tree,
    tokens: BTreeMap<String, Token>,
    gates: BTreeMap<GateId, Gate>,
    accounts: BTreeMap<(GateId, GrantId), Account>,
    /// The accounts that have tokens out.
    slices: BTreeSet<(GateId, GrantId)>,
    approvals: Register,
    claimed: ClaimedCalls,
    rules: Rules,
    writes: KeptWrites,
    /// What the next snapshot must write.
    dirty: BTreeSet<RowKey>,
    /// During an attempt, each row that has changed, as it was before.
    undo: Option<BTreeMap<RowKey, Option<Row>>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Meta {
    pub(crate) origin: u64,
    pub(crate) history: u64,
    pub(crate) revision: u64,
    pub(crate) lease_ms: u64,
    /// The longest lease that a gate may still hold.
    pub(crate) longest_lease_ms: u64,
    pub(crate) fleet_paused: bool,
    pub(crate) fleet_version: u64,
    pub(crate) fleet_stopped_at: u64,
    pub(crate) import_accepted: bool,
    /// The revisions of the latest stops that have a receipt, oldest first.
    pub(crate) recent_stops: VecDeque<u64>,
    /// The revisions of the latest start, of the latest end to a pending approval, and of the latest
    /// change to the policy or its cases.
    pub(crate) started_at: u64,
    pub(crate) decided_at: u64,
    rules_changed_at: u64,
    grants_created: u64,
}

impl Ledger {
    pub(crate) fn meta(&self) -> &Meta {
        &self.meta
    }

    pub(crate) fn tree(&self) -> &Tree {
        &self.tree
    }

    pub(crate) fn approvals(&self) -> &Register {
        &self.approvals
    }

    pub(crate) fn rules(&self) -> &Rules {
        &self.rules
    }

    /// A grant's state as gates see it, and the grant that imposes it: `None` for the fleet's switch.
    pub(crate) fn state(&self, id: GrantId) -> (State, Option<&Grant>) {
        let tightest = self.tree.lineage(id).min_by_key(|grant| u8::MAX - grant.state().severity());
        match tightest.map_or(State::Erased, Grant::state) {
            State::Active | State::AwaitingApproval if self.meta.fleet_paused => {
                (State::Paused, None)
            }
            state => (state, tightest),
        }
    }

    /// A grant's name, whatever has become of it.
    pub(crate) fn name_of(&self, id: GrantId) -> String {
        self.tree.get(id).map_or_else(|| format!("id:{id}"), Grant::name)
    }

    /// Sorted.
    pub(crate) fn names_of(&self, ids: &[GrantId]) -> Vec<String> {
        let mut names = Vec::from_iter(ids.iter().map(|id| self.name_of(*id)));
        names.sort();
        names
    }

    pub(crate) fn next_due(&self) -> Option<Timestamp> {
        let grant = self.tree.timers().next().map(|(due, _)| due);
        grant.into_iter().chain(self.approvals.timers().next().map(|(due, _)| due)).min()
    }

    /// Every expiry, review and escalation that has fallen due.
    pub(crate) fn due(&self, now: Timestamp) -> Vec<Change> {
        let mut changes = Vec::from_iter(self.approvals_due(now));
        for (_, grant) in self.tree.timers().take_while(|(due, _)| *due <= now) {
            if !grant.expired && grant.expires_at.is_some_and(|at| at <= now) {
                changes.push(Event::Expired { grant: grant.id }.into());
            }
            if !grant.review_due && grant.review.is_some_and(|review| review.at <= now) {
                changes.push(Event::ReviewDue { grant: grant.id }.into());
            }
        }
        changes
    }

    /// Applies changes that the control plane makes of its own accord.
    pub(crate) fn record(&mut self, at: Timestamp, changes: Vec<Change>) -> Entry {
        let entry = Entry { header: self.next_header(at, Actor::System), changes, note: None };
        self.apply(&entry);
        entry
    }

    /// Whether gates must hear of the entry that was just applied. Most about actions change nothing
    /// for them, and a silent gate should not delay every tool call.
    pub(crate) fn concerns_gates(&self, entry: &Entry) -> bool {
        let is_about_actions = |change: &Change| change.event.approval().is_some();
        entry.changes.is_empty()
            || !entry.changes.iter().all(is_about_actions)
            || self.tree.last_change().is_some_and(|(at, _)| at == entry.header.revision)
    }

    fn next_header(&self, at: Timestamp, actor: Actor) -> Header {
        Header { revision: self.meta.revision + 1, at, actor, write: None }
    }
}
