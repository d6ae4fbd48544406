//! The records of approvals, of the policy and of its cases.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use model::ids::{ApprovalId, Digest, GrantId};
use model::{api, ruling};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Stored, is_zero, records_of};

records_of!(ledger: Approval, Terms, Disposition, Claimed, ApprovalStep, ApprovalText, RequestText);
records_of!(ledger: ClaimsPage, PolicyVersion);
records_of!(api: ApprovalState, VoidCause, Case, Expectation, ActionFacts, GrantFacts);
records_of!(ruling: Ask, Language);

#[derive(Serialize, Deserialize)]
#[serde(remote = "ledger::Approval")]
struct Approval {
    id: ApprovalId,
    revision: u64,
    requested_at: Timestamp,
    grant: GrantId,
    root: GrantId,
    family: GrantId,
    #[serde(with = "Stored")]
    terms: ledger::Terms,
    #[serde(with = "Stored")]
    state: api::ApprovalState,
    state_at: u64,
    #[serde(default, with = "Stored")]
    void_because: Option<api::VoidCause>,
    escalated: bool,
    #[serde(default, skip_serializing_if = "is_zero")]
    reassigned_at: u64,
    decision: Option<(String, Timestamp)>,
    #[serde(default, with = "Stored", skip_serializing_if = "Option::is_none")]
    withdrawn_by: Option<ledger::Actor>,
    #[serde(default, with = "Stored")]
    claim: Option<ledger::Claimed>,
    repeats: u32,
    #[serde(default)]
    superseded: bool,
    run: Option<(u64, u64)>,
    runs_saved: u32,
    texts_at: Vec<u64>,
    /// The store keeps one copy of each text, beside its entry, so that it can erase it.
    #[serde(skip)]
    text: Arc<ledger::ApprovalText>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "api::ApprovalState", rename_all = "snake_case")]
#[non_exhaustive]
enum ApprovalState {
    Pending,
    Approved,
    Rejected,
    Expired,
    Void,
    Unknown,
    Succeeded,
    Failed,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "api::VoidCause", rename_all = "snake_case")]
#[non_exhaustive]
enum VoidCause {
    ActionChanged,
    PolicyChanged,
    GrantStopped,
    KeyRotated,
    Restored,
    Withdrawn,
    ApproverRevoked,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "ledger::Terms")]
struct Terms {
    digest: Digest,
    process: Option<Digest>,
    bytes: u64,
    policy_version: u64,
    valid_for: SignedDuration,
    #[serde(with = "Stored")]
    answer: ledger::Disposition,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    supersedes: Option<ApprovalId>,
    #[serde(default, skip_serializing_if = "super::is_zero")]
    in_a_row: u32,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "ledger::Disposition", rename_all = "snake_case")]
enum Disposition {
    Automatic,
    Ask(#[serde(with = "Stored")] ruling::Ask),
    Repeat(ApprovalId),
    Denied,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "ruling::Ask")]
struct Ask {
    approver: Option<String>,
    backup: Option<String>,
    escalate_after: SignedDuration,
    deadline: SignedDuration,
    hold_tokens: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "ledger::Claimed")]
struct Claimed {
    revision: u64,
    at: Timestamp,
    resumed: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "ledger::ApprovalStep", tag = "step", rename_all = "snake_case")]
enum ApprovalStep {
    Requested(#[serde(with = "Stored")] Box<ledger::Terms>),
    RunSaved { bytes: u64 },
    Escalated,
    Reassigned { to: String },
    Approved,
    Rejected,
    Expired,
    Voided,
    Withdrawn,
    ApproverRevoked,
    Claimed { process: Option<Digest> },
    Finished { succeeded: bool },
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "ledger::ApprovalText")]
struct ApprovalText {
    #[serde(default, with = "Stored", skip_serializing_if = "Option::is_none")]
    request: Option<ledger::RequestText>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    reason: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    detail: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    withdrawal: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    run: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "ledger::RequestText")]
struct RequestText {
    tool: String,
    call_id: String,
    json: String,
    fingerprints: [Digest; 2],
    why: String,
    rule: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "ledger::ClaimsPage")]
struct ClaimsPage {
    root: GrantId,
    grant: GrantId,
    number: u32,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "ledger::PolicyVersion")]
struct PolicyVersion {
    version: u64,
    text: String,
    #[serde(default, with = "Stored", skip_serializing_if = "ruling::Language::is_first")]
    language: ruling::Language,
    at: Timestamp,
    #[serde(with = "Stored")]
    by: ledger::Actor,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "ruling::Language")]
struct Language(u32);

#[derive(Serialize, Deserialize)]
#[serde(remote = "api::Case")]
struct Case {
    name: String,
    #[serde(with = "Stored")]
    expect: api::Expectation,
    #[serde(with = "Stored")]
    action: api::ActionFacts,
    #[serde(with = "Stored")]
    grant: api::GrantFacts,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "api::Expectation", rename_all = "snake_case")]
enum Expectation {
    Automatic,
    Ask,
    Deny,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "api::ActionFacts")]
struct ActionFacts {
    tool: String,
    arguments: Value,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    plan_version: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    effect: Option<String>,
    environment: BTreeMap<String, Value>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "api::GrantFacts")]
struct GrantFacts {
    name: String,
    owner: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    purpose: Option<String>,
    models: Vec<String>,
    labels: BTreeMap<String, String>,
}
