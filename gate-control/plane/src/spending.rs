//! How fast each grant is spending, for those who watch the fleet. No decision rests on it.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use gate_protocol::Instant;
use ledger::{GrantId, Ledger};

const WINDOW: Duration = Duration::from_secs(2);
/// Together they span two of the rounds in which replicas post usage.
const WINDOWS: usize = 5;

#[derive(Debug)]
pub struct RecentSpending {
    /// The oldest first, each with its length.
    windows: VecDeque<(Duration, Vec<(GrantId, u64)>)>,
    /// Their sums. Only grants that spent are here.
    totals: HashMap<GrantId, u128>,
    window_began_at: Instant,
}

impl RecentSpending {
    /// What the ledger's replay has counted is not recent.
    pub(super) fn new(ledger: &mut Ledger, now: Instant) -> Self {
        ledger.take_spending();
        Self { windows: VecDeque::new(), totals: HashMap::new(), window_began_at: now }
    }

    /// In tokens a second, and in no order.
    pub fn rates(&self) -> impl Iterator<Item = (GrantId, f64)> {
        let span = self.windows.iter().map(|(length, _)| *length).sum::<Duration>().as_secs_f64();
        self.totals.iter().map(move |(grant, tokens)| (*grant, *tokens as f64 / span))
    }

    pub(super) fn follow(&mut self, ledger: &mut Ledger, now: Instant) {
        let length = now.since(self.window_began_at);
        if length < WINDOW {
            return;
        }
        let spending = ledger.take_spending();
        for &(grant, tokens) in &spending {
            *self.totals.entry(grant).or_default() += u128::from(tokens);
        }
        self.windows.push_back((length, spending));
        self.window_began_at = now;
        let surplus = self.windows.len().saturating_sub(WINDOWS);
        for (grant, tokens) in self.windows.drain(..surplus).flat_map(|(_, spending)| spending) {
            if let Entry::Occupied(mut total) = self.totals.entry(grant) {
                *total.get_mut() -= u128::from(tokens);
                if *total.get() == 0 {
                    total.remove();
                }
            }
        }
    }
}
