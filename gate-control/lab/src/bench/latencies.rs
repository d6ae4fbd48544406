//! From what the sender and the receivers noted, to histograms.

use std::io;
use std::time::Duration;

use gate_core::protocol::Instant;
use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

use super::Timing;

/// When the first and the last of several receivers learned of one call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span {
    first_ns: u64,
    last_ns: u64,
}

impl Span {
    pub fn at(time: Instant) -> Self {
        Self { first_ns: time.as_nanos(), last_ns: time.as_nanos() }
    }

    /// Merges the receivers' lists, call by call.
    pub fn merge(receivers: impl IntoIterator<Item = Vec<Self>>) -> Vec<Self> {
        let widen = |(a, b): (Self, Self)| Self {
            first_ns: a.first_ns.min(b.first_ns),
            last_ns: a.last_ns.max(b.last_ns),
        };
        let merged = receivers.into_iter().reduce(|a, b| a.into_iter().zip(b).map(widen).collect());
        merged.unwrap_or_default()
    }
}

/// One call, with its times counted from its sending.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sample {
    pub sent: Instant,
    pub first: Duration,
    pub last: Duration,
    pub answer: Duration,
    pub was_behind: bool,
}

impl Sample {
    /// An error unless each call has a span, and that begins after the call.
    pub fn pair(timings: &[Timing], spans: &[Span]) -> io::Result<Vec<Self>> {
        if timings.len() != spans.len() {
            return Err(io::Error::other("a receiver did not report every stop"));
        }
        let sample = |(&Timing { sent, answered, was_behind }, span): (&Timing, &Span)| {
            let [first, last] = [span.first_ns, span.last_ns].map(Instant::from_nanos);
            if first < sent {
                let message = "a gate refused before the stop was sent; was the fleet paused?";
                return Err(io::Error::other(message));
            }
            let [first, last, answer] = [first, last, answered].map(|time| time.since(sent));
            Ok(Self { sent, first, last, answer, was_behind })
        };
        timings.iter().zip(spans).map(sample).collect()
    }
}

#[derive(Clone, Debug, Default)]
pub struct Latencies {
    pub first: Distribution,
    pub last: Distribution,
    pub answer: Distribution,
    /// How many calls were sent behind the schedule.
    pub behind: u64,
}

impl Extend<Sample> for Latencies {
    fn extend<I: IntoIterator<Item = Sample>>(&mut self, samples: I) {
        for sample in samples {
            self.first.record(sample.first);
            self.last.record(sample.last);
            self.answer.record(sample.answer);
            self.behind += u64::from(sample.was_behind);
        }
    }
}

/// An HDR histogram of times, good to three digits.
#[derive(Clone, Debug)]
pub struct Distribution(Histogram<u64>);

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Percentiles {
    pub p50_us: u64,
    pub p99_us: u64,
    pub p99_9_us: u64,
    pub max_us: u64,
}

impl Default for Distribution {
    fn default() -> Self {
        let histogram = Histogram::new_with_max(u64::MAX, 3);
        Self(histogram.expect("three digits, over any range, are within the library's limits"))
    }
}

impl Distribution {
    pub fn record(&mut self, time: Duration) {
        self.0.saturating_record(time.as_nanos().try_into().unwrap_or(u64::MAX));
    }

    pub fn count(&self) -> u64 {
        self.0.len()
    }

    /// The time within which this share of the calls fell.
    pub fn quantile(&self, share: f64) -> Duration {
        Duration::from_nanos(self.0.value_at_quantile(share))
    }

    pub fn percentiles(&self) -> Percentiles {
        let micros = |share| self.0.value_at_quantile(share).div_ceil(1000);
        let [p50_us, p99_us, p99_9_us, max_us] = [0.5, 0.99, 0.999, 1.0].map(micros);
        Percentiles { p50_us, p99_us, p99_9_us, max_us }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIMING: Timing = Timing {
        sent: Instant::from_nanos(100),
        answered: Instant::from_nanos(900),
        was_behind: false,
    };

    fn heard(times: &[u64]) -> Vec<Span> {
        times.iter().map(|&time| Span::at(Instant::from_nanos(time))).collect()
    }

    #[test]
    fn first_and_last_are_taken_for_each_call_over_all_receivers() {
        let spans = Span::merge([heard(&[300, 800]), heard(&[500, 200]), heard(&[400, 400])]);
        let samples = Sample::pair(&[TIMING; 2], &spans).unwrap();
        let nanos = |it: &Sample| [it.first, it.last, it.answer].map(|time| time.as_nanos());
        assert_eq!(Vec::from_iter(samples.iter().map(nanos)), [[200, 400, 800], [100, 700, 800]]);
    }

    #[test]
    fn news_that_is_missing_or_early_is_no_sample() {
        let short = Span::merge([heard(&[300, 300]), heard(&[300])]);
        assert!(Sample::pair(&[TIMING; 2], &short).is_err());
        assert!(Sample::pair(&[TIMING], &heard(&[99])).is_err());
    }

    #[test]
    fn percentiles_show_a_rare_stall() {
        let mut times = Distribution::default();
        for (micros, count) in [(10, 1900), (20, 90), (30, 9), (400, 1)] {
            (0..count).for_each(|_| times.record(Duration::from_nanos(micros * 1000 - 500)));
        }
        let Percentiles { p50_us, p99_us, p99_9_us, max_us } = times.percentiles();
        assert_eq!([p50_us, p99_us, p99_9_us, max_us], [10, 20, 30, 400]);
    }
}
