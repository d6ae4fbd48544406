//! The fleet's switch, and its gates.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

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
    pub connected: bool,
    /// The last revision that it confirmed to this run of the control plane.
    pub revision: Option<u64>,
    /// Since it was last granted a lease by this run.
    pub lease_age_ms: Option<u64>,
    /// Tokens that it has borrowed, and neither spent nor returned.
    pub lent: u64,
}
