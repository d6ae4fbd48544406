//! The audit trail names every actor, shows tampering, and outlives erasure.

use gate_control::api::types::{Approval, AuditEntry, AuditPage, Code, State};
use rusqlite::Connection;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::support::*;

#[test]
fn audit_filters_by_grant_actor_and_kind() {
    let plane = Plane::start(LONG_LEASE);
    let admin = plane.admin();
    let operator = plane.caller(&admin.create_token("grace", "operator"));
    plane.caller(&admin.create("a")).act("a", "revoke");
    admin.create("b");
    operator.act_with("b", "revoke", json!({ "reason": "it looped" }));
    let actors = |query: &str| -> Vec<String> {
        let page: AuditPage = admin.get(&format!("/v1/audit?{query}")).ok();
        page.entries.into_iter().map(|entry| entry.actor).collect()
    };

    assert_eq!(actors("grant=a"), ["token:admin", "grant:a"]);
    assert_eq!(actors("kind=revoked"), ["grant:a", "token:grace"]);
    assert_eq!(actors("actor=grace"), ["token:grace"]);
    assert_eq!(actors("until=1h"), [""; 0]);
}

#[test]
fn exported_trail_can_be_verified_without_haltgate() {
    let plane = Plane::start(LONG_LEASE);
    plane.admin().create("agent");
    plane.admin().act("agent", "revoke");

    let export = plane.cli(&["audit", "export"]).succeeds().stdout;

    let mut hash = [0; 32];
    for line in export.lines() {
        let entry: AuditEntry = serde_json::from_str(line).unwrap();
        hash = Sha256::new().chain_update(hash).chain_update(&entry.body).finalize().into();
        assert_eq!(hex::encode(hash), entry.hash);
    }
    assert_eq!(hex::encode(hash), plane.admin().verify().hash);
}

#[test]
fn only_an_admin_sees_what_would_test_a_guess_at_a_key() {
    let plane = Plane::start(LONG_LEASE);
    let (admin, digest) = (plane.admin(), hex::encode(Sha256::digest("hunter2")));
    admin.try_create("adopted", json!({ "key_sha256": digest })).ok::<Value>();
    let row = json!({ "name": "imported", "owner": "ada", "key_sha256": "1".repeat(64) });
    admin.post("/v1/imports", json!({ "rows": [{ "row": 1, "grant": row }] })).ok::<Value>();
    // All of these leave digests that are keyed with the adopted key.
    let agent = plane.caller("hunter2").idempotent("1");
    let call = json!({ "action": action("pay", "1", json!({})), "process": "worker" });
    let id = agent.post("/v1/approvals", call.clone()).ok::<Approval>().id;
    admin.step(&id, "approve", Value::Null).ok::<Value>();
    agent.step(&id, "claim", call).ok::<Value>();
    admin.act("imported", "rotate");
    assert!(admin.get("/v1/audit").text.contains(&digest));

    for role in ["viewer", "approver", "operator"] {
        let token = admin.create_token(role, role);
        let (reader, hashes) = (plane.caller(&token), admin.get("/v1/audit").ok::<AuditPage>());
        let commands = [&["audit"][..], &["audit", "export"], &["approval", "show", &id, "--json"]];
        let printed = commands.map(|it| run(plane.command(it).env("HALTGATE_TOKEN", &token)));
        let paths =
            ["audit", "grants", "approvals"].map(|it| reader.get(&format!("/v1/{it}")).text);

        for text in printed.map(|it| it.succeeds().stdout).into_iter().chain(paths) {
            assert!(text.contains("adopted"), "{text}");
            for long in text.split(|it: char| !it.is_ascii_hexdigit()).filter(|it| it.len() > 20) {
                assert!(hashes.entries.iter().any(|it| it.hash == long), "{role} sees {long}");
            }
        }
        assert!(reader.verify().valid);
    }
}

#[test]
fn tampered_entry_fails_verification() {
    let plane = Plane::start(LONG_LEASE);
    plane.admin().create("agent");
    let revision = plane.admin().act("agent", "pause").id;
    plane.admin().act("agent", "resume");
    plane.cli(&["audit", "verify"]).succeeds();

    let edit = "UPDATE log SET body = replace(body, 'paused', 'resumed') WHERE revision = ?1";
    assert_eq!(Connection::open(plane.database()).unwrap().execute(edit, [revision]), Ok(1));

    let verification = plane.admin().verify();
    assert_eq!((verification.valid, verification.entries), (false, revision - 1));
    assert_ne!(plane.cli(&["audit", "verify"]).code, Some(0));
}

#[test]
fn erased_text_is_in_no_file_and_the_chain_still_verifies() {
    const MARK: &str = "zq7private";
    let mut plane = Plane::start(LONG_LEASE);
    let name = format!("{MARK}-name");
    let terms = json!({
        "owner": format!("{MARK}-owner"),
        "purpose": format!("{MARK}-purpose"),
        "labels": { format!("{MARK}-key"): format!("{MARK}-value") },
    });
    let key = plane.admin().idempotent("create").create_with(&name, terms);
    plane.caller(&key).delegate(json!({ "name": "child", "purpose": format!("{MARK}-child") }));
    plane.admin().create_with("bystander", json!({ "purpose": "stays" }));
    plane.admin().act_with(&name, "transfer", json!({ "owner": format!("{MARK}-heir") }));
    assert_eq!(plane.admin().try_act(&name, "erase", Value::Null).code(), Code::Conflict);
    let stop = plane.caller(&key).act_with(&name, "revoke", json!({ "reason": MARK }));
    let id = format!("id:{}", plane.admin().show(&name).id);
    // A clean stop may leave a snapshot, which is one more copy.
    plane.terminate();
    plane.restart();
    assert_ne!(files_containing(&plane.data(), MARK), [""; 0]);

    plane.admin().act(&name, "erase");

    for _ in ["while it runs", "after a restart"] {
        let admin = plane.admin();
        assert_eq!(files_containing(&plane.data(), MARK), [""; 0]);
        for path in ["audit", "backup", &format!("receipts/{}", stop.id), &format!("grants/{id}")] {
            let answer = admin.get(&format!("/v1/{path}"));
            assert!(answer.is_success() && !answer.text.contains(MARK), "{path}");
        }
        assert_eq!(admin.show(&id).state, State::Erased);
        assert_eq!(admin.get("/v1/grants?state=erased").code(), Code::Invalid);
        assert_eq!(admin.show("bystander").purpose.as_deref(), Some("stays"));
        assert!(admin.verify().valid);
        plane.restart();
    }
}
