//! The promise: no check that begins after a stop has returned allows that grant, on any gate.

use std::time::Duration;

use gate_control::api::types::{Code, Outcome, Receipt, State};
use gate_core::protocol::Instant;
use gate_core::{ConnectError, Gate, LinkError, Reason, Verdict};
use serde_json::{Value, json};

use crate::support::*;

#[test]
fn no_check_allows_after_revoke_returns_on_five_busy_gates() {
    let plane = Plane::start(LONG_LEASE);
    let admin = plane.admin();
    let workers: Vec<Worker> = (0..5).map(|n| plane.worker(&format!("gate-{n}"))).collect();
    for round in 0..4 {
        let name = format!("agent-{round}");
        let key = admin.create(&name);
        workers.iter().for_each(|worker| worker.watch(&key));

        let receipt = admin.act(&name, "revoke");
        let returned = Instant::now();

        assert_eq!(outcomes(&receipt), [Outcome::Confirmed; 5]);
        for worker in &workers {
            assert_eq!(worker.verdicts_since(&key, returned), ["deny (revoked)"]);
        }
    }
}

#[test]
fn revoking_one_stream_leaves_the_others_running() {
    let plane = Plane::start(LONG_LEASE);
    let gate = plane.gate("gate");
    let keys = ["a", "b", "c"].map(|name| plane.admin().create(name));
    let permits = keys.each_ref().map(|key| admit(&gate, key));

    let receipt = plane.cli(&["revoke", "b", "--json"]).json();

    assert_eq!(receipt["complete"], true);
    assert_eq!(receipt["gates"][0]["gate"], "gate");
    assert_eq!(receipt["gates"][0]["outcome"], "confirmed");
    let verdicts = permits.each_ref().map(|permit| permit.check());
    assert_eq!(verdicts, [Verdict::Allow, Verdict::Deny(Reason::Revoked), Verdict::Allow]);
    assert_eq!(refusal(&gate, &keys[1]), Some(Reason::Revoked));
}

#[test]
fn frozen_gate_is_fenced_and_its_first_check_on_waking_denies() {
    let plane = Plane::start(Duration::from_secs(1));
    let key = plane.admin().create("agent");
    let frozen = plane.worker("frozen");
    frozen.watch(&key);
    frozen.process.freeze();

    let receipt = plane.admin().act("agent", "revoke");
    let returned = Instant::now();
    frozen.process.thaw();

    assert_eq!(outcomes(&receipt), [Outcome::Fenced]);
    frozen.wait_for(&key, Verdict::Deny(Reason::Revoked));
    frozen.assert_denies_since(&key, returned);
}

#[test]
fn repeated_revoke_waits_for_a_frozen_gate_like_the_first() {
    let plane = Plane::start(Duration::from_secs(2));
    let (admin, link) = (plane.admin(), plane.link());
    let key = admin.create("agent");
    let frozen = Worker::start(&mut Worker::command(&plane.config_over(&link, "frozen")));
    frozen.watch(&key);
    frozen.process.freeze();
    // With nothing to read on waking, only its lease can make it deny.
    link.swallow();
    admin.post("/v1/grants/agent/revoke?wait_ms=0", Value::Null).ok::<Receipt>();
    assert_eq!(admin.show("agent").state, State::Revoked);

    let repeat = admin.act("agent", "revoke");
    let returned = Instant::now();
    frozen.process.thaw();

    assert_eq!(outcomes(&repeat), [Outcome::Fenced]);
    assert_eq!(frozen.verdicts_since(&key, returned), ["deny (stale)"]);
}

#[test]
fn revoke_that_never_reaches_a_running_gate_outwaits_its_lease() {
    let plane = Plane::start(Duration::from_secs(1));
    let link = plane.link();
    let key = plane.admin().create("agent");
    let cut_off = Worker::start(&mut Worker::command(&plane.config_over(&link, "cut-off")));
    cut_off.watch(&key);
    link.swallow();

    let receipt = plane.admin().act("agent", "revoke");
    let returned = Instant::now();
    link.heal();

    assert_eq!(outcomes(&receipt), [Outcome::Fenced]);
    cut_off.wait_for(&key, Verdict::Deny(Reason::Revoked));
    cut_off.assert_denies_since(&key, returned);
}

#[test]
fn acknowledged_revoke_survives_sigkill() {
    let mut plane = Plane::start(LONG_LEASE);
    let [revoked, kept] = ["revoked", "kept"].map(|name| plane.admin().create(name));
    let receipt = plane.admin().act_with("revoked", "revoke", json!({ "reason": "it looped" }));

    plane.restart();

    let gate = plane.gate("fresh");
    assert_eq!(refusal(&gate, &revoked), Some(Reason::Revoked));
    assert_eq!(refusal(&gate, &kept), None);
    let again: Receipt = plane.admin().get(&format!("/v1/receipts/{}", receipt.id)).ok();
    assert_eq!(again.reason.as_deref(), Some("it looped"));
    assert!(plane.admin().verify().valid);
}

#[test]
fn an_agents_stop_holds_its_own_tree_before_the_store_has_answered_and_no_other() {
    let (plane, disk) = Plane::on_faulty_disk(Duration::from_secs(60));
    let keys = ["agent", "agent/helper", "other"].map(|name| plane.admin().create(name));
    let gate = plane.gate("gate");
    let permits = keys.each_ref().map(|key| admit(&gate, key));
    let _stuck = plane.stall(&disk);
    let send = |key, path| Socket::send(plane.url(), request(&format!("POST {path}"), key, ""));

    let forbidden = [
        send(&keys[0], "/v1/grants/other/revoke"),
        send(&keys[0], "/v1/grants/agent/pause"),
        send(&keys[1], "/v1/grants/agent/revoke"),
    ];
    let own = send(&keys[0], "/v1/grants/agent/helper/revoke");
    wait_for_verdict(&permits[1], Verdict::Hold(Reason::Stopping));
    assert_eq!([permits[0].check(), permits[2].check()], [Verdict::Allow; 2]);

    disk.set(0);
    assert!(own.answer().unwrap().ok::<Receipt>().complete);
    assert_eq!(permits[1].check(), Verdict::Deny(Reason::Revoked));
    assert!(forbidden.into_iter().all(|sent| !sent.answer().unwrap().is_success()));
}

#[test]
fn every_stop_of_a_grant_holds_it_before_the_store_has_answered() {
    let (plane, disk) = Plane::on_faulty_disk(Duration::from_secs(60));
    let stops = [
        ("pause", "", Verdict::Hold(Reason::Paused)),
        ("revoke", "", Verdict::Deny(Reason::Revoked)),
        ("complete", "", Verdict::Deny(Reason::Completed)),
        ("rotate", "", Verdict::Deny(Reason::Revoked)),
        ("rotate", r#"{"keep_permits":true}"#, Verdict::Allow),
    ];
    let keys = Vec::from_iter((0..stops.len()).map(|it| plane.admin().create(&format!("g{it}"))));
    let gate = plane.gate("gate");
    let permits = Vec::from_iter(keys.iter().map(|key| admit(&gate, key)));
    let _stuck = plane.stall(&disk);

    let sent = Vec::from_iter(stops.iter().enumerate().map(|(number, (action, body, _))| {
        let line = format!("POST /v1/grants/g{number}/{action}");
        let sent = Socket::send(plane.url(), request(&line, &plane.token("admin"), body));
        wait_for_verdict(&permits[number], Verdict::Hold(Reason::Stopping));
        assert_eq!(refusal(&gate, &keys[number]), Some(Reason::Stopping));
        sent
    }));

    disk.set(0);
    for ((sent, permit), (.., verdict)) in sent.into_iter().zip(&permits).zip(stops) {
        assert!(sent.answer().unwrap().ok::<Receipt>().complete);
        wait_for_verdict(permit, verdict);
    }
    assert!(keys.iter().all(|key| refusal(&gate, key).is_some()));
}

#[test]
fn rotation_that_waited_for_a_failed_store_still_gives_its_key() {
    let (plane, disk) = Plane::on_faulty_disk(SHORT_LEASE);
    let admin = plane.admin();
    let old_keys = ["a", "b"].map(|name| admin.create(name));

    disk.set(1);
    let callers = [("a", admin.clone().idempotent("mine")), ("b", admin.clone())];
    let repeats = callers.map(|(name, caller)| {
        let problem = caller.try_act(name, "rotate", Value::Null).problem();
        assert_eq!(problem.code, Code::OutcomeUnknown);
        (name, caller.idempotent(problem.idempotency_key.as_deref().unwrap_or("mine")))
    });
    disk.set(0);
    wait_until("recovery", || admin.get("/readyz").is_success());

    for ((name, caller), old_key) in repeats.into_iter().zip(old_keys) {
        assert_eq!(plane.caller(&old_key).get("/v1/whoami").code(), Code::Unauthenticated);
        let key = caller.act(name, "rotate").key.unwrap();
        assert!(plane.caller(&key).get("/v1/whoami").is_success());
        assert_eq!(admin.show(name).key_generation, 2);
    }
}

#[test]
fn closed_gate_is_not_waited_for() {
    let plane = Plane::start(Duration::from_secs(60));
    let key = plane.admin().create("agent");
    let (_open, closed) = (plane.gate("open"), plane.gate("closed"));
    let permit = admit(&closed, &key);

    closed.close();

    assert_eq!(permit.check(), Verdict::Deny(Reason::Closed));
    // Fencing would take the whole lease, which is far longer than this.
    let receipt = plane.admin().write("/v1/grants/agent/revoke?wait_ms=20000", Value::Null);
    assert!(outcomes(&receipt).iter().all(|&outcome| outcome == Outcome::Confirmed));
    wait_for("the gate to be dropped", || plane.admin().gate_state("closed"), Option::is_none);
}

#[test]
fn writes_stop_waiting_for_a_gate_once_it_is_lost() {
    let plane = Plane::start(SHORT_LEASE);
    let admin = plane.admin();
    admin.create("agent");

    drop(plane.worker("dead"));

    wait_for("its loss", || admin.gate_state("dead"), |state| is_lost(state.as_deref()));
    assert_eq!(admin.act("agent", "revoke").gates, []);
}

#[test]
fn revoked_gate_token_ends_its_stream_and_is_refused() {
    let plane = Plane::start(SHORT_LEASE);
    let admin = plane.admin();
    let key = admin.create("agent");
    let mut config = plane.config("doomed");
    config.token = admin.create_token("rack-7", "gate");
    let (doomed, other) = (Gate::connect(config.clone()).unwrap(), plane.gate("other"));
    let permit = admit(&doomed, &key);

    admin.write("/v1/tokens/rack-7/revoke", Value::Null);

    assert_eq!(permit.check(), Verdict::Deny(Reason::Stale));
    let refused = |problem: &Option<_>| matches!(problem, Some(LinkError::Unauthorized(_)));
    wait_for("the refusal", || doomed.status().problem, refused);
    assert_eq!(permit.check(), Verdict::Deny(Reason::Stale));
    let again = Gate::connect(config);
    assert!(matches!(again, Err(ConnectError::Refused(LinkError::Unauthorized(_)))), "{again:?}");
    wait_for_verdict(&admit(&other, &key), Verdict::Allow);
}

#[test]
fn revoked_operator_token_ends_its_audit_stream_and_is_refused() {
    let plane = Plane::start(LONG_LEASE);
    let admin = plane.admin();
    let token = admin.create_token("leaver", "operator");
    let mut follow = plane.command(&["audit", "--follow"]);
    let follower =
        Process::spawn(follow.env("HALTGATE_TOKEN", &token).stderr(std::process::Stdio::null()));
    plane.caller(&token).create("made-while-following");
    follower.read_after("made-while-following");

    admin.write("/v1/tokens/leaver/revoke", Value::Null);

    assert!(!follower.wait().success());
    assert_eq!(plane.caller(&token).get("/v1/whoami").code(), Code::Unauthenticated);
}

#[test]
fn revoked_key_is_refused_by_the_api_too() {
    let plane = Plane::start(LONG_LEASE);
    let agent = plane.caller(&plane.admin().create("agent"));
    let child = plane.caller(&agent.delegate(json!({ "name": "child" })));

    plane.admin().act("agent", "revoke");

    for caller in [agent, child] {
        assert!(!caller.post("/v1/grants", json!({ "name": "heir" })).is_success());
    }
    assert_eq!(plane.admin().list(""), ["agent", "agent/child"]);
}

fn outcomes(receipt: &Receipt) -> Vec<Outcome> {
    receipt.gates.iter().map(|gate| gate.outcome).collect()
}

/// A lost gate that holds no tokens need not be listed.
fn is_lost(state: Option<&str>) -> bool {
    state.is_none_or(|state| state == "lost")
}
