//! One grant's tokens at this gate: what was lent, who waits for more, and what goes back.
//!
//! A token leaves the balance before it is counted as returned, and whatever is neither returned
//! nor still held has been spent. So a report can understate what is free, but never overstate it.

use std::sync::Arc;
use std::time::Duration;

use super::update::Slice;
use crate::cache::Slot;
use crate::clock::Instant;
use crate::error::LinkError;
use crate::protocol::MAX_TOKENS;
use crate::protocol::wire::{self, Recall};
use crate::token_path::Cell;
use crate::verdict::Reason;

/// A slice is sized to last about this long, which bounds both refills and what a crash strands.
const SLICE_LIFE: Duration = Duration::from_secs(1);
const FIRST_SLICE: u64 = 1024;
const MIN_SLICE: u64 = 64;
/// How long a slice outlives the grant's last permit here.
const IDLE_RETURN: Duration = Duration::from_secs(1);
/// How long a waiter has to spend its reservation. It doubles each time that one lapses, so that
/// two slow engines cannot pass the last tokens back and forth for ever.
const FIRST_PATIENCE: Duration = Duration::from_millis(250);

/// A permit, as its account sees it.
#[derive(Debug)]
pub(super) struct Holder {
    pub(super) slot: Arc<Slot>,
    /// Whether a final stop has already counted it.
    pub(super) ended: bool,
    reserved_at: Instant,
    patience: Duration,
}

#[derive(Debug)]
pub(super) struct Account {
    pub(super) cell: Arc<Cell>,
    pub(super) holders: Vec<Holder>,
    lent: u64,
    returned: u64,
    unmetered: u64,
    /// The control plane wants the whole slice back, and has yet to get it.
    recalled: bool,
    used_at: Instant,
    slice_size: u64,
    /// When the last loan came, and what had been spent by then.
    last_loan: Option<(Instant, u64)>,
    need: u64,
    want: u64,
    reported: Option<wire::Account>,
}

impl Account {
    pub(super) fn new(cell: Arc<Cell>, now: Instant) -> Self {
        Self {
            cell,
            holders: Vec::new(),
            lent: 0,
            returned: 0,
            unmetered: 0,
            recalled: false,
            used_at: now,
            slice_size: FIRST_SLICE,
            last_loan: None,
            need: 0,
            want: 0,
            reported: None,
        }
    }

    pub(super) fn hold(&mut self, slot: Arc<Slot>, now: Instant) {
        self.holders.push(Holder {
            slot,
            ended: false,
            reserved_at: now,
            patience: FIRST_PATIENCE,
        });
    }

    /// A revived grant has a new cell, and the permits on its old one have ended.
    pub(super) fn move_to(&mut self, cell: &Arc<Cell>) {
        if !Arc::ptr_eq(&self.cell, cell) {
            self.settle(true);
            self.holders.clear();
            self.cell = Arc::clone(cell);
        }
    }

    /// Whether there is nothing left to watch or to say.
    pub(super) fn is_dormant(&self) -> bool {
        self.holders.is_empty()
            && self.cell.balance.is_empty()
            && self.reported == Some(self.statement())
    }

    /// Gives back everything, reservations too, and sets whether a budget applies.
    pub(super) fn settle(&mut self, metered: bool) {
        let (left, unmetered) = self.cell.balance.reset(metered);
        let reserved: u64 = self.holders.iter().map(|holder| holder.slot.claim.reclaim()).sum();
        self.returned += left + reserved;
        self.unmetered = self.unmetered.saturating_add(unmetered);
        (self.need, self.want) = (0, 0);
    }

    /// Drops the slice and the counts, for a control plane that has no record of them.
    pub(super) fn count_from_zero(&mut self) {
        self.settle(self.cell.balance.is_metered());
        (self.lent, self.returned, self.unmetered) = (0, 0, 0);
        (self.last_loan, self.reported) = (None, None);
    }

    pub(super) fn report_again(&mut self) {
        self.reported = None;
    }

    /// Returns whether any waiter got its answer.
    pub(super) fn apply(&mut self, slice: &Slice, now: Instant) -> Result<bool, LinkError> {
        let loan = slice.lent.checked_sub(self.lent);
        let loan = loan.filter(|loan| loan.saturating_add(self.held()) <= MAX_TOKENS);
        let mut loan = loan.ok_or(LinkError::Protocol("an impossible loan"))?;
        if loan > 0 {
            self.resize(now);
            (self.recalled, self.used_at) = (false, now);
        }
        self.lent = slice.lent;
        let metered = self.cell.balance.is_metered();
        if slice.recall == Recall::All || !metered {
            self.returned += std::mem::take(&mut loan);
            self.settle(metered);
        }
        self.recalled |= slice.recall == Recall::Idle;

        let mut answered = self.serve(loan, now);
        if let Some(available) = slice.available {
            for Holder { slot, .. } in &self.holders {
                if slot.claim.is_unmet() && slot.claim.wanted() > available {
                    slot.exhaust();
                    answered = true;
                }
            }
        }
        // Whatever came, the control plane has forgotten the ask.
        self.report_again();
        Ok(answered)
    }

    /// Serves waiters in order from `pool` and the balance, and decides what to return and what to
    /// ask for. Returns whether any waiter got its answer.
    pub(super) fn serve(&mut self, mut pool: u64, now: Instant) -> bool {
        pool += self.collect_reservations(now);
        if !self.cell.balance.is_metered() {
            self.settle(false);
            // Left over from a budget that has since been lifted.
            let waiters = self.holders.iter().filter(|holder| holder.slot.claim.is_unmet());
            return waiters.map(|holder| holder.slot.claim.withdraw()).count() > 0;
        }
        let mut queue: Vec<&mut Holder> = (self.holders.iter_mut())
            .filter(|holder| holder.slot.claim.is_unmet() && !holder.slot.is_exhausted())
            .collect();
        // Cached, since a permit may change its own time while this sorts.
        queue.sort_by_cached_key(|holder| holder.slot.claim.since_ns());
        let idle = now.since(self.used_at) >= IDLE_RETURN;
        if !queue.is_empty() || self.recalled || idle {
            pool += self.cell.balance.reset(true).0;
        }

        let (mut answered, mut need, mut queued) = (false, 0, 0_u64);
        for holder in queue {
            let claim = &holder.slot.claim;
            pool += claim.reclaim();
            let wanted = claim.wanted();
            if need == 0 && wanted <= pool {
                pool -= wanted;
                claim.reserve(wanted);
                (holder.reserved_at, answered) = (now, true);
            } else {
                need = if need == 0 { wanted } else { need };
                queued = queued.saturating_add(wanted);
            }
        }
        // Keeping part of what a waiter needs could deadlock with another gate doing the same.
        if need > 0 || self.recalled || idle {
            self.returned += pool;
        } else if pool > 0 {
            self.cell.balance.deposit(pool);
        }

        let running_low = self.holders.iter().any(|holder| !holder.ended)
            && !self.recalled
            && self.cell.balance.remaining() <= self.slice_size / 2;
        self.need = need;
        self.want =
            if need > 0 || running_low { queued.saturating_add(self.slice_size) } else { 0 };
        answered
    }

    /// The statement, if the control plane should hear it. Mere spending waits for `usage_too`.
    pub(super) fn report(&mut self, usage_too: bool) -> Option<wire::Account> {
        let statement = self.statement();
        let terms = |s: &wire::Account| (s.lent, s.returned, s.need, s.want > 0);
        let due = match &self.reported {
            Some(last) if usage_too || self.recalled => *last != statement,
            Some(last) => terms(last) != terms(&statement),
            None => true,
        };
        self.recalled &= statement.lent > statement.returned + statement.spent;
        due.then(|| *self.reported.insert(statement))
    }

    /// Forgets released permits, and takes back reservations that nobody is going to spend.
    fn collect_reservations(&mut self, now: Instant) -> u64 {
        if !self.holders.is_empty() {
            self.used_at = now;
        }
        let mut collected = 0;
        self.holders.retain_mut(|holder| {
            let (claim, released) = (&holder.slot.claim, holder.slot.is_released());
            // A permit that made no check before its expiry was extended lives on.
            holder.ended = holder.ended
                && self.cell.refusal(holder.slot.ticket.generation).is_some_and(Reason::is_final);
            if claim.reserved() > 0 {
                if self.recalled && now.since(holder.reserved_at) >= holder.patience {
                    holder.patience = holder.patience.saturating_mul(2);
                    claim.withdraw();
                }
                if released || holder.ended || claim.wanted() == 0 {
                    collected += claim.reclaim();
                }
            }
            if holder.ended {
                claim.withdraw();
            }
            !released
        });
        collected
    }

    /// Fits the next slice to the rate at which the last was spent.
    fn resize(&mut self, now: Instant) {
        let spent = self.statement().spent;
        if let Some((then, spent_then)) = self.last_loan.replace((now, spent)) {
            let elapsed_ns = now.since(then).as_nanos().max(1);
            let fit =
                u128::from(spent.saturating_sub(spent_then)) * SLICE_LIFE.as_nanos() / elapsed_ns;
            // One burst says little about the rate, so growth is limited.
            let most = self.slice_size.saturating_mul(8).min(MAX_TOKENS);
            self.slice_size = u64::try_from(fit).unwrap_or(most).clamp(MIN_SLICE, most);
        }
    }

    fn held(&self) -> u64 {
        let reserved: u64 = self.holders.iter().map(|holder| holder.slot.claim.reserved()).sum();
        reserved + self.cell.balance.remaining()
    }

    fn statement(&self) -> wire::Account {
        wire::Account {
            grant: self.cell.id,
            lent: self.lent,
            returned: self.returned,
            spent: self.lent - self.returned - self.held(),
            unmetered: self.unmetered,
            need: self.need,
            want: self.want,
        }
    }
}
