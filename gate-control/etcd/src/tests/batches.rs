//! The journal of accounts, which replicas share.

use ledger::fixtures::{START, create, run};
use ledger::{Commit, GrantId};
use store::conformance::Engine;
use store::conformance::accounts::reading;
use store::{Appended, Storage, records};

use super::{Fixture, PointInTime};

fn with_grant() -> (Fixture, GrantId) {
    let mut fixture = Fixture::new();
    fixture.enrol();
    fixture.write([create("a", None)]);
    let a = fixture.id("a");
    (fixture, a)
}

#[test]
fn a_large_batch_is_one_transaction_and_reaches_a_follower() {
    let (mut fixture, _) = with_grant();
    let mut follower = fixture.engine.open();
    let (_, old) = follower.load().unwrap();
    let readings = (1..30_000).map(|number| reading(GrantId(number << 40), number));
    let commit = fixture.batch(START, readings.collect());
    assert!(records::encode_batch(commit.batch.as_ref().unwrap()).unwrap().len() > 512 << 10);
    let kv = fixture.engine.kv();
    let before = PointInTime::take(&kv).unwrap().etcd_revision;

    fixture.commit(&commit);

    assert_eq!(PointInTime::take(&kv).unwrap().etcd_revision, before + 1);
    match follower.append(old, &Commit::default()).unwrap() {
        Appended::Overtaken { batches, .. } => assert!(batches == [commit.batch.unwrap()]),
        at => panic!("{at:?}"),
    }
}

#[test]
fn batches_take_nothing_from_the_trail_and_go_with_the_second_snapshot() {
    let (mut fixture, a) = with_grant();
    fixture.tidy();
    let (kv, mut sleeper) = (fixture.engine.kv(), fixture.engine.open());
    let (_, old) = sleeper.load().unwrap();
    let segments = || PointInTime::take(&kv).unwrap().manifest.segments;
    let trail_bytes = segments()[0].bytes;

    (1..=150).for_each(|output| fixture.report(START, vec![reading(a, output)]));
    fixture.tidy();

    let caught_up = sleeper.append(old, &Commit::default()).unwrap();
    assert!(matches!(caught_up, Appended::Overtaken { batches, .. } if batches.len() == 150));

    fixture.report(START, vec![reading(a, 151)]);
    fixture.tidy();

    assert_eq!(fixture.engine.under("batches/").len(), 1);
    assert!(segments().iter().map(|segment| segment.bytes).eq([trail_bytes]));
    assert!(sleeper.append(old, &Commit::default()).unwrap_err().to_string().contains("pruned"));
    fixture.check(sleeper);
}

#[test]
fn a_repeated_append_has_won_only_if_its_batch_is_there_too() {
    let (mut fixture, a) = with_grant();
    let (old, mut commit) = (fixture.position, fixture.batch(START, vec![reading(a, 1)]));
    // With no text, and so no salt, it has the same hash each time.
    commit.entries.push(fixture.ledger.record(START, Vec::new()));
    fixture.commit(&commit);
    fixture.report(START, vec![reading(a, 2)]);

    let repeated = fixture.store.append(old, &commit).unwrap();
    let entries_alone = fixture.store.append(old, &commit.entries.into()).unwrap();

    assert!(matches!(repeated, Appended::At(position) if position.batches == 1), "{repeated:?}");
    assert!(matches!(entries_alone, Appended::Overtaken { .. }), "{entries_alone:?}");
}

#[test]
fn a_batch_that_is_out_of_order_is_refused() {
    let (mut fixture, a) = with_grant();
    let mut commit = fixture.batch(START, vec![reading(a, 1)]);
    commit.batch.as_mut().unwrap().number += 1;
    commit.entries.push(run(&mut fixture.ledger, &create("b", None)).unwrap());

    assert!(fixture.store.append(fixture.position, &commit).is_err());

    assert_eq!(fixture.store.load().unwrap().1, fixture.position);
}
