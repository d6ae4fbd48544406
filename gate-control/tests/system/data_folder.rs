//! A start that cannot work says why, and loses nothing that was stored.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;

use rusqlite::Connection;

use crate::support::*;

#[test]
#[cfg(not(feature = "etcd"))]
fn build_without_etcd_says_how_to_get_it() {
    let mut serve = Plane::new(SHORT_LEASE).serve();
    run(serve.arg("--etcd=http://127.0.0.1:1")).fails_saying(&["protoc", "--features etcd"]);
}

#[test]
fn first_start_writes_private_tokens_that_later_starts_keep() {
    let mut plane = Plane::start(SHORT_LEASE);
    let tokens = ["admin", "gate"].map(|name| plane.token(name));

    plane.restart();

    assert_eq!(["admin", "gate"].map(|name| plane.token(name)), tokens);
    for name in ["admin.token", "gate.token"] {
        let mode = fs::metadata(plane.data().join(name)).unwrap().permissions().mode();
        assert_eq!(mode & 0o777, 0o600, "{name}");
    }
}

#[test]
fn port_in_use_is_named() {
    let plane = Plane::new(SHORT_LEASE);
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap().to_string();

    run(haltgate().args(["serve", "--listen", &address, "--data"]).arg(plane.data()))
        .fails_saying(&[&address, "in use", "--listen"]);
}

#[test]
fn plaintext_beyond_loopback_is_refused_without_the_flag() {
    let plane = Plane::new(SHORT_LEASE);
    // This test holds the port, so nothing would be bound even if the refusal were missing.
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let everywhere = format!("0.0.0.0:{}", taken.local_addr().unwrap().port());

    run(haltgate().args(["serve", "--listen", &everywhere, "--data"]).arg(plane.data()))
        .fails_saying(&["TLS", "loopback"]);
}

#[test]
fn lease_outside_its_range_is_refused() {
    for lease in ["0ms", "49ms", "61s"] {
        let plane = Plane::new(humantime::parse_duration(lease).unwrap());
        run(&mut plane.serve()).fails_saying(&["lease", "50", "60"]);
    }
}

#[test]
fn folder_in_use_is_refused_to_a_second_server_and_to_restore() {
    let plane = Plane::start(LONG_LEASE);
    let backup = plane.path("backup");
    run(plane.command(&["backup"]).arg(&backup)).succeeds();
    plane.admin().create("agent");
    let folder = plane.data().display().to_string();

    run(&mut plane.serve()).fails_saying(&[&folder, "another"]);
    run(haltgate().arg("restore").arg(&backup).args(["--data", &folder])).fails_saying(&[&folder]);

    assert_eq!(plane.admin().list("?state=active"), ["agent"]);
}

#[test]
fn damaged_store_is_refused_and_left_as_it_is() {
    assert_refused_after(&["damaged", "restore"], |plane| {
        let mut bytes = fs::read(plane.database()).unwrap();
        bytes[..4096].fill(b'x');
        fs::write(plane.database(), bytes).unwrap();
    });
}

#[test]
fn truncated_store_is_refused_and_left_as_it_is() {
    assert_refused_after(&["damaged", "restore"], |plane| {
        let bytes = fs::read(plane.database()).unwrap();
        fs::write(plane.database(), &bytes[..bytes.len() / 2]).unwrap();
    });
}

#[test]
fn emptied_store_is_not_mistaken_for_a_first_start() {
    assert_refused_after(&["restore"], |plane| fs::write(plane.database(), "").unwrap());
}

#[test]
fn deleted_store_is_not_mistaken_for_a_first_start() {
    assert_refused_after(&["restore"], |plane| fs::remove_file(plane.database()).unwrap());
}

#[test]
fn newer_store_is_refused_and_left_as_it_is() {
    assert_refused_after(&["newer"], |plane| {
        let database = Connection::open(plane.database()).unwrap();
        database.pragma_update(None, "user_version", 999).unwrap();
    });
}

#[test]
fn restoring_what_is_not_a_backup_leaves_the_store_alone() {
    let mut plane = Plane::start(SHORT_LEASE);
    plane.admin().create("agent");
    plane.terminate();

    for contents in ["", "name,owner\n"] {
        fs::write(plane.path("backup"), contents).unwrap();
        run(haltgate().arg("restore").arg(plane.path("backup")).arg("--data").arg(plane.data()))
            .fails_saying(&["backup"]);
    }

    plane.restart();
    assert_eq!(plane.admin().list("?state=active"), ["agent"]);
}

/// After `harm`, a start fails and touches nothing, and undoing the harm brings everything back.
#[track_caller]
fn assert_refused_after(words: &[&str], harm: impl Fn(&Plane)) {
    let mut plane = Plane::start(SHORT_LEASE);
    plane.admin().create("agent");
    assert!(plane.terminate().success());
    // Folds the write-ahead log into the file, if shutting down did not.
    Connection::open(plane.database()).unwrap().execute_batch("VACUUM").unwrap();
    let (sound, token) = (fs::read(plane.database()).unwrap(), plane.token("admin"));
    harm(&plane);
    let harmed = fs::read(plane.database()).unwrap_or_default();

    run(&mut plane.serve()).fails_saying(words);

    assert!(fs::read(plane.database()).unwrap_or_default() == harmed, "the store was changed");
    fs::write(plane.database(), sound).unwrap();
    plane.restart();
    assert_eq!(plane.caller(&token).list(""), ["agent"]);
}
