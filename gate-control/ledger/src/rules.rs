//! The policy's latest versions, and the regression set that a new version must pass.

use std::collections::BTreeMap;

use jiff::Timestamp;
use model::api::Case;
use model::limits;
use model::problem::{Result, refuse};
use model::ruling::Language;

use super::{Actor, ApprovalId, Change, Event, Header, Ledger, RowKey};

const KEPT_VERSIONS: usize = 20;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Rules {
    pub(super) versions: BTreeMap<u64, PolicyVersion>,
    pub(super) cases: BTreeMap<String, Case>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PolicyVersion {
    pub version: u64,
    pub text: String,
    pub language: Language,
    pub at: Timestamp,
    pub by: Actor,
}

/// A change that was checked against the rules as they stood at `checked_at`.
#[derive(Clone, Debug, Default)]
pub struct RulesChange {
    pub policy: Option<String>,
    /// Whether the text would have suspended tools, had it been applied in the first language.
    pub has_changed_meaning: bool,
    /// The open approvals on which the new policy rules as the old one did.
    pub spared: Vec<ApprovalId>,
    pub add: Vec<Case>,
    pub remove: Vec<String>,
    pub if_version: Option<u64>,
    pub reason: Option<String>,
    pub checked_at: Option<u64>,
}

impl Rules {
    /// 0 until a policy is applied. Every tool then asks.
    pub fn version(&self) -> u64 {
        self.current().map_or(0, |policy| policy.version)
    }

    pub fn current(&self) -> Option<&PolicyVersion> {
        self.versions.values().next_back()
    }

    pub fn at(&self, version: u64) -> Option<&PolicyVersion> {
        self.versions.get(&version)
    }

    pub fn cases(&self) -> impl Iterator<Item = &Case> {
        self.cases.values()
    }
}

impl Ledger {
    /// The same text is no new version, so that applying a file again voids nothing, unless it now
    /// means something else.
    pub(super) fn change_rules(&self, change: &RulesChange) -> Result<Vec<Change>> {
        let RulesChange {
            policy, has_changed_meaning, add, remove, if_version, checked_at, ..
        } = change;
        let version = self.rules.version();
        if let Some(expected) = if_version.filter(|expected| *expected != version) {
            refuse!(VersionMismatch, "the policy is at version {version}, not {expected}");
        }
        if checked_at.is_some_and(|revision| revision < self.meta.rules_changed_at) {
            refuse!(VersionMismatch, "the policy or its cases have just changed; try again");
        }
        if let Some(name) = remove.iter().find(|name| !self.rules.cases.contains_key(*name)) {
            refuse!(NotFound, "no case is named {name:?}; `haltgate policy cases list` shows them");
        }
        let mut cases = BTreeMap::from_iter(self.rules.cases().map(|case| (&case.name, case)));
        remove.iter().for_each(|name| _ = cases.remove(name));
        let mut events =
            Vec::from_iter(remove.iter().cloned().map(|case| Event::CaseRemoved { case }));
        for case in add {
            match cases.insert(&case.name, case) {
                None => events.push(Event::CaseAdded { case: Box::new(case.clone()) }),
                Some(same) if same == case => {}
                Some(_) => refuse!(
                    Conflict,
                    "another case is named {:?}; rename this one, or remove that",
                    case.name
                ),
            }
        }
        limits::CASES.check("the number of cases", cases.len())?;
        let bytes = cases.values().map(|case| serde_json::to_vec(case).map_or(0, |it| it.len()));
        limits::CASE_BYTES.check("the regression set", bytes.sum::<usize>())?;

        let is_new = |text: &&String| {
            self.rules.current().is_none_or(|it| {
                it.text != **text || (*has_changed_meaning && it.language != Language::CURRENT)
            })
        };
        if let Some(text) = policy.as_ref().filter(is_new) {
            let (text, language, spared) = (text.clone(), Language::CURRENT, change.spared.clone());
            events.push(Event::PolicyApplied { version: version + 1, text, language, spared });
        }
        Ok(events.into_iter().map(Change::from).collect())
    }

    pub(super) fn apply_policy(
        &mut self,
        header: &Header,
        version: u64,
        text: &str,
        language: Language,
    ) {
        let (text, at, by) = (text.to_owned(), header.at, header.actor.clone());
        self.will_change(RowKey::Policy(version));
        self.rules.versions.insert(version, PolicyVersion { version, text, language, at, by });
        if self.rules.versions.len() > KEPT_VERSIONS
            && let Some(&oldest) = self.rules.versions.keys().next()
        {
            self.will_change(RowKey::Policy(oldest));
            self.rules.versions.remove(&oldest);
        }
        self.meta.rules_changed_at = header.revision;
    }

    pub(super) fn set_case(&mut self, revision: u64, name: &str, case: Option<&Case>) {
        self.will_change(RowKey::Case(name.to_owned()));
        match case {
            Some(case) => self.rules.cases.insert(name.to_owned(), case.clone()),
            None => self.rules.cases.remove(name),
        };
        self.meta.rules_changed_at = revision;
    }
}
