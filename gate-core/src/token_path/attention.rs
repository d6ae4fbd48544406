//! How a permit tells the link which budgeted grant to look at, with no lock and no system call.
//!
//! Only promptness rests on this: the link also visits every account in turn.

use std::ops::RangeInclusive;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::Balance;
use crate::sync::AtomicU64;

const WORDS: usize = 64;
/// A grant's flag is chosen by this many of its id's low bits, so a few grants may share one.
const FLAG_BITS: u32 = 12;

/// A flag for each grant that has run low, has a waiter, or has lost a permit.
#[derive(Debug)]
pub(crate) struct Attention([AtomicU64; WORDS]);

/// A grant's id, in an order that puts those with the same flag together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct FlagKey(u64);

impl FlagKey {
    pub(crate) fn of(grant: u64) -> Self {
        Self(grant.rotate_right(FLAG_BITS))
    }

    pub(crate) fn grant(self) -> u64 {
        self.0.rotate_left(FLAG_BITS)
    }
}

impl Attention {
    pub(crate) fn new() -> Self {
        Self(std::array::from_fn(|_| AtomicU64::new(0)))
    }

    #[cold]
    pub(crate) fn raise(&self, grant: u64) {
        let flag = (grant % (1 << FLAG_BITS)) as usize;
        // Release: the link that takes this flag sees what it was raised for.
        self.0[flag / 64].fetch_or(1 << (flag % 64), Release);
    }

    /// Lowers each raised flag, and passes on the range of grants that share it.
    pub(crate) fn take(&self, mut visit: impl FnMut(RangeInclusive<FlagKey>)) {
        for (index, word) in (0_u64..).zip(&self.0) {
            // Relaxed: a flag that is missed now stays raised. Acquire: pairs with `raise`.
            let mut flags = if word.load(Relaxed) == 0 { 0 } else { word.swap(0, Acquire) };
            while flags != 0 {
                let first = FlagKey::of(index * 64 + u64::from(flags.trailing_zeros()));
                visit(first..=FlagKey(first.0 | u64::MAX >> FLAG_BITS));
                flags &= flags - 1;
            }
        }
    }
}

/// The balance below which a spend raises its grant's flag, once.
///
/// Relaxed throughout: a spend that misses a new level leaves it to the next, and one that wipes
/// out a new level raises the flag, so the link sets it again.
#[derive(Debug)]
pub(crate) struct LowLevel(AtomicU64);

impl LowLevel {
    pub(super) fn off() -> Self {
        Self(AtomicU64::new(0))
    }

    /// Zero turns it off.
    pub(crate) fn set(&self, tokens: u64) {
        self.0.store(tokens, Relaxed);
    }

    /// Turns itself off when it returns true.
    #[inline]
    pub(crate) fn is_crossed_by(&self, balance: &Balance) -> bool {
        let level = self.0.load(Relaxed);
        let is_crossed = level != 0 && balance.remaining() < level;
        if is_crossed {
            self.set(0);
        }
        is_crossed
    }
}
