//! What each recent stop did to this gate's requests, for its receipt.

use std::collections::BTreeMap;
use std::sync::Arc;

use gate_protocol::{MAX_CUT_REQUESTS, wire};

use super::usage::reported_model;
use crate::permit_state::PermitState;

/// Older stops keep the last count of open requests that was reported.
const TRACKED_STOPS: usize = 256;

/// By the stop's revision.
#[derive(Debug, Default)]
pub(super) struct Impacts(BTreeMap<u64, Impact>);

#[derive(Debug, Default)]
struct Impact {
    cut: u64,
    open: Vec<Arc<PermitState>>,
    requests: Vec<wire::CutRequest>,
    /// The counts of those cut, and of those open.
    reported: Option<(u64, u64)>,
}

impl Impacts {
    pub(super) fn count_cut(&mut self, revision: u64, permit: &Arc<PermitState>) {
        let impact = self.0.entry(revision).or_default();
        impact.cut += 1;
        impact.open.push(Arc::clone(permit));
        if impact.requests.len() < MAX_CUT_REQUESTS {
            impact.requests.push(wire::CutRequest {
                grant: permit.ticket.grant,
                model: reported_model(permit).to_owned(),
                request_id: permit.request_id.get().cloned().unwrap_or_default(),
            });
        }
        if self.0.len() > TRACKED_STOPS {
            self.0.pop_first();
        }
    }

    /// Those that have changed since they were last reported.
    pub(super) fn report(&mut self) -> Vec<wire::Impact> {
        let changed = self.0.iter_mut().filter_map(|(&revision, impact)| {
            impact.open.retain(|permit| !permit.is_closed());
            impact.open.shrink_to(2 * impact.open.len());
            let (cut, open) = (impact.cut, impact.open.len() as u64);
            let before = impact.reported.replace((cut, open));
            (before != Some((cut, open))).then(|| {
                let has_more = before.is_none_or(|(known, _)| known != cut);
                let requests = if has_more { impact.requests.clone() } else { Vec::new() };
                wire::Impact { revision, cut, open, requests }
            })
        });
        changed.collect()
    }

    pub(super) fn report_again(&mut self) {
        self.0.values_mut().for_each(|impact| impact.reported = None);
    }
}
