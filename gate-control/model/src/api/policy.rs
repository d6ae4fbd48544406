//! The policy for agents' actions, and its regression set.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{DateTime, Environment, Labels, ToolCall};
use crate::ruling::Handling;

/// All that a policy's conditions can see.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Facts {
    pub action: ActionFacts,
    #[serde(default)]
    pub grant: GrantFacts,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ActionFacts {
    pub tool: String,
    #[serde(default)]
    pub arguments: Value,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub plan_version: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub effect: Option<String>,
    #[serde(default)]
    pub environment: Environment,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct GrantFacts {
    pub name: String,
    pub owner: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub purpose: Option<String>,
    pub models: Vec<String>,
    pub labels: Labels,
}

/// One action of the regression set, and what the policy must make of it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Case {
    pub name: String,
    pub expect: Expectation,
    pub action: ActionFacts,
    #[serde(default)]
    pub grant: GrantFacts,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Expectation {
    Automatic,
    Ask,
    Deny,
}

/// `GET /v1/policy/cases`, and a file of cases.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Cases {
    pub cases: Vec<Case>,
}

/// The body of `POST /v1/policy/cases`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CaseChanges {
    pub add: Vec<Case>,
    /// Names.
    pub remove: Vec<String>,
    pub reason: Option<String>,
}

/// The body of `POST /v1/policy`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewPolicy {
    /// TOML.
    pub text: String,
    /// These join the regression set in the same step.
    #[serde(default)]
    pub cases: Vec<Case>,
    #[serde(default)]
    pub if_version: Option<u64>,
    #[serde(default)]
    pub reason: Option<String>,
}

/// The query of `GET /v1/policy`.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct PolicyQuery {
    /// One of the last 20. By default, the one in force.
    pub version: Option<u64>,
}

/// `GET /v1/policy`. Version 0 is the empty policy, under which every tool asks.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct PolicyText {
    pub version: u64,
    pub text: String,
    /// The version of the condition language in which it was applied.
    #[serde(default)]
    pub language: u32,
    #[schemars(with = "Option<DateTime>")]
    pub applied_at: Option<Timestamp>,
    pub applied_by: Option<String>,
}

impl Case {
    pub fn facts(&self) -> Facts {
        Facts { action: self.action.clone(), grant: self.grant.clone() }
    }
}

impl From<&Handling> for Expectation {
    fn from(handling: &Handling) -> Self {
        match handling {
            Handling::Automatic => Self::Automatic,
            Handling::Ask(_) => Self::Ask,
            Handling::Deny => Self::Deny,
        }
    }
}

impl From<ToolCall> for ActionFacts {
    fn from(ToolCall { tool, arguments, plan_version, effect, environment, .. }: ToolCall) -> Self {
        Self { tool, arguments, plan_version, effect, environment }
    }
}
