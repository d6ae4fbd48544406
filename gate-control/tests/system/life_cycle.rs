//! What each change to a grant does to the requests that are running under it.

use gate_control::api::types::{Code, Preview, State};
use gate_core::{Reason, Verdict};
use serde_json::{Value, json};

use crate::support::*;

const PAUSED: Verdict = Verdict::Hold(Reason::Paused);

#[test]
fn pause_holds_running_requests_and_resume_lets_them_go_on() {
    let plane = Plane::start(LONG_LEASE);
    plane.admin().create("team");
    let (key, gate) = (plane.admin().create("team/agent"), plane.gate("gate"));
    let permit = admit(&gate, &key);

    plane.cli(&["pause", "team"]).succeeds();
    assert_eq!(permit.check(), PAUSED);
    assert!(gate.admit(&key, MODEL).unwrap_err().is_retryable());

    plane.cli(&["resume", "team"]).succeeds();
    assert_eq!(permit.check(), Verdict::Allow);
}

#[test]
fn fleet_switch_holds_everything_and_leaves_single_pauses_alone() {
    let plane = Plane::start(LONG_LEASE);
    let (admin, gate) = (plane.admin(), plane.gate("gate"));
    let permits = ["running", "paused"].map(|name| admit(&gate, &admin.create(name)));
    let verdicts = || permits.each_ref().map(|permit| permit.check());
    admin.act("paused", "pause");

    plane.cli(&["pause", "--all"]).succeeds();
    assert_eq!(verdicts(), [PAUSED; 2]);
    assert_eq!(refusal(&gate, &admin.create("newcomer")), Some(Reason::Paused));
    assert_eq!(admin.show("running").state_from.as_deref(), Some("*"));

    plane.cli(&["resume", "--all"]).succeeds();
    assert_eq!(verdicts(), [Verdict::Allow, PAUSED]);
}

#[test]
fn revoked_and_completed_grants_cannot_be_brought_back() {
    let plane = Plane::start(LONG_LEASE);
    let (admin, gate) = (plane.admin(), plane.gate("gate"));
    for (action, reason) in [("revoke", Reason::Revoked), ("complete", Reason::Completed)] {
        let key = admin.create(action);
        let permit = admit(&gate, &key);

        plane.caller(&key).act(action, action);

        assert_eq!(permit.check(), Verdict::Deny(reason));
        for revival in ["resume", "rotate"] {
            assert_eq!(admin.try_act(action, revival, Value::Null).code(), Code::Conflict);
        }
        assert_eq!(refusal(&gate, &key), Some(reason));
        assert_eq!(admin.show(action).state.as_str(), reason.as_str());
    }
}

#[test]
fn expiry_ends_running_requests_and_extending_admits_new_ones() {
    let plane = Plane::start(LONG_LEASE);
    let (admin, gate) = (plane.admin(), plane.gate("gate"));
    admin.create_with("team", json!({ "expires": "1h" }));
    let key = admin.create("team/agent");
    let permit = admit(&gate, &key);

    admin.act_with("team", "extend", json!({ "expires": "300ms" }));
    wait_for_verdict(&permit, Verdict::Deny(Reason::Expired));
    assert_eq!(admin.show("team/agent").state, State::Expired);

    admin.act_with("team", "extend", json!({ "expires": "never" }));
    assert_eq!(permit.check(), Verdict::Deny(Reason::Expired));
    assert_eq!(refusal(&gate, &key), None);
}

#[test]
fn grant_that_expired_while_the_control_plane_was_down_is_never_admitted() {
    let mut plane = Plane::start(LONG_LEASE);
    let key = plane.admin().create_with("agent", json!({ "expires": "500ms" }));
    let expiry = plane.admin().show("agent").expires_at.unwrap();
    plane.kill();
    wait_until("the expiry", || jiff::Timestamp::now() > expiry);

    plane.restart();

    assert_eq!(refusal(&plane.gate("gate"), &key), Some(Reason::Expired));
}

#[test]
fn review_date_holds_a_grant_until_it_is_renewed() {
    let plane = Plane::start(LONG_LEASE);
    let (admin, gate) = (plane.admin(), plane.gate("gate"));
    let permit = admit(&gate, &admin.create_with("agent", json!({ "review": "7d" })));

    admin.act_with("agent", "renew", json!({ "review": "300ms" }));
    wait_for_verdict(&permit, Verdict::Hold(Reason::ReviewDue));
    _ = admin.try_act("agent", "resume", Value::Null);
    assert_eq!(admin.show("agent").state, State::ReviewDue);

    admin.act_with("agent", "renew", json!({ "review": "7d" }));
    assert_eq!(permit.check(), Verdict::Allow);
}

#[test]
fn stop_by_owner_previews_first_and_spares_what_was_handed_over() {
    let plane = Plane::start(LONG_LEASE);
    let (admin, gate) = (plane.admin(), plane.gate("gate"));
    let grants = [("a", "Leaver"), ("a/sub", "grace"), ("handed-over", "leaver"), ("z", "grace")];
    let permits = grants
        .map(|(name, owner)| admit(&gate, &admin.create_with(name, json!({ "owner": owner }))));
    let allowed = || permits.each_ref().map(|permit| permit.check().is_allowed());
    admin.act_with("handed-over", "transfer", json!({ "owner": "grace" }));

    let dry_run = json!({ "owner": "leaver", "dry_run": true });
    let preview: Preview = admin.post("/v1/selections/revoke", dry_run).ok();
    assert_eq!(preview.grants, ["a", "a/sub"]);
    assert_eq!(allowed(), [true; 4]);

    let receipt = admin.write("/v1/selections/revoke", json!({ "owner": "leaver" }));
    assert_eq!(receipt.grants, preview.grants);
    assert_eq!(allowed(), [false, false, true, true]);
}

#[test]
fn stop_by_label_needs_every_label_to_match() {
    let plane = Plane::start(LONG_LEASE);
    let (admin, gate) = (plane.admin(), plane.gate("gate"));
    let both = json!({ "labels": { "campaign": "spring", "source": "v1" } });
    let one = json!({ "labels": { "campaign": "spring", "source": "v2" } });
    let permits = [("both", &both), ("one", &one)]
        .map(|(name, terms)| admit(&gate, &admin.create_with(name, terms.clone())));
    let verdicts = || permits.each_ref().map(|permit| permit.check());

    admin.write("/v1/selections/pause", both.clone());
    assert_eq!(verdicts(), [PAUSED, Verdict::Allow]);
    admin.write("/v1/selections/resume", both);
    assert_eq!(verdicts(), [Verdict::Allow; 2]);

    // An empty selector must not mean everything.
    assert_eq!(admin.post("/v1/selections/revoke", json!({})).code(), Code::Invalid);
}

#[test]
fn only_a_stopped_grant_can_be_archived_and_gates_then_forget_it() {
    let plane = Plane::start(LONG_LEASE);
    let (admin, gate) = (plane.admin(), plane.gate("gate"));
    let key = admin.create("agent");
    let permit = admit(&gate, &key);
    assert_eq!(admin.try_act("agent", "archive", Value::Null).code(), Code::Conflict);

    admin.act("agent", "revoke");
    admin.act("agent", "archive");

    assert!(permit.check().is_final());
    assert_eq!(refusal(&gate, &key), Some(Reason::UnknownKey));
    assert_eq!(admin.list(""), [""; 0]);
    assert_eq!(admin.list("?state=archived"), ["agent"]);
}
