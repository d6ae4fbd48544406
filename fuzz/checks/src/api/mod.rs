//! Requests by every kind of caller, through the API's router, into one control plane.

mod request;

use std::time::Duration;

use arbitrary::Arbitrary;
use axum::body::Body;
use axum::http;
use model::api::{ErrorBody, Grant, NewGrant, State, Verification};

use self::request::{AGENT, AGENT_KEY, Caller, Request};
use crate::Script;
use crate::rig::Rig;

#[derive(Arbitrary, Debug)]
pub enum Step {
    Call(Request),
    /// The same request, sent twice.
    Repeat(Request),
    Wait {
        minutes: u8,
    },
}

pub fn run(script: Script<Step>) {
    let mut rig = Rig::start();
    for (name, key) in [("team", "team"), (AGENT, AGENT_KEY), ("other", "other")] {
        let (owner, budget) = (Some("ops".to_owned()), (name == "team").then_some(200));
        rig.create(NewGrant { name: name.to_owned(), owner, budget, ..<_>::default() }, key);
    }
    for step in script.0 {
        match step {
            Step::Call(request) => _ = call(&mut rig, &request),
            Step::Repeat(request) => {
                let is_remembered = call(&mut rig, &request) && request.is_idempotent();
                let before = LedgerSummary::of(&rig);
                call(&mut rig, &request);
                assert!(
                    !is_remembered || before == LedgerSummary::of(&rig),
                    "a repeat was applied again"
                );
            }
            Step::Wait { minutes } => rig.advance(Duration::from_mins(minutes.into())),
        }
    }
    assert_durable(&mut rig);
}

/// A restart finds what was acknowledged, in a log whose chain holds.
pub(crate) fn assert_durable(rig: &mut Rig) {
    // A deadline of a nanosecond may be due already.
    rig.advance(Duration::ZERO);
    let before = LedgerSummary::of(rig);
    rig.restart();
    assert_eq!(before, LedgerSummary::of(rig), "a restart changed the ledger");
    let (_, body) = rig.call(as_admin(http::Request::get("/v1/audit/verify"), Vec::new()));
    let verification: Verification = serde_json::from_slice(&body).expect("a verification");
    assert!(verification.valid, "{verification:?}");
}

pub(crate) fn as_admin(request: http::request::Builder, body: Vec<u8>) -> http::Request<Body> {
    request.header("authorization", "Bearer admin").body(body.into()).expect("a request")
}

/// Returns whether the request succeeded.
fn call(rig: &mut Rig, request: &Request) -> bool {
    let Some(http) = request.to_http() else { return false };
    let (is_read, is_import) = (http.method().is_safe(), http.uri().path() == "/v1/imports");
    let (revision, grants, before) = (rig.revision(), rig.grants(), LedgerSummary::of(rig));
    let (status, body) = rig.call(http);
    let (text, after) = (str::from_utf8(&body).expect("UTF-8"), LedgerSummary::of(rig));

    assert!(!status.is_server_error(), "{status}: {text}");
    assert!(!text.contains(AGENT_KEY), "a key was shown: {text}");
    assert!(!after.grants.iter().any(|grant| grant.contains(AGENT_KEY)), "a key was stored");
    if !status.is_success() {
        serde_json::from_str::<ErrorBody>(text).expect("a refusal in the usual shape");
    }
    let is_preview = text.starts_with(r#"{"dry_run":true"#);
    if !status.is_success() || is_read || is_preview {
        assert_eq!(before, after, "changed by a request that was answered {status}: {text}");
        // A refused import leaves its staging and discarding in the log.
        assert!(is_import || rig.revision() == revision, "logged {status}: {text}");
    }
    match request.caller {
        Caller::Admin | Caller::Operator => {}
        Caller::Agent => assert_eq!(before.outside(AGENT), after.outside(AGENT), "out of reach"),
        Caller::Viewer | Caller::Gate | Caller::Stranger => assert_eq!(before, after, "no right"),
    }
    let now = rig.grants();
    for grant in grants {
        let same = now.iter().find(|it| it.id == grant.id).expect("a grant has vanished");
        assert!(!has_ended(&grant) || has_ended(same), "{} came back", grant.name);
    }
    status.is_success()
}

fn has_ended(grant: &Grant) -> bool {
    matches!(grant.state, State::Revoked | State::Completed | State::Archived | State::Erased)
}

/// All that a write can change.
#[derive(Debug, PartialEq)]
struct LedgerSummary {
    grants: Vec<String>,
    switches: String,
}

impl LedgerSummary {
    fn of(rig: &Rig) -> Self {
        let show = |grant: Grant| format!("{}/ {grant:?}", grant.name);
        Self { grants: rig.grants().into_iter().map(show).collect(), switches: rig.switches() }
    }

    fn outside(&self, top: &str) -> Self {
        let prefix = format!("{top}/");
        let grants = self.grants.iter().filter(|grant| !grant.starts_with(&prefix));
        Self { grants: grants.cloned().collect(), switches: self.switches.clone() }
    }
}
