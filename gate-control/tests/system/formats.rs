//! Stores in each released format open whole. A fixture is never rewritten: a later format gets one of its own.
//! Its keys and tokens were made for it, and open nothing else. `secrets.json` has them, and the exact
//! body of the write that the tests repeat.
//!
//! Those in `format-1-d80107b` were written by that release, which was then killed. So each has a
//! snapshot, and a tail that must be replayed. Those in `format-2` are the same stores, migrated and
//! then given one of each thing that format 2 adds.

use std::fs;
use std::path::{Path, PathBuf};

use gate_control::api::types::{
    ApprovalPage, ApprovalState, Cases, Fleet, Identity, Outcome, PolicyText, Receipt, Role,
    RunState, Tokens, UsageReport,
};
use gate_core::Reason;
use serde_json::{Value, json};

use crate::support::*;

#[test]
fn data_folders_open_whole() {
    for name in ["format-1", "format-1-d80107b/sqlite"] {
        assert_opens_whole(&mut Plane::new(LONG_LEASE), &fixture(name));
    }
    assert_format_2_opens_whole(Plane::new(LONG_LEASE), &fixture("format-2/sqlite"));
}

#[test]
#[cfg(feature = "etcd")]
fn stores_on_etcd_open_whole() {
    use std::collections::BTreeMap;

    use base64::prelude::*;

    let start = |fixture: &Path| {
        let etcd = Etcd::start(1, &["--max-txn-ops=512"]);
        let keys: BTreeMap<String, String> =
            serde_json::from_slice(&fs::read(fixture.join("keys.json")).unwrap()).unwrap();
        let decode = |(key, value)| (key, BASE64_STANDARD.decode(value).unwrap());
        etcd.replace_all(&keys.into_iter().map(decode).collect());
        etcd
    };
    let [first, second] = ["format-1-d80107b/etcd", "format-2/etcd"].map(fixture);
    assert_opens_whole(&mut start(&first).replica(LONG_LEASE), &first);
    assert_format_2_opens_whole(start(&second).replica(LONG_LEASE), &second);
}

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

fn assert_opens_whole(plane: &mut Plane, fixture: &Path) {
    copy_folder(&fixture.join("data"), &plane.data());
    plane.restart();
    let secrets: Value =
        serde_json::from_slice(&fs::read(fixture.join("secrets.json")).unwrap()).unwrap();
    let secret = |name: &str| secrets[name].as_str().unwrap().to_owned();
    assert_has_grants_tokens_receipts_and_the_trail(plane, secret);
    assert_has_approvals_stored_runs_and_the_policy(plane, secret);
    assert!(plane.admin().verify().valid);
}

fn assert_format_2_opens_whole(mut plane: Plane, fixture: &Path) {
    assert_opens_whole(&mut plane, fixture);
    let admin = plane.admin();
    let limited = admin.show("limited");
    let limits = [limited.per, limited.rate, limited.check_in].map(Option::unwrap);
    assert_eq!(
        (limits, limited.burst, limited.warn_at),
        (["month", "6000/min", "1day"].map(String::from), Some(900), Some(50))
    );
    assert_eq!((limited.models, limited.spent), (vec!["small".to_owned()], 700));
    assert_eq!(limited.state_cause.unwrap().reason.as_deref(), Some("kept for the fixture"));

    let usage: UsageReport = admin.get("/v1/usage?since=2026-01-01&by=model&under=limited").ok();
    let rows =
        Vec::from_iter(usage.rows.iter().map(|it| (&*it.key, it.prompt_tokens, it.output_tokens)));
    assert_eq!(rows, [("small", 400, 200), ("large", 100, 0)]);
    assert_eq!(admin.get("/v1/fleet").ok::<Fleet>().paused_models, ["retired"]);
    let tokens = admin.get("/v1/tokens").ok::<Tokens>().tokens;
    assert!(tokens.iter().any(|it| it.under.as_deref() == Some("limited")));
    assert!(tokens.iter().any(|it| it.role == Role::Observer));
    let request = admin.get("/v1/approvals?grant=limited").ok::<ApprovalPage>().approvals.remove(0);
    assert_eq!(request.reassignment.unwrap().reason.as_deref(), Some("yours"));
    assert!(
        plane
            .cli(&["audit", "--grant", "limited", "--kind", "budget_low"])
            .stdout
            .contains("budget=1000")
    );
}

fn assert_has_grants_tokens_receipts_and_the_trail(plane: &Plane, secret: impl Fn(&str) -> String) {
    let admin = plane.admin();
    for state in ["paused", "revoked", "completed", "archived", "expired", "review_due"] {
        assert_eq!(admin.show(state).state.as_str(), state);
    }
    assert!(plane.cli(&["audit", "--kind", "erased"]).stdout.contains("erased id:"));
    assert_eq!(admin.list("?state=active"), ["changed", "imported", "team", "team/sub"]);
    let (team, changed) = (admin.show("team"), admin.show("changed"));
    assert_eq!((&*team.owner, &*team.labels["site"]), ("équipe", "north"));
    assert_eq!((team.budget, team.spent), (Some(1000), 42));
    assert_eq!((&*changed.owner, changed.budget, changed.key_generation), ("research", Some(7), 2));
    assert_eq!(plane.caller(&secret("lead")).get("/v1/whoami").ok::<Identity>().role, "approver");

    let repeat = admin.clone().idempotent("first-revoke");
    let repeat =
        repeat.send_text("POST", "/v1/grants/revoked/revoke", Some(secret("first-revoke")));
    let receipt: Receipt = admin.get(&format!("/v1/receipts/{}", repeat.ok::<Receipt>().id)).ok();
    assert_eq!((&*receipt.gates[0].gate, receipt.gates[0].outcome), ("gpu-1", Outcome::Confirmed));
    assert!(admin.verify().valid);
    let trail = plane.cli(&["audit", "export"]).succeeds().stdout;
    assert!(trail.contains("Answers tickets") && trail.contains("too much"));

    let gate = plane.gate("gate");
    assert_eq!(gate.admit(secret("team"), "large").unwrap_err().reason(), Reason::OutOfScope);
    assert_eq!(drain(&admit(&gate, &secret("team/sub"))), 100 - 42);
}

fn assert_has_approvals_stored_runs_and_the_policy(plane: &Plane, secret: impl Fn(&str) -> String) {
    let (admin, agent) = (plane.admin(), plane.caller(&secret("team")));
    let ApprovalPage { approvals, .. } = admin.get("/v1/approvals?grant=team").ok::<ApprovalPage>();
    assert_eq!(approvals.len(), 5);
    assert!(approvals.iter().all(|it| it.state.as_str() == it.action.call_id), "{approvals:?}");

    let rejected = action("refund", "rejected", json!({ "amount": 900, "password": "x" }));
    let id = agent.ask(&rejected).id;
    let run: RunState = agent.get(&format!("/v1/approvals/{id}/run")).ok();
    assert_eq!(run.state, json!({ "turn": 4 }));
    let repeat = agent.ask(&action("refund", "new", rejected["arguments"].clone()));
    assert_eq!((repeat.repeat_of, repeat.reason.as_deref()), (Some(id), Some("too much")));
    assert_eq!(agent.ask(&action("refund", "unknown", json!({}))).state, ApprovalState::Unknown);

    assert_eq!(agent.ask(&action("search", "1", json!({}))).state, ApprovalState::Approved);
    assert!(admin.get("/v1/policy?version=1").ok::<PolicyText>().text.contains("'ask'"));
    assert_eq!(admin.get("/v1/policy/cases").ok::<Cases>().cases[0].name, "large refund");
}
