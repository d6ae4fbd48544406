//! The check itself: the one place where a verdict is decided.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use gate_protocol::Instant;

use super::batch::VersionStamp;
use super::cell::CellState;
use super::lease::Lease;
use super::{Cell, Restrictions};
use crate::sync::AtomicU64;
use crate::verdict::{Reason, Verdict};

const FLEET_PAUSED: u64 = 1;
const CLOSED: u64 = 1 << 1;
const FAILED: u64 = 1 << 2;
const FLEET_STOPPING: u64 = 1 << 3;
const MODELS_PAUSED: u64 = 1 << 4;
const OBSERVING: u64 = 1 << 5;
const EPOCH: u64 = 1 << 6;

/// The atomics that apply to every permit of a gate.
///
/// A plain walk could allow a tree that was restricted throughout: load the child; the child is
/// revoked; its paused parent is resumed; load the parent. So the epoch moves before each loosening
/// store, and a walk during which it moved is repeated.
#[derive(Debug)]
pub(crate) struct GateAtomics {
    /// The epoch above six switches. Any thread may close the gate, hence read-modify-writes.
    mode: AtomicU64,
    pub(crate) lease: Lease,
    pub(super) stamp: VersionStamp,
}

impl GateAtomics {
    pub(crate) fn new() -> Self {
        Self { mode: AtomicU64::new(0), lease: Lease::none(), stamp: VersionStamp::fresh() }
    }

    /// Runs `walk` against one view of the gate-wide atomics, again if a loosening overlapped it.
    /// Lock-free: it repeats only because the link made progress.
    #[inline]
    pub(crate) fn view<T>(&self, now: Instant, mut walk: impl FnMut(GateView) -> T) -> T {
        loop {
            // Acquire: with a new epoch come all the restrictions stored before it.
            let mode = self.mode.load(Acquire);
            let outcome = walk(GateView { mode, leased: now < self.lease.until() });
            // Relaxed: the walk's Acquire loads keep this load behind them.
            if self.mode.load(Relaxed) == mode {
                return outcome;
            }
        }
    }

    /// Stores a cell's committed state, which may lift restrictions. A hold stays as it is.
    pub(crate) fn set(&self, cell: &Cell, generation: u32, restrictions: Restrictions) {
        let before = cell.state().restrictions();
        let holds = before.without(before.without(Restrictions::HOLDS));
        self.store(cell, generation, restrictions | holds);
    }

    /// Begins or ends one of the holds that come ahead of a commit.
    pub(crate) fn set_hold(&self, cell: &Cell, hold: Restrictions, is_on: bool) {
        let (generation, before) = (cell.state().generation(), cell.state().restrictions());
        if before.intersects(hold) != is_on {
            self.store(cell, generation, if is_on { before | hold } else { before.without(hold) });
        }
    }

    /// Marks many cells overdue under one new stamp. Returns whether there were any.
    pub(crate) fn hold_overdue<'a>(&self, cells: impl Iterator<Item = &'a Cell>) -> bool {
        let mut any = false;
        for cell in cells {
            let state = cell.state();
            let restrictions = state.restrictions() | Restrictions::OVERDUE;
            cell.store(state.with(state.generation(), restrictions));
            any = true;
        }
        if any {
            self.stamp.renew();
        }
        any
    }

    fn store(&self, cell: &Cell, generation: u32, restrictions: Restrictions) {
        let (before, after) = (cell.state(), cell.state().with(generation, restrictions));
        if before.restrictions().without(restrictions) != Restrictions::NONE {
            self.move_epoch();
        }
        cell.store(after);
        if before != after {
            self.stamp.renew();
        }
    }

    /// Call before each loosening store.
    pub(super) fn move_epoch(&self) {
        // Release: pairs with the first load in `view`.
        self.mode.fetch_add(EPOCH, Release);
    }

    /// Adds restrictions, and lifts none.
    pub(crate) fn restrict(&self, cell: &Cell, generation: u32, restrictions: Restrictions) {
        self.set(cell, generation, cell.state().restrictions() | restrictions);
    }

    /// Call once the cell has lost a model. Its permits then hold, until each is tested again.
    pub(crate) fn note_narrowing(&self, cell: &Cell) {
        cell.store(cell.state().narrowed());
        self.stamp.renew();
    }

    pub(crate) fn observes(&self) -> bool {
        self.is_on(OBSERVING)
    }

    /// It is switched on only before the gate has any permit.
    pub(crate) fn set_observing(&self, observes: bool) {
        self.set_switch(OBSERVING, observes);
    }

    pub(crate) fn fleet_paused(&self) -> bool {
        self.is_on(FLEET_PAUSED)
    }

    pub(crate) fn set_fleet_paused(&self, paused: bool) {
        self.set_switch(FLEET_PAUSED, paused);
    }

    pub(crate) fn set_fleet_stopping(&self, stopping: bool) {
        self.set_switch(FLEET_STOPPING, stopping);
    }

    pub(super) fn set_models_paused(&self, any: bool) {
        self.set_switch(MODELS_PAUSED, any);
    }

    fn is_on(&self, switch: u64) -> bool {
        // Relaxed: only the link writes the switches. Another thread asks only whether the gate
        // observes, and every check reads that again.
        self.mode.load(Relaxed) & switch != 0
    }

    fn set_switch(&self, switch: u64, on: bool) {
        // Release, as in `store`. To loosen, one addition clears the switch and moves the epoch.
        match (self.is_on(switch), on) {
            (false, true) => self.mode.fetch_or(switch, Release),
            (true, false) => self.mode.fetch_add(EPOCH - switch, Release),
            _ => return,
        };
    }

    /// Denies everything from now on, as `closed`.
    pub(crate) fn close(&self) {
        // Release, like every write to this word, though the bit itself is all that it publishes.
        self.mode.fetch_or(CLOSED, Release);
    }

    /// Denies everything from now on, as `internal`.
    pub(crate) fn fail(&self) {
        // Release, as in `close`.
        self.mode.fetch_or(FAILED, Release);
    }

    pub(crate) fn shutdown_reason(&self) -> Option<Reason> {
        // Relaxed: the bits are the whole message.
        GateView { mode: self.mode.load(Relaxed), leased: false }.shutdown_reason()
    }
}

/// The gate-wide atomics at the start of one walk.
#[derive(Clone, Copy, Debug)]
pub(crate) struct GateView {
    mode: u64,
    leased: bool,
}

impl GateView {
    /// Whether nothing gate-wide stands in the way.
    #[inline]
    pub(crate) fn is_clear(self) -> bool {
        self.leased && self.mode.is_multiple_of(EPOCH)
    }

    /// Whether the gate only counts what it would refuse.
    #[inline]
    pub(crate) fn observes(self) -> bool {
        self.mode & OBSERVING != 0
    }

    /// Why the gate refuses every key, whatever its grant.
    pub(crate) fn gate_refusal(self) -> Option<Reason> {
        self.shutdown_reason().or((!self.leased).then_some(Reason::Stale))
    }

    /// Whether a permit's models must be looked at.
    pub(super) fn has_paused_models(self) -> bool {
        self.mode & MODELS_PAUSED != 0
    }

    fn fleet_hold(self) -> Option<Reason> {
        if self.mode & FLEET_PAUSED != 0 {
            Some(Reason::Paused)
        } else {
            (self.mode & FLEET_STOPPING != 0).then_some(Reason::Stopping)
        }
    }

    fn shutdown_reason(self) -> Option<Reason> {
        if self.mode & FAILED != 0 {
            Some(Reason::Internal)
        } else {
            (self.mode & CLOSED != 0).then_some(Reason::Closed)
        }
    }
}

/// One permit's own atomics.
#[derive(Debug)]
pub(crate) struct PermitAtomics {
    /// The state that its cell must have, or the reason why it ended. Every access is Relaxed,
    /// since the word publishes nothing but itself.
    word: AtomicU64,
    pub(super) stamp: VersionStamp,
}

/// No cell's state has this bit, so an ended permit never matches one.
const ENDED: u64 = 1 << 31;

impl PermitAtomics {
    /// `narrowings` are those of its cell, from before its model was tested.
    pub(crate) fn new(generation: u32, narrowings: u32) -> Self {
        let word = CellState::new(generation, Restrictions::NONE).0 | u64::from(narrowings);
        let word = AtomicU64::new(word);
        Self { word, stamp: VersionStamp::blank() }
    }

    /// One walk. `check_slow` is the slow path, for anything but a plain `Allow`.
    #[inline]
    pub(crate) fn check(
        &self,
        view: GateView,
        cell: Option<&Cell>,
        check_slow: impl Fn(GateView) -> Verdict,
    ) -> Verdict {
        if view.is_clear() && cell.is_some_and(|cell| self.is_unrestricted(cell)) {
            Verdict::Allow
        } else {
            check_slow(view)
        }
    }

    /// The common case, as one load per level.
    #[inline]
    fn is_unrestricted(&self, cell: &Cell) -> bool {
        cell.state().0 == self.word.load(Relaxed)
            && cell.ancestors().skip(1).all(|up| up.state().restrictions() == Restrictions::NONE)
    }

    /// Why it may not go on. `cell` is absent while the gate is behind the permit's ticket.
    ///
    /// A final reason comes before `stale`: an outage must not make an ended request look alive.
    pub(crate) fn refusal(&self, view: GateView, cell: Option<&Cell>) -> Option<Reason> {
        let own = cell.map_or(Some(Reason::Syncing), |cell| cell.refusal(self.generation()));
        let for_good = self.ended().or(own.filter(|own| own.is_final()));
        for_good.or(view.gate_refusal()).or(own).or(view.fleet_hold())
    }

    /// A final reason ends the permit.
    pub(crate) fn verdict(&self, refusal: Option<Reason>) -> Verdict {
        match refusal {
            Some(reason) if reason.is_final() => self.end(reason),
            refusal => refusal.map_or(Verdict::Allow, Verdict::from),
        }
    }

    /// Ends the permit for good. The first reason sticks.
    pub(crate) fn end(&self, reason: Reason) -> Verdict {
        let end = |word| (word & ENDED == 0).then_some(word | ENDED | u64::from(reason.code()));
        let outcome = self.word.fetch_update(Relaxed, Relaxed, end);
        self.stamp.void();
        match outcome {
            Ok(_) => Verdict::Deny(reason),
            Err(_) => Verdict::Deny(self.ended().unwrap_or(Reason::Internal)),
        }
    }

    fn ended(&self) -> Option<Reason> {
        let word = self.word.load(Relaxed);
        (word & ENDED != 0)
            .then(|| Reason::from_code(word.to_le_bytes()[0]).unwrap_or(Reason::Internal))
    }

    fn generation(&self) -> u32 {
        CellState(self.word.load(Relaxed)).generation()
    }
}
