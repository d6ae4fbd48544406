//! Bounds connections in number and in idle time.
//!
//! Each is counted in the class of the best secret that it has shown, and a full class closes the
//! oldest of whoever has the most. So a caller displaces only itself or a greedier one of its class,
//! and nothing displaces a gate.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use model::limits;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

/// Longer than the longest time between two heartbeats.
const IDLE: Duration = Duration::from_secs(20);
/// A new connection has at least this long to show a secret, however many are behind it.
const GRACE: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Class {
    Stranger,
    /// A key, or a token that cannot stop anything.
    Guest,
    Operator,
}

/// The connections that may be displaced, oldest first in each class.
#[derive(Debug, Default)]
pub(super) struct Connections(Mutex<Members>);

#[derive(Debug, Default)]
struct Members {
    classes: [BTreeMap<u64, Member>; 3],
    next_place: u64,
}

#[derive(Debug)]
struct Member {
    caller: usize,
    since: Instant,
    displaced: CancellationToken,
}

#[derive(Debug)]
pub(super) struct Connection {
    all: Arc<Connections>,
    state: Mutex<State>,
    displaced: CancellationToken,
    /// Fires at its first stream from a gate.
    pub(super) carries_a_gate: CancellationToken,
}

#[derive(Debug)]
struct State {
    class: Class,
    /// Who gave it that class. Strangers count as one caller.
    caller: usize,
    /// In its class. It has none while it carries a gate.
    place: Option<u64>,
    requests: usize,
    gates: usize,
    active_at: Instant,
}

/// While this lives, its connection is not idle.
pub(super) struct Serving<'a>(&'a Connection);

/// While this lives, its connection is not displaced.
pub(super) struct GateStream(Arc<Connection>);

impl Connections {
    /// Waits until one more stranger would displace none that is still in its grace.
    pub(super) async fn room(&self) {
        let is_crowded = || {
            let strangers = &lock(&self.0).classes[Class::Stranger as usize];
            strangers.len() >= limits::CONNECTIONS.count()
                && strangers
                    .first_key_value()
                    .is_some_and(|(_, oldest)| oldest.since.elapsed() < GRACE)
        };
        while is_crowded() {
            sleep(Duration::from_millis(1)).await;
        }
    }

    pub(super) fn admit(self: &Arc<Self>) -> Arc<Connection> {
        let (class, displaced) = (Class::Stranger, CancellationToken::new());
        let place = Some(self.join(class, 0, &displaced));
        let state =
            State { class, caller: 0, place, requests: 0, gates: 0, active_at: Instant::now() };
        Arc::new(Connection {
            all: Arc::clone(self),
            state: Mutex::new(state),
            displaced,
            carries_a_gate: CancellationToken::new(),
        })
    }

    fn join(&self, class: Class, caller: usize, displaced: &CancellationToken) -> u64 {
        let Members { classes, next_place } = &mut *lock(&self.0);
        let members = &mut classes[class as usize];
        if members.len() >= limits::CONNECTIONS.count()
            && let Some(place) = first_to_go(class, members)
            && let Some(member) = members.remove(&place)
        {
            member.displaced.cancel();
        }
        *next_place += 1;
        members.insert(
            *next_place,
            Member { caller, since: Instant::now(), displaced: displaced.clone() },
        );
        *next_place
    }

    fn leave(&self, state: &mut State) {
        if let Some(place) = state.place.take() {
            lock(&self.0).classes[state.class as usize].remove(&place);
        }
    }
}

impl Connection {
    /// A request has arrived, from a caller of that class.
    pub(super) fn serve(&self, class: Class, caller: usize) -> Serving<'_> {
        let mut state = lock(&self.state);
        state.requests += 1;
        if class > state.class {
            self.all.leave(&mut state);
            (state.class, state.caller) = (class, caller);
            self.rejoin(&mut state);
        }
        Serving(self)
    }

    pub(super) fn carry_gate(self: &Arc<Self>) -> GateStream {
        let mut state = lock(&self.state);
        state.gates += 1;
        self.all.leave(&mut state);
        self.carries_a_gate.cancel();
        GateStream(Arc::clone(self))
    }

    /// A stranger is not kept for reading our half of a handshake, or of a ping.
    pub(super) fn note_write(&self) {
        let mut state = lock(&self.state);
        if state.class > Class::Stranger {
            state.active_at = Instant::now();
        }
    }

    /// Returns when the connection must be closed. That covers a handshake or a header that never
    /// ends, and an answer or a stream that is never read.
    pub(super) async fn must_close(&self) {
        let left = || match &*lock(&self.state) {
            State { requests: 0, active_at, .. } => IDLE.checked_sub(active_at.elapsed()),
            _ => Some(IDLE),
        };
        let idle = async {
            while let Some(left) = left() {
                sleep(left).await;
            }
        };
        self.displaced.run_until_cancelled(idle).await;
    }

    fn rejoin(&self, state: &mut State) {
        state.place =
            (state.gates == 0).then(|| self.all.join(state.class, state.caller, &self.displaced));
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.all.leave(&mut lock(&self.state));
    }
}

impl Drop for Serving<'_> {
    fn drop(&mut self) {
        let mut state = lock(&self.0.state);
        state.requests -= 1;
        state.active_at = Instant::now();
    }
}

impl Drop for GateStream {
    fn drop(&mut self) {
        let mut state = lock(&self.0.state);
        state.gates -= 1;
        self.0.rejoin(&mut state);
    }
}

fn first_to_go(class: Class, members: &BTreeMap<u64, Member>) -> Option<u64> {
    if class == Class::Stranger {
        return members.keys().next().copied();
    }
    let mut callers = HashMap::new();
    for (&place, member) in members {
        callers.entry(member.caller).or_insert((0_usize, Reverse(place))).0 += 1;
    }
    callers.into_values().max().map(|(_, Reverse(oldest))| oldest)
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
