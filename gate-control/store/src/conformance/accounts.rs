//! The journal of accounts, and the usage that comes of it.

use jiff::{SignedDuration, Timestamp};
use ledger::fixtures::{START, create, run};
use ledger::{
    Account, AccountBatch, Commit, Event, GateId, GrantId, ModelUsage, Reading, Tokens, UsageKey,
};
use model::api::Action;

use super::{Engine, Fixture, because};
use crate::{Appended, Storage, UsageRow};

pub const GATE: GateId = GateId(0xc1);

type Step<'a, E> = &'a dyn Fn(&mut Fixture<E>);

impl<E: Engine> Fixture<E> {
    pub fn record(&mut self, at: Timestamp, event: Event) {
        let entry = self.ledger.record(at, vec![event.into()]);
        self.commit(&vec![entry].into());
    }

    pub fn enrol(&mut self) {
        self.record(
            START,
            Event::GateEnrolled {
                gate: GATE,
                name: "gate".into(),
                stream: 0,
                token: String::new(),
            },
        );
    }

    /// Applies it to the ledger alone.
    pub fn batch(&mut self, at: Timestamp, readings: Vec<Reading>) -> Commit {
        let (number, after) = (self.position.batches + 1, self.revision());
        let batch = AccountBatch { number, after, at, readings, meters: Vec::new() };
        self.ledger.apply_batch(&batch);
        Commit { batch: Some(batch), ..Commit::default() }
    }

    pub fn report(&mut self, at: Timestamp, readings: Vec<Reading>) {
        let commit = self.batch(at, readings);
        self.commit(&commit);
    }

    /// The store's usage, in the order of [`crate::Sqlite::usage`].
    pub fn usage(&self) -> Vec<UsageRow> {
        let mut rows = self.engine.usage();
        rows.sort_by_key(|row| (row.start_hour, row.hours, row.grant, row.model.clone()));
        rows
    }
}

/// So far, the grant has had that many output tokens of the model `m`, and twice as many in prompts.
pub fn reading(grant: GrantId, output: u64) -> Reading {
    let account = Account { unmetered: 3 * output, ..Account::default() };
    let models =
        vec![ModelUsage { model: "m".into(), tokens: Tokens { prompt: 2 * output, output } }];
    Reading { gate: GATE, grant, account, models }
}

/// What readings that grew by `output` in that hour come to.
pub fn row(at: Timestamp, grant: GrantId, output: u64) -> UsageRow {
    let key = UsageKey { hour: UsageKey::hour_of(at), grant, model: "m".into() };
    UsageRow::hourly((key, Tokens { prompt: 2 * output, output }))
}

pub fn batches_replay_in_order_wherever_the_snapshot_falls<E: Engine>() {
    let now = Timestamp::now();
    // A batch that was replayed too early or too late would find no account, or leave one open.
    let steps: [Step<'_, E>; 8] = [
        &|it| it.enrol(),
        &|it| it.write([create("a", Some(100)), create("a/b", None)]),
        &|it| it.report(now, vec![reading(it.id("a/b"), 1)]),
        &|it| {
            let account = Account { lent: 50, spent: 5, ..Account::default() };
            it.report(now, vec![Reading { account, ..reading(it.id("a"), 0) }]);
        },
        &|it| {
            let mut commit = it.batch(now, vec![reading(it.id("a/b"), 4)]);
            let closed = Event::GateClosed { gate: GATE };
            commit.entries.push(it.ledger.record(START, vec![closed.into()]));
            it.commit(&commit);
        },
        &|it| it.enrol(),
        &|it| it.report(now, vec![reading(it.id("a/b"), 2)]),
        &|it| it.write([because("a", Action::Pause, "look")]),
    ];
    for snapshot_after in 0..steps.len() {
        let mut fixture = Fixture::<E>::new();
        for (number, step) in steps.iter().enumerate() {
            step(&mut fixture);
            if number == snapshot_after {
                fixture.tidy();
            }
            fixture.check(fixture.engine.open());
        }
        assert_eq!(fixture.position.batches, 4);
        assert_eq!(fixture.ledger.tree().named("a").unwrap().usage.spent, 12 + 5 + 6);
    }
}

pub fn an_append_behind_the_last_batch_appends_no_entry<E: Engine>() {
    let mut fixture = Fixture::<E>::new();
    fixture.enrol();
    fixture.write([create("a", None)]);
    let mut late = fixture.engine.open();
    let (mut ledger, old) = late.load().unwrap();
    fixture.report(START, vec![reading(fixture.id("a"), 1)]);

    for entries in [Vec::new(), vec![run(&mut ledger, &create("b", None)).unwrap()]] {
        match late.append(old, &entries.into()) {
            Ok(Appended::Overtaken { batches, entries, position }) => {
                assert_eq!((batches.len(), entries.len(), position), (1, 0, fixture.position));
            }
            outcome => assert!(outcome.is_err() && !late.is_shared(), "{outcome:?}"),
        }
    }
    fixture.check(fixture.engine.open());
}

pub fn usage_is_counted_once_across_loads_and_backups<E: Engine>() {
    let mut fixture = Fixture::<E>::new();
    fixture.enrol();
    fixture.write([create("a", None)]);
    let (a, now) = (fixture.id("a"), Timestamp::now());
    let earlier = now - SignedDuration::from_hours(1);
    fixture.report(earlier, vec![reading(a, 10)]);
    fixture.report(now, vec![reading(a, 11)]);
    fixture.tidy();
    fixture.report(now, vec![reading(a, 11)]);
    fixture.report(now, vec![reading(a, 15)]);
    let mut fixture = fixture.reopen().reopen();
    let wanted = [row(earlier, a, 10), row(now, a, 5)];

    // As a restore does.
    let (mut copy, _folder) = fixture.checked_backup();
    copy.write_snapshot(copy.load().unwrap().0.take_snapshot()).unwrap();
    assert_eq!(copy.usage().unwrap(), wanted);

    for _ in 0..2 {
        fixture.tidy();
        assert_eq!(fixture.usage(), wanted);
        fixture = fixture.reopen();
    }
}

pub fn old_hours_become_days<E: Engine>() {
    let mut fixture = Fixture::<E>::new();
    fixture.enrol();
    fixture.write([create("a", None)]);
    let (a, today) = (fixture.id("a"), UsageKey::hour_of(Timestamp::now()) / 24 * 24);
    let at = |days_ago: i64, hour: i64| {
        Timestamp::from_second((today - days_ago * 24 + hour) * 3600).unwrap()
    };
    for (time, output) in [(at(10, 0), 1), (at(10, 23), 3), (at(9, 0), 7), (at(5, 3), 15)] {
        fixture.report(time, vec![reading(a, output)]);
    }

    fixture.tidy();

    let days = [row(at(10, 0), a, 3).into_day(), row(at(9, 0), a, 4).into_day()];
    let wanted = [&days[..], &[row(at(5, 3), a, 8)]].concat();
    assert_eq!(fixture.usage(), wanted);
    assert_eq!(fixture.checked_backup().0.usage().unwrap(), wanted);
}
