//! An import creates all of its rows or none, and holds up no gate.

use std::process::{Command, Stdio};
use std::time::Duration;
use std::{fs, thread};

use gate_control::api::types::{Code, Fleet, Imported};
use gate_core::Reason;
use gate_core::protocol::Instant;
use model::limits::CHILDREN;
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

#[test]
fn huge_row_is_refused_within_two_gibibytes_of_address_space() {
    const ITEMS: usize = 30_000_000;
    let mut plane = Plane::new(LONG_LEASE);
    plane.launch(&mut within_two_gibibytes(&plane.serve()));
    let models =
        || format!(r#"{{"name":"a","owner":"b","models":[{}"m"]}}"#, r#""m","#.repeat(ITEMS));
    let post = |body: String| {
        let request = request("POST /v1/imports", &plane.token("admin"), &body);
        Socket::send(plane.url(), request).answer().expect("an answer").problem().message
    };
    let import = |file: String| {
        fs::write(plane.path("huge"), file).unwrap();
        let command = plane.command(&["grant", "import", plane.path("huge").to_str().unwrap()]);
        run(&mut within_two_gibibytes(&command)).fails_saying(&["row", "import_row_bytes"]);
    };

    let refusal = post(format!(r#"{{"rows":[{{"row":1,"grant":{}}}]}}"#, models()));
    assert!(refusal.contains("import_row_bytes"), "{refusal}");
    // An error that quoted this would take six bytes for each.
    assert!(post(format!(r#"{{"rows":"{}"}}"#, "\x7f".repeat(4 * ITEMS))).len() < 200);
    import(models());
    import(format!("name,owner,models\na,b,{}", "m|".repeat(2 * ITEMS)));
    import(format!("name,owner\na,b{}", ",".repeat(4 * ITEMS)));

    assert_eq!(plane.admin().list(""), [""; 0]);
}

fn within_two_gibibytes(command: &Command) -> Command {
    let mut limited = Command::new("/bin/sh");
    limited.args(["-c", r#"ulimit -v 2097152 && exec "$@""#, "sh"]);
    limited.arg(command.get_program()).args(command.get_args()).env_clear();
    // Each thread reserves address space, so a host with many cores would have none left.
    limited.envs([("MALLOC_ARENA_MAX", "2"), ("TOKIO_WORKER_THREADS", "2")]);
    limited.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    limited
}

#[test]
fn pattern_or_list_is_no_model() {
    let plane = Plane::start(LONG_LEASE);
    for model in ["*", "gpt-*", "small,large", "{small", r#"["small"]"#, "all"] {
        plane
            .cli(&["grant", "create", "a", "--owner", "ada", "--model", model])
            .fails_saying(&["model"]);
        let rows =
            json!([{ "row": 7, "grant": { "name": "a", "owner": "ada", "models": [model] } }]);
        let problem = plane.admin().post("/v1/imports", json!({ "rows": rows })).problem();
        assert!(problem.message.starts_with("row 7: the model"), "{problem}");
    }
    assert_eq!(plane.admin().list(""), [""; 0]);
}

pub fn import(prefix: &str, rows: u64) -> Value {
    let row =
        |row| json!({ "row": row, "grant": { "name": format!("{prefix}{row}"), "owner": "ada" } });
    json!({ "rows": (1..=rows).map(row).collect::<Value>() })
}
