//! Borrowing for a working agent's next prompt, from a lender that gives all that is asked.

use std::time::Duration;

use gate_core::Verdict::Allow;
use gate_core::protocol::wire::{self, Recall};

use crate::support::{Plane, loan, metered};

const LEASE_MS: u64 = 500;
const BEAT: Duration = Duration::from_millis(LEASE_MS / 5);

struct Lender {
    plane: Plane,
    account: wire::Account,
    /// The most that the gate has held, which its death would have stranded.
    most_held: u64,
}

impl Lender {
    fn new() -> Self {
        let mut plane = Plane::serving([metered(1)]);
        let nonce = plane.next_heartbeat();
        plane.lease_ms = LEASE_MS;
        plane.answer(nonce).expect("a lease");
        Self { plane, account: wire::Account::default(), most_held: 0 }
    }

    fn held(&self) -> u64 {
        self.account.lent - self.account.returned - self.account.spent
    }

    fn run_for(&mut self, time: Duration) {
        for _ in 0..time.as_millis() / BEAT.as_millis() {
            let Some(account) = self.plane.beat().into_iter().flat_map(|it| it.accounts).last()
            else {
                continue;
            };
            self.account = wire::Account { lent: account.lent + account.want, ..account };
            if self.account.want > 0 {
                self.plane.push_slice(loan(1, self.account.lent));
            }
            self.most_held = self.most_held.max(self.held());
        }
    }

    /// Returns whether the prompt had to wait.
    fn call(&mut self, prompt: u64, pause: Duration) -> bool {
        let permit = self.plane.admit(1);
        self.plane.tick();
        let has_waited = permit.spend(prompt) != Allow;
        if has_waited {
            self.run_for(2 * BEAT);
            assert_eq!(permit.spend(prompt), Allow);
        }
        assert_eq!(permit.spend(50), Allow);
        drop(permit);
        self.run_for(pause);
        has_waited
    }
}

#[test]
fn after_two_prompts_none_waits_and_little_more_than_one_is_held() {
    for pause in [2, 5, 20].map(Duration::from_secs) {
        let mut lender = Lender::new();
        let prompts = (0..10).map(|turn| 8000 + 500 * turn);
        let waits = Vec::from_iter(prompts.map(|prompt| lender.call(prompt, pause)));
        assert_eq!(waits.iter().rposition(|has_waited| *has_waited), Some(1), "{pause:?}");
        assert!(lender.most_held < 12_500 * 5 / 4, "{} after {pause:?}", lender.most_held);
    }
}

#[test]
fn slices_still_grow_with_the_rate_of_a_long_answer() {
    let mut lender = Lender::new();
    (0..3).for_each(|_| _ = lender.call(8000, 2 * BEAT));
    let permit = lender.plane.admit(1);
    let mut loans = Vec::new();
    for _ in 0..40 {
        assert_eq!(permit.spend(1000), Allow);
        lender.run_for(BEAT);
        loans.push(lender.account.lent);
    }
    loans.dedup();
    assert!(loans.len() <= 12, "{loans:?}");
}

#[test]
fn nothing_is_kept_for_an_agent_that_has_stopped_calling() {
    let (mut lender, pause) = (Lender::new(), Duration::from_secs(2));
    (0..3).for_each(|_| _ = lender.call(8000, pause));
    assert!(lender.held() >= 8000);
    lender.run_for(3 * pause);
    assert_eq!(lender.held(), 0);
}

#[test]
fn a_recall_takes_what_was_borrowed_ahead_and_it_is_not_asked_for_again() {
    let (mut lender, pause) = (Lender::new(), Duration::from_secs(2));
    (0..3).for_each(|_| _ = lender.call(8000, pause));
    let recall = wire::Slice { recall: Recall::Idle.into(), ..loan(1, lender.account.lent) };
    lender.plane.push_slice(recall);
    lender.run_for(2 * BEAT);
    assert_eq!((lender.held(), lender.account.want), (0, 0));
}
