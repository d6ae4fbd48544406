use tempfile::TempDir;

use super::*;
use crate::api::types::{Action, ActionRequest};
use crate::ledger::Request;
use crate::ledger::tests::{act, assert_same, create, founded, run};
use crate::store::Folder;

struct Fixture {
    folder: TempDir,
    store: Store,
    ledger: Ledger,
    head: Head,
}

impl Fixture {
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let path = folder.path().join("store");
        Folder::blank(&path).unwrap();
        let (mut store, (ledger, first)) = (Store::create(&path).unwrap(), founded());
        let head = store.append(Head::default(), &[first]).unwrap();
        let mut fixture = Self { folder, store, ledger, head };
        fixture.snapshot();
        fixture
    }

    fn write(&mut self, requests: impl IntoIterator<Item = Request>) {
        let entries = Vec::from_iter(
            requests.into_iter().map(|request| run(&mut self.ledger, &request).unwrap()),
        );
        self.head = self.store.append(self.head, &entries).unwrap();
    }

    fn snapshot(&mut self) {
        self.store.snapshot(self.ledger.take_dirty_rows()).unwrap();
    }

    fn verify(&self) -> Result<()> {
        let mut verified = Head::default();
        while verified != self.head {
            self.store.verify_page(&mut verified, &self.ledger)?;
        }
        Ok(())
    }

    fn holds(&self, text: &str) -> bool {
        let mut files = std::fs::read_dir(self.folder.path()).unwrap();
        files.any(|file| {
            String::from_utf8_lossy(&std::fs::read(file.unwrap().path()).unwrap()).contains(text)
        })
    }
}

fn because(name: &str, action: Action, reason: &str) -> Request {
    act(name, action, ActionRequest { reason: Some(reason.into()), ..Default::default() })
}

#[test]
fn a_load_gives_the_same_ledger_wherever_the_snapshot_falls() {
    let story = || {
        [
            create("a", Some(5)),
            create("a/b", None),
            act(
                "a",
                Action::Transfer,
                ActionRequest { owner: Some("research".into()), ..Default::default() },
            ),
            because("a/b", Action::Revoke, "done"),
            because("a/b", Action::Erase, "asked"),
            create("a/b", None),
            because("a", Action::Pause, "look"),
        ]
    };
    for snapshot_after in 0..story().len() {
        let mut fixture = Fixture::new();
        for (number, mut request) in story().into_iter().enumerate() {
            request.fresh_digest = Digest::of(number.to_string());
            fixture.write([request]);
            if number == snapshot_after {
                fixture.snapshot();
            }
            let (loaded, head, _) = fixture.store.load().unwrap();
            assert_same(&loaded, &fixture.ledger);
            assert_eq!(head, fixture.head);
        }
        fixture.verify().unwrap();
    }
}

#[test]
fn a_load_reads_nothing_of_the_log_before_its_snapshot() {
    let mut fixture = Fixture::new();
    fixture.write((0..20).map(|number| create(&format!("g{number}"), None)));
    fixture.snapshot();
    fixture.store.db.execute("UPDATE log SET body = 'unreadable'", []).unwrap();
    assert_same(&fixture.store.load().unwrap().0, &fixture.ledger);
}

#[test]
fn an_append_behind_the_head_is_refused() {
    let mut fixture = Fixture::new();
    let old_head = fixture.head;
    fixture.write([create("a", None)]);
    assert!(matches!(fixture.store.append(old_head, &[]), Err(StoreError::Damaged(_))));
}

#[test]
fn erased_text_is_in_no_file_though_its_pages_have_split() {
    let mut fixture = Fixture::new();
    let name = |number: usize| {
        format!("{}-{number}", if number.is_multiple_of(3) { "doomed" } else { "kept" })
    };
    fixture.write((0..600).map(|number| create(&name(number), None)));
    fixture.snapshot();
    let doomed = || (0..600).step_by(3).map(name);
    fixture.write(doomed().map(|name| because(&name, Action::Revoke, &"doomed too ".repeat(90))));
    assert!(fixture.holds("doomed"));

    fixture.write(doomed().map(|name| act(&name, Action::Erase, ActionRequest::default())));
    assert!(!fixture.holds("doomed"));
    assert!(fixture.holds("kept-599"));
    fixture.verify().unwrap();
}

#[test]
fn verification_names_each_kind_of_tampering() {
    for (tampering, complaint) in [
        (
            "UPDATE log SET body = replace(body, 'revoked', 'resumed')",
            "revision 3 does not match its hash",
        ),
        ("DELETE FROM log WHERE revision = 2", "revision 2 is missing"),
        ("DELETE FROM log WHERE revision = 3", "revision 3 is missing"),
        (
            "UPDATE texts SET text = CAST('{}' AS BLOB) WHERE slot = 0",
            "revision 3 has text that was altered",
        ),
        ("DELETE FROM texts WHERE slot = 0", "revision 3 has lost text that was never erased"),
    ] {
        let mut fixture = Fixture::new();
        fixture.write([create("a", None), because("a", Action::Revoke, "leaked")]);
        fixture.verify().unwrap();
        fixture.store.db.execute(tampering, []).unwrap();
        assert_eq!(fixture.verify().unwrap_err().to_string(), complaint);
    }
}

#[test]
fn a_grant_that_lost_its_text_and_so_its_scope_does_not_load() {
    let mut fixture = Fixture::new();
    fixture.write([create("a", None)]);
    fixture.store.db.execute("DELETE FROM texts", []).unwrap();
    assert!(matches!(fixture.store.load(), Err(StoreError::Damaged(_))));
}
