//! An agent's request to take one action, and what became of it.

use std::collections::BTreeMap;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Cause, DateTime, Hold};

/// Where an action would run. By convention: `workspace`, `host`, `revision`, `model`,
/// `prompt_version` and `tool_schema_version`.
pub type Environment = BTreeMap<String, Value>;

/// One concrete action. An approval is bound to all of it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ToolCall {
    pub tool: String,
    #[serde(default)]
    pub arguments: Value,
    /// The agent's name for this call. Asking again under it finds the same request.
    pub call_id: String,
    /// A rejection is final within one version of the agent's plan.
    #[serde(default)]
    pub plan_version: Option<String>,
    /// What the agent expects to happen, in its own words.
    #[serde(default)]
    pub effect: Option<String>,
    #[serde(default)]
    pub environment: Environment,
}

/// The body of `POST /v1/approvals`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewApproval {
    pub action: ToolCall,
    /// Any name for the process that asks. It only serves to count resumptions.
    #[serde(default)]
    pub process: Option<String>,
    /// Claims it in the same write if it needs no person. The action may then run if, and only if, the
    /// answer's state is `unknown`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub claim: bool,
    /// The call id stands for an action that may be taken many times. Asking finds an open request
    /// under it, and otherwise makes a new one.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub again: bool,
}

/// The body of `POST /v1/approvals/{id}/claim`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Claim {
    /// What is about to run, and where. Any difference from the request voids the approval.
    pub action: ToolCall,
    #[serde(default)]
    pub process: Option<String>,
}

/// The body of `POST /v1/approvals/{id}/outcome`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ActionOutcome {
    pub succeeded: bool,
    #[serde(default)]
    pub detail: Option<String>,
}

/// The optional body of `POST /v1/approvals/{id}/{approve|reject|withdraw}`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ApprovalDecision {
    /// The agent can read it.
    pub reason: Option<String>,
}

/// The body of `POST /v1/approvals/{id}/reassign`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Reassignment {
    /// The name of an approver's or an admin's token.
    pub to: String,
    #[serde(default)]
    pub reason: Option<String>,
}

/// `GET` and `POST /v1/approvals/{id}/run`: a paused run, for another process to resume.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "RunState")]
pub struct RunState<S = Value> {
    pub state: S,
}

/// The query of `GET /v1/approvals/{id}`.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct AwaitDecision {
    /// While it is pending, wait up to this long (30 s at most) for that to end.
    pub wait_ms: u64,
}

/// `GET /v1/approvals/{id}`, and the answer to every write about one.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Approval<A = ToolCall> {
    pub id: String,
    pub state: ApprovalState,
    /// Why it is `void`.
    pub void_because: Option<VoidCause>,
    /// The name of the grant that asked.
    pub grant: String,
    /// Of that grant or, if an agent delegated it, of the nearest above it that an operator made.
    pub owner: String,
    /// With the policy's declared fields redacted.
    pub action: A,
    pub policy_version: u64,
    /// Why the policy asked, or did not.
    pub why: String,
    /// The rule that let it go ahead without a person, as `TOOL:LINE`.
    pub rule: Option<String>,
    /// The earlier request whose rejection answered this one.
    pub repeat_of: Option<String>,
    /// The token to which it is assigned. If absent, any approver may decide.
    pub approver: Option<String>,
    /// The token that may also decide, once it has escalated.
    pub backup: Option<String>,
    pub escalated: bool,
    /// Who last handed it to its approver, with their note.
    #[serde(default)]
    pub reassignment: Option<Cause>,
    /// While it is open: what holds its grant, so that it could not be claimed now.
    #[serde(default)]
    pub grant_hold: Option<Hold>,
    /// Whether its grant's tokens are held while it is pending.
    pub holds_tokens: bool,
    /// Whether a paused run is stored with it.
    pub has_run_state: bool,
    /// The revision of the request.
    pub revision: u64,
    #[schemars(with = "DateTime")]
    pub requested_at: Timestamp,
    #[schemars(with = "Option<DateTime>")]
    pub escalates_at: Option<Timestamp>,
    /// When it expires if nobody has decided.
    #[schemars(with = "Option<DateTime>")]
    pub deadline: Option<Timestamp>,
    /// The token of the person who decided.
    pub decided_by: Option<String>,
    #[schemars(with = "Option<DateTime>")]
    pub decided_at: Option<Timestamp>,
    /// Who withdrew it: `token:NAME` or `grant:NAME`.
    #[serde(default)]
    pub withdrawn_by: Option<String>,
    /// What was said of the decision or, once it is withdrawn, of that.
    pub reason: Option<String>,
    /// When it expires if it has not been claimed.
    #[schemars(with = "Option<DateTime>")]
    pub claim_by: Option<Timestamp>,
    #[schemars(with = "Option<DateTime>")]
    pub claimed_at: Option<Timestamp>,
    /// Whether another process claimed it, or the control plane had restarted by then.
    pub resumed: bool,
    /// What was said of the outcome.
    pub detail: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ApprovalState {
    /// Waiting for a person
    Pending,
    /// By a person or by the policy, and not yet claimed
    Approved,
    /// By a person or by the policy
    Rejected,
    /// Not decided, or not claimed, in time
    Expired,
    /// Cancelled before it was claimed
    Void,
    /// Claimed, with no outcome: it may be under way, or may have happened
    Unknown,
    Succeeded,
    Failed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum VoidCause {
    /// The action or its environment.
    ActionChanged,
    PolicyChanged,
    /// It was revoked or completed, or it expired.
    GrantStopped,
    KeyRotated,
    /// The store was restored from a backup, so it may have run since.
    Restored,
    Withdrawn,
    /// The token that approved it was revoked.
    ApproverRevoked,
}

impl ApprovalState {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Pending => "pending",
            Self::Approved => "approved",
            Self::Rejected => "rejected",
            Self::Expired => "expired",
            Self::Void => "void",
            Self::Unknown => "unknown",
            Self::Succeeded => "succeeded",
            Self::Failed => "failed",
        }
    }

    /// Whether it has not run, and still may.
    pub fn is_open(self) -> bool {
        matches!(self, Self::Pending | Self::Approved)
    }

    pub fn is_claimed(self) -> bool {
        matches!(self, Self::Unknown | Self::Succeeded | Self::Failed)
    }
}

impl VoidCause {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::ActionChanged => "action_changed",
            Self::PolicyChanged => "policy_changed",
            Self::GrantStopped => "grant_stopped",
            Self::KeyRotated => "key_rotated",
            Self::Restored => "restored",
            Self::Withdrawn => "withdrawn",
            Self::ApproverRevoked => "approver_revoked",
        }
    }

    pub fn explanation(self) -> &'static str {
        match self {
            Self::ActionChanged => "the action or its environment changed after it was asked for",
            Self::PolicyChanged => {
                "a new policy rules otherwise on it, so it must be asked for again"
            }
            Self::GrantStopped => "its grant was stopped",
            Self::KeyRotated => "the key that asked was rotated",
            Self::Restored => "the store was restored from a backup, so it may have run since",
            Self::Withdrawn => "it was withdrawn",
            Self::ApproverRevoked => "the token that approved it was revoked",
        }
    }
}

/// The query of `GET /v1/approvals`. An agent's key sees only its own subtree.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ApprovalQuery {
    pub state: Option<ApprovalState>,
    /// This grant and all below it.
    pub grant: Option<String>,
    /// Those assigned to this token, or escalated to it.
    pub approver: Option<String>,
    pub tool: Option<String>,
    pub call_id: Option<String>,
    /// The previous page's `next`.
    pub before: Option<u64>,
    /// The same, to read the oldest first. Begin with 0.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub after: Option<u64>,
    /// Those that wait for the caller: assigned to them, or to nobody if they may decide.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub mine: bool,
    /// Those that a person has decided.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub decided: bool,
    /// At most 200, which is the default.
    pub limit: Option<usize>,
}

/// The newest first, unless the query has `after`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ApprovalPage<A = ToolCall> {
    pub approvals: Vec<Approval<A>>,
    pub next: Option<u64>,
}

/// `GET /v1/approvals/stats`, over the requests that are kept.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct ApprovalStats {
    /// The time of the oldest.
    #[schemars(with = "Option<DateTime>")]
    pub since: Option<Timestamp>,
    pub waiting: u64,
    /// Of those, how many wait for the caller.
    #[serde(default)]
    pub mine: u64,
    pub longest_wait_ms: Option<u64>,
    /// By the policy alone.
    pub automatic: u64,
    /// These two count people's decisions.
    pub approved: u64,
    pub rejected: u64,
    /// Requests for an action that had been rejected already.
    pub repeats: u64,
    /// By the policy.
    #[serde(default)]
    pub denied: u64,
    pub escalated: u64,
    pub expired: u64,
    pub void: u64,
    /// Claimed, with no outcome.
    pub unknown: u64,
    /// Claimed after a restart of the agent or of the control plane.
    pub resumed: u64,
    /// From a request to a person's decision.
    pub decision_p50_ms: Option<u64>,
    pub decision_p90_ms: Option<u64>,
    pub decision_max_ms: Option<u64>,
}

/// On a stop's receipt: the actions of the grants that it reached.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct StoppedActions {
    /// They have an outcome.
    pub done: ActionList,
    /// Claimed, with no outcome. A stop cannot interrupt a tool.
    pub under_way: ActionList,
    /// Voided by this stop. A pause cancels none: they cannot be claimed until it ends.
    pub cancelled: ActionList,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct ActionList {
    pub count: u64,
    /// The newest 100.
    pub actions: Vec<ListedAction>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ListedAction {
    /// Its approval's.
    pub id: String,
    pub grant: String,
    pub tool: String,
    pub state: ApprovalState,
}
