mod disk;
mod faults;
mod migration;
mod pruning;
mod restore;
mod serving;
mod sizes;

use std::fs;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use ledger::fixtures::{START, act, assert_same, create};
use ledger::{Entry, GrantId, Ledger, TrailKey};
use model::api::{Action, ActionRequest};
use tempfile::TempDir;

use super::{ServedSqlite, Sqlite};
use crate::conformance::accounts::{reading, row};
use crate::conformance::{self, Engine, because, conformance_suite};
use crate::{Folder, Position, Retention, Storage, StoreError, UsageRow};

type Fixture = conformance::Fixture<InFolder>;

/// Its stores have no thread, so that a test says when each step of the upkeep is taken.
struct InFolder {
    folder: TempDir,
    retention: Retention,
}

impl InFolder {
    fn path(&self) -> PathBuf {
        self.folder.path().join("store")
    }

    /// With `grep`, since closing one of the files would release this process's locks on it.
    fn files_hold(folder: &Path, text: &str) -> bool {
        let mut grep = std::process::Command::new("grep");
        let status = grep.env("LC_ALL", "C").args(["-rqaF", text]).arg(folder).status().unwrap();
        assert!(matches!(status.code(), Some(0 | 1)));
        status.success()
    }
}

impl Engine for InFolder {
    type Store = ServedSqlite;

    fn found(first: &Entry, ledger: &mut Ledger) -> Self {
        let engine = Self { folder: TempDir::new().unwrap(), retention: Retention::default() };
        Folder::blank(&engine.path()).unwrap();
        let mut store = Sqlite::create(&engine.path()).unwrap();
        store.append(Position::default(), &vec![first.clone()].into()).unwrap();
        store.write_snapshot(ledger.take_snapshot()).unwrap();
        store.close().unwrap();
        engine
    }

    fn open(&self) -> ServedSqlite {
        ServedSqlite::open_idle(&self.path(), self.retention).unwrap()
    }

    fn tidy(&self, store: &mut ServedSqlite, ledger: &mut Ledger) {
        store.snapshot(ledger.take_snapshot());
        store.upkeep.lock().catch_up(&store.shared, Timestamp::now());
        // Pruned text, unlike erased text, stays in the write-ahead log until that is overwritten.
        if self.retention != Retention::default() {
            let mut store = store.shared.store.lock();
            store.empty_wal().unwrap();
            store.note_write().unwrap();
        }
    }

    fn holds(&self, text: &str) -> bool {
        Self::files_hold(self.folder.path(), text)
    }

    fn back_up(&self, to: &Path) {
        Sqlite::copy(&self.path(), to).unwrap();
    }

    fn usage(&self) -> Vec<UsageRow> {
        Sqlite::open(&self.path()).unwrap().usage().unwrap()
    }

    fn retain(&mut self, retention: Retention) {
        self.retention = retention;
    }
}

impl Fixture {
    fn sql(&self, statements: &str) {
        self.store.shared.store.lock().db.execute_batch(statements).unwrap();
    }

    fn number(&self, query: &str) -> u64 {
        self.store.shared.store.lock().db.query_row(query, [], |row| row.get(0)).unwrap()
    }

    fn rows(&self, table: &str) -> u64 {
        self.number(&format!("SELECT count(*) FROM {table}"))
    }

    fn bytes(&self) -> u64 {
        self.number("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size")
    }

    /// One step of each job of the upkeep.
    fn round(&self) -> super::upkeep::Next {
        self.store.upkeep.lock().round(&self.store.shared, Timestamp::now())
    }

    /// Drops the store, and goes on with what a new one loads, whatever that is.
    fn crash(self) -> Self {
        let Self { store, engine, .. } = self;
        drop(store);
        let mut store = engine.open();
        let (ledger, position) = store.load().unwrap();
        Self { store, ledger, position, engine }
    }

    fn wal_bytes(&self) -> u64 {
        fs::metadata(Folder::beside(&self.engine.path(), "-wal")).unwrap().len()
    }
}

conformance_suite!(InFolder);

#[test]
fn a_load_reads_nothing_of_the_log_before_its_snapshot() {
    let mut fixture = Fixture::new();
    fixture.write((0..20).map(|number| create(&format!("g{number}"), None)));
    fixture.tidy();
    fixture.sql("UPDATE log SET body = 'unreadable'");
    assert_same(&fixture.store.load().unwrap().0, &fixture.ledger);
}

#[test]
fn erased_text_is_in_no_file_by_the_time_the_append_returns() {
    let mut fixture = Fixture::new();
    fixture.write([create("doomed", None), because("doomed", Action::Revoke, "doomed too")]);
    assert!(fixture.engine.holds("doomed"));
    fixture.write([act("doomed", Action::Erase, ActionRequest::default())]);
    assert!(!fixture.engine.holds("doomed"));
}

#[test]
fn verification_names_each_kind_of_tampering() {
    for (tampering, complaint) in [
        (
            "UPDATE log SET body = replace(body, 'revoked', 'resumed')",
            "revision 3 does not match its hash",
        ),
        ("DELETE FROM log WHERE revision = 2", "revision 2 is missing"),
        ("DELETE FROM log WHERE revision = 3", "revision 3 is missing"),
        (
            "UPDATE texts SET text = CAST('{}' AS BLOB) WHERE slot = 0",
            "revision 3 has text that was altered",
        ),
        ("DELETE FROM texts WHERE slot = 0", "revision 3 has lost text that was never erased"),
    ] {
        let mut fixture = Fixture::new();
        fixture.write([create("a", None), because("a", Action::Revoke, "leaked")]);
        fixture.verify(fixture.store.reader()).unwrap();
        fixture.sql(tampering);
        assert_eq!(fixture.verify(fixture.store.reader()).unwrap_err().to_string(), complaint);
    }
}

#[test]
fn a_grant_that_lost_its_text_and_so_its_scope_does_not_load() {
    let mut fixture = Fixture::new();
    fixture.write([create("a", None)]);
    fixture.sql("DELETE FROM texts");
    assert!(matches!(fixture.store.load(), Err(StoreError::Damaged(_))));
}

#[test]
fn an_append_is_synced_whatever_came_before_it() {
    const FULL: u64 = 2;
    let mut fixture = Fixture::new();
    let level = |it: &Fixture| it.number("PRAGMA synchronous");
    fixture.save_receipt(1);
    fixture.tidy();
    assert_ne!(level(&fixture), FULL);

    fixture.write([create("a", None)]);

    assert_eq!(level(&fixture), FULL);
}

#[test]
fn a_gap_in_the_journal_is_damage() {
    for (tampering, complaint) in [
        ("DELETE FROM batches WHERE number = 2", "batch 2 of accounts is missing"),
        ("DELETE FROM batches", "the last batch of accounts is missing"),
        (
            "DELETE FROM log WHERE revision = 4",
            "the entry that a batch of accounts follows is missing",
        ),
        ("UPDATE batches SET body = x'ff' WHERE number = 3", "a batch of accounts cannot be read"),
    ] {
        let mut fixture = Fixture::new();
        fixture.enrol();
        fixture.write([create("a", None)]);
        fixture.report(START, vec![reading(fixture.id("a"), 1)]);
        fixture.tidy();
        fixture.write([create("b", None)]);
        (2..4).for_each(|count| fixture.report(START, vec![reading(fixture.id("a"), count)]));
        fixture.sql(tampering);
        let error = fixture.store.load().unwrap_err();
        assert!(error.is_damage() && error.to_string().starts_with(complaint), "{error}");
    }
}

#[test]
fn a_load_reads_no_text_of_an_evicted_grant_and_verification_does() {
    let mut fixture = Fixture::new();
    fixture.write(["a", "gone", "b"].map(|name| create(name, None)));
    fixture.write([act("gone", Action::Revoke, ActionRequest::default())]);
    fixture.evict();
    fixture.tidy();
    fixture.sql("UPDATE texts SET text = x'ff' WHERE revision = 3");
    assert_same(&fixture.store.load().unwrap().0, &fixture.ledger);

    fixture.sql("UPDATE texts SET text = x'00' WHERE revision = 3");
    let error = fixture.verify(fixture.store.reader()).unwrap_err();
    assert_eq!(error.to_string(), "revision 3 has lost text that was never erased");
}

#[test]
fn a_large_erasure_empties_the_write_ahead_log_once_at_its_end() {
    let mut fixture = Fixture::new();
    fixture.ledger.bounds.chunk = 10;
    fixture.write([create("doomed", None)]);
    fixture.write((0..25).map(|number| create(&format!("doomed/g{number}"), None)));
    fixture.write([Action::Revoke, Action::Erase].map(|action| because("doomed", action, "asked")));
    fixture.advance_tasks(3);
    assert!(fixture.ledger.next_task().is_some() && fixture.engine.holds("doomed"));

    fixture.advance_tasks(1);

    assert!(fixture.ledger.next_task().is_none() && !fixture.engine.holds("doomed"));
}

#[test]
fn the_first_entry_of_a_task_links_no_grant_to_its_note() {
    let mut fixture = Fixture::new();
    fixture.write([create("top", None)]);
    fixture.write((0..600).map(|number| create(&format!("top/g{number}"), None)));
    fixture.write([act("top", Action::Revoke, ActionRequest::default())]);
    fixture.write([because("top", Action::Archive, "tidy")]);
    assert_eq!(fixture.rows("note_subjects"), 0);

    fixture.advance_tasks(usize::MAX);

    assert_eq!((fixture.rows("note_subjects"), fixture.rows("unlinked_subjects")), (601, 0));
}

#[test]
fn usage_stops_at_the_largest_count_and_blocks_no_snapshot() {
    let mut fixture = Fixture::new();
    fixture.enrol();
    fixture.write([create("a", None)]);
    let now = Timestamp::now();
    for output in [u64::MAX / 4, u64::MAX / 3] {
        fixture.report(now, vec![reading(fixture.id("a"), output)]);
        fixture.tidy();
    }
    assert_eq!(fixture.rows("pieces"), 0);
    assert_eq!(fixture.usage()[0].tokens.prompt, i64::MAX.cast_unsigned());
}

/// A backup or a crash may leave one for a later version to read.
#[test]
fn the_pinned_piece_of_a_snapshot_means_what_it_did() {
    let mut fixture = Fixture::new();
    // It deletes `token/gate`, adds usage, and indexes revision 1 under the key 0xa1.
    let piece = concat!(
        "0a0c0a0a746f6b656e2f67617465",
        "121408a0c21e11a1000000000000001a016d20042802",
        "1a08a100000000000000220101",
    );
    fixture.sql(&format!("INSERT INTO pieces VALUES (0, 1, x'{piece}')"));

    for _ in 0..2 {
        let ledger = fixture.store.load().unwrap().0;
        assert!(ledger.tokens().map(|it| &it.name).eq(["admin", "observer"]));
        assert_eq!(fixture.usage(), [row(START, GrantId(0xa1), 2)]);
        fixture.write([]);
        fixture.store.upkeep.lock().catch_up(&fixture.store.shared, START);
    }

    assert_eq!((fixture.rows("pieces"), fixture.search(TrailKey(0xa1))), (0, vec![1]));
}
