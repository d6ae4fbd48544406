//! Which accounts the link looks at, so that its work follows what happens and not how many there are.

use std::collections::BTreeSet;
use std::ops::Bound::{Excluded, Unbounded};

use gate_protocol::Instant;

use crate::token_path::{Attention, Cell, FlagKey};

/// Mere spending is reported with each heartbeat, for this many accounts at most.
const FEW_ACCOUNTS: usize = 32;
/// Any more take turns, since each costs the control plane as much as a small write. A turn has this
/// part of them.
const TURNS: usize = 25;
const MIN_ACCOUNTS_PER_TURN: usize = 8;

/// When an account must next be served, if nothing else brings it up.
#[derive(Clone, Copy, Debug)]
pub(super) enum NextVisit {
    NextPass,
    At(Instant),
    InTurn,
}

/// Every set holds grants' ids.
#[derive(Debug, Default)]
pub(super) struct Agenda {
    /// The accounts that are not dormant.
    active: BTreeSet<u64>,
    /// Each of them again, under itself and under each ancestor.
    by_ancestor: BTreeSet<(u64, u64)>,
    /// Those whose permits may raise a flag, or whose slice has yet to go back.
    metering: BTreeSet<FlagKey>,
    /// To be served in the next pass.
    urgent: BTreeSet<u64>,
    timers: BTreeSet<(Instant, u64)>,
    /// Served since the last report.
    served: BTreeSet<u64>,
    /// The first few to have become active since the last turn. Stops go first to the gates that
    /// have reported a grant, so these do not wait for theirs.
    new: Vec<u64>,
    /// Where the last turn ended.
    last_in_turn: u64,
}

impl Agenda {
    pub(super) fn activate(&mut self, cell: &Cell) {
        if self.active.insert(cell.id) {
            self.by_ancestor.extend(cell.ancestors().map(|above| (above.id, cell.id)));
            if self.new.len() < FEW_ACCOUNTS {
                self.new.push(cell.id);
            }
        }
    }

    /// Takes the cell that was activated.
    pub(super) fn deactivate(&mut self, cell: &Cell) {
        if self.active.remove(&cell.id) {
            cell.ancestors().for_each(|above| _ = self.by_ancestor.remove(&(above.id, cell.id)));
            self.metering.remove(&FlagKey::of(cell.id));
            self.urgent.remove(&cell.id);
        }
    }

    pub(super) fn is_metering(&self) -> bool {
        !self.metering.is_empty()
    }

    pub(super) fn all_active(&self) -> Vec<u64> {
        Vec::from_iter(self.active.iter().copied())
    }

    /// The active accounts of `top` and of all below it.
    pub(super) fn active_under(&self, top: u64) -> impl Iterator<Item = u64> {
        self.by_ancestor.range((top, 0)..=(top, u64::MAX)).map(|&(_, grant)| grant)
    }

    /// The active accounts whose turn it is.
    pub(super) fn next_turn(&mut self) -> Vec<u64> {
        let share = match self.active.len() {
            few @ ..=FEW_ACCOUNTS => few,
            many => many.div_ceil(TURNS).max(MIN_ACCOUNTS_PER_TURN),
        };
        let later = self.active.range((Excluded(self.last_in_turn), Unbounded));
        let earlier = self.active.range(..=self.last_in_turn);
        let mut turn = Vec::from_iter(later.chain(earlier).copied().take(share));
        self.last_in_turn = turn.last().copied().unwrap_or_default();
        turn.extend(self.new.drain(..).filter(|grant| self.active.contains(grant)));
        turn
    }

    pub(super) fn mark_urgent(&mut self, grant: u64) {
        self.urgent.insert(grant);
    }

    /// The accounts to serve now. Tell [`mark_served`](Self::mark_served) of each.
    pub(super) fn take_due(&mut self, attention: &Attention, now: Instant) -> BTreeSet<u64> {
        let mut due = std::mem::take(&mut self.urgent);
        attention.take(|flagged| due.extend(self.metering.range(flagged).map(|key| key.grant())));
        while let Some(&(_, grant)) = self.timers.first().filter(|(at, _)| *at <= now) {
            self.timers.pop_first();
            due.extend(self.active.get(&grant));
        }
        due
    }

    pub(super) fn mark_served(&mut self, grant: u64, is_metering: bool, next: NextVisit) {
        self.served.insert(grant);
        if is_metering {
            self.metering.insert(FlagKey::of(grant));
        } else {
            self.metering.remove(&FlagKey::of(grant));
        }
        match next {
            NextVisit::NextPass => self.mark_urgent(grant),
            NextVisit::At(at) => _ = self.timers.insert((at, grant)),
            NextVisit::InTurn => {}
        }
    }

    /// The accounts that may have something to report.
    pub(super) fn take_served(&mut self) -> BTreeSet<u64> {
        std::mem::take(&mut self.served)
    }
}
