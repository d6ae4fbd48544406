//! Several replicas act as one control plane. `haltgate chaos` has the faults under load.

use std::thread;
use std::time::Duration;

use gate_control::api::types::{AuditPage, Code, Imported, Outcome, Receipt, State};
use gate_core::protocol::Instant;
use gate_core::{Gate, Reason, Verdict};
use serde_json::json;

use crate::approvals::assert_claimed_once_through;
use crate::budgets::assert_shared_exactly_through;
use crate::imports::import;
use crate::limits::{
    assert_check_ins_are_shared, assert_model_pauses_through, assert_rate_holds_through,
};
use crate::rulings::assert_large_run_is_kept;
use crate::support::*;
use crate::usage::assert_usage_adds_up_through;

/// Short enough to wait out, and long enough for etcd on a busy machine.
const LEASE: Duration = Duration::from_secs(3);

fn outcome(receipt: &Receipt, gate: &str) -> (Outcome, Option<u64>) {
    let found = receipt.gates.iter().find(|it| it.gate == gate);
    found.map(|it| (it.outcome, it.cut)).unwrap_or_else(|| panic!("no {gate} in {receipt:?}"))
}

#[test]
fn an_observer_on_one_replica_is_seen_on_the_other() {
    let etcd = Etcd::start(1, &[]);
    let [first, second] = etcd.replicas(LONG_LEASE);
    crate::observers::assert_observes_through(&first, &second);
}

#[test]
fn a_large_file_is_applied_on_etcd() {
    let etcd = Etcd::start(1, &[]);
    let [plane] = etcd.replicas(LONG_LEASE);
    crate::apply::assert_applies_many(&plane, 2000);
}

#[test]
fn revoke_through_one_replica_is_confirmed_by_gates_on_the_other() {
    let etcd = Etcd::start(3, &[]);
    let [first, second] = etcd.replicas(LONG_LEASE);
    let (near, far) = (first.gate("near"), second.gate("far"));
    let key = second.admin().create("agent");
    let permits = [&near, &far].map(|gate| gate.admit(&key, MODEL).unwrap());

    let receipt = first.admin().act("agent", "revoke");

    assert_eq!(permits.each_ref().map(|it| it.check()), [Verdict::Deny(Reason::Revoked); 2]);
    for gate in ["near", "far"] {
        assert_eq!(outcome(&receipt, gate), (Outcome::Confirmed, Some(1)));
    }
    assert_eq!(second.admin().show("agent").state, State::Revoked);
    let there = || second.admin().get(&format!("/v1/receipts/{}", receipt.id)).ok::<Receipt>();
    let copy = wait_for("the receipt on the other replica", there, |copy| copy.complete);
    assert_eq!(outcome(&copy, "far").0, Outcome::Confirmed);
    assert!(!second.data().join("admin.token").exists());
}

#[test]
fn a_gate_on_the_other_replica_holds_while_etcd_is_frozen_and_a_refused_stop_lets_go() {
    let mut etcd = Etcd::start(1, &[]);
    let [first, second] = etcd.replicas(Duration::from_secs(60));
    let far = second.gate("far");
    // Its receipt rests on the other replica's notice, which also says where to send holds.
    let permit = admit(&far, &first.admin().create("agent"));
    first.admin().act("agent", "resume");
    let send = |action, body| {
        let line = format!("POST /v1/grants/agent/{action}");
        Socket::send(first.url(), request(&line, &first.token("admin"), body))
    };

    for (action, body, is_applied) in [("pause", r#"{"tokens":1}"#, false), ("revoke", "", true)] {
        etcd.cluster.freeze(0).unwrap();
        let sent = send(action, body);
        wait_for_verdict(&permit, Verdict::Hold(Reason::Stopping));
        etcd.cluster.thaw(0).unwrap();
        assert_eq!(sent.answer().unwrap().is_success(), is_applied);
        let verdict = if is_applied { Verdict::Deny(Reason::Revoked) } else { Verdict::Allow };
        wait_for_verdict(&permit, verdict);
    }
    let trail = first.admin().get("/v1/audit?kind=hold_abandoned").ok::<AuditPage>();
    assert!(trail.entries.is_empty());
}

#[test]
fn approval_is_decided_on_one_replica_and_claimed_once_over_both() {
    let etcd = Etcd::start(1, &[]);
    let [first, second] = etcd.replicas(LONG_LEASE);
    assert_claimed_once_through(&[&first, &second]);
    assert_large_run_is_kept(&[&first, &second]);
}

#[test]
fn receipt_waits_out_the_gates_of_a_dead_replica() {
    let etcd = Etcd::start(1, &[]);
    let [first, mut second] = etcd.replicas(LEASE);
    let (key, stranded) = (first.admin().create("agent"), second.worker("stranded"));
    stranded.watch(&key);
    second.kill();

    let receipt = first.admin().act("agent", "revoke");

    stranded.assert_denies_since(&key, Instant::now());
    assert_eq!(outcome(&receipt, "stranded").0, Outcome::Fenced);
}

#[test]
fn replica_that_shuts_down_hands_its_gates_over() {
    let etcd = Etcd::start(1, &[]);
    let mut replicas: [Plane; 2] = etcd.replicas(LONG_LEASE);
    let mut config = replicas[0].config("gate");
    config.url = format!("{}, {}", config.url, replicas[1].config("gate").url);
    let (key, worker) =
        (replicas[0].admin().create("agent"), Worker::start(&mut Worker::command(&config)));
    worker.watch(&key);
    let began = Instant::now();

    for (leaving, staying) in [(0, 1), (1, 0)] {
        assert!(replicas[leaving].terminate().success());
        let receipt =
            replicas[staying].admin().act_with("agent", "extend", json!({ "expires": "1h" }));
        assert_eq!(outcome(&receipt, "gate").0, Outcome::Confirmed);
        replicas[leaving].restart();
    }

    assert_eq!(worker.verdicts_since(&key, began), ["allow"]);
}

#[test]
fn budget_is_met_exactly_by_gates_on_both_replicas() {
    let etcd = Etcd::start(1, &[]);
    assert_shared_exactly_through(&etcd.replicas::<2>(LONG_LEASE), 20_000);
}

#[test]
fn timer_fires_once() {
    let etcd = Etcd::start(1, &[]);
    let replicas: [Plane; 3] = etcd.replicas(LONG_LEASE);
    let gate = replicas[2].gate("gate");
    let permit = admit(&gate, &replicas[0].admin().create("agent"));

    replicas[1].admin().act_with("agent", "extend", json!({ "expires": "300ms" }));
    wait_for_verdict(&permit, Verdict::Deny(Reason::Expired));

    for replica in &replicas {
        assert_eq!(replica.admin().show("agent").state, State::Expired);
    }
    let trail: AuditPage = replicas[0].admin().get("/v1/audit?kind=expired").ok();
    assert_eq!(trail.entries.len(), 1, "{trail:?}");
}

#[test]
fn racing_writes_each_happen_once() {
    let etcd = Etcd::start(1, &[]);
    let replicas: [Plane; 2] = etcd.replicas(LONG_LEASE);
    let race = |replica: &Plane| {
        let create = |number| replica.admin().try_create(&format!("g{number}"), json!({}));
        (0..40).map(create).filter(Answer::is_success).count()
    };

    let won: usize = thread::scope(|scope| {
        let racers = replicas.each_ref().map(|replica| scope.spawn(|| race(replica)));
        racers.into_iter().map(|racer| racer.join().unwrap()).sum()
    });

    assert_eq!((won, replicas[1].admin().list("").len()), (40, 40));
    let pause = |replica: &Plane| replica.admin().idempotent("once").act("g1", "pause").id;
    assert_eq!(pause(&replicas[0]), pause(&replicas[1]));
    assert!(replicas[1].admin().verify().valid);
}

#[test]
fn token_revoked_on_one_replica_is_at_once_refused_by_the_other() {
    let etcd = Etcd::start(1, &[]);
    let [first, second] = etcd.replicas(LONG_LEASE);
    let token = first.admin().create_token("leaked", "operator");
    assert!(second.caller(&token).get("/v1/whoami").is_success());

    first.admin().write("/v1/tokens/leaked/revoke", json!({}));

    assert_eq!(second.caller(&token).get("/v1/whoami").code(), Code::Unauthenticated);
}

#[test]
fn large_import_gets_past_a_busy_replica_and_reaches_a_new_one() {
    let etcd = Etcd::start(1, &[]);
    let [first, second] = etcd.replicas(LONG_LEASE);
    second.admin().create("busy");

    let imported: Imported = thread::scope(|scope| {
        let importing = scope.spawn(|| first.admin().post("/v1/imports", import("g", 12_000)).ok());
        for action in ["pause", "resume"].iter().cycle().take_while(|_| !importing.is_finished()) {
            second.admin().act("busy", action);
        }
        importing.join().unwrap()
    });

    let mut third = etcd.replica(LONG_LEASE);
    third.tokens = first.data();
    third.restart();
    let (gate, key) = (third.gate("gate"), imported.grants[11_999].key.as_ref().unwrap());
    let permit = admit(&gate, key);
    // One entry of this size is beyond what etcd takes in a request.
    let everyone = json!({ "owner": "ada", "reason": "drill" });
    assert_eq!(second.admin().write("/v1/selections/revoke", everyone).grants_affected, 12_001);
    assert_eq!(permit.check(), Verdict::Deny(Reason::Revoked));
}

#[test]
fn readiness_follows_the_quorum() {
    let mut etcd = Etcd::start(1, &[]);
    let [replica] = etcd.replicas(LEASE);
    let status = |path| Api::new(replica.url(), None).get(path).status;
    let gate = Gate::connect(replica.config("gate")).unwrap();
    let permit = admit(&gate, &replica.admin().create("agent"));
    assert_eq!(status("/readyz"), 200);

    etcd.cluster.kill(0);

    assert_eq!((status("/readyz"), status("/healthz")), (503, 200));
    assert!(!replica.admin().try_create("other", json!({})).is_success());
    wait_for_verdict(&permit, Verdict::Deny(Reason::Stale));

    etcd.cluster.restart(0).unwrap();

    wait_until("readiness", || status("/readyz") == 200);
    wait_for_verdict(&permit, Verdict::Allow);
}

#[test]
fn command_line_passes_over_a_dead_replica() {
    let etcd = Etcd::start(1, &[]);
    let [mut first, second] = etcd.replicas(LONG_LEASE);
    first.admin().create("agent");
    let urls = format!("{},{}", first.config("").url, second.url());
    first.kill();

    let mut revoke = second.command(&["revoke", "agent", "--json"]);

    assert_eq!(run(revoke.env("HALTGATE_URL", urls)).json()["complete"], true);
}

#[test]
fn limits_pauses_of_models_and_usage_are_the_same_through_either_replica() {
    let checks: [fn([&Plane; 2]); 4] = [
        assert_rate_holds_through,
        assert_check_ins_are_shared,
        assert_model_pauses_through,
        assert_usage_adds_up_through,
    ];
    for check in checks {
        let etcd = Etcd::start(1, &[]);
        check(etcd.replicas(LONG_LEASE).each_ref());
    }
}
