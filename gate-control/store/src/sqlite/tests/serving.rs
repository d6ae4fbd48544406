//! The served store among threads and other programs.

use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{fs, thread};

use jiff::Timestamp;
use ledger::fixtures::{assert_same, create, founded, run};
use ledger::{Commit, TrailKey};
use model::api::Action;
use plane::Room;
use rusqlite::Connection;

use super::{Fixture, disk};
use crate::conformance::accounts::reading;
use crate::conformance::{Engine, because, numbered};
use crate::sqlite::upkeep::Next;
use crate::{Folder, Position, Retention, ServedSqlite, SnapshotNeed, Sqlite, Storage, StoreError};

fn with_thread() -> Fixture {
    let Fixture { store, ledger, position, engine } = Fixture::new();
    store.close().unwrap();
    let mut store = ServedSqlite::open(&engine.path(), Retention::default()).unwrap();
    store.load().unwrap();
    Fixture { store, ledger, position, engine }
}

fn other_program(fixture: &Fixture, statements: &str) -> Connection {
    let other = Connection::open(fixture.engine.path()).unwrap();
    other.execute_batch(statements).unwrap();
    other
}

#[track_caller]
fn wait_until(mut condition: impl FnMut() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < Duration::from_secs(30));
        thread::sleep(Duration::from_millis(2));
    }
}

#[test]
fn the_thread_writes_snapshots_while_appends_and_reads_go_on() {
    let mut fixture = with_thread();
    let (reader, is_done) = (fixture.store.shared_reader(), AtomicBool::new(false));
    fixture.enrol();
    thread::scope(|scope| {
        let reading_on = scope.spawn(|| {
            // The flag only ends the loop, so it needs no ordering.
            while !is_done.load(Relaxed) {
                reader.find(&[TrailKey::kind("created")], 0).unwrap();
            }
        });
        for round in 0..60 {
            fixture.write(numbered(round * 20..(round + 1) * 20));
            fixture.report(Timestamp::now(), vec![reading(fixture.id("g0"), (round + 1).into())]);
            fixture.save_receipt(round.into());
            let seen = (reader.hash_at(fixture.revision()), reader.receipt(fixture.revision()));
            is_done.store(round == 59 || !matches!(seen, (Ok(Some(_)), Ok(Some(_)))), Relaxed);
            assert_eq!(seen.0.unwrap(), Some(fixture.position.head.1));
            assert_eq!(seen.1.unwrap().unwrap().tokens_spent, u64::from(round));
            if fixture.store.snapshot_need() != SnapshotNeed::Busy {
                fixture.store.snapshot(fixture.ledger.take_snapshot());
            }
        }
        reading_on.join().unwrap();
    });
    fixture.store.snapshot(fixture.ledger.take_snapshot());
    wait_until(|| fixture.store.snapshot_need() != SnapshotNeed::Busy);

    assert_eq!(fixture.usage().iter().map(|row| row.tokens.output).sum::<u64>(), 60);
    wait_until(|| fixture.rows("receipts") == 60);
    let Fixture { store, engine, .. } = fixture;
    store.close().unwrap();
    assert_eq!(fs::read_dir(engine.folder.path()).unwrap().count(), 1);
    assert!(reader.start().is_err());
}

#[test]
fn another_programs_lock_delays_an_append_and_nothing_else() {
    let mut fixture = Fixture::new();
    fixture.write([create("a", None)]);
    fixture.save_receipt(1);
    let other = other_program(&fixture, "BEGIN IMMEDIATE");
    let began = Instant::now();

    assert!(matches!(fixture.round(), Next::Sleep(_)));
    fixture.commit(&Commit::default());
    assert!(fixture.store.shared_reader().entry(2).unwrap().is_some());
    assert!(began.elapsed() < Duration::from_secs(5));

    let holder = thread::spawn(move || {
        // This is how long the lock is held, not a wait for anything.
        thread::sleep(Duration::from_millis(300));
        drop(other);
    });
    fixture.write([create("b", None)]);
    holder.join().unwrap();
    fixture.round();
    assert_eq!(fixture.rows("receipts"), 1);
}

#[test]
fn a_shared_reader_does_not_wait_for_the_drivers_connection() {
    let fixture = Fixture::new();
    let _held = fixture.store.shared.store.lock();
    assert!(fixture.store.shared_reader().entry(1).unwrap().is_some());
}

#[test]
fn a_scrub_that_a_reader_blocks_is_retried_aside() {
    let mut fixture = with_thread();
    fixture.write([create("doomed", None), because("doomed", Action::Revoke, "done")]);
    let other = other_program(&fixture, "BEGIN; SELECT * FROM log");
    fixture.write([because("doomed", Action::Erase, "asked")]);
    assert!(fixture.engine.holds("doomed"));

    drop(other);

    wait_until(|| !fixture.engine.holds("doomed"));
}

#[test]
fn another_programs_checkpoint_in_the_middle_of_a_snapshot_is_no_rollback() {
    let mut fixture = Fixture::new();
    let reader = fixture.store.shared_reader();
    fixture.write(numbered(0..300));
    fixture.store.snapshot(fixture.ledger.take_snapshot());
    while fixture.store.snapshot_need() == SnapshotNeed::Busy {
        fixture.round();
        assert!(reader.entry(2).unwrap().is_some());
        other_program(&fixture, "PRAGMA wal_checkpoint(TRUNCATE)");
        fixture.write([]);
    }
    assert_eq!(fixture.check(fixture.engine.open()).load().unwrap().0.unsaved_changes(), 0);
}

#[test]
fn files_that_have_lost_a_piece_of_a_snapshot_fail_the_store() {
    let mut fixture = Fixture::new();
    fixture.write(numbered(0..300));
    fixture.store.snapshot(fixture.ledger.take_snapshot());
    (0..2).for_each(|_| _ = fixture.round());

    other_program(&fixture, "DELETE FROM pieces; PRAGMA wal_checkpoint(TRUNCATE)");

    assert!(fixture.store.append(fixture.position, &Commit::default()).unwrap_err().is_damage());
}

#[test]
fn an_empty_commit_writes_nothing_and_notices_a_replaced_file() {
    let mut fixture = Fixture::new();
    fixture.write([create("a", None)]);
    let reader = fixture.store.shared_reader();
    assert_eq!(disk::count(|| fixture.write([])).count, 0);
    let copy = fixture.engine.folder.path().join("copy");
    fixture.engine.back_up(&copy);

    fs::rename(copy, fixture.engine.path()).unwrap();

    assert!(matches!(reader.start(), Err(StoreError::Replaced)));
    let outcome = fixture.store.append(fixture.position, &Commit::default());
    assert!(matches!(outcome, Err(StoreError::Replaced)));
}

#[test]
fn after_a_crash_the_first_append_begins_the_write_ahead_log_afresh_and_keeps_its_room() {
    let mut fixture = Fixture::new();
    fixture.write(numbered(0..300));
    fixture.store.snapshot(fixture.ledger.take_snapshot());
    (0..5).for_each(|_| _ = fixture.round());
    let wal = Folder::beside(&fixture.engine.path(), "-wal");
    let salts = || fs::read(&wal).unwrap()[16..24].to_vec();
    let mut fixture = fixture.crash();
    let (before, room) = (salts(), fixture.wal_bytes());

    // The store may yet be refused.
    assert_eq!(disk::count(|| _ = fixture.round()).count, 0);
    fixture.write([create("a", None)]);

    assert_ne!(salts(), before);
    assert!(fixture.wal_bytes() >= room);
    fixture.check(fixture.engine.open());
}

#[test]
fn a_store_in_memory_needs_no_thread() {
    let (mut ledger, first) = founded();
    let mut store = Sqlite::create(Path::new(":memory:")).unwrap();
    let position = store.append(Position::default(), &vec![first].into()).unwrap();
    store.write_snapshot(ledger.take_snapshot()).unwrap();
    let mut store = ServedSqlite::without_thread(store);
    store.load().unwrap();

    let entry = run(&mut ledger, &create("a", None)).unwrap();
    store.append(position, &vec![entry].into()).unwrap();
    store.snapshot(ledger.take_snapshot());

    assert_eq!(store.snapshot_need(), SnapshotNeed::WhenDue);
    assert!(store.shared_reader().entry(2).unwrap().is_some());
    let loaded = store.load().unwrap().0;
    assert_same(&loaded, &ledger);
    assert_eq!(loaded.unsaved_changes(), 0);
}

#[test]
fn with_little_room_only_receipts_are_written_aside() {
    disk::IS_FULL.set(true);
    let mut fixture = Fixture::new();
    fixture.write([create("a", None)]);
    fixture.save_receipt(1);
    assert_eq!(fixture.store.room(), Room::Stops);

    fixture.tidy();

    assert_eq!((fixture.rows("receipts"), fixture.rows("pieces")), (1, 0));
    assert_eq!(fixture.store.snapshot_need(), SnapshotNeed::Busy);
    disk::IS_FULL.set(false);
    fixture.store.upkeep.lock().catch_up(&fixture.store.shared, Timestamp::now());
    assert_eq!(fixture.store.snapshot_need(), SnapshotNeed::WhenDue);
}

#[test]
fn a_start_on_a_full_disk_keeps_the_reserve_of_the_last_run() {
    let mut fixture = Fixture::new();
    fixture.write([create("a", None)]);
    let reserve = fixture.wal_bytes();
    disk::IS_FULL.set(true);
    let mut fixture = fixture.crash();

    fixture.write([because("a", Action::Revoke, "leaked")]);
    fixture.tidy();

    assert_eq!((fixture.store.room(), fixture.wal_bytes()), (Room::Plenty, reserve));
}
