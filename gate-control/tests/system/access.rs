//! Every kind of caller on every route.

use gate_control::api::types::{Action, Code, Identity};
use gate_core::{ConnectError, Gate, LinkError};
use serde_json::{Value, json};

use self::Caller::*;
use crate::support::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Caller {
    Admin,
    Operator,
    Approver,
    Viewer,
    GateRole,
    Observer,
    /// These three are confined to `team`.
    TeamOperator,
    TeamApprover,
    TeamViewer,
    /// An operator that is confined to another tree.
    Neighbour,
    /// The key of `team`, the parent of every grant that the table names.
    Agent,
    WrongToken,
    NoToken,
}

const CALLERS: [Caller; 13] = [
    NoToken,
    WrongToken,
    Agent,
    GateRole,
    Observer,
    Neighbour,
    TeamViewer,
    TeamApprover,
    TeamOperator,
    Viewer,
    Approver,
    Operator,
    Admin,
];
const ADMIN: &[Caller] = &[Admin];
const FLEET_WRITERS: &[Caller] = &[Admin, Operator];
const WRITERS: &[Caller] = &[Admin, Operator, TeamOperator];
const WRITERS_AND_AGENT: &[Caller] = &[Admin, Operator, TeamOperator, Agent];
const AGENT: &[Caller] = &[Agent];
const DECIDERS: &[Caller] = &[Admin, Approver, TeamApprover];
const HANDLERS: &[Caller] = &[Admin, Operator, Approver, TeamOperator, TeamApprover];
const HANDLERS_AND_AGENT: &[Caller] =
    &[Admin, Operator, Approver, TeamOperator, TeamApprover, Agent];
const FLEET_READERS: &[Caller] = &[Admin, Operator, Approver, Viewer];
const READERS: &[Caller] =
    &[Admin, Operator, Approver, Viewer, TeamOperator, TeamApprover, TeamViewer];
const READERS_AND_AGENT: &[Caller] =
    &[Admin, Operator, Approver, Viewer, TeamOperator, TeamApprover, TeamViewer, Agent];
const AUTHENTICATED: &[Caller] = CALLERS.split_at(2).1;
/// These name no grant, so they show a neighbour its own tree.
const OF_ANY_TREE: [&str; 10] = [
    "overview",
    "grants",
    "fleet",
    "gates",
    "audit",
    "usage?since=1h",
    "metrics",
    "explain",
    "approvals",
    "approvals/stats",
];

/// In its path and body, `@` stands for a name that is new at each call, and `APPROVAL` for a
/// request that the agent has just made.
struct Route {
    method: &'static str,
    path: String,
    body: Value,
    allowed: &'static [Caller],
}

fn routes() -> Vec<Route> {
    let route = |method, path: &str, body, allowed| Route {
        method,
        path: format!("/v1/{path}"),
        body,
        allowed,
    };
    let get = |path, allowed| route("GET", path, Value::Null, allowed);
    let post = |path: &str, body, allowed| route("POST", path, body, allowed);
    let row = json!({ "row": 1, "grant": { "name": "team/imported-@" } });
    let case = json!({ "name": "@", "expect": "ask", "action": { "tool": "pay" } });
    let mut routes = vec![
        get("whoami", AUTHENTICATED),
        get("grants", READERS_AND_AGENT),
        get("grants/team%2F@", READERS_AND_AGENT),
        get("fleet", READERS),
        get("overview", READERS),
        get("gates", READERS),
        get("receipts/RECEIPT", READERS),
        get("audit", READERS),
        get("audit/verify", FLEET_READERS),
        get("metrics", READERS),
        get("usage?since=1h", READERS),
        post("check-in", Value::Null, AGENT),
        get("tokens", ADMIN),
        get("backup", ADMIN),
        post("grants", json!({ "name": "new-@", "parent": "team" }), WRITERS_AND_AGENT),
        post("imports", json!({ "rows": [row] }), WRITERS),
        post("apply", json!({ "rows": [row] }), WRITERS),
        post("gates/@/forget", Value::Null, FLEET_WRITERS),
        post("fleet/pause", Value::Null, FLEET_WRITERS),
        post("fleet/resume", Value::Null, FLEET_WRITERS),
        post("tokens", json!({ "name": "new-@", "role": "viewer" }), ADMIN),
        post("tokens/@/revoke", Value::Null, ADMIN),
        post("explain", json!({ "key_sha256": "0".repeat(64) }), READERS),
        get("approvals", READERS_AND_AGENT),
        get("approvals/stats", READERS),
        get("approvals/APPROVAL", READERS_AND_AGENT),
        get("approvals/APPROVAL/run", AGENT),
        post("approvals", json!({ "action": call("@") }), AGENT),
        post("approvals/APPROVAL/approve", Value::Null, DECIDERS),
        post("approvals/APPROVAL/reject", Value::Null, DECIDERS),
        post("approvals/APPROVAL/reassign", json!({ "to": "admin" }), HANDLERS),
        post("approvals/APPROVAL/withdraw", Value::Null, HANDLERS_AND_AGENT),
        post("approvals/APPROVAL/run", json!({ "state": 1 }), AGENT),
        post("approvals/APPROVAL/claim", json!({ "action": call("@") }), AGENT),
        post("approvals/APPROVAL/outcome", json!({ "succeeded": true }), AGENT),
        get("policy", FLEET_READERS),
        get("policy/cases", FLEET_READERS),
        post("policy", json!({ "text": "# @" }), ADMIN),
        post("policy/cases", json!({ "add": [case] }), ADMIN),
    ];
    for action in ["pause", "resume", "revoke", "release"] {
        for dry_run in [false, true] {
            let selection = json!({ "owner": "@", "dry_run": dry_run });
            routes.push(post(&format!("selections/{action}"), selection, WRITERS));
        }
    }
    routes.extend(Action::ALL.map(|action| {
        let (body, allowed) = match action {
            Action::Revoke | Action::Complete => (Value::Null, WRITERS_AND_AGENT),
            Action::Erase => (Value::Null, ADMIN),
            Action::Extend => (json!({ "expires": "2h" }), WRITERS),
            Action::Renew => (json!({ "review": "7d" }), WRITERS),
            Action::TopUp | Action::SetBudget => (json!({ "tokens": 5 }), WRITERS),
            Action::Edit => (json!({ "rate": "60k/min" }), WRITERS),
            Action::Transfer => (json!({ "owner": "grace" }), WRITERS),
            Action::Pause | Action::Resume | Action::Rotate | Action::Release | Action::Archive => {
                (Value::Null, WRITERS)
            }
        };
        post(&format!("grants/team%2F@/{}", action.as_str()), body, allowed)
    }));
    routes
}

#[test]
fn each_route_serves_its_own_callers_and_changes_nothing_for_the_rest() {
    let plane = Plane::start(LONG_LEASE);
    let (admin, callers) = (plane.admin(), credentials(&plane));
    let agent = callers.iter().find(|(caller, _)| *caller == Agent).unwrap();
    let agent = Api::new(plane.url(), agent.1.as_deref());
    let receipt = admin.act("team", "resume").id.to_string();
    let revision = || admin.revision();
    let mut names = (0..).map(|n| format!("n{n}"));
    let mut faults = Vec::new();

    for Route { method, path, body, allowed } in routes() {
        let mut name = None;
        for (caller, token) in &callers {
            let (target, approval) = &*name.get_or_insert_with(|| {
                let name = prepare(&admin, &path, names.next().unwrap());
                let approval = prepare_approval(&admin, &agent, &path, &name);
                (name, approval)
            });
            let body = serde_json::from_str(&body.to_string().replace('@', target)).unwrap();
            let path = path.replace('@', target).replace("RECEIPT", &receipt);
            let path = path.replace("APPROVAL", approval);
            let before = revision();

            let answer = Api::new(plane.url(), token.as_deref()).send(method, &path, &body);

            let is_of_any_tree =
                OF_ANY_TREE.contains(&&path[4..]) && (method == "GET" || path.ends_with("explain"));
            let finds_nothing = body["dry_run"] == true && answer.text.contains(r#""grants":[]"#);
            let as_expected = match caller {
                // No gate has that name.
                _ if allowed.contains(caller) && path.ends_with("/forget") => answer.status == 404,
                _ if allowed.contains(caller) => answer.is_success(),
                Neighbour if is_of_any_tree => {
                    answer.is_success() && !answer.text.contains("\"team")
                }
                Neighbour => {
                    (matches!(answer.status, 403 | 404) || finds_nothing) && revision() == before
                }
                NoToken | WrongToken => answer.status == 401 && revision() == before,
                _ => answer.status == 403 && revision() == before,
            };
            if !as_expected {
                faults.push(format!("{caller:?} {method} {path}: {answer:?}"));
            }
            name.take_if(|_| answer.is_success() && method == "POST");
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn table_has_every_route_of_the_openapi_document() {
    let plane = Plane::start(LONG_LEASE);
    let document: Value = Api::new(plane.url(), None).get("/v1/openapi.json").ok();
    let fits = |template: &str, path: &str| {
        let mut words = path.split('?').take(1).flat_map(|path| path.split('/'));
        let mut next_fits =
            |it: &str| words.next().is_some_and(|word| it.starts_with('{') || it == word);
        template.split('/').all(&mut next_fits) && words.next().is_none()
    };
    for (template, operations) in document["paths"].as_object().unwrap() {
        for method in operations.as_object().unwrap().keys() {
            let is_it =
                |it: &Route| it.method.eq_ignore_ascii_case(method) && fits(template, &it.path);
            assert!(routes().iter().any(is_it), "{method} {template}");
        }
    }
}

#[test]
fn whoami_names_each_caller() {
    let plane = Plane::start(LONG_LEASE);
    let roles: Vec<String> = (credentials(&plane).iter())
        .filter(|(caller, _)| AUTHENTICATED.contains(caller))
        .map(|(_, token)| Api::new(plane.url(), token.as_deref()).get("/v1/whoami"))
        .map(|answer| answer.ok::<Identity>().role)
        .collect();
    let people = ["viewer", "approver", "operator"];
    assert_eq!(
        roles,
        [&["agent", "gate", "observer", "operator"][..], &people, &people, &["admin"]].concat()
    );
}

#[test]
fn stream_takes_gates_and_observers_alone() {
    let plane = Plane::start(LONG_LEASE);
    for (caller, token) in credentials(&plane) {
        let mut config = plane.config("gate");
        config.token = token.unwrap_or_default();
        match Gate::connect(config) {
            Ok(gate) => assert_eq!(caller, if gate.is_observing() { Observer } else { GateRole }),
            Err(ConnectError::Refused(LinkError::Unauthorized(_))) => {
                assert!(![GateRole, Observer].contains(&caller))
            }
            Err(error) => panic!("{caller:?}: {error}"),
        }
    }
}

#[test]
fn agents_key_reaches_nothing_outside_its_subtree() {
    let plane = Plane::start(LONG_LEASE);
    let admin = plane.admin();
    admin.create("team");
    let agent = plane.caller(&admin.create("team/a"));
    agent.delegate(json!({ "name": "sub" }));
    // One whose name merely starts like the agent's.
    admin.create("team/ab");
    admin.create("other");
    let is_refused = |answer: Answer| matches!(answer.code(), Code::Forbidden | Code::NotFound);

    for name in ["team", "team/ab", "other"] {
        for name in [name.to_owned(), format!("id:{}", admin.show(name).id)] {
            assert!(is_refused(agent.get(&grant_path(&name))), "{name}");
            for action in ["revoke", "complete"] {
                assert!(is_refused(agent.try_act(&name, action, Value::Null)), "{action} {name}");
            }
            let child = json!({ "name": "planted", "parent": name });
            assert!(is_refused(agent.post("/v1/grants", child)), "{name}");
        }
        let listing = agent.get(&format!("/v1/grants?under={}", name.replace('/', "%2F")));
        assert!(!listing.text.contains(&admin.show(name).id), "{listing:?}");
    }
    assert_eq!(agent.list(""), ["team/a", "team/a/sub"]);
    assert_eq!(admin.list("?state=active").len(), 5);
}

/// Creates `team` too.
fn credentials(plane: &Plane) -> [(Caller, Option<String>); 13] {
    let admin = plane.admin();
    CALLERS.map(|caller| {
        let token = match caller {
            Admin => plane.token("admin"),
            Operator => admin.create_token("operator", "operator"),
            Approver => admin.create_token("approver", "approver"),
            Viewer => admin.create_token("viewer", "viewer"),
            GateRole => plane.token("gate"),
            Agent => admin.create("team"),
            Observer => admin.create_token("observer", "observer"),
            TeamOperator => admin.create_confined_token("lead", "operator", "team"),
            TeamApprover => admin.create_confined_token("reviewer", "approver", "team"),
            TeamViewer => admin.create_confined_token("member", "viewer", "team"),
            Neighbour => {
                admin.create("next-door");
                admin.create_confined_token("neighbour", "operator", "next-door")
            }
            WrongToken => "not-a-token".to_owned(),
            NoToken => return (caller, None),
        };
        (caller, Some(token))
    })
}

/// Sets things up so that a call to `path` succeeds if it is allowed at all.
fn prepare(admin: &Api, path: &str, name: String) -> String {
    let grant = format!("team/{name}");
    admin.create_with(&grant, json!({ "owner": name, "budget": 10 }));
    if path.starts_with("/v1/tokens/") {
        admin.create_token(&name, "viewer");
    }
    if path.ends_with("/archive") || path.ends_with("/erase") {
        admin.act(&grant, "revoke");
    }
    name
}

fn call(name: &str) -> Value {
    action("pay", name, json!([name]))
}

/// The same for the request that `path` names, if any. Returns its id.
fn prepare_approval(admin: &Api, agent: &Api, path: &str, name: &str) -> String {
    let Some((_, step)) = path.split_once("APPROVAL") else { return String::new() };
    let id = agent.ask(&call(name)).id;
    agent.step(&id, "run", json!({ "state": 0 })).ok::<Value>();
    if matches!(step, "/claim" | "/outcome") {
        admin.step(&id, "approve", Value::Null).ok::<Value>();
    }
    if step == "/outcome" {
        agent.claim(&id, &call(name)).unwrap();
    }
    id
}
