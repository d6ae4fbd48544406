//! Decides what an action does to one grant.

use jiff::Timestamp;
use model::api::{Action, ActionRequest, Code};
use model::problem::{Result, refuse};
use model::text;

use super::create::{deadline, review};
use super::{Change, Details, Digest, Event, Grant, Ledger, Review, Stage, Text};

/// Refuses a field that the action would otherwise ignore.
pub(super) fn check_fields(request: &ActionRequest, action: Action) -> Result<()> {
    let fields = [
        ("keep_children", request.keep_children, action == Action::Rotate),
        ("keep_permits", request.keep_permits, action == Action::Rotate),
        ("expires", request.expires.is_some(), action == Action::Extend),
        ("review", request.review.is_some(), action == Action::Renew),
        ("tokens", request.tokens.is_some(), matches!(action, Action::TopUp | Action::SetBudget)),
        ("unlimited", request.unlimited, matches!(action, Action::SetBudget | Action::Edit)),
        ("budget", request.budget.is_some(), action == Action::Edit),
        ("per", request.per.is_some(), action == Action::Edit),
        ("warn_at", request.warn_at.is_some(), action == Action::Edit),
        ("rate", request.rate.is_some(), action == Action::Edit),
        ("burst", request.burst.is_some(), action == Action::Edit),
        ("check_in", request.check_in.is_some(), action == Action::Edit),
        ("models", request.models.is_some(), action == Action::Edit),
        ("labels", !request.labels.is_empty(), action == Action::Edit),
        ("purpose", request.purpose.is_some(), action == Action::Edit),
        // The fleet's switch takes it out first.
        ("model", request.model.is_some(), false),
        ("owner", request.owner.is_some(), action == Action::Transfer),
        ("tree", request.tree, action == Action::Release),
        // A preview never comes this far.
        ("dry_run", request.dry_run, false),
    ];
    match fields.iter().find(|(_, given, taken)| *given && !taken) {
        Some((field, ..)) => {
            refuse!(Invalid, "{} takes no `{field}`; leave it out", action.as_str())
        }
        None => Ok(()),
    }
}

pub(super) fn check_version(request: &ActionRequest, what: &str, version: u64) -> Result<()> {
    match request.if_version {
        Some(expected) if expected != version => refuse!(
            VersionMismatch,
            "{what} is at version {version}, not {expected}; `haltgate audit` shows what has changed since"
        ),
        _ => Ok(()),
    }
}

/// Whether it makes sense for a grant that can never run again. A stop always does.
fn suits_ended(action: Action) -> bool {
    use Action::{Archive, Complete, Erase, Pause, Revoke, Transfer};
    matches!(action, Pause | Revoke | Complete | Transfer | Archive | Erase)
}

impl Ledger {
    /// The first change is always to `target` itself.
    pub(super) fn change(
        &self,
        target: &Grant,
        action: Action,
        request: &ActionRequest,
        fresh_digest: Digest,
        now: Timestamp,
    ) -> Result<Vec<Change>> {
        let (grant, name, (state, _)) = (target.id, target.name(), self.state(target.id));
        check_fields(request, action)?;
        check_version(request, &name, target.version)?;
        if state.is_ended() && !suits_ended(action) {
            refuse!(Conflict, "{name} is {}, which is final; create a new grant", state.as_str());
        }
        let needs =
            |field: &str| Code::Invalid.because(format!("{} needs `{field}`", action.as_str()));
        let event = match action {
            Action::Pause => Event::Paused { grant },
            Action::Resume => Event::Resumed { grant },
            Action::Revoke => Event::Revoked { grant },
            Action::Complete => Event::Completed { grant },
            Action::Extend => {
                let text = request.expires.as_deref().ok_or_else(|| needs("expires"))?;
                let expires_at = deadline(now, "expires", Some(text))?;
                self.check_expiry(target.parent, expires_at)?;
                Event::Extended { grant, expires_at }
            }
            Action::Renew => Event::Renewed { grant, review: renewal(target, request, now)? },
            Action::TopUp => {
                self.top_up(target, request.tokens.ok_or_else(|| needs("tokens"))?, now)?
            }
            Action::Edit => return self.edit(target, request),
            Action::SetBudget if request.tokens.is_some() == request.unlimited => {
                refuse!(Invalid, "set-budget needs either `tokens` or `unlimited`")
            }
            Action::SetBudget => {
                self.check_budget(target.parent, request.tokens, target.limits.period)?;
                Event::BudgetSet { grant, budget: request.tokens }
            }
            Action::Rotate => return Ok(self.rotate(target, request, fresh_digest)),
            Action::Transfer => {
                return self
                    .transfer(target, request.owner.as_deref().ok_or_else(|| needs("owner"))?);
            }
            Action::Release => {
                let below =
                    self.tree.subtree(grant).skip(1).filter(|it| request.tree && it.quarantined);
                let released = [target].into_iter().chain(below);
                return Ok(released.map(|it| Event::Released { grant: it.id }.into()).collect());
            }
            Action::Archive | Action::Erase => return self.retirement(target, action),
        };
        Ok(vec![event.into()])
    }

    fn rotate(&self, target: &Grant, request: &ActionRequest, digest: Digest) -> Vec<Change> {
        let rotated =
            Event::Rotated { grant: target.id, digest, keep_permits: request.keep_permits };
        let delegated = (self.tree.children(target.id))
            .filter(|child| !request.keep_children && child.delegated && child.ending.is_none())
            .map(|child| Event::Revoked { grant: child.id });
        [rotated].into_iter().chain(delegated).map(Change::from).collect()
    }

    /// Sub-agents with the same owner go along, or that owner's leaving would still stop them.
    fn transfer(&self, target: &Grant, owner: &str) -> Result<Vec<Change>> {
        if target.stage == Stage::Erased {
            refuse!(Conflict, "{} is erased, so it has no owner", target.name());
        }
        if self.loaded.iter().any(|it| it.grant.id == target.id) {
            refuse!(Conflict, "{} has ended and left memory, so its owner is final", target.name());
        }
        if self.is_being_transferred(target.id) {
            refuse!(Busy, "a transfer in this tree is under way; try again when it has finished");
        }
        let details = Details { owner: text::field("the owner", owner)?, ..Details::default() };
        let moved = self
            .tree
            .subtree(target.id)
            .filter(|it| text::same_owner(&it.details.owner, &target.details.owner));
        let change = |it: &Grant| Change {
            event: Event::Transferred { grant: it.id },
            text: Some(Text::Grant(details.clone())),
        };
        Ok(moved.map(change).collect())
    }

    /// Covers the subtree, since a child's name holds its parent's, and gates keep no orphans.
    fn retirement(&self, target: &Grant, action: Action) -> Result<Vec<Change>> {
        let (state, _) = self.state(target.id);
        if !state.is_ended() {
            refuse!(
                Conflict,
                "{} is {}; revoke or complete it first",
                target.name(),
                state.as_str()
            );
        }
        if self.tree.staged().len() > 0 {
            refuse!(Conflict, "an import is under way; try again when it has finished");
        }
        let event = |it: &Grant| match (action, it.stage) {
            (Action::Erase, Stage::Erased) if it.id != target.id => None,
            (Action::Erase, _) => Some(Event::Erased { grant: it.id }),
            (_, Stage::Current) => Some(Event::Archived { grant: it.id }),
            _ => None,
        };
        match Vec::from_iter(self.tree.subtree(target.id).filter_map(event).map(Change::from)) {
            changes if changes.is_empty() => {
                refuse!(Conflict, "{} is already {}", target.name(), state.as_str())
            }
            changes => Ok(changes),
        }
    }
}

fn renewal(target: &Grant, request: &ActionRequest, now: Timestamp) -> Result<Option<Review>> {
    match (request.review.as_deref(), target.review) {
        (Some(text), _) => review(now, Some(text)),
        (None, Some(Review { every, .. })) => {
            Ok(Some(Review { at: now.checked_add(every).unwrap_or(Timestamp::MAX), every }))
        }
        (None, None) => {
            refuse!(
                Invalid,
                "{} has no review date; give one with `review` (`--review`)",
                target.name()
            )
        }
    }
}
