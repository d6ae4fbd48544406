//! The record of the part of a receipt that is not in the log.

use model::api;
use model::ids::{GateId, GrantId};
use serde::{Deserialize, Serialize};

use super::{Stored, is_zero, records_of};

records_of!(plane: ReceiptRecord, CutRequest);
records_of!(api: GateOutcome, Outcome);

#[derive(Serialize, Deserialize)]
#[serde(remote = "plane::ReceiptRecord")]
struct ReceiptRecord {
    revision: u64,
    complete: bool,
    grants: Vec<GrantId>,
    grants_affected: u64,
    version: Option<u64>,
    tokens_spent: u64,
    #[serde(with = "Stored")]
    gates: Vec<api::GateOutcome>,
    #[serde(default, skip_serializing_if = "is_zero")]
    gates_unlisted: u64,
    #[serde(default, skip_serializing_if = "is_zero")]
    observers: u64,
    #[serde(default, skip_serializing_if = "is_zero")]
    gates_lost: u64,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    lost_gates: Vec<String>,
    #[serde(default, with = "Stored", skip_serializing_if = "Vec::is_empty")]
    requests: Vec<plane::CutRequest>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "plane::CutRequest")]
struct CutRequest {
    gate: GateId,
    grant: GrantId,
    model: String,
    request_id: String,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "api::GateOutcome")]
struct GateOutcome {
    gate: String,
    id: String,
    #[serde(with = "Stored")]
    outcome: api::Outcome,
    latency_us: Option<u64>,
    cut: Option<u64>,
    open: Option<u64>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "api::Outcome", rename_all = "snake_case")]
#[non_exhaustive]
enum Outcome {
    Confirmed,
    Fenced,
    Pending,
    Observing,
}
