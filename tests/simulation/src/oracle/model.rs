//! What orders mean, written from the manual and sharing nothing with the ledger.

use jiff::Timestamp;

use crate::world::Micros;

/// Every grant that may come to exist, with the index of its parent.
pub(crate) const GRANTS: [(&str, Option<usize>); 7] = [
    ("a", None),
    ("a/b", Some(0)),
    ("a/b/c", Some(1)),
    ("a/d", Some(0)),
    ("e", None),
    ("e/f", Some(4)),
    ("spare", None),
];
/// Random orders leave this one alone.
pub(crate) const SPARE: usize = 6;

/// The model that every request runs, and one that none does.
pub(crate) const MODEL: &str = "model";
pub(crate) const OTHER_MODEL: &str = "other";

/// Named by the attempt that issued it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Key(pub(crate) usize);

#[derive(Clone, Copy, Debug)]
pub(crate) enum Order {
    On(usize, GrantChange),
    Fleet {
        paused: bool,
    },
    /// By selector.
    PauseOwnerOf(usize),
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum GrantChange {
    Create {
        budget: Option<u64>,
        expires: Option<Timestamp>,
        review: Option<Timestamp>,
    },
    Pause,
    /// With a version, only if the grant is still at it.
    Resume(Option<Version>),
    Revoke,
    Complete,
    Rotate {
        keep_permits: bool,
    },
    Extend(Timestamp),
    Renew(Timestamp),
    SetBudget(Option<u64>),
    TopUp(u64),
    /// Tokens in a second, and the burst.
    SetRate(Option<(u64, u64)>),
    /// A budget, and its period in seconds.
    SetPeriod(u64, i64),
    SetCheckIn(Option<Micros>),
    /// Its own list. An empty one is all that its parent has.
    SetModels(&'static [&'static str]),
    /// The whole tree.
    Release,
    Archive,
}

/// A grant's version by some receipt, and the state that the receipt's write made.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Version {
    pub(crate) number: u64,
    pub(crate) state: usize,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct State {
    pub(crate) grants: [Option<Grant>; GRANTS.len()],
    pub(crate) is_fleet_paused: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Grant {
    pub(crate) key: Key,
    /// The oldest key whose permits still count.
    pub(super) era: Key,
    pub(crate) has_ended: bool,
    pub(crate) is_paused: bool,
    pub(crate) is_quarantined: bool,
    /// Or evicted: gates forget it.
    pub(super) is_archived: bool,
    pub(crate) is_evicted: bool,
    /// While a change of its budget is applied in chunks, gates may go by either.
    pub(super) budgets_under_way: u32,
    /// Whether its own list leaves [`MODEL`] out.
    pub(crate) lacks_model: bool,
    /// The same as for budgets.
    pub(super) scopes_under_way: u32,
    pub(crate) expiry: Deadline,
    pub(crate) review: Deadline,
    pub(crate) budget: Option<u64>,
    pub(crate) rate: Option<Rate>,
    pub(crate) period: Option<Period>,
    /// What has been added to some period's budget.
    pub(super) top_ups: u64,
    pub(crate) check_in: Option<Micros>,
    pub(super) is_unattended: bool,
    pub(super) awaits_approval: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Rate {
    pub(super) per_second: u64,
    pub(super) burst: u64,
    /// The attempt that set it.
    pub(super) set_by: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Period {
    pub(super) seconds: i64,
    pub(super) set_by: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Deadline {
    pub(super) at: Option<Timestamp>,
    /// Whether the log says so. A wall clock that steps back does not undo it.
    pub(crate) has_passed: bool,
}

impl Order {
    /// Whether gates may hold for it, and on that grant. `None` is the whole fleet.
    pub(super) fn stops(self, held: Option<usize>) -> bool {
        use GrantChange::{Complete, Pause, Revoke, Rotate};
        match self {
            Self::On(grant, Pause | Revoke | Complete | Rotate { .. }) => held == Some(grant),
            Self::PauseOwnerOf(other) => held.is_some_and(|grant| owner(grant) == owner(other)),
            Self::Fleet { paused } => paused && held.is_none(),
            Self::On(grant, GrantChange::SetModels([_, ..])) => held == Some(grant),
            Self::On(..) => false,
        }
    }
}

impl Key {
    pub(crate) fn secret(self) -> String {
        format!("key {}", self.0)
    }
}

impl Deadline {
    fn new(at: Option<Timestamp>) -> Self {
        Self { at, has_passed: false }
    }

    fn binds(self, overdue: Option<Timestamp>) -> bool {
        self.has_passed || self.at.zip(overdue).is_some_and(|(at, overdue)| at <= overdue)
    }
}

impl State {
    /// Whether a permit of that era may generate. Deadlines up to `overdue` bind, logged or not.
    pub(super) fn allows(&self, grant: usize, era: Key, overdue: Option<Timestamp>) -> bool {
        self.grants[grant].is_some_and(|own| own.era == era)
            && self.is_free(grant, overdue)
            && !self.any_above(grant, |it| it.awaits_approval)
            && !self.any_above(grant, |it| it.lacks_model && it.scopes_under_way == 0)
    }

    pub(super) fn may_be_out_of_scope(&self, grant: usize) -> bool {
        self.any_above(grant, |it| it.lacks_model || it.scopes_under_way > 0)
    }

    /// A hold for one approval bars no other.
    pub(super) fn may_act(&self, grant: usize, now: Timestamp) -> bool {
        self.is_free(grant, Some(now))
    }

    fn is_free(&self, grant: usize, overdue: Option<Timestamp>) -> bool {
        let is_free = |it: Grant| {
            let is_due = it.expiry.binds(overdue) || it.review.binds(overdue);
            let is_held = it.is_paused || it.is_quarantined || it.is_unattended;
            !(it.has_ended || it.is_archived || is_held || is_due)
        };
        !self.is_fleet_paused && line(grant).all(|level| self.grants[level].is_some_and(is_free))
    }

    pub(super) fn is_overdue(&self, grant: usize, by: Option<Timestamp>) -> bool {
        let is_due = |it: Grant| it.expiry.binds(by) || it.review.binds(by);
        line(grant).any(|level| self.grants[level].is_some_and(is_due))
    }

    /// For its whole life.
    pub(super) fn budget(&self, grant: usize) -> Option<u64> {
        self.grants[grant].filter(|it| it.period.is_none() && !self.is_settling(grant))?.budget
    }

    pub(super) fn is_metered(&self, grant: usize) -> bool {
        let is_limited = |it: Grant| it.budget.is_some() || it.rate.is_some();
        line(grant)
            .any(|level| self.grants[level].is_some_and(is_limited) && !self.is_settling(level))
    }

    /// Whether that is true of the grant or an ancestor.
    pub(super) fn any_above(&self, grant: usize, test: fn(Grant) -> bool) -> bool {
        line(grant).any(|level| self.grants[level].is_some_and(test))
    }

    /// Whether gates may yet be told, in chunks, of a change to a budget above it.
    pub(super) fn is_settling(&self, grant: usize) -> bool {
        line(grant).any(|level| self.grants[level].is_some_and(|it| it.budgets_under_way > 0))
    }

    /// One under a budget that may generate, and that no deadline can stop.
    pub(crate) fn lasting_metered_grant(&self) -> Option<usize> {
        let lasts = |grant, it: Grant| self.allows(grant, it.era, Some(Timestamp::MAX));
        let mut metered = (0..SPARE).rev().filter(|&grant| self.is_metered(grant));
        metered.find(|&grant| self.grants[grant].is_some_and(|it| lasts(grant, it)))
    }

    /// `key` is the one that the order issues, if it issues any.
    pub(super) fn obey(&mut self, order: Order, key: Key) {
        match order {
            Order::Fleet { paused } => self.is_fleet_paused = paused,
            Order::PauseOwnerOf(grant) => {
                let matches = |other| owner(other) == owner(grant);
                self.edit(matches, |it| it.is_paused |= !it.is_archived);
            }
            Order::On(grant, GrantChange::Create { budget, expires, review }) => {
                let new = Grant {
                    key,
                    era: key,
                    has_ended: false,
                    is_paused: false,
                    is_quarantined: false,
                    is_archived: false,
                    is_evicted: false,
                    budgets_under_way: 0,
                    lacks_model: false,
                    scopes_under_way: 0,
                    expiry: Deadline::new(expires),
                    review: Deadline::new(review),
                    budget,
                    rate: None,
                    period: None,
                    top_ups: 0,
                    check_in: None,
                    is_unattended: false,
                    awaits_approval: false,
                };
                assert_eq!(self.grants[grant].replace(new), None, "a name was used twice");
            }
            Order::On(top, GrantChange::Release) => {
                self.edit(|grant| is_within(grant, top), |it| it.is_quarantined = false);
            }
            Order::On(top, GrantChange::Archive) => {
                self.edit(|grant| is_within(grant, top), |it| it.is_archived = true);
            }
            Order::On(grant, change) => {
                self.grants[grant]
                    .as_mut()
                    .expect("an order found a missing grant")
                    .obey(change, key);
            }
        }
    }

    pub(super) fn edit(&mut self, matches: impl Fn(usize) -> bool, edit: impl Fn(&mut Grant)) {
        let chosen = self.grants.iter_mut().enumerate().filter(|(grant, _)| matches(*grant));
        chosen.filter_map(|(_, grant)| grant.as_mut()).for_each(edit);
    }
}

impl Grant {
    fn obey(&mut self, change: GrantChange, key: Key) {
        match change {
            GrantChange::Pause => self.is_paused = true,
            GrantChange::Resume(_) => self.is_paused = false,
            GrantChange::Revoke | GrantChange::Complete => self.has_ended = true,
            GrantChange::Rotate { keep_permits: true } => self.key = key,
            GrantChange::Rotate { keep_permits: false } => (self.key, self.era) = (key, key),
            GrantChange::Extend(at) => self.expiry = Deadline::new(Some(at)),
            GrantChange::Renew(at) => self.review = Deadline::new(Some(at)),
            GrantChange::SetBudget(budget) => {
                (self.budget, self.period, self.top_ups) = (budget, budget.and(self.period), 0);
            }
            GrantChange::TopUp(tokens) if self.period.is_some() => self.top_ups += tokens,
            GrantChange::TopUp(tokens) => self.budget = Some(self.budget.unwrap() + tokens),
            GrantChange::SetRate(rate) => {
                self.rate =
                    rate.map(|(per_second, burst)| Rate { per_second, burst, set_by: key.0 });
            }
            GrantChange::SetPeriod(budget, seconds) => {
                let same = self.period.filter(|it| it.seconds == seconds);
                self.period = same.or(Some(Period { seconds, set_by: key.0 }));
                (self.budget, self.top_ups) = (Some(budget), 0);
            }
            GrantChange::SetCheckIn(interval) => {
                self.check_in = interval;
                self.is_unattended &= interval.is_some();
            }
            GrantChange::SetModels(models) => {
                self.lacks_model = !models.is_empty() && !models.contains(&MODEL)
            }
            GrantChange::Create { .. } | GrantChange::Release | GrantChange::Archive => {
                unreachable!("{change:?}")
            }
        }
    }
}

pub(crate) fn owner(grant: usize) -> &'static str {
    ["even", "odd"][grant % 2]
}

/// The grant, then each ancestor.
pub(super) fn line(grant: usize) -> impl Iterator<Item = usize> {
    std::iter::successors(Some(grant), |grant| GRANTS[*grant].1)
}

pub(super) fn is_within(grant: usize, top: usize) -> bool {
    line(grant).any(|level| level == top)
}
