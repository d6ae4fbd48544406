//! What each recent stop did to this gate's requests, for its receipt.

use std::collections::BTreeMap;
use std::sync::Arc;

use gate_protocol::wire;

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
    reported: Option<wire::Impact>,
}

impl Impacts {
    pub(super) fn count_cut(&mut self, revision: u64, permit: &Arc<PermitState>) {
        let impact = self.0.entry(revision).or_default();
        impact.cut += 1;
        impact.open.push(Arc::clone(permit));
        if self.0.len() > TRACKED_STOPS {
            self.0.pop_first();
        }
    }

    /// Those that have changed since they were last reported.
    pub(super) fn report(&mut self) -> Vec<wire::Impact> {
        let changed = self.0.iter_mut().filter_map(|(&revision, impact)| {
            impact.open.retain(|permit| !permit.is_closed());
            impact.open.shrink_to(2 * impact.open.len());
            let current =
                wire::Impact { revision, cut: impact.cut, open: impact.open.len() as u64 };
            (impact.reported.replace(current) != Some(current)).then_some(current)
        });
        changed.collect()
    }

    pub(super) fn report_again(&mut self) {
        self.0.values_mut().for_each(|impact| impact.reported = None);
    }
}
