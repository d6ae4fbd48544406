//! Gates' later counts, waiting to be written into receipts that are already complete.
//!
//! A gate that reconnects repeats its counts for every recent stop, and a receipt grows with the
//! fleet. Rewriting all of them in one step would outlast a lease, and so cause more reconnects.

use std::collections::BTreeMap;

use gate_protocol::wire::Impact;
use ledger::GateId;
use plane::merge_impact;

const RECEIPTS_PER_STEP: usize = 4;
/// Past this the oldest receipts keep the counts that they have.
const MOST_RECEIPTS: usize = 4096;

/// For each receipt, the latest from each gate.
#[derive(Default)]
pub(super) struct LateImpacts(BTreeMap<u64, BTreeMap<GateId, Impact>>);

impl LateImpacts {
    pub(super) fn note(&mut self, gate: GateId, impact: Impact) {
        merge_impact(self.0.entry(impact.revision).or_default().entry(gate).or_default(), impact);
        if self.0.len() > MOST_RECEIPTS {
            self.0.pop_first();
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// One step's share. The newest go first, since someone may be watching them.
    pub(super) fn take_some(&mut self) -> Vec<(u64, BTreeMap<GateId, Impact>)> {
        (0..RECEIPTS_PER_STEP).map_while(|_| self.0.pop_last()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_receipt_is_revised_once_with_the_latest_counts_and_a_few_at_a_time() {
        let mut late_impacts = LateImpacts::default();
        for open in [1, 0] {
            for (gate, revision) in (0..3).flat_map(|gate| (1..=6).map(move |it| (gate, it))) {
                late_impacts
                    .note(GateId(gate), Impact { revision, cut: 1, open, requests: Vec::new() });
            }
        }
        for expected in [&[6, 5, 4, 3][..], &[2, 1]] {
            let (receipts, counts): (Vec<_>, Vec<_>) = late_impacts.take_some().into_iter().unzip();
            assert_eq!(receipts, expected);
            assert!(counts.iter().all(|gates| gates.values().map(|it| it.open).eq([0; 3])));
        }
        assert!(late_impacts.is_empty());
    }
}
