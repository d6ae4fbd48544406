//! The fleet's switch, and its gates.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Cause, DateTime};

/// `GET /v1/fleet`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Fleet {
    pub paused: bool,
    /// Each is held by a switch of its own, which `resume --all` leaves alone.
    #[serde(default)]
    pub paused_models: Vec<String>,
    pub version: u64,
    pub lease_ms: u64,
    pub revision: u64,
    /// The receipts of the last 100 stops, oldest first.
    pub recent_stops: Vec<u64>,
    /// Each switch that is on.
    #[serde(default)]
    pub pauses: Vec<Pause>,
    #[serde(default)]
    pub gates: GateCounts,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Pause {
    /// Absent for the whole fleet.
    pub model: Option<String>,
    /// Of the write that paused it.
    pub revision: u64,
    pub cause: Cause,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct GateCounts {
    pub live: u64,
    /// Of those, the ones that do not only observe.
    pub enforcing: u64,
    /// All the others. One that is lost counts until it returns or is forgotten.
    pub in_trouble: u64,
    /// Of either kind, those that enforce nothing.
    pub observing: u64,
}

/// The optional body of `POST /v1/gates/{gate}/forget`, where `{gate}` is a name or an id.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Forgetting {
    pub reason: Option<String>,
}

/// `GET /v1/gates`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Gates {
    pub gates: Vec<Gate>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Gate {
    pub gate: String,
    pub id: String,
    /// `live`; `syncing`; `silent`, with its lease run out; `struck_off`; or `lost`, when writes no
    /// longer wait for it.
    pub state: String,
    /// Unless it is live and enforces: what that means, and what ends it.
    #[serde(default)]
    pub state_detail: Option<String>,
    #[serde(default)]
    #[schemars(with = "Option<DateTime>")]
    pub state_since: Option<Timestamp>,
    pub connected: bool,
    /// The last revision that it confirmed to this run of the control plane.
    pub revision: Option<u64>,
    /// Since it was last granted a lease by this run.
    pub lease_age_ms: Option<u64>,
    /// Tokens that it has borrowed, and neither spent nor returned.
    pub lent: u64,
    /// The name of the token that it last connected with.
    #[serde(default)]
    pub token: Option<String>,
    /// Whether it enforces nothing.
    #[serde(default)]
    pub observes: bool,
    /// What an observer has let through since it started, the most requests first.
    #[serde(default)]
    pub would_refuse: Vec<Observation>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Observation {
    /// What a gate that enforces would have said.
    pub reason: String,
    /// Absent for an unknown key, and once a gate has seen too many to tell apart.
    pub grant: Option<String>,
    pub model: Option<String>,
    pub requests: u64,
}
