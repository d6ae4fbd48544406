//! The token path and admission, each beside the least that it could cost, or a peer.
//!
//! `in-process [NAME]…`, where the names are check, batch and admission.

mod admission;
mod batch;
mod case;
#[cfg(feature = "cedar")]
mod cedar;
mod check;
#[path = "../../../../gate-core/tests/support/mod.rs"]
mod support;

use std::process::ExitCode;

use haltgate_benches::Report;

type Benchmark = fn(&mut Report);

const BENCHMARKS: [(&str, Benchmark); 3] =
    [("check", check::run), ("batch", batch::run), ("admission", admission::run)];

fn main() -> ExitCode {
    let mut report = Report::of(std::env::args().skip(1).collect());
    for (name, run) in BENCHMARKS {
        if report.wants(name) {
            run(&mut report);
        }
    }
    report.finish()
}
