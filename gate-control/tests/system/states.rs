//! A state says why, who, since when and what ends it. A receipt says what is still held, and who was lost.

use gate_control::api::types::{Approval, Cause, Fleet, Receipt, State};
use gate_core::{Gate, Reason, Verdict};
use serde_json::{Value, json};

use crate::support::*;

#[test]
fn a_stop_is_named_on_every_grant_that_it_holds_and_a_later_pause_does_not_hide_it() {
    let plane = Plane::start(LONG_LEASE);
    let (admin, ana) =
        (plane.admin(), plane.caller(&plane.admin().create_token("ana", "operator")));
    let team = admin.create("team");
    admin.create("team/agent");
    let lead = plane.caller(&admin.create_confined_token("lead", "operator", "team/agent"));
    let pause = ana.act_with("team", "pause", json!({ "reason": "looping" }));

    let agent = admin.show("team/agent");
    let cause = agent.state_cause.unwrap();
    assert_eq!(agent.state_detail.unwrap(), "team is paused. `haltgate resume team` ends that.");
    assert_eq!(
        (cause.by.as_deref(), cause.reason.as_deref()),
        (Some("token:ana"), Some("looping"))
    );
    assert_eq!(
        (cause.since, cause.receipt, agent.pause_receipt),
        (Some(pause.at), Some(pause.id), None)
    );
    let shown = plane.cli(&["grant", "show", "team/agent"]).stdout;
    assert!(shown.contains("pause by token:ana at") && shown.contains(": looping"), "{shown}");
    // The reason for a wider stop may name other grants.
    let cause = lead.show("team/agent").state_cause.unwrap();
    assert_eq!((cause.by.as_deref(), cause.reason, cause.receipt), (Some("token:ana"), None, None));

    admin.act("team", "resume");
    let revoke = ana.act_with("team/agent", "revoke", json!({ "reason": "leaked" }));
    admin.act("team/agent", "pause");
    assert_eq!(admin.show("team/agent").state_cause.unwrap().receipt, Some(revoke.id));
    let cause = plane.caller(&team).show("team/agent").state_cause.unwrap();
    assert_eq!(cause, Cause::default());
}

#[test]
fn a_budget_that_refuses_a_prompt_is_shown_with_its_time_and_counted_by_the_gate() {
    let plane = Plane::start(LONG_LEASE);
    let (admin, gate) = (plane.admin(), plane.gate("gate"));
    admin.create_with("team", json!({ "budget": 100 }));
    let key = admin.create("team/agent");
    assert_eq!(spend(&admit(&gate, &key), 60), Verdict::Allow);
    assert_eq!(spend(&admit(&gate, &key), 60), Verdict::Deny(Reason::Exhausted));

    let agent =
        wait_for("the state", || admin.show("team/agent"), |it| it.state == State::Exhausted);
    assert_eq!(agent.state_from.as_deref(), Some("team"));
    assert!(agent.state_cause.unwrap().since >= Some(agent.created_at));
    assert!(gate.metrics().refusals.contains(&(Reason::Exhausted, 1)));
}

#[test]
fn a_resume_says_what_still_holds_its_grants() {
    let plane = Plane::start(LONG_LEASE);
    let admin = plane.admin();
    let held = |receipt: Receipt| {
        Vec::from_iter(receipt.still_held.into_iter().map(|it| (it.source, it.state)))
    };
    admin.create("team");
    admin.create("team/agent");
    admin.create_with("brief", json!({ "expires": "1s" }));
    admin.act("team", "pause");
    admin.act("team/agent", "pause");

    assert_eq!(held(admin.act("team", "resume")), [("team/agent".into(), State::Paused)]);
    admin.act("team", "pause");
    let printed = plane.cli(&["resume", "team/agent"]).succeeds().stdout;
    assert!(
        printed.contains("STILL HELD BY") && printed.contains("`haltgate resume team`"),
        "{printed}"
    );
    assert_eq!(held(admin.act("team", "resume")), []);

    wait_until("the expiry", || admin.show("brief").state == State::Expired);
    assert_eq!(held(admin.act("brief", "resume")), [("brief".into(), State::Expired)]);
    admin.write("/v1/fleet/pause", json!({ "model": MODEL, "reason": "bad weights" }));
    admin.write("/v1/fleet/pause", Value::Null);
    let resumed = admin.write("/v1/fleet/resume", Value::Null);
    assert!(resumed.still_held[0].detail.contains("resume --model small"), "{resumed:?}");
    admin.create_with("narrow", json!({ "models": [MODEL] }));
    assert_eq!(held(admin.act("narrow", "resume")), [("*".into(), State::Paused)]);
    let Fleet { pauses, .. } = admin.get("/v1/fleet").ok();
    assert_eq!(pauses[0].cause.reason.as_deref(), Some("bad weights"));
}

#[test]
fn a_gate_that_vanished_is_in_trouble_and_on_receipts_until_it_is_forgotten() {
    let mut plane = Plane::start(SHORT_LEASE);
    let (admin, link) = (plane.admin(), plane.link());
    let _gate = Gate::connect(plane.config_over(&link, "gpu-1")).unwrap();
    admin.create("agent");
    link.retarget(None);
    link.sever();
    wait_until("its loss", || admin.gate_state("gpu-1").as_deref() == Some("lost"));

    let receipt = admin.act("agent", "pause");
    assert_eq!((receipt.gates_lost, &receipt.lost_gates[..]), (1, &["gpu-1".to_owned()][..]));
    let printed = plane.cli(&["revoke", "agent"]).succeeds().stdout;
    assert!(printed.contains("NONE LIVE") && printed.contains("gpu-1"), "{printed}");
    for command in ["gates", "status"] {
        let printed = plane.cli(&[command]).succeeds().stdout;
        assert!(
            printed.contains("NO ENFORCING GATE") && printed.contains("forget it"),
            "{printed}"
        );
    }
    plane.terminate();
    plane.restart();
    let admin = plane.admin();
    assert_eq!(admin.get(&format!("/v1/receipts/{}", receipt.id)).ok::<Receipt>().gates_lost, 1);
    assert_eq!(admin.get("/v1/fleet").ok::<Fleet>().gates.in_trouble, 1);

    plane.cli(&["gates", "forget", "gpu-1"]).succeeds();
    assert_eq!(admin.get("/v1/fleet").ok::<Fleet>().gates.in_trouble, 0);
}

#[test]
fn a_request_shows_its_reassignment_and_its_grants_pause_and_waits_for_one_person() {
    let plane = Plane::start(LONG_LEASE);
    let admin = plane.admin();
    let agent = plane.caller(&admin.create("agent"));
    let [ana, bo] = ["ana", "bo"].map(|name| plane.caller(&admin.create_token(name, "approver")));
    let [first, second, third] =
        ["1", "2", "3"].map(|call| agent.ask(&action("pay", call, json!([call]))).id);
    admin.step(&first, "reassign", json!({ "to": "bo", "reason": "yours" })).ok::<Value>();
    ana.step(&second, "reject", Value::Null).ok::<Value>();
    admin.act("agent", "pause");

    let shown: Approval = bo.get(&format!("/v1/approvals/{first}")).ok();
    assert_eq!(shown.reassignment.unwrap().reason.as_deref(), Some("yours"));
    assert_eq!(shown.grant_hold.unwrap().state, State::Paused);
    let ids = |api: &Api, query: &str| {
        let page: Value = api.get(&format!("/v1/approvals?{query}")).ok();
        Vec::from_iter(page["approvals"].as_array().unwrap().iter().map(|it| it["id"].clone()))
    };
    assert_eq!(ids(&bo, "mine=true&after=0"), [&*first, &*third]);
    assert_eq!(ids(&ana, "mine=true"), [&*third]);
    assert_eq!(ids(&ana, "decided=true"), [&*second]);
}
