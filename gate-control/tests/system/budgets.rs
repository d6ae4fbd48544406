//! Spending never passes a budget, and with healthy gates it reaches it exactly.

use std::thread;
use std::time::Duration;

use gate_control::api::types::Grant;
use gate_core::{Gate, Reason, Verdict};
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::support::*;

const EXHAUSTED: Verdict = Verdict::Deny(Reason::Exhausted);

#[test]
fn sixty_four_streams_on_three_gates_get_exactly_100_000_tokens() {
    assert_shared_exactly(100_000);
}

#[test]
fn sixty_four_streams_on_three_gates_get_exactly_1_000_tokens() {
    assert_shared_exactly(1_000);
}

/// `SEED=N` picks other points and victims.
#[test]
fn killing_gates_and_the_control_plane_never_allows_more_than_the_budget() {
    const BUDGET: u64 = 100_000;
    let seed = std::env::var("SEED").unwrap_or_else(|_| "1".to_owned());
    let mut draws = (0..).map(|n| Sha256::digest(format!("{seed}:{n}"))[0]);
    let mut plane = Plane::start(SHORT_LEASE);
    let (keys, tally) = (nested_grants(&plane, BUDGET), Tally::new());
    let start = |plane: &Plane, n: usize| {
        let worker = plane.worker(&format!("gate-{n}"));
        worker.spend(streams_of(n, &keys), Duration::from_millis(3), &tally);
        worker
    };
    let mut workers: Vec<Worker> = (0..3).map(|n| start(&plane, n)).collect();

    // One point in each eighth of the budget. Dead gates may strand too much to reach the last.
    for round in 0..8_u64 {
        let point = BUDGET * (256 * round + u64::from(draws.next().unwrap())) / (256 * 8);
        wait_until("more spending, or none left", || {
            tally.count() >= point || plane.admin().show("org").remaining == Some(0)
        });
        eprintln!("seed {seed}, round {round}: {} allowed so far", tally.count());
        if round.is_multiple_of(2) {
            let victim = usize::from(draws.next().unwrap() % 3);
            drop(workers.remove(victim));
            workers.insert(victim, start(&plane, victim));
        } else {
            plane.restart();
        }
    }
    workers.iter().for_each(assert_all_exhausted);

    assert!(tally.count() <= BUDGET, "seed {seed}: {} were allowed", tally.count());
    let org = wait_for_grant(&plane, "org", |org| org.lent == 0);
    assert!(org.spent + org.unaccounted <= BUDGET, "seed {seed}: {org:?}");
    assert!(org.spent + org.unaccounted >= tally.count(), "seed {seed}: {org:?}");
    assert!(plane.admin().verify().valid);
}

#[test]
fn dead_gates_slice_is_unaccounted_and_never_lent_again() {
    let plane = Plane::start(Duration::from_secs(1));
    let key = plane.admin().create_with("agent", json!({ "budget": 5_000 }));
    let (doomed, tally) = (plane.worker("doomed"), Tally::new());
    doomed.spend(vec![key.clone()], TIMEOUT, &tally);
    wait_until("its one token", || tally.count() == 1);

    drop(doomed);

    let agent = wait_for_grant(&plane, "agent", |agent| agent.unaccounted > 0);
    let free = 5_000 - agent.spent - agent.unaccounted;
    assert_eq!((agent.lent, agent.remaining), (0, Some(free)));
    assert_eq!(drain(&admit(&plane.gate("heir"), &key)), free);
}

#[test]
fn gate_that_comes_back_settles_its_slice() {
    let plane = Plane::start(SHORT_LEASE);
    let link = plane.link();
    let key = plane.admin().create_with("agent", json!({ "budget": 5_000 }));
    let gate = Gate::connect(plane.config_over(&link, "away")).unwrap();
    let permit = admit(&gate, &key);
    assert_eq!(spend(&permit, 7), Verdict::Allow);
    link.swallow();
    wait_for_grant(&plane, "agent", |agent| agent.unaccounted > 0);

    link.heal();

    wait_for_grant(&plane, "agent", |agent| (agent.spent, agent.unaccounted) == (7, 0));
    assert_eq!(drain(&permit), 4_993);
}

#[test]
fn restarting_the_control_plane_strands_nothing() {
    let mut plane = Plane::start(LONG_LEASE);
    let key = plane.admin().create_with("agent", json!({ "budget": 5_000 }));
    let gate = plane.gate("gate");
    let permit = admit(&gate, &key);
    assert_eq!(spend(&permit, 1_500), Verdict::Allow);

    plane.restart();

    assert_eq!(drain(&permit), 3_500);
    wait_for_grant(&plane, "agent", |agent| agent.spent == 5_000);
}

#[test]
fn stream_that_ends_early_is_charged_once_with_or_without_a_budget() {
    let mut plane = Plane::start(Duration::from_secs(2));
    let gate = plane.gate("gate");
    for (name, terms) in [("capped", json!({ "budget": 5_000 })), ("free", json!({}))] {
        let permit = admit(&gate, &plane.admin().create_with(name, terms));
        (0..37).for_each(|_| assert_eq!(spend(&permit, 1), Verdict::Allow));
        drop(permit);
        wait_for_grant(&plane, name, |grant| grant.spent == 37);
    }

    // A gate repeats its accounts when it reconnects, and again when it closes.
    plane.restart();
    wait_for("its return", || plane.admin().gate_state("gate"), |s| s.as_deref() == Some("live"));
    gate.close();

    for name in ["capped", "free"] {
        let grant = wait_for_grant(&plane, name, |grant| grant.lent == 0);
        assert_eq!((grant.spent, grant.unaccounted), (37, 0), "{name}");
    }
}

#[test]
fn large_spend_recalls_a_siblings_idle_slice_and_is_charged_whole_or_not_at_all() {
    let plane = Plane::start(LONG_LEASE);
    let admin = plane.admin();
    admin.create_with("team", json!({ "budget": 1_000 }));
    let (idle_key, busy_key) = (admin.create("team/idle"), admin.create("team/busy"));
    let (idle_gate, busy_gate) = (plane.gate("idle"), plane.gate("busy"));
    let idle = admit(&idle_gate, &idle_key);
    assert_eq!(spend(&idle, 1), Verdict::Allow);

    assert_eq!(spend(&admit(&busy_gate, &busy_key), 1_000), EXHAUSTED);
    assert_eq!(spend(&admit(&busy_gate, &busy_key), 999), Verdict::Allow);
    assert_eq!(spend(&idle, 1), EXHAUSTED);
}

#[test]
fn top_up_allows_exactly_that_many_more() {
    let plane = Plane::start(LONG_LEASE);
    let key = plane.admin().create_with("agent", json!({ "budget": 100 }));
    let gate = plane.gate("gate");
    let first = admit(&gate, &key);
    assert_eq!(drain(&first), 100);

    plane.admin().act_with("agent", "top-up", json!({ "tokens": 50 }));

    assert_eq!(first.spend(1), EXHAUSTED);
    assert_eq!(drain(&admit(&gate, &key)), 50);
    assert_eq!(plane.admin().show("agent").budget, Some(150));
}

#[test]
fn lowering_a_budget_takes_back_what_was_lent() {
    let plane = Plane::start(LONG_LEASE);
    let key = plane.admin().create_with("agent", json!({ "budget": 1_000_000 }));
    let gate = plane.gate("gate");
    let permit = admit(&gate, &key);
    assert_eq!(spend(&permit, 10), Verdict::Allow);

    plane.admin().act_with("agent", "set-budget", json!({ "tokens": 25 }));

    assert_eq!(drain(&permit), 15);
}

#[test]
fn budget_added_to_a_parent_caps_a_running_child_until_it_is_lifted() {
    let plane = Plane::start(LONG_LEASE);
    let admin = plane.admin();
    admin.create("team");
    let (key, gate) = (admin.create("team/agent"), plane.gate("gate"));
    let permit = admit(&gate, &key);
    assert_eq!(permit.spend(40), Verdict::Allow);

    admin.act_with("team", "set-budget", json!({ "tokens": 100 }));
    assert_eq!(drain(&permit), 60);

    admin.act_with("team", "set-budget", json!({ "unlimited": true }));
    assert_eq!(admit(&gate, &key).spend(1_000_000), Verdict::Allow);
}

#[test]
fn budget_set_while_a_gate_is_away_binds_it_on_its_return() {
    let plane = Plane::start(SHORT_LEASE);
    let (admin, link) = (plane.admin(), plane.link());
    let gate = Gate::connect(plane.config_over(&link, "away")).unwrap();
    let grants = [("lowered", json!({ "budget": 1_000_000 })), ("added", json!({}))];
    let permits = grants.map(|(name, terms)| admit(&gate, &admin.create_with(name, terms)));
    permits.iter().for_each(|permit| assert_eq!(spend(permit, 10), Verdict::Allow));
    link.swallow();

    for name in ["lowered", "added"] {
        admin.act_with(name, "set-budget", json!({ "tokens": 25 }));
    }
    link.heal();

    assert_eq!(permits.each_ref().map(drain), [15, 15]);
}

fn assert_shared_exactly(budget: u64) {
    assert_shared_exactly_through(&[Plane::start(LONG_LEASE)], budget);
}

pub fn assert_shared_exactly_through(replicas: &[Plane], budget: u64) {
    let plane = &replicas[0];
    let (keys, tally) = (nested_grants(plane, budget), Tally::new());
    // All connect before any spends, and all start at once, so that none finishes alone.
    let mut workers = [0, 1, 2].map(|n| replicas[n % replicas.len()].worker(&format!("gate-{n}")));
    thread::scope(|scope| {
        for (n, worker) in workers.iter_mut().enumerate() {
            let (keys, tally) = (streams_of(n, &keys), &tally);
            scope.spawn(move || worker.spend(keys, Duration::from_millis(1), tally));
        }
    });
    workers.iter().for_each(assert_all_exhausted);

    assert_eq!(tally.count(), budget);
    let org = wait_for_grant(plane, "org", |org| org.spent == budget);
    assert_eq!((org.lent, org.unaccounted, org.remaining), (0, 0, Some(0)));
    assert!(plane.admin().show("org/capped").spent <= budget / 5);
}

/// Keys at three levels under `org`. One branch has a tighter budget of its own.
fn nested_grants(plane: &Plane, budget: u64) -> [String; 4] {
    let org = plane.admin().create_with("org", json!({ "budget": budget }));
    let capped = plane.caller(&org).delegate(json!({ "name": "capped", "budget": budget / 5 }));
    let open = plane.caller(&org).delegate(json!({ "name": "open" }));
    let [a, b] = [&capped, &open].map(|key| plane.caller(key).delegate(json!({ "name": "sub" })));
    [org, open, a, b]
}

/// The keys of gate `n`'s streams: 64 over three gates, with every key on each.
fn streams_of(n: usize, keys: &[String]) -> Vec<String> {
    keys.iter().cycle().take([22, 21, 21][n]).cloned().collect()
}

fn assert_all_exhausted(worker: &Worker) {
    let endings = wait_for("the streams to end", || worker.endings(), Option::is_some).unwrap();
    assert!(endings.iter().all(|ending| *ending == EXHAUSTED.to_string()), "{endings:?}");
}

#[track_caller]
fn wait_for_grant(plane: &Plane, name: &str, accept: impl Fn(&Grant) -> bool) -> Grant {
    wait_for(name, || plane.admin().show(name), accept)
}
