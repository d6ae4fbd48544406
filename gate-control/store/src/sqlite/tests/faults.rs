//! A write that fails, or a kill, at each point of an append and of a snapshot.

use jiff::{SignedDuration, Timestamp};
use ledger::TrailKey;
use ledger::fixtures::{assert_same, create, run};

use super::{Fixture, disk};
use crate::conformance::accounts::{reading, row};
use crate::conformance::{Engine, numbered};
use crate::sqlite::upkeep::Next;
use crate::{SnapshotNeed, Storage};

/// With a snapshot of several pieces handed over, which has usage in more than one.
fn with_a_snapshot_due(now: Timestamp) -> Fixture {
    let mut fixture = Fixture::new();
    fixture.enrol();
    fixture.tidy();
    fixture.write(numbered(0..100));
    for (at, output) in [(now - SignedDuration::from_hours(1), 1), (now, 3)] {
        let readings = fixture.ledger.tree().iter().map(|it| reading(it.id, output)).collect();
        fixture.report(at, readings);
    }
    fixture.store.snapshot(fixture.ledger.take_snapshot());
    fixture
}

#[track_caller]
fn assert_counted_once(mut fixture: Fixture, now: Timestamp) {
    fixture.tidy();
    let hours = [(now - SignedDuration::from_hours(1), 1), (now, 2)].into_iter();
    let grants = || fixture.ledger.tree().iter();
    let wanted = hours.flat_map(|(at, output)| grants().map(move |it| row(at, it.id, output)));
    assert_eq!(fixture.usage(), Vec::from_iter(wanted));
    assert_eq!(fixture.search(TrailKey::kind("created")).len(), 100);
    assert_eq!((fixture.rows("pieces"), fixture.rows("batches")), (0, 1));
    fixture.check(fixture.engine.open());
}

#[test]
fn usage_is_counted_once_whichever_step_of_a_snapshot_is_the_last() {
    let now = Timestamp::now();
    for steps in 0.. {
        let mut is_done = false;
        for is_killed in [true, false] {
            let mut fixture = with_a_snapshot_due(now);
            assert_eq!(fixture.store.snapshot_need(), SnapshotNeed::Busy);
            (0..steps).for_each(|_| _ = fixture.round());
            is_done = fixture.store.snapshot_need() != SnapshotNeed::Busy;

            let (mut copy, _folder) = fixture.checked_backup();
            copy.write_snapshot(copy.load().unwrap().0.take_snapshot()).unwrap();
            assert_eq!(copy.usage().unwrap().iter().map(|it| it.tokens.output).sum::<u64>(), 300);

            let before = std::mem::take(&mut fixture.ledger);
            if is_killed {
                fixture = fixture.crash();
            } else {
                fixture.store.reopen().unwrap();
                fixture.ledger = fixture.store.load().unwrap().0;
            }
            assert_same(&fixture.ledger, &before);
            assert_counted_once(fixture, now);
        }
        if is_done {
            assert!(steps > 6, "the snapshot is too small to show anything");
            break;
        }
    }
}

#[test]
fn usage_is_counted_once_whichever_write_of_a_snapshot_fails() {
    let now = Timestamp::now();
    let work = |fixture: &Fixture| while fixture.round() == Next::Continue {};
    let fixture = with_a_snapshot_due(now);
    let writes = disk::count(|| work(&fixture)).count;
    // Each frame takes two writes, so an odd step meets both.
    for first in (0..writes).step_by(7) {
        let mut fixture = with_a_snapshot_due(now);
        disk::failing(first..first + 1, || work(&fixture));
        fixture.write([]);
        assert_counted_once(fixture, now);

        let fixture = with_a_snapshot_due(now);
        disk::failing(first..usize::MAX, || work(&fixture));
        assert_counted_once(fixture.crash(), now);
    }
}

#[test]
fn an_append_is_whole_or_absent_whichever_write_fails() {
    for first in 0.. {
        let mut fixture = Fixture::new();
        fixture.enrol();
        fixture.write([create("a", None)]);
        let (a, before) = (fixture.id("a"), fixture.position);
        let mut commit = fixture.batch(Timestamp::now(), vec![reading(a, 1)]);
        commit.entries.push(run(&mut fixture.ledger, &create("b", None)).unwrap());

        let append = || fixture.store.append(before, &commit).is_ok();
        let (is_appended, _) = disk::failing(first..usize::MAX, append);

        let mut fixture = fixture.crash();
        let more = u64::from(fixture.position != before);
        assert!(more == 1 || !is_appended);
        let wanted = (before.head.0 + more, before.batches + more);
        assert_eq!((fixture.revision(), fixture.position.batches), wanted);
        fixture.write([create("c", None)]);
        fixture.check(fixture.engine.open());
        if is_appended {
            assert!(first > 4);
            break;
        }
    }
}
