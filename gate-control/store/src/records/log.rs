//! The records of an entry: its header, its events, and the texts beside them.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use model::ids::{ApprovalId, Digest, GateId, GrantId};
use model::{api, ruling};
use serde::{Deserialize, Serialize};

use super::{Stored, id_runs, is_zero, records_of};

records_of!(ledger: Header, Actor, Write, Idempotency, Event, Review, Account, Details, Note);
records_of!(ledger: TaskPlan, TaskAction, ScopeChange);
records_of!(api: Role);

#[derive(Serialize, Deserialize)]
#[serde(remote = "ledger::Header")]
struct Header {
    revision: u64,
    at: Timestamp,
    #[serde(with = "Stored")]
    actor: ledger::Actor,
    #[serde(default, with = "Stored", skip_serializing_if = "Option::is_none")]
    write: Option<ledger::Write>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "ledger::Actor", rename_all = "snake_case")]
enum Actor {
    System,
    Token(String),
    Grant(GrantId),
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "ledger::Write")]
struct Write {
    action: String,
    nonce: Digest,
    #[serde(default, with = "Stored", skip_serializing_if = "Option::is_none")]
    idempotency: Option<ledger::Idempotency>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    within: Option<GrantId>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "ledger::Idempotency")]
struct Idempotency {
    key: Digest,
    request: Digest,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "ledger::Event", tag = "kind", rename_all = "snake_case")]
enum Event {
    Founded {
        origin: u64,
        history: u64,
    },
    Restored {
        history: u64,
    },
    Started {
        lease_ms: u64,
    },
    LeaseSettled,
    TokenCreated {
        token: String,
        #[serde(with = "Stored")]
        role: api::Role,
        digest: Digest,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        under: Option<GrantId>,
    },
    TokenRevoked {
        token: String,
    },
    FleetPaused,
    FleetResumed,
    ModelPaused {
        model: String,
    },
    ModelResumed {
        model: String,
    },
    Created {
        grant: GrantId,
        parent: Option<GrantId>,
        digest: Digest,
        delegated: bool,
        budget: Option<u64>,
        #[serde(default, with = "Stored", skip_serializing_if = "is_zero")]
        limits: ledger::Limits,
        expires_at: Option<Timestamp>,
        #[serde(default, with = "Stored")]
        review: Option<ledger::Review>,
        #[serde(default, skip_serializing_if = "is_zero")]
        paused: bool,
        staged: bool,
    },
    Paused {
        grant: GrantId,
    },
    Resumed {
        grant: GrantId,
    },
    Revoked {
        grant: GrantId,
    },
    Completed {
        grant: GrantId,
    },
    Rotated {
        grant: GrantId,
        digest: Digest,
        keep_permits: bool,
    },
    Expired {
        grant: GrantId,
    },
    Extended {
        grant: GrantId,
        expires_at: Option<Timestamp>,
    },
    ReviewDue {
        grant: GrantId,
    },
    Renewed {
        grant: GrantId,
        #[serde(default, with = "Stored")]
        review: Option<ledger::Review>,
    },
    BudgetSet {
        grant: GrantId,
        budget: Option<u64>,
    },
    LimitsSet {
        grant: GrantId,
        budget: Option<u64>,
        #[serde(default, with = "Stored", skip_serializing_if = "is_zero")]
        limits: ledger::Limits,
    },
    BudgetLow {
        grant: GrantId,
        used: u64,
        budget: u64,
        resets_at: Option<Timestamp>,
    },
    BudgetExhausted {
        grant: GrantId,
        used: u64,
        budget: u64,
        resets_at: Option<Timestamp>,
    },
    Unattended {
        grant: GrantId,
    },
    Attended {
        grant: GrantId,
    },
    Edited {
        grant: GrantId,
        #[serde(with = "Stored")]
        scope: ledger::ScopeChange,
    },
    Transferred {
        grant: GrantId,
    },
    Released {
        grant: GrantId,
    },
    Archived {
        grant: GrantId,
    },
    Erased {
        grant: GrantId,
    },
    Evicted {
        #[serde(with = "id_runs")]
        grants: Vec<GrantId>,
    },
    TaskBegun {
        #[serde(with = "Stored")]
        plan: Arc<ledger::TaskPlan>,
    },
    TaskAdvanced {
        task: u64,
        done: usize,
        is_last: bool,
    },
    ImportAccepted {
        grants: u64,
    },
    ImportPublished {
        grants: usize,
    },
    ImportDiscarded {
        grant: GrantId,
    },
    GateEnrolled {
        gate: GateId,
        name: String,
        #[serde(default)]
        stream: u64,
        #[serde(default, skip_serializing_if = "String::is_empty")]
        token: String,
    },
    GateLapsed {
        gate: GateId,
    },
    GateStruckOff {
        gate: GateId,
    },
    GateLost {
        gate: GateId,
    },
    GateClosed {
        gate: GateId,
    },
    GateForgotten {
        gate: GateId,
    },
    HoldAbandoned {
        operation: u64,
    },
    Accounted {
        gate: GateId,
        grant: GrantId,
        #[serde(with = "Stored")]
        account: ledger::Account,
    },
    Approval {
        grant: GrantId,
        approval: ApprovalId,
        #[serde(flatten, with = "Stored")]
        step: ledger::ApprovalStep,
    },
    PolicyApplied {
        version: u64,
        text: String,
        #[serde(default, with = "Stored", skip_serializing_if = "ruling::Language::is_first")]
        language: ruling::Language,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        spared: Vec<ApprovalId>,
    },
    CaseAdded {
        #[serde(with = "Stored")]
        case: Box<api::Case>,
    },
    CaseRemoved {
        case: String,
    },
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "ledger::TaskPlan")]
struct TaskPlan {
    #[serde(with = "Stored")]
    action: ledger::TaskAction,
    top: Vec<GrantId>,
    #[serde(with = "id_runs")]
    grants: Vec<GrantId>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    metered: Vec<GrantId>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "ledger::ScopeChange", rename_all = "snake_case")]
enum ScopeChange {
    Same,
    Wider,
    Narrower,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "ledger::TaskAction", rename_all = "snake_case")]
enum TaskAction {
    Pause,
    Resume,
    Revoke,
    Release,
    Transfer,
    Resend,
    Narrow,
    Archive,
    Erase,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "api::Role", rename_all = "snake_case")]
#[non_exhaustive]
enum Role {
    Admin,
    Operator,
    Approver,
    Viewer,
    Gate,
    Observer,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "ledger::Review")]
struct Review {
    at: Timestamp,
    every: SignedDuration,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "ledger::Account")]
struct Account {
    lent: u64,
    returned: u64,
    spent: u64,
    unmetered: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "ledger::Details")]
struct Details {
    #[serde(default, skip_serializing_if = "String::is_empty")]
    name: String,
    #[serde(default)]
    owner: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    purpose: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    models: Vec<String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    labels: BTreeMap<String, String>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "ledger::Note")]
struct Note {
    reason: Option<String>,
    selector: Option<String>,
}
