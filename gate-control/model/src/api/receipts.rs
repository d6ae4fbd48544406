//! What a write achieved, gate by gate.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{DateTime, State, StoppedActions};

/// What a write achieved. `GET /v1/receipts/{id}` returns it again, brought up to date.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Receipt {
    /// The write's revision in the audit trail.
    pub id: u64,
    /// An [`Action`](super::Action), or another write's name, such as `create` or `pause-all`.
    pub action: String,
    #[schemars(with = "DateTime")]
    pub at: Timestamp,
    /// `token:NAME` or `grant:NAME`.
    pub actor: String,
    pub reason: Option<String>,
    /// The model that it paused or resumed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    /// Whether every gate has confirmed or is fenced. A stop that met an observer never is.
    pub complete: bool,
    /// How many of the gates enforce nothing. The first 32 are among `gates`.
    #[serde(default)]
    pub observers: u64,
    /// The first 1,000 of the grants affected, those below the named ones included.
    pub grants: Vec<String>,
    pub grants_affected: u64,
    /// The version that the write gave its grant, its selection or the fleet's switch.
    pub version: Option<u64>,
    /// What those grants had spent, as far as gates had reported.
    pub tokens_spent: u64,
    /// With more than 32 gates, only the slowest, and those that did not confirm or that cut something.
    pub gates: Vec<GateOutcome>,
    /// How many more gates have confirmed.
    #[serde(default)]
    pub gates_unlisted: u64,
    /// Set if the control plane stopped before it had stored what each gate did. The write is then
    /// complete once every lease from before it has run out.
    #[serde(default)]
    pub gates_unknown: bool,
    /// How many gates were lost already, so that it did not wait for them. They deny everything.
    #[serde(default)]
    pub gates_lost: u64,
    /// The names of the first eight.
    #[serde(default)]
    pub lost_gates: Vec<String>,
    /// For a write that loosens, such as `resume`: the first ten things that hold its grants now.
    #[serde(default)]
    pub still_held: Vec<Hold>,
    /// Requests that it cut: up to 32 of each gate's, and 100 in all.
    #[serde(default)]
    pub requests: Vec<CutRequest>,
    /// On a stop's receipt: what had become of those grants' actions.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub actions: Option<StoppedActions>,
    /// What a stop does not do.
    pub notice: Option<String>,
    /// The new key or token, from `create`, `rotate` and `create-token`. Never shown again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Hold {
    /// The grant that imposes it, or `*` for a switch of the fleet.
    pub source: String,
    pub state: State,
    /// Why, and what ends it.
    pub detail: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct GateOutcome {
    /// The gate's name.
    pub gate: String,
    pub id: String,
    pub outcome: Outcome,
    /// From the command's arrival to this outcome.
    pub latency_us: Option<u64>,
    /// Requests that were open when the stop reached this gate. Unknown until the gate says.
    pub cut: Option<u64>,
    /// Of those, how many the engine has yet to end. They release nothing. Unknown if an earlier
    /// stop had cut them all: that one's receipt keeps the count.
    pub open: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct CutRequest {
    /// The gate's name.
    pub gate: String,
    pub grant: String,
    pub model: Option<String>,
    /// What the engine calls it.
    pub request_id: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Outcome {
    /// The gate has applied the write, and none of its other streams has a lease from before it.
    Confirmed,
    /// Its leases from before the write have run out, so it has applied it or denies everything.
    Fenced,
    /// Neither was seen.
    Pending,
    /// The gate enforces nothing.
    Observing,
}

impl Outcome {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Confirmed => "confirmed",
            Self::Fenced => "fenced",
            Self::Pending => "pending",
            Self::Observing => "observing",
        }
    }
}
