//! Grants that have left memory.

use ledger::fixtures::{create, request};
use ledger::{Command, Digest, EvictedGrant, EvictedKey, Request, Stage};
use model::api::{Action, NewGrant};

use super::{Engine, Fixture, because};
use crate::{Reader, Storage};

/// The agent of `parent` creates a grant whose key is `key of PARENT/NAME`.
pub fn delegate(parent: &str, name: &str) -> Request {
    let command = Command::Create(NewGrant { name: name.into(), ..NewGrant::default() });
    request(&format!("key of {parent}"), command, &format!("key of {parent}/{name}"))
}

pub fn find(reader: &dyn Reader, key: EvictedKey) -> Option<EvictedGrant> {
    let mut found = reader.evicted(&[key]).unwrap();
    assert!(found.len() <= 1, "{found:?}");
    found.pop()
}

fn names(found: Vec<EvictedGrant>) -> Vec<String> {
    let mut names = Vec::from_iter(found.into_iter().map(|it| it.grant.details.name));
    names.sort();
    names
}

pub fn evicted_grants_are_found_by_id_name_key_and_path<E: Engine>() {
    let mut fixture = Fixture::<E>::new();
    fixture.write(["a", "a/b", "a/live", "z"].map(|name| create(name, None)));
    fixture.write([delegate("a/b", "c")]);
    let [a, b, c] = ["a", "a/b", "a/b/c"].map(|name| fixture.id(name));
    fixture.write(["a/b", "z"].map(|name| because(name, Action::Revoke, "done")));
    let grant = fixture.ledger.tree().get(b).unwrap().clone();
    let wanted = Some(EvictedGrant { grant, path: vec![a, b], name_digest: Digest::of("a/b") });
    let check = |reader: &dyn Reader| {
        let key_of = |name| EvictedKey::Key(Digest::of(format!("key of {name}")));
        for key in [EvictedKey::Id(b), EvictedKey::named("a/b"), key_of("a/b")] {
            let mut found = find(reader, key);
            // It is not stored.
            found.iter_mut().for_each(|it| it.grant.live_below = 1);
            assert_eq!(found, wanted);
        }
        for key in [EvictedKey::Id(a), EvictedKey::named("a/live"), key_of("a/b/c")] {
            assert_eq!(find(reader, key), None);
        }
        assert_eq!(find(reader, EvictedKey::named("a/b/c")).unwrap().path, [a, b, c]);
        let under = |path: &[_], most| names(reader.evicted_under(path, most).unwrap());
        assert_eq!(under(&[a], 9), ["a/b", "a/b/c"]);
        assert_eq!(under(&[a, b, c], 9), ["a/b/c"]);
        assert_eq!((under(&[a], 1).len(), under(&[b], 9).len()), (1, 0));
    };

    fixture.evict();

    assert_eq!(fixture.ledger.tree().len(), 2);
    for _ in 0..2 {
        check(fixture.store.reader());
        check(fixture.check(fixture.engine.open()).reader());
        let (copy, _folder) = fixture.checked_backup();
        check(&copy);
        let page = copy.all_evicted(None).unwrap();
        assert_eq!(copy.all_evicted(page.last().map(|it| it.grant.id)).unwrap(), []);
        assert_eq!(names(page), ["a/b", "a/b/c", "z"]);
        fixture.tidy();
    }
}

pub fn evicted_grants_are_rewritten_and_erased<E: Engine>() {
    let mut fixture = Fixture::<E>::new();
    fixture.ledger.bounds.chunk = 2;
    fixture.write(["doomed", "kept"].map(|name| create(name, None)));
    fixture.write((0..5).map(|number| delegate("doomed", &format!("c{number}"))));
    let ids = ["doomed", "doomed/c4", "kept"].map(|name| fixture.id(name));
    fixture.write([because("doomed/c4", Action::Complete, "doomed note")]);
    fixture.write(["doomed", "kept"].map(|name| because(name, Action::Revoke, "done")));
    fixture.evict();
    fixture.tidy();
    let get = |it: &Fixture<E>, index: usize| {
        find(it.store.reader(), EvictedKey::Id(ids[index])).unwrap().grant
    };

    fixture.write([because("kept", Action::Archive, "tidy")]);
    fixture.write([because("doomed", Action::Erase, "asked")]);
    fixture.advance_tasks(usize::MAX);

    let kept = get(&fixture, 2);
    assert_eq!((kept.stage, &*kept.details.name), (Stage::Archived, "kept"));
    for erased in [get(&fixture, 0), get(&fixture, 1)] {
        assert_eq!((erased.stage, erased.details), (Stage::Erased, Default::default()));
    }
    assert_eq!(find(fixture.store.reader(), EvictedKey::named("doomed/c4")), None);
    assert_eq!(fixture.store.reader().evicted_under(&ids[..1], 9).unwrap(), []);
    fixture.check(fixture.engine.open());
    fixture.tidy();
    assert!(!fixture.engine.holds("doomed") && fixture.engine.holds("kept"));
    assert_eq!(find(&fixture.checked_backup().0, EvictedKey::Id(ids[2])).unwrap().grant, kept);
}
