//! The commands that say what is wrong: `explain` and `doctor`. And shell completions.

use std::fs::{self, File};
use std::process::Command;

use gate_core::Verdict;
use serde_json::{Value, json};

use crate::support::*;

fn explain(plane: &Plane, key: &str) -> Value {
    fs::write(plane.path("key"), format!("{key}\r\n")).unwrap();
    let mut command = plane.command(&["explain", "--model", MODEL, "--json"]);
    let output = command.stdin(File::open(plane.path("key")).unwrap()).output().unwrap();
    let explanation: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(output.status.success(), explanation["reason"].is_null());
    explanation
}

#[test]
fn explain_gives_the_reason_that_a_gate_gives_and_its_cause() {
    let plane = Plane::start(LONG_LEASE);
    let (admin, gate) = (plane.admin(), plane.gate("gate"));
    let agrees = |key: &str, reason: Option<&str>, cause: &str| {
        let explanation = explain(&plane, key);
        assert_eq!(refusal(&gate, key).map(|it| it.as_str()), reason);
        assert_eq!(explanation["reason"].as_str(), reason);
        assert!(explanation["cause"].as_str().unwrap().contains(cause), "{explanation}");
    };
    admin.create("team");
    let key = admin.create("team/agent");
    agrees(&key, None, "Nothing");
    agrees("hg_mistyped", Some("unknown_key"), "rotated");
    agrees(&plane.token("gate"), Some("unknown_key"), "access token");
    let narrow = admin.create_with("narrow", json!({ "models": ["big"] }));
    agrees(&narrow, Some("out_of_scope"), "big");
    admin.act("narrow", "revoke");
    agrees(&narrow, Some("revoked"), "revoke by token:admin");
    admin.write("/v1/fleet/pause", json!({ "reason": "drill" }));
    agrees(&key, Some("paused"), "drill");
    admin.write("/v1/fleet/resume", Value::Null);
    admin.act_with("team", "pause", json!({ "reason": "looping" }));
    agrees(&key, Some("paused"), "looping). `haltgate resume team`");
    admin.act("team", "revoke");
    agrees(&key, Some("revoked"), "revoke by token:admin");
    admin.act("team", "archive");
    agrees(&key, Some("unknown_key"), "archived");

    let capped = admin.create_with("capped", json!({ "budget": 3 }));
    assert_eq!(spend(&admit(&gate, &capped), 3), Verdict::Allow);
    wait_for("the usage", || explain(&plane, &capped), |it| it["reason"] == "exhausted");
}

#[test]
fn doctor_names_the_first_step_that_fails() {
    let mut plane = Plane::start(LONG_LEASE);
    let (url, token) = (plane.url().to_owned(), plane.token("gate"));
    let last_check = |url: &str, token: &str| {
        let mut doctor = haltgate();
        let finished =
            run(doctor.args(["doctor", "--json", "--url", url]).env("HALTGATE_TOKEN", token));
        assert!(token.is_empty() || !finished.stdout.contains(token));
        let report: Value = serde_json::from_str(&finished.stdout).unwrap();
        let last = report["checks"].as_array().unwrap().last().unwrap();
        assert_eq!(finished.code == Some(0), last["ok"] == true);
        format!("{} {}", last["check"].as_str().unwrap(), last["ok"])
    };
    assert_eq!(last_check(&url, &token), "lease true");
    wait_until("its goodbye", || plane.admin().get("/v1/gates").text == r#"{"gates":[]}"#);
    assert_eq!(last_check(&url, ""), "settings false");
    assert_eq!(last_check("127.0.0.1", &token), "settings false");
    assert_eq!(last_check(&url.replace("http", "https"), &token), "server false");
    assert_eq!(last_check(&url, "mistyped"), "token false");
    assert_eq!(last_check(&url, &plane.token("admin")), "token false");
    plane.kill();
    assert_eq!(last_check(&url, &token), "network false");
}

#[test]
fn bash_completes_a_subcommand() {
    let script = run(haltgate().args(["completions", "bash"])).succeeds().stdout;
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, script).unwrap();
    let complete = r#"source "$0"; COMP_WORDS=(haltgate approval rej); COMP_CWORD=2
        _haltgate haltgate rej approval; echo "${COMPREPLY[@]}""#;
    assert_eq!(
        run(Command::new("bash").args(["-c", complete]).arg(file.path())).stdout,
        "reject\n"
    );
}
