//! What pruning does to the file.

use std::time::Duration;

use ledger::fixtures::{ask, create, policy};
use model::api::Action;

use super::{Fixture, disk};
use crate::conformance::retention::SMALL;
use crate::conformance::{Engine, because};
use crate::sqlite::upkeep::Next;
use crate::{Retention, SnapshotNeed, Storage};

#[test]
fn a_pruned_store_stops_growing_in_every_table() {
    let mut fixture = Fixture::new().retain(SMALL);
    fixture.write([create("busy", None)]);
    let mut sizes = Vec::new();
    for _ in 0..8 {
        fixture.save_receipt(1);
        fixture.turn_over();
        let rows = ["log", "texts", "note_subjects", "trail"].map(|table| fixture.rows(table));
        assert!(rows.iter().all(|rows| *rows < 130), "{rows:?}");
        assert_eq!(fixture.rows("receipts"), 0);
        sizes.push(fixture.bytes());
    }
    assert!(sizes[7] <= sizes[2] + (16 << 10), "{sizes:?}");
}

#[test]
fn text_that_pruning_has_moved_many_times_is_still_erased_from_every_page() {
    let mut fixture = Fixture::new().retain(SMALL);
    let name = |number: usize| format!("{}-{number}", ["doomed", "kept"][number % 2]);
    fixture.write([policy(""), create("busy", None)]);
    for round in 0..4 {
        fixture.write((round * 200..(round + 1) * 200).map(|number| create(&name(number), None)));
        fixture.write([ask(&name(round * 200), "doomed tool", "1")]);
        fixture.turn_over();
    }
    assert!(fixture.number("SELECT min(id) FROM texts") > 1_000);

    for action in [Action::Revoke, Action::Erase] {
        fixture.write((0..800).step_by(2).map(|number| because(&name(number), action, "asked")));
    }

    assert!(!fixture.engine.holds("doomed"));
    fixture.check(fixture.engine.open());
}

#[test]
fn pruning_goes_on_after_a_kill_at_any_step() {
    let mut fixture = Fixture::new();
    fixture.write([create("busy", None), policy(""), ask("busy", "tool", "1")]);
    fixture.write((0..600).map(|_| because("busy", Action::Pause, "old note")));
    fixture.tidy();
    fixture.engine.retain(Retention { max_bytes: Some(1), max_age: None });
    // A pass that is cut short begins again, so each life is a little longer than the last.
    for writes in (0..).step_by(11) {
        fixture = fixture.crash();
        fixture.check(fixture.engine.open());
        fixture.write([]);
        let work = || while fixture.round() == Next::Continue {};
        if disk::failing(writes..usize::MAX, work).1.count <= writes {
            assert!(writes > 50);
            break;
        }
    }
    assert_eq!((fixture.start(), fixture.rows("trail")), (fixture.revision() - 1, 2));
    assert_eq!(fixture.rows("note_subjects"), 2);
    fixture.check(fixture.engine.open());
}

#[test]
fn a_limit_asks_for_a_snapshot_only_while_entries_lack_one() {
    let mut fixture = Fixture::new();
    fixture.write([create("a", None)]);
    assert_eq!(fixture.store.snapshot_need(), SnapshotNeed::WhenDue);

    fixture = fixture.retain(Retention { max_bytes: None, max_age: Some(Duration::ZERO) });
    assert_eq!(fixture.store.snapshot_need(), SnapshotNeed::Now);
    fixture.tidy();
    assert_eq!(fixture.store.snapshot_need(), SnapshotNeed::WhenDue);
    fixture.write([create("b", None)]);
    assert_eq!(fixture.store.snapshot_need(), SnapshotNeed::Now);
}
