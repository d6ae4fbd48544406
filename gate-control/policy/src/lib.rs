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
pub mod suggest;
#[cfg(test)]
pub mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::SignedDuration;
use model::api::{Case, Expectation, Facts};
use model::problem::Result;
use model::ruling::{Ask, Language, Ruling};
use serde::Serialize;

use self::condition::Condition;
use self::evaluation::Evaluation;
use self::patterns::Patterns;
pub use self::redaction::{REDACTED, redact};

/// By default, every tool asks.
#[derive(Debug, Default)]
pub struct Policy {
    /// For tools that it does not name.
    defaults: Terms,
    tools: BTreeMap<String, Tool>,
    patterns: Arc<Patterns>,
    /// The tokens that it names, with the line of each.
    people: Vec<(usize, String)>,
}

/// A case that a policy gets wrong.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct FailedCase {
    pub case: String,
    pub expected: Expectation,
    pub why: String,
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
    pub fn decide(&self, facts: &Facts) -> Ruling {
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

    pub fn failures(&self, cases: &[Case]) -> Vec<FailedCase> {
        let failure = |case: &Case| {
            let Ruling { ask, why, .. } = self.decide(&case.facts());
            let failed = FailedCase { case: case.name.clone(), expected: case.expect, why };
            (ask.is_some() != (case.expect == Expectation::Ask)).then_some(failed)
        };
        cases.iter().filter_map(failure).collect()
    }

    /// The tools that ask until the policy is applied again.
    pub fn suspended_tools(&self) -> Vec<String> {
        let suspended = self.tools.iter().filter(|(_, tool)| matches!(tool.tier, Tier::Suspended));
        suspended.map(|(name, _)| name.clone()).collect()
    }

    pub fn check_people(&self, check: impl Fn(&str) -> Result<()>) -> Result<()> {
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
