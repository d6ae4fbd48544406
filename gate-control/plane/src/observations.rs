//! What observing gates would have refused. Each sends its whole table every second, so it is kept
//! only in memory.

use gate_protocol::{MAX_MODEL_BYTES, MAX_OBSERVATIONS, wire};
use ledger::{GateId, GrantId};
use model::secret;
use serde::{Deserialize, Serialize};

use super::{Dismissal, Plane};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Observation {
    pub reason: String,
    pub grant: Option<GrantId>,
    /// Empty if it is unknown.
    pub model: String,
    pub requests: u64,
}

impl Plane {
    pub(super) fn take_observations(
        &mut self,
        gate: GateId,
        rows: Vec<wire::Observation>,
    ) -> Result<(), Dismissal> {
        if rows.len() > MAX_OBSERVATIONS
            || rows.iter().any(|it| it.model.len().max(it.reason.len()) > MAX_MODEL_BYTES)
        {
            return Err(Dismissal::Violation("it observed too much, or too long a model"));
        }
        if let Some(tracked) = self.roster.get_mut(&gate).filter(|_| !rows.is_empty()) {
            let rows =
                rows.into_iter().map(|wire::Observation { reason, grant, model, requests }| {
                    // A client chooses the model.
                    let (grant, model) =
                        ((grant != 0).then_some(GrantId(grant)), secret::redact(model));
                    Observation { reason, grant, model, requests }
                });
            (tracked.observations, tracked.are_observations_unsent) = (rows.collect(), true);
        }
        Ok(())
    }
}
