//! What was acknowledged survives a kill, and what a full disk cannot keep is not acknowledged.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;
use std::{fs, thread};

use gate_control::api::types::{Code, GrantQuery, Receipt, State};
use gate_control::client::Client;
use gate_core::protocol::Instant;
use gate_core::{Config, Reason, Verdict};
use serde_json::{Value, json};

use crate::support::*;

const KILLS: u64 = 200;
const WRITERS: u64 = 3;

#[test]
fn two_hundred_kills_during_writes_lose_no_acknowledged_write() {
    let mut plane = Plane::start(SHORT_LEASE);
    let Config { url, .. } = plane.config("");
    let token = plane.token("admin");
    // Each grant's state as last acknowledged, and the revision that said so.
    let acknowledged = Mutex::new(Vec::new());
    let write = |line: &str, body: Value| {
        let sent = Socket::try_send(&url, request(line, &token, &body.to_string()));
        let answer = sent.ok()?.answer()?;
        assert!(answer.is_success(), "{answer:?}");
        serde_json::from_str::<Value>(&answer.text).ok()
    };
    let write_until_killed = |prefix: String| -> Option<()> {
        let note = |name: &str, state, revision: &Value| {
            acknowledged.lock().unwrap().push((name.to_owned(), state, revision.as_u64().unwrap()));
        };
        (0_u64..).map(|number| format!("{prefix}-{number}")).try_for_each(|name| {
            let created = write("POST /v1/grants", json!({ "name": name, "owner": "ada" }))?;
            note(&name, State::Active, &created["receipt"]);
            let receipt = write(&format!("POST /v1/grants/{name}/revoke"), json!({}))?;
            note(&name, State::Revoked, &receipt["id"]);
            Some(())
        })
    };

    for round in 0..KILLS {
        let before = acknowledged.lock().unwrap().len();
        thread::scope(|scope| {
            for writer in 0..WRITERS {
                scope.spawn(move || write_until_killed(format!("g{round}-{writer}")));
            }
            wait_until("writes", || acknowledged.lock().unwrap().len() > before + 4);
            // Not a wait for anything: it moves the kill to another point of the writes.
            thread::sleep(Duration::from_micros(round * 7919 % 5000));
            plane.kill();
        });
        plane.restart();
    }

    let grants = Client::new(&Config::new(url.clone(), token.clone())).unwrap();
    let grants = grants.all_grants(&GrantQuery::default()).unwrap();
    let states: HashMap<_, _> = grants.into_iter().map(|it| (it.name, it.state)).collect();
    let mut acknowledged = acknowledged.into_inner().unwrap();
    for (name, state, _) in &acknowledged {
        // A revoke can have been stored without being acknowledged.
        assert!([Some(state), Some(&State::Revoked)].contains(&states.get(name)), "{name} is lost");
    }
    acknowledged.sort_by_key(|(.., revision)| *revision);
    assert!(acknowledged.is_sorted_by(|one, next| one.2 < next.2), "a revision was used twice");
    assert!(plane.admin().verify().valid);
    println!("{KILLS} kills, {} acknowledged writes", acknowledged.len());
}

#[test]
fn full_disk_refuses_other_writes_first_and_stores_stops_across_a_restart() {
    let (mut plane, disk) = (Plane::new(LONG_LEASE), Preload::disk_that_allocates());
    plane.launch(disk.govern(&mut plane.serve()));
    let [key, other_key] = ["agent", "other"].map(|it| plane.admin().create(it));
    let (admin, gate) = (plane.admin(), plane.gate("gate"));
    let (permit, bystander) = (admit(&gate, &key), admit(&gate, &other_key));

    disk.set(1);
    let mut creations = (0..10_000).map(|it| (it, admin.try_create(&format!("g{it}"), json!({}))));
    let (created, refused) = creations.find(|(_, answer)| !answer.is_success()).unwrap();
    let refused = refused.problem();
    assert!(refused.code == Code::Unavailable && refused.message.contains("disk is full"));

    for name in (0..created.min(100)).map(|it| format!("g{it}")).chain(["agent".to_owned()]) {
        assert!(admin.act(&name, "revoke").complete);
    }
    assert_eq!(permit.check(), Verdict::Deny(Reason::Revoked));
    assert_eq!(bystander.check(), Verdict::Allow);
    assert!(plane.log().contains("only stops are stored"));

    plane.kill();
    // Room for SQLite's index alone, which it frees and takes again at each start.
    disk.set(32 << 10);
    plane.launch(disk.govern(&mut plane.serve()));
    assert_eq!(plane.admin().show("agent").state, State::Revoked);
    assert_eq!(plane.admin().try_create("more", json!({})).code(), Code::Unavailable);
    assert!(plane.admin().act("other", "pause").complete);

    disk.set(0);
    plane.admin().create("more");
    assert_eq!(plane.admin().show(&format!("g{}", created - 1)).owner, "ada");
    assert!(plane.admin().verify().valid);
}

#[test]
fn full_disk_with_no_reserve_is_named_gives_no_receipt_and_gates_deny_until_there_is_room() {
    let (plane, disk) = Plane::on_faulty_disk(SHORT_LEASE);
    let [key, later_key, other_key] =
        ["agent", "later", "other"].map(|it| plane.admin().create(it));
    let (worker, gate) = (plane.worker("worker"), plane.gate("gate"));
    [&key, &later_key, &other_key].into_iter().for_each(|key| worker.watch(key));
    let revoke = ["revoke", "agent", "--idempotency-key", "once"];

    disk.set(1);
    let failed = plane.cli(&revoke).fails_saying(&["disk is full", "--idempotency-key once"]);
    let deadline = Instant::now() + SHORT_LEASE;

    assert_eq!((failed.code, failed.stdout.as_str()), (Some(4), ""));
    assert_eq!(worker.verdicts_since(&key, deadline), ["deny (stale)"]);
    assert_eq!(plane.admin().get("/readyz").code(), Code::Unavailable);
    assert!(plane.admin().get("/healthz").is_success());
    assert!(plane.log().contains("disk is full"));
    let problem = || format!("{:?}", gate.status().problem);
    wait_for("the gate to say why", problem, |problem| problem.contains("cannot use its store"));
    assert_eq!(plane.admin().try_act("later", "revoke", json!({})).code(), Code::OutcomeUnknown);
    assert_eq!(plane.admin().try_create("new", json!({})).code(), Code::Unavailable);

    disk.set(0);
    worker.wait_for(&other_key, Verdict::Allow);
    [&key, &later_key].into_iter().for_each(|key| worker.assert_denies_since(key, deadline));
    let states = ["agent", "later"].map(|name| plane.admin().show(name).state);
    assert_eq!(states, [State::Revoked; 2]);
    plane.cli(&revoke).succeeds();
    assert!(plane.admin().verify().valid);
}

/// The disk fills in the middle of the stop's commit, just after it, or while its receipt is saved.
#[test]
fn receipt_is_true_wherever_in_a_stop_the_disk_fills() {
    let (mut plane, disk) = Plane::on_faulty_disk(LONG_LEASE);
    let (admin, gate, mut stopped) = (plane.admin(), plane.gate("gate"), Vec::new());
    let (log, steps) = (plane.data().join("haltgate.db-wal"), 8);

    for step in 0..steps {
        let name = format!("agent-{step}");
        let permit = admit(&gate, &admin.create(&name));
        disk.set(i64::try_from(fs::metadata(&log).unwrap().len()).unwrap() + step * 2500);

        let answer = admin.try_act(&name, "revoke", json!({}));

        if answer.is_success() {
            let receipt: Receipt = answer.ok();
            assert!(!(receipt.complete && permit.check().is_allowed()), "{receipt:?}");
            stopped.push((name, permit));
        } else {
            assert!(answer.problem().message.contains("disk is full"));
        }
        disk.set(0);
        wait_until("recovery", || admin.get("/readyz").is_success());
    }
    plane.restart();

    assert!((1..steps).contains(&stopped.len().try_into().unwrap()), "{}", stopped.len());
    for (name, permit) in stopped {
        assert_eq!(plane.admin().show(&name).state, State::Revoked);
        wait_for_verdict(&permit, Verdict::Deny(Reason::Revoked));
    }
    assert!(plane.admin().verify().valid);
}
