//! Stores that released versions wrote in format 1.

use std::fs;
use std::path::Path;

use ledger::fixtures::{START, assert_same};
use ledger::{Event, TrailKey};
use rusqlite::Connection;
use serde_json::json;
use tempfile::TempDir;

use super::{Fixture, InFolder, disk};
use crate::conformance::Engine;
use crate::{Folder, KnownHead, Retention, Sqlite, Storage, StoreIdentity};

const FIXTURES: [&str; 3] = ["first-language", "format-1/data", "format-1-d80107b/sqlite/data"];

fn copy_of(fixture: &str) -> InFolder {
    let engine = InFolder { folder: TempDir::new().unwrap(), retention: Retention::default() };
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures");
    fs::copy(fixtures.join(fixture).join("haltgate.db"), engine.path()).unwrap();
    engine
}

/// The format, and whether it has the tables of format 2.
fn layout(engine: &InFolder) -> (i64, bool) {
    let query = "SELECT user_version, EXISTS (SELECT 1 FROM sqlite_schema WHERE name = 'batches')
                 FROM pragma_user_version";
    Connection::open(engine.path()).unwrap().query_row(query, [], |row| row.try_into()).unwrap()
}

fn serve(engine: InFolder) -> Fixture {
    let mut store = engine.open();
    let (ledger, position) = store.load().unwrap();
    Fixture { store, ledger, position, engine }
}

#[test]
fn a_migrated_store_verifies_is_searched_whole_and_goes_on() {
    for name in FIXTURES {
        let engine = copy_of(name);
        let before = Sqlite::peek(&engine.path()).unwrap();
        assert_eq!(layout(&engine), (1, false));

        let mut fixture = serve(engine);

        assert_same(&fixture.ledger, &before);
        fixture.record(START, Event::LeaseSettled);
        fixture.record(START, Event::FleetPaused);
        fixture.tidy();
        let key = TrailKey::kind("fleet_paused");
        assert!(
            fixture
                .search(key)
                .into_iter()
                .take_while(|it| *it <= before.revision())
                .eq(1..=before.revision())
        );
        let indexed = fixture.store.reader().find(&[key], before.revision()).unwrap().entries;
        assert!(indexed.iter().map(|sealed| sealed.revision).eq([fixture.revision()]));
        fixture.check(fixture.engine.open());
        assert_eq!(layout(&fixture.engine), (2, true));
    }
}

#[test]
fn a_migrated_store_is_pruned_and_keeps_its_texts() {
    for name in FIXTURES {
        let mut fixture = serve(copy_of(name));
        fixture = fixture.retain(Retention { max_bytes: Some(1), max_age: None });
        fixture.record(START, Event::LeaseSettled);
        fixture.tidy();
        assert_eq!(fixture.start(), fixture.revision() - 1);
        fixture.check(fixture.engine.open());
    }
}

#[test]
fn a_migration_is_whole_or_absent_whichever_write_fails_or_is_the_last() {
    let migrate = |engine: &InFolder| Sqlite::open(&engine.path()).and_then(Sqlite::close);
    for name in FIXTURES {
        let engine = copy_of(name);
        let before = Sqlite::peek(&engine.path()).unwrap();
        let writes = disk::count(|| migrate(&engine).unwrap()).count;
        assert!(writes > 20);
        for failing in (0..writes).flat_map(|first| [first..first + 1, first..usize::MAX]) {
            let engine = copy_of(name);

            _ = disk::failing(failing.clone(), || migrate(&engine));

            assert!(matches!(layout(&engine), (1, false) | (2, true)), "{name} {failing:?}");
            let store = Sqlite::open(&engine.path()).unwrap();
            assert_same(&store.load().unwrap().0, &before);
            let check = store.db.query_row("PRAGMA integrity_check", [], |row| row.get(0));
            assert_eq!(check, Ok("ok".to_owned()));
        }
    }
}

#[test]
fn a_migration_writes_the_same_however_long_the_log_is() {
    let writes = [0, 20_000].map(|more: u32| {
        let engine = copy_of(FIXTURES[1]);
        let lengthen = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < ?1)
                        INSERT INTO log SELECT 1000000 + i, hex(zeroblob(100)), zeroblob(32) FROM n";
        Connection::open(engine.path()).unwrap().execute(lengthen, [more]).unwrap();
        disk::count(|| drop(Sqlite::open(&engine.path()).unwrap())).count
    });
    assert_eq!(writes[0], writes[1]);
}

#[test]
fn the_head_that_format_1_noted_still_guards_the_migrated_store() {
    let old = serve(copy_of(FIXTURES[1]));
    let (identity, (revision, hash)) = (StoreIdentity::of(&old.ledger), old.position.head);
    for (revision, is_served) in [(revision, true), (revision + 1, false)] {
        let place = TempDir::new().unwrap();
        let folder = Folder::lock(place.path()).unwrap();
        let note = json!({ "identity": identity, "revision": revision, "hash": hash, "was_replaced": false });
        fs::write(folder.known_head(), note.to_string()).unwrap();

        let outcome = KnownHead::read(&folder).unwrap().check(old.store.reader(), &old.ledger);

        assert_eq!(outcome.is_ok(), is_served);
    }
}
