//! Tokens that are confined to one tree. Whoever set the limits on its top grant stays in charge of
//! them, so such a token can only tighten that grant.

use gate_protocol::common_models;
use model::api::{Code, Problem, Role};
use model::problem::{Result, refuse};

use super::{Change, Details, Event, Grant, GrantId, Ledger, Limits, Permission, Principal, Stage};

impl Ledger {
    /// Whether the caller may know of that grant.
    pub fn reaches(&self, principal: &Principal, grant: GrantId) -> bool {
        principal.top().is_none_or(|top| self.tree.is_within(grant, top))
    }

    pub(super) fn out_of_reach(&self, principal: &Principal, top: GrantId) -> Problem {
        let secret = if principal.agent().is_some() { "key" } else { "token" };
        let top = self.name_of(top);
        Code::Forbidden.because(format!("this {secret} reaches only {top} and the grants below it"))
    }

    /// The top of a new token's tree.
    pub(super) fn confinement(&self, admin: &Principal, role: Role, name: &str) -> Result<GrantId> {
        if !matches!(role, Role::Operator | Role::Approver | Role::Viewer) {
            refuse!(
                Invalid,
                "only an operator, an approver or a viewer can be confined to a grant"
            );
        }
        let top = self.find(admin, name)?;
        let (state, _) = self.state(top.id);
        if state.is_ended() {
            refuse!(Conflict, "{name} is {}; choose a grant that has not ended", state.as_str());
        }
        if top.delegated {
            refuse!(Invalid, "an agent delegated {name}; choose a grant that an operator made");
        }
        Ok(top.id)
    }

    pub(super) fn check_confined_may(&self, top: GrantId, permission: Permission) -> Result<()> {
        let Some(top) = self.tree.get(top).filter(|it| it.stage != Stage::Erased) else {
            refuse!(Unauthenticated, "the grant that this token was confined to is gone");
        };
        if !permission.is_open_to_confined_tokens() {
            refuse!(
                Forbidden,
                "this is about the whole fleet, and this token is confined to {}",
                top.name()
            );
        }
        Ok(())
    }

    /// Call with what a write is about to do.
    pub(super) fn check_confinement(
        &self,
        principal: &Principal,
        changes: &[Change],
    ) -> Result<()> {
        let Principal::Token { under: Some(top), .. } = *principal else { return Ok(()) };
        let outside = || self.out_of_reach(principal, top);
        let top = self.tree.get(top).ok_or_else(outside)?;
        for change in changes {
            if change.event.grant() == Some(top.id) && !only_tightens(top, change) {
                refuse!(
                    Forbidden,
                    "this token is confined to {}, so it can only stop that grant or tighten its \
                     limits; ask an operator of the whole fleet",
                    top.name()
                );
            }
            change.details().map_or(Ok(()), |details| check_labels(top, details))?;
        }
        Ok(())
    }
}

/// Reports of usage take a grant's nearest label, so another value would bill another team.
fn check_labels(top: &Grant, below: &Details) -> Result<()> {
    let differs =
        |(key, value): &(&String, &String)| below.labels.get(*key).is_some_and(|it| it != *value);
    match top.details.labels.iter().find(differs) {
        Some((key, value)) => {
            refuse!(
                Forbidden,
                "{} has the label {key}={value}, which this token cannot override",
                top.name()
            )
        }
        None => Ok(()),
    }
}

fn only_tightens(top: &Grant, change: &Change) -> bool {
    match change.event {
        Event::Paused { .. }
        | Event::Revoked { .. }
        | Event::Completed { .. }
        | Event::Rotated { .. }
        | Event::Archived { .. }
        | Event::Approval { .. } => true,
        Event::Resumed { .. } => !top.paused,
        Event::Released { .. } => !top.quarantined,
        Event::Extended { expires_at, .. } => {
            is_within(expires_at, top.expires_at, |new, old| new <= old)
        }
        Event::BudgetSet { budget, .. } => are_as_tight(top, budget, top.limits.for_budget(budget)),
        Event::LimitsSet { budget, limits, .. } => are_as_tight(top, budget, limits),
        // Policies, selectors and reports all rest on the rest of its text.
        Event::Edited { .. } => change.details().is_some_and(|new| {
            common_models(&new.models, &top.details.models) == new.models
                && *new == Details { models: new.models.clone(), ..top.details.clone() }
        }),
        _ => false,
    }
}

fn are_as_tight(top: &Grant, budget: Option<u64>, new: Limits) -> bool {
    let old = top.limits;
    is_within(budget, top.budget, |budget, before| budget <= before && new.period == old.period)
        && new.top_up.is_none_or(|it| Some(it) == old.top_up)
        && is_within(new.rate, old.rate, |new, old| {
            !new.is_faster_than(old) && new.burst <= old.burst
        })
        && is_within(new.check_in, old.check_in, |new, old| new <= old)
        && new.warning_percent() <= old.warning_percent()
}

/// `None` is no limit.
fn is_within<T>(new: Option<T>, old: Option<T>, compare: impl FnOnce(T, T) -> bool) -> bool {
    old.is_none_or(|old| new.is_some_and(|new| compare(new, old)))
}
