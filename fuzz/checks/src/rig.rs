//! The real driver, API and store, stepped by hand on a clock that the caller keeps.
//!
//! Nothing here listens or syncs a disk. It panics where a server would log a failure.

use std::cell::OnceCell;
use std::collections::VecDeque;
use std::path::Path;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, Bytes, to_bytes};
use axum::http::{self, StatusCode};
use driver::{
    Driver, Handle, Host, Inbox, Input, Job, PendingWrite, Progress, Settings, Traffic, View,
};
use gate_core::protocol::{Instant, wire};
use jiff::Timestamp;
use ledger::{Bounds, Command, Digest, Event, Ledger, Request};
use life_cycle::Location;
use model::api;
use model::problem::Result;
use plane::{Dismissal, FeedLimits, Frame, Now, Plane, SessionId};
use server::present::{self, Done};
use server::{Metrics, Trail};
use store::{Position, Reader, ServedSqlite, Sqlite};
use tokio::runtime::{self, Runtime};
use tokio::sync::mpsc::error::TryRecvError;
use tokio::sync::{mpsc, oneshot};
use tower::Service;

/// Small, so that a handful of grants and writes reach split updates, full windows and snapshots.
const SETTINGS: Settings = Settings {
    small_fleet: 1,
    lease: Rig::LEASE,
    feed_limits: FeedLimits {
        grants_per_part: 2,
        window: 4,
        sync_grants_per_step: 1,
        linger_per_gate: Duration::ZERO,
        tombstones: 4,
    },
    bounds: Bounds { chunk: 3, kept_ended: 1000, kept_lost: 1000 },
    snapshot_after: 16,
};

/// A control plane whose tokens are the words `admin`, `operator`, `viewer` and `gate`.
pub struct Rig {
    driver: Driver<ServedSqlite>,
    host: Stepped,
    handle: Handle,
    reader: Arc<dyn Reader + Send + Sync>,
    router: OnceCell<Router>,
    runtime: Runtime,
    sessions: u64,
}

/// A gate's end of its stream.
#[derive(Debug)]
pub struct Stream {
    id: SessionId,
    messages: mpsc::Receiver<Result<Frame, Dismissal>>,
}

/// A write that may still be waiting for gates.
#[derive(Debug)]
pub struct Pending(oneshot::Receiver<Result<Done>>);

impl Rig {
    pub const LEASE: Duration = Duration::from_millis(500);

    pub fn start() -> Self {
        let now = Now { clock: Instant::default(), wall: Timestamp::constant(1_800_000_000, 0) };
        let store = found(now.wall);
        let reader = store.shared_reader();
        let mut driver = Driver::new(store, Default::default(), SETTINGS, || now).expect("a start");
        let runtime = runtime::Builder::new_current_thread().enable_time().build();
        let runtime = runtime.expect("a runtime");
        let (handle, inbox) = driver.connect(runtime.handle().clone(), drop);
        let host = Stepped { inbox, now, inputs: VecDeque::new() };
        let mut rig =
            Self { driver, host, handle, reader, router: OnceCell::new(), runtime, sessions: 0 };
        rig.advance(Duration::ZERO);
        rig
    }

    /// Moves both clocks, and takes one step.
    pub fn advance(&mut self, by: Duration) {
        let Now { clock, wall } = self.host.now;
        self.host.now = Now { clock: clock + by, wall: wall + by };
        step(&mut self.driver, &mut self.host);
    }

    /// Forgets all that is not in the store, as a crash does.
    pub fn restart(&mut self) {
        self.driver.restart(|| self.host.now).expect("a restart");
    }

    pub fn connect(&mut self, token: &str, hello: wire::Hello) -> Stream {
        self.sessions += 1;
        let (id, (downlink, messages)) = (SessionId(self.sessions), mpsc::channel(64));
        let credential = Digest::of(token);
        self.take(Input::Traffic(id, Traffic::Hello { credential, hello, downlink }));
        Stream { id, messages }
    }

    pub fn send(&mut self, stream: &Stream, message: wire::Up) {
        self.take(Input::Traffic(stream.id, Traffic::Message(message)));
    }

    pub fn disconnect(&mut self, stream: Stream) {
        self.take(Input::Traffic(stream.id, Traffic::Disconnected));
    }

    /// The admin creates a grant with that key.
    pub fn create(&mut self, new: api::NewGrant, key: &str) -> Pending {
        self.write(Command::Create(new), Digest::of(key))
    }

    /// The admin changes a grant.
    pub fn act(&mut self, name: &str, action: api::Action, request: api::ActionRequest) -> Pending {
        let fresh = Digest::of(self.revision().to_be_bytes());
        self.write(Command::Act { name: name.to_owned(), action, request }, fresh)
    }

    /// Steps until the API has answered. No time passes, so no gate may be enrolled.
    pub fn call(&mut self, request: http::Request<Body>) -> (StatusCode, Bytes) {
        self.router.get_or_init(|| {
            // There are no files to back up.
            let nowhere = Path::new("/dev/null/none");
            let store = Location::Sqlite(nowhere.into(), Default::default());
            let trail = Trail::new(Arc::clone(&self.reader));
            server::router(self.handle.clone(), trail, Metrics::default(), store, nowhere.into())
        });
        let Self { driver, host, router, runtime, .. } = self;
        runtime.block_on(async {
            let mut answer = pin!(router.get_mut().expect("a router").call(request));
            let response = loop {
                tokio::select! {
                    biased;
                    Ok(response) = &mut answer => break response,
                    () = tokio::task::yield_now() => step(driver, host),
                }
                // An import runs on a thread of its own.
                std::thread::yield_now();
            };
            (response.status(), to_bytes(response.into_body(), usize::MAX).await.expect("a body"))
        })
    }

    pub fn revision(&self) -> u64 {
        self.view().ledger.revision()
    }

    /// Every grant, whatever its stage, in the order of ids.
    pub fn grants(&self) -> Vec<api::Grant> {
        let view = self.view();
        let mut grants = Vec::from_iter(
            view.ledger.tree().iter().map(|it| present::grant(view.ledger, it, self.host.now.wall)),
        );
        grants.sort_by(|one, other| one.id.cmp(&other.id));
        grants
    }

    /// The tokens and the fleet's switch, as text to compare.
    pub fn switches(&self) -> String {
        let view = self.view();
        let (tokens, meta) = (Vec::from_iter(view.ledger.tokens()), view.ledger.meta());
        format!("{:?}", (tokens, meta.fleet_paused, meta.fleet_version))
    }

    pub fn receipt(&self, id: u64) -> Result<api::Receipt> {
        let entry = self.reader.entry(id)?.filter(|entry| entry.header.write.is_some());
        let entry = entry.ok_or_else(|| api::Code::NotFound.because("no such write"))?;
        Ok(present::stored_receipt(&self.view(), &entry, self.reader.receipt(id)?).receipt)
    }

    fn view(&self) -> View<'_> {
        self.driver.view(self.host.now).expect("each step checks")
    }

    fn write(&mut self, command: Command, fresh_digest: Digest) -> Pending {
        let (credential, nonce) = (Digest::of("admin"), Digest::default());
        let request = Request { credential, command, idempotency: None, nonce, fresh_digest };
        let (write, answer) = PendingWrite::new(request, self.host.now.clock, None, present::done);
        self.take(Input::Job(Job::Write(write)));
        Pending(answer)
    }

    fn take(&mut self, input: Input) {
        self.host.inputs.push_back(input);
        step(&mut self.driver, &mut self.host);
    }
}

impl Stream {
    /// The next message, if there is one yet, or why the stream has ended.
    pub fn receive(&mut self) -> Result<Option<wire::Down>, String> {
        match self.messages.try_recv() {
            Ok(message) => message
                .map(|frame| Some(frame.read()))
                .map_err(|dismissal| format!("{dismissal:?}")),
            Err(TryRecvError::Empty) => Ok(None),
            Err(closed) => Err(closed.to_string()),
        }
    }
}

impl Pending {
    /// The answer, given once. None comes after a restart.
    pub fn answer(&mut self) -> Option<Result<api::Receipt>> {
        self.0.try_recv().ok().map(|done| done.map(|done| done.receipt))
    }
}

/// A host that never waits.
struct Stepped {
    inbox: Inbox,
    now: Now,
    inputs: VecDeque<Input>,
}

impl Host for Stepped {
    fn now(&self) -> Now {
        self.now
    }

    fn next(&mut self, _timeout: Duration) -> Option<Input> {
        self.inbox.next(Duration::ZERO).or_else(|| self.inputs.pop_front())
    }

    fn queued_traffic(&self) -> usize {
        0
    }

    fn try_traffic(&mut self) -> Option<(SessionId, Traffic)> {
        None
    }

    fn try_job(&mut self) -> Option<Job> {
        self.inbox.try_job()
    }

    fn publish_head(&mut self, progress: Progress) {
        self.inbox.publish_head(progress);
    }

    fn publish_secrets(&mut self, plane: &Plane) {
        self.inbox.publish_secrets(plane);
    }
}

fn step(driver: &mut Driver<ServedSqlite>, host: &mut Stepped) {
    assert!(driver.turn(host).is_continue(), "no input may stop the driver");
    assert!(driver.view(host.now).is_some(), "no input may fail the store");
}

fn found(at: Timestamp) -> ServedSqlite {
    use api::Role::{Admin, Gate, Operator, Viewer};
    let tokens = [Admin, Operator, Viewer, Gate].map(|role| Event::TokenCreated {
        token: role.as_str().to_owned(),
        role,
        digest: Digest::of(role.as_str()),
        under: None,
    });
    let events = [Event::Founded { origin: 7, history: 1 }].into_iter().chain(tokens);
    let mut ledger = Ledger::default();
    let entry = ledger.record(at, events.map(Into::into).collect());
    let mut store = Sqlite::create(Path::new(":memory:")).expect("a store");
    store.append(Position::default(), &vec![entry].into()).expect("a first entry");
    store.write_snapshot(ledger.take_snapshot()).expect("a first snapshot");
    ServedSqlite::without_thread(store)
}
