//! Bad input gets one message that names the cause, and secrets and escapes go nowhere.

use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::thread;
use std::time::Duration;

use gate_control::api::types::Code;
use gate_core::{ConnectError, Gate, Reason};
use model::limits::{self, Limit};
use serde_json::{Value, json};

use crate::support::*;

#[test]
fn wrong_token_is_named_and_not_repeated() {
    let plane = Plane::start(LONG_LEASE);
    let mut config = plane.config("gate");
    config.token = "hg_mistyped".to_owned();

    let listing = run(plane.command(&["grant", "list"]).env("HALTGATE_TOKEN", &config.token));
    let connection = Gate::connect(config).unwrap_err().to_string();

    for message in [listing.fails_saying(&["token"]).stderr, connection] {
        assert!(message.contains("token") && !message.contains("mistyped"), "{message}");
    }
    run(plane.command(&["gates"]).env_remove("HALTGATE_TOKEN")).fails_saying(&["HALTGATE_TOKEN"]);
}

#[test]
fn unreachable_url_is_named_with_the_cure() {
    let mut plane = Plane::start(LONG_LEASE);
    plane.kill();
    let mut config = plane.config("gate");
    config.timeout = Duration::from_millis(300);
    let url = config.url.clone();

    run(plane.command(&["gates"]).env("HALTGATE_URL", &url)).fails_saying(&[&url, "serve"]);
    let error = Gate::connect(config).unwrap_err();

    assert!(matches!(error, ConnectError::TimedOut { .. }), "{error}");
    assert!(error.to_string().contains(&url), "{error}");
}

#[test]
fn duplicate_name_is_refused_and_the_first_grant_kept() {
    let plane = Plane::start(LONG_LEASE);
    let created = plane.cli(&["grant", "create", "agent", "--owner", "ada", "--json"]).json();

    plane.cli(&["grant", "create", "agent", "--owner", "eve"]).fails_saying(&["agent", "exists"]);

    assert_eq!(plane.cli(&["grant", "show", "agent", "--json"]).json()["owner"], "ada");
    assert_eq!(refusal(&plane.gate("gate"), created["key"].as_str().unwrap()), None);
}

#[test]
fn malformed_key_is_unknown() {
    let plane = Plane::start(LONG_LEASE);
    let (key, gate) = (plane.admin().create("agent"), plane.gate("gate"));
    let keys = ["", "hg_", "\0", &key[..key.len() - 1], &format!("{key}\n"), &key.repeat(10_000)];
    for key in keys.into_iter().chain([plane.token("admin").as_str()]) {
        assert_eq!(refusal(&gate, key), Some(Reason::UnknownKey));
    }
}

#[test]
fn each_limit_is_refused_by_name() {
    let plane = Plane::start(LONG_LEASE);
    let admin = plane.admin();
    let over = |limit: Limit| usize::try_from(limit.max).unwrap() + 1;
    let text = |limit| "x".repeat(over(limit));
    let many = |limit| (0..over(limit)).map(|n| format!("m{n}"));
    let create = |terms| admin.try_create("agent", terms);
    let mut deepest = "d".to_owned();
    for _ in 0..limits::DEPTH.max {
        admin.create(&deepest);
        deepest += "/d";
    }
    admin.create_with("full", json!({ "budget": limits::BUDGET_TOKENS.max }));
    let labels: Value = many(limits::LABELS).map(|key| (key, "v")).collect();
    let long_key = admin.clone().idempotent(&text(limits::IDEMPOTENCY_KEY_BYTES));

    for (limit, answer) in [
        (limits::NAME_BYTES, admin.try_create(&text(limits::NAME_BYTES), json!({}))),
        (limits::FIELD_BYTES, create(json!({ "owner": text(limits::FIELD_BYTES) }))),
        (limits::FIELD_BYTES, create(json!({ "labels": { "k": text(limits::FIELD_BYTES) } }))),
        (limits::TEXT_BYTES, create(json!({ "purpose": text(limits::TEXT_BYTES) }))),
        (
            limits::TEXT_BYTES,
            admin.try_act("d", "pause", json!({ "reason": text(limits::TEXT_BYTES) })),
        ),
        (limits::LABELS, create(json!({ "labels": labels }))),
        (limits::MODELS, create(json!({ "models": many(limits::MODELS).collect::<Value>() }))),
        (limits::DEPTH, admin.try_create(&deepest, json!({}))),
        (limits::BUDGET_TOKENS, create(json!({ "budget": limits::BUDGET_TOKENS.max + 1 }))),
        (limits::BUDGET_TOKENS, admin.try_act("full", "top-up", json!({ "tokens": 1 }))),
        (limits::BUDGET_TOKENS, admin.try_act("full", "top-up", json!({ "tokens": u64::MAX }))),
        (limits::IDEMPOTENCY_KEY_BYTES, long_key.try_create("agent", json!({}))),
        (limits::BODY_BYTES, create(json!({ "purpose": text(limits::BODY_BYTES) }))),
    ] {
        let problem = answer.problem();
        assert_eq!(problem.code, Code::LimitExceeded, "{}: {problem}", limit.name);
        assert!(problem.message.contains(limit.name), "{}: {problem}", limit.name);
    }
}

#[test]
fn malformed_requests_are_refused_in_the_same_form_and_create_nothing() {
    let plane = Plane::start(LONG_LEASE);
    let admin = plane.admin();
    for name in ["", "/", "a//b", "a/", "..", "id:1", "*", "a\nb", "\u{1b}[2J"] {
        let code = admin.try_create(name, json!({})).code();
        assert!(matches!(code, Code::Invalid | Code::NotFound), "{name:?}: {code:?}");
    }
    for terms in [
        json!({ "budgte": 5 }),
        json!({ "budget": -1 }),
        json!({ "budget": 1.5 }),
        json!({ "expires": "soon" }),
        json!({ "expires": "9999999999999y" }),
        json!({ "key_sha256": "abc" }),
        json!({ "owner": null }),
    ] {
        assert_eq!(admin.try_create("agent", terms.clone()).code(), Code::Invalid, "{terms}");
    }
    assert_eq!(admin.get("/v1/grants?limit=many").code(), Code::Invalid);
    assert_eq!(admin.get("/v1/grants/nobody").code(), Code::NotFound);
    assert_eq!(admin.get("/v1/no-such-route").code(), Code::NotFound);
    assert_eq!(admin.list(""), [""; 0]);
}

#[test]
fn keys_and_tokens_are_in_no_log_error_or_stored_file() {
    let mut plane = Plane::new(LONG_LEASE);
    plane.launch(plane.serve().env("HALTGATE_LOG", "gate_control=trace,haltgate=trace"));
    let admin = plane.admin();
    let key = admin.clone().idempotent("once").create("agent");
    let child = plane.caller(&key).delegate(json!({ "name": "child" }));
    let gate = plane.gate("gate");
    drop(admit(&gate, &child));
    let rotated = admin.act("agent", "rotate");
    let token = admin.create_token("operator", "operator");
    let mut shown = vec![plane.caller(&key).get("/v1/whoami").text];
    // A key pasted where a name belongs.
    shown.push(plane.cli(&["revoke", &child]).stderr);
    for path in ["audit", "tokens", "grants", "backup", &format!("receipts/{}", rotated.id)] {
        shown.push(admin.get(&format!("/v1/{path}")).text);
    }
    plane.kill();
    shown.push(plane.log());

    let first_tokens =
        ["admin", "gate"].map(|name| (plane.token(name), vec![format!("{name}.token")]));
    let others = [key, child, rotated.key.unwrap(), token].map(|secret| (secret, Vec::new()));
    for (secret, own_file) in first_tokens.into_iter().chain(others) {
        assert_eq!(files_containing(&plane.data(), &secret), own_file);
        assert_eq!(shown.iter().position(|text| text.contains(&secret)), None);
    }
}

#[test]
fn users_text_puts_no_escapes_on_the_terminal() {
    const HOSTILE: &str = "x\u{1b}[2J\u{9b}31m\u{7}\r\u{202e}y";
    let plane = Plane::start(LONG_LEASE);
    let admin = plane.admin();
    let _gate = plane.gate(HOSTILE);
    admin.create("plain");
    // Refusing such text is as good as escaping it, so each field is tried alone.
    let fields = [
        json!({ "owner": HOSTILE }),
        json!({ "purpose": HOSTILE }),
        json!({ "models": [HOSTILE] }),
        json!({ "labels": { HOSTILE: HOSTILE } }),
    ];
    let mut outputs = Vec::new();
    for (n, terms) in fields.into_iter().enumerate() {
        admin.try_create(&format!("g{n}"), terms);
        outputs.push(plane.cli(&["grant", "show", &format!("g{n}")]));
        outputs.push(plane.cli(&["grant", "show", &format!("g{n}"), "--json"]));
    }
    outputs.push(plane.cli(&["pause", "plain", "--reason", HOSTILE]));
    outputs.push(plane.cli(&["revoke", HOSTILE]));
    for command in [&["grant", "list"][..], &["gates"], &["audit"], &["revoke", "plain"]] {
        outputs.push(plane.cli(command).succeeds());
    }

    let texts = outputs.into_iter().map(|output| output.stdout + &output.stderr);
    for text in texts.chain([plane.log()]) {
        assert!(!text.contains(['\u{1b}', '\u{9b}', '\u{7}', '\r', '\u{202e}']), "{text:?}");
    }
}

#[test]
fn refused_incomplete_and_unknown_each_have_their_own_exit_status() {
    let plane = Plane::start(Duration::from_secs(60));
    plane.admin().create("agent");
    let frozen = plane.worker("frozen");
    frozen.process.freeze();

    let refused = plane.cli(&["revoke", "nobody"]);
    let incomplete = plane.cli(&["revoke", "agent", "--wait", "10ms", "--json"]);
    let unknown = run(plane.command(&["revoke", "agent"]).env("HALTGATE_URL", mute_server()));

    let receipt: Value = serde_json::from_str(&incomplete.stdout).unwrap();
    assert_eq!(receipt["complete"], false);
    assert_eq!(receipt["gates"][0]["outcome"], "pending");
    let codes = [refused.code, incomplete.code, unknown.code];
    assert_eq!(codes, [1, 3, 4].map(Some), "{refused:?} {incomplete:?} {unknown:?}");
}

/// The URL of a server that reads each request to the end of its body, and hangs up.
fn mute_server() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            _ = BufReader::new(client).skip_until(b'}');
        }
    });
    url
}
