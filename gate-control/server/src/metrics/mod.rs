//! The control plane's metrics. Anyone may read them, so they name no gate or person, and a grant
//! only by its id.

mod reached_limits;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use driver::{CompletedStop, View};
use metrics::{counter, describe_counter, describe_gauge, describe_histogram, gauge, histogram};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusRecorder};
use plane::GateHealth::{self, Live, Lost, Silent, StruckOff, Syncing};

use self::reached_limits::ReachedLimits;
use crate::present;

const STOP_SECONDS: [f64; 13] =
    [0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 0.5, 1.0, 5.0, 10.0];
const GATE_STATES: [GateHealth; 5] = [Live, Syncing, Silent, StruckOff, Lost];

/// One server's own, since a process may run several.
#[derive(Clone, Debug)]
pub struct Metrics {
    recorder: Arc<PrometheusRecorder>,
    limits: Arc<Mutex<ReachedLimits>>,
}

/// What became of one attempt at a webhook, or of an event that was given up.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Delivery {
    Delivered,
    Failed,
    Dropped,
}

impl Default for Metrics {
    fn default() -> Self {
        let builder = PrometheusBuilder::new().set_buckets(&STOP_SECONDS).unwrap_or_default();
        let metrics = Self { recorder: builder.build_recorder().into(), limits: Arc::default() };
        metrics.record(describe);
        metrics
    }
}

impl Metrics {
    pub(crate) fn note_write(&self, action: String) {
        self.record(|| counter!("haltgate_writes_total", "action" => action).increment(1));
    }

    pub(crate) fn note_stop(&self, CompletedStop { confirmed, fenced, took }: CompletedStop) {
        self.record(|| {
            histogram!("haltgate_stop_seconds").record(took);
            count_gates(confirmed, fenced);
        });
        // Samples would otherwise pile up until a scrape, which may never come.
        self.recorder.handle().run_upkeep();
    }

    pub(crate) fn note_delivery(&self, delivery: Delivery) {
        self.record(|| count_deliveries(delivery, 1));
    }

    pub(crate) fn note_backlog(&self, events: usize) {
        self.record(|| gauge!("haltgate_webhook_backlog").set(events as f64));
    }

    pub(crate) fn note_state(&self, view: &View<'_>) {
        self.record(|| set_gauges(view));
        self.limits().refresh(view);
    }

    pub(crate) fn note_store(&self, is_up: bool) {
        self.record(|| gauge!("haltgate_store_up").set(u8::from(is_up)));
    }

    /// In Prometheus's text format.
    pub(crate) fn render(&self) -> String {
        self.recorder.handle().render() + self.limits().text()
    }

    fn limits(&self) -> MutexGuard<'_, ReachedLimits> {
        self.limits.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn record(&self, record: impl FnOnce()) {
        metrics::with_local_recorder(&*self.recorder, record);
    }
}

fn set_gauges(view: &View<'_>) {
    let (ledger, gates) = (view.ledger, view.fleet.gates());
    let meta = ledger.meta();
    gauge!("haltgate_revision").set(meta.revision as f64);
    gauge!("haltgate_lease_seconds").set(Duration::from_millis(meta.lease_ms));
    gauge!("haltgate_fleet_paused").set(u8::from(meta.fleet_paused));
    gauge!("haltgate_models_paused").set(meta.paused_models.len() as f64);
    gauge!("haltgate_grants").set(ledger.tree().len() as f64);
    gauge!("haltgate_writes_waiting").set(view.fleet.waiting_writes() as f64);
    for state in GATE_STATES {
        let count = gates.iter().filter(|gate| gate.health == state).count();
        gauge!("haltgate_gates", "state" => present::gate_state(state)).set(count as f64);
    }
    let pending = || ledger.approvals().open().filter(|it| it.is_pending());
    let waits = pending().map(|it| view.now.duration_since(it.requested_at).as_secs_f64());
    gauge!("haltgate_approvals_pending").set(pending().count() as f64);
    gauge!("haltgate_approval_longest_wait_seconds").set(waits.fold(0.0, f64::max));
}

fn count_gates(confirmed: u64, fenced: u64) {
    for (outcome, gates) in [("confirmed", confirmed), ("fenced", fenced)] {
        counter!("haltgate_stop_gates_total", "outcome" => outcome).increment(gates);
    }
}

fn count_deliveries(delivery: Delivery, count: u64) {
    let outcome = match delivery {
        Delivery::Delivered => "delivered",
        Delivery::Failed => "failed",
        Delivery::Dropped => "dropped",
    };
    counter!("haltgate_webhook_deliveries_total", "outcome" => outcome).increment(count);
}

fn describe() {
    for (name, help) in [
        ("haltgate_store_up", "1 if the store can be used. Otherwise no lease is granted."),
        ("haltgate_revision", "The log's last revision."),
        ("haltgate_lease_seconds", "The length of a lease."),
        ("haltgate_fleet_paused", "1 while the fleet-wide switch is on."),
        ("haltgate_models_paused", "Models that are paused."),
        ("haltgate_grants", "Grants in memory: those that are live, and the latest to have ended."),
        ("haltgate_gates", "Gates, by state."),
        ("haltgate_writes_waiting", "Writes that are committed, and wait for a gate."),
        ("haltgate_approvals_pending", "Requests that wait for a person."),
        ("haltgate_approval_longest_wait_seconds", "The age of the oldest pending request."),
        ("haltgate_webhook_backlog", "Events that wait to be delivered."),
    ] {
        describe_gauge!(name, help);
    }
    describe_counter!("haltgate_writes_total", "Writes that were answered, by action.");
    describe_counter!("haltgate_stop_gates_total", "Gates on stops' receipts, by outcome.");
    describe_counter!("haltgate_webhook_deliveries_total", "Attempts at webhooks, by outcome.");
    describe_histogram!("haltgate_stop_seconds", "From a stop's arrival to its complete receipt.");

    // A counter that first appears at 1 shows no increase, and would raise no alert.
    count_gates(0, 0);
    for delivery in [Delivery::Delivered, Delivery::Failed, Delivery::Dropped] {
        count_deliveries(delivery, 0);
    }
    gauge!("haltgate_webhook_backlog").set(0);
    _ = histogram!("haltgate_stop_seconds");
}
