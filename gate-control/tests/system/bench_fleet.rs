//! `haltgate bench fleet` counts what happens, and leaves nothing behind. No speed is asserted.

use std::fs;
use std::process::Command;
use std::time::Duration;

use lab::bench::Layout;
use lab::bench::fleet::{Fleet, Options};
use lab::bench::gates::StreamLoad;
use serde_json::Value;

use crate::support::*;

const KINDS: [&str; 4] = ["sub_agents", "approvals", "writes", "stops"];
const NO_CALLS: &str = "--sub-agents 0 --approvals 0 --writes 0 --stops 0";

/// Its lease is one that no busy machine lets lapse.
fn small(arguments: &str) -> Command {
    let mut command = haltgate();
    command.args("bench fleet --gates 3 --gates-per-process 2 --streams 4 --lease 10s".split(' '));
    command.args("--output-tokens 3 --warm-up 200ms".split(' ')).args(arguments.split(' '));
    command
}

#[track_caller]
fn number(report: &Value, pointer: &str) -> f64 {
    report.pointer(pointer).and_then(Value::as_f64).unwrap_or_else(|| panic!("{pointer}: {report}"))
}

#[test]
fn it_makes_every_kind_of_call_and_ignores_the_users_control_plane() {
    let (scratch, theirs) = (tempfile::tempdir().unwrap(), Plane::start(LONG_LEASE));
    let mut bench =
        small("--budgets --idle-grants 5 --duration 3s --approvals max --connections 2");
    bench.arg("--json").env("TMPDIR", scratch.path()).env("HALTGATE_URL", theirs.url());

    let report = run(&mut bench).json();

    let number = |pointer: &str| number(&report, pointer);
    for kind in KINDS {
        let of = |field| number(&format!("/{kind}/{field}"));
        assert!(of("done") > 0.0 && of("per_second") > 0.0 && of("failed") == 0.0, "{report}");
        assert!(0.0 < of("p50_us") && of("p50_us") <= of("p99_us"), "{report}");
    }
    assert!(number("/sub_agents/done") <= 30.0 && number("/stops/done") <= 15.0, "{report}");
    assert!(number("/audit_entries") > 0.0 && number("/store_growth_bytes") > 0.0, "{report}");
    assert!(number("/store_growth_bytes_per_day") > number("/store_growth_bytes"), "{report}");
    assert!(number("/tokens_allowed") > number("/requests_finished"), "{report}");
    assert!(number("/requests_finished") > 0.0 && number("/requests_admitted") > 0.0, "{report}");
    for pointer in ["/lapses", "/tokens_refused", "/ended_stale"] {
        assert_eq!(number(pointer), 0.0, "{report}");
    }
    assert!(number("/control_plane/cpu_percent") > 0.0, "{report}");
    for processes in ["control_plane", "gate_processes"] {
        assert!(number(&format!("/{processes}/resident_bytes")) > 1e6, "{report}");
    }
    assert_eq!(fs::read_dir(&scratch).unwrap().count(), 0);
    assert_eq!(theirs.admin().list(""), [""; 0]);
}

#[test]
fn it_runs_until_exactly_that_many_sub_agents_are_done() {
    let only_sub_agents = "--sub-agents max --approvals 0 --writes 0 --stops 0 --connections 4";
    let mut bench = small(only_sub_agents);

    let report = run(bench.args(["--until-sub-agents", "25", "--json"])).json();

    assert_eq!(report["sub_agents"]["done"], 25, "{report}");
    assert!(KINDS[1..].iter().all(|kind| report[kind].is_null()), "{report}");
}

#[test]
fn it_shows_people_a_table() {
    let finished = run(small(NO_CALLS).args(["--duration", "300ms"])).succeeds();

    for words in ["3 gates with 4 streams each", "lapses", "tokens refused", "control plane"] {
        assert!(finished.stdout.contains(words), "{finished:?}");
    }
    assert!(finished.stderr.contains("measuring"), "{finished:?}");
}

#[test]
#[cfg(feature = "etcd")]
fn on_etcd_it_counts_the_members_too() {
    let mut bench = small("--etcd --duration 2s --json");

    let report = run(bench.env("PATH", std::env::var_os("PATH").unwrap())).json();

    for pointer in ["/etcd/resident_bytes", "/store_bytes", "/stops/done", "/tokens_allowed"] {
        assert!(number(&report, pointer) > 0.0, "{report}");
    }
}

#[test]
fn outage_shows_as_lapses_refusals_and_ended_streams() {
    let mut fleet = Fleet::start(&Options {
        program: env!("CARGO_BIN_EXE_haltgate").into(),
        etcd: None,
        lease: Some(Duration::from_secs(1)),
        layout: Layout { gates: 2, per_process: 2 },
        streams: 3,
        stream: StreamLoad { tokens_per_second: 20, prompt_tokens: 0, output_tokens: 1_000_000 },
        budgets: false,
        idle_grants: 0,
    })
    .unwrap();
    let baseline = fleet.begin().unwrap();

    // Longer than the lease and the outage grace together.
    fleet.plane.freeze_for(Duration::from_secs(6)).unwrap();

    let report = fleet.end(&baseline).unwrap();
    assert!(report.lapses >= 2 && report.served.tokens_refused > 0, "{report:?}");
    assert!(report.served.ended_stale >= 6 && report.served.admissions_refused > 0, "{report:?}");
    assert!(report.served.longest_stale_ms >= 3000, "{report:?}");
}

#[test]
fn options_that_cannot_work_are_refused() {
    for (arguments, words) in [
        ("--url theirs", ["its own", "--url"]),
        ("--stops many", ["--stops", "max"]),
        ("--lease 10ms", ["50ms", "--lease"]),
        ("--duration 0s", ["--duration", "above 0"]),
        ("--gates 10000 --streams 101", ["--streams", "1000000"]),
        ("--until-sub-agents 5 --sub-agents 0", ["--until-sub-agents", "above 0"]),
    ] {
        let finished = run(haltgate().args(["bench", "fleet"]).args(arguments.split(' ')));
        assert_eq!(finished.fails_saying(&words).code, Some(2));
    }
}
