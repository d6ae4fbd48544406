//! The ledger as rows. A snapshot rewrites only the rows that changed since the last, so it is
//! quick however large the ledger is, and a start replays only the log's tail.

use std::collections::HashMap;
use std::fmt;

use model::api::Case;

use super::{
    Account, Approval, ApprovalId, ClaimsPage, Derived, Details, Gate, GateId, Grant, GrantId,
    Idempotency, Ledger, Meta, Meter, PolicyVersion, Reading, Stage, Stamp, Task, Token, Tree,
    Usage,
};

/// Replaying an event takes about as long as this many readings.
const READINGS_PER_CHANGE: usize = 16;
/// Writing a row, likewise.
const READINGS_PER_ROW: usize = 8;
/// Events can dirty rows faster than that, so a snapshot waits for only so many times its events.
const MOST_PUT_OFF: usize = 16;

/// What has changed since the last snapshot.
#[derive(Debug, Default)]
pub struct Snapshot {
    /// `None` deletes a row. There is always one for [`RowKey::Meta`].
    pub rows: Vec<(RowKey, Option<Row>)>,
    pub derived: Derived,
}

#[derive(Debug, Default)]
pub(super) struct Tail {
    pub(super) changes: usize,
    pub(super) readings: usize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Row {
    Meta(Meta),
    Grant(Box<Grant>),
    Token(Token),
    Gate(Gate),
    /// How store format 1 kept an account.
    Account(GateId, GrantId, Account),
    Reading(Reading),
    /// It overrides the usage in the grant's own row, which spending then need not rewrite.
    Usage(GrantId, Usage),
    Meter(GrantId, Meter),
    Task(Task),
    Write(u64, Idempotency),
    StampedWrite(u64, Idempotency, Stamp),
    Approval(Box<Approval>),
    Claims(ClaimsPage, Vec<u64>),
    Policy(PolicyVersion),
    Case(Box<Case>),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RowKey {
    Meta,
    Grant(GrantId),
    Token(String),
    Gate(GateId),
    Account(GateId, GrantId),
    Usage(GrantId),
    Meter(GrantId),
    Task(u64),
    Write(u64),
    Approval(ApprovalId),
    Claims(ClaimsPage),
    Policy(u64),
    Case(String),
}

impl fmt::Display for RowKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Meta => f.write_str("meta"),
            Self::Grant(id) => write!(f, "grant/{id}"),
            Self::Token(name) => write!(f, "token/{name}"),
            Self::Gate(id) => write!(f, "gate/{id}"),
            Self::Account(gate, grant) => write!(f, "account/{gate}/{grant}"),
            Self::Usage(id) => write!(f, "usage/{id}"),
            Self::Meter(id) => write!(f, "meter/{id}"),
            Self::Task(revision) => write!(f, "task/{revision:016x}"),
            Self::Write(revision) => write!(f, "write/{revision:016x}"),
            Self::Approval(id) => write!(f, "approval/{id}"),
            Self::Claims(page) => write!(f, "claims/{}/{:08x}", page.grant, page.number),
            Self::Policy(version) => write!(f, "policy/{version:016x}"),
            Self::Case(name) => write!(f, "case/{name}"),
        }
    }
}

impl Ledger {
    pub fn from_rows(rows: Vec<Row>, mut details: HashMap<GrantId, Details>) -> Self {
        let (mut grants, mut others) = (Vec::with_capacity(details.len()), Vec::new());
        for row in rows {
            match row {
                Row::Grant(grant) => {
                    let details = details.remove(&grant.id).unwrap_or_default();
                    grants.push(Grant { details, ..*grant });
                }
                other => others.push(other),
            }
        }
        let mut ledger = Self { tree: Tree::of(grants), ..Self::default() };
        others.into_iter().for_each(|row| ledger.put(row));
        ledger
    }

    /// Enough rows to make the ledger again, with their text. Serializing a row leaves that out.
    pub fn rows(&self) -> impl Iterator<Item = Row> {
        self.keyed_rows().map(|(_, row)| row)
    }

    pub fn keyed_rows(&self) -> impl Iterator<Item = (RowKey, Row)> {
        let keys = ([RowKey::Meta].into_iter())
            .chain(self.tree.iter().map(|grant| RowKey::Grant(grant.id)))
            .chain(self.tokens.keys().cloned().map(RowKey::Token))
            .chain(self.gates.keys().copied().map(RowKey::Gate))
            .chain(self.accounts.keys().map(|&(grant, gate)| RowKey::Account(gate, grant)))
            .chain(self.meters.keys().copied().map(RowKey::Meter))
            .chain(self.tasks.keys().copied().map(RowKey::Task))
            .chain(self.writes.revisions().map(RowKey::Write))
            .chain(self.approvals.iter().map(|approval| RowKey::Approval(approval.id)))
            .chain(self.claimed.pages().map(RowKey::Claims))
            .chain(self.rules.versions.keys().copied().map(RowKey::Policy))
            .chain(self.rules.cases.keys().cloned().map(RowKey::Case));
        keys.filter_map(|key| Some((key.clone(), self.row(key)?)))
    }

    /// A grant that has lost its parent or some text, and with them a limit or a rejection.
    pub fn first_incomplete(&self) -> Option<GrantId> {
        let textless =
            |grant: &Grant| grant.stage != Stage::Erased && grant.details.name.is_empty();
        let orphan = |grant: &Grant| grant.parent.is_some_and(|id| self.tree.get(id).is_none());
        let grant = self.tree.iter().find(|grant| textless(grant) || orphan(grant));
        let asker = || self.approvals.iter().find(|it| it.request().is_none()).map(|it| it.grant);
        grant.map(|grant| grant.id).or_else(asker)
    }

    /// How many events a start would replay.
    pub fn unsaved_changes(&self) -> usize {
        self.tail.changes
    }

    /// Whether a start would replay that many events, or their worth in readings, and a snapshot would
    /// cost less than that. So busy accounts are written seldom.
    pub fn is_snapshot_due(&self, changes: usize) -> bool {
        let replay = self.tail.changes * READINGS_PER_CHANGE + self.tail.readings;
        replay >= (changes * READINGS_PER_CHANGE).max(self.dirty.len() * READINGS_PER_ROW)
            || self.tail.changes >= MOST_PUT_OFF * changes
    }

    /// Takes all that has changed since the last call, or the rows that the ledger was made from.
    pub fn take_snapshot(&mut self) -> Snapshot {
        self.dirty.insert(RowKey::Meta);
        let keys = std::mem::take(&mut self.dirty).into_iter();
        let rows = keys.map(|key| (key.clone(), self.row(key))).collect();
        Snapshot { rows, derived: self.take_derived() }
    }

    /// For a store whose snapshots hold every row, or are made elsewhere.
    pub fn take_derived(&mut self) -> Derived {
        (self.dirty, self.tail) = Default::default();
        std::mem::take(&mut self.derived)
    }

    /// From here, changes can be rolled back, for an append that another replica may win.
    pub fn begin_attempt(&mut self) {
        self.undo = Some([(RowKey::Meta, self.row(RowKey::Meta))].into());
    }

    pub fn end_attempt(&mut self) {
        self.undo = None;
    }

    /// Undoes all that has changed since the attempt began, and ends it.
    pub fn roll_back(&mut self) {
        let before = self.undo.take().unwrap_or_default();
        // All go first, since a name or a key may have passed from one row to another.
        before.keys().for_each(|key| self.delete(key));
        before.into_values().flatten().for_each(|row| self.put(row));
    }

    /// Call before a row is added, edited or deleted.
    pub(super) fn will_change(&mut self, key: RowKey) {
        if let Some(mut undo) = self.undo.take() {
            undo.entry(key.clone()).or_insert_with(|| self.row(key.clone()));
            self.undo = Some(undo);
        }
        self.dirty.insert(key);
    }

    /// Adds a row that is absent, and indexes it.
    pub(super) fn put(&mut self, row: Row) {
        match row {
            Row::Meta(meta) => self.meta = meta,
            Row::Grant(grant) => self.tree.insert(*grant),
            Row::Token(token) => _ = self.tokens.insert(token.name.clone(), token),
            Row::Gate(gate) => _ = self.gates.insert(gate.id, gate),
            Row::Account(gate, grant, account) => self.file(Reading::unnamed(gate, grant, account)),
            Row::Reading(reading) => self.file(reading),
            Row::Usage(id, usage) => self.tree.usage_mut(id).into_iter().for_each(|it| *it = usage),
            Row::Meter(id, meter) => _ = self.meters.insert(id, meter),
            Row::Task(task) => _ = self.tasks.insert(task.revision, task),
            Row::Write(revision, key) => self.writes.insert(revision, key, None),
            Row::StampedWrite(revision, key, stamp) => {
                self.writes.insert(revision, key, Some(stamp))
            }
            Row::Approval(approval) => self.approvals.insert(*approval),
            Row::Claims(page, calls) => self.claimed.insert(page, calls),
            Row::Policy(policy) => _ = self.rules.versions.insert(policy.version, policy),
            Row::Case(case) => _ = self.rules.cases.insert(case.name.clone(), *case),
        }
    }

    pub(super) fn delete(&mut self, key: &RowKey) {
        match key {
            RowKey::Meta => {}
            RowKey::Grant(id) => _ = self.tree.remove(*id),
            RowKey::Token(name) => _ = self.tokens.remove(name),
            RowKey::Gate(id) => _ = self.gates.remove(id),
            RowKey::Account(gate, grant) => self.unfile(*gate, *grant),
            RowKey::Usage(id) => self.put(Row::Usage(*id, Usage::default())),
            RowKey::Meter(id) => _ = self.meters.remove(id),
            RowKey::Task(revision) => _ = self.tasks.remove(revision),
            RowKey::Write(revision) => self.writes.remove(*revision),
            RowKey::Approval(id) => _ = self.approvals.remove(*id),
            RowKey::Claims(page) => _ = self.claimed.remove(*page),
            RowKey::Policy(version) => _ = self.rules.versions.remove(version),
            RowKey::Case(name) => _ = self.rules.cases.remove(name),
        }
    }

    fn row(&self, key: RowKey) -> Option<Row> {
        Some(match key {
            RowKey::Meta => Row::Meta(self.meta.clone()),
            RowKey::Grant(id) => Row::Grant(Box::new(self.tree.get(id)?.clone())),
            RowKey::Token(name) => Row::Token(self.tokens.get(&name)?.clone()),
            RowKey::Gate(id) => Row::Gate(self.gates.get(&id)?.clone()),
            RowKey::Account(gate, grant) => {
                Row::Reading(self.accounts.get(&(grant, gate))?.clone())
            }
            RowKey::Usage(id) => Row::Usage(id, self.tree.get(id)?.usage),
            RowKey::Meter(id) => Row::Meter(id, *self.meters.get(&id)?),
            RowKey::Task(revision) => Row::Task(self.tasks.get(&revision)?.clone()),
            RowKey::Write(revision) => self.writes.row(revision)?,
            RowKey::Approval(id) => Row::Approval(Box::new(self.approvals.get(id)?.clone())),
            RowKey::Claims(page) => Row::Claims(page, self.claimed.get(page)?.clone()),
            RowKey::Policy(version) => Row::Policy(self.rules.at(version)?.clone()),
            RowKey::Case(name) => Row::Case(Box::new(self.rules.cases.get(&name)?.clone())),
        })
    }
}
