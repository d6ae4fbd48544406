//! Tokens and certificates change under running gates.

use std::fs;

use gate_core::{Gate, Verdict};
use rustix::process::Signal;
use serde_json::Value;

use crate::support::*;
use crate::tls::Authority;

#[test]
fn a_gate_takes_a_new_token_from_its_file_and_ignores_a_wrong_one() {
    let plane = Plane::start(LONG_LEASE);
    let admin = plane.admin();
    let gate = Gate::connect(plane.config_with_token_file("engine", &plane.token("gate"))).unwrap();
    let (permit, secret) =
        (admit(&gate, &admin.create("agent")), gate.fleet_secret().map(<[u8]>::to_vec));
    let token = || admin.gate("engine").unwrap().token.unwrap();
    assert_eq!(token(), "gate");

    // A witness reads its own file as often, and shows when the first has been read.
    let witness =
        Gate::connect(plane.config_with_token_file("witness", &plane.token("gate"))).unwrap();
    let next = admin.create_token("next", "gate");
    fs::write(plane.path("engine.token"), &next[..20]).unwrap();
    fs::write(plane.path("witness.token"), &next).unwrap();
    wait_until("the witness", || admin.gate("witness").unwrap().token.as_deref() == Some("next"));
    assert_eq!((token(), gate.status().problem), ("gate".to_owned(), None));

    fs::write(plane.path("engine.token"), format!("{next}\n")).unwrap();
    wait_for("the new token", token, |name| name == "next");
    admin.write("/v1/tokens/gate/revoke", Value::Null);

    admin.act("agent", "resume");
    assert_eq!(permit.check(), Verdict::Allow);
    assert!(gate.metrics().to_string().contains("haltgate_gate_lapses_total 0"));
    assert!(secret.is_some() && witness.fleet_secret() == secret.as_deref());
}

#[test]
fn the_server_and_its_gates_move_to_another_authority() {
    let (old, new) = (Authority::new("old"), Authority::new("new"));
    let mut plane = Plane::new(LONG_LEASE);
    let ((cert, key), trusted) = (old.issue("127.0.0.1"), plane.path("trusted.pem"));
    plane.launch(plane.serve().arg("--tls-cert").arg(&cert).arg("--tls-key").arg(&key));
    let cli = |authority: &Authority, arguments: &[&str]| {
        run(plane.command(arguments).env("HALTGATE_CA_FILE", authority.certificate()))
    };
    fs::copy(old.certificate(), &trusted).unwrap();
    let mut config = plane.config_with_token_file("engine", &plane.token("gate"));
    (config.url, config.tls.ca_file) = (plane.url().to_owned(), Some(trusted.clone()));
    let gate = Gate::connect(config).unwrap();
    let created = cli(&old, &["grant", "create", "agent", "--owner", "ada", "--json"]).json();
    let permit = admit(&gate, created["key"].as_str().unwrap());

    let (new_cert, new_key) = new.issue("127.0.0.1");
    fs::copy(new_cert, cert).unwrap();
    plane.process().signal(Signal::HUP);
    wait_until("the complaint", || plane.log().contains("keeping the last that worked"));
    cli(&old, &["whoami"]).succeeds();
    fs::copy(new_key, key).unwrap();
    wait_until("the new certificate", || cli(&new, &["whoami"]).code == Some(0));
    cli(&old, &["whoami"]).fails_saying(&[]);

    // It can only come back under the next token if it trusts the new authority.
    fs::copy(new.certificate(), trusted).unwrap();
    let next = cli(&new, &["token", "create", "next", "--role", "gate", "--json"]).json();
    fs::write(plane.path("engine.token"), next["key"].as_str().unwrap()).unwrap();
    wait_until("its return", || {
        cli(&new, &["gates", "--json"]).json()["gates"][0]["token"] == "next"
    });
    assert_eq!(permit.check(), Verdict::Allow);
    assert!(gate.metrics().to_string().contains("haltgate_gate_lapses_total 0"));
}
