//! What `haltgate bench fleet` measured.

use lab::bench::fleet::{Achieved, Calls, Report, Resources};

use super::layout::{count, fields, micros, number, paragraphs, table};
use super::text;
use crate::cli::bench::fleet::Summary;

pub(in crate::cli) fn bench_fleet(summary: &Summary) -> String {
    let report = &summary.report;
    let heading = format!(
        "{} with {} each, {} budgets, for {} on {}, at a lease of {}.",
        count(summary.gates as u64, "gate"),
        count(summary.streams_per_gate as u64, "stream"),
        if summary.budgets { "with" } else { "without" },
        micros(1000 * report.duration_ms),
        if report.etcd.is_some() { "etcd" } else { "SQLite" },
        micros(1000 * report.lease_ms),
    );
    let Calls { sub_agents, approvals, writes, stops } = &report.calls;
    let calls = [
        ("sub-agents", sub_agents),
        ("approvals", approvals),
        ("writes", writes),
        ("stops", stops),
    ];
    let calls =
        Vec::from_iter(calls.into_iter().filter_map(|(name, it)| Some((name, it.as_ref()?))));
    let failures = calls.iter().filter_map(|(name, achieved)| {
        Some(text(&format!("{name}, first failure: {}", achieved.first_failure.as_ref()?)))
    });
    let header = ["CALLS", "DONE", "A SECOND", "P50", "P99", "MAX", "FAILED"];
    let calls_table = (!calls.is_empty()).then(|| table(header, calls.iter().map(call_row)));
    let blocks = [Some(heading), Some(totals(summary)), calls_table, Some(processes(report))];
    paragraphs(blocks.into_iter().chain(failures.map(Some)))
}

fn totals(summary: &Summary) -> String {
    let Report { served, lapses, earlier_lapses, duration_ms, .. } = &summary.report;
    let Report { audit_entries, store_bytes, store_growth_bytes, .. } = &summary.report;
    let share = |steps| format!("{} ({:.3}%)", number(steps), served.share(steps));
    let offered = (summary.gates * summary.streams_per_gate) as u64;
    let allowed = format!(
        "{} ({} a second, of {} offered)",
        number(served.tokens_allowed),
        number(1000 * served.tokens_allowed / duration_ms),
        number(offered * u64::from(summary.tokens_per_second)),
    );
    let requests = format!(
        "{} admitted, {} finished, {} refused",
        number(served.requests_admitted),
        number(served.requests_finished),
        count(served.admissions_refused, "admission"),
    );
    let store = format!(
        "{}, after growing by {}: {} a day",
        bytes(*store_bytes as f64),
        bytes(*store_growth_bytes as f64),
        bytes(summary.report.store_growth_bytes_per_day as f64),
    );
    let rows = [
        ("lapses", format!("{} (and {} before)", number(*lapses), number(*earlier_lapses))),
        ("tokens allowed", allowed),
        ("tokens that waited", share(served.tokens_waited)),
        ("tokens refused", share(served.tokens_refused)),
        ("requests", requests),
        ("ended as stale", number(served.ended_stale)),
        ("new audit entries", number(*audit_entries)),
        ("store", store),
    ];
    fields(rows.map(|(name, value)| (name, Some(value))))
}

fn call_row(&(name, achieved): &(&str, &Achieved)) -> [String; 7] {
    let Achieved { done, per_second, latency, failed, .. } = achieved;
    let [p50, p99, max] = [latency.p50_us, latency.p99_us, latency.max_us].map(micros);
    [name.to_owned(), number(*done), format!("{per_second:.1}"), p50, p99, max, number(*failed)]
}

fn processes(report: &Report) -> String {
    let row = |(name, used): (&str, Option<Resources>)| {
        let used = used?;
        Some([
            name.to_owned(),
            format!("{:.1}%", used.cpu_percent),
            bytes(used.resident_bytes as f64),
            bytes(used.peak_resident_bytes as f64),
            format!("{}/s", bytes(used.written_bytes_per_second as f64)),
        ])
    };
    let rows = [
        ("control plane", Some(report.control_plane)),
        ("all etcd members", report.etcd),
        ("all gates", Some(report.gate_processes)),
    ];
    table(["PROCESSES", "OF A CORE", "MEMORY", "PEAK", "WRITTEN"], rows.into_iter().filter_map(row))
}

fn bytes(amount: f64) -> String {
    match amount.abs() {
        ..1e3 => format!("{amount} B"),
        ..1e6 => format!("{:.1} kB", amount / 1e3),
        ..1e9 => format!("{:.1} MB", amount / 1e6),
        _ => format!("{:.2} GB", amount / 1e9),
    }
}
