//! `haltgate apply` brings grants into line with a file, all or none.

use std::fmt::Write;
use std::fs;
use std::os::unix::fs::PermissionsExt;

use gate_control::api::types::{Applied, State};
use gate_core::{Reason, Verdict};
use serde_json::{Value, json};

use crate::support::*;

const FLEET: &str = r#"
[grants.team]
owner = "ada"
models = ["small"]
budget = 1000
labels = { env = "prod" }
expires = "30d"
review = "7d"

[grants."team/agent"]
rate = "60k/min"
"#;

fn apply(plane: &Plane, text: &str, options: &[&str]) -> Finished {
    fs::write(plane.path("fleet"), text).unwrap();
    run(plane.command(&["apply", "fleet"]).args(options).current_dir(plane.path("")))
}

/// The key that a file of keys has for that grant.
fn key_in(plane: &Plane, file: &str, name: &str) -> String {
    let keys = fs::read_to_string(plane.path(file)).unwrap();
    keys.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(',')).unwrap().to_owned()
}

#[test]
fn it_creates_once_and_its_keys_go_only_to_a_private_file() {
    let plane = Plane::start(LONG_LEASE);
    let (admin, gate) = (plane.admin(), plane.gate("gate"));
    let before = admin.revision();
    let dry = apply(&plane, FLEET, &["--dry-run"]).succeeds().stdout;
    assert!(
        dry.contains("+ team/agent\n    owner: ada\n    rate: 60000/min")
            && dry.contains("2 to create"),
        "{dry}"
    );
    apply(&plane, FLEET, &["--keys", "absent/keys.csv"]).fails_saying(&["cannot write"]);
    assert_eq!(admin.revision(), before);

    let applied = apply(&plane, FLEET, &["--json"]).json();

    let file = applied["keys_file"].as_str().unwrap();
    let key = key_in(&plane, file, "team/agent");
    assert_eq!(refusal(&gate, &key), None);
    assert!(!applied.to_string().contains(&key));
    assert_eq!(fs::metadata(plane.path(file)).unwrap().permissions().mode() & 0o777, 0o600);
    let after = admin.revision();
    assert!(
        apply(&plane, FLEET, &["--keys", file]).succeeds().stdout.contains("Nothing to change.")
    );
    assert_eq!(admin.revision(), after);
}

#[test]
fn a_parent_and_a_new_child_widen_together_and_a_bad_row_changes_nothing() {
    let plane = Plane::start(LONG_LEASE);
    let (admin, gate) = (plane.admin(), plane.gate("gate"));
    apply(&plane, FLEET, &["--keys", "first.csv"]).succeeds();
    let wider = FLEET.replace(r#"["small"]"#, r#"["small", "large"]"#).replace("1000", "5000")
        + "[grants.\"team/big\"]\nmodels = [\"large\"]\nbudget = 4000\n";

    let before = admin.revision();
    apply(&plane, &wider.replace("4000", "6000"), &[]).fails_saying(&["row 12", "cannot exceed"]);
    apply(&plane, &wider.replace("rate", "rtae"), &[]).fails_saying(&["line 11", "rtae"]);
    assert_eq!(admin.revision(), before);

    let shown = apply(&plane, &wider, &["--keys", "second.csv"]).succeeds().stdout;
    assert!(
        shown.contains("~ team\n    models: small -> large, small\n    budget: 1000 -> 5000"),
        "{shown}"
    );
    let keys =
        [key_in(&plane, "first.csv", "team/agent"), key_in(&plane, "second.csv", "team/big")];
    let permits = keys.map(|key| gate.admit(key, "large").unwrap());
    assert_eq!(spend(&permits[1], 4000), Verdict::Allow);

    apply(&plane, FLEET, &[]).succeeds();
    assert_eq!(permits.map(|it| it.check()), [Verdict::Deny(Reason::OutOfScope); 2]);
}

#[test]
fn it_resumes_and_removes_only_when_asked_and_never_an_agents_children() {
    let plane = Plane::start(LONG_LEASE);
    let admin = plane.admin();
    let with_ended = format!("{FLEET}[grants.\"team/ended\"]\n[grants.\"team/ended/below\"]\n");
    apply(&plane, &with_ended, &["--keys", "keys.csv"]).succeeds();
    plane.caller(&key_in(&plane, "keys.csv", "team/agent")).delegate(json!({ "name": "helper" }));
    admin.create("team/by-hand");
    admin.create("elsewhere");
    admin.act_with("team", "edit", json!({ "labels": { "extra": "1" }, "check_in": "1h" }));
    admin.act("team/agent", "pause");
    admin.act("team/ended", "revoke");

    let before = admin.revision();
    let shown = apply(&plane, &with_ended, &[]).succeeds().stdout;
    assert!(shown.contains("it stays paused") && shown.contains("! team/ended/below"), "{shown}");
    apply(&plane, "[grants.\"team/agent/helper\"]", &[]).fails_saying(&["delegated"]);
    assert_eq!(admin.revision(), before);

    apply(
        &plane,
        &with_ended.replace("budget = 1000", "budget = \"none\""),
        &["--prune", "--revive"],
    )
    .succeeds();
    let states = ["team/agent", "team/agent/helper", "elsewhere", "team/by-hand", "team/ended"]
        .map(|it| admin.show(it).state);
    assert_eq!(
        states,
        [State::Active, State::Active, State::Active, State::Revoked, State::Revoked]
    );
    let team = admin.show("team");
    assert_eq!((team.labels.len(), team.budget, team.check_in.as_deref()), (1, None, Some("1h")));
}

#[test]
fn a_repeat_gives_the_same_keys() {
    let plane = Plane::start(LONG_LEASE);
    plane.admin().create("old");
    let rows =
        ["old", "new"].map(|name| json!({ "row": 1, "grant": { "name": name, "owner": "ada" } }));
    let keys = || {
        let applied: Applied =
            plane.admin().idempotent("once").post("/v1/apply", json!({ "rows": rows })).ok();
        json!(applied.keys)
    };
    let first = keys();
    assert_eq!(
        (first.as_array().unwrap().len(), &first[0]["name"], keys()),
        (1, &json!("new"), first.clone())
    );
}

#[test]
fn ten_thousand_grants_are_created_left_alone_and_changed() {
    assert_applies_many(&Plane::start(LONG_LEASE), 10_000);
}

pub fn assert_applies_many(plane: &Plane, grants: usize) {
    let (admin, gate) = (plane.admin(), plane.gate("gate"));
    let table = |models: &str| {
        let mut text = "name,owner,models,budget,expires\nteam,ada,,,\n".to_owned();
        (1..grants).for_each(|number| writeln!(text, "team/a{number},,{models},500,90d").unwrap());
        text
    };
    apply(plane, &table("small|large"), &["--keys", "keys.csv"]).succeeds();
    let key = key_in(plane, "keys.csv", &format!("team/a{}", grants - 1));
    let running = gate.admit(&key, "large").unwrap();

    let before = admin.revision();
    assert_eq!(apply(plane, &table("large|small"), &["--json"]).json()["receipt"], Value::Null);
    assert_eq!(admin.revision(), before);

    let receipt = apply(plane, &table("small"), &["--json"]).json()["receipt"].take();
    assert_eq!(running.check(), Verdict::Deny(Reason::OutOfScope));
    assert_eq!((&receipt["complete"], &receipt["gates"][0]["cut"]), (&json!(true), &json!(1)));
    assert_eq!(refusal(&gate, &key), None);
    assert!(gate.metrics().to_string().contains("haltgate_gate_lapses_total 0"));
}
