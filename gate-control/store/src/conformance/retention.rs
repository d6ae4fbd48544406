//! Limits on the log.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use ledger::fixtures::{ask, create, policy};
use ledger::{Event, EvictedKey, Ledger, TrailKey};
use model::api::Action;

use super::evicted::{delegate, find};
use super::{Engine, Fixture, because};
use crate::{Reader, Retention, Storage};

pub const SMALL: Retention = Retention { max_bytes: Some(64 << 10), max_age: None };

impl<E: Engine> Fixture<E> {
    pub fn start(&self) -> u64 {
        self.store.reader().start().unwrap().0
    }

    /// Writes twice what [`SMALL`] keeps, about the grant `busy`, and prunes as it goes.
    pub fn turn_over(&mut self) {
        for _ in 0..8 {
            self.write((0..16).map(|_| because("busy", Action::Pause, &"long ".repeat(160))));
            self.tidy();
        }
    }
}

pub fn a_limit_on_size_prunes_the_oldest_and_keeps_what_is_needed<E: Engine>() {
    let mut fixture = Fixture::<E>::new().retain(SMALL);
    fixture.write([policy(""), create("busy", None), create("doomed", None)]);
    fixture.write([ask("doomed", "doomed tool", "1"), because("busy", Action::Pause, "old note")]);
    fixture.save_receipt(1);
    let old = fixture.revision();
    let mut fixture = fixture.reopen();

    fixture.turn_over();
    fixture.turn_over();

    let (start, reader) = (fixture.start(), fixture.store.reader());
    assert!((20..100).contains(&(fixture.revision() - start)), "{start}");
    assert!(reader.entry(start).unwrap().is_none() && reader.entry(start + 1).unwrap().is_some());
    assert!(reader.receipt(old).unwrap().is_none());
    assert!(
        fixture.search(TrailKey::kind("paused")).into_iter().eq(start + 1..=fixture.revision())
    );
    assert!(!fixture.engine.holds("old note") && fixture.engine.holds("doomed tool"));
    fixture.check(fixture.engine.open());
    fixture.checked_backup();

    fixture.write([Action::Revoke, Action::Erase].map(|action| because("doomed", action, "asked")));
    fixture.tidy();
    assert!(!fixture.engine.holds("doomed"));
    fixture.check(fixture.engine.open());
}

pub fn a_limit_on_age_prunes_only_what_a_snapshot_has<E: Engine>() {
    let (mut ledger, now) = (Ledger::default(), Timestamp::now());
    let days_ago = |days: i64| now - SignedDuration::from_hours(24 * days);
    let first = ledger.record(days_ago(40), vec![Event::Founded { origin: 7, history: 1 }.into()]);
    let mut engine = E::found(&first, &mut ledger);
    engine.retain(Retention { max_bytes: None, max_age: Some(Duration::from_secs(30 * 86_400)) });
    let mut store = engine.open();
    let mut fixture = Fixture { position: store.load().unwrap().1, store, ledger, engine };

    for (days, start) in [(39, 2), (35, 3), (20, 3), (0, 3)] {
        fixture.record(days_ago(days), Event::FleetPaused);
        assert!(fixture.start() < fixture.revision());
        fixture.check(fixture.engine.open());
        fixture.tidy();
        assert_eq!(fixture.start(), start);
        fixture.check(fixture.engine.open());
        fixture.checked_backup();
    }
}

pub fn only_delegated_grants_are_forgotten_with_their_eviction<E: Engine>() {
    let mut fixture = Fixture::<E>::new().retain(SMALL);
    fixture.write([create("busy", None), create("busy/by-operator", None)]);
    fixture.write([delegate("busy", "by-agent")]);
    let names = ["busy/by-operator", "busy/by-agent"];
    fixture.write(names.map(|name| because(name, Action::Complete, "done")));
    let found = |reader: &dyn Reader| {
        names.map(|name| find(reader, EvictedKey::named(name)).map(|it| it.grant.details.name))
    };
    // Their text outlasts the entries that created them.
    fixture.turn_over();
    fixture.evict();
    fixture.tidy();
    assert_eq!(found(fixture.store.reader()), names.map(|name| Some(name.to_owned())));
    assert_eq!(found(&fixture.checked_backup().0), found(fixture.store.reader()));

    fixture.turn_over();

    assert_eq!(found(fixture.store.reader()), [Some(names[0].to_owned()), None]);
    assert_eq!(found(&fixture.checked_backup().0), found(fixture.store.reader()));
    assert!(!fixture.engine.holds("by-agent"));
    fixture.check(fixture.engine.open());
}
