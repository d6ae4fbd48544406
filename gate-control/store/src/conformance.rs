//! What every store must do. Each engine runs all of it, through [`conformance_suite`].

use std::collections::BTreeMap;
use std::path::Path;

use model::api::{Action, ActionRequest};
use state::ledger::fixtures::{
    act, ask, assert_same, create, decision, founded, policy, run, step,
};
use state::ledger::{ApprovalAction, Digest, Entry, Ledger, Request};
use state::plane::ReceiptRecord;

use super::{Appended, Folder, Head, PAGE_BYTES, Sqlite, Storage};

pub(super) trait Engine {
    type Store: Storage;

    /// With a log of that one entry.
    fn found(first: &Entry, ledger: &mut Ledger) -> Self;

    fn open(&self) -> Self::Store;

    /// Takes a snapshot and removes erased text, now.
    fn tidy(&self, store: &mut Self::Store, ledger: &mut Ledger);

    fn holds(&self, text: &str) -> bool;

    fn back_up(&self, to: &Path);
}

macro_rules! conformance_suite {
    ($engine:ty) => {
        $crate::conformance::conformance_suite!(
            $engine:
            a_load_gives_the_same_ledger_wherever_the_snapshot_falls,
            an_append_behind_the_head_appends_nothing,
            pages_cover_the_log_once_and_in_order,
            texts_count_towards_a_page,
            an_append_of_megabytes_is_whole,
            receipts_outlast_the_process_and_the_last_one_counts,
            erased_text_is_gone_and_the_chain_still_verifies,
            approvals_keep_their_texts_until_their_grant_is_erased,
            a_backup_has_the_state_the_log_and_the_receipts
        );
    };
    ($engine:ty: $($case:ident),+) => {
        $(
            #[test]
            fn $case() {
                $crate::conformance::$case::<$engine>();
            }
        )+
    };
}
pub(super) use conformance_suite;

pub(super) struct Fixture<E: Engine> {
    pub(super) store: E::Store,
    pub(super) ledger: Ledger,
    pub(super) head: Head,
    pub(super) engine: E,
}

impl<E: Engine> Fixture<E> {
    pub(super) fn new() -> Self {
        let (mut ledger, first) = founded();
        let engine = E::found(&first, &mut ledger);
        let store = engine.open();
        Self { head: store.load().unwrap().1, store, ledger, engine }
    }

    pub(super) fn write(&mut self, requests: impl IntoIterator<Item = Request>) {
        let run = |request| run(&mut self.ledger, &request).unwrap();
        let entries = Vec::from_iter(requests.into_iter().map(run));
        match self.store.append(self.head, &entries).unwrap() {
            Appended::At(head) => self.head = head,
            Appended::Overtaken { .. } => panic!("overtaken"),
        }
    }

    pub(super) fn tidy(&mut self) {
        self.engine.tidy(&mut self.store, &mut self.ledger);
    }

    /// Asserts that `store` loads what has been written, and returns it.
    pub(super) fn check<S: Storage>(&self, store: S) -> S {
        let (loaded, head, _) = store.load().unwrap();
        assert_same(&loaded, &self.ledger);
        assert_eq!(head, self.head);
        self.verify(&store).unwrap();
        store
    }

    pub(super) fn verify(&self, store: &impl Storage) -> super::Result<()> {
        let mut verified = store.start()?;
        while verified != self.head {
            store.verify_page(&mut verified, &self.ledger)?;
        }
        Ok(())
    }

    fn save_receipt(&mut self, tokens_spent: u64) {
        let record =
            ReceiptRecord { revision: self.head.0, tokens_spent, ..ReceiptRecord::default() };
        self.store.save_receipts(&BTreeMap::from([(self.head.0, record)])).unwrap();
    }

    fn reopen(self) -> Self {
        self.store.close().unwrap();
        let store = self.engine.open();
        store.load().unwrap();
        Self { store, ..self }
    }
}

pub(super) fn because(name: &str, action: Action, reason: &str) -> Request {
    act(name, action, ActionRequest { reason: Some(reason.into()), ..Default::default() })
}

pub(super) fn numbered(numbers: std::ops::Range<u32>) -> impl Iterator<Item = Request> {
    numbers.map(|number| create(&format!("g{number}"), None))
}

pub(super) fn a_load_gives_the_same_ledger_wherever_the_snapshot_falls<E: Engine>() {
    let transfer = || ActionRequest { owner: Some("research".into()), ..Default::default() };
    let story = || {
        [
            create("a", Some(5)),
            create("a/b", None),
            act("a", Action::Transfer, transfer()),
            because("a/b", Action::Revoke, "done"),
            because("a/b", Action::Erase, "asked"),
            create("a/b", None),
            because("a", Action::Pause, "look"),
        ]
    };
    for snapshot_after in 0..story().len() {
        let mut fixture = Fixture::<E>::new();
        for (number, mut request) in story().into_iter().enumerate() {
            request.fresh_digest = Digest::of(number.to_string());
            fixture.write([request]);
            if number == snapshot_after {
                fixture.tidy();
            }
            fixture.check(fixture.engine.open());
        }
    }
}

pub(super) fn an_append_behind_the_head_appends_nothing<E: Engine>() {
    let mut fixture = Fixture::<E>::new();
    let mut late = fixture.engine.open();
    let (mut ledger, old_head, _) = late.load().unwrap();
    fixture.write([create("a", None)]);

    for entries in [Vec::new(), vec![run(&mut ledger, &create("b", None)).unwrap()]] {
        match late.append(old_head, &entries) {
            Ok(Appended::Overtaken { entries, head }) => {
                assert_eq!((entries.len(), head), (1, fixture.head));
            }
            outcome => assert!(outcome.is_err() && !late.is_shared(), "{outcome:?}"),
        }
    }
    fixture.check(fixture.engine.open());
}

pub(super) fn pages_cover_the_log_once_and_in_order<E: Engine>() {
    let mut fixture = Fixture::<E>::new();
    for numbers in [0..1, 1..400, 400..403, 403..700] {
        fixture.write(numbered(numbers));
    }
    fixture.tidy();
    let Fixture { store, head, engine: _engine, .. } = fixture.reopen();

    let mut read = Vec::new();
    while let page = store.read(read.len() as u64).unwrap()
        && !page.is_empty()
    {
        assert!(page.len() as u64 <= super::PAGE_ENTRIES);
        read.extend(page);
    }

    assert!(read.iter().map(|sealed| sealed.revision).eq(1..=head.0));
    for sealed in read.iter().step_by(67) {
        assert_eq!(store.hash_at(sealed.revision).unwrap(), Some(sealed.hash));
        assert_eq!(store.entry(sealed.revision).unwrap().unwrap().header.revision, sealed.revision);
    }
    for absent in [0, head.0 + 1, u64::MAX] {
        assert!(store.entry(absent).unwrap().is_none() && store.hash_at(absent).unwrap().is_none());
        assert!(store.receipt(absent).unwrap().is_none());
    }
}

pub(super) fn an_append_of_megabytes_is_whole<E: Engine>() {
    let mut fixture = Fixture::<E>::new();
    fixture.write(numbered(0..6_000));
    fixture.check(fixture.engine.open());
    fixture.tidy();
    fixture.check(fixture.engine.open());
}

pub(super) fn receipts_outlast_the_process_and_the_last_one_counts<E: Engine>() {
    let mut fixture = Fixture::<E>::new();
    fixture.write([create("a", None)]);
    let spent = |it: &Fixture<E>| it.store.receipt(it.head.0).unwrap().map(|it| it.tokens_spent);
    assert_eq!(spent(&fixture), None);

    fixture.save_receipt(1);
    fixture.save_receipt(2);

    assert_eq!(spent(&fixture), Some(2));
    assert_eq!(spent(&fixture.reopen()), Some(2));
}

pub(super) fn erased_text_is_gone_and_the_chain_still_verifies<E: Engine>() {
    let mut fixture = Fixture::<E>::new();
    let name = |number: usize| {
        format!("{}-{number}", if number.is_multiple_of(3) { "doomed" } else { "kept" })
    };
    // Enough to split SQLite's pages, which leaves copies behind.
    fixture.write((0..600).map(|number| create(&name(number), None)));
    fixture.tidy();
    let doomed = || (0..600).step_by(3).map(name);
    fixture.write(doomed().map(|name| because(&name, Action::Revoke, &"doomed too ".repeat(90))));
    assert!(fixture.engine.holds("doomed"));

    fixture.write(doomed().map(|name| act(&name, Action::Erase, ActionRequest::default())));

    for revision in [2, 602] {
        let entry = fixture.store.entry(revision).unwrap().unwrap();
        assert!(entry.note.is_none() && entry.changes[0].text.is_none(), "{entry:?}");
    }
    fixture.tidy();
    assert!(!fixture.engine.holds("doomed") && fixture.engine.holds("kept-599"));
    fixture.check(fixture.engine.open());
}

pub(super) fn texts_count_towards_a_page<E: Engine>() {
    let mut fixture = Fixture::<E>::new();
    fixture.write([policy(""), create("a", None), ask("a", "tool", "1")]);
    let (before, id) = (fixture.head.0, fixture.ledger.approvals().iter().next().unwrap().id);
    fixture.write(
        ["x", "y"].map(|it| step("key of a", id, ApprovalAction::SaveRun(it.repeat(PAGE_BYTES)))),
    );
    assert_eq!(fixture.store.read(before).unwrap().len(), 1);
}

pub(super) fn approvals_keep_their_texts_until_their_grant_is_erased<E: Engine>() {
    let mut fixture = Fixture::<E>::new();
    fixture.write([policy(""), create("a", None), create("b", None)]);
    fixture.write([ask("a", "doomed tool", "1"), ask("b", "kept tool", "1")]);
    let ids = Vec::from_iter(fixture.ledger.approvals().iter().map(|it| it.id));
    let save = |key, id, run: &str| step(key, id, ApprovalAction::SaveRun(run.into()));
    for request in [
        save("key of a", ids[0], "doomed run"),
        save("key of b", ids[1], "first run"),
        save("key of b", ids[1], "second run"),
        step("admin", ids[1], decision(false)),
        because("a", Action::Revoke, "done"),
        because("a", Action::Erase, "asked to"),
    ] {
        fixture.write([request]);
        fixture.check(fixture.engine.open());
        fixture.tidy();
        fixture.check(fixture.engine.open());
    }
    assert!(!fixture.engine.holds("doomed") && fixture.engine.holds("kept tool"));

    let folder = tempfile::tempdir().unwrap();
    let backup = folder.path().join("backup");
    Folder::blank(&backup).unwrap();
    fixture.engine.back_up(&backup);
    fixture.check(Sqlite::open(&backup).unwrap());
}

pub(super) fn a_backup_has_the_state_the_log_and_the_receipts<E: Engine>() {
    let mut fixture = Fixture::<E>::new();
    fixture.write(numbered(0..10));
    fixture.tidy();
    fixture.write([because("g1", Action::Revoke, "leaked")]);
    fixture.save_receipt(7);
    let (fixture, folder) = (fixture.reopen(), tempfile::tempdir().unwrap());
    let backup = folder.path().join("backup");
    Folder::blank(&backup).unwrap();

    fixture.engine.back_up(&backup);

    let copy = fixture.check(Sqlite::open(&backup).unwrap());
    assert_eq!(copy.receipt(fixture.head.0).unwrap().unwrap().tokens_spent, 7);
}
