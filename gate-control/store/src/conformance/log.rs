//! The log, its texts and its receipts.

use ledger::fixtures::{act, ask, create, decision, policy, run, step};
use ledger::{ApprovalAction, Digest, GrantId, TrailKey};
use model::api::{Action, ActionRequest};

use super::{Engine, Fixture, because, numbered};
use crate::{Appended, PAGE_BYTES, PAGE_ENTRIES, Reader, Storage};

pub fn a_load_gives_the_same_ledger_wherever_the_snapshot_falls<E: Engine>() {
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

pub fn an_append_behind_the_head_appends_nothing<E: Engine>() {
    let mut fixture = Fixture::<E>::new();
    let mut late = fixture.engine.open();
    let (mut ledger, old) = late.load().unwrap();
    fixture.write([create("a", None)]);

    for entries in [Vec::new(), vec![run(&mut ledger, &create("b", None)).unwrap()]] {
        match late.append(old, &entries.into()) {
            Ok(Appended::Overtaken { entries, position, .. }) => {
                assert_eq!((entries.len(), position), (1, fixture.position));
            }
            outcome => assert!(outcome.is_err() && !late.is_shared(), "{outcome:?}"),
        }
    }
    fixture.check(fixture.engine.open());
}

pub fn pages_cover_the_log_once_and_in_order<E: Engine>() {
    let mut fixture = Fixture::<E>::new();
    for numbers in [0..1, 1..400, 400..403, 403..700] {
        fixture.write(numbered(numbers));
    }
    fixture.tidy();
    let fixture = fixture.reopen();
    let (store, head) = (fixture.store.reader(), fixture.position.head);

    let mut read = Vec::new();
    while let page = store.read(read.len() as u64).unwrap()
        && !page.is_empty()
    {
        assert!(page.len() as u64 <= PAGE_ENTRIES);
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

pub fn an_append_of_megabytes_is_whole<E: Engine>() {
    let mut fixture = Fixture::<E>::new();
    fixture.write(numbered(0..6_000));
    fixture.check(fixture.engine.open());
    fixture.tidy();
    fixture.check(fixture.engine.open());
}

pub fn receipts_outlast_the_process_and_the_last_one_counts<E: Engine>() {
    let mut fixture = Fixture::<E>::new();
    fixture.write([create("a", None)]);
    let spent = |it: &Fixture<E>| {
        it.store.reader().receipt(it.revision()).unwrap().map(|it| it.tokens_spent)
    };
    assert_eq!(spent(&fixture), None);

    fixture.save_receipt(1);
    fixture.save_receipt(2);

    assert_eq!(spent(&fixture), Some(2));
    assert_eq!(spent(&fixture.reopen()), Some(2));
}

pub fn erased_text_is_gone_and_the_chain_still_verifies<E: Engine>() {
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
        let entry = fixture.store.reader().entry(revision).unwrap().unwrap();
        assert!(entry.note.is_none() && entry.changes[0].text.is_none(), "{entry:?}");
    }
    fixture.tidy();
    assert!(!fixture.engine.holds("doomed") && fixture.engine.holds("kept-599"));
    fixture.check(fixture.engine.open());
}

pub fn texts_count_towards_a_page<E: Engine>() {
    let mut fixture = Fixture::<E>::new();
    fixture.write([policy(""), create("a", None), ask("a", "tool", "1")]);
    let (before, id) = (fixture.revision(), fixture.ledger.approvals().iter().next().unwrap().id);
    fixture.write(
        ["x", "y"].map(|it| step("key of a", id, ApprovalAction::SaveRun(it.repeat(PAGE_BYTES)))),
    );
    assert_eq!(fixture.store.reader().read(before).unwrap().len(), 1);
}

pub fn approvals_keep_their_texts_until_their_grant_is_erased<E: Engine>() {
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
    fixture.checked_backup();
}

pub fn a_backup_has_the_state_the_log_and_the_receipts<E: Engine>() {
    let mut fixture = Fixture::<E>::new();
    fixture.write(numbered(0..10));
    fixture.tidy();
    fixture.write([because("g1", Action::Revoke, "leaked")]);
    fixture.save_receipt(7);
    let fixture = fixture.reopen();

    let (copy, _folder) = fixture.checked_backup();

    assert_eq!(copy.receipt(fixture.revision()).unwrap().unwrap().tokens_spent, 7);
}

pub fn a_search_finds_every_entry_with_the_key_on_both_sides_of_the_snapshot<E: Engine>() {
    let mut fixture = Fixture::<E>::new();
    fixture.write([create("a", None), create("a/b", None)]);
    let (a, b) = (fixture.id("a"), fixture.id("a/b"));
    let (mut about_b, mut pauses) = (vec![fixture.revision()], Vec::new());
    // More than a page of hits is indexed, and more than a page of others lies between two hits.
    for (round, hits) in [(0, 300), (1, 1), (2, 2)] {
        fixture.write(numbered(round * 600..(round + 1) * 600));
        let first = fixture.revision() + 1;
        fixture.write((0..hits).map(|_| because("a/b", Action::Pause, "look")));
        pauses.extend(first..=fixture.revision());
        if round < 2 {
            fixture.tidy();
        }
    }
    about_b.extend(&pauses);
    let fixture = fixture.reopen();

    let under_a = [&[2][..], &about_b].concat();
    for (key, wanted) in [
        (TrailKey::kind("paused"), pauses),
        (TrailKey::grant(b), about_b),
        (TrailKey::grant(a), under_a),
        (TrailKey::grant(GrantId(1)), Vec::new()),
    ] {
        for found in [fixture.search(key), fixture.search_backwards(&[TrailKey(1), key])] {
            assert!(found.is_sorted_by(|one, next| one < next), "{key:?}");
            assert!(wanted.iter().all(|revision| found.contains(revision)), "{key:?}");
            assert!((found.len() as u64) < fixture.revision() * 3 / 4, "{key:?} used no index");
        }
    }
    assert_eq!(fixture.search_backwards(&[]), Vec::from_iter(1..=fixture.revision()));
}

pub fn a_tasks_note_is_erased_with_any_of_its_grants<E: Engine>() {
    // The last child is erased before the task reaches it, or after.
    for chunks_before in [0, 1, usize::MAX] {
        let mut fixture = Fixture::<E>::new();
        fixture.ledger.bounds.chunk = 100;
        fixture.write([create("top", None), create("other", None)]);
        fixture.write((0..300).map(|number| create(&format!("top/g{number}"), None)));
        fixture.write([because("top/g299", Action::Revoke, "done")]);
        let (owner, reason) = (Some("research".into()), Some("doomed note".into()));
        let body = ActionRequest { owner, reason, ..ActionRequest::default() };
        fixture.write([act("top", Action::Transfer, body)]);
        let task = fixture.revision();
        let has_note = |it: &Fixture<E>| it.entry(task).note.is_some();
        fixture.advance_tasks(chunks_before);
        assert_eq!(fixture.ledger.is_under_way(task), chunks_before < 3);

        fixture
            .write([because("other", Action::Revoke, "x"), because("other", Action::Erase, "x")]);
        assert!(has_note(&fixture));
        fixture.write([because("top/g299", Action::Erase, "asked")]);

        assert!(!has_note(&fixture));
        fixture.check(fixture.engine.open());
        fixture.tidy();
        assert!(!fixture.engine.holds("doomed"));
        fixture.advance_tasks(usize::MAX);
        fixture.check(fixture.engine.open());
    }
}
