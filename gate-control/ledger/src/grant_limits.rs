//! A grant's limits beside its budget, and the rules for setting them.

use std::collections::BTreeSet;
use std::time::Duration;

use jiff::Timestamp;
use model::api::{Action, ActionRequest, NewGrant};
use model::limits::BUDGET_TOKENS;
use model::problem::{Result, refuse};
use model::spending::{self, Period, Rate};

use super::{Change, Command, Event, Grant, GrantId, Ledger};

const USUAL_WARNING_PERCENT: u8 = 80;

/// Each binds the grant and all below it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Limits {
    pub rate: Option<Rate>,
    /// Without one, the budget is for the grant's whole life.
    pub period: Option<Period>,
    pub top_up: Option<TopUp>,
    pub check_in: Option<Duration>,
    pub warn_at: Option<u8>,
}

/// Tokens on top of a budget, for one period only.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TopUp {
    pub tokens: u64,
    /// That period's end.
    pub until: Timestamp,
}

/// What a request says of them. What it leaves out stays as it is.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct LimitFields<'a> {
    rate: Option<&'a str>,
    burst: Option<u64>,
    per: Option<&'a str>,
    check_in: Option<&'a str>,
    warn_at: Option<u8>,
}

impl Limits {
    pub fn is_none(&self) -> bool {
        *self == Self::default()
    }

    pub fn warning_percent(&self) -> u8 {
        self.warn_at.unwrap_or(USUAL_WARNING_PERCENT)
    }

    /// What is left of them under a new budget.
    pub(super) fn for_budget(self, budget: Option<u64>) -> Self {
        let (period, warn_at) = (budget.and(self.period), budget.and(self.warn_at));
        Self { period, warn_at, top_up: None, ..self }
    }
}

impl<'a> From<&'a NewGrant> for LimitFields<'a> {
    fn from(it: &'a NewGrant) -> Self {
        let [rate, per, check_in] = [&it.rate, &it.per, &it.check_in].map(Option::as_deref);
        Self { rate, burst: it.burst, per, check_in, warn_at: it.warn_at }
    }
}

impl<'a> From<&'a ActionRequest> for LimitFields<'a> {
    fn from(it: &'a ActionRequest) -> Self {
        let [rate, per, check_in] = [&it.rate, &it.per, &it.check_in].map(Option::as_deref);
        Self { rate, burst: it.burst, per, check_in, warn_at: it.warn_at }
    }
}

impl Ledger {
    /// The grants whose limits that command would change.
    pub fn limits_edited_by(&self, command: &Command) -> BTreeSet<GrantId> {
        let grant = |change: &Change| match change.event {
            Event::LimitsSet { grant, .. } => Some(grant),
            _ => None,
        };
        match command {
            Command::Act {
                action: Action::Edit | Action::SetBudget | Action::TopUp,
                name,
                request,
            } => {
                let names_a_limit = request.budget.or(request.tokens).is_some()
                    || request.unlimited
                    || LimitFields::from(request) != LimitFields::default();
                self.tree.find(name).filter(|_| names_a_limit).map(|it| it.id).into_iter().collect()
            }
            Command::Apply(edits) => edits.changes.iter().filter_map(grant).collect(),
            _ => BTreeSet::new(),
        }
    }

    /// `None` if the request names no limit.
    pub(super) fn edit_limits(
        &self,
        target: &Grant,
        request: &ActionRequest,
    ) -> Result<Option<Event>> {
        let fields = LimitFields::from(request);
        let (budget, before) = match (request.budget, request.unlimited) {
            (Some(_), true) => refuse!(Invalid, "give either `budget` or `unlimited`, not both"),
            (None, false) if fields == LimitFields::default() => return Ok(None),
            (None, false) => (target.budget, target.limits),
            (budget, _) => (budget, target.limits.for_budget(budget)),
        };
        let limits = self.limits_after(target.parent, budget, before, fields)?;
        if request.budget.is_some() || fields.per.is_some() {
            self.check_budget(target.parent, budget, limits.period)?;
        }
        Ok(Some(Event::LimitsSet { grant: target.id, budget, limits }))
    }

    /// A budget with a period gets them for the current period only.
    pub(super) fn top_up(&self, target: &Grant, tokens: u64, now: Timestamp) -> Result<Event> {
        let (grant, name) = (target.id, target.name());
        let Some((budget, balance)) = target.budget.zip(self.balance(target, now)) else {
            refuse!(
                Conflict,
                "{name} has no budget to add to; give it one with `grant set-budget`"
            );
        };
        let total = balance.total.saturating_add(tokens);
        BUDGET_TOKENS.check("the budget", total)?;
        let Some(until) = balance.resets_at else {
            self.check_budget(target.parent, Some(total), None)?;
            return Ok(Event::BudgetSet { grant, budget: Some(total) });
        };
        let top_up = Some(TopUp { tokens: total - budget, until });
        Ok(Event::LimitsSet {
            grant,
            budget: Some(budget),
            limits: Limits { top_up, ..target.limits },
        })
    }

    pub(super) fn limits_after(
        &self,
        parent: Option<GrantId>,
        budget: Option<u64>,
        mut limits: Limits,
        fields: LimitFields<'_>,
    ) -> Result<Limits> {
        if fields.rate.is_some() || fields.burst.is_some() {
            limits.rate = self.rate_after(parent, limits.rate, fields)?;
        }
        if let Some(text) = fields.per {
            let period = unless_off(text, Period::parse)?;
            limits.top_up.take_if(|_| period != limits.period);
            limits.period = period;
        }
        if let Some(text) = fields.check_in {
            limits.check_in = unless_off(text, spending::check_in)?;
        }
        if let Some(percent) = fields.warn_at {
            limits.warn_at = Some(spending::warn_at(&percent.to_string())?);
        }
        let of_a_budget = [("per", limits.period.is_some()), ("warn-at", limits.warn_at.is_some())];
        if let Some((option, _)) = of_a_budget.iter().find(|it| it.1 && budget.is_none()) {
            refuse!(Invalid, "{option} is about a budget, and there is none; give one too");
        }
        Ok(limits)
    }

    /// A budget over a longer time than an ancestor's is not wider for being larger.
    pub(super) fn check_budget(
        &self,
        parent: Option<GrantId>,
        budget: Option<u64>,
        period: Option<Period>,
    ) -> Result<()> {
        let Some(own) = budget else { return Ok(()) };
        BUDGET_TOKENS.check("the budget", own)?;
        let length = |period: Option<Period>| period.map_or(u32::MAX, Period::seconds);
        for above in self.above(parent).filter(|it| length(period) <= length(it.limits.period)) {
            if let Some(limit) = above.budget.filter(|limit| own > *limit) {
                refuse!(
                    Invalid,
                    "a child's budget cannot exceed that of {}, which is {limit}; set a smaller one, or none",
                    above.name()
                );
            }
        }
        Ok(())
    }

    fn rate_after(
        &self,
        parent: Option<GrantId>,
        before: Option<Rate>,
        fields: LimitFields<'_>,
    ) -> Result<Option<Rate>> {
        let rate = fields.rate.map_or(Ok(before), |text| unless_off(text, Rate::parse))?;
        let mut rate = match (rate, fields.burst) {
            (None, None) => return Ok(None),
            (None, Some(_)) => {
                refuse!(Invalid, "burst is about a rate, and there is none; give one too")
            }
            (_, Some(0)) => refuse!(Invalid, "burst must be at least one token"),
            (Some(rate), burst) => {
                let chosen = before.filter(|it| it.burst != it.usual_burst()).map(|it| it.burst);
                Rate { burst: burst.or(chosen).unwrap_or(rate.burst), ..rate }
            }
        };
        BUDGET_TOKENS.check("burst", rate.burst)?;
        for (above, limit) in self.above(parent).filter_map(|it| Some((it, it.limits.rate?))) {
            let (name, burst) = (above.name(), limit.burst);
            if rate.is_faster_than(limit) {
                refuse!(
                    Invalid,
                    "a child's rate cannot exceed that of {name}, which is {limit}; set a lower one, or none"
                );
            }
            if fields.burst > Some(burst) {
                refuse!(Invalid, "a child's burst cannot exceed that of {name}, which is {burst}");
            }
            rate.burst = rate.burst.min(burst);
        }
        Ok(Some(rate))
    }

    fn above(&self, parent: Option<GrantId>) -> impl Iterator<Item = &Grant> {
        parent.into_iter().flat_map(|id| self.tree.ancestors(id))
    }
}

fn unless_off<T>(text: &str, parse: fn(&str) -> Result<T>) -> Result<Option<T>> {
    (!spending::is_off(text)).then(|| parse(text)).transpose()
}
