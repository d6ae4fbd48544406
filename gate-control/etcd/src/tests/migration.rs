//! A store that the last release of format 1 wrote.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Barrier;
use std::{fs, thread};

use ledger::fixtures::START;
use ledger::{Commit, Event, TrailKey};
use serde_json::Value;
use store::conformance::Engine;
use store::conformance::accounts::reading;
use store::{Appended, Storage, StoreError};

use super::{Fixture, Member};
use crate::keys::put;

const HEAD: &str = "/haltgate/news/head";

/// Loaded, and not yet appended to. Also returns its keys.
fn format_1() -> (Fixture, BTreeMap<String, Vec<u8>>) {
    let path = "../tests/fixtures/format-1-d80107b/etcd/keys.json";
    let json = fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join(path)).unwrap();
    let keys: BTreeMap<String, String> = serde_json::from_slice(&json).unwrap();
    let keys = BTreeMap::from_iter(keys.into_iter().map(|(key, value)| (key, from_base64(&value))));
    let engine = Member::start();
    let puts = keys.iter().map(|(key, value)| put(key.clone(), value.clone()));
    engine.kv().write_if(&[], puts.collect()).unwrap();
    let mut store = engine.open();
    let (ledger, position) = store.load().unwrap();
    (Fixture { store, ledger, position, engine }, keys)
}

fn from_base64(text: &str) -> Vec<u8> {
    let digits = Vec::from_iter(('A'..='Z').chain('a'..='z').chain('0'..='9').chain(['+', '/']));
    let sixes = text.chars().filter_map(|digit| digits.iter().position(|it| *it == digit));
    let bits = Vec::from_iter(
        sixes.flat_map(|six| (0..6).rev().map(move |at| u8::from((six >> at) & 1 == 1))),
    );
    bits.chunks_exact(8).map(|bits| bits.iter().fold(0, |byte, bit| byte << 1 | bit)).collect()
}

#[test]
fn the_first_append_changes_the_head_alone_though_replicas_race() {
    let (fixture, mut before) = format_1();
    fixture.checked_backup();
    let replicas = [(); 3].map(|()| fixture.check(fixture.engine.open()));
    assert!(fixture.engine.under("") == before);

    let (barrier, position) = (&Barrier::new(replicas.len()), fixture.position);
    thread::scope(|scope| {
        for mut replica in replicas {
            scope.spawn(move || {
                barrier.wait();
                let outcome = replica.append(position, &Commit::default()).unwrap();
                assert!(matches!(outcome, Appended::At(at) if at == position), "{outcome:?}");
            });
        }
    });

    let mut after = fixture.engine.under("");
    let format = |head: Vec<u8>| serde_json::from_slice::<Value>(&head).unwrap()["format"].clone();
    assert_eq!([before.remove(HEAD), after.remove(HEAD)].map(|it| format(it.unwrap())), [1, 2]);
    assert!(before == after);
    fixture.check(fixture.engine.open());
}

#[test]
fn a_migrated_store_takes_batches_and_is_searched_whole() {
    let (mut fixture, _) = format_1();
    let (team, migrated_at) = (fixture.id("team"), fixture.revision());
    let is_creation = |revision: &u64| {
        fixture.entry(*revision).changes.iter().any(|change| change.event.kind() == "created")
    };
    let creations = Vec::from_iter((1..=migrated_at).filter(is_creation));

    fixture.enrol();
    fixture.report(START, vec![reading(team, 3)]);
    fixture.record(START, Event::FleetPaused);
    fixture.check(fixture.engine.open());
    fixture.tidy();

    fixture.check(fixture.engine.open());
    assert_eq!(fixture.usage().len(), 1);
    let found = fixture.search(TrailKey::kind("created"));
    assert!(creations.len() > 5 && creations.iter().all(|it| found.contains(it)), "{found:?}");
}

#[test]
fn a_head_that_is_put_back_to_format_1_or_is_newer_stops_the_replica() {
    let (mut fixture, keys) = format_1();
    fixture.commit(&Commit::default());
    let (kv, old) = (fixture.engine.kv(), String::from_utf8(keys[HEAD].clone()).unwrap());
    let mut check_with = |head: String| {
        kv.write_if(&[], vec![put(HEAD.into(), head)]).unwrap();
        fixture.store.append(fixture.position, &Commit::default()).unwrap_err()
    };

    assert!(matches!(check_with(old.clone()), StoreError::Damaged(_)));
    let newer = old.replace(r#""format":1"#, r#""format":3"#);
    assert!(matches!(check_with(newer), StoreError::Newer(3)));
}
