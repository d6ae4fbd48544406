//! One grant's tokens at this gate: what was lent, who waits for more, and what goes back.
//!
//! A token leaves the balance before it is counted as returned, and whatever is neither returned
//! nor still held has been spent. So a report can understate what is free, but never overstate it.

use std::sync::Arc;
use std::time::Duration;

use gate_protocol::wire::{self, Recall};
use gate_protocol::{Instant, MAX_TOKENS};

use super::agenda::NextVisit;
use super::decode::Slice;
use super::forecast::Forecast;
use super::usage::Usage;
use crate::error::LinkError;
use crate::metrics::Counters;
use crate::permit_state::PermitState;
use crate::token_path::Cell;
use crate::verdict::Reason;

/// A slice is sized to last about this long, which bounds both refills and what a crash strands.
const SLICE_LIFE: Duration = Duration::from_secs(1);
const FIRST_SLICE: u64 = 1024;
const MIN_SLICE: u64 = 256;
/// How long a waiter has to spend its reservation. It doubles each time that one lapses, so that
/// two slow engines cannot pass the last tokens back and forth for ever.
const FIRST_RESERVATION_TIMEOUT: Duration = Duration::from_millis(250);

/// A permit, as its account sees it.
#[derive(Debug)]
pub(super) struct OpenPermit {
    pub(super) permit: Arc<PermitState>,
    /// Whether a final stop has already counted it.
    pub(super) ended: bool,
    /// The latest stops to have counted it. One that comes in chunks can reach it at each level.
    cut_by: [u64; 4],
    /// Whether the forecast has had its prompt.
    is_forecast: bool,
    reserved_at: Instant,
    reservation_timeout: Duration,
}

#[derive(Debug)]
pub(super) struct Account {
    pub(super) cell: Arc<Cell>,
    pub(super) open_permits: Vec<OpenPermit>,
    lent: u64,
    returned: u64,
    unmetered: u64,
    /// The control plane wants the whole slice back, and has yet to get it.
    recalled: bool,
    /// The first waiter waits for a rate.
    is_throttled: bool,
    used_at: Instant,
    slice_size: u64,
    /// When the last loan came, and what had been spent by then.
    last_loan: Option<(Instant, u64)>,
    forecast: Forecast,
    need: u64,
    want: u64,
    usage: Usage,
    /// Whether the next report is due for mere spending too.
    is_usage_due: bool,
    /// What the control plane knows, without the models.
    reported: Option<wire::Account>,
}

impl OpenPermit {
    /// Returns whether the stop with that revision has yet to count it.
    pub(super) fn note_cut(&mut self, revision: u64) -> bool {
        let is_new = !self.cut_by.contains(&revision);
        if is_new {
            self.cut_by.rotate_right(1);
            self.cut_by[0] = revision;
        }
        is_new
    }
}

impl Account {
    pub(super) fn new(cell: Arc<Cell>, now: Instant) -> Self {
        Self {
            usage: Usage::default(),
            is_usage_due: false,
            reported: Some(wire::Account { grant: cell.id, ..wire::Account::default() }),
            cell,
            open_permits: Vec::new(),
            lent: 0,
            returned: 0,
            unmetered: 0,
            recalled: false,
            is_throttled: false,
            used_at: now,
            slice_size: FIRST_SLICE,
            last_loan: None,
            forecast: Forecast::default(),
            need: 0,
            want: 0,
        }
    }

    pub(super) fn add_permit(&mut self, permit: Arc<PermitState>, now: Instant) {
        self.usage.add_permit(Arc::clone(&permit));
        if self.open_permits.is_empty() {
            self.forecast.note_call(now.since(std::mem::replace(&mut self.used_at, now)));
        }
        if permit.ended_without_stop() {
            permit.opening().into_iter().for_each(|tokens| self.forecast.note_prompt(tokens));
        } else {
            self.open_permits.push(OpenPermit {
                permit,
                ended: false,
                cut_by: [u64::MAX; 4],
                is_forecast: false,
                reserved_at: now,
                reservation_timeout: FIRST_RESERVATION_TIMEOUT,
            });
        }
    }

    /// Counts what a permit spent on `cell`, which has ended and is not this account's.
    pub(super) fn add_superseded_permit(&mut self, cell: &Cell, permit: Arc<PermitState>) {
        self.unmetered = self.unmetered.saturating_add(cell.balance.reset(true).1);
        self.usage.add_permit(permit);
    }

    /// A revived grant has a new cell, and the permits on its old one have ended.
    pub(super) fn move_to(&mut self, cell: &Arc<Cell>) {
        self.return_all(true);
        self.open_permits.clear();
        self.cell = Arc::clone(cell);
    }

    /// Whether it has a slice, or a permit that may need one.
    pub(super) fn is_metering(&self) -> bool {
        let balance = &self.cell.balance;
        balance.is_metered() && !(self.open_permits.is_empty() && balance.is_empty())
    }

    /// As of the last [`serve`](Self::serve). For all else that can happen, a permit raises a flag.
    pub(super) fn next_visit(&self) -> NextVisit {
        let is_unsettled = |OpenPermit { permit, ended, .. }: &OpenPermit| {
            *ended || permit.refill.wanted() > 0 || permit.refill.reserved() > 0
        };
        if self.recalled || self.need > 0 || self.open_permits.iter().any(is_unsettled) {
            NextVisit::NextPass
        } else if self.open_permits.is_empty() && self.is_metering() {
            NextVisit::At(self.used_at + self.forecast.patience())
        } else {
            NextVisit::InTurn
        }
    }

    /// Whether there is nothing left to watch or to report.
    pub(super) fn is_dormant(&self) -> bool {
        self.open_permits.is_empty()
            && self.usage.is_settled()
            && self.cell.balance.is_empty()
            && self.reported == Some(self.totals())
    }

    /// Gives back everything, reservations too, and sets whether a budget applies.
    pub(super) fn return_all(&mut self, metered: bool) {
        let (left, unmetered) = self.cell.balance.reset(metered);
        let reserved: u64 = self.open_permits.iter().map(|open| open.permit.refill.reclaim()).sum();
        self.returned += left + reserved;
        self.unmetered = self.unmetered.saturating_add(unmetered);
        (self.need, self.want) = (0, 0);
    }

    /// Drops the slice and the counts, for a control plane that has no record of them.
    pub(super) fn count_from_zero(&mut self) {
        self.return_all(self.cell.balance.is_metered());
        self.usage.count_from_zero((self.lent - self.returned).saturating_add(self.unmetered));
        (self.lent, self.returned, self.unmetered) = (0, 0, 0);
        (self.last_loan, self.reported) = (None, None);
        self.gather_usage();
    }

    pub(super) fn report_again(&mut self) {
        self.reported = None;
    }

    pub(super) fn request_usage(&mut self) {
        self.is_usage_due = true;
    }

    pub(super) fn gather_usage_if_due(&mut self) {
        if self.is_usage_due {
            self.gather_usage();
        }
    }

    /// Returns whether any waiter got its answer.
    pub(super) fn apply(
        &mut self,
        slice: &Slice,
        counters: &Counters,
        now: Instant,
    ) -> Result<bool, LinkError> {
        let loan = slice.lent.checked_sub(self.lent);
        let loan = loan.filter(|loan| loan.saturating_add(self.unspent()) <= MAX_TOKENS);
        let mut loan = loan.ok_or(LinkError::Protocol("an impossible loan"))?;
        let is_plain_loan = loan > 0 && slice.recall == Recall::None && slice.available.is_none();
        if loan > 0 {
            self.resize(now);
            (self.recalled, self.used_at) = (false, now);
        }
        self.lent = slice.lent;
        let metered = self.cell.balance.is_metered();
        if slice.recall == Recall::All || !metered {
            self.returned += std::mem::take(&mut loan);
            self.return_all(metered);
        }
        self.recalled |= slice.recall == Recall::Idle;
        self.is_throttled |= slice.throttled;
        if slice.recall != Recall::None {
            self.forecast.cancel();
        }

        let mut answered = self.serve(loan, now);
        if let Some(available) = slice.available {
            for OpenPermit { permit, .. } in &self.open_permits {
                if permit.refill.is_unmet() && permit.refill.wanted() > available {
                    if !permit.is_exhausted() {
                        counters.count_refusal(Reason::Exhausted);
                    }
                    permit.exhaust(slice.resets_at);
                    answered = true;
                }
            }
        }
        match &mut self.reported {
            // The control plane knows what it lent, and has forgotten the request for more.
            Some(known) if is_plain_loan => {
                (known.lent, known.need, known.want) = (self.lent, 0, 0)
            }
            _ => self.report_again(),
        }
        Ok(answered)
    }

    /// Serves waiters in order from `pool` and the balance, and decides what to return and what to
    /// ask for. Returns whether any waiter got its answer.
    pub(super) fn serve(&mut self, mut pool: u64, now: Instant) -> bool {
        pool += self.collect_reservations(now);
        if !self.cell.balance.is_metered() {
            self.return_all(false);
            self.cell.low_level.set(0);
            // Left over from a budget that has since been lifted.
            let waiters = self.open_permits.iter().filter(|open| open.permit.refill.is_unmet());
            return waiters.map(|open| open.permit.refill.withdraw()).count() > 0;
        }
        let mut queue: Vec<&mut OpenPermit> = (self.open_permits.iter_mut())
            .filter(|open| open.permit.refill.is_unmet() && !open.permit.is_exhausted())
            .collect();
        // Cached, since a permit may change its own time while this sorts.
        queue.sort_by_cached_key(|open| open.permit.refill.since_ns());
        let idle = now.since(self.used_at) >= self.forecast.patience();
        if !queue.is_empty() || self.recalled || idle {
            pool += self.cell.balance.reset(true).0;
        }

        let (mut answered, mut need, mut queued) = (false, 0, 0_u64);
        for open in queue {
            let refill = &open.permit.refill;
            pool += refill.reclaim();
            let wanted = refill.wanted();
            if need == 0 && wanted <= pool {
                pool -= wanted;
                refill.set_throttled(false);
                refill.reserve(wanted);
                (open.reserved_at, answered) = (now, true);
            } else {
                need = if need == 0 { wanted } else { need };
                queued = queued.saturating_add(wanted);
                answered |= refill.set_throttled(self.is_throttled);
            }
        }
        self.is_throttled &= need > 0;
        // Keeping part of what a waiter needs could deadlock with another gate doing the same.
        if need > 0 || self.recalled || idle {
            self.returned += pool;
        } else if pool > 0 {
            self.cell.balance.deposit(pool);
        }

        self.ask(need, queued, idle);
        answered
    }

    /// The totals, if a report of them is due. Mere spending waits for `request_usage`.
    pub(super) fn report(&mut self) -> Option<wire::Account> {
        let (totals, with_usage) = (self.totals(), std::mem::take(&mut self.is_usage_due));
        let without_usage = |s: &wire::Account| (s.lent, s.returned, s.need, s.want > 0);
        let due = match &self.reported {
            Some(last) if with_usage || self.recalled => *last != totals || self.usage.has_news(),
            Some(last) => without_usage(last) != without_usage(&totals),
            None => true,
        };
        self.recalled &= totals.lent > totals.returned + totals.spent;
        due.then(|| {
            self.reported = Some(totals.clone());
            self.gather_usage();
            wire::Account { models: self.usage.report(), ..totals }
        })
    }

    fn gather_usage(&mut self) {
        self.unmetered = self.unmetered.saturating_add(self.usage.gather());
    }

    /// Decides what to ask for. `need` is the first waiter's, and `queued` that of them all.
    fn ask(&mut self, need: u64, queued: u64, is_idle: bool) {
        let is_waiting = |open: &OpenPermit| open.permit.refill.wanted() > 0;
        // One prompt at a time: the next is borrowed only once this one is spent.
        let expects_a_prompt = !is_idle && !self.open_permits.iter().any(is_waiting);
        let prompt = if expects_a_prompt { self.forecast.next_prompt().min(MAX_TOKENS) } else { 0 };
        let is_working = prompt > 0 || self.open_permits.iter().any(|open| !open.ended);
        let (may_ask, remaining) = (is_working && !self.recalled, self.cell.balance.remaining());
        let low_level = prompt + self.slice_size / 2 + 1;
        let running_low = may_ask && remaining < low_level;
        self.cell.low_level.set(if may_ask && !running_low { low_level } else { 0 });
        let want = queued.saturating_add(prompt.saturating_sub(remaining) + self.slice_size);
        (self.need, self.want) = (need, if need > 0 || running_low { want } else { 0 });
    }

    /// Forgets closed permits, and takes back reservations that nobody is going to spend.
    fn collect_reservations(&mut self, now: Instant) -> u64 {
        if !self.open_permits.is_empty() {
            self.used_at = now;
        }
        let mut collected = 0;
        self.open_permits.retain_mut(|open| {
            let (refill, closed) = (&open.permit.refill, open.permit.is_closed());
            if let Some(tokens) = open.permit.opening().filter(|_| !open.is_forecast) {
                open.is_forecast = true;
                self.forecast.note_prompt(tokens);
            }
            // A permit that made no check before its expiry was extended lives on.
            open.ended = open.ended
                && self.cell.refusal(open.permit.ticket.generation).is_some_and(Reason::is_final);
            if refill.reserved() > 0 {
                if self.recalled && now.since(open.reserved_at) >= open.reservation_timeout {
                    open.reservation_timeout = open.reservation_timeout.saturating_mul(2);
                    refill.withdraw();
                }
                if closed || open.ended || refill.wanted() == 0 {
                    collected += refill.reclaim();
                }
            }
            if open.ended {
                refill.withdraw();
            }
            !closed
        });
        collected
    }

    /// Fits the next slice to the rate at which the last was spent, less the prompt that is borrowed apart.
    fn resize(&mut self, now: Instant) {
        let spent = self.totals().spent;
        if let Some((then, spent_then)) = self.last_loan.replace((now, spent)) {
            let elapsed_ns = now.since(then).as_nanos().max(1);
            let tokens =
                spent.saturating_sub(spent_then).saturating_sub(self.forecast.take_foreseen());
            let fit = u128::from(tokens) * SLICE_LIFE.as_nanos() / elapsed_ns;
            // One burst says little about the rate, so growth is limited.
            let most = self.slice_size.saturating_mul(8).min(MAX_TOKENS);
            self.slice_size = u64::try_from(fit).unwrap_or(most).clamp(MIN_SLICE, most);
        }
    }

    fn unspent(&self) -> u64 {
        let reserved: u64 =
            self.open_permits.iter().map(|open| open.permit.refill.reserved()).sum();
        reserved + self.cell.balance.remaining()
    }

    fn totals(&self) -> wire::Account {
        wire::Account {
            grant: self.cell.id,
            lent: self.lent,
            returned: self.returned,
            spent: self.lent - self.returned - self.unspent(),
            unmetered: self.unmetered,
            need: self.need,
            want: self.want,
            models: Vec::new(),
        }
    }
}
