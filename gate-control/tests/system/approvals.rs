//! Approvals through the API and the command line, with real gates and real crashes.

use std::thread;

use gate_control::api::types::{
    Approval, ApprovalPage, ApprovalState, ApprovalStats, Code, Receipt, RunState, VoidCause,
};
use gate_core::{Reason, Verdict};
use serde_json::{Value, json};

use crate::support::*;

const POLICY: &str = "
[defaults]
redact = ['password']
[tools.search]
tier = 'automatic'
[tools.deploy]
tier = 'ask'
hold_tokens = true
";

fn start() -> (Plane, String) {
    let plane = Plane::start(LONG_LEASE);
    plane.admin().apply_policy(POLICY);
    let key = plane.admin().create("agent");
    (plane, key)
}

#[test]
fn pending_request_is_decided_under_the_same_id_after_a_crash() {
    let (mut plane, key) = start();
    let call = action("pay", "1", json!({ "to": "\u{1b}[2Jshop", "amount": 12.5 }));
    let id = plane.caller(&key).ask(&call).id;
    plane.caller(&key).step(&id, "run", json!({ "state": { "turn": 4 } })).ok::<Approval>();

    plane.restart();

    let agent = plane.caller(&key);
    assert_eq!(agent.ask(&call).id, id);
    for shown in [plane.cli(&["approval", "list"]), plane.cli(&["approval", "show", &id])] {
        let text = shown.succeeds().stdout;
        assert!(text.contains(&id) && text.contains("12.5") && !text.contains('\u{1b}'), "{text}");
    }
    plane.cli(&["approval", "approve", &id, "--reason", "checked"]).succeeds();
    plane.cli(&["approval", "reject", &id]).fails_saying(&["approved", "admin decided it"]);
    let run: RunState = agent.get(&format!("/v1/approvals/{id}/run")).ok();
    assert_eq!(run.state, json!({ "turn": 4 }));
    assert_eq!(agent.claim(&id, &call), Ok(()));

    plane.restart();

    assert_eq!(plane.caller(&key).claim(&id, &call).unwrap_err(), "already_claimed");
    assert!(plane.cli(&["approval", "show", &id]).stdout.contains("It may have run"));
    let stats: ApprovalStats =
        serde_json::from_value(plane.cli(&["approval", "stats", "--json"]).json()).unwrap();
    assert_eq!((stats.waiting, stats.approved, stats.unknown, stats.resumed), (0, 1, 1, 1));
    assert!(stats.decision_p50_ms.is_some() && plane.admin().verify().valid);
}

/// One winner among that many callers, who take these planes by turns.
pub fn assert_claimed_once_through(planes: &[&Plane]) {
    let key = planes[0].admin().create("racer");
    let call = action("pay", "1", json!({}));
    let id = planes[0].caller(&key).ask(&call).id;
    let last = planes[planes.len() - 1];
    let waiter = planes[0].caller(&key);
    thread::scope(|scope| {
        let path = format!("/v1/approvals/{id}?wait_ms=30000");
        let waiting = scope.spawn(move || waiter.get(&path).ok::<Approval>());
        last.admin().step(&id, "approve", Value::Null).ok::<Approval>();
        assert_eq!(waiting.join().unwrap().state, ApprovalState::Approved);

        let agents = planes.iter().cycle().take(16).map(|plane| plane.caller(&key));
        let (id, call) = (&id, &call);
        let claims = Vec::from_iter(agents.map(|agent| scope.spawn(move || agent.claim(id, call))));
        let mut outcomes = Vec::from_iter(claims.into_iter().map(|claim| claim.join().unwrap()));
        outcomes.sort();
        assert_eq!(outcomes[0], Ok(()));
        assert_eq!(outcomes[1..], vec![Err("already_claimed".to_owned()); 15]);
    });
}

#[test]
fn one_of_many_racing_claims_succeeds() {
    assert_claimed_once_through(&[&Plane::start(LONG_LEASE)]);
}

#[test]
fn claim_whose_answer_was_lost_can_be_repeated_until_the_grant_stops() {
    let (plane, key) = start();
    let (call, agent) = (action("search", "1", json!({})), plane.caller(&key).idempotent("k"));
    let id = agent.ask(&call).id;
    assert_eq!([agent.claim(&id, &call), agent.claim(&id, &call)], [Ok(()), Ok(())]);
    for (stop, reason) in [("pause", "paused"), ("revoke", "revoked")] {
        plane.admin().act("agent", stop);
        assert_eq!(agent.claim(&id, &call).unwrap_err(), reason);
    }
}

#[test]
fn approval_is_bound_to_the_action_and_not_to_its_spelling() {
    let (plane, key) = start();
    let agent = plane.caller(&key);
    let asked = |call_id: &str| action("search", call_id, json!({ "n": 1, "password": "one" }));
    let respelt = action("search", "same", json!({ "password": "one", "n": 1.0 }));
    assert_eq!(agent.claim(&agent.ask(&asked("same")).id, &respelt), Ok(()));

    for (field, value) in [
        ("/tool", json!("Search")),
        ("/arguments/n", json!("1")),
        ("/arguments/password", json!("two")),
        ("/call_id", json!("another")),
        ("/plan_version", json!("2")),
        ("/effect", json!("none")),
        ("/environment/workspace", json!("prod")),
    ] {
        let (id, mut changed) = (agent.ask(&asked(field)).id, asked(field));
        *changed.pointer_mut(field).unwrap() = value;
        for call in [changed, asked(field)] {
            assert_eq!(agent.claim(&id, &call).unwrap_err(), "action_changed", "{field}");
        }
    }
}

#[test]
fn rejection_is_final_until_the_plan_changes() {
    let (mut plane, key) = start();
    let id = plane.caller(&key).ask(&action("pay", "1", json!({ "a": 1 }))).id;
    plane.cli(&["approval", "reject", &id, "--reason", "too much"]).succeeds();
    plane.admin().apply_policy("[tools.pay]\ntier = 'automatic'\nredact = 'a'");
    plane.terminate();
    plane.restart();

    let mut again = action("pay", "2", json!({ "a": 1 }));
    again["effect"] = "something harmless".into();
    let repeat = plane.caller(&key).ask(&again);
    assert_eq!((repeat.state, repeat.repeat_of), (ApprovalState::Rejected, Some(id)));
    assert_eq!(repeat.reason.unwrap(), "too much");
    again["plan_version"] = "2".into();
    assert_eq!(plane.caller(&key).ask(&again).state, ApprovalState::Approved);
}

#[test]
fn rejection_binds_a_new_sub_agent_whatever_a_later_policy_redacts() {
    let (plane, key) = start();
    let (agent, arguments) = (plane.caller(&key), json!({ "to": "shop", "password": "x" }));
    let id = agent.ask(&action("pay", "1", arguments.clone())).id;
    plane.admin().step(&id, "reject", Value::Null).ok::<Approval>();

    for (name, redact) in [("more", "['password', 'to']"), ("less", "[]")] {
        plane.admin().apply_policy(&format!("[tools.pay]\ntier = 'automatic'\nredact = {redact}"));
        let sub = plane.caller(&agent.delegate(json!({ "name": name })));

        assert_eq!(sub.ask(&action("pay", "1", arguments.clone())).repeat_of.as_ref(), Some(&id));
        let other = action("pay", "2", json!({ "to": "bank", "password": "x" }));
        assert_eq!(sub.ask(&other).state, ApprovalState::Approved);
    }
}

#[test]
fn approval_can_be_withdrawn_until_it_is_claimed() {
    let (mut plane, key) = start();
    let calls = ["1", "2"].map(|call_id| action("pay", call_id, json!({})));
    let [id, claimed] = calls.each_ref().map(|call| plane.caller(&key).ask(call).id);
    for id in [&id, &claimed] {
        plane.cli(&["approval", "approve", id, "--reason", "looks fine"]).succeeds();
    }
    plane.caller(&key).claim(&claimed, &calls[1]).unwrap();

    plane.cli(&["approval", "withdraw", &id, "--reason", "wrong payee"]).succeeds();

    plane.cli(&["approval", "withdraw", &claimed]).fails_saying(&["may have run"]);
    plane.cli(&["approval", "withdraw", &id]).fails_saying(&["void already"]);
    plane.terminate();
    plane.restart();
    let agent = plane.caller(&key);
    assert_eq!(agent.claim(&id, &calls[0]).unwrap_err(), "withdrawn");
    let it: Approval = agent.get(&format!("/v1/approvals/{id}")).ok();
    assert_eq!((it.state, it.void_because), (ApprovalState::Void, Some(VoidCause::Withdrawn)));
    assert_eq!([it.withdrawn_by.unwrap(), it.reason.unwrap()], ["token:admin", "wrong payee"]);
    let trail = plane.cli(&["audit"]).succeeds().stdout;
    assert!(trail.lines().any(|it| it.contains("step=withdrawn") && it.contains("wrong payee")));
    assert_eq!(agent.ask(&calls[0]).state, ApprovalState::Pending);
}

#[test]
fn asking_again_does_not_undo_a_persons_withdrawal_of_an_automatic_call() {
    let (plane, key) = start();
    let (agent, call) = (plane.caller(&key), action("search", "1", json!({})));
    agent.step(&agent.ask(&call).id, "withdraw", Value::Null).ok::<Approval>();
    let second = agent.ask(&call);
    assert_eq!(second.state, ApprovalState::Approved);

    plane.admin().step(&second.id, "withdraw", Value::Null).ok::<Approval>();

    let denial = || agent.post("/v1/approvals", json!({ "action": call })).problem().denial;
    assert_eq!(denial().unwrap().reason, "withdrawn");
    assert_eq!(agent.ask(&action("pay", "1", json!({}))).state, ApprovalState::Pending);
    assert_eq!(denial().unwrap().reason, "withdrawn");
}

#[test]
fn agent_withdraws_its_own_request_and_the_hold_ends() {
    let (plane, key) = start();
    let (parent, gate) = (plane.caller(&key), plane.gate("gate"));
    let sub_key = parent.delegate(json!({ "name": "sub" }));
    let (sub, permit) = (plane.caller(&sub_key), admit(&gate, &sub_key));
    let id = sub.ask(&action("deploy", "1", json!({}))).id;
    assert_eq!(parent.step(&id, "withdraw", Value::Null).code(), Code::Forbidden);
    assert_eq!(permit.check(), Verdict::Hold(Reason::AwaitingApproval));

    let it: Approval = sub.step(&id, "withdraw", Value::Null).ok();

    assert_eq!(it.withdrawn_by.unwrap(), "grant:agent/sub");
    assert_eq!(permit.check(), Verdict::Allow);
    assert_eq!(plane.admin().step(&id, "approve", Value::Null).code(), Code::Conflict);
}

#[test]
fn revoking_an_approvers_token_voids_its_unclaimed_approvals() {
    let (plane, key) = start();
    let (agent, call) = (plane.caller(&key), action("pay", "1", json!({})));
    let lead = plane.caller(&plane.admin().create_token("lead", "approver"));
    let id = agent.ask(&call).id;
    lead.step(&id, "approve", Value::Null).ok::<Approval>();

    let receipt = plane.admin().write("/v1/tokens/lead/revoke", Value::Null);

    assert_eq!(agent.claim(&id, &call).unwrap_err(), "approver_revoked");
    assert_eq!(receipt.actions.unwrap().cancelled.actions[0].id, id);
}

#[test]
fn rule_holds_the_grants_tokens_until_the_decision() {
    let (plane, key) = start();
    let gate = plane.gate("gate");
    let permit = admit(&gate, &key);

    let id = plane.caller(&key).ask(&action("deploy", "1", json!({}))).id;
    assert_eq!(permit.check(), Verdict::Hold(Reason::AwaitingApproval));

    plane.cli(&["approval", "reject", &id]).succeeds();
    assert_eq!(permit.check(), Verdict::Allow);
}

#[test]
fn routine_action_waits_for_no_gate() {
    let (plane, key) = start();
    let frozen = plane.worker("frozen");
    frozen.process.freeze();
    let revision = plane.caller(&key).ask(&action("search", "1", json!({}))).revision;
    let receipt: Receipt = plane.admin().get(&format!("/v1/receipts/{revision}")).ok();
    assert!(receipt.complete && receipt.gates.is_empty(), "{receipt:?}");
}

#[test]
fn stops_receipt_lists_what_was_done_under_way_and_cancelled() {
    let (plane, key) = start();
    let sub = plane.caller(&plane.caller(&key).delegate(json!({ "name": "sub" })));
    let bystander = plane.caller(&plane.admin().create("bystander"));
    let claimed = |agent: &Api, call_id| {
        let call = action("search", call_id, json!({}));
        let id = agent.ask(&call).id;
        agent.claim(&id, &call).map(|()| id).unwrap()
    };
    let finish = |id| sub.step(id, "outcome", json!({ "succeeded": true })).ok::<Approval>();
    let [done, under_way] = ["1", "2"].map(|call| claimed(&sub, call));
    finish(&done);
    let cancelled = sub.ask(&action("pay", "3", json!({}))).id;
    claimed(&bystander, "4");

    let receipt = plane.admin().act("agent", "revoke");

    let lists = |receipt: Receipt| {
        let actions = receipt.actions.unwrap();
        [actions.done, actions.under_way, actions.cancelled]
            .map(|list| Vec::from_iter(list.actions.into_iter().map(|it| it.id)).join(" "))
    };
    let path = format!("/v1/receipts/{}", receipt.id);
    let text = plane.cli(&["receipt", &receipt.id.to_string()]).stdout;
    assert!(text.contains("1 under way, 1 cancelled, 1 done"), "{text}");
    assert_eq!(lists(receipt), [&*done, &under_way, &cancelled]);
    let seen: Approval = sub.get(&format!("/v1/approvals/{cancelled}")).ok();
    assert_eq!(seen.void_because, Some(VoidCause::GrantStopped));
    finish(&under_way);
    assert_eq!(
        lists(plane.admin().get(&path).ok()),
        [&format!("{under_way} {done}"), "", &cancelled]
    );
}

#[test]
fn rotations_receipt_lists_what_it_cancelled() {
    let (plane, key) = start();
    let id = plane.caller(&key).ask(&action("pay", "1", json!({}))).id;
    assert_eq!(plane.admin().act("agent", "rotate").actions.unwrap().cancelled.actions[0].id, id);
}

#[test]
fn page_of_large_actions_ends_early_and_a_run_cannot_be_replaced_for_ever() {
    let (plane, key) = start();
    let agent = plane.caller(&key);
    let large = |number: u8| action("pay", &number.to_string(), json!("x".repeat(60_000)));
    let ids = Vec::from_iter((0..20).map(|number| agent.ask(&large(number)).id));
    let page: ApprovalPage = agent.get("/v1/approvals").ok();
    assert!(page.approvals.len() < 20 && page.next.is_some());
    let all = plane.cli(&["approval", "list", "--json"]).json();
    assert_eq!(all["approvals"].as_array().unwrap().len(), 20);

    let save = || agent.step(&ids[0], "run", json!({ "state": 1 }));
    (0..16).for_each(|_| _ = save().ok::<Approval>());
    assert!(save().problem().message.contains("saved_runs"));
}

#[test]
fn claimed_call_stays_claimed_after_its_request_is_dropped_and_after_a_restart() {
    let (mut plane, key) = start();
    let agent = plane.caller(&key);
    let run = |call_id: &str| {
        let call = action("search", call_id, json!({}));
        let id = agent.ask(&call).id;
        // A stored run fills the room for ended requests soonest.
        agent.step(&id, "run", json!({ "state": "x".repeat(1_000_000) })).ok::<Approval>();
        agent.claim(&id, &call).unwrap();
        agent.step(&id, "outcome", json!({ "succeeded": true })).ok::<Approval>().id
    };
    let first = format!("/v1/approvals/{}", run("first"));
    (0..).take_while(|_| agent.get(&first).is_success()).for_each(|it| _ = run(&it.to_string()));

    for _ in ["while it runs", "from the snapshot"] {
        let again = json!({ "action": action("search", "first", json!({})) });
        let problem = plane.caller(&key).post("/v1/approvals", again).problem();
        assert_eq!(problem.denial.unwrap().reason, "already_claimed");
        plane.terminate();
        plane.restart();
    }
}

#[test]
fn agent_reaches_only_its_own_requests() {
    let (plane, key) = start();
    let parent = plane.caller(&key);
    let sub = plane.caller(&parent.delegate(json!({ "name": "sub" })));
    let call = action("search", "1", json!({}));
    let (above, below) = (parent.ask(&call).id, sub.ask(&call).id);
    sub.step(&below, "run", json!({ "state": 1 })).ok::<Approval>();

    assert_eq!(sub.get(&format!("/v1/approvals/{above}")).code(), Code::NotFound);
    assert_eq!(sub.step(&above, "claim", json!({ "action": call })).code(), Code::NotFound);
    assert_eq!(parent.step(&below, "claim", json!({ "action": call })).code(), Code::Forbidden);
    assert_eq!(parent.get(&format!("/v1/approvals/{below}/run")).code(), Code::Forbidden);
    let listed = |agent: &Api, query: &str| {
        let page: ApprovalPage = agent.get(&format!("/v1/approvals?{query}")).ok();
        (Vec::from_iter(page.approvals.into_iter().map(|it| it.id)), page.next)
    };
    assert_eq!(listed(&sub, ""), (vec![below.clone()], None));
    let (first, next) = listed(&parent, "limit=1");
    assert_eq!(first, [below]);
    assert_eq!(listed(&parent, &format!("before={}", next.unwrap())), (vec![above], None));
}

#[test]
fn secrets_never_reach_the_disk_and_erasure_removes_the_rest() {
    let (mut plane, key) = start();
    let agent = plane.caller(&key);
    let mut call = action("pay", "1", json!({ "to": "visible-payee", "Password": "hidden-1" }));
    call["environment"]["password"] = "hidden-2".into();
    let id = agent.ask(&call).id;
    let state = json!({ "messages": "hidden-3", "context": { "password": "hidden-4" } });
    agent.step(&id, "run", json!({ "state": state })).ok::<Approval>();
    let run: RunState = agent.get(&format!("/v1/approvals/{id}/run")).ok();
    assert_eq!(run.state, state);
    for leaked in [&key, &plane.token("admin")] {
        let holding = json!({ "action": action("pay", "2", json!([leaked])) });
        assert_eq!(agent.post("/v1/approvals", holding).code(), Code::Invalid);
        assert_eq!(agent.step(&id, "run", json!({ "state": [leaked] })).code(), Code::Invalid);
    }
    plane.cli(&["approval", "reject", &id, "--reason", "visible-reason"]).succeeds();
    assert_eq!(files_containing(&plane.path(""), "hidden-"), [""; 0]);
    assert_ne!(files_containing(&plane.data(), "visible-payee"), [""; 0]);

    plane.admin().act("agent", "revoke");
    plane.admin().act("agent", "erase");
    plane.restart();

    assert_eq!(files_containing(&plane.path(""), "visible-"), [""; 0]);
    assert_eq!(plane.admin().get(&format!("/v1/approvals/{id}")).code(), Code::NotFound);
    assert!(plane.admin().verify().valid);
}

#[test]
fn malformed_action_is_refused_and_the_deepest_allowed_survives_a_restart() {
    let (mut plane, key) = start();
    let nested = |depth| (0..depth).fold(json!(1), |inner, _| json!([inner]));
    for (call, cause) in [
        (action(" ", "1", json!({})), "`tool` is empty"),
        (action("pay", &"x".repeat(257), json!({})), "field_bytes"),
        (action("pay", "1", json!([1e17])), "2^53"),
        (
            action("pay", "1", json!([{ "a": 1, "$serde_json::private::RawValue": 1 }])),
            "no key may",
        ),
        (action("pay", "1", json!({ "$serde_json::private::RawValue": "{}" })), "no key may"),
        (action("pay", "1", nested(33)), "json_depth"),
        (json!({ "tool": "pay", "call_id": "1", "enviroment": {} }), "enviroment"),
    ] {
        let problem = plane.caller(&key).post("/v1/approvals", json!({ "action": call })).problem();
        assert!(problem.message.contains(cause), "{problem}");
    }
    let deepest = action("pay", "1", nested(32));
    let id = plane.caller(&key).ask(&deepest).id;
    plane.restart();
    assert_eq!(plane.caller(&key).ask(&deepest).id, id);
}
