//! Gates that refuse nothing, and say what they would have refused.

use std::fs;

use gate_control::api::types::{Code, Outcome, Receipt, State};
use gate_core::{Gate, Reason, Verdict};
use serde_json::{Value, json};

use crate::support::*;

fn observer(plane: &Plane, name: &str) -> Gate {
    let token = plane.admin().create_token(name, "observer");
    Gate::connect(plane.config_with_token_file(name, &token)).unwrap()
}

/// Each as `reason grant model requests`.
fn would_refuse(api: &Api) -> Vec<String> {
    let rows = api.gate("observer").into_iter().flat_map(|gate| gate.would_refuse);
    let mut rows = Vec::from_iter(rows.map(|it| {
        let [grant, model] = [it.grant, it.model].map(|it| it.unwrap_or_else(|| "-".to_owned()));
        format!("{} {grant} {model} {}", it.reason, it.requests)
    }));
    rows.sort();
    rows
}

/// The observer is on `far`, and the operator asks `near`.
pub fn assert_observes_through(near: &Plane, far: &Plane) {
    let (admin, gate) = (near.admin(), observer(far, "observer"));
    let limited = admin.create_with("limited", json!({ "budget": 10, "models": [MODEL] }));
    let revoked = admin.create("revoked");
    let running = gate.admit(&revoked, MODEL).unwrap();

    let answer = admin.try_act("revoked", "revoke", Value::Null);
    assert_eq!(answer.status, 202);
    let receipt: Receipt = answer.ok();
    assert_eq!(
        (receipt.complete, receipt.observers, receipt.gates[0].outcome),
        (false, 1, Outcome::Observing)
    );

    let others = [(&*revoked, MODEL), (&limited, "large"), ("no key", MODEL)];
    let permits = others.map(|(key, model)| gate.admit(key, model).unwrap());
    for permit in permits.iter().chain([&running]) {
        assert_eq!(permit.spend(50), Verdict::Allow);
    }
    let expected =
        ["out_of_scope limited large 1", "revoked revoked small 2", "unknown_key - small 1"];
    wait_for("the observations", || would_refuse(&admin), |rows| *rows == expected);
    let shown = wait_for("the usage", || admin.show("limited"), |it| it.spent == 50);
    assert_eq!((shown.state, shown.lent), (State::Exhausted, 0));
}

#[test]
fn an_observer_refuses_nothing_and_no_stop_that_it_meets_is_complete() {
    let plane = Plane::start(LONG_LEASE);
    assert_observes_through(&plane, &plane);
}

#[test]
fn what_an_observer_lets_through_while_it_is_behind_a_ticket_is_counted() {
    let plane = Plane::start(LONG_LEASE);
    let (admin, link) = (plane.admin(), plane.link());
    let mut config = plane.config_over(&link, "engine");
    config.token = admin.create_token("engine", "observer");
    let (engine, front) = (Gate::connect(config).unwrap(), observer(&plane, "front"));
    wait_until("both", || {
        ["engine", "front"].iter().all(|it| admin.gate_state(it).as_deref() == Some("live"))
    });
    link.retarget(None);
    link.sever();
    let created: Value =
        admin.post("/v1/grants?wait_ms=0", json!({ "name": "new", "owner": "ada" })).ok();
    let key = created["key"].as_str().unwrap();
    wait_until("the new key", || admit(&front, key).covers(MODEL));

    let request = engine.attach(admit(&front, key).ticket(), MODEL);
    assert_eq!((request.covers(MODEL), request.spend(7)), (false, Verdict::Allow));
    drop(request);
    link.retarget(Some(plane.url().trim_start_matches("http://").parse().unwrap()));
    wait_until("the usage", || admin.show("new").spent == 7);
}

#[test]
fn the_command_says_that_nothing_is_enforced() {
    let plane = Plane::start(LONG_LEASE);
    let gate = observer(&plane, "observer");
    let _request = gate.admit("no key", MODEL).unwrap();
    plane.admin().create("agent");

    let paused = plane.cli(&["pause", "agent"]);
    assert_eq!(paused.code, Some(3));
    assert!(
        paused.stdout.contains("INCOMPLETE") && paused.stdout.contains("enforce nothing"),
        "{paused:?}"
    );
    let listed =
        wait_for("the list", || plane.cli(&["gates"]).stdout, |text| text.contains("unknown_key"));
    assert!(
        listed.contains("OBSERVING") && listed.contains("Nothing is enforced on 1 observing gate."),
        "{listed}"
    );
}

#[test]
fn it_starts_and_serves_through_an_outage_and_enforces_once_its_file_has_a_gates_token() {
    let mut plane = Plane::start(SHORT_LEASE);
    let token = plane.admin().create_token("observer", "observer");
    let (config, key) = (
        plane.config_with_token_file("observer", &token),
        plane.admin().create_with("agent", json!({ "rate": "100/s", "burst": 100 })),
    );
    plane.kill();
    let gate = Gate::connect(config).unwrap();
    let during_the_outage = gate.admit(&key, MODEL).unwrap();
    assert!(gate.status().is_ready() && during_the_outage.spend(1).is_allowed());

    plane.restart();
    let admin = plane.admin();
    wait_for("the outage's count", || would_refuse(&admin), |rows| *rows == ["stale - small 1"]);
    let (known, unknown) = (admit(&gate, &key), gate.admit("no key", MODEL).unwrap());
    assert_eq!(known.spend(1_000_000), Verdict::Allow);
    wait_until("the usage", || admin.show("agent").spent == 1_000_000);

    fs::write(plane.path("observer.token"), plane.token("gate")).unwrap();
    wait_until("enforcement", || {
        !gate.is_observing() && admin.gate("observer").is_some_and(|it| !it.observes)
    });
    assert_eq!(unknown.check(), Verdict::Deny(Reason::UnknownKey));
    // What it let through is no debt of three hours.
    assert_eq!(spend(&known, 10), Verdict::Allow);

    fs::write(plane.path("observer.token"), token).unwrap();
    admin.act("agent", "revoke");
    assert_eq!(known.check(), Verdict::Deny(Reason::Revoked));
}

#[test]
fn a_lost_observer_keeps_stops_incomplete_until_it_is_forgotten() {
    let plane = Plane::start(SHORT_LEASE);
    let (admin, link) = (plane.admin(), plane.link());
    let mut config = plane.config_over(&link, "observer");
    config.token = admin.create_token("observer", "observer");
    let _gate = Gate::connect(config).unwrap();
    admin.create("agent");
    assert_eq!(admin.post("/v1/gates/observer/forget", Value::Null).code(), Code::Conflict);

    link.retarget(None);
    link.sever();
    wait_until("its loss", || admin.gate_state("observer").as_deref() == Some("lost"));
    assert_eq!(admin.try_act("agent", "pause", Value::Null).ok::<Receipt>().observers, 1);

    plane.cli(&["gates", "forget", "observer", "--reason", "scrapped"]).succeeds();
    assert!(admin.gate("observer").is_none());
    admin.act("agent", "pause");
}
