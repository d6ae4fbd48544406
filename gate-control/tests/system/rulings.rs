//! What a policy for coding agents adds: denials, prose, loops, and new versions that spare requests.

use gate_control::api::types::{Approval, ApprovalState, RunState, State, VoidCause};
use serde_json::{Value, json};

use crate::support::*;

const POLICY: &str = "
[defaults]
prose = 'description'
[tools.poll]
tier = 'automatic'
identical_calls = 3
[tools.wipe]
tier = 'deny'
";

fn start() -> (Plane, Api) {
    let plane = Plane::start(LONG_LEASE);
    plane.admin().apply_policy(POLICY);
    let agent = plane.caller(&plane.admin().create("agent"));
    (plane, agent)
}

#[test]
fn denied_tool_is_put_to_nobody_and_cannot_be_approved() {
    let (plane, agent) = start();
    let call = action("wipe", "1", json!({}));
    let asked = agent.ask(&call);
    assert_eq!(asked.state, ApprovalState::Rejected);
    assert!(!plane.admin().step(&asked.id, "approve", Value::Null).is_success());
    let problem = agent.step(&asked.id, "claim", json!({ "action": call })).problem();
    assert!(problem.message.contains("denies this tool"), "{problem}");
}

#[test]
fn rejection_outlasts_a_new_description_and_its_reason_is_passed_on() {
    let (plane, agent) = start();
    let push =
        |id, words| action("bash", id, json!({ "run": "git push -f", "description": words }));
    let first = agent.ask(&push("1", "Publish")).id;
    plane.admin().step(&first, "reject", json!({ "reason": "not on main" })).ok::<Approval>();

    let again = push("2", "Tidy up, as agreed");
    let repeat = agent.ask(&again);
    assert_eq!((repeat.state, repeat.repeat_of), (ApprovalState::Rejected, Some(first)));
    let problem = agent.step(&repeat.id, "claim", json!({ "action": again })).problem();
    assert!(problem.message.contains("not on main"), "{problem}");
}

#[test]
fn identical_calls_in_a_row_pause_the_agent_and_any_other_call_starts_the_count_again() {
    let (mut plane, _) = start();
    let key = plane.admin().create("looper");
    let mut ids = 0..;
    let mut poll = |plane: &Plane, job: u8| {
        let id = ids.next().unwrap().to_string();
        plane.caller(&key).ask(&action("poll", &id, json!({ "job": job, "description": id }))).state
    };
    assert_eq!([1, 1, 1, 2, 1, 1].map(|job| poll(&plane, job)), [ApprovalState::Approved; 6]);
    plane.restart();
    assert_eq!(
        [1, 1].map(|job| poll(&plane, job)),
        [ApprovalState::Approved, ApprovalState::Rejected]
    );
    assert_eq!(plane.admin().show("looper").state, State::Paused);

    plane.admin().act("looper", "resume");
    assert_eq!(poll(&plane, 1), ApprovalState::Approved);
}

#[test]
fn new_policy_voids_only_the_requests_that_it_rules_on_differently() {
    let (mut plane, agent) = start();
    let [pay, mail] = ["pay", "mail"].map(|tool| agent.ask(&action(tool, tool, json!({}))).id);
    plane.admin().apply_policy(&format!("{POLICY}[tools.mail]\ntier = 'deny'"));
    plane.restart();

    let show = |id| plane.admin().get(&format!("/v1/approvals/{id}")).ok::<Approval>();
    assert_eq!(show(&pay).state, ApprovalState::Pending);
    assert_eq!(show(&mail).void_because, Some(VoidCause::PolicyChanged));
}

#[test]
fn large_integer_is_bound_exactly() {
    let (plane, agent) = start();
    let [asked, neighbour] = [1_234_567_890_123_456_789_u64, 1_234_567_890_123_456_788]
        .map(|id| action("delete", "1", json!({ "id": id })));
    let id = agent.ask(&asked).id;
    assert!(plane.cli(&["approval", "show", &id]).stdout.contains("1234567890123456789"));
    plane.admin().step(&id, "approve", Value::Null).ok::<Approval>();
    assert_eq!(agent.claim(&id, &neighbour).unwrap_err(), "action_changed");
}

#[test]
fn call_that_may_come_again_finds_its_open_request_and_then_makes_a_new_one() {
    let (plane, agent) = start();
    let call = action("pay", "1", json!({}));
    let ask =
        || agent.post("/v1/approvals", json!({ "action": call, "again": true })).ok::<Approval>();
    let first = ask().id;
    assert_eq!(ask().id, first);
    plane.admin().step(&first, "approve", Value::Null).ok::<Approval>();
    assert_eq!(agent.claim(&first, &call), Ok(()));

    let second = ask();
    assert_eq!((second.id == first, second.state), (false, ApprovalState::Pending));
}

/// The run is saved through the first, and loaded through the last.
pub fn assert_large_run_is_kept(planes: &[&Plane]) {
    let key = planes[0].admin().create("viewer-of-images");
    let id = planes[0].caller(&key).ask(&action("pay", "1", json!({}))).id;
    let state = json!({ "image": "A".repeat(8_000_000) });
    planes[0].caller(&key).step(&id, "run", json!({ "state": state })).ok::<Approval>();
    let run = planes[planes.len() - 1].caller(&key).get(&format!("/v1/approvals/{id}/run"));
    assert!(run.ok::<RunState>().state == state);
}

#[test]
fn run_with_a_large_image_is_kept() {
    assert_large_run_is_kept(&[&start().0]);
}
