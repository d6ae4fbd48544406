use model::api::{Action, ActionRequest};
use state::ledger::Ledger;
use state::ledger::fixtures::{act, assert_same, create};
use state::plane::ReceiptRecord;
use tempfile::TempDir;

use super::*;
use crate::conformance::{self, Engine, because, conformance_suite};
use crate::{Folder, Head, Storage};

type Fixture = conformance::Fixture<InFolder>;

struct InFolder(TempDir);

impl Engine for InFolder {
    type Store = Sqlite;

    fn found(first: &Entry, ledger: &mut Ledger) -> Self {
        let engine = Self(TempDir::new().unwrap());
        let path = engine.0.path().join("store");
        Folder::blank(&path).unwrap();
        let mut store = Sqlite::create(&path).unwrap();
        store.append(Head::default(), std::slice::from_ref(first)).unwrap();
        engine.tidy(&mut store, ledger);
        engine
    }

    fn open(&self) -> Sqlite {
        Sqlite::open(&self.0.path().join("store")).unwrap()
    }

    fn tidy(&self, store: &mut Sqlite, ledger: &mut Ledger) {
        store.snapshot(ledger.take_dirty_rows()).unwrap();
    }

    fn holds(&self, text: &str) -> bool {
        std::fs::read_dir(&self.0).unwrap().any(|file| {
            String::from_utf8_lossy(&std::fs::read(file.unwrap().path()).unwrap()).contains(text)
        })
    }

    fn back_up(&self, to: &Path) {
        Sqlite::copy(&self.0.path().join("store"), to).unwrap();
    }
}

conformance_suite!(InFolder);

#[test]
fn a_load_reads_nothing_of_the_log_before_its_snapshot() {
    let mut fixture = Fixture::new();
    fixture.write((0..20).map(|number| create(&format!("g{number}"), None)));
    fixture.tidy();
    fixture.store.db.execute("UPDATE log SET body = 'unreadable'", []).unwrap();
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
        fixture.verify(&fixture.store).unwrap();
        fixture.store.db.execute(tampering, []).unwrap();
        assert_eq!(fixture.verify(&fixture.store).unwrap_err().to_string(), complaint);
    }
}

#[test]
fn a_grant_that_lost_its_text_and_so_its_scope_does_not_load() {
    let mut fixture = Fixture::new();
    fixture.write([create("a", None)]);
    fixture.store.db.execute("DELETE FROM texts", []).unwrap();
    assert!(matches!(fixture.store.load(), Err(StoreError::Damaged(_))));
}

#[test]
fn an_append_is_synced_whatever_came_before_it() {
    const FULL: u8 = 2;
    let mut fixture = Fixture::new();
    let level =
        |it: &Fixture| it.store.db.pragma_query_value(None, "synchronous", |row| row.get(0));
    fixture.store.save_receipts(&BTreeMap::from([(1, ReceiptRecord::default())])).unwrap();
    assert_ne!(level(&fixture), Ok(FULL));

    fixture.write([create("a", None)]);

    assert_eq!(level(&fixture), Ok(FULL));
}
