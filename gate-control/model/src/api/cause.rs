//! Who brought a state about, when, and why.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::DateTime;

/// A state that time or a limit brought about has only `since`. An agent's key is told nothing of a write.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Cause {
    #[schemars(with = "Option<DateTime>")]
    pub since: Option<Timestamp>,
    /// Of the write. In a list, only the first 64 different writes are looked up for the other fields.
    pub receipt: Option<u64>,
    /// `token:NAME` or `grant:NAME`.
    pub by: Option<String>,
    /// The write's, such as `pause`.
    pub action: Option<String>,
    pub reason: Option<String>,
}

impl Cause {
    pub fn at(since: Timestamp) -> Self {
        Self { since: Some(since), ..Self::default() }
    }

    pub fn of_write(revision: u64) -> Self {
        Self { receipt: Some(revision), ..Self::default() }
    }

    /// Such as `pause by token:ana at 2027-01-31T12:00:00Z, receipt 12: looping`.
    pub fn describe(&self) -> Option<String> {
        let since = self.since?;
        let Some((action, by)) = self.action.as_ref().zip(self.by.as_ref()) else {
            return Some(format!("since {since:.0}"));
        };
        let receipt = self.receipt.map(|id| format!(", receipt {id}")).unwrap_or_default();
        let reason = self.reason.as_ref().map(|text| format!(": {text}")).unwrap_or_default();
        Some(format!("{action} by {by} at {since:.0}{receipt}{reason}"))
    }
}
