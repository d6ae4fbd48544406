//! Rates, periods and check-ins bind a tree with nobody watching, and say so when they do.

use std::time::{Duration, Instant};
use std::{fs, thread};

use gate_control::api::types::{AuditPage, CheckIn, Code, State};
use gate_core::{Reason, Verdict};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::imports::import;
use crate::support::*;

const DAY: i64 = 86_400;
const UNATTENDED: Verdict = Verdict::Hold(Reason::Unattended);

#[test]
fn streams_on_two_gates_never_pass_their_ancestors_rate() {
    let plane = Plane::start(LONG_LEASE);
    assert_rate_holds_through([&plane, &plane]);
}

pub fn assert_rate_holds_through(planes: [&Plane; 2]) {
    const RATE: u64 = 400;
    const BURST: u64 = 100;
    let admin = planes[0].admin();
    admin.create_with("team", json!({ "rate": format!("{RATE}/s"), "burst": BURST }));
    let (key, tally, began) = (admin.create("team/agent"), Tally::new(), Instant::now());
    let _workers = [0, 1].map(|n| {
        let worker = planes[n].worker(&format!("gate-{n}"));
        worker.spend(vec![key.clone(); 3], Duration::ZERO, &tally);
        worker
    });

    wait_until("three seconds' worth", || {
        let (spent, most) = (tally.count(), RATE as f64 * began.elapsed().as_secs_f64());
        assert!(spent as f64 <= most + BURST as f64, "{spent} in {:?}", began.elapsed());
        spent > 3 * RATE
    });

    let agent = wait_for("its state", || admin.show("team/agent"), |it| it.state != State::Active);
    assert_eq!((agent.state, agent.state_from.unwrap()), (State::Throttled, "team".into()));
    assert!(agent.state_detail.unwrap().contains("team is at its rate of 400/s"));
    wait_for("the list", || admin.list("?state=throttled"), |it| it == &["team", "team/agent"]);
    wait_for_metric(&admin, r#"state="throttled",ends="refill"} 1"#);
    admin.act_with("team", "edit", json!({ "rate": "none" }));
    wait_until("more than the rate allows", || {
        tally.count() > RATE * (began.elapsed().as_secs() + 2)
    });
}

#[test]
fn a_period_is_spent_exactly_is_told_once_and_comes_back_once() {
    let (mut plane, clock) = (Plane::new(LONG_LEASE), Preload::wall_clock());
    let noon = DAY / 2 - Timestamp::now().as_second() % DAY;
    clock.set(noon);
    plane.launch(clock.govern(&mut plane.serve()));
    plane.cli(&["grant", "create", "team", "--owner=ada", "--budget=1k", "--per=Daily"]).succeeds();
    let (key, gate) = (plane.admin().create("team/agent"), plane.gate("gate"));
    let told = |plane: &Plane| ["budget_low", "budget_exhausted"].map(|it| logged(plane, it));

    let permit = admit(&gate, &key);
    assert_eq!(drain(&permit), 1000);
    let resets_at = plane.admin().show("team").resets_at.unwrap();
    assert!(permit.denied(Reason::Exhausted).to_json().contains(&resets_at.to_string()));
    assert_eq!(resets_at.as_second() % DAY, 0);
    let shown = plane.cli(&["grant", "show", "team/agent"]).succeeds().stdout;
    assert!(shown.contains("team has used up its budget of 1000 tokens per day"), "{shown}");
    wait_for_metric(&plane.admin(), r#"state="exhausted",ends="period"} 1"#);

    plane.kill();
    plane.launch(clock.govern(&mut plane.serve()));
    for (day, tokens, times_told) in [(0, 0, 1), (1, 1000, 2), (0, 0, 2), (1, 0, 2)] {
        clock.set(noon + day * DAY);
        assert_eq!(drain(&admit(&gate, &key)), tokens, "on day {day}");
        wait_for("the trail", || told(&plane), |counts| *counts == [times_told; 2]);
    }
    assert_eq!(plane.admin().show("team").spent, 2000);
}

#[test]
fn a_silent_grant_is_held_through_a_restart_until_its_key_checks_in() {
    let mut plane = Plane::start(LONG_LEASE);
    let key = plane.admin().create_with("lead", json!({ "check_in": "1h" }));
    let below = plane.caller(&key).delegate(json!({ "name": "helper" }));
    let gate = plane.gate("gate");
    let permit = admit(&gate, &below);
    let revision = plane.admin().verify().entries;
    let answer: CheckIn = plane.caller(&key).post("/v1/check-in", Value::Null).ok();
    assert_eq!((answer.interval_ms, answer.was_unattended), (Some(3_600_000), false));
    assert_eq!(plane.admin().verify().entries, revision);

    plane.cli(&["grant", "edit", "lead", "--check-in", "2s"]).succeeds();
    wait_for_verdict(&permit, UNATTENDED);
    wait_for("the trail", || logged(&plane, "unattended"), |count| *count == 1);
    plane.restart();
    plane.admin().act_with("lead", "edit", json!({ "check_in": "1h" }));
    plane.admin().act("lead", "resume");
    plane.caller(&below).post("/v1/check-in", Value::Null).ok::<CheckIn>();
    wait_for_verdict(&permit, UNATTENDED);
    let helper = plane.admin().show("lead/helper");
    assert_eq!((helper.state, helper.state_from.unwrap()), (State::Unattended, "lead".into()));
    wait_for_metric(&plane.admin(), r#"state="unattended",ends="check_in"} 1"#);

    run(plane.command(&["grant", "check-in"]).env("HALTGATE_TOKEN", &key)).succeeds();
    wait_for_verdict(&permit, Verdict::Allow);
}

#[test]
fn more_missed_check_ins_than_a_lease_can_name_cost_no_lease_while_they_wait_to_be_stored() {
    let (plane, disk) = Plane::on_faulty_disk(Duration::from_secs(3));
    let (admin, gate) = (plane.admin(), plane.gate("gate"));
    let mut rows = import("silent-", 1100);
    for row in rows["rows"].as_array_mut().unwrap() {
        row["grant"]["check_in"] = "4s".into();
    }
    let bystander = admit(&gate, &admin.create("bystander"));
    admin.post("/v1/imports", rows).ok::<Value>();
    let punctual = admit(&gate, &admin.create_with("punctual", json!({ "check_in": "1h" })));

    let _write = plane.stall(&disk);
    wait_for_verdict(&punctual, UNATTENDED);
    assert_eq!(bystander.check(), Verdict::Allow);

    disk.set(0);
    wait_for_verdict(&punctual, Verdict::Allow);
    assert_eq!(gate.metrics().lapses, 0);
}

/// `other` takes the check-ins, and `plane` has the gate.
#[cfg(feature = "etcd")]
pub fn assert_check_ins_are_shared([plane, other]: [&Plane; 2]) {
    let key = plane.admin().create_with("lead", json!({ "check_in": "2s" }));
    let gate = plane.gate("gate");
    let permit = gate.admit_or_hold(&key).unwrap();
    wait_for_verdict(&permit, UNATTENDED);
    plane.admin().act_with("lead", "edit", json!({ "check_in": "1h" }));
    let answer: CheckIn = other.caller(&key).post("/v1/check-in", Value::Null).ok();
    assert!(answer.was_unattended);
    wait_for_verdict(&permit, Verdict::Allow);
    assert_eq!(logged(plane, "unattended"), 1);
}

#[test]
fn a_child_is_never_wider_and_no_key_loosens_itself() {
    let plane = Plane::start(LONG_LEASE);
    let terms = json!({ "rate": "600/min", "budget": 1000, "per": "day", "check_in": "1h" });
    let lead = plane.caller(&plane.admin().create_with("lead", terms));
    for (wider, word) in [
        (json!({ "name": "a", "rate": "11/s" }), "rate"),
        (json!({ "name": "a", "rate": "1/s", "burst": 601 }), "burst"),
        (json!({ "name": "a", "budget": 1001, "per": "1h" }), "budget"),
    ] {
        let problem = lead.post("/v1/grants", wider).problem();
        assert!(problem.message.contains(word) && problem.message.contains("lead"), "{problem}");
    }
    let helper = plane.caller(&lead.delegate(json!({ "name": "a", "rate": "5/s" })));
    for (caller, name) in [(&lead, "lead"), (&helper, "lead/a"), (&helper, "lead")] {
        let refused = caller.try_act(name, "edit", json!({ "rate": "none" }));
        assert_eq!(refused.code(), Code::Forbidden);
    }
}

#[test]
fn zero_overflow_and_contradictions_name_their_option_and_create_nothing() {
    let plane = Plane::start(LONG_LEASE);
    for (options, word) in [
        ("--rate=0/min", "rate"),
        ("--rate=60k", "rate"),
        ("--rate=99999999999999999999/s", "rate"),
        ("--burst=5", "burst"),
        ("--rate=5/s --burst=0", "burst"),
        ("--per=monthly", "per"),
        ("--budget=5 --per=0s", "per"),
        ("--warn-at=50%", "warn-at"),
        ("--check-in=0s", "check-in"),
    ] {
        let mut create = plane.command(&["grant", "create", "agent", "--owner=ada"]);
        run(create.args(options.split(' '))).fails_saying(&[word]);
    }
    assert!(plane.admin().list("").is_empty());
}

#[test]
fn a_file_of_grants_sets_limits_as_people_type_them() {
    let plane = Plane::start(LONG_LEASE);
    let csv = "Name;Owner;Budget;Per;Warn at;Rate;Burst;Check-in\n\
               team;ada;1.5M;Monthly;90%;60k/min;5k;30 min\n";
    fs::write(plane.path("fleet.csv"), csv).unwrap();

    run(plane.command(&["grant", "import"]).arg(plane.path("fleet.csv"))).succeeds();

    let team = plane.cli(&["grant", "show", "team", "--json"]).json();
    let shown = ["budget", "per", "warn_at", "rate", "burst", "check_in"].map(|it| &team[it]);
    assert_eq!(json!(shown), json!([1_500_000, "month", 90, "60000/min", 5000, "30m"]));
}

#[test]
fn a_paused_model_is_held_everywhere_and_the_receipt_names_its_requests() {
    let plane = Plane::start(LONG_LEASE);
    assert_model_pauses_through([&plane, &plane]);
}

pub fn assert_model_pauses_through([plane, other]: [&Plane; 2]) {
    let (key, gate) = (plane.admin().create("agent"), other.gate("gate"));
    let (held, spared) = (admit(&gate, &key), gate.admit(&key, "large").unwrap());
    held.set_request_id("chatcmpl-7");

    let receipt = plane.cli(&["pause", "--model", MODEL, "--json"]).json();

    assert_eq!([held.check(), spared.check()], [Verdict::Hold(Reason::Paused), Verdict::Allow]);
    assert_eq!((&receipt["complete"], &receipt["model"]), (&json!(true), &json!(MODEL)));
    let cut =
        json!({ "gate": "gate", "grant": "agent", "model": MODEL, "request_id": "chatcmpl-7" });
    assert_eq!(receipt["requests"], json!([cut]));
    let stored = plane.admin().get(&format!("/v1/receipts/{}", receipt["id"])).ok::<Value>();
    assert_eq!(stored["requests"], receipt["requests"]);
    plane.cli(&["resume", "--all"]).succeeds();
    assert_eq!(refusal(&other.gate("later"), &key), Some(Reason::Paused));
    thread::scope(|scope| {
        let waiting = scope.spawn(|| spend(&held, 1));
        plane.cli(&["resume", "--model", MODEL]).succeeds();
        assert_eq!(waiting.join().unwrap(), Verdict::Allow);
    });
}

#[test]
fn a_models_pause_outlasts_a_restart() {
    let mut plane = Plane::start(LONG_LEASE);
    let key = plane.admin().create("agent");
    plane.cli(&["pause", "--model", MODEL]).succeeds();
    plane.restart();
    assert_eq!(refusal(&plane.gate("gate"), &key), Some(Reason::Paused));
}

fn logged(plane: &Plane, kind: &str) -> usize {
    plane.admin().get(&format!("/v1/audit?kind={kind}")).ok::<AuditPage>().entries.len()
}

fn wait_for_metric(admin: &Api, text: &str) {
    wait_for(text, || admin.get("/metrics").text, |metrics| metrics.contains(text));
}
