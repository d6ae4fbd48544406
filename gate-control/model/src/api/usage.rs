//! Who spent what, over a span of time.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::DateTime;

/// The query of `GET /v1/usage`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct UsageQuery {
    /// A date or timestamp, or a duration ago.
    pub since: String,
    /// The same. By default, now.
    pub until: Option<String>,
    /// `grant`, which is the default, `owner`, `model` or `label:KEY`.
    pub by: Option<String>,
    /// Only this grant and all below it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub under: Option<String>,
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
    /// The largest first.
    pub rows: Vec<UsageTotal>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct UsageTotal {
    /// Empty for tokens that have no such owner, model or label.
    pub key: String,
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
