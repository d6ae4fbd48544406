//! Ledgers and requests for tests, in this crate and in those above it.

use jiff::{SignedDuration, Timestamp};
use model::api::{Action, ActionRequest, NewGrant, Role};
use model::problem::Result;
use model::ruling::{Ask, Handling, Ruling};

use super::{
    ApprovalAction, ApprovalId, ApprovalRequest, Change, Command, Decision, Digest, Entry, Event,
    Ledger, Request, RequestText, RulesChange,
};

pub const START: Timestamp = Timestamp::constant(1_800_000_000, 0);

/// A ledger whose tokens are the words `admin`, `gate` and `observer`, and its first entry.
pub fn founded() -> (Ledger, Entry) {
    let token = |role: Role| Event::TokenCreated {
        token: role.as_str().into(),
        role,
        digest: Digest::of(role.as_str()),
        under: None,
    };
    let events = [
        Event::Founded { origin: 7, history: 1 },
        token(Role::Admin),
        token(Role::Gate),
        token(Role::Observer),
    ];
    let mut ledger = Ledger::default();
    let entry = ledger.record(START, events.map(Change::from).into());
    (ledger, entry)
}

/// A request by the holder of `secret`, which issues the key `fresh`.
pub fn request(secret: &str, command: Command, fresh: &str) -> Request {
    Request {
        credential: Digest::of(secret),
        command,
        idempotency: None,
        nonce: Digest::default(),
        fresh_digest: Digest::of(fresh),
    }
}

/// The admin creates a grant whose key is `key of NAME`.
pub fn create(name: &str, budget: Option<u64>) -> Request {
    let new =
        NewGrant { name: name.into(), owner: Some("ops".into()), budget, ..NewGrant::default() };
    request("admin", Command::Create(new), &format!("key of {name}"))
}

pub fn act(name: &str, action: Action, body: ActionRequest) -> Request {
    request("admin", Command::Act { name: name.into(), action, request: body }, "rotated")
}

pub fn run(ledger: &mut Ledger, request: &Request) -> Result<Entry> {
    match ledger.execute(request, START)? {
        Decision::Applied(entry) => Ok(entry),
        Decision::Repeat(_) => panic!("not a repeat"),
    }
}

/// Everything but the list of rows that await a snapshot.
pub fn assert_same(one: &Ledger, other: &Ledger) {
    assert_eq!(one.meta, other.meta);
    assert_eq!(one.tree, other.tree);
    assert_eq!((&one.tokens, &one.gates), (&other.tokens, &other.gates));
    assert_eq!((&one.accounts, &one.slices), (&other.accounts, &other.slices));
    assert_eq!((&one.approvals, &one.rules), (&other.approvals, &other.rules));
    assert_eq!((&one.tasks, &one.meters), (&other.tasks, &other.meters));
    assert_eq!((&one.writes, &one.claimed), (&other.writes, &other.claimed));
}

/// The grant's key asks, under version 1 of a policy. Calls of one tool share a fingerprint.
pub fn ask(grant: &str, tool: &str, call_id: &str) -> Request {
    let fingerprints = [Digest::of(tool); 2];
    let (json, call_id) = ("{}".into(), call_id.into());
    let asking = ApprovalRequest {
        claims: false,
        again: false,
        text: RequestText { tool: tool.into(), call_id, json, fingerprints, ..Default::default() },
        digest: Digest::of(tool),
        process: None,
        ruling: ruling(tool),
        policy_version: 1,
    };
    request(&format!("key of {grant}"), Command::Ask(Box::new(asking)), "")
}

pub fn step(secret: &str, id: ApprovalId, wanted: ApprovalAction) -> Request {
    request(secret, Command::Approval { id: id.to_string(), wanted }, "")
}

pub fn policy(text: &str) -> Request {
    let change = RulesChange { policy: Some(text.into()), ..RulesChange::default() };
    request("admin", Command::Rules(change), "")
}

pub fn decision(approves: bool) -> ApprovalAction {
    ApprovalAction::Decide { approves, reason: Some("because".into()) }
}

/// `search` is automatic, and so is `poll`, three times in a row. `wipe` is denied. Every other tool
/// asks `lead`, and `deploy` holds tokens meanwhile.
fn ruling(tool: &str) -> Ruling {
    let ask = Ask {
        approver: Some("lead".into()),
        backup: Some("on-call".into()),
        escalate_after: SignedDuration::from_mins(10),
        deadline: SignedDuration::from_hours(1),
        hold_tokens: tool == "deploy",
    };
    Ruling {
        handling: match tool {
            "search" | "poll" => Handling::Automatic,
            "wipe" => Handling::Deny,
            _ => Handling::Ask(ask),
        },
        identical_calls: (tool == "poll").then_some(3),
        rule: None,
        why: String::new(),
        valid_for: SignedDuration::from_mins(5),
        redact: Vec::new(),
    }
}
