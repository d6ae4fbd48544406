//! What a gate counts. Admission and the link write here; checks never do.
//!
//! The host reads the counts when it is scraped. Were the link to push them, a frozen link would go
//! on showing a lease, and it would be calling into the host.

use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::status::Status;
use crate::verdict::Reason;

/// A reading of one gate's counters. It displays in Prometheus's text format.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Metrics {
    pub status: Status,
    /// How long the last answer to a heartbeat took. It comes behind every earlier change, so a stop
    /// made at that time would have been no slower.
    pub lag: Duration,
    /// Admissions refused, for each reason.
    pub refusals: Vec<(Reason, u64)>,
    /// Requests that an observer would have refused or held, for each reason.
    pub would_refuse: Vec<(Reason, u64)>,
    /// Open permits that a stop or a pause reached.
    pub streams_cut: u64,
    /// How often the lease has run out, however briefly.
    pub lapses: u64,
}

impl Metrics {
    /// Gives this reading to the `metrics` crate's recorder. Call it before each scrape, or on a
    /// timer, and for one gate only.
    #[cfg(feature = "metrics")]
    pub fn record(&self) {
        use ::metrics::{counter, describe_counter, describe_gauge, gauge};

        for (name, help, value) in self.families() {
            match value {
                Value::Gauge(value) => {
                    describe_gauge!(name, help);
                    gauge!(name).set(value);
                }
                Value::Count(count) => {
                    describe_counter!(name, help);
                    counter!(name).absolute(count);
                }
                Value::ByReason(counts) => {
                    describe_counter!(name, help);
                    for (reason, count) in counts {
                        counter!(name, "reason" => reason.as_str()).absolute(*count);
                    }
                }
            }
        }
    }

    /// Each metric's name, help and value.
    fn families(&self) -> [(&'static str, &'static str, Value<'_>); 9] {
        [
            (
                "haltgate_gate_ready",
                "1 unless the gate refuses every key.",
                Value::Gauge(u8::from(self.status.is_ready()).into()),
            ),
            (
                "haltgate_gate_observing",
                "1 if the gate enforces nothing.",
                Value::Gauge(u8::from(self.status.is_observing).into()),
            ),
            (
                "haltgate_gate_would_refuse_total",
                "Requests that an observer would have refused or held.",
                Value::ByReason(&self.would_refuse),
            ),
            (
                "haltgate_gate_lease_remaining_seconds",
                "Zero while the gate is stale.",
                Value::Gauge(self.status.lease_remaining.as_secs_f64()),
            ),
            (
                "haltgate_gate_lag_seconds",
                "How long the last answer to a heartbeat took.",
                Value::Gauge(self.lag.as_secs_f64()),
            ),
            (
                "haltgate_gate_revision",
                "The last revision applied.",
                Value::Gauge(self.status.revision as f64),
            ),
            (
                "haltgate_gate_streams_cut_total",
                "Open permits that a stop reached.",
                Value::Count(self.streams_cut),
            ),
            (
                "haltgate_gate_lapses_total",
                "Times that the lease ran out.",
                Value::Count(self.lapses),
            ),
            (
                "haltgate_gate_refusals_total",
                "Requests refused, at admission or later for a budget.",
                Value::ByReason(&self.refusals),
            ),
        ]
    }
}

impl fmt::Display for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (name, help, value) in self.families() {
            let kind = if matches!(value, Value::Gauge(_)) { "gauge" } else { "counter" };
            writeln!(f, "# HELP {name} {help}\n# TYPE {name} {kind}")?;
            match value {
                Value::Gauge(value) => writeln!(f, "{name} {value}")?,
                Value::Count(count) => writeln!(f, "{name} {count}")?,
                Value::ByReason(counts) => {
                    for (reason, count) in counts {
                        writeln!(f, "{name}{{reason=\"{reason}\"}} {count}")?;
                    }
                }
            }
        }
        Ok(())
    }
}

enum Value<'a> {
    Gauge(f64),
    Count(u64),
    ByReason(&'a [(Reason, u64)]),
}

/// Every access is Relaxed, since a count publishes nothing but itself.
#[derive(Debug, Default)]
pub(crate) struct Counters {
    refusals: [AtomicU64; Reason::ALL.len()],
    objections: [AtomicU64; Reason::ALL.len()],
    streams_cut: AtomicU64,
    lapses: AtomicU64,
    lag_ns: AtomicU64,
}

impl Counters {
    pub(crate) fn count_refusal(&self, reason: Reason) {
        count(&self.refusals, reason);
    }

    pub(crate) fn count_objection(&self, reason: Reason) {
        count(&self.objections, reason);
    }

    pub(crate) fn count_cut(&self) {
        self.streams_cut.fetch_add(1, Relaxed);
    }

    pub(crate) fn count_lapse(&self) {
        self.lapses.fetch_add(1, Relaxed);
    }

    pub(crate) fn set_lag(&self, lag: Duration) {
        self.lag_ns.store(lag.as_nanos().try_into().unwrap_or(u64::MAX), Relaxed);
    }

    pub(crate) fn read(&self, status: Status) -> Metrics {
        let [refusals, would_refuse] = [&self.refusals, &self.objections].map(|counts| {
            by_reason(counts).map(|(reason, it)| (reason, it.load(Relaxed))).collect()
        });
        let (streams_cut, lapses) = (self.streams_cut.load(Relaxed), self.lapses.load(Relaxed));
        let lag = Duration::from_nanos(self.lag_ns.load(Relaxed));
        Metrics { status, lag, refusals, would_refuse, streams_cut, lapses }
    }
}

fn count(counts: &[AtomicU64], reason: Reason) {
    if let Some((_, count)) = by_reason(counts).find(|(counted, _)| *counted == reason) {
        count.fetch_add(1, Relaxed);
    }
}

fn by_reason(counts: &[AtomicU64]) -> impl Iterator<Item = (Reason, &AtomicU64)> {
    Reason::ALL.iter().copied().zip(counts)
}
