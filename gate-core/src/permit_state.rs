//! The part of a permit that the link's thread can see, and which outlives the engine's handle.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, fence};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crate::ticket::Ticket;
use crate::token_path::{Cell, RefillRequest};
use crate::verdict::Reason::{self, Completed, Expired, Revoked};
use crate::verdict::Verdict;

/// That of the year 9999, after which a time cannot be written.
const LAST_SECOND: u64 = 253_402_300_799;

/// In place of a cell's narrowings, which never have this value.
const OUT_OF_SCOPE: u32 = u32::MAX;

/// The cell that a ticket names, or why the ticket was refused.
pub(crate) type Binding = Result<Arc<Cell>, Reason>;

#[derive(Debug)]
pub(crate) struct PermitState {
    pub(crate) ticket: Ticket,
    /// Set at admission, or by the link once it reaches the ticket's revision.
    pub(crate) binding: OnceLock<Binding>,
    /// What its usage counts under. For a ticket from ahead of this gate, it is yet to be tested.
    model: OnceLock<String>,
    may_run_any_model: AtomicBool,
    /// The narrowings of its cell under which its model was last found to be covered.
    covered_at: AtomicU32,
    /// What an observer would have refused it for: a bit for each place in [`Reason::ALL`].
    objections: AtomicU32,
    /// Other names under which that model can be paused.
    pub(crate) aliases: OnceLock<Box<[String]>>,
    pub(crate) request_id: OnceLock<String>,
    pub(crate) refill: RefillRequest,
    /// How many of the next tokens charged are a prompt.
    prompt_left: AtomicU64,
    /// The first charge, or the whole prompt that it began.
    opening: AtomicU64,
    /// What has been charged.
    prompt: AtomicU64,
    output: AtomicU64,
    /// The part of that which an observer let through while it was behind the ticket.
    unbound: AtomicU64,
    /// Whether it has been charged, or its ticket taken for another process to charge.
    counted: AtomicBool,
    /// 0, or else one more than the second at which the budget that refused it resets, if it does.
    exhausted: AtomicU64,
    closed: AtomicBool,
    saw_stop: AtomicBool,
    dropped: AtomicBool,
}

impl PermitState {
    pub(crate) fn new(ticket: Ticket, model: Option<&str>) -> Self {
        Self {
            ticket,
            binding: OnceLock::new(),
            covered_at: AtomicU32::new(0),
            objections: AtomicU32::new(0),
            model: model.map_or_else(OnceLock::new, |model| model.to_owned().into()),
            may_run_any_model: AtomicBool::new(false),
            aliases: OnceLock::new(),
            request_id: OnceLock::new(),
            refill: RefillRequest::new(),
            prompt_left: AtomicU64::new(0),
            opening: AtomicU64::new(0),
            prompt: AtomicU64::new(0),
            output: AtomicU64::new(0),
            unbound: AtomicU64::new(0),
            counted: AtomicBool::new(false),
            exhausted: AtomicU64::new(0),
            closed: AtomicBool::new(false),
            saw_stop: AtomicBool::new(false),
            dropped: AtomicBool::new(false),
        }
    }

    /// Returns the narrowings of its cell, if that covers its model.
    pub(crate) fn bind(&self, binding: Binding) -> Option<u32> {
        let covered_at = binding.as_ref().ok().and_then(|cell| {
            let narrowings = cell.state().narrowings();
            self.model().is_none_or(|model| cell.covers(model)).then_some(narrowings)
        });
        // Relaxed: the binding publishes it, and nothing reads it without one.
        self.covered_at.store(covered_at.unwrap_or(OUT_OF_SCOPE), Relaxed);
        _ = self.binding.set(binding);
        covered_at
    }

    /// Tests its model again if the cell has lost any, and returns whether that has ended it.
    /// One that could be running any model is ended. Only the link calls this.
    pub(crate) fn is_cut_by_narrowing(&self, cell: &Cell) -> bool {
        // Relaxed, here and below: the word is the whole message, and a check that reads an old
        // one holds.
        let (before, narrowings) = (self.covered_at.load(Relaxed), cell.state().narrowings());
        if before == narrowings || before == OUT_OF_SCOPE {
            return false;
        }
        // SeqCst: with the fence in `Permit::set_model`, either this sees the model or that sees
        // the new list.
        fence(SeqCst);
        let is_covered = !self.may_run_any_model.load(Relaxed)
            && self.model().is_none_or(|model| cell.covers(model));
        let after = if is_covered { narrowings } else { OUT_OF_SCOPE };
        self.covered_at.compare_exchange(before, after, Relaxed, Relaxed).is_ok() && !is_covered
    }

    pub(crate) fn leave_scope(&self) {
        self.covered_at.store(OUT_OF_SCOPE, Relaxed);
    }

    pub(crate) fn scope_refusal(&self, cell: &Cell) -> Option<Reason> {
        match self.covered_at.load(Relaxed) {
            OUT_OF_SCOPE => Some(Reason::OutOfScope),
            tested => (tested != cell.state().narrowings()).then_some(Reason::Stopping),
        }
    }

    pub(crate) fn note_objection(&self, reason: Reason) {
        let bit = Reason::ALL.iter().position(|it| *it == reason).map_or(0, |place| 1 << place);
        // Relaxed, here and below: as in `count_charge`. Only the first for a reason writes.
        if self.objections.load(Relaxed) & bit == 0 {
            self.objections.fetch_or(bit, Relaxed);
        }
    }

    /// Those that are not yet in `counted`, to which they are added.
    pub(crate) fn objections_since(
        &self,
        counted: &mut u32,
    ) -> impl Iterator<Item = Reason> + use<> {
        let all = self.objections.load(Relaxed);
        let new = all & !std::mem::replace(counted, all);
        (0..).zip(Reason::ALL).filter(move |(place, _)| new & 1 << place != 0).map(|(_, it)| *it)
    }

    pub(crate) fn model(&self) -> Option<&str> {
        self.model.get().map(String::as_str)
    }

    pub(crate) fn add_model(&self, model: &str) {
        if self.model.get_or_init(|| model.to_owned()) != model {
            self.run_any_model();
        }
    }

    pub(crate) fn run_any_model(&self) {
        // Relaxed, here and below: the engine names a model before it checks for its output.
        self.may_run_any_model.store(true, Relaxed);
    }

    /// Every name of the model that it runs. An empty one could be any.
    pub(crate) fn model_names(&self) -> impl Iterator<Item = &str> {
        let aliases = self.aliases.get().into_iter().flatten().map(String::as_str);
        self.model()
            .into_iter()
            .chain(aliases)
            .chain(self.may_run_any_model.load(Relaxed).then_some(""))
    }

    #[inline]
    pub(crate) fn count_charge(&self, tokens: u64) {
        // Relaxed, for all these counts: each publishes only itself. A late reading is made up by
        // the next, and the last is behind `mark_dropped`.
        let take = |left: u64| (left > 0).then(|| left.saturating_sub(tokens));
        let left = self.prompt_left.fetch_update(Relaxed, Relaxed, take).unwrap_or(0);
        if self.opening.load(Relaxed) == 0 {
            self.opening.store(tokens.max(left), Relaxed);
        }
        let prompt = left.min(tokens);
        if prompt > 0 {
            self.prompt.fetch_add(prompt, Relaxed);
        }
        self.output.fetch_add(tokens - prompt, Relaxed);
        self.mark_counted();
    }

    pub(crate) fn count_unbound_charge(&self, tokens: u64) {
        // Relaxed, here and below: see `count_charge`.
        self.unbound.fetch_add(tokens, Relaxed);
        self.count_charge(tokens);
    }

    pub(crate) fn has_unbound_charge(&self) -> bool {
        self.unbound.load(Relaxed) > 0
    }

    pub(crate) fn take_unbound_charge(&self) -> u64 {
        if self.has_unbound_charge() { self.unbound.swap(0, Relaxed) } else { 0 }
    }

    pub(crate) fn set_prompt(&self, tokens: u64) {
        // Relaxed: see `count_charge`.
        self.prompt_left.store(tokens, Relaxed);
    }

    /// Prompt tokens and output tokens. Each count may wrap.
    pub(crate) fn charged(&self) -> [u64; 2] {
        // Relaxed: see `count_charge`.
        [self.prompt.load(Relaxed), self.output.load(Relaxed)]
    }

    /// What the request needed to begin, once it has been charged.
    pub(crate) fn opening(&self) -> Option<u64> {
        // Relaxed: see `count_charge`.
        Some(self.opening.load(Relaxed)).filter(|tokens| *tokens > 0)
    }

    pub(crate) fn mark_dropped(&self) {
        // Release: the link's last reading of these counts and of the balance must have every spend.
        self.dropped.store(true, Release);
    }

    pub(crate) fn is_dropped(&self) -> bool {
        // Acquire: pairs with `mark_dropped`.
        self.dropped.load(Acquire)
    }

    #[inline]
    pub(crate) fn mark_counted(&self) {
        // Relaxed, here and below: whatever carries the output to its reader orders the two, and
        // a stale reading refuses. Only the first charge writes.
        if !self.is_counted() {
            self.counted.store(true, Relaxed);
        }
    }

    #[inline]
    pub(crate) fn is_counted(&self) -> bool {
        self.counted.load(Relaxed)
    }

    /// `resets_at` is as in a slice.
    pub(crate) fn exhaust(&self, resets_at: u64) {
        // Relaxed, here and below: the word is the whole message.
        self.exhausted.store(resets_at.saturating_add(1), Relaxed);
    }

    #[inline]
    pub(crate) fn is_exhausted(&self) -> bool {
        self.exhausted.load(Relaxed) != 0
    }

    pub(crate) fn resets_at(&self) -> Option<SystemTime> {
        let second = self.exhausted.load(Relaxed).saturating_sub(1);
        (1..=LAST_SECOND).contains(&second).then(|| UNIX_EPOCH + Duration::from_secs(second))
    }

    pub(crate) fn mark_closed(&self, last_verdict: Verdict) {
        let saw_stop = matches!(last_verdict, Verdict::Deny(Revoked | Completed | Expired));
        // Relaxed: published by the store below, and read only behind it.
        self.saw_stop.store(saw_stop, Relaxed);
        // Release: the link's last reading of the balance must include this permit's spends.
        self.closed.store(true, Release);
    }

    pub(crate) fn is_closed(&self) -> bool {
        // Acquire: pairs with `mark_closed`.
        self.closed.load(Acquire)
    }

    /// Whether no stop can have cut it. A quick engine closes a permit before the link has
    /// counted the stop that ended it.
    pub(crate) fn ended_without_stop(&self) -> bool {
        // Relaxed: see `mark_closed`.
        self.is_closed() && !self.saw_stop.load(Relaxed)
    }
}
