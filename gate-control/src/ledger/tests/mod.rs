//! Tests of the ledger, and the fixtures that the plane's and the store's tests share.

mod model;

use jiff::Timestamp;

pub(crate) use super::approvals::tests as approvals;
use super::*;
use crate::api::types::{Action, ActionRequest, Code, ImportRow, NewGrant, Role};
use crate::limits;
use crate::problem::Result;

pub(crate) const START: Timestamp = Timestamp::constant(1_800_000_000, 0);

/// A ledger whose tokens are the words `admin` and `gate`, and its first entry.
pub(crate) fn founded() -> (Ledger, Entry) {
    let token = |role: Role| Event::TokenCreated {
        token: role.as_str().into(),
        role,
        digest: Digest::of(role.as_str()),
    };
    let events = [Event::Founded { origin: 7, history: 1 }, token(Role::Admin), token(Role::Gate)];
    let mut ledger = Ledger::default();
    let entry = ledger.record(START, events.map(Change::from).into());
    (ledger, entry)
}

/// A request by the holder of `secret`, which issues the key `fresh`.
pub(crate) fn request(secret: &str, command: Command, fresh: &str) -> Request {
    Request {
        credential: Digest::of(secret),
        command,
        idempotency: None,
        nonce: Digest::default(),
        fresh_digest: Digest::of(fresh),
    }
}

/// The admin creates a grant whose key is `key of NAME`.
pub(crate) fn create(name: &str, budget: Option<u64>) -> Request {
    let new =
        NewGrant { name: name.into(), owner: Some("ops".into()), budget, ..NewGrant::default() };
    request("admin", Command::Create(new), &format!("key of {name}"))
}

pub(crate) fn act(name: &str, action: Action, body: ActionRequest) -> Request {
    request("admin", Command::Act { name: name.into(), action, request: body }, "rotated")
}

pub(crate) fn run(ledger: &mut Ledger, request: &Request) -> Result<Entry> {
    match ledger.execute(request, START)? {
        Decision::Applied(entry) => Ok(entry),
        Decision::Repeat(_) => panic!("not a repeat"),
    }
}

/// Replays a log, and checks on the way that its entries can be rolled back, three at a time, and
/// that the ledger's rows hold all of it.
pub(crate) fn replay(log: &[Entry]) -> Ledger {
    let mut ledger = Ledger::default();
    for entries in log.chunks(3) {
        let mut copy = Ledger::default();
        ledger.rows().for_each(|row| copy.put(row));
        ledger.begin_attempt();
        entries.iter().for_each(|entry| ledger.apply(entry));
        ledger.roll_back();
        assert_same(&ledger, &copy);
        entries.iter().for_each(|entry| ledger.apply(entry));
    }
    ledger
}

/// Everything but the list of rows that await a snapshot.
pub(crate) fn assert_same(one: &Ledger, other: &Ledger) {
    assert_eq!(one.meta, other.meta);
    assert_eq!(one.tree, other.tree);
    assert_eq!((&one.tokens, &one.gates), (&other.tokens, &other.gates));
    assert_eq!((&one.accounts, &one.slices), (&other.accounts, &other.slices));
    assert_eq!((&one.approvals, &one.rules), (&other.approvals, &other.rules));
    assert_eq!((&one.writes, &one.claimed), (&other.writes, &other.claimed));
}

#[test]
fn children_past_the_limit_are_refused_until_one_ends() {
    let (mut ledger, _) = founded();
    run(&mut ledger, &create("team", None)).unwrap();
    for number in 0..limits::CHILDREN.max {
        run(&mut ledger, &create(&format!("team/{number}"), None)).unwrap();
    }
    let refused = run(&mut ledger, &create("team/extra", None)).unwrap_err();
    assert_eq!(refused.code, Code::LimitExceeded);
    assert!(refused.message.contains("children (10000)"), "{refused}");

    run(&mut ledger, &act("team/0", Action::Complete, ActionRequest::default())).unwrap();
    run(&mut ledger, &create("team/extra", None)).unwrap();
}

#[test]
fn a_top_up_never_wraps() {
    let (mut ledger, _) = founded();
    run(&mut ledger, &create("a", Some(10))).unwrap();
    for tokens in [u64::MAX, u64::MAX - 9, limits::BUDGET_TOKENS.max] {
        let top_up =
            act("a", Action::TopUp, ActionRequest { tokens: Some(tokens), ..Default::default() });
        assert_eq!(run(&mut ledger, &top_up).unwrap_err().code, Code::LimitExceeded);
    }
    assert_eq!(ledger.tree.named("a").unwrap().budget, Some(10));
}

#[test]
fn a_restore_never_reuses_an_id() {
    let id_after_restore = |history| {
        let (mut ledger, _) = founded();
        ledger.record(START, vec![Event::Restored { history }.into()]);
        run(&mut ledger, &create("a", None)).unwrap();
        ledger.tree.named("a").unwrap().id
    };
    assert_ne!(id_after_restore(2), id_after_restore(3));
}

fn select(action: Action, if_version: Option<u64>) -> Request {
    let selector = Selector::new(Some("ops"), &Default::default()).unwrap();
    request("admin", Command::Select { action, selector, reason: None, if_version }, "")
}

#[test]
fn a_late_resume_by_selector_cannot_undo_a_newer_pause() {
    let (mut ledger, _) = founded();
    run(&mut ledger, &create("a", None)).unwrap();
    let seen = run(&mut ledger, &select(Action::Pause, None)).unwrap().header.revision;
    let newer = run(&mut ledger, &act("a", Action::Pause, ActionRequest::default())).unwrap();

    let late = run(&mut ledger, &select(Action::Resume, Some(seen)));
    assert_eq!(late.unwrap_err().code, Code::VersionMismatch);
    run(&mut ledger, &select(Action::Resume, Some(newer.header.revision))).unwrap();
    assert_eq!(ledger.tree.named("a").unwrap().state(), State::Active);
}

#[test]
fn a_selector_stops_an_import_that_is_accepted_and_not_yet_published() {
    let (mut ledger, _) = founded();
    let grant = NewGrant { name: "a".into(), owner: Some("ops".into()), ..NewGrant::default() };
    let rows = [(ImportRow { row: 1, grant }, Digest::of("key"))];
    assert_eq!(ledger.stage(&Digest::of("admin"), &rows, START).unwrap().1, None);
    run(&mut ledger, &request("admin", Command::AcceptImport { grants: 1 }, "")).unwrap();

    run(&mut ledger, &select(Action::Revoke, None)).unwrap();
    ledger.record(START, vec![Event::ImportPublished { grants: 1 }.into()]);
    assert_eq!(ledger.tree.named("a").unwrap().state(), State::Revoked);
}
