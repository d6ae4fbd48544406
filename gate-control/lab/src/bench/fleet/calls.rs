//! What agents and an operator ask of the control plane, one call at a time.

use std::net::SocketAddr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::{fmt, io};

use client::Client;
use model::api::{ApprovalState, NewGrant, NewPolicy};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::bench::connection::{Connection, idempotency_header};

/// The roots. Agents have a tree for each kind of call, since limits on load are by tree.
const DELEGATOR: &str = "delegator";
const TOOL_USER: &str = "tool-user";
const OPERATED: &str = "operated";
const POLICY: &str = "[tools.search]\ntier = \"automatic\"\n";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// An agent creates a child with its own key, and completes it.
    SubAgent,
    /// An agent asks for an automatic action, claims it, and reports its outcome.
    Approval,
    /// An operator moves a grant's expiry.
    Write,
    /// An operator revokes a grant that was created for that.
    Stop,
}

/// The secrets that calls are made with.
pub(super) struct Callers {
    address: SocketAddr,
    operator: String,
    delegator: String,
    tool_user: String,
    /// For names and call ids, which are never used twice.
    next_number: AtomicU64,
}

/// One connection, for calls of one kind.
pub(super) struct Caller<'a> {
    kind: Kind,
    connection: Connection,
    next_number: &'a AtomicU64,
    /// Of the call that was last prepared.
    number: u64,
}

/// The parts of answers that are read. Parsing the rest would only add to the load.
#[derive(Deserialize)]
struct Written {
    complete: bool,
}

#[derive(Deserialize)]
struct Approval {
    id: String,
    state: ApprovalState,
}

impl Callers {
    /// Creates their grants, and applies a policy.
    pub(super) fn prepare(client: &Client, address: SocketAddr, token: &str) -> io::Result<Self> {
        let create = |name: &str| {
            let (name, owner) = (name.to_owned(), Some("lab".to_owned()));
            let created = client.create_grant(&NewGrant { name, owner, ..NewGrant::default() });
            created.map(|it| it.key.unwrap_or_default()).map_err(io::Error::other)
        };
        let policy = NewPolicy { text: POLICY.to_owned(), ..NewPolicy::default() };
        client.apply_policy(&policy).map_err(io::Error::other)?;
        create(OPERATED)?;
        Ok(Self {
            address,
            operator: token.to_owned(),
            delegator: create(DELEGATOR)?,
            tool_user: create(TOOL_USER)?,
            next_number: AtomicU64::new(0),
        })
    }

    pub(super) fn caller(&self, kind: Kind) -> Caller<'_> {
        let token = match kind {
            Kind::SubAgent => &self.delegator,
            Kind::Approval => &self.tool_user,
            Kind::Write | Kind::Stop => &self.operator,
        };
        let (connection, next_number) = (Connection::new(self.address, token), &self.next_number);
        Caller { kind, connection, next_number, number: 0 }
    }
}

impl fmt::Debug for Callers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Callers").field("address", &self.address).finish_non_exhaustive()
    }
}

impl Caller<'_> {
    /// The part of a call that is not timed.
    pub(super) fn prepare(&mut self) -> io::Result<()> {
        // Relaxed: only uniqueness matters.
        self.number = self.next_number.fetch_add(1, Relaxed);
        match self.kind {
            Kind::Stop => self.create(OPERATED),
            Kind::SubAgent | Kind::Approval | Kind::Write => Ok(()),
        }
    }

    pub(super) fn call(&mut self) -> io::Result<()> {
        let number = self.number;
        match self.kind {
            Kind::SubAgent => {
                self.create(DELEGATOR)?;
                self.write(&format!("grants/{DELEGATOR}/{number}/complete"), "")
            }
            Kind::Approval => self.act(),
            Kind::Write => self.write(&format!("grants/{OPERATED}/extend"), r#"{"expires":"30d"}"#),
            Kind::Stop => self.write(&format!("grants/{OPERATED}/{number}/revoke"), ""),
        }
    }

    fn create(&mut self, parent: &str) -> io::Result<()> {
        self.write("grants", &format!(r#"{{"name":"{}","parent":"{parent}"}}"#, self.number))
    }

    fn act(&mut self) -> io::Result<()> {
        let action = json!({
            "tool": "search",
            "arguments": { "query": format!("order {}", self.number) },
            "call_id": format!("call-{}", self.number),
        });
        let ask = json!({ "action": action, "claim": true }).to_string();
        let Approval { id, state } = self.post("approvals", &ask)?;
        expect(state, ApprovalState::Unknown)?;
        let outcome = self.post(&format!("approvals/{id}/outcome"), r#"{"succeeded":true}"#);
        outcome.and_then(|Approval { state, .. }| expect(state, ApprovalState::Succeeded))
    }

    fn write(&mut self, route: &str, body: &str) -> io::Result<()> {
        let Written { complete } = self.post(route, body)?;
        complete.then_some(()).ok_or_else(|| io::Error::other("a receipt was incomplete"))
    }

    fn post<T: DeserializeOwned>(&mut self, route: &str, body: &str) -> io::Result<T> {
        let key = idempotency_header()?;
        let route = format!("POST /v1/{route}");
        let request = self.connection.request(&route, &key, body);
        Ok(serde_json::from_slice(&self.connection.exchange(&request)?)?)
    }
}

fn expect(state: ApprovalState, wanted: ApprovalState) -> io::Result<()> {
    let wrong = || format!("an action was {}, and not {}", state.as_str(), wanted.as_str());
    (state == wanted).then_some(()).ok_or_else(|| io::Error::other(wrong()))
}
