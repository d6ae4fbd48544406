//! What needs an operator's attention.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Gate, Grant};

/// `GET /v1/overview`. Each list has its first ten.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Overview {
    /// Over the last ten seconds, of every grant that the caller may see.
    pub tokens_per_second: f64,
    /// The fastest first.
    pub spenders: Vec<Spender>,
    /// The most severe first. Each is a grant's own, so one stands for all the grants below it.
    pub concerns: Vec<GrantConcern>,
    /// How many there are in all.
    pub concern_count: u64,
    pub gates_in_trouble: Vec<Gate>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Spender {
    /// With its own key, and not with those below it.
    pub tokens_per_second: f64,
    pub grant: Grant,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct GrantConcern {
    pub concern: Concern,
    pub grant: Grant,
}

/// What has happened to a grant though nobody asked for it, the most severe first.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Concern {
    Exhausted,
    Unattended,
    ReviewDue,
    Quarantined,
    Throttled,
    /// It has passed the share of its budget at which it warns.
    NearBudget,
}

impl Concern {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Exhausted => "exhausted",
            Self::Unattended => "unattended",
            Self::ReviewDue => "review_due",
            Self::Quarantined => "quarantined",
            Self::Throttled => "throttled",
            Self::NearBudget => "near_budget",
        }
    }
}
