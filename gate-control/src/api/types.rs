//! The JSON that the API takes and returns, shared by the server and the client.
//!
//! Requests refuse unknown fields, since a misspelt limit must not be ignored. Times in requests
//! are text: a duration from now (`2h`, `7d`), a date, or a timestamp.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub type Labels = BTreeMap<String, String>;

/// Makes a write safe to repeat. A repeat gets the first answer, and waits for the gates again.
pub const IDEMPOTENCY_KEY: &str = "idempotency-key";

/// The query of every write.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Wait {
    /// Answer after this long even if some gates are neither confirmed nor fenced.
    pub wait_ms: Option<u64>,
}

/// The body of `POST /v1/grants`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct NewGrant {
    /// One segment, or a whole path whose parent exists.
    pub name: String,
    /// An agent's key always creates under its own grant.
    pub parent: Option<String>,
    /// Required for a root. A child has its parent's by default.
    pub owner: Option<String>,
    pub purpose: Option<String>,
    /// Empty means the parent's models or, for a root, all.
    pub models: Vec<String>,
    pub labels: Labels,
    pub budget: Option<u64>,
    pub expires: Option<String>,
    pub review: Option<String>,
    /// Adopts an existing API key, by its SHA-256 in hexadecimal. Not for agents.
    pub key_sha256: Option<String>,
}

/// The last segment of `POST /v1/grants/{name}/{action}`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Action {
    Pause,
    Resume,
    Revoke,
    Complete,
    /// Takes `keep_children` and `keep_permits`.
    Rotate,
    /// Takes `expires`, which may be `never`.
    Extend,
    /// Takes `review`, which may be `never`. Without it, the last interval starts again.
    Renew,
    /// Takes `tokens`, which are added to the budget.
    TopUp,
    /// Takes `tokens`, the new budget, or `unlimited`.
    SetBudget,
    /// Takes `owner`.
    Transfer,
    /// Ends a quarantine. Takes `tree`.
    Release,
    Archive,
    Erase,
}

impl Action {
    pub const ALL: [Self; 13] = [
        Self::Pause,
        Self::Resume,
        Self::Revoke,
        Self::Complete,
        Self::Rotate,
        Self::Extend,
        Self::Renew,
        Self::TopUp,
        Self::SetBudget,
        Self::Transfer,
        Self::Release,
        Self::Archive,
        Self::Erase,
    ];

    /// Its spelling in a route.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Pause => "pause",
            Self::Resume => "resume",
            Self::Revoke => "revoke",
            Self::Complete => "complete",
            Self::Rotate => "rotate",
            Self::Extend => "extend",
            Self::Renew => "renew",
            Self::TopUp => "top-up",
            Self::SetBudget => "set-budget",
            Self::Transfer => "transfer",
            Self::Release => "release",
            Self::Archive => "archive",
            Self::Erase => "erase",
        }
    }
}

/// The optional body of an [`Action`], and of `POST /v1/fleet/{pause|resume}`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ActionRequest {
    pub reason: Option<String>,
    /// Refuse unless the grant, or the fleet's switch, is at this version.
    pub if_version: Option<u64>,
    pub keep_children: bool,
    pub keep_permits: bool,
    pub expires: Option<String>,
    pub review: Option<String>,
    pub tokens: Option<u64>,
    pub unlimited: bool,
    pub owner: Option<String>,
    pub tree: bool,
}

/// The body of `POST /v1/selections/{pause|resume|revoke|release}`. A grant must match all of it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Selection {
    /// Compared without regard to letter case.
    pub owner: Option<String>,
    pub labels: Labels,
    pub reason: Option<String>,
    /// Refuse if a grant that matches has changed since this version, from a preview or from a
    /// selection's receipt.
    pub if_version: Option<u64>,
    /// Changes nothing, and answers with a [`Preview`] in place of a [`Receipt`].
    pub dry_run: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Preview {
    pub dry_run: bool,
    pub action: String,
    /// A selection's version is a revision of the log.
    pub version: u64,
    /// The first 1,000 of the grants that match, and of those below them.
    pub grants: Vec<String>,
    pub grants_affected: u64,
}

/// What a write achieved. `GET /v1/receipts/{id}` returns it again, brought up to date.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Receipt {
    /// The write's revision in the audit trail.
    pub id: u64,
    /// An [`Action`], or `create`, `import`, `pause-all`, `resume-all`, `create-token` or
    /// `revoke-token`.
    pub action: String,
    pub at: Timestamp,
    /// `token:NAME` or `grant:NAME`.
    pub actor: String,
    pub reason: Option<String>,
    /// Whether every gate has confirmed or is fenced.
    pub complete: bool,
    /// The first 1,000 of the grants affected, those below the named ones included.
    pub grants: Vec<String>,
    pub grants_affected: u64,
    /// The version that the write gave its grant, its selection or the fleet's switch.
    pub version: Option<u64>,
    /// What those grants had spent, as far as gates had reported.
    pub tokens_spent: u64,
    pub gates: Vec<GateOutcome>,
    /// What a stop does not do.
    pub notice: Option<String>,
    /// The new key or token, from `create`, `rotate` and `create-token`. Never shown again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GateOutcome {
    /// The gate's name.
    pub gate: String,
    pub id: String,
    pub outcome: Outcome,
    /// From the command's arrival to this outcome.
    pub latency_us: Option<u64>,
    /// Requests that were open when the stop reached this gate. Unknown until the gate says.
    pub cut: Option<u64>,
    /// Of those, how many the engine has yet to end. They release nothing. Unknown if an earlier
    /// stop had cut them all: that one's receipt keeps the count.
    pub open: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// The gate has applied the write.
    Confirmed,
    /// A lease has passed, so the gate has applied it or denies everything.
    Fenced,
    /// Neither was seen.
    Pending,
}

/// The answer to `POST /v1/grants`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CreatedGrant {
    /// Absent when an existing key was adopted.
    pub key: Option<String>,
    #[serde(flatten)]
    pub grant: Grant,
    pub complete: bool,
    pub receipt: u64,
}

/// `GET /v1/grants/{name}`, where `id:HEX` also serves as a name.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Grant {
    /// The whole path, or `id:HEX` once erased.
    pub name: String,
    pub id: String,
    pub parent: Option<String>,
    /// Its own state or an ancestor's, whichever is more restricted.
    pub state: State,
    /// The ancestor that imposes `state`, or `*` for the fleet's switch.
    pub state_from: Option<String>,
    pub version: u64,
    pub owner: String,
    pub purpose: Option<String>,
    pub models: Vec<String>,
    pub labels: Labels,
    pub budget: Option<u64>,
    /// By this grant and all below it.
    pub spent: u64,
    /// Held by live gates, and not yet spent.
    pub lent: u64,
    /// Held by gates that have gone, and never lent again.
    pub unaccounted: u64,
    /// What the tightest budget above or on it still allows.
    pub remaining: Option<u64>,
    pub created_at: Timestamp,
    pub expires_at: Option<Timestamp>,
    pub review_at: Option<Timestamp>,
    pub key_generation: u32,
    /// Whether its parent's key created it.
    pub delegated: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Active,
    Paused,
    ReviewDue,
    Quarantined,
    Expired,
    Completed,
    Revoked,
    Archived,
    Erased,
}

impl State {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Active => "active",
            Self::Paused => "paused",
            Self::ReviewDue => "review_due",
            Self::Quarantined => "quarantined",
            Self::Expired => "expired",
            Self::Completed => "completed",
            Self::Revoked => "revoked",
            Self::Archived => "archived",
            Self::Erased => "erased",
        }
    }
}

/// The query of `GET /v1/grants`. An agent's key sees only its own subtree.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct GrantQuery {
    pub owner: Option<String>,
    /// `KEY=VALUE`.
    pub label: Option<String>,
    /// Archived grants are listed only when this asks for them.
    pub state: Option<State>,
    /// This grant and all below it.
    pub under: Option<String>,
    /// The previous page's `next`.
    pub after: Option<String>,
    /// At most 1,000, which is the default.
    pub limit: Option<usize>,
}

/// Grants in the order of their names. A page can be empty and still have a `next`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GrantPage {
    pub grants: Vec<Grant>,
    pub next: Option<String>,
}

/// The body of `POST /v1/imports`. All of the rows are created, or none. Parents come first.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Import {
    pub rows: Vec<ImportRow>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ImportRow {
    /// What errors call this row.
    pub row: u64,
    pub grant: NewGrant,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Imported {
    pub complete: bool,
    pub receipt: u64,
    /// In the order of the rows.
    pub grants: Vec<ImportedGrant>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ImportedGrant {
    pub name: String,
    /// Absent when the row had `key_sha256`.
    pub key: Option<String>,
}

/// `GET /v1/fleet`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fleet {
    pub paused: bool,
    pub version: u64,
    pub lease_ms: u64,
    pub revision: u64,
}

/// `GET /v1/gates`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Gates {
    pub gates: Vec<Gate>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Gate {
    pub gate: String,
    pub id: String,
    /// `live`; `syncing`; `silent`, with its lease run out; `struck_off`; or `lost`, when writes no
    /// longer wait for it.
    pub state: String,
    pub connected: bool,
    /// The last revision that it confirmed to this run of the control plane.
    pub revision: Option<u64>,
    /// Since it was last granted a lease by this run.
    pub last_lease_ms: Option<u64>,
    /// Tokens that it has borrowed, and neither spent nor returned.
    pub holding: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// Everything, including tokens, erasure and backups
    Admin,
    /// Reads everything, and creates, changes and stops grants
    Operator,
    /// Reads grants, gates, receipts and the audit trail
    Viewer,
    /// Connects a gate, and nothing else
    Gate,
}

impl Role {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Admin => "admin",
            Self::Operator => "operator",
            Self::Viewer => "viewer",
            Self::Gate => "gate",
        }
    }
}

/// The body of `POST /v1/tokens`, which answers with a [`Receipt`] whose `key` is the token.
/// `POST /v1/tokens/{name}/revoke` takes an optional `reason`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NewToken {
    pub name: String,
    pub role: Role,
}

/// `GET /v1/tokens`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Tokens {
    pub tokens: Vec<Token>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Token {
    pub name: String,
    pub role: Role,
    pub created_at: Timestamp,
    pub revoked: bool,
}

/// `GET /v1/whoami`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Identity {
    /// The token's name, or the grant's.
    pub name: String,
    /// A [`Role`], or `agent` for a grant's key.
    pub role: String,
}

/// The query of `GET /v1/audit`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AuditQuery {
    /// Only later revisions: the previous page's `next`.
    pub after: u64,
    pub grant: Option<String>,
    /// `token:NAME`, `grant:NAME`, `system`, or a bare name.
    pub actor: Option<String>,
    /// An event's `kind`, such as `revoked`.
    pub kind: Option<String>,
    /// A date or timestamp, or a duration ago.
    pub since: Option<String>,
    pub until: Option<String>,
    /// Include entries that only record loans and usage.
    pub usage: bool,
    /// At the end of the log, wait up to this long (30 s at most) for it to grow.
    pub wait_ms: u64,
}

/// The log has been read to its end when `next` equals `head`. A page before that can be empty.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AuditPage {
    pub entries: Vec<AuditEntry>,
    pub next: u64,
    pub head: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AuditEntry {
    pub revision: u64,
    pub at: Timestamp,
    pub actor: String,
    pub reason: Option<String>,
    /// Objects with a `kind`. One about a grant has `grant` (its id) and `name`, and any text that
    /// it set, such as `owner`.
    pub events: Vec<serde_json::Value>,
    /// The exact bytes that are hashed. They hold digests of users' text, never the text.
    pub body: String,
    /// SHA-256 of the previous entry's hash (32 zero bytes for the first) followed by `body`.
    pub hash: String,
}

/// `GET /v1/audit/verify`. A broken chain is an answer, not an error.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Verification {
    pub valid: bool,
    /// How many entries were found sound, and the hash of the last of them.
    pub entries: u64,
    pub hash: String,
    pub problem: Option<String>,
}

/// The body of every answer that is not a success.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ErrorBody {
    pub error: Problem,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Problem {
    pub code: Code,
    /// The cause and the cure.
    pub message: String,
}

/// After any of these but `OutcomeUnknown`, nothing was changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Code {
    /// 400
    Invalid,
    /// 400, or 413 for a body
    LimitExceeded,
    /// 401
    Unauthenticated,
    /// 403
    Forbidden,
    /// 404
    NotFound,
    /// 409
    Conflict,
    /// 412
    VersionMismatch,
    /// 503
    Unavailable,
    /// 500: the store failed during the write. Repeat it under the same idempotency key.
    OutcomeUnknown,
}
