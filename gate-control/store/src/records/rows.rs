//! The records of a snapshot.

use std::collections::VecDeque;

use jiff::Timestamp;
use model::api;
use model::ids::{Digest, GateId, GrantId};
use serde::{Deserialize, Serialize};
use state::ledger;

use super::{Stored, records_of};

records_of!(ledger: Row, Meta, Grant, Stage, Ending, Usage, Token, Gate, Standing, Stamp);

#[derive(Serialize, Deserialize)]
#[serde(remote = "ledger::Row", rename_all = "snake_case")]
enum Row {
    Meta(#[serde(with = "Stored")] ledger::Meta),
    Grant(#[serde(with = "Stored")] Box<ledger::Grant>),
    Token(#[serde(with = "Stored")] ledger::Token),
    Gate(#[serde(with = "Stored")] ledger::Gate),
    Account(GateId, GrantId, #[serde(with = "Stored")] ledger::Account),
    Write(u64, #[serde(with = "Stored")] ledger::Idempotency),
    StampedWrite(
        u64,
        #[serde(with = "Stored")] ledger::Idempotency,
        #[serde(with = "Stored")] ledger::Stamp,
    ),
    Approval(#[serde(with = "Stored")] Box<ledger::Approval>),
    Claims(#[serde(with = "Stored")] ledger::ClaimsPage, Vec<u64>),
    Policy(#[serde(with = "Stored")] ledger::PolicyVersion),
    Case(#[serde(with = "Stored")] Box<api::Case>),
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "ledger::Meta")]
struct Meta {
    origin: u64,
    history: u64,
    revision: u64,
    lease_ms: u64,
    longest_lease_ms: u64,
    fleet_paused: bool,
    fleet_version: u64,
    fleet_stopped_at: u64,
    import_accepted: bool,
    recent_stops: VecDeque<u64>,
    started_at: u64,
    decided_at: u64,
    rules_changed_at: u64,
    grants_created: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "ledger::Grant")]
struct Grant {
    id: GrantId,
    parent: Option<GrantId>,
    root: GrantId,
    /// The store keeps one copy of each text, beside its entry, so that it can erase it.
    #[serde(skip)]
    details: ledger::Details,
    digest: Digest,
    generation: u32,
    delegated: bool,
    created_at: Timestamp,
    version: u64,
    #[serde(with = "Stored")]
    stage: ledger::Stage,
    #[serde(default, with = "Stored")]
    ending: Option<ledger::Ending>,
    paused: bool,
    quarantined: bool,
    expires_at: Option<Timestamp>,
    expired: bool,
    #[serde(default, with = "Stored")]
    review: Option<ledger::Review>,
    review_due: bool,
    approval_holds: u32,
    budget: Option<u64>,
    #[serde(with = "Stored")]
    usage: ledger::Usage,
    metered_at: u64,
    changed_at: u64,
    stopped_at: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "ledger::Stage", rename_all = "snake_case")]
enum Stage {
    Staged(u64),
    Current,
    Archived,
    Erased,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "ledger::Ending", rename_all = "snake_case")]
enum Ending {
    Revoked,
    Completed,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "ledger::Usage")]
struct Usage {
    spent: u64,
    lent: u64,
    unaccounted: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "ledger::Token")]
struct Token {
    name: String,
    #[serde(with = "Stored")]
    role: api::Role,
    digest: Digest,
    created_at: Timestamp,
    revoked: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "ledger::Gate")]
struct Gate {
    id: GateId,
    name: String,
    #[serde(with = "Stored")]
    standing: ledger::Standing,
    since: Timestamp,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "ledger::Standing", rename_all = "snake_case")]
enum Standing {
    Enrolled,
    StruckOff,
    Lost,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "ledger::Stamp")]
struct Stamp {
    #[serde(with = "Stored")]
    caller: ledger::Actor,
    at: Timestamp,
}
