//! Who spent what, over a span of time.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::DateTime;

/// The query of `GET /v1/usage`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct UsageQuery {
    /// A date or timestamp, or a duration ago.
    pub since: String,
    /// The same. By default, now.
    pub until: Option<String>,
    /// `grant`, which is the default, `owner`, `model`, `label:KEY` or `team`. A team is a grant that
    /// has no parent or, with `under`, one of that grant's children.
    pub by: Option<String>,
    /// Only this grant and all below it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub under: Option<String>,
    /// `hour` or `day`, for a row in each. Before the last seven days there are only days.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub every: Option<String>,
    /// Only the largest so many keys, up to 100. The rest are added up under the empty key.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub top: Option<usize>,
    /// With `top`: an answer to the same query will do if it is no older than this, a minute at most.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_age_ms: Option<u64>,
}

/// Each token is in one row, so the rows add up.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct UsageReport {
    /// The span that is covered: that of the query, widened to whole hours or, before the last
    /// seven days, to whole UTC days.
    #[schemars(with = "DateTime")]
    pub since: Timestamp,
    #[schemars(with = "DateTime")]
    pub until: Timestamp,
    pub by: String,
    /// The earliest first, and then the largest.
    pub rows: Vec<UsageTotal>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct UsageTotal {
    /// Empty for tokens that have no such owner, model or label.
    pub key: String,
    /// With `every`, when its hour or day began.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<DateTime>")]
    pub start: Option<Timestamp>,
    pub tokens: u64,
    pub prompt_tokens: u64,
    pub output_tokens: u64,
}

/// The query of `GET /v1/metrics`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct TeamsQuery {
    /// The grant whose children are the teams. By default, they are those that have no parent.
    pub under: Option<String>,
}
