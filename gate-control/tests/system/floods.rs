//! No stranger, agent or gate can come between the control plane and a heartbeat or a stop.

use std::time::Duration;

use gate_control::api::types::{Code, Outcome, Receipt};
use gate_core::protocol::Instant;
use gate_core::protocol::wire::{Account, Report, up};
use gate_core::{ConnectError, Gate};
use model::limits;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::runtime::Runtime;
use tokio::task::JoinHandle;

use crate::support::*;

const LEASE: Duration = Duration::from_secs(2);

#[test]
fn flood_from_strangers_delays_no_heartbeat_or_stop() {
    let plane = Plane::start(LEASE);
    assert_unharmed_by(&plane, 400, |number| {
        let (line, status) = [("POST /v1/fleet/pause", 401), ("GET /readyz", 200)][number % 2];
        repeat(plane.url().to_owned(), request(line, "hg_guess", ""), status)
    });
}

#[test]
fn flood_from_an_agent_delays_no_heartbeat_or_stop() {
    let plane = Plane::start(LEASE);
    let key = plane.admin().create("greedy");
    let row = |row| json!({ "row": row, "grant": { "name": format!("greedy/{row}") } });
    plane.admin().post("/v1/imports", json!({ "rows": Value::from_iter((0..1000).map(row)) }));
    assert_eq!(plane.caller(&key).list("").len(), 1000);

    assert_unharmed_by(&plane, 400, |number| {
        let line = ["GET /v1/grants", "POST /v1/grants/greedy/0/revoke"][number % 2];
        repeat(plane.url().to_owned(), request(line, &key, ""), 200)
    });
}

#[test]
fn flood_from_a_gate_delays_no_other_gates_heartbeat_or_a_stop() {
    let plane = Plane::start(LEASE);
    // Usage of the deepest grant is the most work, since each ancestor counts it too.
    let names = Vec::from_iter((1..=limits::DEPTH.count()).map(|depth| vec!["d"; depth].join("/")));
    names.iter().for_each(|name| _ = plane.admin().create(name));
    let grant = u64::from_str_radix(&plane.admin().show(names.last().unwrap()).id, 16).unwrap();

    assert_unharmed_by(&plane, 1, |_| {
        let config = plane.config("loud");
        async move {
            let mut usage =
                (1..).map(|unmetered| Account { grant, unmetered, ..Account::default() });
            let mut report = || {
                let accounts = usage.by_ref().take(limits::REPORT_ACCOUNTS.count()).collect();
                up::Kind::Report(Report { accounts, impacts: Vec::new(), observations: Vec::new() })
            };
            loop {
                let stream = Stream::open(&config).await.enrol().await;
                while stream.send(report()).await {}
            }
        }
    });
    assert!(plane.admin().show("d").spent > limits::REPORT_ACCOUNTS.max, "there was no flood");
}

#[test]
fn strangers_are_refused_without_the_store() {
    let (plane, disk) = Plane::on_faulty_disk(LONG_LEASE);
    let _stuck = plane.stall(&disk);
    let mut config = plane.config("stranger");
    config.token = "hg_guess".to_owned();

    assert_eq!(plane.caller("hg_guess").get("/v1/grants").code(), Code::Unauthenticated);
    assert!(matches!(Gate::connect(config), Err(ConnectError::Refused(_))));
}

#[test]
fn agents_requests_are_limited_over_its_whole_tree_and_a_stop_overtakes_them() {
    let (plane, disk) = Plane::on_faulty_disk(LONG_LEASE);
    let key = plane.admin().create("agent");
    let keys = [plane.caller(&key).delegate(json!({ "name": "child" })), key];
    let _stuck = plane.stall(&disk);
    let create = |number: usize| {
        let body = json!({ "name": format!("new-{number}") }).to_string();
        Socket::send(plane.url(), request("POST /v1/grants", &keys[number % 2], &body))
    };
    let mut queued = Vec::from_iter((0..=limits::OPEN_REQUESTS.count()).map(create));

    let refused =
        wait_for("a refusal", || queued.iter().position(Socket::is_readable), Option::is_some);
    let refusal = queued.remove(refused.unwrap()).answer().unwrap();
    assert_eq!(refusal.status, 429);
    assert!(refusal.problem().message.contains(limits::OPEN_REQUESTS.name));

    let stop = request("POST /v1/grants/agent/revoke", &plane.token("admin"), "");
    let stop = Socket::send(plane.url(), stop);
    // A whole exchange that began later, so the stop has had its chance to arrive.
    plane.caller("hg_guess").get("/v1/whoami");
    disk.set(0);

    assert!(stop.answer().unwrap().ok::<Receipt>().complete);
    let ahead = plane.admin().list("?under=agent").len();
    assert!(ahead < queued.len() / 2, "{ahead} writes went before the stop");
}

#[test]
fn caller_that_has_used_up_its_requests_can_still_stop() {
    let plane = Plane::start(Duration::from_secs(60));
    let key = plane.admin().create("team");
    let rogue = plane.caller(&key).delegate(json!({ "name": "rogue" }));
    plane.admin().create_token("leaver", "operator");
    let asked = plane.caller(&key).ask(&action("pay", "1", json!({}))).id;
    let (admin, frozen) = (plane.token("admin"), plane.worker("frozen"));
    frozen.process.freeze();

    let withdrawal = format!("approvals/{asked}/withdraw");
    let by_the_agent = vec!["grants/team/rogue/revoke", &withdrawal];
    let by_the_admin = vec!["grants/team/rotate", "tokens/leaver/revoke", "fleet/pause"];

    for (hog, stopper, paths) in [(&rogue, &key, by_the_agent), (&admin, &admin, by_the_admin)] {
        let create = |number: usize| {
            let body = json!({ "name": format!("new-{number}"), "owner": "ada" }).to_string();
            Socket::send(plane.url(), request("POST /v1/grants", hog, &body))
        };
        let mut waiting = Vec::from_iter((0..=limits::OPEN_REQUESTS.count()).map(create));
        let answered = || waiting.iter().position(Socket::is_readable);
        let refused = wait_for("a refusal", answered, Option::is_some).unwrap();
        assert_eq!(waiting.remove(refused).answer().unwrap().status, 429);

        for path in paths {
            let stop = plane.caller(stopper).post(&format!("/v1/{path}?wait_ms=0"), json!({}));
            assert_eq!(stop.status, if path == withdrawal { 200 } else { 202 }, "{path}: {stop:?}");
        }
    }
}

#[test]
fn agents_cannot_take_the_last_places_to_wait_for_a_gate() {
    let plane = Plane::start(Duration::from_secs(60));
    let key = plane.admin().create("agent");
    let agent = plane.caller(&key);
    let asked = agent.ask(&action("pay", "1", json!({}))).id;
    ["child", "sibling"].into_iter().for_each(|name| _ = agent.delegate(json!({ "name": name })));
    let frozen = plane.worker("frozen");
    frozen.process.freeze();
    let path = "/v1/grants/agent/child/revoke?wait_ms=0";
    let stop = |caller: &Api| caller.post(path, json!({}));

    // A repeat waits like any write, and spares the test a sync of the disk.
    let call = request(&format!("POST {path}"), &key, "");
    let call = call.replace("host:", "idempotency-key: again\r\nhost:");

    for _ in 0..limits::WAITING_AGENT_WRITES.max / 64 {
        let calls: [_; 64] = std::array::from_fn(|_| Socket::send(plane.url(), &call));
        calls.into_iter().for_each(|call| assert_eq!(call.answer().unwrap().status, 202));
    }

    let problem = stop(&agent).problem();
    assert_eq!(problem.code, Code::Busy);
    assert!(problem.message.contains(limits::WAITING_AGENT_WRITES.name), "{problem}");
    assert_eq!(stop(&plane.admin()).status, 202);
    let first_stop = agent.post("/v1/grants/agent/sibling/revoke?wait_ms=0", json!({}));
    assert_eq!(first_stop.status, 202);
    assert_eq!(agent.step(&asked, "withdraw", json!({})).status, 200);
    frozen.process.thaw();
    wait_until("room", || stop(&agent).is_success());
}

#[test]
fn rotation_needs_no_place_among_the_writes_that_wait_for_a_gate() {
    let plane = Plane::start(Duration::from_secs(60));
    let admin = plane.admin();
    admin.create("agent");
    let frozen = plane.worker("frozen");
    frozen.process.freeze();
    let call = request("POST /v1/grants/agent/resume?wait_ms=0", &plane.token("admin"), "");
    let call = call.replace("host:", "idempotency-key: again\r\nhost:");
    for _ in 0..limits::WAITING_WRITES.max / 64 {
        let calls: [_; 64] = std::array::from_fn(|_| Socket::send(plane.url(), &call));
        calls.into_iter().for_each(|call| assert_eq!(call.answer().unwrap().status, 202));
    }

    let act = |action| admin.post(&format!("/v1/grants/agent/{action}?wait_ms=0"), json!({}));
    assert_eq!(act("resume").code(), Code::Busy);
    assert_eq!(act("rotate").status, 202);
}

/// Makes one call again and again, and panics at any other status.
async fn repeat(url: String, call: String, status: u16) {
    loop {
        let mut socket = TcpStream::connect(url.trim_start_matches("http://")).await.unwrap();
        socket.write_all(call.as_bytes()).await.unwrap();
        let mut answer = String::new();
        socket.read_to_string(&mut answer).await.unwrap();
        assert!(answer.starts_with(&format!("HTTP/1.1 {status}")), "{answer}");
    }
}

/// While that many clients run without end, a gate is never stale, and it confirms a stop.
fn assert_unharmed_by<F>(plane: &Plane, clients: usize, client: impl Fn(usize) -> F)
where
    F: Future<Output = ()> + Send + 'static,
{
    let (admin, worker) = (plane.admin(), plane.worker("healthy"));
    let [key, target_key] = ["bystander", "target"].map(|name| admin.create(name));
    [&key, &target_key].into_iter().for_each(|key| worker.watch(key));
    let (runtime, began) = (Runtime::new().unwrap(), Instant::now());
    let clients = Vec::from_iter((0..clients).map(|number| runtime.spawn(client(number))));
    worker.verdicts_since(&key, began + LEASE * 3 / 2);

    let sent = Instant::now();
    let receipt = admin.act("target", "revoke");

    // Not a speed: a stop that takes a whole lease is no better than cutting the gate off.
    assert_eq!(worker.verdicts_since(&target_key, sent + LEASE), ["deny (revoked)"]);
    assert_eq!(worker.verdicts_since(&key, began), ["allow"]);
    let healthy = receipt.gates.iter().find(|gate| gate.gate == "healthy");
    assert_eq!(healthy.map(|gate| gate.outcome), Some(Outcome::Confirmed));
    assert!(!clients.iter().any(JoinHandle::is_finished), "the flood had ended");
}
