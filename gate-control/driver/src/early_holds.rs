//! The early push: tells gates of an operator's stop before the driver has even seen it.
//!
//! It runs in the caller's task, since the driver may be inside a sync of the log. A gate holds
//! until the operation is settled, and that happens only once its [`EarlyHold`] is gone, or the
//! log says that it is abandoned.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use gate_protocol::MAX_HOLDS;
use gate_protocol::wire::{self, down};
use model::api::{ActionRequest, Code};
use model::problem::Result;
use state::ledger::{Command, Entry, Event, Request};
use state::plane::{Dismissal, Frame};
use tokio::sync::mpsc::WeakSender;

use super::directory::Directory;
use super::traffic::Downlink;

#[derive(Debug, Default)]
pub struct EarlyHolds(Mutex<State>);

#[derive(Debug, Default)]
struct State {
    /// Weak, since a stream ends when the driver lets go of it.
    listeners: Vec<WeakSender<Result<Frame, Dismissal>>>,
    pending: BTreeMap<u64, HoldState>,
    /// No longer pending, and yet to be settled.
    finished: Vec<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum HoldState {
    MayCommit,
    Abandoned,
}

/// A stop that gates are holding for. Drop it only once the stop is committed or refused, or when
/// the store has failed.
#[derive(Debug)]
pub struct EarlyHold {
    early_holds: Arc<EarlyHolds>,
    operation: u64,
}

impl EarlyHolds {
    /// Tells the gates, if this is a stop that is all but certain to be applied.
    pub fn push(self: &Arc<Self>, directory: &Directory, request: &Request) -> Option<EarlyHold> {
        let hold = hold_for(directory, request)?;
        let State { listeners, pending, .. } = &mut *self.lock();
        if pending.len() >= MAX_HOLDS || pending.contains_key(&hold.operation) {
            return None;
        }
        // The other half of the room is the driver's, which ends a stream that has none.
        let links = listeners.iter().filter_map(WeakSender::upgrade);
        let told = links
            .filter(|link| link.capacity() > link.max_capacity() / 2)
            .filter_map(|link| link.try_send(Ok(down::Kind::Hold(hold).into())).ok());
        (told.count() > 0).then(|| {
            pending.insert(hold.operation, HoldState::MayCommit);
            EarlyHold { early_holds: Arc::clone(self), operation: hold.operation }
        })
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
                self.lock().pending.entry(operation).and_modify(|it| *it = HoldState::Abandoned);
            }
        }
    }

    /// The store has failed, and every stream has ended. The last append may yet land, so nothing is
    /// settled on the strength of it; and a reload skips entries that [`Self::observe`] must see.
    pub(super) fn abandon_all(&self) {
        let state = &mut *self.lock();
        state.finished.clear();
        state.pending.values_mut().for_each(|hold| *hold = HoldState::Abandoned);
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl EarlyHold {
    /// Refuses a stop whose holds another replica may have ended. Call before each attempt at it.
    pub(super) fn check(&self) -> Result<()> {
        match self.early_holds.lock().pending.get(&self.operation) {
            Some(HoldState::MayCommit) => Ok(()),
            _ => Err(Code::Unavailable.because("the stop was held up, and not applied; try again")),
        }
    }
}

impl Drop for EarlyHold {
    fn drop(&mut self) {
        let state = &mut *self.early_holds.lock();
        state.pending.remove(&self.operation);
        state.finished.push(self.operation);
    }
}

/// A conditional stop gets no early hold, since it is meant to do nothing if its condition fails.
///
/// A rotation that keeps its permits holds them too: a hold ends no request, and nothing narrower
/// keeps the old key out until the commit.
fn hold_for(directory: &Directory, request: &Request) -> Option<wire::Hold> {
    let grant = match Some(&request.command).filter(|command| command.is_stop())? {
        Command::Act { name, request: ActionRequest { if_version: None, .. }, .. } => {
            Some(directory.grant_named(name)?.0)
        }
        Command::Fleet { request: ActionRequest { if_version: None, .. }, .. } => None,
        _ => return None,
    };
    // The nonce is random, so no other replica or later run has the same operation.
    let hold = wire::Hold { operation: request.nonce.prefix(), grant };
    directory.may_operate(&request.credential).then_some(hold)
}
