//! `haltgate chaos` passes a sound fleet, fails an unsound one, and cleans up after itself.

use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{fs, thread};

use lab::chaos::{self, Options, Promise, Scenario, Verdict};
use rustix::process::{Pid, Signal, kill_process};

use crate::support::*;

const HALTGATE: &str = env!("CARGO_BIN_EXE_haltgate");

#[test]
fn every_scenario_holds_and_uses_none_of_the_users_settings() {
    let scratch = tempfile::tempdir().unwrap();
    let users_plane = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", users_plane.local_addr().unwrap());
    let play = |scenario: &str| {
        let mut command = haltgate();
        // Unoptimised, the heartbeats of 48 gates at the default lease take much of a core, and a
        // new process can take longer to start than the leases that it should overlap.
        let is_slow = matches!(scenario, "reconnect-storm" | "restart" | "cloned-gate");
        let lease = if is_slow { "2s" } else { "500ms" };
        command.args(["chaos", scenario, "--lease", lease, "--json"]).env("TMPDIR", scratch.path());
        command.env("HALTGATE_URL", &url).env("HALTGATE_TOKEN", "hg_theirs");
        command.env("HALTGATE_OUTAGE_GRACE", "never").env("HALTGATE_CERT_FILE", "absent.pem");
        let summary = run(&mut command).json();
        let outcome = &summary["scenarios"][0];
        assert_eq!(outcome["scenario"], scenario);
        assert_eq!(outcome["verdict"], "held", "{outcome}");
        assert!(outcome["recovery_us"].is_u64(), "{outcome}");
        let trials = outcome["trials"].as_array().unwrap();
        for promise in ["lease", "stop"] {
            assert!(trials.iter().any(|trial| trial["promise"] == promise), "{outcome}");
        }
        for trial in trials {
            assert!(trial["refusal_us"].as_u64() <= trial["bound_us"].as_u64(), "{outcome}");
            assert!(trial["checks_after_bound"].as_u64() > Some(0), "{outcome}");
            assert!(trial["admissions_tried_after_bound"].as_u64() > Some(0), "{outcome}");
            // Each of three gates has a metered stream too.
            let streams = if scenario == "reconnect-storm" { 48 } else { 6 };
            assert_eq!(trial["streams"], streams, "{outcome}");
        }
    };

    thread::scope(|scope| {
        for group in [
            ["reconnect-storm", "kill", "rolled-back-store"].as_slice(),
            &["flapping-link", "freeze", "black-hole", "cloned-gate"],
            &["one-way-partition", "delayed-heartbeats", "restart", "frozen-gate"],
        ] {
            scope.spawn(|| group.iter().copied().for_each(play));
        }
    });

    users_plane.set_nonblocking(true).unwrap();
    assert!(users_plane.accept().is_err());
    assert_eq!(fs::read_dir(&scratch).unwrap().count(), 0);
}

#[test]
fn slow_disk_denies_no_bystander_and_holds_a_stop_before_it_is_stored() {
    let outcome = play_unbroken(&["slow-disk", "--lease", "1s"]);

    let [hold, stop] = outcome["trials"].as_array().unwrap().as_slice() else {
        panic!("{outcome}")
    };
    assert!(hold["promise"] == "hold" && stop["promise"] == "stop", "{outcome}");
    assert!(hold["bound_us"].as_u64() < stop["bound_us"].as_u64(), "{outcome}");
}

#[test]
fn large_write_denies_no_bystander_and_keeps_each_stops_promise() {
    let outcome = play_unbroken(&["large-write", "--lease", "1s", "--grants", "3000"]);

    assert_eq!(outcome["trials"].as_array().unwrap().len(), 5, "{outcome}");
}

#[test]
#[cfg(feature = "etcd")]
fn every_scenario_on_etcd_holds() {
    let play = |scenario: &str| {
        let mut command = haltgate();
        command.args(["chaos", scenario, "--json"]).env("PATH", std::env::var_os("PATH").unwrap());
        let summary: serde_json::Value =
            serde_json::from_slice(&command.output().unwrap().stdout).unwrap();
        let outcome = &summary["scenarios"][0];
        assert_eq!(outcome["verdict"], "held", "{outcome}");
        let trials = outcome["trials"].as_array().unwrap();
        let tried = |promise| trials.iter().any(|trial| trial["promise"] == promise);
        assert!(tried("stop"), "{outcome}");
        assert_eq!(tried("lease"), matches!(scenario, "cut-off-replica" | "lost-quorum"));
        if scenario != "lost-quorum" {
            let continuity = &outcome["continuity"];
            assert!(continuity["streams"] == 6 && continuity["denials"] == 0, "{outcome}");
        }
    };

    thread::scope(|scope| {
        for group in [
            ["cut-off-replica", "kill-replica", "lost-quorum"],
            ["rolling-restart", "freeze-replica", "kill-member"],
        ] {
            scope.spawn(move || group.into_iter().for_each(play));
        }
    });
}

#[test]
#[cfg(feature = "etcd")]
fn replicas_that_never_share_a_store_are_caught() {
    let scratch = tempfile::tempdir().unwrap();
    let own_prefix = r#"[ "$1" = serve ] && set -- "$@" --etcd-prefix "$5""#;
    let (lease, etcd) = (Duration::from_secs(2), chaos::Cluster::find_program());
    let options = Options { lease, etcd, ..options(scratch.path(), own_prefix) };

    let outcome = chaos::run(Scenario::FreezeReplica, &options).last;

    assert!(outcome.verdict >= Verdict::Failed, "{outcome:?}");
}

#[test]
fn scenario_on_etcd_says_what_it_lacks() {
    let lack = if cfg!(feature = "etcd") { "HALTGATE_ETCD_BINARY" } else { "--features etcd" };
    assert_eq!(run(haltgate().args(["chaos", "lost-quorum"])).fails_saying(&[lack]).code, Some(2));
}

#[test]
fn control_plane_that_grants_longer_leases_than_it_should_is_caught() {
    let scratch = tempfile::tempdir().unwrap();
    let rewrite = r#"[ "$1" = serve ] && set -- "$1" "$2" "$3" "$4" "$5" --lease=3s"#;
    let options = options(scratch.path(), rewrite);

    let outcome = chaos::run(Scenario::Kill, &options).last;

    assert_eq!(outcome.verdict, Verdict::Violated, "{outcome:?}");
    let trial = outcome.trials.iter().find(|trial| trial.promise == Promise::Lease).unwrap();
    assert!(trial.tokens_after_bound > 0 && trial.refusal_us > trial.bound_us, "{trial:?}");
}

#[test]
fn late_token_is_a_violation_even_if_an_error_follows() {
    let scratch = tempfile::tempdir().unwrap();
    // The third control plane is started after the revoke has returned.
    let fail_the_third = r#"if [ "$1" = serve ]; then
        [ -e "$0.2" ] && echo "no third start" >&2 && exit 1
        [ -e "$0.1" ] && : > "$0.2"
        : > "$0.1"
    fi"#;
    let (lease, bound) = (Duration::from_secs(2), Some(Duration::from_millis(1)));
    let options = Options { lease, bound, ..options(scratch.path(), fail_the_third) };

    let outcome = chaos::run(Scenario::Restart, &options).last;

    assert_eq!(outcome.verdict, Verdict::Violated, "{outcome:?}");
    assert!(outcome.problem.as_ref().unwrap().contains("no third start"), "{outcome:?}");
    let stop = outcome.trials.iter().find(|trial| trial.promise == Promise::Stop).unwrap();
    assert!(stop.tokens_after_bound > 0 && stop.admissions_after_bound > 0, "{stop:?}");
}

#[test]
fn gate_process_that_dies_is_a_failure_and_the_rest_are_still_judged() {
    let output = tempfile::NamedTempFile::new().unwrap();
    let mut command = Command::new("sh");
    command.args(["-c", r#"exec "$0" chaos frozen-gate --lease 4s --json > "$1""#, HALTGATE]);
    let process = Process::spawn(command.arg(output.path()));
    let frozen = || {
        let children = children(process.id()).into_iter();
        Vec::from_iter(children.filter(|child| state(child) == Some('T')))
    };
    let engines = wait_for("three frozen engines", frozen, |frozen| frozen.len() == 3);
    let id = engines[0].file_name().unwrap().to_str().unwrap().parse().unwrap();

    kill_process(Pid::from_raw(id).unwrap(), Signal::KILL).unwrap();

    let code = process.wait().code();
    let summary: serde_json::Value = serde_json::from_reader(output).unwrap();
    assert_eq!(code, Some(1), "{summary}");
    let outcome = &summary["scenarios"][0];
    assert_eq!(outcome["verdict"], "failed", "{outcome}");
    assert_eq!(outcome["problem"], "a gate process ended by itself", "{outcome}");
    assert_eq!(outcome["earlier_attempts"], serde_json::json!([]), "{outcome}");
    let stop = outcome["trials"].as_array().unwrap().last().unwrap();
    assert!(stop["promise"] == "stop" && stop["streams"] == 4, "{outcome}");
    assert!(stop["checks_after_bound"].as_u64() > Some(0), "{outcome}");
}

#[test]
fn violation_is_shown_and_is_status_1() {
    let finished = run(haltgate().args(["chaos", "black-hole", "--lease", "1s", "--bound", "1ms"]));

    assert_eq!(finished.code, Some(1), "{finished:?}");
    assert_eq!(finished.stderr, "[1/1] black-hole\n");
    let rows = Vec::from_iter(finished.stdout.lines());
    assert!(rows[1].starts_with("black-hole") && rows[1].ends_with("VIOLATED"), "{finished:?}");
    assert!(rows[2].contains("revoke") && !rows[2].ends_with(" 0"), "{finished:?}");
}

#[test]
fn scenario_that_cannot_be_played_proves_nothing_and_is_status_4() {
    // Too few descriptors to start its processes.
    let mut starved = Command::new("sh");
    starved.args(["-c", r#"ulimit -n 20 && exec "$0" chaos black-hole --json"#, HALTGATE]);

    let finished = run(&mut starved);

    assert_eq!(finished.code, Some(4), "{finished:?}");
    let summary: serde_json::Value = serde_json::from_str(&finished.stdout).unwrap();
    assert_eq!(summary["verdict"], "inconclusive");
    assert!(summary["scenarios"][0]["problem"].is_string(), "{summary}");
}

#[test]
fn options_that_cannot_work_are_refused() {
    for (arguments, words) in [
        (["--lease", "10ms"], ["50ms", "--lease"]),
        (["--url", "theirs"], ["its own", "--url"]),
        (["kill", "earthquake"], ["earthquake", "reconnect-storm"]),
    ] {
        assert_eq!(run(haltgate().arg("chaos").args(arguments)).fails_saying(&words).code, Some(2));
    }
}

#[test]
fn no_process_outlives_it_not_even_a_frozen_one() {
    for (scenario, signal) in [("frozen-gate", Signal::INT), ("freeze", Signal::KILL)] {
        let (scratch, mut command) = (tempfile::tempdir().unwrap(), haltgate());
        command.args(["chaos", scenario, "--lease", "60s"]).env("TMPDIR", scratch.path());
        let process = Process::spawn(command.stderr(Stdio::null()));
        let is_frozen = |child: &PathBuf| state(child) == Some('T');
        let children =
            wait_for("a frozen child", || children(process.id()), |all| all.iter().any(is_frozen));
        assert_eq!(children.len(), 4);

        process.signal(signal);

        let code = process.wait().code();
        let has_ended = |child: &PathBuf| matches!(state(child), None | Some('Z'));
        wait_until("its children to end", || children.iter().all(has_ended));
        if signal == Signal::INT {
            assert_eq!((code, fs::read_dir(&scratch).unwrap().count()), (Some(130), 0));
        }
    }
}

#[track_caller]
fn play_unbroken(arguments: &[&str]) -> serde_json::Value {
    let outcome =
        run(haltgate().args(["chaos", "--json"]).args(arguments)).json()["scenarios"][0].take();
    assert_eq!(outcome["verdict"], "held", "{outcome}");
    let continuity = &outcome["continuity"];
    assert!(continuity["streams"] == 6 && continuity["denials"] == 0, "{outcome}");
    outcome
}

/// For a `haltgate` that first runs a line of shell.
fn options(scratch: &Path, line: &str) -> Options {
    let program = scratch.join("haltgate");
    fs::write(&program, format!("#!/bin/sh\n{line}\nexec '{HALTGATE}' \"$@\"\n")).unwrap();
    fs::set_permissions(&program, fs::Permissions::from_mode(0o700)).unwrap();
    let scratch = scratch.to_owned();
    Options { program, scratch, lease: SHORT_LEASE, bound: None, etcd: None, large_write_grants: 3 }
}

/// Their folders in `/proc`.
fn children(parent: u32) -> Vec<PathBuf> {
    let all = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path());
    all.filter(|process| stat(process, 1) == Some(parent.to_string())).collect()
}

fn state(process: &Path) -> Option<char> {
    stat(process, 0)?.chars().next()
}

/// A field of those that follow the process's name.
fn stat(process: &Path, field: usize) -> Option<String> {
    let stat = fs::read_to_string(process.join("stat")).ok()?;
    stat.rsplit_once(") ")?.1.split(' ').nth(field).map(str::to_owned)
}
