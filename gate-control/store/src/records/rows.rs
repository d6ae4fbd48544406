//! The records of a snapshot.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use jiff::Timestamp;
use model::api;
use model::ids::{Digest, GateId, GrantId};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Stored, is_zero, records_of};

records_of!(ledger: Row, Meta, Grant, Stage, Ending, Usage, Token, Gate, Standing, Stamp);
records_of!(ledger: Task, EvictedGrant);

#[derive(Serialize, Deserialize)]
#[serde(remote = "ledger::Row", rename_all = "snake_case")]
enum Row {
    Meta(#[serde(with = "Stored")] ledger::Meta),
    Grant(#[serde(with = "Stored")] Box<ledger::Grant>),
    Token(#[serde(with = "Stored")] ledger::Token),
    Gate(#[serde(with = "Stored")] ledger::Gate),
    Account(GateId, GrantId, #[serde(with = "Stored")] ledger::Account),
    Reading(#[serde(with = "Stored")] ledger::Reading),
    Usage(GrantId, #[serde(with = "usage_counts")] ledger::Usage),
    Meter(GrantId, #[serde(with = "Stored")] ledger::Meter),
    Task(#[serde(with = "Stored")] ledger::Task),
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
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    paused_models: BTreeMap<String, u64>,
    import_accepted: bool,
    recent_stops: VecDeque<u64>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    recent_stop_tops: BTreeMap<u64, GrantId>,
    started_at: u64,
    decided_at: u64,
    rules_changed_at: u64,
    grants_created: u64,
    #[serde(default, skip_serializing_if = "is_zero")]
    batches: u64,
    #[serde(default, skip_serializing_if = "is_zero")]
    evicted_at: u64,
    #[serde(default, skip_serializing_if = "is_zero")]
    task_ended_at: u64,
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
    #[serde(default, skip_serializing_if = "is_zero")]
    paused_at: u64,
    quarantined: bool,
    expires_at: Option<Timestamp>,
    expired: bool,
    #[serde(default, with = "Stored")]
    review: Option<ledger::Review>,
    review_due: bool,
    approval_holds: u32,
    budget: Option<u64>,
    #[serde(default, with = "Stored", skip_serializing_if = "is_zero")]
    limits: ledger::Limits,
    #[serde(default, skip_serializing_if = "is_zero")]
    unattended: bool,
    #[serde(with = "Stored")]
    usage: ledger::Usage,
    /// A load counts them again.
    #[serde(skip)]
    live_below: u64,
    metered_at: u64,
    changed_at: u64,
    stopped_at: u64,
    #[serde(default, skip_serializing_if = "is_zero")]
    narrowed_at: u64,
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
    #[serde(default, skip_serializing_if = "is_zero")]
    recovered: u64,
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
    #[serde(default, skip_serializing_if = "Option::is_none")]
    under: Option<GrantId>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "ledger::Gate")]
struct Gate {
    id: GateId,
    name: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    token: String,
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

#[derive(Serialize, Deserialize)]
#[serde(remote = "ledger::Task")]
struct Task {
    revision: u64,
    #[serde(with = "Stored")]
    actor: ledger::Actor,
    #[serde(with = "Stored")]
    plan: Arc<ledger::TaskPlan>,
    done: usize,
}

/// Read it with [`super::decode_evicted`], which gives it its text.
#[derive(Serialize, Deserialize)]
#[serde(remote = "ledger::EvictedGrant")]
struct EvictedGrant {
    #[serde(with = "Stored")]
    grant: ledger::Grant,
    path: Vec<GrantId>,
    #[serde(skip)]
    name_digest: Digest,
}

/// Each snapshot rewrites every busy account, so this record names no field:
/// `[gate, grant, [lent, returned, spent, unmetered], [[model, prompt, output], ...]]`.
type Reading<Model> = (GateId, GrantId, [u64; 4], Vec<(Model, u64, u64)>);

impl Stored for ledger::Reading {
    fn serialize<S: Serializer>(value: &Self, to: S) -> Result<S::Ok, S::Error> {
        let Self { gate, grant, account, models } = value;
        let ledger::Account { lent, returned, spent, unmetered } = *account;
        let models = models.iter().map(|it| (&*it.model, it.tokens.prompt, it.tokens.output));
        let counts = [lent, returned, spent, unmetered];
        Reading::<&str>::serialize(&(*gate, *grant, counts, models.collect()), to)
    }

    fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let (gate, grant, counts, models) = Reading::<String>::deserialize(from)?;
        let [lent, returned, spent, unmetered] = counts;
        let models = models.into_iter().map(|(model, prompt, output)| ledger::ModelUsage {
            model,
            tokens: ledger::Tokens { prompt, output },
        });
        let account = ledger::Account { lent, returned, spent, unmetered };
        Ok(Self { gate, grant, account, models: models.collect() })
    }
}

/// For the same reason, `[spent, lent, unaccounted]`, and then `recovered` unless that is zero.
mod usage_counts {
    use ledger::Usage;
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    use super::is_zero;

    #[derive(Serialize, Deserialize)]
    struct Counts(u64, u64, u64, #[serde(default, skip_serializing_if = "is_zero")] u64);

    pub(super) fn serialize<S: Serializer>(usage: &Usage, to: S) -> Result<S::Ok, S::Error> {
        Counts(usage.spent, usage.lent, usage.unaccounted, usage.recovered).serialize(to)
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Usage, D::Error> {
        let Counts(spent, lent, unaccounted, recovered) = Deserialize::deserialize(from)?;
        Ok(Usage { spent, lent, unaccounted, recovered })
    }
}
