//! Requests that are mostly well formed, so that they reach the ledger.

use arbitrary::Arbitrary;
use axum::body::Body;
use axum::http::{self, Method};
use model::api::{Action, IDEMPOTENCY_KEY};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Map, Value, json};

use crate::{Below, Number, Rarely};

pub const AGENT: &str = "team/agent";
pub const AGENT_KEY: &str = "hg_0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef";

const NAMES: [&str; 8] =
    ["team", AGENT, "other", "new", "team/new", "team/agent/new", "viewer", "admin"];
const WORDS: [&str; 8] = ["ops", "OPS", "a=b", "viewer", "admin", "paused", "created", "true"];
const TIMES: [&str; 6] = ["1h", "7d", "never", "1ns", "2027-01-31", "9999-12-30T00:00:00Z"];
/// All but the backup, which needs a store on disk.
const PAGES: [&str; 8] = [
    "/readyz",
    "/v1/whoami",
    "/v1/grants",
    "/v1/fleet",
    "/v1/gates",
    "/v1/tokens",
    "/v1/audit",
    "/v1/audit/verify",
];
/// All but `wait_ms`, with which a read of the audit trail would sleep.
const PARAMETERS: [&str; 12] = [
    "owner", "label", "state", "under", "after", "limit", "grant", "actor", "kind", "since",
    "until", "usage",
];
const FLAGS: [&str; 5] = ["keep_children", "keep_permits", "unlimited", "tree", "dry_run"];

#[derive(Arbitrary, Debug)]
pub struct Request {
    route: Route,
    pub caller: Caller,
    idempotency_key: Option<Below<4>>,
    flaw: Rarely<Flaw>,
}

#[derive(Arbitrary, Clone, Copy, Debug)]
pub enum Caller {
    Admin,
    Operator,
    Agent,
    Viewer,
    Gate,
    Stranger,
}

#[derive(Arbitrary, Debug)]
enum Route {
    Create(Text, Vec<Field>),
    Act(Text, Below<13>, Vec<Field>),
    Select(Below<13>, Vec<Field>),
    Fleet(Below<3>, Vec<Field>),
    Import(Vec<(Text, Vec<Field>)>),
    CreateToken(Text, Text),
    RevokeToken(Text, Vec<Field>),
    Show(Text),
    Receipt(Number),
    Page(Below<8>, Vec<(Below<12>, Text)>),
}

#[derive(Arbitrary, Debug)]
enum Flaw {
    Body(Vec<u8>),
    /// Bytes in place of part of the body.
    Splice {
        at: u8,
        length: Below<8>,
        bytes: Vec<u8>,
    },
    Method(Below<3>),
}

#[derive(Arbitrary, Debug)]
enum Field {
    Parent(Text),
    Owner(Text),
    Purpose(Text),
    Reason(Text),
    Models(Vec<Text>),
    Labels(Vec<(Text, Text)>),
    Budget(Number),
    Tokens(Number),
    IfVersion(Number),
    Expires(Text),
    Review(Text),
    KeySha256(Below<2>),
    Flag(Below<5>),
}

#[derive(Arbitrary, Debug)]
enum Text {
    Name(Below<8>),
    Word(Below<8>),
    Time(Below<6>),
    Number(Number),
    Any(Vec<u8>),
    Long(u16),
    /// A key, in a place where none belongs.
    Key,
}

impl Request {
    pub fn is_idempotent(&self) -> bool {
        self.idempotency_key.is_some()
    }

    /// `None` if it is not even HTTP.
    pub fn to_http(&self) -> Option<http::Request<Body>> {
        let (path, body) = self.route.parts();
        let mut method = if body.is_some() { Method::POST } else { Method::GET };
        let mut body = body.map(|body| body.to_string().into_bytes()).unwrap_or_default();
        match &self.flaw.0 {
            Some(Flaw::Body(bytes)) => body.clone_from(bytes),
            Some(Flaw::Splice { at, length, bytes }) => {
                let start = body.len().min((*at).into());
                body.splice(start..body.len().min(start + length.index()), bytes.iter().copied());
            }
            Some(Flaw::Method(which)) => {
                method = [Method::GET, Method::POST, Method::DELETE][which.index()].clone();
            }
            None => {}
        }
        let secret = match self.caller {
            Caller::Admin => "admin",
            Caller::Operator => "operator",
            Caller::Agent => AGENT_KEY,
            Caller::Viewer => "viewer",
            Caller::Gate => "gate",
            Caller::Stranger => "nobody",
        };
        let mut request = http::Request::builder().method(method).uri(path);
        if let Some(Below(key)) = self.idempotency_key {
            request = request.header(IDEMPOTENCY_KEY, u16::from(key));
        }
        request.header("authorization", format!("Bearer {secret}")).body(body.into()).ok()
    }
}

impl Route {
    /// The path, and a write's body.
    fn parts(&self) -> (String, Option<Value>) {
        let action = |index: usize| Action::ALL[index].as_str();
        let (path, body) = match self {
            Self::Create(name, fields) => ("/v1/grants".to_owned(), grant(name, fields)),
            Self::Act(name, which, fields) => {
                (format!("/v1/grants/{}/{}", name.in_url(), action(which.index())), object(fields))
            }
            Self::Select(which, fields) => {
                (format!("/v1/selections/{}", action(which.index())), object(fields))
            }
            Self::Fleet(which, fields) => {
                (format!("/v1/fleet/{}", action(which.index())), object(fields))
            }
            Self::Import(rows) => {
                let rows = rows.iter().map(|it| json!({"row": 1, "grant": grant(&it.0, &it.1)}));
                ("/v1/imports".to_owned(), json!({"rows": Vec::from_iter(rows)}))
            }
            Self::CreateToken(name, role) => {
                ("/v1/tokens".to_owned(), json!({"name": name.plain(), "role": role.plain()}))
            }
            Self::RevokeToken(name, fields) => {
                // The checks need the first admin token.
                let name = Some(name.in_url()).filter(|name| name != "admin").unwrap_or_default();
                (format!("/v1/tokens/{name}/revoke"), object(fields))
            }
            Self::Show(name) => return (format!("/v1/grants/{}", name.in_url()), None),
            Self::Receipt(Number(id)) => return (format!("/v1/receipts/{id}"), None),
            Self::Page(page, query) => {
                let pairs = query.iter().map(|(name, value)| {
                    format!("{}={}", PARAMETERS[name.index()], value.in_url())
                });
                let query = Vec::from_iter(pairs).join("&");
                return (format!("{}?{query}", PAGES[page.index()]), None);
            }
        };
        (path, Some(body))
    }
}

fn grant(name: &Text, fields: &[Field]) -> Value {
    let basics = [("name", json!(name.plain())), ("owner", json!("ops"))];
    Value::from_iter(basics.into_iter().chain(fields.iter().map(Field::entry)))
}

fn object(fields: &[Field]) -> Value {
    Value::from_iter(fields.iter().map(Field::entry))
}

impl Field {
    fn entry(&self) -> (&'static str, Value) {
        match self {
            Self::Parent(text) => ("parent", text.plain().into()),
            Self::Owner(text) => ("owner", text.plain().into()),
            Self::Purpose(text) => ("purpose", text.plain().into()),
            Self::Reason(text) => ("reason", text.plain().into()),
            Self::Models(models) => ("models", models.iter().map(Text::plain).collect()),
            Self::Labels(labels) => {
                let labels = labels.iter().map(|(key, value)| (key.plain(), value.plain().into()));
                ("labels", Map::from_iter(labels).into())
            }
            Self::Budget(number) => ("budget", number.0.into()),
            Self::Tokens(number) => ("tokens", number.0.into()),
            Self::IfVersion(number) => ("if_version", number.0.into()),
            Self::Expires(text) => ("expires", text.plain().into()),
            Self::Review(text) => ("review", text.plain().into()),
            Self::KeySha256(Below(digit)) => ("key_sha256", digit.to_string().repeat(64).into()),
            Self::Flag(which) => (FLAGS[which.index()], true.into()),
        }
    }
}

impl Text {
    fn plain(&self) -> String {
        match self {
            Self::Name(which) => NAMES[which.index()].to_owned(),
            Self::Word(which) => WORDS[which.index()].to_owned(),
            Self::Time(which) => TIMES[which.index()].to_owned(),
            Self::Number(Number(number)) => number.to_string(),
            Self::Any(bytes) => String::from_utf8_lossy(bytes).into_owned(),
            Self::Long(length) => "x".repeat(usize::from(*length) % 2048),
            Self::Key => AGENT_KEY.to_owned(),
        }
    }

    fn in_url(&self) -> String {
        utf8_percent_encode(&self.plain(), NON_ALPHANUMERIC).to_string().replace("%2F", "/")
    }
}
