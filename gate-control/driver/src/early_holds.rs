//! The early push: tells gates of an operator's stop before the driver has even seen it.
//!
//! It runs in the caller's task, since the driver may be inside a sync of the log. A gate holds
//! until the operation is settled, and that happens only once its [`EarlyHold`] is gone, or the
//! log says that it is abandoned.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use gate_protocol::MAX_HOLDS;
use gate_protocol::wire::{self, down};
use model::api::Code;
use model::problem::Result;
use state::ledger::{Command, Entry, Event, Request};

use super::directory::Directory;
use super::traffic::{Downlink, WeakDownlink, offer};

#[derive(Debug, Default)]
pub struct EarlyHolds(Mutex<State>);

#[derive(Debug, Default)]
struct State {
    listeners: Vec<WeakDownlink>,
    pending: BTreeMap<u64, PendingStop>,
    /// No longer pending, and yet to be settled.
    finished: Vec<u64>,
}

#[derive(Debug)]
struct PendingStop {
    /// `None` if no one hold covers it.
    hold: Option<wire::Hold>,
    was_sent: bool,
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
    /// Notes an operator's stop, and tells the gates if it is all but certain to be applied.
    pub fn push(self: &Arc<Self>, directory: &Directory, request: &Request) -> Option<EarlyHold> {
        if !request.command.is_stop() || !directory.may_operate(&request.credential) {
            return None;
        }
        // The nonce is random, so no other replica or later run has the same operation.
        let operation = request.nonce.prefix();
        let hold = |grant| Some(wire::Hold { operation, grant });
        // A rotation that keeps its permits holds them too: a hold ends no request, and nothing
        // narrower keeps the old key out until the commit.
        let (hold, if_version) = match &request.command {
            Command::Act { name, request, .. } => {
                (hold(Some(directory.grant_named(name)?.0)), request.if_version)
            }
            Command::Fleet { request, .. } => (hold(None), request.if_version),
            Command::Approval { .. } => return None,
            _ => (None, None),
        };
        let State { listeners, pending, .. } = &mut *self.lock();
        if pending.contains_key(&operation) {
            return None;
        }
        let hold = hold.filter(|_| pending.len() < MAX_HOLDS);
        // A conditional stop is meant to do nothing if its condition fails, so only a lease that would
        // otherwise be withheld carries it.
        let was_sent = hold.filter(|_| if_version.is_none()).is_some_and(|hold| {
            listeners.iter().filter(|link| offer(link, down::Kind::Hold(hold))).count() > 0
        });
        pending.insert(operation, PendingStop { hold, was_sent, is_abandoned: false });
        Some(EarlyHold { early_holds: Arc::clone(self), operation })
    }

    /// The holds of all the stops that are pending, for a lease to carry. `None` if one has no hold.
    pub(super) fn all(&self) -> Option<Vec<wire::Hold>> {
        let pending = &mut self.lock().pending;
        let holds = pending.values().map(|stop| stop.hold).collect::<Option<_>>()?;
        pending.values_mut().for_each(|stop| stop.was_sent = true);
        Some(holds)
    }

    /// The stream must be one on which every later operation will be settled.
    pub(super) fn listen(&self, downlink: &Downlink) {
        let listeners = &mut self.lock().listeners;
        if listeners.len() == listeners.capacity() {
            listeners.retain(|link| link.strong_count() > 0);
        }
        listeners.push(downlink.downgrade());
    }

    /// Those of a gate's holds that nothing in this process is going to settle.
    pub(super) fn orphans(&self, holds: &[u64]) -> Vec<u64> {
        let pending = &self.lock().pending;
        holds.iter().copied().filter(|operation| !pending.contains_key(operation)).collect()
    }

    pub(super) fn take_finished(&self) -> Vec<u64> {
        std::mem::take(&mut self.lock().finished)
    }

    /// Call for each committed entry, before anything is attempted on top of it.
    pub(super) fn observe(&self, entry: &Entry) {
        for change in &entry.changes {
            if let Event::HoldAbandoned { operation } = change.event {
                self.lock().pending.entry(operation).and_modify(|it| it.is_abandoned = true);
            }
        }
    }

    /// The store has failed, and every stream has ended. The last append may yet land, so nothing is
    /// settled on the strength of it; and a reload skips entries that [`Self::observe`] must see.
    pub(super) fn abandon_all(&self) {
        let state = &mut *self.lock();
        state.finished.clear();
        state.pending.values_mut().for_each(|stop| stop.is_abandoned |= stop.was_sent);
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl EarlyHold {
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
        if state.pending.remove(&self.operation).is_some_and(|stop| stop.was_sent) {
            state.finished.push(self.operation);
        }
    }
}
