//! Which of an agent's actions need a person. A ruling depends on the policy and the facts alone,
//! takes a bounded time, and asks whenever it is in doubt.

mod condition;
mod evaluation;
mod file;
mod patterns;
mod re2;
mod redaction;
mod source;
mod strictness;
pub(crate) mod suggest;
#[cfg(test)]
pub(crate) mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::SignedDuration;
use serde::{Deserialize, Serialize};

use self::condition::Condition;
use self::evaluation::Evaluation;
use self::patterns::Patterns;
pub(crate) use self::redaction::{REDACTED, redact};
use crate::api::types::{Case, Expectation, Facts};
use crate::problem::Result;

/// By default, every tool asks.
#[derive(Debug, Default)]
pub(crate) struct Policy {
    /// For tools that it does not name.
    defaults: Terms,
    tools: BTreeMap<String, Tool>,
    patterns: Arc<Patterns>,
    /// The tokens that it names, with the line of each.
    people: Vec<(usize, String)>,
}

/// The version of the condition language, which is stored with each policy that is applied.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Language(pub(crate) u32);

impl Language {
    /// That of a policy stored without one.
    pub(crate) const FIRST: Self = Self(0);
    pub(crate) const CURRENT: Self = Self(1);

    pub(crate) fn is_first(&self) -> bool {
        *self == Self::FIRST
    }
}

/// A case that a policy gets wrong.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub(crate) struct FailedCase {
    pub(crate) case: String,
    pub(crate) expected: Expectation,
    pub(crate) why: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Ruling {
    /// `None` if the action may go ahead without a person.
    pub(crate) ask: Option<Ask>,
    /// The rule that let it go ahead.
    pub(crate) rule: Option<String>,
    /// For people. It quotes nothing from the action.
    pub(crate) why: String,
    /// How long an approval can be claimed.
    pub(crate) valid_for: SignedDuration,
    /// What to [`redact`] before the arguments are stored.
    pub(crate) redact: Vec<String>,
}

/// It is part of the store's format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Ask {
    /// A token's name. `None` leaves it to any approver.
    pub(crate) approver: Option<String>,
    pub(crate) backup: Option<String>,
    /// Shorter than the deadline. Both count from the request.
    pub(crate) escalate_after: SignedDuration,
    pub(crate) deadline: SignedDuration,
    pub(crate) hold_tokens: bool,
}

#[derive(Debug)]
struct Tool {
    line: usize,
    tier: Tier,
    terms: Terms,
}

#[derive(Debug)]
enum Tier {
    Automatic,
    /// Automatic if any of these holds.
    Conditional(Vec<Condition>),
    /// Conditional, but one of its conditions may have meant something else when it was applied. It
    /// asks. The others wait too, since they share one allowance of steps with that one.
    Suspended,
    Ask,
}

#[derive(Clone, Debug)]
struct Terms {
    ask: Ask,
    valid_for: SignedDuration,
    redact: Vec<String>,
}

impl Policy {
    pub(crate) fn decide(&self, facts: &Facts) -> Ruling {
        let name = &facts.action.tool;
        let Some(Tool { line, tier, terms }) = self.tools.get(name) else {
            return self.defaults.asking("the policy does not name this tool".into());
        };
        match tier {
            Tier::Automatic => terms.allowing(name, *line, "makes this tool automatic"),
            Tier::Ask => terms.asking(format!("line {line} of the policy always asks")),
            Tier::Suspended => terms.asking(format!(
                "a condition of the tool on line {line} may mean something else in this release; \
                 it asks until an admin reviews the policy and applies it again"
            )),
            Tier::Conditional(conditions) => {
                let evaluation = Evaluation::new(facts, &self.patterns);
                let mut first_failure = None;
                for condition @ Condition { line, .. } in conditions {
                    match evaluation.holds(condition) {
                        Ok(true) => return terms.allowing(name, *line, "allows it"),
                        Ok(false) => {}
                        Err(failure) => _ = first_failure.get_or_insert((line, failure)),
                    }
                }
                terms.asking(match first_failure {
                    Some((line, failure)) => format!("the condition on line {line} {failure}"),
                    None => "none of the policy's conditions for this tool holds".into(),
                })
            }
        }
    }

    pub(crate) fn failures(&self, cases: &[Case]) -> Vec<FailedCase> {
        let failure = |case: &Case| {
            let Ruling { ask, why, .. } = self.decide(&case.facts());
            let failed = FailedCase { case: case.name.clone(), expected: case.expect, why };
            (ask.is_some() != (case.expect == Expectation::Ask)).then_some(failed)
        };
        cases.iter().filter_map(failure).collect()
    }

    /// The tools that ask until the policy is applied again.
    pub(crate) fn suspended_tools(&self) -> Vec<String> {
        let suspended = self.tools.iter().filter(|(_, tool)| matches!(tool.tier, Tier::Suspended));
        suspended.map(|(name, _)| name.clone()).collect()
    }

    pub(crate) fn check_people(&self, check: impl Fn(&str) -> Result<()>) -> Result<()> {
        self.people.iter().try_for_each(|(line, name)| {
            check(name).map_err(|it| it.code.because(format!("line {line}: {it}")))
        })
    }

    /// Every rule that can let an action go ahead, as a [`Ruling`] would name it.
    fn rules(&self) -> impl Iterator<Item = String> {
        self.tools.iter().flat_map(|(name, tool)| {
            let lines = match &tool.tier {
                Tier::Automatic => vec![tool.line],
                Tier::Conditional(conditions) => conditions.iter().map(|it| it.line).collect(),
                Tier::Suspended | Tier::Ask => Vec::new(),
            };
            lines.into_iter().map(|line| rule_name(name, line))
        })
    }
}

fn rule_name(tool: &str, line: usize) -> String {
    format!("{tool}:{line}")
}

impl Terms {
    fn allowing(&self, tool: &str, line: usize, how: &str) -> Ruling {
        let why = format!("line {line} of the policy {how}");
        Ruling { ask: None, rule: Some(rule_name(tool, line)), ..self.asking(why) }
    }

    fn asking(&self, why: String) -> Ruling {
        let Self { ask, valid_for, redact } = self.clone();
        Ruling { ask: Some(ask), rule: None, why, valid_for, redact }
    }
}

impl Default for Terms {
    fn default() -> Self {
        let deadline = SignedDuration::from_hours(24);
        let ask = Ask {
            approver: None,
            backup: None,
            escalate_after: deadline / 2,
            deadline,
            hold_tokens: false,
        };
        Self { ask, valid_for: SignedDuration::from_hours(1), redact: Vec::new() }
    }
}
