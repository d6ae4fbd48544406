//! `haltgate policy`, from a file as people save it to a rule learned from their decisions.

use std::fs;

use gate_control::api::types::{Approval, ApprovalState, Code};
use serde_json::{Value, json};

use crate::support::*;

const POLICY: &str = "# Prüfung
[tools.refund]
tier = \"conditional\"
when = \"action.arguments.amount <= 20 && grant.owner == 'ada'\"
";

fn saved(plane: &Plane, name: &str, bytes: impl AsRef<[u8]>) -> String {
    fs::write(plane.path(name), bytes).unwrap();
    plane.path(name).display().to_string()
}

#[test]
fn file_saved_on_windows_is_the_same_version_as_a_clean_one() {
    let plane = Plane::start(LONG_LEASE);
    let windows = format!("\u{feff}{}", POLICY.replace('\n', "\r\n"));
    let utf_16 = Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes));
    for bytes in [windows.as_bytes(), POLICY.as_bytes(), &utf_16] {
        let file = saved(&plane, "policy.toml", bytes);
        assert_eq!(plane.cli(&["policy", "apply", &file, "--json"]).json()["version"], 1);
    }
    assert_eq!(plane.admin().apply_policy(&windows), 1);
    assert_eq!(plane.admin().apply_policy(""), 2);
    assert_eq!(plane.cli(&["policy", "show", "1"]).succeeds().stdout, POLICY);
}

#[test]
fn mistake_names_its_line_and_leaves_the_policy_in_force() {
    let plane = Plane::start(LONG_LEASE);
    plane.admin().apply_policy(POLICY);
    for (text, words) in [
        (POLICY.replace("when", "wehn"), ["line 4", "wehn"]),
        (POLICY.replace("<=", "=<"), ["line 4", "not CEL"]),
        (format!("{POLICY}approver = 'nobody'"), ["line 5", "nobody"]),
        ("#".repeat(200_000), ["limit", "policy_bytes"]),
    ] {
        plane.cli(&["policy", "apply", &saved(&plane, "bad.toml", &text)]).fails_saying(&words);
        assert!(!plane.admin().post("/v1/policy", json!({ "text": text })).is_success());
    }
    let stale = json!({ "text": "", "if_version": 0 });
    assert_eq!(plane.admin().post("/v1/policy", stale).code(), Code::VersionMismatch);

    let agent = plane.caller(&plane.admin().create("agent"));
    let states = [json!({ "amount": 20 }), json!({ "amount": 21 }), json!({ "amount": "1" })]
        .map(|arguments| agent.ask(&action("refund", &arguments.to_string(), arguments)).state);
    assert_eq!(states, [ApprovalState::Approved, ApprovalState::Pending, ApprovalState::Pending]);
}

#[test]
fn agent_meets_no_rule_by_how_it_describes_its_child() {
    let plane = Plane::start(LONG_LEASE);
    plane.admin().apply_policy(POLICY);
    let child_of = |owner: &str, claimed: &str| {
        let parent = plane.admin().create_with(owner, json!({ "owner": owner }));
        let child = plane.caller(&parent).create_with("child", json!({ "owner": claimed }));
        let asked = plane.caller(&child).ask(&action("refund", "1", json!({ "amount": 1 })));
        assert_eq!(asked.owner, owner);
        asked.state
    };
    assert_eq!(child_of("eve", "ada"), ApprovalState::Pending);
    assert_eq!(child_of("ada", "eve"), ApprovalState::Approved);
}

#[test]
fn suggestion_changes_nothing_until_an_admin_applies_it_and_then_guards_the_policy() {
    let mut plane = Plane::start(LONG_LEASE);
    let key = plane.admin().create("agent");
    let read = |plane: &Plane, path: &str| {
        plane.caller(&key).ask(&action("read_file", path, json!({ "path": path })))
    };
    for (path, verb) in [
        ("docs/a.md", "approve"),
        ("docs/b.md", "approve"),
        ("docs/c.md", "approve"),
        ("docs/d.md", "approve"),
        ("keys/a.pem", "reject"),
        ("keys/b.pem", "reject"),
        ("keys/c.pem", "reject"),
    ] {
        plane.admin().step(&read(&plane, path).id, verb, Value::Null).ok::<Approval>();
    }
    let [out, policy, cases] = ["out", "out/policy.toml", "out/cases.json"]
        .map(|name| plane.path(name).display().to_string());

    let report = plane.cli(&["policy", "suggest", "--out", &out]).succeeds().stdout;

    assert!(report.contains("From 7 decisions: 1 rule and 6 test cases"), "{report}");
    assert!(
        report.contains("+[tools.read_file]") && report.contains("always rejected"),
        "{report}"
    );
    assert_eq!(read(&plane, "docs/e.md").state, ApprovalState::Pending);
    plane.cli(&["policy", "suggest", "--out", &out]).fails_saying(&["never overwritten"]);
    assert_eq!(plane.cli(&["policy", "test", "--cases", &cases]).code, Some(1));
    plane.cli(&["policy", "test", &policy, "--cases", &cases, "--offline"]).succeeds();

    plane.cli(&["policy", "apply", &policy, "--cases", &cases]).succeeds();
    plane.restart();

    assert_eq!(read(&plane, "docs/f.md").state, ApprovalState::Approved);
    let wide = saved(&plane, "wide.toml", "[tools.read_file]\ntier = 'automatic'");
    plane.cli(&["policy", "apply", &wide]).fails_saying(&["fails 3 of the 6"]);
    let tested = plane.cli(&["policy", "test", &wide, "--json"]);
    let failures = serde_json::from_str::<Value>(&tested.stdout).unwrap()["failures"].take();
    for failure in failures.as_array().unwrap() {
        plane.cli(&["policy", "cases", "remove", failure["case"].as_str().unwrap()]).succeeds();
    }
    plane.cli(&["policy", "apply", &wide]).succeeds();
}
