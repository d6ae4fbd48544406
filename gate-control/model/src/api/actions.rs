//! What can be done to a grant, to a selection, or to the fleet.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Labels;

/// The last segment of `POST /v1/grants/{name}/{action}`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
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
    /// Takes `tokens`, which are added to the budget: for this period only, if it has one.
    TopUp,
    /// Takes `tokens`, the new budget, or `unlimited`.
    SetBudget,
    /// Takes any of `models`, `labels`, `purpose`, `budget` or `unlimited`, `per`, `warn_at`, `rate`,
    /// `burst` and `check_in`. Taking a model away is a stop.
    Edit,
    /// Takes `owner`.
    Transfer,
    /// Ends a quarantine. Takes `tree`.
    Release,
    Archive,
    Erase,
}

impl Action {
    pub const ALL: [Self; 14] = [
        Self::Pause,
        Self::Resume,
        Self::Revoke,
        Self::Complete,
        Self::Rotate,
        Self::Extend,
        Self::Renew,
        Self::TopUp,
        Self::SetBudget,
        Self::Edit,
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
            Self::Edit => "edit",
            Self::Transfer => "transfer",
            Self::Release => "release",
            Self::Archive => "archive",
            Self::Erase => "erase",
        }
    }
}

/// The optional body of an [`Action`], and of `POST /v1/fleet/{pause|resume}`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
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
    pub budget: Option<u64>,
    /// These five are written as for a new grant. `none` removes a period, a rate or a check-in.
    pub per: Option<String>,
    pub warn_at: Option<u8>,
    pub rate: Option<String>,
    pub burst: Option<u64>,
    pub check_in: Option<String>,
    /// The grant's whole list. An empty one is all that its parent has.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub models: Option<Vec<String>>,
    /// These are set, and the others stay. An empty value removes one.
    #[serde(skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
    /// Empty text removes it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub purpose: Option<String>,
    /// For the fleet's switch: only the requests that run this model.
    pub model: Option<String>,
    pub owner: Option<String>,
    pub tree: bool,
    /// For a stop or `resume`: changes nothing, and answers with a [`Preview`].
    pub dry_run: bool,
}

/// The body of `POST /v1/selections/{pause|resume|revoke|release}`. A grant must match all of it.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Selection {
    /// Compared without regard to letter case.
    pub owner: Option<String>,
    pub labels: Labels,
    pub reason: Option<String>,
    /// Refuse if a grant that matches has changed since this version, from a preview or from a
    /// selection's receipt.
    pub if_version: Option<u64>,
    /// Changes nothing, and answers with a [`Preview`] in place of a [`Receipt`](super::Receipt).
    pub dry_run: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Preview {
    pub dry_run: bool,
    pub action: String,
    /// What to pass as `if_version`. A selection's is a revision of the log.
    pub version: u64,
    /// The first 1,000 of the grants that match, and of those below them.
    pub grants: Vec<String>,
    pub grants_affected: u64,
}
