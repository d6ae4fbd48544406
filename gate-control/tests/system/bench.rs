//! `haltgate bench stop` measures what it says, and leaves nothing behind. No speed is asserted.

use std::fs;

use gate_control::api::types::Gates;
use gate_control::client::import::trace;
use serde_json::Value;

use crate::support::*;

const SMALL: [&str; 8] = ["bench", "stop", "--stops", "12", "--rate", "40", "--gates", "2"];
const TRACE: &str = "timestamp,prompt_tokens,output_tokens\n\
    2027-01-31 12:00:00.00,1200,3\n2027-01-31 12:00:00.05,7,2\n";

#[track_caller]
fn assert_measured(summary: &Value) {
    assert!(summary["stops"] == 12 && summary["gates"] == 2, "{summary}");
    let [first, last, receipt] =
        ["first_gate", "last_gate", "receipt"].map(|row| summary[row]["p50_us"].as_f64().unwrap());
    assert!(0.0 < first && first <= last && last <= receipt, "{summary}");
}

#[test]
fn on_its_own_it_replays_a_trace_draws_a_plot_and_ignores_the_users_control_plane() {
    let (scratch, theirs) = (tempfile::tempdir().unwrap(), Plane::start(LONG_LEASE));
    let [trace, plot] = ["trace.csv", "plot.svg"].map(|name| theirs.path(name));
    fs::write(&trace, TRACE).unwrap();
    let mut bench = theirs.command(&SMALL);
    bench.arg("--json").arg("--trace").arg(trace).arg("--plot").arg(&plot);

    let summary = run(bench.env("TMPDIR", scratch.path())).json();

    assert_measured(&summary);
    assert!(summary["trace"]["requests"] == 2 && summary["trace"]["span_ms"] == 50, "{summary}");
    assert!(fs::read_to_string(plot).unwrap().contains("last gate refuses"));
    assert_eq!(fs::read_dir(&scratch).unwrap().count(), 0);
    assert_eq!(theirs.admin().verify().entries, 2);
}

#[test]
fn on_the_users_control_plane_it_removes_its_grants_gates_and_token() {
    let plane = Plane::start(LONG_LEASE);
    let (gate, key) = (plane.gate("theirs"), plane.admin().create("agent"));
    let permit = admit(&gate, &key);

    let finished = run(plane.command(&SMALL).args(["--url", plane.url()])).succeeds();

    assert!(
        finished.stdout.contains("99.9") && finished.stderr.contains("[12/12]"),
        "{finished:?}"
    );
    assert!(permit.check().is_allowed());
    assert_eq!(plane.admin().list(""), ["agent"]);
    assert_eq!(plane.admin().get("/v1/gates").ok::<Gates>().gates.len(), 1);
    let tokens = plane.cli(&["token", "list", "--json"]).json()["tokens"].take();
    assert_eq!(tokens.as_array().unwrap().iter().filter(|it| it["revoked"] == false).count(), 2);
}

#[test]
fn operator_without_a_gates_token_is_told_so_and_nothing_is_left() {
    let plane = Plane::start(LONG_LEASE);
    let mut bench = plane.command(&SMALL);
    bench
        .args(["--url", plane.url()])
        .env("HALTGATE_TOKEN", plane.admin().create_token("ops", "operator"));

    run(&mut bench).fails_saying(&["--gate-token-file"]);

    assert_eq!(plane.admin().list(""), [""; 0]);
    assert_measured(
        &run(bench.arg("--json").arg("--gate-token-file").arg(plane.data().join("gate.token")))
            .json(),
    );
}

#[test]
fn trace_reads_the_same_however_it_was_saved() {
    let clean = trace::parse(TRACE.as_bytes()).unwrap();
    assert_eq!((clean[1].arrival.as_millis(), clean[0].prompt, clean[1].output), (50, 1200, 2));
    for saved in [
        "\u{feff}Requests in January\r\n\r\nTIMESTAMP;ContextTokens;GeneratedTokens\r\n\
         2027-01-31T12:00:00.05Z;7;2\r\n;;\r\n2027-01-31T13:00:00+01:00;1 200;3\r\n",
        "Model\tOutput tokens\tInput tokens\tSeconds\nsmall\t3\t1200\t10\nsmall\t2\t7\t10.05",
    ] {
        assert_eq!(trace::parse(saved.as_bytes()).unwrap(), clean, "{saved}");
    }
}

#[test]
fn public_traces_read_as_they_are_published() {
    let clean = trace::parse(TRACE.as_bytes()).unwrap();
    let mooncake = r#"{"timestamp": 1000, "input_length": 1200, "output_length": 3, "hash_ids": [0, 1]}
        {"timestamp": 1050, "input_length": 7, "output_length": 2, "hash_ids": []}"#;
    let bailian = r#"{"chat_id": 1, "timestamp": 1.0, "input_length": 1200, "output_length": 3}
        {"chat_id": 2, "timestamp": 1.05, "input_length": 7, "output_length": 2, "type": "text"}"#;
    let burst_gpt = "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n\
                     5,small,1200,3,1203,API log\n5.05,small,7,2,9,API log\n";
    let vidur = "arrived_at,num_prefill_tokens,num_decode_tokens\n0.0,1200,3\n0.05,7,2\n";
    for published in [mooncake, bailian, burst_gpt, vidur] {
        assert_eq!(trace::parse(published.as_bytes()).unwrap(), clean, "{published}");
    }
}

#[test]
fn bad_trace_is_refused_with_its_cause() {
    for (text, cause) in [
        (TRACE.replace(",7,", ",many,"), "row 3"),
        (TRACE.replace("output_tokens", "cost"), "no header"),
        (TRACE.lines().take(1).collect(), "no requests"),
        // Nothing says what it counts.
        (r#"{"timestamp": 5, "prompt_tokens": 1, "output_tokens": 1}"#.to_owned(), "\"seconds\""),
        (r#"{"timestamp": 5, "input_length": 1}"#.to_owned(), "row 1: it needs"),
    ] {
        let problem = trace::parse(text.as_bytes()).unwrap_err();
        assert!(problem.message.contains(cause), "{problem}");
    }
}
