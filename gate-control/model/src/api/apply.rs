//! Bringing grants into line with a file.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{ImportedGrant, Receipt};

/// The query of `POST /v1/apply`, whose body is that of an import.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ApplyOptions {
    /// Changes nothing, and answers with the differences.
    pub dry_run: bool,
    /// Revokes the children of the rows' grants that are in no row, unless an agent delegated them,
    /// and removes the labels that a row leaves out.
    pub prune: bool,
    /// Resumes the rows' grants, and extends or renews those that have lapsed.
    pub revive: bool,
    /// As for any write.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wait_ms: Option<u64>,
}

/// A part of a grant that a row can remove. One that it only leaves out stays as it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Removable {
    Models,
    Budget,
    Per,
    Rate,
    CheckIn,
    Expires,
    Review,
}

/// The answer to `POST /v1/apply`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Applied {
    pub complete: bool,
    /// Absent if nothing was written.
    pub receipt: Option<Receipt>,
    /// One for each grant that differs from its row.
    pub differences: Vec<Difference>,
    /// The grants that were given a new key. It is never shown again.
    pub keys: Vec<ImportedGrant>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Difference {
    pub name: String,
    pub step: Step,
    pub fields: Vec<ChangedField>,
    /// Each way in which it is left unlike its row, and why.
    pub notes: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Step {
    Create,
    Change,
    Revoke,
    Leave,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ChangedField {
    pub field: String,
    pub from: Option<String>,
    pub to: Option<String>,
}
