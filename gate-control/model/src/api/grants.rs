//! Grants: new ones, imported ones, and how they are shown.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Cause, DateTime, Labels};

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
    /// Empty means whichever models the parent has, now or later, and for a root all.
    pub models: Vec<String>,
    pub labels: Labels,
    pub budget: Option<u64>,
    /// How often the budget comes back: `day`, `week`, `month` or a duration.
    pub per: Option<String>,
    /// The percentage of the budget whose use is logged as a warning. By default, 80.
    pub warn_at: Option<u8>,
    /// Such as `60k/min`.
    pub rate: Option<String>,
    /// What may be spent at once under that rate. By default, a minute's worth.
    pub burst: Option<u64>,
    /// It is held once its key has not checked in for this long, such as `30s`.
    pub check_in: Option<String>,
    pub expires: Option<String>,
    pub review: Option<String>,
    /// Adopts an existing API key, by its SHA-256 in hexadecimal. Not for agents.
    pub key_sha256: Option<String>,
    /// Creates it paused.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub paused: bool,
}

impl NewGrant {
    /// Its name, with any `parent` in front.
    pub fn path(&self) -> String {
        match &self.parent {
            Some(parent) if !self.name.contains('/') => format!("{parent}/{}", self.name),
            _ => self.name.clone(),
        }
    }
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
    /// For any state but `active`: why it is in it, and what ends it.
    pub state_detail: Option<String>,
    #[serde(default)]
    pub state_cause: Option<Cause>,
    /// If it is paused itself, whatever its state: the receipt of its latest pause.
    #[serde(default)]
    pub pause_receipt: Option<u64>,
    pub version: u64,
    pub owner: String,
    pub purpose: Option<String>,
    /// What its own list and its ancestors' all allow. Empty is every model.
    pub models: Vec<String>,
    pub labels: Labels,
    pub budget: Option<u64>,
    /// The budget's period, what is used of it, and when it ends.
    pub per: Option<String>,
    pub period_used: Option<u64>,
    #[schemars(with = "Option<DateTime>")]
    pub resets_at: Option<Timestamp>,
    pub warn_at: Option<u8>,
    pub rate: Option<String>,
    pub burst: Option<u64>,
    pub check_in: Option<String>,
    /// When its key last checked in or, before that, when it was first asked to.
    #[schemars(with = "Option<DateTime>")]
    pub checked_in_at: Option<Timestamp>,
    /// By this grant and all below it, over its whole life.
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

/// The body of `POST /v1/check-in`, which may be left out.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewCheckIn {}

/// The answer to `POST /v1/check-in`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct CheckIn {
    /// The grant whose key checked in.
    pub name: String,
    /// The next is due within this. Absent if the grant needs none.
    pub interval_ms: Option<u64>,
    /// Whether this ended its hold as `unattended`.
    pub was_unattended: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum State {
    Active,
    /// Its requests wait for a rate.
    Throttled,
    /// A budget is used up, or has refused the last spend that waited for it.
    Exhausted,
    AwaitingApproval,
    /// A key has not checked in.
    Unattended,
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
            Self::Throttled => "throttled",
            Self::Exhausted => "exhausted",
            Self::AwaitingApproval => "awaiting_approval",
            Self::Unattended => "unattended",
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
            Self::Throttled => 1,
            Self::Exhausted => 2,
            Self::AwaitingApproval => 3,
            Self::Unattended => 4,
            Self::ReviewDue => 5,
            Self::Paused => 6,
            Self::Quarantined => 7,
            Self::Expired => 8,
            Self::Completed => 9,
            Self::Revoked => 10,
            Self::Archived => 11,
            Self::Erased => 12,
        }
    }

    /// Whether gates deny every check, as opposed to allowing or holding it.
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

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ImportRow {
    /// What errors call this row.
    pub row: u64,
    pub grant: NewGrant,
    /// What `apply` takes from a grant that exists.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub remove: Vec<super::Removable>,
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
