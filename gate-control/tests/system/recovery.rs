//! A failing store, and restores that must not bring back more than grants.

use std::fs;
use std::time::{Duration, Instant};

use gate_control::api::types::Code;
use gate_core::{Reason, Verdict};
use rusqlite::Connection;
use serde_json::json;

use crate::support::*;

fn restore(plane: &Plane) -> std::process::Command {
    let mut command = haltgate();
    command.arg("restore").arg(plane.path("backup")).arg("--data").arg(plane.data());
    command
}

fn back_up(plane: &Plane) {
    run(plane.command(&["backup"]).arg(plane.path("backup"))).succeeds();
}

/// No write succeeds until this is dropped.
fn block_writes(plane: &Plane) -> Connection {
    let database = Connection::open(plane.database()).unwrap();
    database.busy_timeout(TIMEOUT).unwrap();
    database.execute_batch("BEGIN IMMEDIATE").unwrap();
    database
}

#[test]
fn stop_that_cannot_be_stored_has_no_receipt_and_gates_deny_until_the_store_recovers() {
    let plane = Plane::start(SHORT_LEASE);
    let (key, gate) = (plane.admin().create("agent"), plane.gate("gate"));
    let (permit, bystander) = (admit(&gate, &key), admit(&gate, &plane.admin().create("other")));

    let blocker = block_writes(&plane);
    let code = plane.admin().try_act("agent", "revoke", json!({})).code();
    assert_eq!(code, Code::OutcomeUnknown);
    wait_for_verdict(&permit, Verdict::Deny(Reason::Stale));

    drop(blocker);
    wait_for_verdict(&bystander, Verdict::Allow);
    assert_eq!(permit.check(), Verdict::Deny(Reason::Revoked));
}

#[test]
fn sigterm_ends_the_server_though_its_last_write_fails() {
    let mut plane = Plane::start(SHORT_LEASE);
    let _blocker = block_writes(&plane);
    assert!(plane.terminate().success());
}

#[test]
fn token_revoked_after_the_backup_stays_revoked() {
    let mut plane = Plane::start(SHORT_LEASE);
    let leaked = plane.admin().create_token("leaked", "operator");
    back_up(&plane);
    plane.admin().write("/v1/tokens/leaked/revoke", json!({}));
    plane.terminate();

    let restored = run(restore(&plane).arg("--json")).json();
    plane.restart();

    assert_eq!(restored["tokens"], json!(["admin", "gate"]));
    assert_eq!(plane.caller(&leaked).get("/v1/whoami").code(), Code::Unauthenticated);
}

#[test]
fn token_stays_revoked_though_the_backup_was_moved_over_the_store() {
    let mut plane = Plane::start(SHORT_LEASE);
    let leaked = plane.admin().create_token("leaked", "admin");
    back_up(&plane);
    plane.admin().write("/v1/tokens/leaked/revoke", json!({}));
    plane.kill();
    fs::copy(plane.path("backup"), plane.database()).unwrap();

    run(&mut restore(&plane)).succeeds();
    plane.restart();

    assert_eq!(plane.caller(&leaked).get("/v1/whoami").code(), Code::Unauthenticated);
}

#[test]
fn store_that_was_not_closed_is_restored_with_its_last_writes() {
    let mut plane = Plane::start(SHORT_LEASE);
    plane.admin().create("agent");
    plane.kill();

    let mut restore = haltgate();
    restore.args(["restore", "--json", "--data"]).arg(plane.path("new")).arg(plane.database());

    assert_eq!(run(&mut restore).json()["grants"], 1);
}

#[test]
fn restore_waits_out_a_lease_that_only_the_lost_store_knew() {
    let mut plane = Plane::start(SHORT_LEASE);
    back_up(&plane);
    plane.terminate();
    let mut longer = haltgate();
    longer.args(["serve", "--listen", "127.0.0.1:0", "--lease", "3s", "--data"]).arg(plane.data());
    plane.launch(&mut longer);
    plane.terminate();
    fs::write(plane.database(), "lost").unwrap();

    let began = Instant::now();
    run(&mut restore(&plane)).succeeds();

    assert!(began.elapsed() >= Duration::from_secs(3));
}

#[test]
fn interrupted_restore_is_not_mistaken_for_a_first_start() {
    let mut plane = Plane::start(LONG_LEASE);
    back_up(&plane);
    plane.terminate();
    fs::remove_file(plane.database()).unwrap();
    let token = plane.token("admin");

    let restoring = Process::spawn(&mut restore(&plane));
    wait_until("the restore has begun", || plane.data().join("haltgate.db.restoring").exists());
    drop(restoring);

    run(&mut plane.serve()).fails_saying(&["restore"]);
    assert_eq!(plane.token("admin"), token);
}
