//! Checks a whole step, without walking again the trees that nothing can have restricted.
//!
//! The gate's stamp changes after every restricting store, and a permit that a batch allows keeps
//! the stamp read before its walk. While the two are equal, that walk's answer stands.

use std::hint::black_box;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use gate_protocol::Instant;

use super::{GateAtomics, GateView, PermitAtomics};
use crate::sync::AtomicU64;
use crate::verdict::Verdict;

const VOID: u64 = 1;

/// No value is used twice in a process, so another gate's permit never matches. Each has just 32
/// bits set, so the AND of many permits' stamps equals the gate's only if every one of them does.
#[derive(Debug)]
pub(super) struct VersionStamp(AtomicU64);

impl VersionStamp {
    /// Matches no gate's.
    pub(super) fn blank() -> Self {
        Self(AtomicU64::new(0))
    }

    pub(super) fn fresh() -> Self {
        Self(AtomicU64::new(next_stamp()))
    }

    /// Call after a restricting store, and before anything vouches for it or loosens.
    pub(super) fn renew(&self) {
        // Release: a walk under the new stamp sees that restriction.
        self.0.store(next_stamp(), Release);
    }

    /// Makes an ended permit's stamp match nothing, for good.
    pub(super) fn void(&self) {
        // Release: the walk that this forces sees that the permit has ended. A swap, since loom
        // does not order a plain store against `adopt`.
        self.0.swap(VOID, Release);
    }

    /// A read-modify-write, so that it cannot undo a `void` on another thread.
    #[inline]
    fn adopt(&self, stamp: u64) {
        let adopt = |own| (own != stamp && own != VOID).then_some(stamp);
        // Release: a thread that trusts this walk also sees any epoch that spoiled it. Relaxed:
        // nothing is read on the strength of the old value.
        _ = self.0.fetch_update(Release, Relaxed, adopt);
    }

    #[inline]
    fn get(&self) -> u64 {
        // Acquire: pairs with each of the writes above.
        self.0.load(Acquire)
    }
}

impl GateAtomics {
    /// Writes each permit's verdict, and returns whether all are allowed. `check` decides for
    /// those without the current stamp, and must not allow another gate's permit.
    ///
    /// `CHUNK` permits are tested with one branch. The slices must be of one length.
    #[inline]
    pub(crate) fn check_batch<const CHUNK: usize, P>(
        &self,
        now: Instant,
        permits: &[P],
        verdicts: &mut [Verdict],
        atomics: impl Fn(&P) -> &PermitAtomics,
        check: impl Fn(&P, GateView) -> Verdict,
    ) -> bool {
        self.view(now, |view| {
            // Behind the lease, as any grant's state must be.
            let stamp = self.stamp.get();
            let check_each = |permits: &[P], verdicts: &mut [Verdict]| {
                let mut all_allowed = true;
                for (permit, verdict) in permits.iter().zip(verdicts) {
                    *verdict = check(permit, view);
                    all_allowed &= verdict.is_allowed();
                    // What an observer allows must not stand once it enforces.
                    if verdict.is_allowed() && !view.observes() {
                        atomics(permit).stamp.adopt(stamp);
                    }
                }
                all_allowed
            };
            if !view.is_clear() {
                return check_each(permits, verdicts);
            }
            let (chunks, last_permits) = permits.as_chunks::<CHUNK>();
            let (outputs, last_verdicts) = verdicts.as_chunks_mut::<CHUNK>();
            let mut all_allowed = check_each(last_permits, last_verdicts);
            // Opaque, so that it is copied in wide stores, and not one tag at a time.
            let allowed = black_box([Verdict::Allow; CHUNK]);
            for (chunk, output) in chunks.iter().zip(outputs) {
                if chunk.iter().fold(stamp, |all, permit| all & atomics(permit).stamp.get())
                    == stamp
                {
                    *output = allowed;
                } else {
                    all_allowed &= check_each(chunk, output);
                }
            }
            all_allowed
        })
    }
}

fn next_stamp() -> u64 {
    // Not the type that the models replace, which cannot be a static.
    use std::sync::atomic::AtomicU64;
    static NEXT: AtomicU64 = AtomicU64::new(u32::MAX as u64);
    // Relaxed: only uniqueness matters.
    let (Ok(stamp) | Err(stamp)) = NEXT.fetch_update(Relaxed, Relaxed, |it| Some(successor(it)));
    stamp
}

/// The next number with as many bits set. There are more than 10^18 stamps.
fn successor(bits: u64) -> u64 {
    let carried = bits + (1 << bits.trailing_zeros());
    carried | (bits ^ carried) >> (bits.trailing_zeros() + 2)
}

#[test]
fn stamps_grow_and_keep_half_of_their_bits_set() {
    let stamps = Vec::from_iter((0..100_000).map(|_| next_stamp()));
    assert!(stamps.is_sorted_by(|one, next| one < next));
    assert!(stamps.iter().all(|stamp| stamp.count_ones() == 32));
}
