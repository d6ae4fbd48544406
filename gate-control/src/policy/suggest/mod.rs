//! Proposes rules from what people have decided. It changes nothing itself.
//!
//! A rule is written from some of a pattern's approvals, and then replayed against the rest and
//! against every rejection.

mod edit;
mod shape;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};
use serde::Serialize;

use self::shape::Shape;
use super::Policy;
use crate::api::types::{Case, Expectation, Facts};
use crate::problem::Result;

/// This many like decisions within [`WINDOW`] are a pattern.
const ALIKE: usize = 3;
const WINDOW: SignedDuration = SignedDuration::from_hours(14 * 24);
/// Of each expectation, for one pattern.
const CASES: usize = 5;

/// One past request.
#[derive(Clone, Debug)]
pub(crate) struct Past {
    pub(crate) id: String,
    pub(crate) facts: Facts,
    /// Whether a person approved it, and when they decided.
    pub(crate) decision: Option<(bool, Timestamp)>,
}

#[derive(Debug, Default, Serialize)]
pub(crate) struct Suggestions {
    /// How many decisions by people were read.
    pub(crate) decisions: usize,
    pub(crate) rules: Vec<Rule>,
    /// Patterns that get no rule.
    pub(crate) unsettled: Vec<Unsettled>,
    /// Rules in force that allow none of the past requests, as `TOOL:LINE`.
    pub(crate) unused: Vec<String>,
    /// The policy with every rule added, and the change as a unified diff.
    pub(crate) policy: String,
    pub(crate) diff: String,
    pub(crate) cases: Vec<Case>,
}

#[derive(Debug, Serialize)]
pub(crate) struct Rule {
    pub(crate) tool: String,
    pub(crate) when: String,
    /// Approvals that it was written from.
    pub(crate) learned_from: usize,
    /// Approvals that were kept from it, and how many of those it allows.
    pub(crate) held_out: usize,
    pub(crate) held_out_allowed: usize,
    /// Past approvals that would have needed nobody.
    pub(crate) interruptions_saved: usize,
}

#[derive(Debug, Serialize)]
pub(crate) struct Unsettled {
    pub(crate) tool: String,
    pub(crate) because: Obstacle,
    /// Ids of approvals.
    pub(crate) approved: Vec<String>,
    pub(crate) rejected: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Obstacle {
    /// People have both approved and rejected such actions.
    Mixed,
    AlwaysRejected,
    /// The rule would fail a case of the regression set.
    Regression,
    /// Nobody saw all that they approved.
    Redacted,
    /// The rule would be past a limit of the policy.
    TooLarge,
}

pub(crate) fn suggest(
    policy_text: &str,
    history: &[Past],
    accepted: &[Case],
    now: Timestamp,
) -> Result<Suggestions> {
    let in_force = Policy::parse(policy_text)?;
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
    for past in decided.iter().filter(|it| it.decision.is_some_and(|(_, at)| at >= now - WINDOW)) {
        if past.was(false) || !allows(&in_force, &past.facts) {
            groups.entry(Shape::of(&past.facts)).or_default().push(past);
        }
    }
    for (shape, group) in groups.iter().filter(|(_, group)| group.len() >= ALIKE) {
        study.weigh(shape, group, &mut found);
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
            0 => Err(Obstacle::AlwaysRejected),
            1..ALIKE => Err(Obstacle::Mixed),
            _ => self.propose(shape, &approved, &mut rejected, found),
        };
        found
            .cases
            .extend(cases(&rejected, Expectation::Ask).filter(|_| outcome != Err(Obstacle::Mixed)));
        if let Err(because) = outcome {
            let ids = |pasts: &[&Past]| Vec::from_iter(pasts.iter().map(|it| it.id.clone()));
            let (approved, rejected) = (ids(&approved), ids(&rejected));
            found.unsettled.push(Unsettled {
                tool: shape.tool.clone(),
                because,
                approved,
                rejected,
            });
        }
    }

    /// Adds a rule to `found`. If rejections contradict it, they are left in `rejected`.
    fn propose<'a>(
        &'a self,
        shape: &Shape,
        approved: &[&Past],
        rejected: &mut Vec<&'a Past>,
        found: &mut Suggestions,
    ) -> Result<(), Obstacle> {
        let (learned, held_out) = split(approved);
        let facts = Vec::from_iter(learned.iter().map(|it| &it.facts));
        let for_anyone = shape.condition(&facts).ok_or(Obstacle::Redacted)?;
        let when = format!("{} && {for_anyone}", shape::askers(&facts));
        let alone = |when: &str| edit::add_rule("", &shape.tool, when).ok_or(Obstacle::TooLarge);
        let ((_, wide), (_, rule)) = (alone(&for_anyone)?, alone(&when)?);

        // Another owner's rejection counts, and so does one whose hidden fields might have matched.
        let contradicts = |it: &&Past| {
            it.was(false) && (allows(&wide, &it.facts) || shape.could_hide_in(&it.facts))
        };
        let against = Vec::from_iter(self.decided.iter().copied().filter(contradicts));
        if !against.is_empty() {
            *rejected = against;
            return Err(Obstacle::Mixed);
        }
        let is_broken = |it: &Case| it.expect == Expectation::Ask && allows(&rule, &it.facts());
        if self.accepted.iter().any(is_broken) {
            return Err(Obstacle::Regression);
        }
        (found.policy, _) =
            edit::add_rule(&found.policy, &shape.tool, &when).ok_or(Obstacle::TooLarge)?;

        let saves = |it: &&&Past| allows(&rule, &it.facts) && !allows(self.in_force, &it.facts);
        found.cases.extend(cases(&learned, Expectation::Automatic));
        found.rules.push(Rule {
            tool: shape.tool.clone(),
            when,
            learned_from: learned.len(),
            held_out: held_out.len(),
            held_out_allowed: held_out.iter().filter(saves).count(),
            interruptions_saved: self.decided.iter().filter(saves).count(),
        });
        Ok(())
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

fn allows(policy: &Policy, facts: &Facts) -> bool {
    policy.decide(facts).ask.is_none()
}

fn unused_rules(policy: &Policy, history: &[Past]) -> Vec<String> {
    let fired = BTreeSet::from_iter(history.iter().filter_map(|it| policy.decide(&it.facts).rule));
    // With no requests, no rule has had its chance.
    policy.rules().filter(|rule| !history.is_empty() && !fired.contains(rule)).collect()
}
