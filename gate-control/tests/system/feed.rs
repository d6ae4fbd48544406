//! Gates that were away, and stores that have gone back in time.

use std::fs;
use std::time::Duration;

use gate_control::api::types::State;
use gate_core::{Gate, LinkError, Reason, Verdict};
use serde_json::{Value, json};

use crate::support::*;

const STALE: Verdict = Verdict::Deny(Reason::Stale);
const QUARANTINED: Verdict = Verdict::Hold(Reason::Quarantined);

#[test]
fn gate_that_was_away_through_a_snapshot_and_a_restart_finds_the_grant_revoked() {
    let mut plane = Plane::start(SHORT_LEASE);
    let (admin, link) = (plane.admin(), plane.link());
    let gate = Gate::connect(plane.config_over(&link, "away")).unwrap();
    let [revoked, kept] = ["revoked", "kept"].map(|name| admit(&gate, &admin.create(name)));
    link.swallow();

    let revocation = admin.act("revoked", "revoke").id;
    let late_key = admin.create("late");
    wait_until("a snapshot that covers the revocation", || {
        for _ in 0..16 {
            admin.act("late", "pause");
            admin.act("late", "resume");
        }
        snapshot_revision(&plane) > revocation
    });
    plane.restart();
    link.heal();

    wait_for_verdict(&kept, Verdict::Allow);
    assert_eq!(revoked.check(), Verdict::Deny(Reason::Revoked));
    wait_for_verdict(&admit(&gate, &late_key), Verdict::Allow);
}

#[test]
fn old_copy_of_the_whole_folder_leaves_running_gates_stale_and_saying_why() {
    let mut plane = Plane::start(SHORT_LEASE);
    let [revoked_key, kept_key] = ["revoked", "kept"].map(|name| plane.admin().create(name));
    let (gate, link) = (plane.gate("gate"), plane.link());
    let patient = Gate::connect(plane.config_over(&link, "patient")).unwrap();
    let kept = [&gate, &patient].map(|gate| admit(gate, &kept_key));
    plane.kill();
    copy_folder(&plane.data(), &plane.path("old"));
    plane.restart();
    plane.admin().act("revoked", "revoke");
    for gate in [&gate, &patient] {
        wait_until("the revocation", || refusal(gate, &revoked_key) == Some(Reason::Revoked));
    }
    plane.kill();
    link.swallow();
    kept.iter().for_each(|permit| wait_for_verdict(permit, STALE));

    fs::remove_dir_all(plane.data()).unwrap();
    copy_folder(&plane.path("old"), &plane.data());
    plane.restart();

    assert_stale_and_says_why(&gate, &revoked_key);
    // The second gate comes back when the copy has passed its revision, so only the hash differs.
    while plane.admin().act("kept", "resume").id <= patient.status().revision + 2 {
        plane.admin().act("kept", "pause");
    }
    link.heal();
    assert_stale_and_says_why(&patient, &revoked_key);
    assert_eq!(kept.each_ref().map(|permit| permit.check()), [STALE; 2]);
}

#[test]
fn restore_quarantines_every_grant_until_it_is_released() {
    let mut plane = Plane::start(Duration::from_secs(1));
    let [revoked_key, kept_key] = ["revoked", "kept"].map(|name| plane.admin().create(name));
    let gate = plane.gate("gate");
    let kept = admit(&gate, &kept_key);
    let backup = plane.path("backup");
    run(plane.command(&["backup"]).arg(&backup)).succeeds();
    plane.admin().act("revoked", "revoke");
    let later_key = plane.admin().create("later");
    plane.kill();

    run(haltgate().arg("restore").arg(&backup).arg("--data").arg(plane.data())).succeeds();
    plane.restart();

    let (admin, fresh) = (plane.admin(), plane.gate("fresh"));
    wait_for_verdict(&kept, QUARANTINED);
    plane.cli(&["pause", "--all"]).succeeds();
    plane.cli(&["resume", "--all"]).succeeds();
    _ = admin.try_act("kept", "resume", Value::Null);
    assert_eq!(admin.show("kept").state, State::Quarantined);
    wait_for_verdict(&kept, QUARANTINED);

    admin.act("kept", "release");

    wait_for_verdict(&kept, Verdict::Allow);
    wait_until("quarantine", || refusal(&fresh, &revoked_key) == Some(Reason::Quarantined));
    assert_ne!(refusal(&gate, &revoked_key), None);
    assert_ne!(refusal(&gate, &later_key), None);
    assert!(admin.verify().valid);
}

#[test]
fn backup_restores_into_an_empty_folder_and_a_tree_is_released_at_once() {
    let (original, mut copy) = (Plane::start(LONG_LEASE), Plane::new(SHORT_LEASE));
    original.admin().create("team");
    original.admin().create_with("team/agent", json!({ "purpose": "triage" }));
    let backup = original.path("backup");
    run(original.command(&["backup"]).arg(&backup)).succeeds();

    run(haltgate().arg("restore").arg(&backup).arg("--data").arg(copy.data())).succeeds();
    copy.restart();

    let admin = copy.admin();
    assert_eq!(admin.list("?state=quarantined"), ["team", "team/agent"]);
    admin.act_with("team", "release", json!({ "tree": true }));
    assert_eq!(admin.list("?state=active"), ["team", "team/agent"]);
    assert_eq!(admin.show("team/agent").purpose.as_deref(), Some("triage"));
}

#[track_caller]
fn assert_stale_and_says_why(gate: &Gate, key: &str) {
    let refused = |problem: &Option<_>| matches!(problem, Some(LinkError::Incompatible(_)));
    let problem = wait_for("the reason", || gate.status().problem, refused).unwrap().to_string();
    assert!(problem.contains("restore"), "{problem}");
    assert_eq!(refusal(gate, key), Some(Reason::Stale));
}

fn snapshot_revision(plane: &Plane) -> u64 {
    let query = "SELECT value ->> '$.meta.revision' FROM snapshot WHERE key = 'meta'";
    let database = rusqlite::Connection::open(plane.database()).unwrap();
    database.query_row(query, [], |row| row.get(0)).unwrap()
}
