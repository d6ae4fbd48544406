//! A restore, from the backup to the store that is served.

use jiff::Timestamp;
use ledger::{EvictedKey, TrailKey};
use life_cycle::{Location, lock, restore};
use model::api::Action;
use tempfile::TempDir;

use super::Fixture;
use crate::conformance::accounts::{reading, row};
use crate::conformance::{Engine, because, numbered};
use crate::{Folder, Sqlite, Storage};

#[test]
fn a_restore_folds_what_the_backup_had_staged_and_counts_its_tail() {
    let (mut fixture, now) = (Fixture::new(), Timestamp::now());
    fixture.enrol();
    fixture.write(numbered(0..300));
    let busy = fixture.id("g0");
    fixture.write([because("g1", Action::Revoke, "done")]);
    fixture.evict();
    fixture.report(now, vec![reading(busy, 2)]);
    fixture.store.snapshot(fixture.ledger.take_snapshot());
    while fixture.rows("pieces WHERE is_last") == 0 {
        fixture.round();
    }
    fixture.report(now, vec![reading(busy, 5)]);
    let place = TempDir::new().unwrap();
    let (backup, data) = (place.path().join("backup"), place.path().join("data"));
    Folder::blank(&backup).unwrap();
    fixture.engine.back_up(&backup);

    assert_eq!(restore(&backup, &data).unwrap().grants, 299);

    let folder = lock(&data).unwrap();
    let store = Sqlite::open(&folder.store()).unwrap();
    assert_eq!(store.db.query_row("SELECT count(*) FROM pieces", [], |row| row.get(0)), Ok(0));
    assert_eq!(store.usage().unwrap(), [row(now, busy, 5)]);
    store.close().unwrap();
    let location = Location::new(&folder, None, Default::default()).unwrap();
    let (served, _) = location.open(&folder).unwrap();
    let reader = served.shared_reader();
    assert_eq!(reader.find(&[TrailKey::kind("restored")], 0).unwrap().entries.len(), 1);
    assert_eq!(reader.evicted(&[EvictedKey::named("g1")]).unwrap().len(), 1);
}
