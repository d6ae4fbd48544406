//! The audit trail.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::DateTime;

/// The query of `GET /v1/audit`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct AuditQuery {
    /// Only later revisions: the previous page's `next`.
    pub after: u64,
    /// Read backwards: only earlier revisions, the newest first. Give the previous page's `next` or, to
    /// begin, any number past the head.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub before: Option<u64>,
    /// Events about it and the grants below it, and those above it that held or freed it.
    pub grant: Option<String>,
    /// `token:NAME`, `grant:NAME`, `system`, or a bare name.
    pub actor: Option<String>,
    /// An event's `kind` or an approval's `step`, or the start of one: `revoked`, `approve`, `gate`.
    pub kind: Option<String>,
    /// A date or timestamp, or a duration ago.
    pub since: Option<String>,
    pub until: Option<String>,
    /// Include routine entries: evictions, and the loans and usage that the first release logged.
    pub usage: bool,
    /// At the end of the log, wait up to this long (30 s at most) for it to grow.
    pub wait_ms: u64,
}

/// The log has been read to its end when `next` equals `head` or, backwards, 0. A page before that
/// can be empty.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct AuditPage {
    pub entries: Vec<AuditEntry>,
    pub next: u64,
    pub head: u64,
    /// How many entries after the one asked for are past their retention, and gone.
    #[serde(default)]
    pub pruned: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct AuditEntry {
    pub revision: u64,
    #[schemars(with = "DateTime")]
    pub at: Timestamp,
    pub actor: String,
    pub reason: Option<String>,
    /// Objects with a `kind`. One about a grant has `grant` (its id) and `name`, and any text that
    /// it set, such as `owner`. A step of an approval that is still kept has its `tool`, and the start
    /// of its `arguments` as text. Only an admin is shown a `digest` or a `process`.
    pub events: Vec<serde_json::Value>,
    /// Whether it is a write, whose receipt has its revision as its id.
    #[serde(default)]
    pub has_receipt: bool,
    /// The exact bytes that are hashed. They hold digests of users' text, never the text. They also
    /// hold digests of keys, so for anyone but an admin this is empty.
    pub body: String,
    /// SHA-256 of the previous entry's hash (32 zero bytes for the first) followed by `body`.
    pub hash: String,
}

/// `GET /v1/audit/verify`. A broken chain is an answer, not an error.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Verification {
    pub valid: bool,
    /// How many of the oldest entries are past their retention, and gone.
    #[serde(default)]
    pub pruned: u64,
    /// How many entries were found sound, and the hash of the last of them.
    pub entries: u64,
    pub hash: String,
    pub problem: Option<String>,
}
