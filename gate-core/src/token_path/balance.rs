//! The tokens that a gate may spend without asking.
//!
//! A token is in exactly one word at a time, and leaves it by an atomic read-modify-write, so it is
//! spent or taken back but never both. That is also why every access here is Relaxed: no word
//! publishes anything but its own value, and a late read only delays a refill.

use std::sync::atomic::Ordering::Relaxed;

use crate::sync::AtomicU64;
use crate::verdict::Reason;

/// Set while no budget applies. The other bits then count up what was spent.
const UNMETERED: u64 = 1 << 63;

/// A grant's slice of its budget, shared by its permits at this gate.
///
/// The mode is in the same word as the count, so that no spend can straddle a change of mode.
#[derive(Debug)]
pub(crate) struct Balance(AtomicU64);

impl Balance {
    /// Metered, with nothing to spend.
    pub(crate) fn empty() -> Self {
        Self(AtomicU64::new(0))
    }

    /// Charges all of `tokens`, or nothing.
    #[inline]
    pub(crate) fn charge(&self, tokens: u64) -> bool {
        let charged = |word: u64| match word & UNMETERED {
            0 => word.checked_sub(tokens),
            _ => Some(word.saturating_add(tokens)),
        };
        self.0.fetch_update(Relaxed, Relaxed, charged).is_ok()
    }

    #[inline]
    pub(crate) fn is_metered(&self) -> bool {
        self.0.load(Relaxed) & UNMETERED == 0
    }

    /// Whether it holds neither a slice nor uncollected usage.
    pub(crate) fn is_empty(&self) -> bool {
        self.0.load(Relaxed) & !UNMETERED == 0
    }

    /// What is left of the slice.
    #[inline]
    pub(crate) fn remaining(&self) -> u64 {
        Some(self.0.load(Relaxed)).filter(|word| word & UNMETERED == 0).unwrap_or(0)
    }

    /// Adds to the slice of a metered balance.
    pub(crate) fn deposit(&self, tokens: u64) {
        self.0.fetch_add(tokens, Relaxed);
    }

    /// Changes from the other mode to this one, unless the word holds something.
    pub(crate) fn switch_if_empty(&self, metered: bool) -> bool {
        let (from, to) = if metered { (UNMETERED, 0) } else { (0, UNMETERED) };
        self.0.compare_exchange(from, to, Relaxed, Relaxed).is_ok()
    }

    /// Empties the word and sets its mode. Returns what was left of the slice, and what had been
    /// spent unmetered.
    pub(crate) fn reset(&self, metered: bool) -> (u64, u64) {
        let word = self.0.swap(if metered { 0 } else { UNMETERED }, Relaxed);
        if word & UNMETERED == 0 { (word, 0) } else { (0, word & !UNMETERED) }
    }
}

/// One permit's place in the queue for a refill.
///
/// The link answers by reserving the whole amount here, out of other permits' reach, so that
/// small spends cannot starve a large one.
#[derive(Debug)]
pub(crate) struct RefillRequest {
    /// Written by the permit, and cleared by the link when a reservation lapses.
    wanted: AtomicU64,
    /// When the wait began, which orders the queue.
    since_ns: AtomicU64,
    reserved: Balance,
    /// Whether the link has heard that a rate is what it waits for.
    is_throttled: AtomicU64,
}

impl RefillRequest {
    pub(crate) fn new() -> Self {
        let [wanted, since_ns, is_throttled] = [0; 3].map(AtomicU64::new);
        Self { wanted, since_ns, reserved: Balance::empty(), is_throttled }
    }

    /// Charges `tokens` to the reservation or to `balance`; failing both, joins the queue.
    #[inline]
    pub(crate) fn spend(&self, balance: &Balance, tokens: u64, now_ns: u64) -> bool {
        let waiting = self.wanted() != 0;
        if (waiting && self.reserved.charge(tokens)) || balance.charge(tokens) {
            if waiting {
                self.withdraw();
            }
            return true;
        }
        if !waiting {
            self.since_ns.store(now_ns, Relaxed);
        }
        self.wanted.store(tokens, Relaxed);
        false
    }

    #[inline]
    pub(crate) fn wanted(&self) -> u64 {
        self.wanted.load(Relaxed)
    }

    pub(crate) fn since_ns(&self) -> u64 {
        self.since_ns.load(Relaxed)
    }

    /// Whether a held spend has yet to be answered.
    pub(crate) fn is_unmet(&self) -> bool {
        self.wanted() > self.reserved()
    }

    /// Why an unmet spend is held.
    pub(crate) fn reason(&self) -> Reason {
        if self.is_throttled.load(Relaxed) == 0 { Reason::Refilling } else { Reason::Throttled }
    }

    /// Returns whether that is news.
    pub(crate) fn set_throttled(&self, is_throttled: bool) -> bool {
        self.is_throttled.swap(is_throttled.into(), Relaxed) != u64::from(is_throttled)
    }

    pub(crate) fn reserved(&self) -> u64 {
        self.reserved.remaining()
    }

    pub(crate) fn reserve(&self, tokens: u64) {
        self.reserved.deposit(tokens);
    }

    /// Takes back whatever is still reserved.
    pub(crate) fn reclaim(&self) -> u64 {
        self.reserved.reset(true).0
    }

    /// Leaves the queue.
    #[inline]
    pub(crate) fn withdraw(&self) {
        self.wanted.store(0, Relaxed);
    }
}
