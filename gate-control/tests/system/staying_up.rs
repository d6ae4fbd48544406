//! Writes to many grants, grants that leave memory, and what else once stopped a healthy fleet.

use std::collections::BTreeMap;

use gate_control::api::types::{
    Approval, ApprovalState, AuditPage, Code, Imported, Receipt, State,
};
use gate_core::{Reason, Verdict};
use model::limits;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::*;

/// Three chunks.
const MANY: usize = 600;

/// Creates `team` and that many grants below it, in groups. Returns their keys by name.
fn import_team(admin: &Api, grants: usize) -> BTreeMap<String, String> {
    let groups = (0..grants.div_ceil(1000)).map(|group| format!("team/{group}"));
    let leaves = (0..grants).map(|it| format!("team/{}/agent-{it}", it / 1000));
    let names = ["team".to_owned()].into_iter().chain(groups).chain(leaves);
    let row = |(row, name)| json!({ "row": row, "grant": { "name": name, "owner": "ada" } });
    let rows = Vec::from_iter(names.enumerate().map(row));
    let imported: Imported = admin.post("/v1/imports", json!({ "rows": rows })).ok();
    imported.grants.into_iter().map(|it| (it.name, it.key.unwrap())).collect()
}

fn kinds_in_trail(admin: &Api, query: &str) -> Vec<String> {
    let (mut kinds, mut after) = (Vec::new(), 0);
    loop {
        let page: AuditPage = admin.get(&format!("/v1/audit?after={after}&{query}")).ok();
        let events = page.entries.iter().flat_map(|entry| &entry.events);
        kinds.extend(events.map(|event| event["kind"].as_str().unwrap().to_owned()));
        after = page.next;
        if after == page.head {
            return kinds;
        }
    }
}

#[test]
fn every_write_to_many_grants_is_whole_when_it_returns() {
    let plane = Plane::start(LONG_LEASE);
    let (admin, gate) = (plane.admin(), plane.gate("gate"));
    let keys = import_team(&admin, MANY);
    let permits = Vec::from_iter(keys.values().map(|key| admit(&gate, key)));
    let all_are = |verdict| permits.iter().all(|permit| permit.spend(1) == verdict);
    let select = |action, owner| {
        admin
            .write(&format!("/v1/selections/{action}"), json!({ "owner": owner, "reason": "tidy" }))
    };

    let paused = select("pause", "ada");
    assert_eq!((paused.grants_affected, paused.gates[0].cut), (602, Some(602)));
    assert!(all_are(Verdict::Hold(Reason::Paused)));
    select("resume", "ada");
    assert!(all_are(Verdict::Allow));

    admin.act_with("team", "set-budget", json!({ "tokens": 0 }));
    assert!(permits.iter().all(|permit| !permit.spend(1).is_allowed()));
    assert_eq!(admin.show("team").spent, 602);

    admin.act_with("team", "transfer", json!({ "owner": "grace" }));
    assert_eq!(admin.list("?owner=ada"), [""; 0]);
    select("revoke", "grace");
    assert!(keys.values().all(|key| refusal(&gate, key) == Some(Reason::Revoked)));

    assert_eq!(admin.act("team", "archive").grants_affected, 602);
    assert!(keys.values().all(|key| refusal(&gate, key) == Some(Reason::UnknownKey)));
    admin.act_with("team", "erase", json!({ "reason": "asked to" }));
    for text in ["agent-", "grace", "tidy"] {
        assert_eq!(files_containing(&plane.data(), text), [""; 0], "{text}");
    }
    assert!(admin.verify().valid && !files_containing(&plane.data(), "asked to").is_empty());
}

#[test]
fn a_resume_of_many_grants_outlasts_a_kill_and_undoes_no_later_pause() {
    let mut plane = Plane::start(LONG_LEASE);
    import_team(&plane.admin(), MANY);
    plane.admin().write("/v1/selections/pause", json!({ "owner": "ada" }));
    // It never confirms the first chunk, which holds up the others.
    let worker = plane.worker("frozen");
    worker.process.freeze();
    let resume = plane.admin().post("/v1/selections/resume?wait_ms=0", json!({ "owner": "ada" }));
    let resume: Receipt = resume.ok();
    let last =
        plane.admin().list("?state=paused&owner=ada").into_iter().filter(|it| it.contains("agent"));
    let late = Vec::from_iter(last.rev().step_by(100));
    for name in &late {
        plane
            .admin()
            .post(&format!("{}/pause?wait_ms=0", grant_path(name)), Value::Null)
            .ok::<Receipt>();
    }
    assert!(!resume.complete && !late.is_empty());

    plane.restart();

    let admin = plane.admin();
    let receipt = || admin.get(&format!("/v1/receipts/{}", resume.id)).ok::<Receipt>();
    assert!(wait_for("the receipt", receipt, |it| it.complete).gates_unknown);
    assert_eq!(admin.list("?state=paused"), Vec::from_iter(late.into_iter().rev()));
}

#[test]
fn ended_grants_leave_memory_and_stay_in_the_store() {
    let mut plane = Plane::start(SHORT_LEASE);
    let (admin, gate) = (plane.admin(), plane.gate("gate"));
    let adopted = json!({ "key_sha256": hex::encode(gate_core::protocol::KeyDigest::of("old").0) });
    assert!(admin.try_create("early", adopted.clone()).is_success());
    admin.create_with("early/helper", json!({ "purpose": "a secret purpose" }));
    assert!(spend(&admit(&gate, "old"), 7).is_allowed());
    let revoked = admin.act("early", "revoke");
    import_team(&admin, limits::KEPT_ENDED_GRANTS.count() + MANY);
    admin.act("team", "complete");

    wait_until("the eviction", || refusal(&gate, "old") == Some(Reason::UnknownKey));
    plane.restart();

    let admin = plane.admin();
    assert_eq!(admin.list("?search=early&limit=1"), [""; 0]);
    let (early, helper) = (admin.show("early"), admin.show("early/helper"));
    assert_eq!((early.state, early.spent, helper.state), (State::Revoked, 7, State::Revoked));
    assert_eq!(helper.parent.as_deref(), Some("early"));
    assert_eq!(admin.try_create("early", json!({})).code(), Code::Conflict);
    assert_eq!(admin.try_create("other", adopted).code(), Code::Conflict);
    assert_eq!(admin.try_act("early", "resume", Value::Null).code(), Code::Conflict);
    let transfer = admin.try_act("early", "transfer", json!({ "owner": "grace" }));
    assert_eq!(transfer.code(), Code::Conflict);
    assert_eq!(admin.act("early", "revoke").grants, ["early"]);
    let first: Receipt = admin.get(&format!("/v1/receipts/{}", revoked.id)).ok();
    assert_eq!(first.grants, ["early", "early/helper"]);
    assert_eq!(kinds_in_trail(&admin, "grant=early"), ["created", "created", "revoked", "revoked"]);
    assert_eq!(kinds_in_trail(&admin, "kind=completed"), ["completed"]);

    admin.act("early", "erase");
    assert_eq!(files_containing(&plane.data(), "a secret purpose"), [""; 0]);
    assert_eq!(admin.show(&format!("id:{}", helper.id)).state, State::Erased);
    admin.create("early");
    assert!(admin.verify().valid);
}

#[test]
fn usage_is_kept_by_model_with_prompts_apart_and_adds_no_entry() {
    let mut plane = Plane::start(LONG_LEASE);
    let (key, gate) =
        (plane.admin().create_with("agent", json!({ "budget": 9000 })), plane.gate("gate"));
    for (model, prompt, output) in [("small", 100, 7), ("large", 2000, 30), ("small", 50, 1)] {
        let permit = gate.admit(&key, model).unwrap();
        permit.set_prompt(prompt);
        assert!(spend(&permit, prompt).is_allowed() && spend(&permit, output).is_allowed());
    }
    gate.close();
    wait_until("the gate to leave", || plane.admin().gate_state("gate").is_none());
    assert!(!kinds_in_trail(&plane.admin(), "usage=true").contains(&"accounted".to_owned()));
    plane.restart();
    assert!(plane.terminate().success());

    let mut totals = BTreeMap::<String, [u64; 2]>::new();
    for row in store::Sqlite::open(&plane.database()).unwrap().usage().unwrap() {
        let total = totals.entry(row.model).or_default();
        *total = [total[0] + row.tokens.prompt, total[1] + row.tokens.output];
    }
    assert_eq!(totals, [("large".to_owned(), [2000, 30]), ("small".to_owned(), [150, 8])].into());
}

#[test]
fn an_ask_that_claims_lets_an_automatic_action_run_once_and_no_other() {
    let plane = Plane::start(LONG_LEASE);
    let agent = plane.caller(&plane.admin().create("agent"));
    plane.admin().apply_policy("[tools.search]\ntier = \"automatic\"\n");
    let ask = |caller: &Api, tool, call| {
        caller.post(
            "/v1/approvals",
            json!({ "action": action(tool, call, json!({})), "claim": true }),
        )
    };
    let state = |answer: Answer| answer.ok::<Approval>().state;
    let denial = |answer: Answer| answer.problem().denial.unwrap().reason;

    let keyed = agent.clone().idempotent("first");
    assert_eq!([(); 2].map(|()| state(ask(&keyed, "search", "1"))), [ApprovalState::Unknown; 2]);
    assert_eq!(denial(ask(&agent, "search", "1")), "already_claimed");

    agent.ask(&action("search", "2", json!({})));
    assert_eq!(state(ask(&agent, "search", "2")), ApprovalState::Unknown);

    let keyed = agent.clone().idempotent("second");
    let pending: Approval = ask(&keyed, "refund", "3").ok();
    assert_eq!(pending.state, ApprovalState::Pending);
    plane.admin().step(&pending.id, "approve", Value::Null).ok::<Approval>();
    assert_eq!(state(ask(&agent, "refund", "3")), ApprovalState::Approved);
    agent.claim(&pending.id, &action("refund", "3", json!({}))).unwrap();
    assert_eq!(denial(ask(&keyed, "refund", "3")), "already_claimed");

    plane.admin().act("agent", "pause");
    assert_eq!(denial(ask(&agent.clone().idempotent("first"), "search", "1")), "paused");
    assert_eq!(denial(ask(&agent, "search", "4")), "paused");
}

#[test]
fn a_large_fleets_receipt_lists_only_the_gates_that_it_must() {
    let plane = Plane::start(LONG_LEASE);
    let key = plane.admin().create("agent");
    let gates = Vec::from_iter((0..40).map(|number| plane.gate(&format!("gate-{number}"))));
    let _permit = admit(&gates[7], &key);

    let Receipt { gates, gates_unlisted, .. } = plane.admin().act("agent", "revoke");

    assert!(gates.len() <= 2 && gates.len() as u64 + gates_unlisted == 40, "{gates:?}");
    assert!(gates.iter().any(|it| (it.gate.as_str(), it.cut) == ("gate-7", Some(1))));
}

#[test]
fn sighup_is_logged_and_stops_nothing() {
    let plane = Plane::start(LONG_LEASE);
    plane.process().signal(Signal::HUP);
    wait_until("the log line", || plane.log().contains("SIGHUP"));
    plane.admin().create("agent");
}
