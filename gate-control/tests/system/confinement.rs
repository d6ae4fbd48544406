//! A token that is confined to a tree sees and changes nothing outside it, and cannot loosen its top.

use gate_control::api::types::{AuditPage, Code, Fleet, Preview, State, UsageReport};
use gate_core::Gate;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::support::*;

/// In every text that belongs to the other tree.
const SECRET: &str = "xyzzy";

#[test]
fn no_answer_names_anything_outside_the_tree() {
    let plane = Plane::start(LONG_LEASE);
    let (admin, gate) = (plane.admin(), plane.gate("gate"));
    let shared = json!({ "labels": { "env": "prod" } });
    admin.create("org");
    admin.create_with("org/team", shared.clone());
    let own_key = admin.create_with("org/team/agent", shared);
    // Its name starts like the team's.
    let other = format!("org/team-{SECRET}");
    let terms =
        json!({ "labels": { "env": "prod", SECRET: SECRET }, "purpose": SECRET, "budget": 900 });
    let other_key = admin.create_with(&other, terms);
    let (lead, other_id) = (
        plane.caller(&admin.create_confined_token("lead", "operator", "org/team")),
        admin.show(&other).id,
    );

    let observer =
        plane.config_with_token_file("observer", &admin.create_token(SECRET, "observer"));
    let observer = Gate::connect(observer).unwrap();
    let _unknown = observer.admit("no key", SECRET).unwrap();
    let permits = [(&own_key, MODEL, 5), (&other_key, SECRET, 7)].map(|(key, model, tokens)| {
        let permit = gate.admit(key, model).unwrap();
        assert!(spend(&permit, tokens).is_allowed());
        permit
    });
    let foreign_approval = plane.caller(&other_key).ask(&action(SECRET, "1", json!([]))).id;
    plane.caller(&own_key).ask(&action("pay", "1", json!([])));
    wait_until("the usage", || admin.show("org").spent == 12);
    let reason = json!(format!("because of {SECRET}"));
    admin
        .post("/v1/selections/pause", json!({ "labels": { "env": "prod" }, "reason": reason }))
        .ok::<Value>();
    let _held = observer.admit(&other_key, SECRET).unwrap();
    wait_until("the observations", || admin.gate("observer").unwrap().would_refuse.len() == 2);
    admin.try_act(&other, "pause", json!({ "reason": reason })).ok::<Value>();
    lead.try_act("org/team/agent", "pause", json!({ "reason": "ours" })).ok::<Value>();
    let head = admin.revision();

    let mut paths = Vec::from_iter((1..=head).map(|id| format!("receipts/{id}")));
    let queries = [
        "",
        "?roots=true",
        "?owner=ada",
        "?label=env%3Dprod",
        "?state=paused",
        "?search=xyz",
        "?parent=org",
        "?under=org",
    ];
    paths.extend(queries.map(|query| format!("grants{query}")));
    paths.extend(
        ["grant", "owner", "model", "team", "label:env"]
            .map(|by| format!("usage?since=1h&by={by}")),
    );
    paths.extend(
        [
            "audit",
            "audit?kind=paused",
            "audit?kind=created",
            "audit?actor=admin",
            "audit?grant=org",
        ]
        .map(str::to_owned),
    );
    paths.extend(
        [
            "fleet",
            "overview",
            "audit?before=999",
            "audit?grant=org/team/agent",
            "grants/org/team/agent",
            "gates",
            "metrics",
            "metrics?under=org",
            "approvals",
            "approvals/stats",
            "whoami",
        ]
        .map(str::to_owned),
    );
    paths.extend([format!("approvals/{foreign_approval}"), format!("grants/id:{other_id}")]);
    let explain = |key: &str| {
        lead.post("/v1/explain", json!({ "key_sha256": hex::encode(Sha256::digest(key)) }))
    };
    let answers = paths.iter().map(|path| (path.as_str(), lead.get(&format!("/v1/{path}"))));
    for (path, answer) in
        answers.chain([("own key", explain(&own_key)), ("other key", explain(&other_key))])
    {
        assert!(
            !answer.text.contains(SECRET) && !answer.text.contains(&other_id),
            "{path}: {answer:?}"
        );
    }

    assert_eq!(lead.list("?roots=true"), ["org/team"]);
    let by_model: UsageReport = lead.get("/v1/usage?since=1h&by=model").ok();
    assert_eq!(Vec::from_iter(by_model.rows.iter().map(|it| (&*it.key, it.tokens))), [(MODEL, 5)]);
    assert!(
        lead.get("/v1/metrics")
            .text
            .contains(r#"haltgate_team_tokens_total{team="org/team/agent"} 5"#)
    );
    assert_eq!(lead.get("/v1/approvals/stats").ok::<Value>()["waiting"], 1);
    assert_eq!(lead.get("/v1/fleet").ok::<Fleet>().recent_stops, [head]);
    let pauses = lead.get("/v1/audit?kind=paused").ok::<AuditPage>().entries;
    let shown = pauses.iter().map(|it| (it.events.len(), it.reason.as_deref(), it.has_receipt));
    assert_eq!(Vec::from_iter(shown), [(2, None, false), (1, Some("ours"), true)]);
    let preview: Preview =
        lead.post("/v1/selections/revoke", json!({ "owner": "ada", "dry_run": true })).ok();
    assert_eq!(preview.grants, ["org/team", "org/team/agent"]);
    drop(permits);
}

#[test]
fn the_top_can_be_tightened_and_never_loosened() {
    let plane = Plane::start(LONG_LEASE);
    let admin = plane.admin();
    let terms = json!({
        "budget": 1000, "per": "day", "rate": "600/min", "check_in": "1h", "expires": "10d", "review": "5d",
        "models": ["small", "large"], "labels": { "team": "a" },
    });
    admin.create_with("team", terms);
    let lead = plane.caller(&admin.create_confined_token("lead", "operator", "team"));
    lead.act("team", "pause");
    let before = admin.revision();

    let edits = [
        json!({ "budget": 1001 }),
        json!({ "unlimited": true }),
        json!({ "per": "1h" }),
        json!({ "rate": "601/min" }),
        json!({ "rate": "none" }),
        json!({ "burst": 601 }),
        json!({ "check_in": "2h" }),
        json!({ "check_in": "none" }),
        json!({ "warn_at": 99 }),
        json!({ "models": [] }),
        json!({ "models": ["small", "huge"] }),
        json!({ "labels": { "trusted": "yes" } }),
        json!({ "purpose": "another" }),
    ];
    let others = [
        ("resume", Value::Null),
        ("top-up", json!({ "tokens": 1 })),
        ("set-budget", json!({ "tokens": 1001 })),
        ("extend", json!({ "expires": "11d" })),
        ("extend", json!({ "expires": "never" })),
        ("renew", Value::Null),
        ("transfer", json!({ "owner": "me" })),
    ];
    for (action, body) in edits.map(|body| ("edit", body)).into_iter().chain(others) {
        assert_eq!(
            lead.try_act("team", action, body.clone()).code(),
            Code::Forbidden,
            "{action} {body}"
        );
    }
    let apply = |grant| {
        lead.post("/v1/apply?revive=true", json!({ "rows": [{ "row": 1, "grant": grant }] }))
    };
    for answer in [
        lead.post("/v1/selections/resume", json!({ "owner": "ada" })),
        lead.try_create("beside", json!({})),
        lead.try_create("team/billed-elsewhere", json!({ "labels": { "team": "b" } })),
        apply(json!({ "name": "team", "budget": 2000, "paused": true })),
        apply(json!({ "name": "team" })),
        apply(json!({ "name": "beside", "owner": "me" })),
    ] {
        assert_eq!(answer.code(), Code::Forbidden);
    }
    assert_eq!(admin.revision(), before);

    lead.act_with(
        "team",
        "edit",
        json!({ "budget": 500, "rate": "60/min", "check_in": "30min", "models": ["small"] }),
    );
    lead.act_with("team", "extend", json!({ "expires": "9d" }));
    lead.create_with("team/agent", json!({ "budget": 5 }));
    lead.act_with("team/agent", "top-up", json!({ "tokens": 5 }));
    lead.act("team", "revoke");
    assert_eq!(lead.show("team/agent").state, State::Revoked);
    admin.act("team", "erase");
    assert_eq!(lead.get("/v1/grants").code(), Code::Unauthenticated);
}
