//! Operating on etcd: first starts, its security, its limits, and moving to it and back.

use std::{fs, thread};

use gate_control::api::types::{Imported, State};
use gate_core::{Reason, Verdict};
use serde_json::json;

use crate::imports::import;
use crate::support::*;
use crate::tls::Authority;

fn move_store(from: &mut Plane, to: &mut Plane) {
    let backup = from.path("backup");
    run(from.command(&["backup"]).arg(&backup)).succeeds();
    from.terminate();
    let mut restore = haltgate();
    run(restore.arg("restore").arg(backup).arg("--data").arg(to.data()).args(&to.options))
        .succeeds();
    to.restart();
}

#[test]
fn store_moves_from_sqlite_to_etcd_and_back_with_nothing_lost() {
    let etcd = Etcd::start(1, &[]);
    let mut sqlite = Plane::start(SHORT_LEASE);
    let key = sqlite.admin().create_with("team", json!({ "budget": 900, "models": [MODEL] }));
    let stopped = sqlite.admin().create("team/stopped");
    let stop = sqlite.admin().act_with("team/stopped", "revoke", json!({ "reason": "leaked" }));
    sqlite.admin().post("/v1/imports", import("g", 6_000)).ok::<Imported>();
    let listing = |plane: &Plane| {
        let grants = plane.cli(&["grant", "list", "--json"]).json()["grants"].take();
        let terms = |it: &serde_json::Value| {
            ["name", "owner", "budget", "models"].map(|key| it[key].clone())
        };
        Vec::from_iter(grants.as_array().unwrap().iter().map(terms))
    };
    let before = listing(&sqlite);
    let (mut replica, mut back) = (etcd.replica(LONG_LEASE), Plane::new(LONG_LEASE));
    (replica.tokens, back.tokens) = (sqlite.data(), sqlite.data());
    let assert_whole = |plane: &Plane| {
        assert_eq!(listing(plane), before);
        assert!(plane.admin().verify().valid);
        let receipt = plane.cli(&["receipt", &stop.id.to_string(), "--json"]).json();
        assert_eq!(receipt["reason"], "leaked");
        let gate = plane.gate("gate");
        assert_eq!(refusal(&gate, &key), Some(Reason::Quarantined));
        plane.cli(&["grant", "release", "team", "--tree"]).succeeds();
        assert_eq!([&key, &stopped].map(|key| refusal(&gate, key)), [None, Some(Reason::Revoked)]);
    };

    move_store(&mut sqlite, &mut replica);
    assert_whole(&replica);

    replica.lease = SHORT_LEASE;
    move_store(&mut replica, &mut back);
    assert_whole(&back);
}

#[test]
fn folder_never_serves_a_store_other_than_its_own() {
    let etcd = Etcd::start(1, &[]);
    let mut plane = Plane::start(SHORT_LEASE);
    run(plane.command(&["backup"]).arg(plane.path("backup"))).succeeds();
    plane.terminate();
    let restore = || {
        let mut restore = haltgate();
        restore.arg("restore").arg(plane.path("backup")).arg("--data").arg(plane.data());
        run(restore.arg(etcd.option()))
    };
    run(plane.serve().arg(etcd.option())).fails_saying(&["SQLite", "restore --etcd"]);

    restore().succeeds();

    restore().fails_saying(&["already holds a store", "--etcd-prefix"]);
    run(&mut plane.serve()).fails_saying(&["pass --etcd"]);
    run(plane.serve().args([&etcd.option(), "--etcd-prefix=/typo"])).fails_saying(&["not under"]);

    // Once it has been restored elsewhere, it never goes back to the history that it left.
    let mut again = haltgate();
    again.arg("restore").arg(plane.path("backup")).arg("--data").arg(plane.data());
    let restored = run(again.args([&etcd.option(), "--etcd-prefix=/new"])).succeeds();
    assert!(restored.stdout.contains("every replica"), "{restored:?}");
    run(plane.serve().arg(etcd.option())).fails_saying(&["not under"]);
}

#[test]
fn replicas_that_start_together_leave_one_set_of_tokens() {
    let etcd = Etcd::start(1, &[]);
    let mut replicas = [(); 3].map(|()| etcd.replica(LONG_LEASE));
    // A child ends with the thread that started it, so each is asked from within its own.
    let started = std::sync::Barrier::new(3);
    let folders = replicas.each_ref().map(Plane::data);
    thread::scope(|scope| {
        for replica in &mut replicas {
            scope.spawn(|| {
                replica.restart();
                started.wait();
                let has_tokens = |folder: &&std::path::PathBuf| folder.join("admin.token").exists();
                let [founder] = Vec::from_iter(folders.iter().filter(has_tokens))[..] else {
                    panic!("not exactly one folder has the tokens")
                };
                replica.tokens = founder.clone();
                assert!(replica.admin().get("/v1/whoami").is_success());
            });
        }
    });
}

#[test]
fn prefixes_keep_control_planes_apart() {
    let etcd = Etcd::start(1, &[]);
    let [one, other] = ["/team", "/team2"].map(|prefix| {
        let mut plane = etcd.replica(LONG_LEASE);
        plane.options.push(format!("--etcd-prefix={prefix}"));
        plane.restart();
        plane
    });
    one.admin().create("agent");

    assert_eq!(other.admin().list(""), [""; 0]);
    assert!(!other.caller(&one.token("admin")).get("/v1/whoami").is_success());
}

#[test]
fn mutual_tls_and_a_user_confined_to_the_prefix_are_enough() {
    let authority = Authority::new("etcd");
    let text = |path: std::path::PathBuf| path.to_str().unwrap().to_owned();
    let ca = text(authority.certificate());
    let [(cert, key), (own_cert, own_key)] =
        ["127.0.0.1", "client"].map(|name| authority.issue(name)).map(|(a, b)| (text(a), text(b)));
    let tls = ["--cert-file", &cert, "--key-file", &key, "--trusted-ca-file", &ca];
    let etcd = Etcd::start(1, &[&tls[..], &["--client-cert-auth", "--bcrypt-cost=4"]].concat());
    for command in [
        "user add root:root-secret",
        "user grant-role root root",
        "user add haltgate:open-sesame",
        "role add haltgate",
        "role grant-permission haltgate --prefix readwrite /haltgate/",
        "user grant-role haltgate haltgate",
        "auth enable",
    ] {
        let mut etcdctl = etcd.etcdctl();
        etcdctl.args(["--cacert", &ca, "--cert", &own_cert, "--key", &own_key]);
        run(etcdctl.args(command.split(' '))).succeeds();
    }
    let mut plane = etcd.replica(LONG_LEASE);
    let password = text(plane.path("password"));
    let login = ["--etcd-ca", &ca, "--etcd-user=haltgate", "--etcd-password-file", &password];
    plane.options.extend(login.map(str::to_owned));
    fs::write(&password, "open-sesame\r\n").unwrap();
    run(&mut plane.serve()).fails_saying(&["cannot use etcd"]);
    plane.options.extend(["--etcd-cert", &own_cert, "--etcd-key", &own_key].map(str::to_owned));
    run(plane.serve().arg("--etcd-prefix=/theirs")).fails_saying(&["permission denied"]);

    plane.restart();

    let gate = plane.gate("gate");
    let permit = admit(&gate, &plane.admin().create("agent"));
    plane.admin().act("agent", "revoke");
    assert_eq!(permit.check(), Verdict::Deny(Reason::Revoked));
    plane.terminate();
    fs::write(&password, "wrong-sesame").unwrap();
    let refused = run(&mut plane.serve()).fails_saying(&["password"]);
    assert!(!format!("{refused:?}{}", plane.log()).contains("sesame"));
}

#[test]
fn unsafe_or_misspelt_members_are_refused() {
    for (url, cause) in [
        ("http://etcd.invalid:2379", "--insecure-allow-plaintext"),
        ("127.0.0.1:2379", "not a URL"),
        ("https://root:secret@127.0.0.1:1", "--etcd-user"),
    ] {
        let plane = Plane::new(SHORT_LEASE);
        let refused = run(plane.serve().args(["--etcd", url])).fails_saying(&[cause]);
        assert!(!refused.stderr.contains("secret"));
    }
}

#[test]
fn trail_is_pruned_to_its_limit_and_says_so_and_no_stop_is_forgotten() {
    let etcd = Etcd::start(1, &[]);
    let mut plane = etcd.replica(LONG_LEASE);
    plane.options.push("--audit-max-mib=1".to_owned());
    plane.restart();
    let (key, link) = (plane.admin().create("agent"), plane.link());
    let away = gate_core::Gate::connect(plane.config_over(&link, "away")).unwrap();
    let permit = admit(&away, &key);
    link.swallow();
    plane.admin().act("agent", "revoke");

    let mut round = 0;
    wait_until("the pruning", || {
        round += 1;
        plane.admin().post("/v1/imports", import(&format!("r{round}-"), 300)).ok::<Imported>();
        plane.log().contains("the audit trail now begins after")
    });
    plane.restart();
    link.heal();

    wait_for_verdict(&permit, Verdict::Deny(Reason::Revoked));
    assert_eq!(plane.admin().show("agent").state, State::Revoked);
    let verify = || plane.admin().get("/v1/audit/verify");
    let verified: serde_json::Value = wait_for("a still trail", verify, Answer::is_success).ok();
    assert!(verified["valid"] == true && verified["pruned"].as_u64() > Some(10), "{verified}");
    let export = plane.cli(&["audit", "export"]).succeeds();
    assert!(export.stderr.contains("past their retention") && !export.stdout.is_empty());

    let mut sqlite = Plane::new(SHORT_LEASE);
    sqlite.tokens = plane.data();
    move_store(&mut plane, &mut sqlite);
    assert_eq!(sqlite.admin().show("r1-300").owner, "ada");
    assert!(sqlite.admin().verify().valid);
}

#[test]
fn full_etcd_is_named_in_the_log_and_no_write_is_claimed() {
    let etcd = Etcd::start(1, &["--quota-backend-bytes=1000000"]);
    let [plane] = etcd.replicas(LONG_LEASE);

    let mut round = 0;
    wait_until("a refusal", || {
        round += 1;
        !plane.admin().post("/v1/imports", import(&format!("r{round}-"), 500)).is_success()
    });

    wait_until("the cause", || plane.log().contains("space exceeded"));
    assert!(!plane.admin().try_create("more", json!({})).is_success());
}
