//! Runs the token path's own source over loom's atomics, in every interleaving.
//!
//! Each model states the exact set of outcomes, so one that explores nothing fails too.

#![allow(dead_code, unused_imports, reason = "the models use only part of the included source")]

#[path = "../src/token_path/mod.rs"]
mod token_path;
#[path = "../src/verdict.rs"]
mod verdict;

mod sync {
    pub(crate) use loom::sync::atomic::AtomicU64;
}

use std::collections::HashSet;
use std::fmt::Debug;
use std::hash::Hash;
use std::sync::{Arc, Mutex};

use gate_protocol::Instant;
use token_path::{
    Balance, Cell, GateAtomics, GateView, PausedModels, PermitAtomics, RefillRequest, Restrictions,
};
use verdict::Reason::{Closed, Internal, Paused, Revoked, Stale};
use verdict::Verdict::{self, Allow, Deny, Hold};

const NOW: Instant = Instant::from_nanos(10);
const LATER: Instant = Instant::from_nanos(20);
const NONE: Restrictions = Restrictions::NONE;
const PAUSED: Restrictions = Restrictions::PAUSED;
const REVOKED: Restrictions = Restrictions::REVOKED;

#[test]
fn new_lease_is_never_paired_with_a_state_from_before_a_revocation() {
    assert_outcomes([Deny(Stale), Deny(Revoked)], || {
        Tree::stale(NONE, NONE).check_during(|tree| {
            tree.set(&tree.child, REVOKED);
            tree.atomics.lease.set(LATER);
        })
    });
}

#[test]
fn new_lease_is_never_paired_with_a_state_from_before_an_ancestors_pause() {
    assert_outcomes([Deny(Stale), Hold(Paused)], || {
        Tree::stale(NONE, NONE).check_during(|tree| {
            tree.set(&tree.parent, PAUSED);
            tree.atomics.lease.set(LATER);
        })
    });
}

#[test]
fn new_lease_is_never_paired_with_a_state_from_before_a_fleet_pause() {
    assert_outcomes([Deny(Stale), Hold(Paused)], || {
        Tree::stale(NONE, NONE).check_during(|tree| {
            tree.atomics.set_fleet_paused(true);
            tree.atomics.lease.set(LATER);
        })
    });
}

#[test]
fn walk_never_allows_across_revoking_the_child_and_resuming_its_parent() {
    assert_outcomes([Hold(Paused), Deny(Revoked)], || {
        Tree::leased(PAUSED, NONE).check_during(|tree| {
            tree.set(&tree.child, REVOKED);
            tree.set(&tree.parent, NONE);
        })
    });
}

#[test]
fn walk_never_allows_while_a_pause_moves_down_the_tree() {
    assert_outcomes([Hold(Paused)], || {
        Tree::leased(PAUSED, NONE).check_during(|tree| {
            tree.set(&tree.child, PAUSED);
            tree.set(&tree.parent, NONE);
        })
    });
}

#[test]
fn new_lease_is_never_paired_with_a_state_from_before_a_models_pause() {
    assert_outcomes([Deny(Stale), Hold(Paused)], || {
        let shared = (Tree::stale(NONE, NONE), PausedModels::new());
        let pause = |(tree, models): &(Tree, PausedModels)| {
            models.pause(&tree.atomics, "m");
            tree.atomics.lease.set(LATER);
        };
        race(shared, check_with_model, pause).1
    });
}

#[test]
fn walk_never_allows_while_a_pause_moves_from_the_model_to_the_grant() {
    assert_outcomes([Hold(Paused)], || {
        let (tree, models) = (Tree::leased(NONE, NONE), PausedModels::new());
        assert!(models.pause(&tree.atomics, "other") && models.pause(&tree.atomics, "m"));
        let change = |(tree, models): &(Tree, PausedModels)| {
            tree.set(&tree.child, PAUSED);
            models.retain(&tree.atomics, ["other"].into_iter());
        };
        race((tree, models), check_with_model, change).1
    });
}

#[test]
fn walk_never_allows_while_a_pause_moves_up_the_tree() {
    assert_outcomes([Hold(Paused)], || {
        Tree::leased(NONE, PAUSED).check_during(|tree| {
            tree.set(&tree.parent, PAUSED);
            tree.set(&tree.child, NONE);
        })
    });
}

#[test]
fn walk_never_allows_while_the_fleet_switch_takes_over_a_pause() {
    assert_outcomes([Hold(Paused)], || {
        Tree::leased(NONE, PAUSED).check_during(|tree| {
            tree.atomics.set_fleet_paused(true);
            tree.set(&tree.child, NONE);
        })
    });
}

#[test]
fn walk_never_allows_across_revoking_a_grant_and_resuming_the_fleet() {
    assert_outcomes([Hold(Paused), Deny(Revoked)], || {
        let tree = Tree::leased(NONE, NONE);
        tree.atomics.set_fleet_paused(true);
        tree.check_during(|tree| {
            tree.set(&tree.child, REVOKED);
            tree.atomics.set_fleet_paused(false);
        })
    });
}

#[test]
fn walk_notices_a_fleet_pause_that_came_and_went() {
    assert_outcomes([Deny(Stale), Hold(Paused)], || {
        Tree::stale(NONE, NONE).check_during(|tree| {
            tree.atomics.set_fleet_paused(true);
            tree.atomics.lease.set(LATER);
            tree.set(&tree.child, PAUSED);
            tree.atomics.set_fleet_paused(false);
        })
    });
}

#[test]
fn walk_sees_a_resume_or_the_pause_before_it() {
    assert_outcomes([Hold(Paused), Allow], || {
        Tree::leased(PAUSED, NONE).check_during(|tree| tree.set(&tree.parent, NONE))
    });
}

#[test]
fn resuming_the_fleet_cannot_undo_a_close() {
    assert_outcomes([Deny(Closed)], || {
        let tree = Tree::leased(NONE, NONE);
        tree.atomics.set_fleet_paused(true);
        let (tree, ..) =
            race(tree, |tree| tree.atomics.close(), |t| t.atomics.set_fleet_paused(false));
        tree.check()
    });
}

#[test]
fn new_lease_is_never_paired_with_a_stamp_from_before_a_revocation() {
    assert_outcomes([Deny(Stale), Deny(Revoked)], || {
        let tree = Tree::leased(NONE, NONE);
        assert_eq!(tree.check_batch(), Allow);
        tree.atomics.lease.set(NOW);
        let link = |tree: &Tree| {
            tree.set(&tree.parent, REVOKED);
            tree.atomics.lease.set(LATER);
        };
        race(tree, Tree::check_batch, link).1
    });
}

#[test]
fn batch_that_overlaps_a_pause_leaves_no_stamp_that_outlives_it() {
    assert_outcomes([(Allow, Hold(Paused)), (Hold(Paused), Hold(Paused))], || {
        let pause = |tree: &Tree| tree.set(&tree.parent, PAUSED);
        let (tree, during, ()) = race(Tree::leased(NONE, NONE), Tree::check_batch, pause);
        (during, tree.check_batch())
    });
}

#[test]
fn batch_that_overlaps_a_close_cannot_revive_the_permit() {
    assert_outcomes([(Allow, Deny(Closed)), (Deny(Closed), Deny(Closed))], || {
        let close = |tree: &Tree| tree.permit.end(Closed);
        let (tree, during, _) = race(Tree::leased(NONE, NONE), Tree::check_batch, close);
        (during, tree.check_batch())
    });
}

#[test]
fn batch_never_allows_across_revoking_the_child_and_resuming_its_parent() {
    assert_outcomes([Hold(Paused), Deny(Revoked)], || {
        let link = |tree: &Tree| {
            tree.set(&tree.child, REVOKED);
            tree.set(&tree.parent, NONE);
        };
        race(Tree::leased(PAUSED, NONE), Tree::check_batch, link).1
    });
}

#[test]
fn resuming_the_fleet_cannot_undo_a_failure() {
    assert_outcomes([Deny(Internal)], || {
        let tree = Tree::leased(NONE, NONE);
        tree.atomics.set_fleet_paused(true);
        race(tree, |t| t.atomics.fail(), |t| t.atomics.set_fleet_paused(false)).0.check()
    });
}

#[test]
fn plain_allow_never_takes_the_slow_path() {
    assert_outcomes([Allow], || {
        let Tree { atomics, child, permit, .. } = Tree::leased(NONE, NONE);
        atomics.view(NOW, |view| permit.check(view, Some(&child), |_| panic!("the slow path")))
    });
}

#[test]
fn batch_does_not_walk_again_while_nothing_is_restricted() {
    assert_outcomes([(true, [Allow])], || {
        let (trees, mut verdicts) = ([Tree::leased(NONE, NONE)], [Deny(Closed)]);
        assert_eq!(trees[0].check_batch(), Allow);
        let (atomics, walk) = (&trees[0].atomics, |_: &Tree, _| panic!("it walked"));
        (atomics.check_batch::<1, _>(NOW, &trees, &mut verdicts, |t| &t.permit, walk), verdicts)
    });
}

#[test]
fn token_is_spent_or_recalled_but_never_both() {
    assert_outcomes([(true, 2), (false, 5)], || {
        let (_, spent, (returned, _)) = race(
            slice_of(5),
            |slice| RefillRequest::new().spend(slice, 3, 0),
            |slice| slice.reset(true),
        );
        (spent, returned)
    });
}

#[test]
fn two_permits_cannot_both_spend_the_last_tokens() {
    assert_outcomes([(true, false, 2), (false, true, 2)], || {
        let spend = |slice: &Balance| RefillRequest::new().spend(slice, 3, 0);
        let (slice, first, second) = race(slice_of(5), spend, spend);
        (first, second, slice.remaining())
    });
}

#[test]
fn reservation_is_spent_or_reclaimed_but_never_both() {
    assert_outcomes([(true, 0), (false, 3)], || {
        let (slice, refill) = (Balance::empty(), RefillRequest::new());
        assert!(!refill.spend(&slice, 3, 0));
        refill.reserve(3);
        let (_, spent, reclaimed) = race(
            (slice, refill),
            |(slice, refill)| refill.spend(slice, 3, 0),
            |(_, refill)| refill.reclaim(),
        );
        (spent, reclaimed)
    });
}

#[test]
fn spend_during_a_change_to_metered_is_counted_or_refused() {
    assert_outcomes([(true, (0, 3), 0), (false, (0, 0), 0)], || {
        let balance = Balance::empty();
        balance.reset(false);
        let (balance, spent, collected) =
            race(balance, |balance| RefillRequest::new().spend(balance, 3, 0), |b| b.reset(true));
        assert!(balance.is_metered());
        (spent, collected, balance.remaining())
    });
}

/// A parent and its child, with one permit on the child.
struct Tree {
    atomics: GateAtomics,
    parent: Arc<Cell>,
    child: Cell,
    permit: PermitAtomics,
}

impl Tree {
    fn stale(parent: Restrictions, child: Restrictions) -> Self {
        let parent = Arc::new(Cell::new(1, None, 0, parent, Arc::default()));
        let child = Cell::new(2, Some(Arc::clone(&parent)), 0, child, Arc::default());
        Self { atomics: GateAtomics::new(), parent, child, permit: PermitAtomics::new(0, 0) }
    }

    fn leased(parent: Restrictions, child: Restrictions) -> Self {
        let tree = Self::stale(parent, child);
        tree.atomics.lease.set(LATER);
        tree
    }

    fn set(&self, cell: &Cell, restrictions: Restrictions) {
        self.atomics.set(cell, 0, restrictions);
    }

    fn check(&self) -> Verdict {
        self.atomics.view(NOW, |view| self.walk(view))
    }

    fn check_batch(&self) -> Verdict {
        let (permits, mut verdicts) = (std::slice::from_ref(self), [Allow]);
        self.atomics.check_batch::<1, _>(NOW, permits, &mut verdicts, |t| &t.permit, Self::walk);
        verdicts[0]
    }

    fn walk(&self, view: GateView) -> Verdict {
        let cell = Some(&self.child);
        self.permit.check(view, cell, |view| self.permit.verdict(self.permit.refusal(view, cell)))
    }

    fn check_during(self, link: fn(&Self)) -> Verdict {
        race(self, Self::check, link).1
    }
}

fn check_with_model((tree, models): &(Tree, PausedModels)) -> Verdict {
    tree.atomics.view(NOW, |view| match tree.walk(view) {
        Allow if models.holds(view, ["m"].into_iter()) => Hold(Paused),
        verdict => verdict,
    })
}

fn slice_of(tokens: u64) -> Balance {
    let balance = Balance::empty();
    balance.deposit(tokens);
    balance
}

/// Runs an engine's thread against another. The engine's is the spawned one, since loom then lets
/// each of its loads see any store that the memory model permits.
fn race<S: Send + Sync + 'static, A: Send + 'static, B>(
    shared: S,
    engine: fn(&S) -> A,
    other: fn(&S) -> B,
) -> (Arc<S>, A, B) {
    let shared = Arc::new(shared);
    let theirs = Arc::clone(&shared);
    let engine = loom::thread::spawn(move || engine(&theirs));
    let other = other(&shared);
    (shared, engine.join().expect("the engine's thread panicked"), other)
}

fn assert_outcomes<T, const N: usize>(expected: [T; N], model: fn() -> T)
where
    T: Debug + Eq + Hash + Send + 'static,
{
    let seen = Arc::new(Mutex::new(HashSet::new()));
    let record = Arc::clone(&seen);
    loom::model(move || {
        let outcome = model();
        record.lock().expect("no model panics here").insert(outcome);
    });
    assert_eq!(*seen.lock().expect("no model panics here"), HashSet::from(expected));
}
