//! Proposes rules from what people have decided. It changes nothing itself.
//!
//! A proposed rule allows only what was approved. A wider one is offered apart: it is written from
//! some of a pattern's approvals, and replayed against the rest. Both are replayed against every
//! rejection.

mod edit;
mod exact;
mod shape;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::slice;

use jiff::{SignedDuration, Timestamp};
use model::api::{Case, Expectation, Facts};
use model::problem::Result;
use serde::Serialize;

use self::shape::{Generalization, Shape};
use super::{Policy, Tier, is_partly_hidden};

/// This many like decisions within [`WINDOW`] are a pattern.
const ALIKE: usize = 3;
const WINDOW: SignedDuration = SignedDuration::from_hours(14 * 24);
/// Of each expectation, for one pattern.
const CASES: usize = 5;

/// One past request.
#[derive(Clone, Debug)]
pub struct Past {
    pub id: String,
    pub facts: Facts,
    /// Whether a person approved it, and when they decided.
    pub decision: Option<(bool, Timestamp)>,
}

#[derive(Debug, Default, Serialize)]
pub struct Suggestions {
    /// How many decisions by people were read.
    pub decisions: usize,
    pub rules: Vec<Rule>,
    /// Rules that would allow more than was approved. They are not in `policy`.
    pub wider: Vec<WiderRule>,
    /// Patterns that get no rule.
    pub unsettled: Vec<Unsettled>,
    /// Rules in force that allow none of the past requests, as `TOOL:LINE`.
    pub unused: Vec<String>,
    /// The policy with every rule added, and the change as a unified diff.
    pub policy: String,
    pub diff: String,
    pub cases: Vec<Case>,
}

#[derive(Debug, Serialize)]
pub struct Rule {
    pub tool: String,
    pub when: String,
    /// The pattern's approvals that it lists.
    pub learned_from: usize,
    /// Past approvals that would have needed nobody.
    pub interruptions_saved: usize,
}

#[derive(Debug, Serialize)]
pub struct WiderRule {
    pub tool: String,
    pub when: String,
    /// What it allows that nobody approved.
    pub also_admits: Vec<String>,
    /// Approvals that it was written from.
    pub learned_from: usize,
    /// Approvals that were kept from it, and how many of those it allows.
    pub held_out: usize,
    pub held_out_allowed: usize,
}

#[derive(Debug, Serialize)]
pub struct Unsettled {
    pub tool: String,
    pub because: Obstacle,
    /// Ids of approvals.
    pub approved: Vec<String>,
    pub rejected: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Obstacle {
    /// People have both approved and rejected such actions.
    Mixed,
    AlwaysRejected,
    /// The rule would fail a case of the regression set.
    Regression,
    /// Nobody saw all that they approved.
    Redacted,
    /// The rule would be past a limit of the policy.
    TooLarge,
    /// Fewer than three such actions were decided in the last two weeks.
    TooFew,
    /// The policy denies the tool by now.
    Denied,
}

pub fn suggest(
    policy_text: &str,
    history: &[Past],
    accepted: &[Case],
    now: Timestamp,
) -> Result<Suggestions> {
    let in_force = Policy::parse(policy_text)?;
    let essence = |it: &Past| Past { facts: in_force.essence(&it.facts), ..it.clone() };
    let history = &Vec::from_iter(history.iter().map(essence));
    let mut decided = Vec::from_iter(history.iter().filter(|it| it.decision.is_some()));
    decided.sort_by_key(|it| it.decision.map(|(_, at)| at));
    let study = Study { in_force: &in_force, decided: &decided, accepted };
    let mut found = Suggestions {
        decisions: decided.len(),
        unused: unused_rules(&in_force, history),
        policy: policy_text.to_owned(),
        ..Suggestions::default()
    };

    let mut groups = BTreeMap::<Shape, Vec<&Past>>::new();
    for past in &decided {
        if past.was(false) || !allows(&in_force, &past.facts) {
            groups.entry(Shape::of(&past.facts)).or_default().push(past);
        }
    }
    for (shape, group) in &groups {
        let is_old = |it: &&Past| it.decision.is_some_and(|(_, at)| at < now - WINDOW);
        match &group[group.partition_point(is_old)..] {
            recent if recent.len() >= ALIKE => study.weigh(shape, recent, &mut found),
            _ => {
                let (approved, rejected): (Vec<&Past>, Vec<&Past>) =
                    group.iter().partition(|it| it.was(true));
                found.unsettled.push(Unsettled::new(shape, Obstacle::TooFew, &approved, &rejected));
            }
        }
    }

    let proposed = Policy::parse(&found.policy)?;
    let failing =
        BTreeSet::from_iter(proposed.failures(&found.cases).into_iter().map(|it| it.case));
    let mut names = BTreeSet::from_iter(accepted.iter().map(|case| case.name.clone()));
    found.cases.retain(|case| !failing.contains(&case.name) && names.insert(case.name.clone()));
    let diff = similar::TextDiff::from_lines(policy_text, &found.policy);
    found.diff = diff.unified_diff().header("a/policy.toml", "b/policy.toml").to_string();
    Ok(found)
}

struct Study<'a> {
    in_force: &'a Policy,
    /// The oldest first, however long ago.
    decided: &'a [&'a Past],
    accepted: &'a [Case],
}

impl Study<'_> {
    fn weigh(&self, shape: &Shape, group: &[&Past], found: &mut Suggestions) {
        let (approved, mut rejected): (Vec<&Past>, Vec<&Past>) =
            group.iter().partition(|it| it.was(true));
        let outcome = match approved.len() {
            _ if self.in_force.section_for(&shape.tool).1.tier == Tier::Deny => {
                Err(Obstacle::Denied)
            }
            0 => Err(Obstacle::AlwaysRejected),
            1..ALIKE => Err(Obstacle::Mixed),
            _ => self.propose(shape, &approved, &mut rejected, found),
        };
        found
            .cases
            .extend(cases(&rejected, Expectation::Ask).filter(|_| outcome != Err(Obstacle::Mixed)));
        if let Err(because) = outcome {
            found.unsettled.push(Unsettled::new(shape, because, &approved, &rejected));
        }
    }

    /// Adds rules to `found`. If rejections contradict the pattern, they are left in `rejected`.
    fn propose<'a>(
        &'a self,
        shape: &Shape,
        approved: &[&Past],
        rejected: &mut Vec<&'a Past>,
        found: &mut Suggestions,
    ) -> Result<(), Obstacle> {
        let facts = Vec::from_iter(approved.iter().map(|it| &it.facts));
        if facts.iter().any(|it| is_partly_hidden(it)) {
            return Err(Obstacle::Redacted);
        }
        let alone = |rules: &[String]| policy_of(&shape.tool, rules).ok_or(Obstacle::TooLarge);
        let conditions = exact::conditions(&facts);
        let (exact, for_anyone) =
            (alone(&conditions)?, alone(&exact::conditions_for_anyone(&facts))?);
        let pattern = policy_of(&shape.tool, &[shape.generalize(&facts).condition]);

        // Another owner's rejection counts, and so does one whose hidden fields might have matched.
        let contradicts = |it: &&Past| {
            let is_alike = |policy| allows(policy, &it.facts);
            it.was(false)
                && (pattern.iter().chain([&for_anyone]).any(is_alike)
                    || shape.could_hide_in(&it.facts))
        };
        let against = Vec::from_iter(self.decided.iter().copied().filter(contradicts));
        if !against.is_empty() {
            *rejected = against;
            return Err(Obstacle::Mixed);
        }
        if self.breaks_a_case(&exact) {
            return Err(Obstacle::Regression);
        }
        (found.policy, _) =
            edit::add_rules(&found.policy, &shape.tool, &conditions).ok_or(Obstacle::TooLarge)?;

        for when in conditions {
            let rule = alone(slice::from_ref(&when))?;
            let saves = |it: &&&Past| allows(&rule, &it.facts) && !allows(self.in_force, &it.facts);
            found.rules.push(Rule {
                tool: shape.tool.clone(),
                when,
                learned_from: approved.iter().filter(saves).count(),
                interruptions_saved: self.decided.iter().filter(saves).count(),
            });
        }
        found.cases.extend(cases(approved, Expectation::Automatic));
        found.wider.extend(self.widen(shape, approved));
        Ok(())
    }

    /// `None` if the approvals do not vary, or it would allow what must ask.
    fn widen(&self, shape: &Shape, approved: &[&Past]) -> Option<WiderRule> {
        let (learned, held_out) = split(approved);
        let facts = Vec::from_iter(learned.iter().map(|it| &it.facts));
        let Generalization { condition, admits: mut also_admits } = shape.generalize(&facts);
        let varies = |of: fn(&Facts, &Facts) -> bool| facts.windows(2).any(|it| of(it[0], it[1]));
        if also_admits.is_empty() && !varies(|a, b| a.action.environment != b.action.environment) {
            return None;
        }
        also_admits.push(
            "any of its owners on any of its hosts, whatever else the environment holds".into(),
        );
        let when = format!("{} && {condition}", shape::askers(&facts));
        let rule = policy_of(&shape.tool, slice::from_ref(&when))?;
        let allows_a_rejection =
            self.decided.iter().any(|it| it.was(false) && allows(&rule, &it.facts));
        (!allows_a_rejection && !self.breaks_a_case(&rule)).then(|| WiderRule {
            tool: shape.tool.clone(),
            when,
            also_admits,
            learned_from: learned.len(),
            held_out: held_out.len(),
            held_out_allowed: held_out.iter().filter(|it| allows(&rule, &it.facts)).count(),
        })
    }

    fn breaks_a_case(&self, rules: &Policy) -> bool {
        self.accepted
            .iter()
            .any(|it| it.expect != Expectation::Automatic && allows(rules, &it.facts()))
    }
}

impl Unsettled {
    fn new(shape: &Shape, because: Obstacle, approved: &[&Past], rejected: &[&Past]) -> Self {
        let [approved, rejected] =
            [approved, rejected].map(|pasts| pasts.iter().map(|it| it.id.clone()).collect());
        Self { tool: shape.tool.clone(), because, approved, rejected }
    }
}

impl Past {
    fn was(&self, approved: bool) -> bool {
        self.decision.is_some_and(|(decided, _)| decided == approved)
    }
}

/// Holds out every fourth, which leaves a whole pattern to learn from.
fn split<'a>(approved: &[&'a Past]) -> (Vec<&'a Past>, Vec<&'a Past>) {
    let (mut learned, mut held_out) = (Vec::new(), Vec::new());
    for chunk in approved.chunks(ALIKE + 1) {
        let (first, rest) = chunk.split_at(chunk.len().min(ALIKE));
        learned.extend(first);
        held_out.extend(rest);
    }
    (learned, held_out)
}

/// The newest few.
fn cases(pasts: &[&Past], expect: Expectation) -> impl Iterator<Item = Case> {
    pasts.iter().rev().take(CASES).map(move |past| {
        let Facts { action, grant } = past.facts.clone();
        Case { name: format!("approval-{}", past.id), expect, action, grant }
    })
}

/// Those rules alone, or `None` if they are past a limit.
fn policy_of(tool: &str, rules: &[String]) -> Option<Policy> {
    edit::add_rules("", tool, rules).map(|(_, policy)| policy)
}

fn allows(policy: &Policy, facts: &Facts) -> bool {
    policy.decide(facts).is_automatic()
}

fn unused_rules(policy: &Policy, history: &[Past]) -> Vec<String> {
    let fired = BTreeSet::from_iter(history.iter().filter_map(|it| policy.decide(&it.facts).rule));
    // A replay cannot tell what a rule made of the fields that have been redacted since.
    let hidden = history.iter().filter(|it| is_partly_hidden(&it.facts));
    let unknown = BTreeSet::from_iter(hidden.map(|it| policy.section_for(&it.facts.action.tool).0));
    // With no requests, no rule has had its chance.
    let rules =
        policy.rules().filter(|(section, _)| !history.is_empty() && !unknown.contains(section));
    rules.map(|(_, rule)| rule).filter(|rule| !fired.contains(rule)).collect()
}
