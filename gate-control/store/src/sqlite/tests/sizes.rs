//! What busy accounts cost on disk, and what a large ledger costs to load.

use std::time::Instant;

use jiff::{SignedDuration, Timestamp};
use ledger::fixtures::assert_same;

use super::{Fixture, disk};
use crate::Storage;
use crate::conformance::accounts::reading;
use crate::conformance::numbered;

fn with_busy_grants(count: u32) -> Fixture {
    let mut fixture = Fixture::new();
    fixture.enrol();
    fixture.write(numbered(0..count));
    report_all(&mut fixture, Timestamp::now(), 100_000);
    fixture.tidy();
    fixture
}

fn report_all(fixture: &mut Fixture, at: Timestamp, output: u64) {
    fixture.report(at, fixture.ledger.tree().iter().map(|it| reading(it.id, output)).collect());
}

#[test]
fn a_day_of_a_thousand_busy_grants_takes_about_a_megabyte() {
    let mut fixture = with_busy_grants(1_000);
    let (before, now) = (fixture.bytes(), Timestamp::now());
    for hour in 1..=24_u32 {
        let at = now + SignedDuration::from_hours(hour.into());
        report_all(&mut fixture, at, 100_000 + 72_000 * u64::from(hour));
        fixture.tidy();
    }
    let grown = fixture.bytes() - before;
    println!("{grown} bytes");
    assert!(fixture.rows("usage") == 25_000 && grown < 1_200_000, "{grown}");
}

#[test]
fn ten_thousand_accounts_saved_every_five_seconds_write_under_a_third_of_a_megabyte_a_second() {
    const ACCOUNTS: u32 = 4_000;
    const BATCHES: u32 = 64;
    let mut fixture = with_busy_grants(ACCOUNTS);
    let writes = disk::count(|| {
        for batch in 1..=BATCHES {
            report_all(&mut fixture, Timestamp::now(), 100_000 + 20 * u64::from(batch));
            if fixture.ledger.is_snapshot_due(256) {
                fixture.tidy();
            }
        }
    });
    let each = writes.bytes / (ACCOUNTS * BATCHES) as usize;
    println!("{each} bytes for a reading, with its share of snapshots and checkpoints");
    assert!(each * 10_000 / 5 < 333_000, "{each}");
}

#[test]
#[ignore = "a measurement, for a release build"]
fn time_to_load_250_000_grants() {
    let mut fixture = Fixture::new();
    (0..250).for_each(|page| fixture.write(numbered(page * 1_000..(page + 1) * 1_000)));
    fixture.tidy();
    for _ in 0..3 {
        let began = Instant::now();
        let (ledger, _) = fixture.store.load().unwrap();
        println!("{:?}", began.elapsed());
        assert_same(&ledger, &fixture.ledger);
    }
}
