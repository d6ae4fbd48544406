//! `haltgate usage` adds up to what gates allowed, however it is grouped.

use gate_core::Gate;
use serde_json::{Value, json};

use crate::support::*;

#[test]
fn every_grouping_adds_up_and_includes_grants_that_have_ended() {
    let mut plane = Plane::start(LONG_LEASE);
    assert_usage_adds_up_through([&plane, &plane]);
    let before = rows(&plane, "grant");
    plane.restart();
    assert_eq!(rows(&plane, "grant"), before);
}

pub fn assert_usage_adds_up_through([plane, other]: [&Plane; 2]) {
    let (admin, gate) = (plane.admin(), other.gate("gate"));
    let terms = json!({ "labels": { "team": "search" }, "budget": 10_000 });
    let lead = admin.create_with("lead", terms);
    let billed_elsewhere = json!({ "name": "helper", "labels": { "team": "ads" } });
    let helper = plane.caller(&lead).delegate(billed_elsewhere);
    let lone = admin.create_with("lone", json!({ "owner": "=grace" }));
    request(&gate, &lead, "small", 100, 10);
    request(&gate, &helper, "large", 200, 20);
    request(&gate, &lone, "small", 400, 40);
    admin.act("lead/helper", "complete");
    admin.act("lead/helper", "archive");
    gate.close();

    let by_grant = json!([["lone", 400, 40], ["lead/helper", 200, 20], ["lead", 100, 10]]);
    wait_for("the usage", || rows(plane, "grant"), |rows| *rows == by_grant);
    assert_eq!(rows(plane, "Owner"), json!([["=grace", 400, 40], ["ada", 300, 30]]));
    assert_eq!(rows(plane, "model"), json!([["small", 500, 50], ["large", 200, 20]]));
    assert_eq!(rows(plane, "label:team"), json!([["", 400, 40], ["search", 300, 30]]));
    let csv = plane.cli(&["usage", "--since=1d", "--by=owner", "--csv"]).succeeds().stdout;
    assert_eq!(csv.lines().nth(1), Some(r#""'=grace",440,400,40"#));
    let table = plane.cli(&["usage", "--since=1d"]).succeeds().stdout;
    assert!(table.lines().last().unwrap().split_whitespace().eq(["(all)", "770", "700", "70"]));
    let earlier = plane.cli(&["usage", "--since=30d", "--until=2d", "--json"]).json();
    assert_eq!(earlier["rows"], json!([]));
}

#[test]
fn a_span_or_a_grouping_that_makes_no_sense_is_refused_by_name() {
    let plane = Plane::start(LONG_LEASE);
    for (options, word) in [
        (["--since=soon", "--by=grant"], "since"),
        (["--since=1h", "--until=2h"], "until"),
        (["--since=1h", "--by=label"], "label:KEY"),
    ] {
        run(plane.command(&["usage"]).args(options)).fails_saying(&[word]);
    }
}

fn request(gate: &Gate, key: &str, model: &str, prompt: u64, output: u64) {
    let permit = gate.admit(key, model).unwrap();
    permit.set_prompt(prompt);
    assert!(spend(&permit, prompt).is_allowed());
    assert!((0..output).all(|_| spend(&permit, 1).is_allowed()));
}

/// Each with its key, and its prompt and output tokens.
fn rows(plane: &Plane, by: &str) -> Value {
    let report = plane.cli(&["usage", "--since", "1d", "--by", by, "--json"]).json();
    let row = |row: &Value| {
        let [all, prompt, output] =
            ["tokens", "prompt_tokens", "output_tokens"].map(|it| row[it].as_u64().unwrap());
        assert_eq!(all, prompt + output);
        json!([row["key"], prompt, output])
    };
    report["rows"].as_array().unwrap().iter().map(row).collect()
}
