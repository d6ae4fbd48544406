//! An agent's key creates children that are never wider than itself, and that stop when it does.

use std::sync::Mutex;
use std::thread;

use gate_control::api::types::{Action, Code, CreatedGrant, State};
use gate_core::{Reason, Verdict};
use serde_json::{Value, json};

use crate::support::*;

#[test]
fn child_is_never_wider_than_its_parent() {
    let plane = Plane::start(LONG_LEASE);
    let terms = json!({ "models": [MODEL, "medium"], "budget": 100, "expires": "2h" });
    let agent = plane.caller(&plane.admin().create_with("agent", terms));

    for wider in [
        json!({ "name": "child", "models": [MODEL, "large"] }),
        json!({ "name": "child", "budget": 101 }),
        json!({ "name": "child", "expires": "3h" }),
        json!({ "name": "child", "key_sha256": "ab".repeat(32) }),
    ] {
        let code = agent.post("/v1/grants", wider.clone()).code();
        assert!(matches!(code, Code::Invalid | Code::Forbidden), "{wider}: {code:?}");
    }

    let (key, gate) = (agent.delegate(json!({ "name": "child" })), plane.gate("gate"));
    assert_eq!(gate.admit(&key, "large").unwrap_err().reason(), Reason::OutOfScope);
    assert_eq!(drain(&admit(&gate, &key)), 100);
    let child = agent.show("agent/child");
    assert_eq!((child.owner.as_str(), child.delegated), ("ada", true));
}

#[test]
fn key_cannot_resume_extend_top_up_or_widen_itself() {
    let plane = Plane::start(LONG_LEASE);
    let admin = plane.admin();
    let agent = plane.caller(&admin.create_with("agent", json!({ "budget": 10, "expires": "1h" })));
    admin.act("agent", "pause");
    let version = admin.show("agent").version;

    for action in Action::ALL {
        let body = match action {
            Action::Revoke | Action::Complete => continue,
            Action::Extend => json!({ "expires": "never" }),
            Action::Renew => json!({ "review": "never" }),
            Action::TopUp | Action::SetBudget => json!({ "tokens": 99 }),
            Action::Transfer => json!({ "owner": "eve" }),
            _ => Value::Null,
        };
        assert_eq!(agent.try_act("agent", action.as_str(), body).code(), Code::Forbidden);
    }

    assert_eq!(admin.show("agent").version, version);
}

#[test]
fn stopping_a_parent_stops_all_below_it_and_nothing_above() {
    let plane = Plane::start(LONG_LEASE);
    let gate = plane.gate("gate");
    let mut keys = vec![plane.admin().create("root")];
    for level in 1..16 {
        keys.push(plane.caller(&keys[level - 1]).delegate(json!({ "name": "sub" })));
    }
    let permits: Vec<_> = keys.iter().map(|key| admit(&gate, key)).collect();

    let receipt = plane.caller(&keys[0]).act("root/sub", "revoke");

    assert_eq!((receipt.actor.as_str(), receipt.grants_affected), ("grant:root", 15));
    assert_eq!(permits[0].check(), Verdict::Allow);
    assert!(permits[1..].iter().all(|permit| permit.check() == Verdict::Deny(Reason::Revoked)));
    let below = plane.admin().show("root/sub/sub");
    assert_eq!((below.state, below.state_from.as_deref()), (State::Revoked, Some("root/sub")));
}

#[test]
fn child_created_while_its_parent_is_being_stopped_is_stopped_too() {
    let plane = Plane::start(LONG_LEASE);
    let gate = plane.gate("gate");
    for (action, reason) in [("pause", Reason::Paused), ("revoke", Reason::Revoked)] {
        let agent = plane.caller(&plane.admin().create(action));
        let keys = Mutex::new(Vec::new());

        thread::scope(|scope| {
            for creator in 0..3 {
                let (agent, keys) = (&agent, &keys);
                scope.spawn(move || {
                    for n in 0..20 {
                        let child = json!({ "name": format!("c{creator}-{n}") });
                        let answer = agent.post("/v1/grants", child);
                        if answer.is_success() {
                            keys.lock().unwrap().extend(answer.ok::<CreatedGrant>().key);
                        }
                    }
                });
            }
            wait_until("some children", || keys.lock().unwrap().len() >= 6);
            plane.admin().act(action, action);
        });

        for key in keys.into_inner().unwrap() {
            assert_eq!(refusal(&gate, &key), Some(reason));
        }
    }
}

#[test]
fn rotating_ends_the_old_keys_permits_and_the_children_it_delegated() {
    let plane = Plane::start(LONG_LEASE);
    let (admin, gate) = (plane.admin(), plane.gate("gate"));
    let old = admin.create("agent");
    let delegated = plane.caller(&old).delegate(json!({ "name": "delegated" }));
    let assigned = admin.create("agent/assigned");
    let permits = [&old, &delegated, &assigned].map(|key| admit(&gate, key));

    let new = admin.act("agent", "rotate").key.unwrap();

    let revoked = Verdict::Deny(Reason::Revoked);
    assert_eq!(permits.each_ref().map(|permit| permit.check()), [revoked, revoked, Verdict::Allow]);
    assert_eq!([&old, &new].map(|key| refusal(&gate, key)), [Some(Reason::UnknownKey), None]);
    assert_eq!(plane.caller(&old).get("/v1/whoami").code(), Code::Unauthenticated);
}

#[test]
fn rotating_keeps_permits_or_children_when_asked() {
    let plane = Plane::start(LONG_LEASE);
    let (admin, gate) = (plane.admin(), plane.gate("gate"));
    for kept in [[true, false], [false, true], [true, true]] {
        let name = format!("agent-{}-{}", kept[0], kept[1]);
        let old = admin.create(&name);
        let child = plane.caller(&old).delegate(json!({ "name": "child" }));
        let permits = [&old, &child].map(|key| admit(&gate, key));

        let body = json!({ "keep_permits": kept[0], "keep_children": kept[1] });
        admin.act_with(&name, "rotate", body);

        assert_eq!(permits.each_ref().map(|permit| permit.check().is_allowed()), kept);
        assert_eq!(refusal(&gate, &old), Some(Reason::UnknownKey));
    }
}
