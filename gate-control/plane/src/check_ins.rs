//! Takes check-ins, and holds the grants whose keys have missed one.
//!
//! The store has the wall-clock time of each. A deadline is worked out from that once, when it is first
//! seen, and then kept on the monotonic clock. So a wall clock that steps back puts none off.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use gate_protocol::Instant;
use jiff::{SignedDuration, Timestamp};
use ledger::{Digest, Event, Grant, GrantId, Ledger, Permission};
use model::api::CheckIn;
use model::problem::Result;
use model::time::millis;

use super::{Now, Plane};

#[derive(Debug, Default)]
pub(super) struct CheckIns {
    by_grant: BTreeMap<GrantId, Awaited>,
    by_deadline: BTreeSet<(Instant, GrantId)>,
    /// Every change to a grant up to this revision has been looked at.
    seen_to: u64,
    /// Those whose meters may have a later check-in.
    pub(super) to_review: BTreeSet<GrantId>,
}

#[derive(Clone, Copy, Debug)]
struct Awaited {
    checked_in_at: Timestamp,
    interval: Duration,
    deadline: Instant,
}

impl CheckIns {
    pub(super) fn new(ledger: &Ledger, now: Now) -> Self {
        let mut all = Self { seen_to: ledger.revision(), ..Self::default() };
        for grant in ledger.metered_grants() {
            if let Some((checked_in_at, interval)) = ledger.awaited_check_in(grant) {
                // The clock was set back since, so it may be of any age. Each restart would renew it.
                let left =
                    time_left(checked_in_at, interval, now).filter(|_| checked_in_at <= now.wall);
                let deadline = now.clock + left.unwrap_or_default();
                all.set(grant.id, Some(Awaited { checked_in_at, interval, deadline }));
            }
        }
        all
    }

    /// The earliest first.
    pub(super) fn deadlines(&self) -> impl Iterator<Item = (Instant, GrantId)> {
        self.by_deadline.iter().copied()
    }

    /// Call only when the ledger is as committed.
    pub(super) fn follow(&mut self, ledger: &Ledger, now: Now) {
        let after = (std::mem::replace(&mut self.seen_to, ledger.revision()), GrantId::MAX);
        let reviewed = std::mem::take(&mut self.to_review).into_iter();
        let reviewed = reviewed.filter_map(|id| ledger.tree().get(id));
        for grant in ledger.tree().changed_after(after).chain(reviewed) {
            self.review(ledger, grant, now);
        }
    }

    fn review(&mut self, ledger: &Ledger, grant: &Grant, now: Now) {
        let known = self.by_grant.get(&grant.id).copied();
        let awaited = ledger.awaited_check_in(grant).map(|(checked_in_at, interval)| {
            let deadline = match known.filter(|it| it.checked_in_at == checked_in_at) {
                Some(known) => known.deadline + interval - known.interval,
                None => now.clock + time_left(checked_in_at, interval, now).unwrap_or_default(),
            };
            Awaited { checked_in_at, interval, deadline }
        });
        self.set(grant.id, awaited);
    }

    fn set(&mut self, grant: GrantId, awaited: Option<Awaited>) {
        if let Some(before) = self.by_grant.remove(&grant) {
            self.by_deadline.remove(&(before.deadline, grant));
        }
        self.by_grant.extend(awaited.map(|it| (grant, it)));
        self.by_deadline.extend(awaited.map(|it| (it.deadline, grant)));
    }
}

impl Plane {
    /// It grows the log only if it ends a hold.
    pub fn handle_check_in(&mut self, credential: &Digest, now: Now) -> Result<CheckIn> {
        let id = self.ledger.authorize(credential, Permission::Act)?.own_grant()?;
        let found = self.ledger.tree().get(id).map(|it| (it.limits.check_in, it.unattended));
        let (interval, was_unattended) = found.unwrap_or_default();
        if interval.is_some() {
            self.check_room()?;
            self.edit_meter(id, now.wall, |meter| {
                // It is known by its time, so it must not have that of the last.
                let tick = SignedDuration::from_nanos((meter.checked_in_at == now.wall).into());
                meter.checked_in_at = now.wall + tick;
            });
            self.check_ins.to_review.insert(id);
        }
        if was_unattended {
            self.record(now, [Event::Attended { grant: id }]);
            self.awaited = self.ledger.revision();
        }
        Ok(CheckIn {
            name: self.ledger.name_of(id),
            interval_ms: interval.map(millis),
            was_unattended,
        })
    }

    /// Logs a chunk of the check-ins that have been missed. Until then, leases name them.
    /// Returns whether there may be more.
    pub(super) fn record_missed_check_ins(&mut self, now: Now) -> bool {
        let due = self.check_ins.deadlines().take_while(|(deadline, _)| *deadline <= now.clock);
        let mut events = Vec::new();
        for id in Vec::from_iter(due.take(self.ledger.bounds.chunk).map(|(_, grant)| grant)) {
            let known = self.check_ins.by_grant.get(&id).map(|it| (it.checked_in_at, it.interval));
            let grant = self.ledger.tree().get(id);
            // Only an entry that is committed may end the watch, since this attempt may be undone.
            if self.has_ended_for_good(id) {
                self.check_ins.set(id, None);
            } else if grant.and_then(|it| self.ledger.awaited_check_in(it)) == known {
                events.push(Event::Unattended { grant: id });
            }
        }
        let is_full = events.len() == self.ledger.bounds.chunk;
        if !events.is_empty() {
            self.record(now, events);
            self.awaited = self.ledger.revision();
        }
        is_full
    }

    fn has_ended_for_good(&self, id: GrantId) -> bool {
        let committed = self.ledger.revision() - self.journal.entries.len() as u64;
        let mut above = self.ledger.tree().ancestors(id).peekable();
        above.peek().is_none() || above.any(|it| it.ending.is_some() && it.changed_at <= committed)
    }
}

/// `None` if it has passed. A time from a clock that is ahead counts as now.
fn time_left(checked_in_at: Timestamp, interval: Duration, now: Now) -> Option<Duration> {
    interval.checked_sub(now.wall.duration_since(checked_in_at).try_into().unwrap_or_default())
}
