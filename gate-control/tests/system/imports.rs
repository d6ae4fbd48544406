//! An import creates all of its rows or none, and holds up no gate.

use std::process::Stdio;
use std::time::Duration;
use std::{fs, thread};

use gate_control::api::types::{Code, Fleet, Imported};
use gate_control::limits::CHILDREN;
use gate_core::Reason;
use gate_core::protocol::Instant;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::support::*;

#[test]
fn import_is_answered_when_the_store_fails_while_it_is_published() {
    let (plane, disk) = Plane::on_faulty_disk(Duration::from_secs(60));
    let (admin, worker) = (plane.admin(), plane.worker("slow"));
    // Publishing waits for the slowest gate.
    worker.process.freeze();
    let importer = plane.admin();
    let importing = thread::spawn(move || importer.post("/v1/imports", import("row-", 500)));
    wait_until("its acceptance", || plane.log().contains(r#"action="import""#));

    disk.set(1);
    assert!(!admin.try_create("more", json!({})).is_success());
    assert_eq!(importing.join().unwrap().code(), Code::OutcomeUnknown);
}

#[test]
fn spreadsheets_file_adopts_existing_keys() {
    let plane = Plane::start(LONG_LEASE);
    let gate = plane.gate("gate");
    let digest = hex::encode_upper(Sha256::digest("sk-existing"));
    let csv =
        format!("\u{feff}Name;Owner;Key_SHA256\r\nteam;ada;\r\n;;\r\nteam/old;ada;{digest}\r\n");
    fs::write(plane.path("fleet.csv"), csv).unwrap();

    run(plane.command(&["grant", "import"]).arg(plane.path("fleet.csv"))).succeeds();

    assert_eq!(refusal(&gate, "sk-existing"), None);
    plane.admin().act("team", "revoke");
    assert_eq!(refusal(&gate, "sk-existing"), Some(Reason::Revoked));
}

#[test]
fn one_bad_row_is_named_and_nothing_is_created() {
    let plane = Plane::start(LONG_LEASE);
    let admin = plane.admin();
    admin.create("taken");
    let digest = hex::encode(Sha256::digest("sk-existing"));
    let good = json!({ "name": "good", "owner": "ada", "key_sha256": digest, "budget": 10 });

    for bad in [
        json!({ "name": "taken", "owner": "ada" }),
        json!({ "name": "good", "owner": "ada" }),
        json!({ "name": "twin", "owner": "ada", "key_sha256": digest }),
        json!({ "name": "absent/child" }),
        json!({ "name": "ownerless" }),
    ] {
        let rows = json!([{ "row": 2, "grant": good }, { "row": 47, "grant": bad }]);
        let problem = admin.post("/v1/imports", json!({ "rows": rows })).problem();
        assert!(problem.message.contains("row 47"), "{bad}: {problem}");
        assert_eq!(admin.list(""), ["taken"]);
    }
    assert_eq!(plane.caller("sk-existing").get("/v1/whoami").code(), Code::Unauthenticated);
}

#[test]
fn large_import_never_leaves_a_gate_stale() {
    let plane = Plane::start(Duration::from_secs(2));
    let (key, worker) = (plane.admin().create("agent"), plane.worker("gate"));
    worker.watch(&key);
    let began = Instant::now();

    let imported: Imported = plane.admin().post("/v1/imports", import("g", 20_000)).ok();

    assert!(imported.complete);
    assert_eq!(imported.grants.len(), 20_000);
    let last = imported.grants[19_999].key.as_ref().unwrap();
    worker.watch(last);
    // A new gate takes all of them in its first sync, which must not hold up the old one either.
    drop(admit(&plane.gate("fresh"), last));
    assert_eq!(worker.verdicts_since(&key, began), ["allow"]);
}

#[test]
fn import_cut_short_by_sigkill_leaves_all_of_its_rows_or_none() {
    const ROWS: u64 = 4_000;
    // Its rows are first staged and then published, so these fall in one phase each.
    for entries in [20, 100] {
        let mut plane = Plane::start(SHORT_LEASE);
        let csv: String = (0..ROWS).map(|row| format!("g{row},ada\n")).collect();
        fs::write(plane.path("fleet.csv"), format!("name,owner\n{csv}")).unwrap();
        let revision = |plane: &Plane| plane.admin().get("/v1/fleet").ok::<Fleet>().revision;
        let point = revision(&plane) + entries;
        let mut command = plane.command(&["grant", "import", "--json"]);
        let importer = Process::spawn(command.arg(plane.path("fleet.csv")).stderr(Stdio::null()));
        wait_until("some progress", || revision(&plane) >= point);

        plane.kill();
        drop(importer);
        plane.restart();

        // Imports run one at a time, so once this one is through, the first has been settled.
        wait_until("another import", || {
            plane.admin().post("/v1/imports", import("later", 1)).is_success()
        });
        let listing = plane.cli(&["grant", "list", "--json"]).json();
        let count = listing["grants"].as_array().unwrap().len() as u64 - 1;
        assert!(count == 0 || count == ROWS, "{count} of {ROWS}");
        assert!(plane.admin().verify().valid);
    }
}

#[test]
fn too_many_children_are_refused_by_the_limits_name() {
    let plane = Plane::start(LONG_LEASE);
    let agent = plane.caller(&plane.admin().create("team"));
    plane.admin().post("/v1/imports", import("team/c", CHILDREN.max)).ok::<Imported>();
    let one_more = || agent.post("/v1/grants", json!({ "name": "one-more" }));

    let problem = one_more().problem();

    assert!(problem.message.contains("limit children"), "{problem}");
    agent.act("team/c1", "complete");
    assert!(one_more().is_success());
}

pub fn import(prefix: &str, rows: u64) -> Value {
    let row =
        |row| json!({ "row": row, "grant": { "name": format!("{prefix}{row}"), "owner": "ada" } });
    json!({ "rows": (1..=rows).map(row).collect::<Value>() })
}
