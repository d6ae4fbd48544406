//! Which of an agent's actions need a person. A ruling depends on the policy and the facts alone,
//! takes a bounded time, and asks whenever it is in doubt.

mod condition;
mod evaluation;
mod file;
mod patterns;
mod re2;
mod redaction;
mod shell;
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
use model::ruling::{Ask, Handling, Language, Ruling};
use serde::Serialize;
use serde_json::Value;
use wildmatch::WildMatch;

use self::condition::Condition;
use self::evaluation::Evaluation;
use self::patterns::Patterns;
pub use self::redaction::{REDACTED, redact};

/// In the name of a rule.
const DEFAULTS: &str = "defaults";

/// By default, every tool asks.
#[derive(Debug, Default)]
pub struct Policy {
    /// For tools that it does not name.
    defaults: Tool,
    tools: BTreeMap<String, Tool>,
    /// The names in `tools` that are patterns, those that deny first, and then the most specific.
    wildcards: Vec<(WildMatch, String)>,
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

#[derive(Debug, Default)]
struct Tool {
    line: usize,
    tier: Tier,
    terms: Terms,
}

#[derive(Debug, Default, PartialEq)]
enum Tier {
    Automatic,
    /// Automatic if any of these holds.
    Conditional(Vec<Condition>),
    /// Its name or one of its conditions may have meant something else when it was applied, so it
    /// asks. Its other conditions wait too, since they share one allowance of steps with that one.
    Suspended,
    Ask,
    Deny,
    /// Of defaults that name none. It asks.
    #[default]
    Unset,
}

#[derive(Clone, Debug)]
struct Terms {
    ask: Ask,
    valid_for: SignedDuration,
    redact: Vec<String>,
    prose: Vec<String>,
    identical_calls: Option<u32>,
}

impl Policy {
    pub fn decide(&self, facts: &Facts) -> Ruling {
        let (name, Tool { line, tier, terms }) = self.section_for(&facts.action.tool);
        let name = name.unwrap_or(DEFAULTS);
        match tier {
            Tier::Unset => terms.asking("the policy does not name this tool".into()),
            Tier::Automatic => terms.allowing(name, *line, "makes this tool automatic"),
            Tier::Ask => terms.asking(format!("line {line} of the policy always asks")),
            Tier::Deny => {
                let why = format!("line {line} of the policy denies this tool");
                Ruling { handling: Handling::Deny, ..terms.asking(why) }
            }
            Tier::Suspended => terms.asking(format!(
                "the tool on line {line} may mean something else in this release; it asks until \
                 an admin reviews the policy and applies it again"
            )),
            Tier::Conditional(conditions) => {
                let evaluation = Evaluation::new(self.essence(facts), &self.patterns);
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

    /// Takes out the arguments that only describe the action. They are shown, and count for nothing.
    pub fn remove_prose(&self, tool: &str, arguments: &mut Value) {
        let prose = &self.section_for(tool).1.terms.prose;
        if let Value::Object(arguments) = arguments {
            arguments.retain(|name, _| !prose.contains(name));
        }
    }

    /// Whether both are sure to rule the same on this action, as it was stored.
    pub fn rules_like(&self, other: &Self, stored: &Facts) -> bool {
        let [one, another] = [self, other].map(|it| it.section_for(&stored.action.tool).1);
        let is_conditional = |it: &Tool| matches!(it.tier, Tier::Conditional(_));
        // A condition saw what has been redacted since, so its replay says nothing of who is asked.
        let can_be_replayed = (one.tier == another.tier && one.terms.ask == another.terms.ask)
            || !(is_conditional(one) || is_conditional(another))
            || !is_partly_hidden(stored);
        let outcome = |it: &Self| {
            let Ruling { handling, valid_for, .. } = it.decide(stored);
            (handling, valid_for, it.essence(stored))
        };
        can_be_replayed && outcome(self) == outcome(other)
    }

    pub fn failures(&self, cases: &[Case]) -> Vec<FailedCase> {
        let failure = |case: &Case| {
            let Ruling { handling, why, .. } = self.decide(&case.facts());
            let failed = FailedCase { case: case.name.clone(), expected: case.expect, why };
            (Expectation::from(&handling) != case.expect).then_some(failed)
        };
        cases.iter().filter_map(failure).collect()
    }

    /// The tools that ask until the policy is applied again.
    pub fn suspended_tools(&self) -> Vec<String> {
        let suspended = self.tools.iter().filter(|(_, tool)| tool.tier == Tier::Suspended);
        suspended.map(|(name, _)| name.clone()).collect()
    }

    pub fn check_people(&self, check: impl Fn(&str) -> Result<()>) -> Result<()> {
        self.people.iter().try_for_each(|(line, name)| {
            check(name).map_err(|it| it.code.because(format!("line {line}: {it}")))
        })
    }

    /// With its name under `[tools]`, unless it is the defaults.
    fn section_for(&self, tool: &str) -> (Option<&str>, &Tool) {
        let by_pattern = || {
            let (_, name) = self.wildcards.iter().find(|(pattern, _)| pattern.matches(tool))?;
            self.tools.get_key_value(name)
        };
        match self.tools.get_key_value(tool).or_else(by_pattern) {
            Some((name, section)) => (Some(name), section),
            None => (None, &self.defaults),
        }
    }

    fn essence(&self, facts: &Facts) -> Facts {
        let mut facts = facts.clone();
        self.remove_prose(&facts.action.tool, &mut facts.action.arguments);
        facts
    }

    /// Every rule that can let an action go ahead, as a [`Ruling`] would name it, after its section.
    fn rules(&self) -> impl Iterator<Item = (Option<&str>, String)> {
        let named = self.tools.iter().map(|(name, tool)| (Some(name.as_str()), tool));
        named.chain([(None, &self.defaults)]).flat_map(|(name, tool)| {
            let lines = match &tool.tier {
                Tier::Automatic => vec![tool.line],
                Tier::Conditional(conditions) => conditions.iter().map(|it| it.line).collect(),
                Tier::Suspended | Tier::Ask | Tier::Deny | Tier::Unset => Vec::new(),
            };
            lines.into_iter().map(move |line| (name, rule_name(name.unwrap_or(DEFAULTS), line)))
        })
    }
}

fn rule_name(tool: &str, line: usize) -> String {
    format!("{tool}:{line}")
}

fn is_partly_hidden(Facts { action, .. }: &Facts) -> bool {
    let mut values = action.environment.values().chain([&action.arguments]);
    values.any(|value| value.to_string().contains(REDACTED))
        || action.effect.as_ref().is_some_and(|effect| effect.contains(REDACTED))
}

impl Terms {
    fn allowing(&self, tool: &str, line: usize, how: &str) -> Ruling {
        let (why, rule) = (format!("line {line} of the policy {how}"), rule_name(tool, line));
        Ruling { handling: Handling::Automatic, rule: Some(rule), ..self.asking(why) }
    }

    fn asking(&self, why: String) -> Ruling {
        let Self { ask, valid_for, redact, identical_calls, prose: _ } = self.clone();
        Ruling { handling: Handling::Ask(ask), rule: None, why, valid_for, redact, identical_calls }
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
        let valid_for = SignedDuration::from_hours(1);
        Self { ask, valid_for, redact: Vec::new(), prose: Vec::new(), identical_calls: None }
    }
}
