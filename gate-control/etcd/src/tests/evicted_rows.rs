//! The rows of evicted grants, when appends lose and requests come late, and across a restore.

use jiff::Timestamp;
use ledger::fixtures::{START, create, request};
use ledger::{Command, Commit, EvictedKey, Stage};
use model::api::{Action, NewGrant};
use store::conformance::accounts::{reading, row};
use store::conformance::evicted::{delegate, find};
use store::conformance::retention::SMALL;
use store::conformance::{Engine, because};
use store::{Appended, Reader, Storage};

use super::Fixture;
use crate::{Destination, evicted};

fn with_ended_grant() -> Fixture {
    let mut fixture = Fixture::new();
    fixture.write([create("doomed", None), because("doomed", Action::Revoke, "done")]);
    fixture
}

/// What another replica would append to evict it.
fn rival_eviction(fixture: &Fixture) -> Commit {
    let (mut ledger, _) = fixture.engine.open().load().unwrap();
    let (entry, evicted) = ledger.evict(START, ledger.evictable(u64::MAX, START));
    Commit { entries: vec![entry], evicted, ..Commit::default() }
}

#[test]
fn an_eviction_behind_the_head_writes_no_row() {
    let mut fixture = with_ended_grant();
    let (old, late) = (fixture.position, rival_eviction(&fixture));
    fixture.write([because("doomed", Action::Erase, "asked")]);

    assert!(matches!(fixture.store.append(old, &late).unwrap(), Appended::Overtaken { .. }));

    assert!(fixture.engine.under("evicted/").is_empty());
}

#[test]
fn the_row_of_an_eviction_that_lost_is_erased_with_its_grant() {
    for is_evicted_later in [false, true] {
        let mut fixture = with_ended_grant();
        let (kv, lost) = (fixture.engine.kv(), rival_eviction(&fixture));
        evicted::add(&kv, &lost.evicted, 3, |writes| kv.write_if(&[], writes)).unwrap();
        assert_eq!(fixture.checked_backup().0.all_evicted(None).unwrap(), []);

        fixture.write([because("doomed", Action::Erase, "asked")]);
        if is_evicted_later {
            fixture.evict();
        }
        fixture.tidy();

        assert!(!fixture.engine.holds("doomed"));
        assert!(
            ["name/", "path/"]
                .iter()
                .all(|it| fixture.engine.under(&format!("evicted/{it}")).is_empty())
        );
        assert_eq!(fixture.engine.under("evicted/key/").len(), 1);
    }
}

#[test]
fn a_late_rewrite_undoes_neither_a_later_one_nor_an_erasure() {
    let mut fixture = with_ended_grant();
    let (kv, key) = (fixture.engine.kv(), EvictedKey::Id(fixture.id("doomed")));
    fixture.evict();
    let (evicted_at, old) = (fixture.revision(), [find(fixture.store.reader(), key).unwrap()]);
    let stage = |it: &Fixture| find(it.store.reader(), key).unwrap().grant.stage;

    fixture.write([because("doomed", Action::Archive, "tidy")]);
    evicted::rewrite(&kv, &old, evicted_at).unwrap();
    assert_eq!(stage(&fixture), Stage::Archived);

    fixture.write([because("doomed", Action::Erase, "asked")]);
    fixture.advance_tasks(usize::MAX);
    evicted::rewrite(&kv, &old, fixture.revision() + 1).unwrap();
    assert_eq!(stage(&fixture), Stage::Erased);
    fixture.tidy();
    assert!(!fixture.engine.holds("doomed"));
}

#[test]
fn a_whole_chunk_of_large_grants_is_evicted_found_and_erased() {
    let mut fixture = Fixture::new();
    let names = Vec::from_iter((0..300).map(|number| format!("top/g{number}")));
    let large = |name: &String| {
        let models = (0..32).map(|number| format!("doomed-{number:0240}")).collect();
        let new = NewGrant { name: name.clone(), models, ..NewGrant::default() };
        request("admin", Command::Create(new), name)
    };
    fixture.write([create("top", None)]);
    fixture.write(names.iter().map(large));
    fixture.write([because("top", Action::Revoke, "done")]);

    fixture.evict();

    let keys = Vec::from_iter(names.iter().map(|name| EvictedKey::named(name)));
    assert_eq!(fixture.store.reader().evicted(&keys).unwrap().len(), 300);
    assert_eq!(fixture.checked_backup().0.evicted(&keys).unwrap().len(), 300);
    fixture.write([because("top", Action::Erase, "asked")]);
    fixture.advance_tasks(usize::MAX);
    fixture.tidy();
    assert!(!fixture.engine.holds("doomed"));
    assert_eq!(fixture.engine.under("evicted/id/").len(), 301);
}

#[test]
fn a_restore_has_the_usage_and_the_evicted_grants_of_the_log_that_it_keeps() {
    let mut fixture = Fixture::new();
    fixture.enrol();
    fixture.write([create("busy", None), create("busy/by-operator", None)]);
    fixture.write([delegate("busy", "old"), delegate("busy", "new")]);
    let names = ["busy/by-operator", "busy/old", "busy/new"];
    let (busy, now) = (fixture.id("busy"), Timestamp::now());
    fixture.report(now, vec![reading(busy, 2)]);
    fixture.write(names[..2].iter().map(|name| because(name, Action::Complete, "done")));
    fixture.evict();
    (0..3).for_each(|_| fixture.turn_over());
    fixture.write([because(names[2], Action::Complete, "done")]);
    fixture.evict();
    fixture.report(now, vec![reading(busy, 5)]);
    let (copy, _folder) = fixture.checked_backup();

    fixture.engine.options.prefix = "/restored".into();
    fixture.engine.retain(SMALL);
    Destination::find(&fixture.engine.options).unwrap().fill(&copy).unwrap();

    fixture.store = fixture.check(fixture.engine.open());
    let found =
        |it: &Fixture| names.map(|name| find(it.store.reader(), EvictedKey::named(name)).is_some());
    assert_eq!(found(&fixture), [true, false, true]);
    assert_eq!(fixture.usage(), [row(now, busy, 5)]);
    fixture.report(now, vec![reading(busy, 6)]);
    fixture.turn_over();
    assert_eq!((found(&fixture), fixture.usage()), ([true, false, false], vec![row(now, busy, 6)]));
}
