//! Named tokens and their roles.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::DateTime;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Role {
    /// Everything, including tokens, the policy, erasure and backups
    Admin,
    /// Reads everything, and creates, changes and stops grants
    Operator,
    /// Reads what a viewer does, and approves or rejects agents' actions
    Approver,
    /// Reads grants, gates, receipts, approvals and the audit trail
    Viewer,
    /// Connects a gate, and nothing else
    Gate,
    /// Connects a gate that refuses nothing, and counts what it would have refused
    Observer,
}

impl Role {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Admin => "admin",
            Self::Operator => "operator",
            Self::Approver => "approver",
            Self::Viewer => "viewer",
            Self::Gate => "gate",
            Self::Observer => "observer",
        }
    }
}

/// The body of `POST /v1/tokens`, which answers with a [`Receipt`](super::Receipt) whose `key` is the token.
/// `POST /v1/tokens/{name}/revoke` takes an optional `reason`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewToken {
    pub name: String,
    pub role: Role,
    /// Confines an operator, an approver or a viewer to this grant and all below it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub under: Option<String>,
}

/// `GET /v1/tokens`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Tokens {
    pub tokens: Vec<Token>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Token {
    pub name: String,
    pub role: Role,
    #[schemars(with = "DateTime")]
    pub created_at: Timestamp,
    pub revoked: bool,
    /// The grant that it is confined to.
    #[serde(default)]
    pub under: Option<String>,
}

/// `GET /v1/whoami`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Identity {
    /// The token's name, or the grant's.
    pub name: String,
    /// A [`Role`], or `agent` for a grant's key.
    pub role: String,
    /// The grant that a token is confined to.
    #[serde(default)]
    pub under: Option<String>,
}

impl Identity {
    pub const AGENT: &str = "agent";

    pub fn is_agent(&self) -> bool {
        self.role == Self::AGENT
    }
}
