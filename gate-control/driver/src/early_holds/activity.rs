//! Which few gates run each tree, by their latest reports. It only orders the early push, so a gate
//! that it misses loses a little time and nothing else.

use std::collections::HashMap;
use std::time::Duration;

use gate_protocol::Instant;
use ledger::GrantId;
use plane::SessionId;

/// A tree that runs on more has no few to put first.
const GATES_PER_TREE: usize = 32;
/// A gate reports each grant that is spending within ten.
const LEASES_PER_PERIOD: u32 = 12;

/// A report counts for its own period and the next, so its size follows what is running.
#[derive(Debug, Default)]
pub(super) struct Activity {
    current: HashMap<GrantId, Vec<SessionId>>,
    previous: HashMap<GrantId, Vec<SessionId>>,
    period_ends_at: Instant,
}

impl Activity {
    /// Call before each report.
    pub(super) fn advance(&mut self, lease: Duration, now: Instant) {
        if now >= self.period_ends_at {
            self.previous = std::mem::take(&mut self.current);
            self.period_ends_at = now + lease * LEASES_PER_PERIOD;
        }
    }

    /// `path` leads from a grant that the gate has reported up to its root.
    pub(super) fn note(&mut self, gate: SessionId, path: impl Iterator<Item = GrantId>) {
        for grant in path {
            let gates = self.current.entry(grant).or_default();
            // Either is then true of its ancestors too.
            if gates.len() == GATES_PER_TREE || gates.contains(&gate) {
                return;
            }
            gates.push(gate);
        }
    }

    /// Those that run this grant, or any below it, in order.
    pub(super) fn gates_running(&self, top: GrantId) -> Vec<SessionId> {
        let noted = [&self.current, &self.previous].map(|period| period.get(&top));
        let mut gates = Vec::from_iter(noted.into_iter().flatten().flatten().copied());
        gates.sort_unstable();
        gates.dedup();
        gates
    }
}
