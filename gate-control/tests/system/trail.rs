//! Finding things in the audit trail, from either end.

use gate_control::api::types::{AuditEntry, AuditPage, Code};
use serde_json::{Value, json};

use crate::support::*;

/// The oldest first. Both directions must give the same.
fn entries(api: &Api, filter: &str) -> Vec<AuditEntry> {
    let page = |from: String| api.get(&format!("/v1/audit?{from}&{filter}")).ok::<AuditPage>();
    let (mut forwards, mut after, head) = (Vec::new(), 0, api.revision());
    while after < head {
        let page = page(format!("after={after}"));
        forwards.extend(page.entries.iter().map(|it| it.revision));
        after = page.next;
    }
    let (mut backwards, mut before) = (Vec::new(), u64::MAX);
    while before > 0 {
        let page = page(format!("before={before}"));
        backwards.extend(page.entries);
        before = page.next;
    }
    backwards.reverse();
    assert_eq!(Vec::from_iter(backwards.iter().map(|it| it.revision)), forwards, "{filter}");
    backwards
}

/// Each event as `kind name`.
fn events(api: &Api, filter: &str) -> Vec<String> {
    let describe = |it: Value| {
        format!("{} {}", it["kind"].as_str().unwrap(), it["name"].as_str().unwrap_or("-"))
    };
    entries(api, filter).into_iter().flat_map(|it| it.events).map(describe).collect()
}

#[test]
fn a_history_has_the_stops_above_it_and_nothing_beside_it_however_long_ago() {
    let mut plane = Plane::start(LONG_LEASE);
    let admin = plane.admin();
    admin.create("team");
    admin.act("team", "pause");
    admin.act("team", "resume");
    for name in ["team/agent", "team/other"] {
        admin.create_with(name, json!({ "labels": { "env": "prod" } }));
    }
    admin.write("/v1/selections/pause", json!({ "labels": { "env": "prod" } }));
    admin.act("team", "pause");
    admin.write("/v1/fleet/pause", Value::Null);
    let expected = ["created team/agent", "paused team/agent", "paused team", "fleet_paused -"];
    assert_eq!(events(&admin, "grant=team/agent"), expected);

    // Enough for a snapshot, which brings the index.
    (0..1100).for_each(|_| _ = admin.act("team/other", "pause"));
    plane.terminate();
    plane.restart();
    let admin = plane.admin();
    assert_eq!(events(&admin, "grant=team/agent"), expected);
    let latest = plane.cli(&["audit", "--grant", "team/agent", "--last", "2"]).succeeds().stdout;
    let kinds = Vec::from_iter(latest.lines().map(|line| line.split_whitespace().nth(3).unwrap()));
    assert_eq!(kinds, ["paused", "fleet_paused"]);
}

#[test]
fn decisions_and_verbs_are_kinds_and_a_decision_says_what_it_was_about() {
    let plane = Plane::start(LONG_LEASE);
    let admin = plane.admin();
    let agent = plane.caller(&admin.create("agent"));
    for (step, cents) in [("approve", 12), ("reject", 9500)] {
        let id = agent.ask(&action("refund", step, json!({ "cents": cents }))).id;
        admin.step(&id, step, Value::Null).ok::<Value>();
    }
    let revoke = admin.act("agent", "revoke");
    admin.create("later");

    for (kind, arguments) in [("approved", r#"{"cents":12}"#), ("Reject", r#"{"cents":9500}"#)] {
        let found = Vec::from_iter(
            entries(&admin, &format!("kind={kind}")).into_iter().flat_map(|it| it.events),
        );
        assert_eq!(
            (found.len(), &found[0]["tool"], &found[0]["arguments"]),
            (1, &json!("refund"), &json!(arguments))
        );
    }
    assert_eq!(events(&admin, "kind=revoke"), ["revoked agent"]);
    assert_eq!(events(&admin, &format!("since={0}&until={0}", revoke.at)), ["revoked agent"]);
    let unknown = admin.get("/v1/audit?kind=stopped").problem();
    assert!(unknown.code == Code::Invalid && unknown.message.contains("revoked"), "{unknown}");
}
