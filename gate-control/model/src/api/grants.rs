//! Grants: new ones, imported ones, and how they are shown.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{DateTime, Labels};

/// The body of `POST /v1/grants`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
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

/// The answer to `POST /v1/grants`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct CreatedGrant {
    /// Absent when an existing key was adopted.
    pub key: Option<String>,
    #[serde(flatten)]
    pub grant: Grant,
    pub complete: bool,
    pub receipt: u64,
}

/// `GET /v1/grants/{name}`, where `id:HEX` also serves as a name.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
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
    #[schemars(with = "DateTime")]
    pub created_at: Timestamp,
    #[schemars(with = "Option<DateTime>")]
    pub expires_at: Option<Timestamp>,
    #[schemars(with = "Option<DateTime>")]
    pub review_at: Option<Timestamp>,
    pub key_generation: u32,
    /// Whether its parent's key created it.
    pub delegated: bool,
    /// Those that have not been revoked or completed.
    pub children: u64,
    /// Whether it has any that are not archived.
    pub has_children: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum State {
    Active,
    AwaitingApproval,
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
            Self::AwaitingApproval => "awaiting_approval",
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

    /// In the order in which a gate ranks its reasons.
    pub fn severity(self) -> u8 {
        match self {
            Self::Active => 0,
            Self::AwaitingApproval => 1,
            Self::ReviewDue => 2,
            Self::Paused => 3,
            Self::Quarantined => 4,
            Self::Expired => 5,
            Self::Completed => 6,
            Self::Revoked => 7,
            Self::Archived => 8,
            Self::Erased => 9,
        }
    }

    /// Whether gates deny it, as opposed to allowing or holding it.
    pub fn is_denied(self) -> bool {
        self.severity() >= Self::Expired.severity()
    }

    /// Whether nothing can bring it back.
    pub fn is_ended(self) -> bool {
        self.severity() >= Self::Completed.severity()
    }
}

/// The query of `GET /v1/grants`. An agent's key sees only its own subtree.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct GrantQuery {
    pub owner: Option<String>,
    /// `KEY=VALUE`.
    pub label: Option<String>,
    /// Archived grants are listed only when this asks for them.
    pub state: Option<State>,
    /// This grant and all below it.
    pub under: Option<String>,
    /// This grant's own children.
    pub parent: Option<String>,
    /// Those that have no parent.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub roots: bool,
    /// Text in the name, the owner, the purpose or a label, in any letter case.
    pub search: Option<String>,
    /// The previous page's `next`.
    pub after: Option<String>,
    /// At most 1,000, which is the default.
    pub limit: Option<usize>,
}

/// Grants in the order of their names. A page can be empty and still have a `next`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct GrantPage {
    pub grants: Vec<Grant>,
    pub next: Option<String>,
}

/// The body of `POST /v1/imports`. All of the rows are created, or none. Parents come first.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Import {
    pub rows: Vec<ImportRow>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ImportRow {
    /// What errors call this row.
    pub row: u64,
    pub grant: NewGrant,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Imported {
    pub complete: bool,
    pub receipt: u64,
    /// In the order of the rows.
    pub grants: Vec<ImportedGrant>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ImportedGrant {
    pub name: String,
    /// Absent when the row had `key_sha256`.
    pub key: Option<String>,
}
