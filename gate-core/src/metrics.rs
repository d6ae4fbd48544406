//! What a gate counts. Admission and the replica write here; checks never do.

use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::gate::Status;
use crate::verdict::Reason;

/// A reading of one gate's counters. It displays in Prometheus's text format.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Metrics {
    pub status: Status,
    /// Admissions refused, for each reason.
    pub refusals: Vec<(Reason, u64)>,
    /// Open permits that a stop or a pause reached.
    pub streams_cut: u64,
    /// How often the lease has run out, however briefly.
    pub lapses: u64,
}

impl fmt::Display for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = family(f, "lease_remaining_seconds", "gauge", "Zero while the gate is stale.")?;
        writeln!(f, "{name} {}", self.status.lease_remaining.as_secs_f64())?;
        let name = family(f, "revision", "gauge", "The last revision applied.")?;
        writeln!(f, "{name} {}", self.status.revision)?;
        let name = family(f, "streams_cut_total", "counter", "Open permits that a stop reached.")?;
        writeln!(f, "{name} {}", self.streams_cut)?;
        let name = family(f, "lapses_total", "counter", "Times that the lease ran out.")?;
        writeln!(f, "{name} {}", self.lapses)?;
        let name = family(f, "refusals_total", "counter", "Admissions refused.")?;
        self.refusals.iter().try_for_each(|(why, n)| writeln!(f, "{name}{{reason=\"{why}\"}} {n}"))
    }
}

/// Opens a family of samples, and returns its full name.
fn family(
    f: &mut fmt::Formatter<'_>,
    name: &str,
    kind: &str,
    help: &str,
) -> Result<String, fmt::Error> {
    let name = format!("haltgate_gate_{name}");
    writeln!(f, "# HELP {name} {help}\n# TYPE {name} {kind}")?;
    Ok(name)
}

/// Every access is Relaxed, since a count publishes nothing but itself.
#[derive(Debug, Default)]
pub(crate) struct Counters {
    refusals: [AtomicU64; Reason::ALL.len()],
    streams_cut: AtomicU64,
    lapses: AtomicU64,
}

impl Counters {
    pub(crate) fn count_refusal(&self, reason: Reason) {
        if let Some((_, count)) = self.by_reason().find(|(counted, _)| *counted == reason) {
            count.fetch_add(1, Relaxed);
        }
    }

    pub(crate) fn count_cut(&self) {
        self.streams_cut.fetch_add(1, Relaxed);
    }

    pub(crate) fn count_lapse(&self) {
        self.lapses.fetch_add(1, Relaxed);
    }

    pub(crate) fn read(&self, status: Status) -> Metrics {
        let refusals = self.by_reason().map(|(reason, count)| (reason, count.load(Relaxed)));
        let (streams_cut, lapses) = (self.streams_cut.load(Relaxed), self.lapses.load(Relaxed));
        Metrics { status, refusals: refusals.collect(), streams_cut, lapses }
    }

    fn by_reason(&self) -> impl Iterator<Item = (Reason, &AtomicU64)> {
        Reason::ALL.iter().copied().zip(&self.refusals)
    }
}
