//! What needs attention, and usage over time.

use gate_control::api::types::{Concern, Overview, UsageReport};
use gate_core::Verdict;
use serde_json::json;

use crate::support::*;

#[test]
fn it_ranks_spenders_and_lists_each_limit_once_within_the_callers_tree() {
    let plane = Plane::start(LONG_LEASE);
    let (admin, gate) = (plane.admin(), plane.gate("gate"));
    admin.create_with("near", json!({ "budget": 1000 }));
    admin.create_with("quiet", json!({ "check_in": "1s" }));
    admin.create("quiet/below");
    admin.create_with("ended", json!({ "budget": 0 }));
    admin.act("ended", "revoke");
    let spenders = [
        (admin.create("near/fast"), 900),
        (admin.create_with("spent", json!({ "budget": 10 })), 10),
    ];
    for (key, tokens) in &spenders {
        assert_eq!(spend(&admit(&gate, key), *tokens), Verdict::Allow);
    }
    gate.close();
    let overview = |api: &Api| api.get("/v1/overview").ok::<Overview>();

    let ranked = wait_for("the rates", || overview(&admin), |it| it.spenders.len() == 2);
    let [fast, slow] = [0, 1].map(|place| &ranked.spenders[place]);
    assert_eq!((&*fast.grant.name, &*slow.grant.name), ("near/fast", "spent"));
    assert!((fast.tokens_per_second / slow.tokens_per_second - 90.0).abs() < 1e-6);
    let concerns = |api: &Api| {
        Vec::from_iter(overview(api).concerns.into_iter().map(|it| (it.grant.name, it.concern)))
    };
    let expected = [
        ("spent", Concern::Exhausted),
        ("quiet", Concern::Unattended),
        ("near", Concern::NearBudget),
    ];
    let expected = expected.map(|(name, concern)| (name.to_owned(), concern));
    wait_for("the concerns", || concerns(&admin), |found| *found == expected);
    assert!(plane.cli(&["status"]).succeeds().stdout.contains("near_budget"));

    let lead = plane.caller(&admin.create_confined_token("lead", "viewer", "near"));
    assert_eq!(concerns(&lead), expected[2..]);
    assert!(overview(&lead).spenders.iter().all(|it| it.grant.name == "near/fast"));
    let below = plane.caller(&admin.create_confined_token("below", "viewer", "quiet/below"));
    assert_eq!(concerns(&below), [("quiet/below".to_owned(), Concern::Unattended)]);
}

#[test]
fn usage_by_team_and_hour_adds_up_and_a_shared_report_stays_within_each_tree() {
    let plane = Plane::start(LONG_LEASE);
    let (admin, gate) = (plane.admin(), plane.gate("gate"));
    for (name, tokens) in [("a", 1), ("a/x", 20), ("a/x/y", 300), ("b", 40), ("c", 5)] {
        assert_eq!(spend(&admit(&gate, &admin.create(name)), tokens), Verdict::Allow);
    }
    gate.close();
    wait_until("the usage", || admin.get("/v1/gates").text == r#"{"gates":[]}"#);
    let rows = |api: &Api, query: &str| {
        let report: UsageReport = api.get(&format!("/v1/usage?since=2h&by=team&{query}")).ok();
        assert!(report.rows.iter().all(|it| it.start.is_some() == query.contains("every")));
        json!(Vec::from_iter(report.rows.into_iter().map(|it| (it.key, it.tokens))))
    };

    assert_eq!(rows(&admin, "every=hour"), json!([["a", 321], ["b", 40], ["c", 5]]));
    assert_eq!(rows(&admin, "under=a"), json!([["a/x", 320], ["a", 1]]));
    let shared = "every=day&top=1&max_age_ms=60000";
    assert_eq!(rows(&admin, shared), json!([["a", 321], ["", 45]]));
    let lead = plane.caller(&admin.create_confined_token("lead", "viewer", "b"));
    assert_eq!(rows(&lead, shared), json!([["b", 40]]));
    let csv =
        plane.cli(&["usage", "--since=2h", "--by=team", "--every=day", "--csv"]).succeeds().stdout;
    assert!(csv.lines().nth(1).unwrap().starts_with(r#""a",321,0,321,"20"#), "{csv}");
}
