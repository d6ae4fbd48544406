//! The ledger as rows. A snapshot rewrites only the rows that changed since the last, so it is
//! quick however large the ledger is, and a start replays only the log's tail.

use std::collections::HashMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::{
    Account, Details, Gate, GateId, Grant, GrantId, Idempotency, Ledger, Meta, Stage, Token,
};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Row {
    Meta(Meta),
    Grant(Box<Grant>),
    Token(Token),
    Gate(Gate),
    Account(GateId, GrantId, Account),
    Write(u64, Idempotency),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum RowKey {
    Meta,
    Grant(GrantId),
    Token(String),
    Gate(GateId),
    Account(GateId, GrantId),
    Write(u64),
}

impl fmt::Display for RowKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Meta => f.write_str("meta"),
            Self::Grant(id) => write!(f, "grant/{id}"),
            Self::Token(name) => write!(f, "token/{name}"),
            Self::Gate(id) => write!(f, "gate/{id}"),
            Self::Account(gate, grant) => write!(f, "account/{gate}/{grant}"),
            Self::Write(revision) => write!(f, "write/{revision:016x}"),
        }
    }
}

impl Ledger {
    pub(crate) fn from_rows(rows: Vec<Row>, mut details: HashMap<GrantId, Details>) -> Self {
        let mut ledger = Self::default();
        for row in rows {
            match row {
                Row::Meta(meta) => ledger.meta = meta,
                Row::Grant(mut grant) => {
                    grant.details = details.remove(&grant.id).unwrap_or_default();
                    ledger.tree.insert(*grant);
                }
                Row::Token(token) => _ = ledger.tokens.insert(token.name.clone(), token),
                Row::Gate(gate) => _ = ledger.gates.insert(gate.id, gate),
                Row::Account(gate, grant, account) => ledger.file(gate, grant, Some(account)),
                Row::Write(revision, idempotency) => {
                    ledger.writes.insert(revision, idempotency);
                    ledger.write_keys.insert(idempotency.key, revision);
                }
            }
        }
        ledger.dirty.clear();
        ledger
    }

    /// A grant that has lost its parent or its text, and with them some of its limits.
    pub(crate) fn first_incomplete(&self) -> Option<GrantId> {
        let textless =
            |grant: &Grant| grant.stage != Stage::Erased && grant.details.name.is_empty();
        let orphan = |grant: &Grant| grant.parent.is_some_and(|id| self.tree.get(id).is_none());
        self.tree.iter().find(|grant| textless(grant) || orphan(grant)).map(|grant| grant.id)
    }

    pub(crate) fn dirty_rows(&self) -> usize {
        self.dirty.len()
    }

    /// The rows that changed since the last call. `None` deletes one.
    pub(crate) fn take_dirty_rows(&mut self) -> Vec<(RowKey, Option<Row>)> {
        let keys = std::mem::take(&mut self.dirty).into_iter().chain([RowKey::Meta]);
        keys.map(|key| (key.clone(), self.row(key))).collect()
    }

    fn row(&self, key: RowKey) -> Option<Row> {
        Some(match key {
            RowKey::Meta => Row::Meta(self.meta.clone()),
            RowKey::Grant(id) => Row::Grant(Box::new(self.tree.get(id)?.clone())),
            RowKey::Token(name) => Row::Token(self.tokens.get(&name)?.clone()),
            RowKey::Gate(id) => Row::Gate(self.gates.get(&id)?.clone()),
            RowKey::Account(gate, grant) => {
                Row::Account(gate, grant, *self.accounts.get(&(gate, grant))?)
            }
            RowKey::Write(revision) => Row::Write(revision, *self.writes.get(&revision)?),
        })
    }
}
