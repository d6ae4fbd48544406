//! The real driver, API and store, stepped by hand on a clock that the caller keeps, for `fuzz/`.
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
use gate_core::protocol::{Instant, wire};
use jiff::Timestamp;
use tokio::runtime::{self, Runtime};
use tokio::sync::mpsc::error::TryRecvError;
use tokio::sync::{mpsc, oneshot, watch};
use tonic::codegen::Service;

use super::handle::{Job, PendingWrite};
use super::{
    Done, Driver, Handle, Host, Inbox, Input, Run, Settings, State, Traffic, View, queues,
};
use crate::api::{self, types};
use crate::ledger::{Command, Digest, Event, Ledger, Request};
use crate::plane::{Dismissal, Frame, Now, Pace, SessionId};
use crate::problem::Result;
use crate::store::{Folder, Head, Location, Store};

/// Small, so that a handful of grants and writes reach split updates, full windows and snapshots.
const SETTINGS: Settings = Settings {
    lease: Rig::LEASE,
    pace: Pace {
        grants_per_part: 2,
        window: 4,
        sync_grants_per_step: 1,
        linger_per_gate: Duration::ZERO,
    },
    snapshot_after: 16,
};

/// A control plane whose tokens are the words `admin`, `operator`, `viewer` and `gate`.
#[expect(missing_debug_implementations, reason = "it holds the driver's closures")]
pub struct Rig {
    driver: Driver,
    host: Stepped,
    handle: Handle,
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
        let driver =
            Driver::begin(found(now.wall), Default::default(), SETTINGS, || now).expect("a start");
        let runtime = runtime::Builder::new_current_thread().enable_time().build();
        let runtime = runtime.expect("a runtime");
        let ((senders, jobs, traffic), (head, follower)) =
            (queues::open(), watch::channel(Default::default()));
        let directory = Arc::default();
        let herald = Arc::clone(&driver.herald);
        let handle = Handle::new(
            senders,
            Arc::clone(&directory),
            herald,
            follower,
            runtime.handle().clone(),
        );
        let inbox = Inbox {
            metrics: api::Metrics::new(),
            jobs,
            traffic,
            news: mpsc::channel(1).1,
            directory,
            head,
            runtime: runtime.handle().clone(),
        };
        let host = Stepped { inbox, now, inputs: VecDeque::new() };
        let mut rig = Self { driver, host, handle, router: OnceCell::new(), runtime, sessions: 0 };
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
        let Driver { store, known, herald, .. } = &mut self.driver;
        let run = Run::begin(store, known, SETTINGS, herald, &[], || self.host.now);
        self.driver.state = State::Serving(Box::new(run.expect("a restart")));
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
    pub fn create(&mut self, new: types::NewGrant, key: &str) -> Pending {
        self.write(Command::Create(new), Digest::of(key))
    }

    /// The admin changes a grant.
    pub fn act(
        &mut self,
        name: &str,
        action: types::Action,
        request: types::ActionRequest,
    ) -> Pending {
        let fresh = Digest::of(self.revision().to_be_bytes());
        self.write(Command::Act { name: name.to_owned(), action, request }, fresh)
    }

    /// Steps until the API has answered. No time passes, so no gate may be enrolled.
    pub fn call(&mut self, request: http::Request<Body>) -> (StatusCode, Bytes) {
        self.router.get_or_init(|| {
            // Only a backup would use the folder.
            let folder = tempfile::tempdir().expect("a folder");
            let folder = Folder::lock(folder.path()).expect("a lock");
            api::router(
                self.handle.clone(),
                &folder,
                Location::Sqlite(folder.store()),
                api::Metrics::new(),
            )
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
        self.view().head.0
    }

    /// Every grant, whatever its stage, in the order of ids.
    pub fn grants(&self) -> Vec<types::Grant> {
        let view = self.view();
        let mut grants = Vec::from_iter(view.ledger().tree().iter().map(|it| view.grant(it)));
        grants.sort_by(|one, other| one.id.cmp(&other.id));
        grants
    }

    /// The tokens and the fleet's switch, as text to compare.
    pub fn switches(&self) -> String {
        let view = self.view();
        let (tokens, meta) = (Vec::from_iter(view.ledger().tokens()), view.ledger().meta());
        format!("{:?}", (tokens, meta.fleet_paused, meta.fleet_version))
    }

    pub fn receipt(&self, id: u64) -> Result<types::Receipt> {
        self.view().stored_receipt(id)
    }

    fn view(&self) -> View<'_> {
        match &self.driver.state {
            State::Serving(run) => run.view(&self.driver.store, self.host.now),
            State::Failed(_) => unreachable!("each step checks"),
        }
    }

    fn write(&mut self, command: Command, fresh_digest: Digest) -> Pending {
        let (credential, nonce) = (Digest::of("admin"), Digest::default());
        let request = Request { credential, command, idempotency: None, nonce, fresh_digest };
        let ((reply, answer), arrived) = (oneshot::channel(), self.host.now.clock);
        let write = PendingWrite { request, arrived, give_up_at: None, reply, announcement: None };
        self.take(Input::Job(Job::Write(Box::new(write))));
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
    pub fn answer(&mut self) -> Option<Result<types::Receipt>> {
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

    fn next(&mut self, _patience: Duration) -> Option<Input> {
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

    fn publish_head(&mut self, progress: super::Progress) {
        self.inbox.publish_head(progress);
    }

    fn publish_secrets(&mut self, ledger: &Ledger) {
        self.inbox.publish_secrets(ledger);
    }
}

fn step(driver: &mut Driver, host: &mut Stepped) {
    let State::Serving(run) = &mut driver.state else { unreachable!("each step checks") };
    let flow = run.advance(&mut driver.store, host).expect("no input may fail the store");
    assert!(flow.is_continue(), "no input may stop the driver");
}

fn found(at: Timestamp) -> Store {
    use types::Role::{Admin, Gate, Operator, Viewer};
    let tokens = [Admin, Operator, Viewer, Gate].map(|role| Event::TokenCreated {
        token: role.as_str().to_owned(),
        role,
        digest: Digest::of(role.as_str()),
    });
    let events = [Event::Founded { origin: 7, history: 1 }].into_iter().chain(tokens);
    let mut ledger = Ledger::default();
    let entry = ledger.record(at, events.map(Into::into).collect());
    let mut store = Store::create(Path::new(":memory:")).expect("a store");
    store.append(Head::default(), &[entry]).expect("a first entry");
    store.snapshot(ledger.take_dirty_rows()).expect("a first snapshot");
    store
}
