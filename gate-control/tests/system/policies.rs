//! `haltgate policy`, from a file as people save it to a rule learned from their decisions.

use std::fs;
use std::path::Path;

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
fn policy_stored_in_the_first_language_allows_no_more_until_it_is_applied_again() {
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/first-language");
    let mut plane = Plane::new(LONG_LEASE);
    fs::create_dir(plane.data()).unwrap();
    for file in fs::read_dir(fixture).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), plane.data().join(file.file_name())).unwrap();
    }
    plane.restart();
    let key = plane.admin().create("agent");
    let automatic = |plane: &Plane, round: &str| {
        let is_automatic = |tool: &&str| {
            let action = action(tool, &format!("{tool}-{round}"), json!({ "n": 5, "c": "é" }));
            plane.caller(&key).ask(&action).state == ApprovalState::Approved
        };
        Vec::from_iter(["negated", "halved", "unchanged"].into_iter().filter(is_automatic))
    };

    assert_eq!(automatic(&plane, "before"), ["unchanged"]);
    plane.cli(&["policy", "test"]).fails_saying(&["halved, negated", "apply it again"]);

    let text = plane.cli(&["policy", "show"]).succeeds().stdout;
    assert_eq!([(); 2].map(|()| plane.admin().apply_policy(&text)), [2, 2]);
    plane.restart();
    assert_eq!(automatic(&plane, "after"), ["negated", "halved", "unchanged"]);
    assert!(plane.admin().verify().valid);
}

#[test]
fn json_that_another_parser_could_read_differently_is_refused() {
    let plane = Plane::start(LONG_LEASE);
    plane.admin().apply_policy(POLICY);
    let (key, admin) = (plane.admin().create("agent"), plane.token("admin"));
    let approved = action("refund", "1", json!({ "amount": 5 }));
    let id = plane.caller(&key).ask(&approved).id;
    let policy = saved(&plane, "policy.toml", POLICY);

    for (amount, cause) in [(r#"900,"amount":5"#, "twice"), ("5.00000000000000000001", "digits")] {
        let spelt = |json: Value| {
            json.to_string().replace(r#""amount":5"#, &format!(r#""amount":{amount}"#))
        };
        let case = json!({ "name": "c", "expect": "ask", "action": { "tool": "t", "arguments": [{ "amount": 5 }] } });
        for (route, token, body) in [
            ("approvals", &key, json!({ "action": approved })),
            (&format!("approvals/{id}/claim"), &key, json!({ "action": approved })),
            ("policy", &admin, json!({ "text": POLICY, "cases": [case] })),
            ("policy/cases", &admin, json!({ "add": [case] })),
        ] {
            let request = request(&format!("POST /v1/{route}"), token, &spelt(body));
            let problem = Socket::send(plane.url(), request).answer().unwrap().problem();
            assert!(problem.message.contains(cause), "{route}: {problem}");
        }
        let cases = saved(&plane, "cases.json", spelt(json!({ "cases": [case] })));
        plane
            .cli(&["policy", "test", &policy, "--cases", &cases, "--offline"])
            .fails_saying(&[cause]);
    }
    assert_eq!(plane.caller(&key).claim(&id, &approved), Ok(()));
}

#[test]
fn secret_in_another_spelling_or_in_a_command_is_neither_shown_nor_stored() {
    let plane = Plane::start(LONG_LEASE);
    plane.admin().apply_policy("[defaults]\nredact = ['api_key', 'authorization']");
    let command = "curl -H 'Authorization: Bearer s3cret' x.test; rm x";
    let mut asked = action(
        "call",
        "1",
        json!({
            "apiKey": "s3cret",
            "headers": [{ "name": "Authorization", "value": "s3cret" }],
            "body": r#"{"api_key": "s3cret"}"#,
            "command": command,
        }),
    );
    asked["effect"] = format!("Runs {command}").into();

    let shown = plane.caller(&plane.admin().create("agent")).ask(&asked).action;

    assert_eq!(shown.arguments["command"], command.replace("s3cret", "[redacted]"));
    assert_eq!(files_containing(&plane.data(), "s3cret"), [""; 0]);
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
    let withdrawn = read(&plane, "docs/f.md").id;
    for verb in ["approve", "withdraw"] {
        plane.admin().step(&withdrawn, verb, Value::Null).ok::<Approval>();
    }
    let [out, policy, cases] = ["out", "out/policy.toml", "out/cases.json"]
        .map(|name| plane.path(name).display().to_string());

    let report = plane.cli(&["policy", "suggest", "--out", &out]).succeeds().stdout;

    assert!(report.contains("From 7 decisions: 1 rule and 7 test cases"), "{report}");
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

    let again = action("read_file", "again", json!({ "path": "docs/d.md" }));
    assert_eq!(plane.caller(&key).ask(&again).state, ApprovalState::Approved);
    assert_eq!(read(&plane, "docs/f.md").state, ApprovalState::Pending);
    assert!(report.contains("also admits") && report.contains("any .md file in docs/"), "{report}");
    let wide = saved(&plane, "wide.toml", "[tools.read_file]\ntier = 'automatic'");
    plane.cli(&["policy", "apply", &wide]).fails_saying(&["fails 3 of the 7"]);
    let tested = plane.cli(&["policy", "test", &wide, "--json"]);
    let failures = serde_json::from_str::<Value>(&tested.stdout).unwrap()["failures"].take();
    for failure in failures.as_array().unwrap() {
        plane.cli(&["policy", "cases", "remove", failure["case"].as_str().unwrap()]).succeeds();
    }
    plane.cli(&["policy", "apply", &wide]).succeeds();
}
