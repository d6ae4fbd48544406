//! What one measurement of a fleet found.

use serde::Serialize;

use super::Resources;
use crate::bench::Percentiles;
use crate::bench::gates::Served;

#[derive(Clone, Debug, Serialize)]
pub struct Report {
    pub duration_ms: u64,
    pub lease_ms: u64,
    /// How often any gate's lease ran out.
    pub lapses: u64,
    /// The same, between the gates' start and this measurement.
    pub earlier_lapses: u64,
    #[serde(flatten)]
    pub served: Served,
    #[serde(flatten)]
    pub calls: Calls,
    pub control_plane: Resources,
    /// All of them together, with the threads that step the streams.
    pub gate_processes: Resources,
    /// All of its members together.
    pub etcd: Option<Resources>,
    /// New ones.
    pub audit_entries: u64,
    /// At the end.
    pub store_bytes: u64,
    pub store_growth_bytes: i64,
    pub store_growth_bytes_per_day: i64,
}

/// `None` where the rate was zero.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Calls {
    pub sub_agents: Option<Achieved>,
    pub approvals: Option<Achieved>,
    pub writes: Option<Achieved>,
    pub stops: Option<Achieved>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Achieved {
    pub done: u64,
    pub per_second: f64,
    /// Of those that were done. A stop is timed to its receipt.
    #[serde(flatten)]
    pub latency: Percentiles,
    pub failed: u64,
    pub first_failure: Option<String>,
}
