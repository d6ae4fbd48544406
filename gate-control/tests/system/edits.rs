//! Changing a grant's models, labels and purpose.

use gate_control::api::types::{Code, Fleet};
use gate_core::{Reason, Verdict};
use serde_json::json;

use crate::imports::import;
use crate::support::*;

const OUT_OF_SCOPE: Verdict = Verdict::Deny(Reason::OutOfScope);

#[test]
fn a_teams_new_model_reaches_every_grant_that_has_no_list_of_its_own() {
    let mut plane = Plane::start(LONG_LEASE);
    let (admin, gate) = (plane.admin(), plane.gate("gate"));
    admin.create_with("team", json!({ "models": ["small"] }));
    let follower = admin.create("team/follower");
    let delegated = plane.caller(&follower).delegate(json!({ "name": "helper" }));
    let fixed = admin.create_with("team/fixed", json!({ "models": ["small"] }));
    let running = admit(&gate, &follower);

    let edit = [
        "grant",
        "edit",
        "team",
        "--model",
        "small",
        "--model",
        "large",
        "--label",
        "tier=2",
        "--purpose",
        "search",
    ];
    plane.cli(&edit).succeeds();

    assert_eq!(
        [&follower, &delegated, &fixed].map(|key| gate.admit(key, "large").is_ok()),
        [true, true, false]
    );
    assert_eq!(running.check(), Verdict::Allow);
    assert!(admin.get("/v1/fleet").ok::<Fleet>().recent_stops.is_empty());
    plane.cli(&["grant", "edit", "team", "--label", "tier=", "--label", "env=prod"]).succeeds();
    plane.restart();
    let team = plane.admin().show("team");
    assert_eq!(
        (json!(team.labels), team.purpose.as_deref()),
        (json!({ "env": "prod" }), Some("search"))
    );
    assert_eq!(plane.admin().show("team/follower/helper").models, ["large", "small"]);
    let wider = plane.admin().try_act("team/fixed", "edit", json!({ "models": ["huge"] }));
    assert_eq!(wider.code(), Code::Invalid);
}

#[test]
fn narrowing_cuts_just_the_requests_that_run_the_model_in_a_small_tree_and_a_large_one() {
    for more in [0, 600] {
        let plane = Plane::start(LONG_LEASE);
        let (admin, gate) = (plane.admin(), plane.gate("gate"));
        let team = admin.create("team");
        if more > 0 {
            admin.post("/v1/imports", import("team/row-", more)).ok::<serde_json::Value>();
        }
        let only_large = admin.create_with("team/agent", json!({ "models": ["large"] }));
        let cut = [&team, &only_large].map(|key| gate.admit(key, "large").unwrap());
        let spared = gate.admit(&team, "small").unwrap();

        let receipt = admin.act_with("team", "edit", json!({ "models": ["small"] }));

        assert_eq!(
            (cut.each_ref().map(|it| it.check()), spared.check()),
            ([OUT_OF_SCOPE; 2], Verdict::Allow)
        );
        assert_eq!((receipt.gates[0].cut, receipt.requests.len()), (Some(2), 2));
        assert_eq!(admin.get("/v1/fleet").ok::<Fleet>().recent_stops, [receipt.id]);
        // A list that has nothing left is not one that allows everything.
        assert_eq!(refusal(&gate, &only_large), Some(Reason::OutOfScope));

        let repeat = admin.act_with("team", "edit", json!({ "models": ["small"] }));
        assert!(repeat.notice.is_some(), "a repeat is no stop");
        admin.act_with("team", "edit", json!({ "models": [] }));
        assert!(gate.admit(&only_large, "large").is_ok());
        assert_eq!(cut[1].check(), OUT_OF_SCOPE);
    }
}
