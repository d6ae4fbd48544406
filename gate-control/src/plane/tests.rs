//! The real plane and real replicas, joined by queues that a test controls, on a clock that it moves.

use std::collections::VecDeque;

use gate_core::protocol::Replica;
use gate_core::{Gate, LinkError, Permit, Reason, Verdict};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::api::types::{Action, ActionRequest, Outcome};
use crate::ledger::Standing;
use crate::ledger::tests::{START, act, create, founded};

/// Checks read the real clock, so the lease must outlast any test.
const LEASE: Duration = Duration::from_secs(60);

struct Peer {
    replica: Replica,
    gate: Gate,
    session: Option<SessionId>,
    inbox: VecDeque<wire::Down>,
}

struct World {
    plane: Plane,
    log: Vec<Entry>,
    peers: Vec<Peer>,
    now: Now,
    sessions: u64,
    receipts: Vec<Record>,
}

fn hash_at(revision: u64) -> Digest {
    Digest::of(revision.to_be_bytes())
}

impl World {
    fn new(gates: usize) -> Self {
        let (now, (ledger, first)) = (Now { clock: Instant::now(), wall: START }, founded());
        let peers = (0..gates).map(|number| {
            let replica = Replica::new(&format!("gate-{number}")).unwrap();
            Peer { gate: replica.gate(), replica, session: None, inbox: VecDeque::new() }
        });
        let plane = Plane::new(ledger, hash_at(1), LEASE, Pace::default(), now);
        let mut world = Self {
            plane,
            log: vec![first],
            peers: peers.collect(),
            now,
            sessions: 0,
            receipts: Vec::new(),
        };
        world.settle();
        world
    }

    fn step(&mut self) {
        self.log.extend(self.plane.prepare(self.now));
        self.plane.committed(hash_at(self.log.len() as u64));
        for output in self.plane.poll_outputs(self.now.clock) {
            let peer = |id| self.peers.iter().position(|peer| peer.session == Some(id));
            match output {
                Output::Send(id, message) => peer(id)
                    .into_iter()
                    .for_each(|peer| self.peers[peer].inbox.push_back(message.clone())),
                Output::Dismiss(id, dismissal) => {
                    assert!(
                        !matches!(dismissal, Dismissal::Violation(_) | Dismissal::Incompatible(_)),
                        "{dismissal:?}"
                    );
                    peer(id).into_iter().for_each(|peer| self.cut(peer));
                }
                Output::Complete(_, record) => self.receipts.push(record),
                Output::Impact(..) => {}
            }
        }
    }

    /// Loses whatever is in flight, in both directions.
    fn cut(&mut self, index: usize) {
        let peer = &mut self.peers[index];
        peer.inbox.clear();
        peer.replica.handle_disconnected(LinkError::Silent);
        peer.session.take().into_iter().for_each(|id| self.plane.handle_disconnected(id));
    }

    fn restart(&mut self, lease: Duration) {
        (0..self.peers.len()).for_each(|peer| self.cut(peer));
        let mut ledger = Ledger::default();
        self.log.iter().for_each(|entry| ledger.apply(entry));
        self.plane =
            Plane::new(ledger, hash_at(self.log.len() as u64), lease, Pace::default(), self.now);
    }

    fn downstream(&mut self, index: usize) {
        let peer = &mut self.peers[index];
        while let Some(message) = peer.inbox.pop_front() {
            peer.replica.handle_message(message, self.now.clock).unwrap();
        }
        if peer.replica.handle_timeout(self.now.clock).is_err() {
            self.cut(index);
        }
    }

    fn upstream(&mut self, index: usize) {
        let peer = &mut self.peers[index];
        let id = *peer.session.get_or_insert_with(|| {
            self.sessions += 1;
            peer.replica.handle_connected(self.now.clock);
            SessionId(self.sessions)
        });
        while let Some(message) = peer.replica.poll_message() {
            if let Some(wire::up::Kind::Hello(hello)) = &message.kind {
                let known = hello.position.as_ref().map(|position| hash_at(position.revision));
                self.plane.handle_hello(id, &Digest::of("gate"), hello, known, self.now.clock);
            } else {
                self.plane.handle_message(id, message, self.now);
            }
        }
    }

    fn settle_with(&mut self, peers: &[usize]) {
        for _ in 0..6 {
            peers.iter().for_each(|&peer| self.upstream(peer));
            self.step();
            peers.iter().for_each(|&peer| self.downstream(peer));
        }
    }

    fn settle(&mut self) {
        self.settle_with(&Vec::from_iter(0..self.peers.len()));
    }

    fn write(&mut self, request: &Request) {
        let written = self.plane.handle_write(request, self.now).unwrap();
        self.step();
        let entry = &self.log[usize::try_from(written.revision).unwrap() - 1];
        self.plane.await_gates(entry, written, self.now.clock, self.now.clock);
    }

    fn with_grants(gates: usize, grants: &[(&str, Option<u64>)]) -> Self {
        let mut world = Self::new(gates);
        grants.iter().for_each(|(name, budget)| world.write(&create(name, *budget)));
        world.settle();
        world.receipts.clear();
        world
    }

    fn admit(&self, peer: usize, name: &str) -> Permit {
        self.peers[peer].gate.admit(format!("key of {name}"), "m").unwrap()
    }

    fn pass(&mut self, time: Duration) {
        self.now.clock = self.now.clock + time;
        self.step();
    }

    fn outcomes(&self) -> Vec<Vec<Outcome>> {
        self.receipts
            .iter()
            .map(|record| record.gates.iter().map(|gate| gate.outcome).collect())
            .collect()
    }
}

fn revoke(name: &str) -> Request {
    act(name, Action::Revoke, ActionRequest::default())
}

#[test]
fn a_disconnected_gate_is_fenced_only_after_a_lease_and_the_drift_allowance() {
    let mut world = World::with_grants(2, &[("a", None)]);
    world.cut(1);
    world.write(&revoke("a"));
    world.settle_with(&[0]);
    world.pass(LEASE + LEASE / 100);
    assert!(world.receipts.is_empty());
    world.pass(Duration::from_millis(2));
    assert_eq!(world.outcomes(), [[Outcome::Confirmed, Outcome::Fenced]]);
}

#[test]
fn writes_wait_for_a_struck_off_gate_for_one_more_lease() {
    let mut world = World::with_grants(1, &[("a", None)]);
    world.cut(0);
    world.pass(3 * LEASE);
    assert_eq!(world.plane.ledger.gates().next().unwrap().standing, Standing::StruckOff);
    world.write(&revoke("a"));
    world.step();
    assert!(world.receipts.is_empty());

    world.pass(with_drift(LEASE));
    world.write(&revoke("a"));
    world.step();
    assert_eq!(world.outcomes(), [vec![Outcome::Fenced], vec![]]);
}

#[test]
fn the_longer_lease_fences_across_two_restarts() {
    let mut world = World::with_grants(1, &[("a", None)]);
    let short = Duration::from_millis(100);
    for _ in 0..2 {
        world.restart(short);
        world.pass(10 * short);
    }
    world.write(&revoke("a"));
    world.pass(LEASE - 10 * short);
    assert!(world.receipts.is_empty());
    world.pass(LEASE / 50);
    assert_eq!(world.outcomes(), [[Outcome::Fenced]]);
    assert_eq!(world.plane.ledger.meta().longest_lease_ms, 100);
}

#[test]
fn an_expiry_that_has_fallen_due_reaches_the_gate_before_its_next_lease() {
    let mut world = World::with_grants(1, &[("a", None)]);
    world.write(&act(
        "a",
        Action::Extend,
        ActionRequest { expires: Some("1h".into()), ..Default::default() },
    ));
    world.settle();
    let permit = world.admit(0, "a");
    world.pass(LEASE / 5);
    world.downstream(0);
    world.upstream(0);
    world.now.wall += Duration::from_secs(3600);
    world.step();

    let Peer { inbox, replica, .. } = &mut world.peers[0];
    assert!(matches!(inbox.pop_back().unwrap().kind, Some(wire::down::Kind::Lease(_))));
    inbox.drain(..).for_each(|message| replica.handle_message(message, world.now.clock).unwrap());
    assert_eq!(permit.check(), Verdict::Deny(Reason::Expired));
}

#[test]
fn a_receipt_names_no_child_that_the_write_left_alone() {
    let mut world = World::with_grants(0, &[("a", None), ("a/b", None)]);
    for action in [Action::Rotate, Action::Release, Action::Pause] {
        world.write(&act("a", action, ActionRequest::default()));
    }
    world.step();
    let counts = world.receipts.iter().map(|record| (record.grants.len(), record.grants_affected));
    assert_eq!(Vec::from_iter(counts), [(1, 1), (1, 1), (2, 2)]);
}

#[test]
fn a_second_stop_does_not_claim_that_nothing_is_open() {
    let mut world = World::with_grants(1, &[("a", None)]);
    let _stuck = world.admit(0, "a");
    for _ in 0..2 {
        world.write(&revoke("a"));
        world.settle();
    }
    let counts = world.receipts.iter().map(|record| (record.gates[0].cut, record.gates[0].open));
    assert_eq!(Vec::from_iter(counts), [(Some(1), Some(1)), (Some(0), None)]);
}

#[test]
fn a_large_spend_is_served_whole_by_recalling_a_siblings_idle_slice() {
    let mut world =
        World::with_grants(2, &[("team", Some(1000)), ("team/a", None), ("team/b", None)]);
    let idle = world.admit(0, "team/a");
    world.settle();
    assert!(world.plane.ledger.tree().named("team/a").unwrap().usage.lent > 0);

    let large = world.admit(1, "team/b");
    assert_eq!(large.spend(1000), Verdict::Hold(Reason::Refilling));
    world.settle();
    assert_eq!(large.spend(1000), Verdict::Allow);
    assert_eq!(idle.spend(1), Verdict::Hold(Reason::Refilling));
    (0..2).for_each(|_| world.settle());
    assert_eq!(idle.spend(1), Verdict::Deny(Reason::Exhausted));
}

#[test]
fn nothing_is_lent_from_a_new_budget_while_a_gate_may_not_know_of_it() {
    let mut world = World::with_grants(2, &[("a", None)]);
    let (informed, unaware) = (world.admit(0, "a"), world.admit(1, "a"));
    world.write(&act(
        "a",
        Action::SetBudget,
        ActionRequest { tokens: Some(100), ..Default::default() },
    ));
    world.settle_with(&[0]);
    assert_eq!(informed.spend(10), Verdict::Hold(Reason::Refilling));
    world.settle_with(&[0]);
    assert_eq!(informed.spend(10), Verdict::Hold(Reason::Refilling));

    assert_eq!(unaware.spend(95), Verdict::Allow);
    world.settle();
    assert_eq!(informed.spend(10), Verdict::Deny(Reason::Exhausted));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn budgets_are_never_passed_and_are_met_exactly_once_faults_end(
        moves in prop::collection::vec((0..40_u8, 0..6_usize, 1..12_u64), 200..600),
    ) {
        const TOTAL: u64 = 400;
        const INNER: u64 = 90;
        let names = ["team/capped", "team/free"];
        let mut world = World::with_grants(3, &[("team", Some(TOTAL)), (names[0], Some(INNER)), (names[1], None)]);
        let admit = |world: &World| Vec::from_iter((0..6).map(|index| world.admit(index % 3, names[index % 2])));
        let (mut permits, mut spent) = (admit(&world), [0, 0]);
        for (kind, index, tokens) in moves {
            match kind {
                0 => world.restart(LEASE),
                1 => world.cut(index % 3),
                2..10 => world.upstream(index % 3),
                10..18 => world.downstream(index % 3),
                18..23 => world.pass(Duration::from_millis(10 * tokens)),
                _ if permits[index].spend(tokens).is_allowed() => spent[index % 2] += tokens,
                _ => {}
            }
            prop_assert!(spent[0] <= INNER && spent[0] + spent[1] <= TOTAL, "{spent:?}");
        }

        permits = admit(&world);
        for _ in 0..TOTAL {
            for (index, permit) in permits.iter().enumerate() {
                while permit.spend(1).is_allowed() && spent[0] + spent[1] <= TOTAL {
                    spent[index % 2] += 1;
                }
            }
            if permits.iter().all(|permit| permit.check() == Verdict::Deny(Reason::Exhausted)) {
                break;
            }
            world.settle();
        }
        prop_assert!(permits.iter().all(|permit| permit.check() == Verdict::Deny(Reason::Exhausted)));
        prop_assert!(spent[0] <= INNER);
        prop_assert_eq!(spent[0] + spent[1], TOTAL);
        prop_assert_eq!(world.plane.ledger.tree().named("team").unwrap().usage.spent, TOTAL);
    }
}
