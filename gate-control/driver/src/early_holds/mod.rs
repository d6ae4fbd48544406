//! The early push: tells gates of a stop before the driver has even seen it.
//!
//! It runs in the caller's task, since the driver may be inside a sync of the log. A gate holds
//! until the operation is settled, and that happens only once its [`EarlyHold`] is gone, or the
//! log says that it is abandoned.
//!
//! The gates that run the grant hear first. In a large fleet the rest hear with the commit, since a
//! hold for each would double the messages and delay the few that matter.

mod activity;
mod peers;

use std::collections::BTreeMap;
use std::iter::once;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use gate_protocol::wire::{self, down};
use gate_protocol::{Instant, MAX_HOLDS};
use ledger::{Command, Entry, Event, GrantId, Request};
use model::api::{Action, Code};
use model::problem::Result;
use plane::{Plane, SessionId};

use self::activity::Activity;
pub use self::peers::PeerLink;
use self::peers::PeerStops;
use super::directory::Directory;
use super::traffic::{Downlink, WeakDownlink, offer};

/// Agents' stops get no hold past this, so that they never take an operator's room.
const AGENTS_ROOM: usize = MAX_HOLDS / 4;

#[derive(Debug, Default)]
pub struct EarlyHolds {
    /// Up to this many gates all get each hold at once.
    small_fleet: usize,
    state: Mutex<State>,
    activity: Mutex<Activity>,
    peer_link: OnceLock<Arc<dyn PeerLink>>,
}

#[derive(Debug, Default)]
struct State {
    /// Whether the driver will see every entry from now on, and so learn if a hold is abandoned.
    is_following: bool,
    listeners: BTreeMap<SessionId, WeakDownlink>,
    pending: BTreeMap<u64, PendingStop>,
    of_peers: PeerStops,
    /// No longer pending, and yet to be settled.
    finished: Vec<u64>,
    /// The same, for the other replicas, of those that left no entry.
    withdrawn: Vec<u64>,
}

#[derive(Debug, Default)]
struct PendingStop {
    /// `None` if no one hold covers it.
    hold: Option<wire::Hold>,
    was_sent: bool,
    /// Whether some gates were left to hear of it with the commit.
    has_gates_left: bool,
    /// Whether other replicas may hold for it, and have no entry to tell them of its end.
    binds_peers: bool,
    is_abandoned: bool,
}

/// A stop that gates may be holding for. Drop it only once the stop is committed or refused, or when
/// the store has failed.
#[derive(Debug)]
pub struct EarlyHold {
    early_holds: Arc<EarlyHolds>,
    operation: u64,
}

impl EarlyHolds {
    pub(super) fn new(small_fleet: usize) -> Self {
        Self { small_fleet, ..Self::default() }
    }

    /// Only the first call counts.
    pub fn link_to_peers(&self, link: Arc<dyn PeerLink>) {
        _ = self.peer_link.set(link);
    }

    /// Notes a stop, and tells the gates if it is all but certain to be applied.
    pub fn push(self: &Arc<Self>, directory: &Directory, request: &Request) -> Option<EarlyHold> {
        let Request { credential, command, nonce, .. } = request;
        if !command.is_stop() {
            return None;
        }
        // The nonce is random, so no other replica or later run has the same operation.
        let (operation, operates) = (nonce.prefix(), directory.operates(credential));
        let (is_operator, top) = (operates.is_some(), operates.flatten());
        let hold = |grant| Some(wire::Hold { operation, grant });
        // A rotation that keeps its permits holds them too: a hold ends no request, and nothing
        // narrower keeps the old key out until the commit.
        let (hold, is_pushed) = match command {
            Command::Act { name, action, request } => {
                let grant = directory.grant_named(name)?;
                let is_its_own = || {
                    command.permission().is_open_to_agents() && directory.reaches(credential, grant)
                };
                let is_theirs =
                    is_operator && top.is_none_or(|top| directory.is_within(grant, top));
                // Most edits take nothing away.
                let is_pushed = request.if_version.is_none() && *action != Action::Edit;
                (is_theirs || is_its_own()).then_some((hold(Some(grant.0)), is_pushed))?
            }
            Command::Select { .. } if let Some(top) = top => (hold(Some(top.0)), false),
            _ if !is_operator || top.is_some() => return None,
            Command::Fleet { request, .. } => {
                (hold(None), request.if_version.is_none() && request.model.is_none())
            }
            Command::Approval { .. } => return None,
            _ => (None, false),
        };
        let state = &mut *self.lock();
        let is_crowded = (!is_operator || top.is_some()) && state.pending.len() >= AGENTS_ROOM;
        if is_crowded || state.pending.contains_key(&operation) {
            return None;
        }
        let hold = hold.filter(|_| state.pending.len() < MAX_HOLDS);
        let mut stop = PendingStop { hold, ..PendingStop::default() };
        // A conditional stop is meant to do nothing if its condition fails, and a model's pause has no
        // hold but the whole fleet's. So only a lease that would otherwise be withheld carries those.
        if let Some(hold) = hold.filter(|_| is_pushed) {
            let reached = self.send(state, hold);
            let link = self.peer_link().filter(|_| state.is_following);
            link.inspect(|link| link.pass_on(hold));
            stop.has_gates_left = reached < state.listeners.len();
            (stop.was_sent, stop.binds_peers) = (reached > 0 || link.is_some(), link.is_some());
        }
        state.pending.insert(operation, stop);
        Some(EarlyHold { early_holds: Arc::clone(self), operation })
    }

    /// Tells the gates that were left out, of a stop whose commit is slow to come.
    pub fn spread(&self, operation: u64) {
        let State { listeners, pending, .. } = &mut *self.lock();
        if let Some(stop) = pending.get_mut(&operation)
            && let Some(hold) = stop.hold.filter(|_| std::mem::take(&mut stop.has_gates_left))
        {
            stop.was_sent |= offer_to(listeners.values(), hold) > 0;
        }
    }

    /// Tells the gates here of a stop that another replica has taken.
    pub fn push_for_peer(&self, hold: wire::Hold, now: Instant) {
        let state = &mut *self.lock();
        if state.of_peers.may_open(hold.operation) && self.send(state, hold) > 0 {
            state.of_peers.open(hold.operation, now);
        }
    }

    /// The holds of all the stops that are pending, for a lease to carry. `None` if one has no hold.
    pub(super) fn all(&self) -> Option<Vec<wire::Hold>> {
        let pending = &mut self.lock().pending;
        let holds = pending.values().map(|stop| stop.hold).collect::<Option<_>>()?;
        pending.values_mut().for_each(|stop| stop.was_sent = true);
        Some(holds)
    }

    /// The stream must be one on which every later operation will be settled.
    pub(super) fn listen(&self, gate: SessionId, downlink: &Downlink) {
        self.lock().listeners.insert(gate, downlink.downgrade());
    }

    pub(super) fn forget(&self, gate: SessionId) {
        self.lock().listeners.remove(&gate);
    }

    pub(super) fn note_report(
        &self,
        plane: &Plane,
        gate: SessionId,
        report: &wire::Report,
        now: Instant,
    ) {
        let (mut activity, tree) = (self.activity(), plane.ledger().tree());
        activity.advance(plane.lease(), now);
        for account in &report.accounts {
            // Most are noted already, and then the tree is not looked at.
            let grant = GrantId(account.grant);
            let above = once(grant).flat_map(|it| tree.ancestors(it).skip(1)).map(|it| it.id);
            activity.note(gate, once(grant).chain(above));
        }
    }

    /// Those of a gate's holds that no write in this process is going to settle.
    pub(super) fn orphans(&self, holds: &[u64]) -> Vec<u64> {
        let pending = &self.lock().pending;
        holds.iter().copied().filter(|operation| !pending.contains_key(operation)).collect()
    }

    pub(super) fn peer_link(&self) -> Option<&dyn PeerLink> {
        self.peer_link.get().map(Arc::as_ref)
    }

    /// The other replicas' stops that have been open since that time or longer.
    pub(super) fn open_for_peers_since(&self, time: Instant) -> Vec<u64> {
        self.lock().of_peers.open_since(time)
    }

    /// Each of these is in the ledger by now, or never will be.
    pub(super) fn end_for_peers(&self, operations: impl IntoIterator<Item = u64>) {
        let State { of_peers, finished, .. } = &mut *self.lock();
        finished.extend(operations.into_iter().filter(|operation| of_peers.end(*operation)));
    }

    pub(super) fn take_finished(&self) -> Vec<u64> {
        std::mem::take(&mut self.lock().finished)
    }

    pub(super) fn take_withdrawn(&self) -> Vec<u64> {
        std::mem::take(&mut self.lock().withdrawn)
    }

    /// Call for each committed entry, before anything is attempted on top of it.
    pub(super) fn observe(&self, entry: &Entry) {
        let stop = entry.header.write.as_ref().filter(|_| entry.is_stop());
        if let Some(operation) = stop.map(|write| write.nonce.prefix()) {
            self.lock().pending.entry(operation).and_modify(|it| it.binds_peers = false);
            self.end_for_peers([operation]);
        }
        for change in &entry.changes {
            if let Event::HoldAbandoned { operation } = change.event {
                self.lock().pending.entry(operation).and_modify(|it| it.is_abandoned = true);
                self.end_for_peers([operation]);
            }
        }
    }

    /// Call once the store has been loaded.
    pub(super) fn begin_following(&self) {
        self.lock().is_following = true;
    }

    /// The store has failed, and every stream has ended. The last append may yet land, so nothing is
    /// settled on the strength of it; and a reload skips entries that [`Self::observe`] must see.
    pub(super) fn abandon_all(&self) {
        let state = &mut *self.lock();
        let mut pending = std::mem::take(&mut state.pending);
        pending.values_mut().for_each(|stop| stop.is_abandoned |= stop.was_sent);
        *state = State { pending, ..State::default() };
    }

    /// Returns how many gates it has reached.
    fn send(&self, State { listeners, .. }: &State, hold: wire::Hold) -> usize {
        let Some(top) = hold.grant else { return offer_to(listeners.values(), hold) };
        let running = self.activity().gates_running(GrantId(top));
        let first = offer_to(running.iter().filter_map(|gate| listeners.get(gate)), hold);
        if listeners.len() > self.small_fleet {
            return first;
        }
        let rest = listeners.iter().filter(|(gate, _)| !running.contains(gate));
        first + offer_to(rest.map(|(_, link)| link), hold)
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Never held while the state is being locked.
    fn activity(&self) -> MutexGuard<'_, Activity> {
        self.activity.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl EarlyHold {
    pub fn operation(&self) -> u64 {
        self.operation
    }

    /// Refuses a stop whose holds another replica may have ended. Call before each attempt at it.
    pub(super) fn check(&self) -> Result<()> {
        match self.early_holds.lock().pending.get(&self.operation) {
            Some(PendingStop { is_abandoned: false, .. }) => Ok(()),
            _ => Err(Code::Unavailable.because("the stop was held up, and not applied; try again")),
        }
    }
}

impl Drop for EarlyHold {
    fn drop(&mut self) {
        let state = &mut *self.early_holds.lock();
        if let Some(stop) = state.pending.remove(&self.operation) {
            state.finished.extend(stop.was_sent.then_some(self.operation));
            state.withdrawn.extend(stop.binds_peers.then_some(self.operation));
        }
    }
}

fn offer_to<'a>(links: impl Iterator<Item = &'a WeakDownlink>, hold: wire::Hold) -> usize {
    links.filter(|link| offer(link, down::Kind::Hold(hold))).count()
}
