//! The grants that are at a limit of their own. Each reading has a recorder to itself, so that a
//! grant's series ends when its limit does.

use std::time::{Duration, Instant};

use driver::View;
use ledger::Reached;
use metrics::{describe_gauge, gauge};
use metrics_exporter_prometheus::PrometheusBuilder;
use model::api::State;

use crate::present;

/// The most that have a series of their own.
const NAMED_GRANTS: usize = 100;
/// A reading looks at every grant that has limits. It may take this fraction of the driver's time.
const SHARE: u32 = 200;

#[derive(Debug, Default)]
pub(super) struct ReachedLimits {
    text: String,
    due_at: Option<Instant>,
}

impl ReachedLimits {
    /// In Prometheus's text format.
    pub(super) fn text(&self) -> &str {
        &self.text
    }

    pub(super) fn refresh(&mut self, view: &View<'_>) {
        let began = Instant::now();
        if self.due_at.is_none_or(|at| began >= at) {
            let recorder = PrometheusBuilder::new().build_recorder();
            metrics::with_local_recorder(&recorder, || set_gauges(view));
            self.text = recorder.handle().render();
            self.due_at = Some(began + (began.elapsed() * SHARE).min(Duration::from_secs(30)));
        }
    }
}

fn set_gauges(&View { ledger, now, .. }: &View<'_>) {
    describe_gauge!(
        "haltgate_grants_at_limit",
        "Grants that are at a limit of their own, by state."
    );
    describe_gauge!("haltgate_limit_reached", "1 for each of the first 100, with what ends it.");
    let reached = ledger.metered_grants().filter_map(|grant| {
        let (state, ends) = match ledger.reached(grant, now) {
            _ if grant.unattended => (State::Unattended, "check_in"),
            Some(it @ Reached::Budget { balance, .. }) => {
                (present::state_of(it), balance.resets_at.map_or("top_up", |_| "period"))
            }
            other => (present::state_of(other?), "refill"),
        };
        (!ledger.state(grant.id).0.is_ended()).then_some((grant.id, state, ends))
    });
    let reached = Vec::from_iter(reached);
    for state in [State::Throttled, State::Exhausted, State::Unattended] {
        let count = reached.iter().filter(|it| it.1 == state).count();
        gauge!("haltgate_grants_at_limit", "state" => state.as_str()).set(count as f64);
    }
    for (id, state, ends) in reached.into_iter().take(NAMED_GRANTS) {
        let grant = format!("id:{id}");
        gauge!("haltgate_limit_reached", "grant" => grant, "state" => state.as_str(), "ends" => ends).set(1);
    }
}
