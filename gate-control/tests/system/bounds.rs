//! Every connection, stream and message has a bound, and so does a gate's own failure.

use std::io::Write;
use std::net::TcpListener;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use gate_control::api::types::Outcome;
use gate_core::protocol::wire::{Account, Heartbeat, Hello, Impact, Report, up};
use gate_core::{Config, Gate, LinkError, Reason, Verdict};
use model::limits;
use tokio::runtime::Runtime;

use crate::support::*;
use crate::tls::Authority;

/// One test, so that all the time-outs pass together.
#[test]
fn connections_that_stall_are_closed_and_a_quiet_gates_is_not() {
    let (plane, mut secure) = (Plane::start(Duration::from_secs(60)), Plane::new(LONG_LEASE));
    let (authority, token) = (Authority::new("ours"), plane.token("admin"));
    let (cert, key) = authority.issue("127.0.0.1");
    secure.launch(secure.serve().arg("--tls-cert").arg(cert).arg("--tls-key").arg(key));
    let link = plane.link();
    let gate = Gate::connect(plane.config_over(&link, "quiet")).unwrap();
    link.retarget(None);
    let kept_open = |line| request(line, &token, "").replace("connection: close\r\n", "");
    let preface = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";
    let whole = request("POST /v1/grants", &token, r#"{"name":"agent","owner":"ada"}"#);

    let stalled = [
        Socket::send(plane.url(), ""),
        Socket::send(plane.url(), "GET /healthz HTTP/1.1\r\nhost: te"),
        Socket::send(plane.url(), kept_open("GET /v1/whoami")),
        Socket::send(plane.url(), &preface[..10]),
        Socket::send(plane.url(), preface),
        Socket::send(secure.url(), b"\x16\x03\x01"),
    ];
    let slow_body = Socket::send(plane.url(), &whole[..whole.len() - 1]);
    let mut unread = Socket::send(plane.url(), kept_open("GET /v1/backup").repeat(400));
    let (runtime, config) = (Runtime::new().unwrap(), plane.config("mute"));
    let mute = async { Stream::open_on(Stream::connect(&config).await, &config, false).await };

    assert!(runtime.block_on(mute).unwrap_err().message().contains("Hello"));
    assert!(slow_body.answer().unwrap().problem().message.contains("the body took over"));
    stalled.into_iter().for_each(|socket| _ = socket.rest());
    wait_until("an unread answer is dropped", || unread.0.write_all(b"\n").is_err());
    assert_eq!(gate.status().problem, None);
}

#[test]
fn idle_connections_displace_only_their_own_kind() {
    allow_many_sockets();
    let plane = Plane::start(LONG_LEASE);
    let (key, link) = (plane.admin().create("agent"), plane.link());
    let gate = Gate::connect(plane.config_over(&link, "gate")).unwrap();
    link.retarget(None);
    let open = |token: &str| {
        let call = request("GET /v1/whoami", token, "").replace("connection: close\r\n", "");
        let socket = Socket::send(plane.url(), call);
        socket.0.peek(&mut [0]).unwrap();
        socket
    };
    let mut operator = open(&plane.token("admin"));
    let neighbours_key = plane.admin().create("neighbour");
    let mut neighbour = open(&neighbours_key);

    let over = 0..=limits::CONNECTIONS.count();
    let mut agents = Vec::from_iter(over.clone().map(|_| open(&key)));
    let mut strangers = Vec::from_iter(over.map(|_| Socket::send(plane.url(), "")));

    assert!(agents.remove(0).rest().contains("agent"));
    assert_eq!(strangers.remove(0).rest(), "");
    assert!(!strangers.last().unwrap().is_readable(), "it took the time-out to close them");
    neighbour.0.write_all(request("GET /v1/grants", &neighbours_key, "").as_bytes()).unwrap();
    assert!(neighbour.rest().contains(r#""grants""#));
    let stop = request("POST /v1/grants/agent/pause", &plane.token("admin"), "");
    operator.0.write_all(stop.as_bytes()).unwrap();
    assert!(operator.rest().contains(r#""outcome":"confirmed""#));
    assert_eq!(plane.admin().act("agent", "revoke").gates[0].outcome, Outcome::Confirmed);
    assert_eq!(gate.status().problem, None);
}

#[test]
fn header_past_the_limit_is_refused() {
    let plane = Plane::start(LONG_LEASE);
    let endless =
        format!("GET /healthz HTTP/1.1\r\nx: {}", "x".repeat(limits::HEADER_BYTES.count()));
    assert_eq!(Socket::send(plane.url(), endless).answer().unwrap().status, 431);
}

#[test]
fn gates_message_past_a_limit_ends_its_stream_by_name() {
    let (plane, runtime) = (Plane::start(LONG_LEASE), Runtime::new().unwrap());
    let report = |accounts, impacts| {
        let most = u64::MAX;
        let (grant, lent, returned, spent, unmetered) = (most, most, most, most, most);
        let account = Account {
            grant,
            lent,
            returned,
            spent,
            unmetered,
            need: most,
            want: most,
            models: Vec::new(),
        };
        let impacts = vec![Impact::default(); impacts];
        up::Kind::Report(Report {
            accounts: vec![account; accounts],
            impacts,
            observations: Vec::new(),
        })
    };
    let (accounts, impacts) = (limits::REPORT_ACCOUNTS, limits::REPORT_IMPACTS);
    let name = "x".repeat(limits::GATE_MESSAGE_BYTES.count());

    for (limit, message) in [
        (accounts, report(accounts.count() + 1, 0)),
        (impacts, report(0, impacts.count() + 1)),
        (limits::GATE_MESSAGE_BYTES, up::Kind::Hello(Hello { name, ..Hello::default() })),
    ] {
        let ending = runtime.block_on(async {
            let stream = Stream::open(&plane.config("gate")).await;
            stream.send(report(accounts.count(), impacts.count())).await;
            stream.send(message).await;
            stream.ending().await
        });
        assert!(ending.message().contains(limit.name), "{}: {ending}", limit.name);
    }
}

#[test]
fn gate_that_never_reads_is_dropped_though_it_sends_heartbeats() {
    let (plane, runtime) = (Plane::start(SHORT_LEASE), Runtime::new().unwrap());
    let stream = runtime.block_on(Stream::open(&plane.config("deaf")));
    wait_for("its stream", || plane.admin().gate_state("deaf"), Option::is_some);

    wait_until("it is dropped", || {
        runtime.block_on(stream.send(up::Kind::Heartbeat(Heartbeat { nonce: 1 })));
        plane.admin().gate_state("deaf").is_none()
    });

    assert!(runtime.block_on(stream.ending()).message().contains("silent"));
}

#[test]
#[ignore = "ten thousand streams take 15 s of a core, unoptimised"]
fn gate_past_the_limit_is_refused() {
    let ((plane, disk), runtime) = (Plane::on_faulty_disk(LONG_LEASE), Runtime::new().unwrap());
    // This spares the test ten thousand first syncs.
    let _stuck = plane.stall(&disk);
    let mut config = plane.config("gate");
    config.url = plane.url().to_owned();
    let open = |streams: usize| {
        let config = config.clone();
        runtime.spawn(async move {
            let (channel, mut opened) = (Stream::connect(&config).await, Vec::new());
            for _ in 0..streams {
                opened.push(Stream::open_on(channel.clone(), &config, true).await?);
            }
            Ok::<_, tonic::Status>(opened)
        })
    };
    let opening = Vec::from_iter((0..limits::GATES.count() / 25).map(|_| open(25)));
    let opened = opening.into_iter().map(|task| runtime.block_on(task).unwrap().unwrap());
    let _all = Vec::from_iter(opened);

    let refusal = runtime.block_on(open(1)).unwrap().unwrap_err();

    assert!(refusal.message().contains("limit gates"), "{refusal}");
}

#[test]
fn gate_closes_each_connection_that_it_gives_up_on() {
    let mute = TcpListener::bind("127.0.0.1:0").unwrap();
    let config = Config::new(format!("http://{}", mute.local_addr().unwrap()), "hg_token");
    let gate = Gate::start(config).unwrap();

    let (first, _) = mute.accept().unwrap();
    first.set_read_timeout(Some(TIMEOUT)).unwrap();

    assert!(Socket(first).rest().starts_with("PRI * HTTP/2.0"));
    assert_eq!(gate.status().problem, Some(LinkError::Silent));
}

#[test]
fn panic_on_the_link_thread_denies_and_is_reported() {
    /// The link thread is the one that wakes a host's tasks, so this panics there.
    struct Faulty;
    impl Wake for Faulty {
        fn wake(self: Arc<Self>) {
            panic!("a fault in the host's executor, planted by this test");
        }
    }

    let plane = Plane::start(Duration::from_secs(2));
    let [key, other_key] = ["agent", "other"].map(|name| plane.admin().create(name));
    let gate = plane.gate("faulty");
    let (permit, other) = (admit(&gate, &key), admit(&gate, &other_key));
    let (waker, mut stopped) = (Waker::from(Arc::new(Faulty)), Box::pin(permit.stopped()));
    assert!(stopped.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
    // A waker that panics upsets its own listener, whose drop would then fail a debug check.
    std::mem::forget(stopped);

    let receipt = std::thread::scope(|scope| {
        let waiter = scope.spawn(|| Runtime::new().unwrap().block_on(other.stopped()));
        let receipt = plane.admin().act("agent", "revoke");
        assert_eq!(waiter.join().unwrap(), Verdict::Deny(Reason::Internal));
        receipt
    });

    assert_eq!(receipt.gates[0].outcome, Outcome::Fenced);
    assert_eq!(refusal(&gate, &other_key), Some(Reason::Internal));
    let status = gate.status();
    assert_eq!((status.problem, status.lease_remaining), (Some(LinkError::Failed), Duration::ZERO));
    gate.close();
}
