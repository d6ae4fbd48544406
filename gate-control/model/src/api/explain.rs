//! Why a key is refused.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Grant;

/// The body of `POST /v1/explain`. The key itself is never sent.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct KeyQuestion {
    /// In hexadecimal.
    pub key_sha256: String,
    #[serde(default)]
    pub model: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Explanation {
    /// What a gate with a lease would say. Absent if it would allow.
    pub reason: Option<String>,
    /// The cause and the cure.
    pub cause: String,
    pub grant: Option<Grant>,
    /// These refuse every key, as `stale`.
    pub gates_without_lease: Vec<String>,
}
