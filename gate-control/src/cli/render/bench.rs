//! What `haltgate bench stop` measured.

use lab::bench::{Percentiles, Replayed};

use super::layout::{count, micros, number, paragraphs, table};
use crate::cli::bench::stop::{Summary, Trace};

/// With fewer stops than this, p99.9 is only the maximum again.
const STOPS_FOR_THE_TAIL: u64 = 1000;

pub(in crate::cli) fn bench(summary: &Summary) -> String {
    let &Summary { stops, rate, gates, behind_schedule, fenced_receipts, lapses, .. } = summary;
    let row = |(to, times): (&str, Percentiles)| {
        let Percentiles { p50_us, p99_us, p99_9_us, max_us } = times;
        [to.to_owned(), micros(p50_us), micros(p99_us), micros(p99_9_us), micros(max_us)]
    };
    let rows = [
        ("first gate refuses", summary.first_gate),
        ("last gate refuses", summary.last_gate),
        ("receipt", summary.receipt),
    ];
    let if_any =
        |amount, noun, rest| (amount > 0).then(|| format!("{} {rest}", count(amount, noun)));
    let (run, gates) = (count(stops, "stop"), count(gates as u64, "gate"));
    let notes = [
        Some(format!("{run}, at {} a second, on {gates}.", number(rate.into()))),
        (stops < STOPS_FOR_THE_TAIL).then(|| "That is too few for p99.9 to mean much.".to_owned()),
        if_any(behind_schedule, "stop", "left behind schedule; the wait is in the figures."),
        if_any(fenced_receipts, "receipt", "waited for a silent gate's lease to run out."),
        if_any(lapses, "lease", "ran out; this machine or the control plane is overloaded."),
        summary.trace.as_ref().map(trace),
    ];
    let notes = Vec::from_iter(notes.into_iter().flatten()).join("\n");
    let header = ["FROM REVOKE SENT TO", "P50", "P99", "P99.9", "MAX"];
    paragraphs([Some(table(header, rows.map(row))), Some(notes)])
}

fn trace(&Trace { requests, replayed, .. }: &Trace) -> String {
    let Replayed { admitted, refused, tokens } = replayed;
    format!(
        "Meanwhile the gates admitted {} of the trace's {}, refused {}, and allowed {}.",
        number(admitted),
        count(requests, "request"),
        number(refused),
        count(tokens, "token")
    )
}
