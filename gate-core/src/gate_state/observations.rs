//! What an observing gate would have refused, gathered from its permits.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::usage::reported_model;
use crate::Reason;
use crate::metrics::Counters;
use crate::permit_state::PermitState;
use crate::protocol::{Instant, MAX_OBSERVATIONS, wire};

/// The table is sent whole, and this often, since a control plane keeps it only in memory.
const REPORT_PERIOD: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(super) struct Observations {
    /// Each with the reasons that it has been counted for.
    permits: Vec<(Arc<PermitState>, u32)>,
    /// By the reason, the grant and the model.
    requests: BTreeMap<(&'static str, u64, String), u64>,
    report_at: Instant,
}

impl Observations {
    pub(super) fn add_permit(&mut self, permit: &Arc<PermitState>) {
        self.permits.push((Arc::clone(permit), 0));
    }

    pub(super) fn gather(&mut self, counters: &Counters) {
        self.permits.retain_mut(|(permit, counted)| {
            // Read first, so that the reasons of a dropped permit are its last.
            let is_dropped = permit.is_dropped();
            for reason in permit.objections_since(counted) {
                counters.count_objection(reason);
                count(&mut self.requests, reason, permit);
            }
            !is_dropped
        });
    }

    pub(super) fn report(&mut self, now: Instant) -> Option<wire::Report> {
        if now < self.report_at || self.requests.is_empty() {
            return None;
        }
        self.report_at = now + REPORT_PERIOD;
        let rows =
            self.requests.iter().map(|((reason, grant, model), &requests)| wire::Observation {
                reason: (*reason).into(),
                grant: *grant,
                model: model.clone(),
                requests,
            });
        Some(wire::Report { observations: rows.collect(), ..wire::Report::default() })
    }
}

/// One row is kept for each reason, which takes the grants and models that find no room.
fn count(
    rows: &mut BTreeMap<(&'static str, u64, String), u64>,
    reason: Reason,
    permit: &PermitState,
) {
    let mut key = (reason.as_str(), permit.ticket.grant, reported_model(permit).to_owned());
    if rows.len() >= MAX_OBSERVATIONS - Reason::ALL.len() && !rows.contains_key(&key) {
        key = (reason.as_str(), 0, String::new());
    }
    *rows.entry(key).or_default() += 1;
}
