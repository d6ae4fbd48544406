//! The JSON that the API takes and returns, shared by the server and the client.
//!
//! Requests refuse unknown fields, since a misspelt limit must not be ignored. Times in requests
//! are text: a duration from now (`2h`, `7d`), a date, or a timestamp.

mod actions;
mod apply;
mod approvals;
mod audit;
mod cause;
mod explain;
mod fleet;
mod grants;
mod overview;
mod policy;
mod receipts;
mod tokens;
mod usage;

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::actions::*;
pub use self::apply::*;
pub use self::approvals::*;
pub use self::audit::*;
pub use self::cause::*;
pub use self::explain::*;
pub use self::fleet::*;
pub use self::grants::*;
pub use self::overview::*;
pub use self::policy::*;
pub use self::receipts::*;
pub use self::tokens::*;
pub use self::usage::*;
pub use crate::problem::{Code, Denial, ErrorBody, Problem};

pub type Labels = BTreeMap<String, String>;

/// Makes a write safe to repeat. A repeat gets the first answer, and waits for the gates again.
pub const IDEMPOTENCY_KEY: &str = "idempotency-key";

/// The query of every write.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Wait {
    /// Answer after this long even if some gates are neither confirmed nor fenced.
    pub wait_ms: Option<u64>,
}

/// Stands for a timestamp in the OpenAPI document.
#[derive(JsonSchema)]
#[schemars(inline, description = "", extend("format" = "date-time"))]
struct DateTime(#[expect(dead_code, reason = "only its type is read")] String);
