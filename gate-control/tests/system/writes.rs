//! Writes that are safe to repeat or reorder, and receipts that say what happened.

use std::thread;

use gate_control::api::types::{Code, Receipt};
use gate_core::Verdict;
use serde_json::{Value, json};

use crate::support::*;

#[test]
fn repeated_write_returns_the_same_secret_even_after_a_restart() {
    let mut plane = Plane::start(LONG_LEASE);
    let secrets = |plane: &Plane| {
        [
            plane.admin().idempotent("create").create("agent"),
            plane.admin().idempotent("rotate").act("agent", "rotate").key.unwrap(),
            plane.admin().idempotent("token").create_token("ci", "viewer"),
        ]
    };
    let first = secrets(&plane);

    assert_eq!(secrets(&plane), first);
    plane.restart();
    assert_eq!(secrets(&plane), first);

    assert_eq!(refusal(&plane.gate("gate"), &first[1]), None);
}

#[test]
fn concurrent_repeats_of_a_top_up_count_once() {
    let plane = Plane::start(LONG_LEASE);
    plane.admin().create_with("agent", json!({ "budget": 100 }));
    let once = plane.admin().idempotent("invoice-7");

    thread::scope(|scope| {
        for _ in 0..6 {
            scope.spawn(|| once.act_with("agent", "top-up", json!({ "tokens": 50 })));
        }
    });

    assert_eq!(plane.admin().show("agent").budget, Some(150));
}

#[test]
fn idempotency_key_covers_one_request_of_one_caller() {
    let plane = Plane::start(LONG_LEASE);
    let operator = plane.caller(&plane.admin().create_token("operator", "operator"));
    plane.admin().idempotent("k").create("agent");

    assert!(!plane.admin().idempotent("k").try_create("other", json!({})).is_success());
    assert_eq!(operator.idempotent("k").try_create("agent", json!({})).code(), Code::Conflict);

    assert_eq!(plane.admin().list(""), ["agent"]);
}

#[test]
fn late_resume_cannot_undo_a_newer_pause() {
    let plane = Plane::start(LONG_LEASE);
    let admin = plane.admin();
    let (key, gate) = (admin.create("agent"), plane.gate("gate"));
    for target in ["/v1/grants/agent", "/v1/fleet"] {
        let (pause, resume) = (format!("{target}/pause"), format!("{target}/resume"));
        let seen = admin.write(&pause, Value::Null).version;
        let newer = admin.write(&pause, json!({ "reason": "a second incident" })).version;

        let late = admin.post(&resume, json!({ "if_version": seen }));

        assert_eq!(late.code(), Code::VersionMismatch, "{target}");
        assert_ne!(refusal(&gate, &key), None);
        admin.write(&resume, json!({ "if_version": newer }));
        assert_eq!(refusal(&gate, &key), None);
    }
}

#[test]
fn receipt_counts_cut_requests_and_later_shows_them_ended() {
    let plane = Plane::start(LONG_LEASE);
    let (admin, gate) = (plane.admin(), plane.gate("gate"));
    let keys = ["team", "team/agent", "other"].map(|name| admin.create(name));
    let mut permits = Vec::from([0, 1, 1].map(|n| admit(&gate, &keys[n])));
    let bystander = admit(&gate, &keys[2]);
    for permit in permits.iter().chain([&bystander]) {
        assert_eq!(permit.spend(5), Verdict::Allow);
    }
    let operator = plane.caller(&admin.create_token("grace", "operator"));

    let receipt = operator.act_with("team", "revoke", json!({ "reason": "it looped" }));

    assert_eq!(receipt.actor, "token:grace");
    assert_eq!(receipt.reason.as_deref(), Some("it looped"));
    assert_eq!(receipt.grants, ["team", "team/agent"]);
    assert_eq!(receipt.tokens_spent, 15);
    assert!(receipt.notice.as_ref().unwrap().contains("not recalled"), "{receipt:?}");
    assert!(receipt.gates[0].latency_us.is_some());
    let counts = |receipt: &Receipt| (receipt.gates[0].cut, receipt.gates[0].open);
    assert_eq!(counts(&receipt), (Some(3), Some(3)));

    permits.truncate(1);
    let again = || admin.get(&format!("/v1/receipts/{}", receipt.id)).ok::<Receipt>();
    wait_for("two to end", again, |receipt| counts(receipt) == (Some(3), Some(1)));
    assert_eq!(plane.cli(&["receipt", &receipt.id.to_string(), "--json"]).json()["id"], receipt.id);
}

#[test]
fn receipt_keeps_its_gates_across_a_restart() {
    let mut plane = Plane::start(LONG_LEASE);
    let gate = plane.gate("gate");
    let permit = admit(&gate, &plane.admin().create("agent"));
    let receipt = plane.admin().act("agent", "revoke");
    drop((permit, gate));

    plane.terminate();
    plane.restart();

    let again: Receipt = plane.admin().get(&format!("/v1/receipts/{}", receipt.id)).ok();
    let facts = |receipt: &Receipt| -> Vec<_> {
        receipt.gates.iter().map(|gate| (gate.gate.clone(), gate.outcome, gate.cut)).collect()
    };
    assert!(again.complete);
    assert_eq!(facts(&again), facts(&receipt));
}
