//! One action on every grant of an owner, or with some labels.

use model::api::{Action, Labels};
use model::problem::{Result, refuse};
use model::text;

use super::{Event, Grant, Ledger, Principal};

/// Matches the grants that have this owner and all of these labels.
#[derive(Clone, Debug, Default)]
pub struct Selector {
    owner: Option<String>,
    labels: Labels,
}

impl Selector {
    pub fn new(owner: Option<&str>, labels: &Labels) -> Result<Self> {
        let owner = owner.map(|owner| text::field("the owner", owner)).transpose()?;
        Ok(Self { owner, labels: text::labels(labels)? })
    }

    pub fn matches(&self, grant: &Grant) -> bool {
        self.owner.as_ref().is_none_or(|owner| text::same_owner(owner, &grant.details.owner))
            && self.labels.iter().all(|(key, value)| grant.details.labels.get(key) == Some(value))
    }

    pub(super) fn describe(&self) -> String {
        let owner = self.owner.iter().map(|owner| format!("owner {owner}"));
        let labels = self.labels.iter().map(|(key, value)| format!("label {key}={value}"));
        Vec::from_iter(owner.chain(labels)).join(", ")
    }
}

impl Ledger {
    /// The events of an action by selector.
    pub(super) fn select(
        &self,
        principal: &Principal,
        action: Action,
        selector: &Selector,
    ) -> Result<Vec<Event>> {
        if selector.owner.is_none() && selector.labels.is_empty() {
            refuse!(
                Invalid,
                "a selector needs an owner or a label; `pause --all` stops the whole fleet"
            );
        }
        // An accepted import's grants count, or they would go live just after the stop.
        let exists = |it: &Grant| it.is_current() || (it.is_staged() && self.meta.import_accepted);
        let matching = self.tree.iter().filter(|it| exists(it) && selector.matches(it));
        let matching = matching.filter(|it| self.reaches(principal, it.id));
        let running = |it: &Grant| !self.state(it.id).0.is_ended();
        // A stop covers what has already stopped, so that repeating it waits for the gates again.
        let event = |it: &Grant| match action {
            Action::Revoke => Some(Event::Revoked { grant: it.id }),
            Action::Pause => Some(Event::Paused { grant: it.id }),
            Action::Resume if running(it) => Some(Event::Resumed { grant: it.id }),
            Action::Release if running(it) => Some(Event::Released { grant: it.id }),
            _ => None,
        };
        Ok(matching.filter_map(event).collect())
    }

    pub(super) fn check_unchanged(&self, events: &[Event], revision: u64) -> Result<()> {
        if revision > self.meta.revision {
            refuse!(
                VersionMismatch,
                "there is no version {revision} yet; a dry run shows the current one"
            );
        }
        let mut grants = events.iter().filter_map(|event| self.tree.get(event.grant()?));
        match grants.find(|grant| grant.changed_at > revision) {
            Some(changed) => refuse!(
                VersionMismatch,
                "{} has changed since version {revision}; see how, then decide again",
                changed.name()
            ),
            None => Ok(()),
        }
    }
}
