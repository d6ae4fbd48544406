//! A control plane never goes back behind a head that it has known, and notices a replaced file.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;

use gate_control::api::types::{Code, State};
use gate_core::{Gate, Reason};
use serde_json::json;

use crate::support::*;

const STORE: [&str; 3] = ["haltgate.db", "haltgate.db-wal", "haltgate.db-shm"];

/// A running control plane, with a backup and a copy of its folder from before this key's revoke.
fn with_a_revoked_key() -> (Plane, String) {
    let plane = Plane::start(SHORT_LEASE);
    let key = plane.admin().create("agent");
    run(plane.command(&["backup"]).arg(plane.path("backup"))).succeeds();
    plane.process().freeze();
    copy_folder(&plane.data(), &plane.path("old"));
    plane.process().thaw();
    plane.admin().act("agent", "revoke");
    (plane, key)
}

/// In place, as `cp` does. Its truncation is left out, since that can kill a process that has the
/// file mapped, and these tests are about one that lives.
fn copy_back(plane: &Plane, names: impl IntoIterator<Item = impl Into<PathBuf>>) {
    plane.process().freeze();
    for name in names.into_iter().map(Into::into) {
        let old = fs::read(plane.path("old").join(&name)).unwrap();
        let mut file = File::options().write(true).open(plane.data().join(name)).unwrap();
        file.write_all(&old).unwrap();
        file.set_len(old.len() as u64).unwrap();
    }
    plane.process().thaw();
}

#[track_caller]
fn assert_stays_down(plane: &mut Plane, key: &str) {
    let gate = Gate::start(plane.config("fresh")).unwrap();
    assert!(!plane.admin().try_create("later", json!({})).is_success());
    let is_settled = |log: &String| log.contains("older store") || log.contains("was replaced");
    let log = wait_for("the cause", || plane.log(), is_settled);
    assert!(log.contains("haltgate restore") && !log.contains("has recovered"), "{log}");
    assert_eq!(plane.admin().get("/readyz").code(), Code::Unavailable);
    assert_eq!(refusal(&gate, key), Some(Reason::Stale));

    plane.kill();
    run(&mut plane.serve()).fails_saying(&["haltgate restore"]);
}

#[track_caller]
fn assert_restores(mut plane: Plane) {
    run(haltgate().arg("restore").arg(plane.path("backup")).arg("--data").arg(plane.data()))
        .succeeds();
    plane.restart();
    assert_eq!(plane.admin().show("agent").state, State::Quarantined);
}

#[test]
fn older_files_copied_over_a_running_store_are_not_served() {
    for files in [&STORE[..], &STORE[..2]] {
        let (mut plane, key) = with_a_revoked_key();
        copy_back(&plane, files);
        assert_stays_down(&mut plane, &key);
        assert_restores(plane);
    }
}

#[test]
fn older_folder_copied_over_a_running_one_is_not_served() {
    let (mut plane, key) = with_a_revoked_key();
    copy_back(&plane, fs::read_dir(plane.path("old")).unwrap().map(|it| it.unwrap().file_name()));
    assert_stays_down(&mut plane, &key);
}

#[test]
fn backup_moved_over_a_running_store_is_neither_served_nor_harmed() {
    let (mut plane, key) = with_a_revoked_key();
    fs::copy(plane.path("backup"), plane.path("copy")).unwrap();
    fs::rename(plane.path("copy"), plane.database()).unwrap();

    assert_stays_down(&mut plane, &key);

    assert!(fs::read(plane.database()).unwrap() == fs::read(plane.path("backup")).unwrap());
    assert_restores(plane);
}

#[test]
fn backup_copied_over_a_stopped_store_is_not_served() {
    for stop in [Plane::kill, |plane: &mut Plane| assert!(plane.terminate().success())] {
        let (mut plane, _) = with_a_revoked_key();
        stop(&mut plane);
        fs::copy(plane.path("backup"), plane.database()).unwrap();
        run(&mut plane.serve()).fails_saying(&["haltgate restore"]);
        assert_restores(plane);
    }
}

#[test]
fn checkpoint_by_another_program_is_no_rollback() {
    let (plane, key) = with_a_revoked_key();
    let other = rusqlite::Connection::open(plane.database()).unwrap();
    other.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)").unwrap();
    drop(other);

    plane.admin().write("/v1/fleet/resume", json!({}));

    assert!(!plane.log().contains("the store failed"), "{}", plane.log());
    assert_eq!(refusal(&plane.gate("gate"), &key), Some(Reason::Revoked));
}

#[test]
fn folder_that_is_away_for_a_while_is_served_again() {
    let (plane, key) = with_a_revoked_key();
    fs::rename(plane.data(), plane.path("away")).unwrap();
    wait_until("the failure", || plane.log().contains("the store failed"));

    fs::rename(plane.path("away"), plane.data()).unwrap();

    assert_eq!(refusal(&plane.gate("gate"), &key), Some(Reason::Revoked));
}

#[test]
fn head_that_a_loss_of_power_left_blank_is_no_damage() {
    let (mut plane, _) = with_a_revoked_key();
    plane.kill();
    fs::write(plane.data().join("head"), [0; 257]).unwrap();
    plane.restart();
    assert_eq!(plane.admin().show("agent").state, State::Revoked);
}

#[test]
#[cfg(feature = "etcd")]
fn etcd_that_has_gone_back_is_not_served() {
    let etcd = Etcd::start(1, &[]);
    let [mut plane] = etcd.replicas(LONG_LEASE);
    let key = plane.admin().create("agent");
    let snapshot = etcd.dump();
    plane.admin().act("agent", "revoke");

    etcd.replace_all(&snapshot);

    assert_stays_down(&mut plane, &key);
}
