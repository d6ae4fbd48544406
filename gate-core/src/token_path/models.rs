//! The models that are paused. While there is one, every check takes the slow path and looks here.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::atomic::Ordering::{Acquire, Release};

use gate_protocol::MAX_PAUSED_MODELS;

use super::{GateAtomics, GateView};
use crate::sync::AtomicU64;

/// An update's pauses are all stored before its resumes.
const SLOTS: usize = 2 * MAX_PAUSED_MODELS;
const _: () = assert!(SLOTS <= u64::BITS as usize);

/// The hashes of their names. A collision could only hold a request that need not be held.
///
/// Release and Acquire throughout: a check that sees a bit sees its slot, and one that sees a bit
/// cleared or a slot used again also sees the epoch that moved before it.
#[derive(Debug)]
pub(crate) struct PausedModels {
    /// A bit for each slot that is in use.
    used: AtomicU64,
    slots: [AtomicU64; SLOTS],
}

impl PausedModels {
    pub(crate) fn new() -> Self {
        Self { used: AtomicU64::new(0), slots: std::array::from_fn(|_| AtomicU64::new(0)) }
    }

    /// Whether a request that runs the model with these names is held. An empty name could be any.
    pub(crate) fn holds<'a>(
        &self,
        view: GateView,
        mut names: impl Iterator<Item = &'a str>,
    ) -> bool {
        view.has_paused_models() && names.any(|name| name.is_empty() || self.has(name))
    }

    pub(crate) fn has(&self, model: &str) -> bool {
        self.find(model).is_some()
    }

    /// Returns false if there is no room for it.
    pub(crate) fn pause(&self, atomics: &GateAtomics, model: &str) -> bool {
        let used = self.used.load(Acquire);
        let free = used.trailing_ones() as usize;
        let Some(slot) = self.slots.get(free) else { return false };
        slot.store(hash(model), Release);
        self.used.store(used | 1 << free, Release);
        atomics.set_models_paused(true);
        true
    }

    /// Resumes all but these. Returns whether there were any others.
    pub(crate) fn retain<'a>(
        &self,
        atomics: &GateAtomics,
        models: impl Iterator<Item = &'a str>,
    ) -> bool {
        let kept = models.filter_map(|model| self.find(model)).fold(0, |all, slot| all | 1 << slot);
        let has_others = kept != self.used.load(Acquire);
        if has_others {
            atomics.move_epoch();
            self.used.store(kept, Release);
            atomics.set_models_paused(kept != 0);
        }
        has_others
    }

    fn find(&self, model: &str) -> Option<usize> {
        let (used, hash) = (self.used.load(Acquire), hash(model));
        let highest = (u64::BITS - used.leading_zeros()) as usize;
        (0..highest).find(|&slot| used & 1 << slot != 0 && self.slots[slot].load(Acquire) == hash)
    }
}

fn hash(model: &str) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(model)
}
