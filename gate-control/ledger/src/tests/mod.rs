mod properties;

use model::api::{Action, ActionRequest, Code, ImportRow, NewGrant};
use model::limits;

use super::fixtures::*;
use super::*;

/// Replays a log, and checks on the way that its entries can be rolled back, three at a time, and
/// that the ledger's rows hold all of it.
pub fn replay(log: &[Entry]) -> Ledger {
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
    let rows = [(ImportRow { row: 1, grant, remove: Vec::new() }, Digest::of("key"))];
    assert_eq!(ledger.stage(&Digest::of("admin"), &rows, Origin::Import, START).unwrap().1, None);
    run(&mut ledger, &request("admin", Command::AcceptImport { grants: 1 }, "")).unwrap();

    run(&mut ledger, &select(Action::Revoke, None)).unwrap();
    ledger.record(START, vec![Event::ImportPublished { grants: 1 }.into()]);
    assert_eq!(ledger.tree.named("a").unwrap().state(), State::Revoked);
}
