//! The judge. It keeps its own history of what has been ordered, in true time, and panics at
//! anything that the history does not excuse.
//!
//! A state *binds* once a complete receipt has been returned for it, or a lease after the
//! driver has learned of its commit. From then on no gate may act on an earlier one. The oracle takes from the log only which attempt
//! was committed when, how far its chunks have come, which deadlines were found due, which grants were evicted, and which gates were given up.

mod approvals;
mod holds;
mod limits;
mod model;
mod receipts;
mod spending;
mod tasks;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use driver::LONGEST_STALL;
use gate_core::Reason;
use jiff::Timestamp;
use ledger::{Entry, Event, GateId, GrantId};

use self::approvals::Approvals;
pub(super) use self::approvals::{Call, Stage, Tool, ToolStep};
use self::holds::Holds;
use self::limits::Limits;
use self::model::State;
pub(super) use self::model::{
    GRANTS, GrantChange, Key, MODEL, OTHER_MODEL, Order, SPARE, Version, owner,
};
pub(super) use self::receipts::GateKnowledge;
use self::spending::Tally;
use self::tasks::Task;
use super::world::{Micros, SECOND};

#[derive(Default)]
pub(super) struct Oracle {
    /// Every state that there has been, in order. A restore adds one, and removes none.
    history: Vec<HistoryEntry>,
    /// The latest state that has a complete receipt.
    promised: usize,
    /// The latest that the driver is known to have learned of.
    handed_over: usize,
    memory: Memory,
    holds: Holds,
    limits: Limits,
    /// The grant and the era of every key that has been issued.
    keys: BTreeMap<Key, (usize, Key)>,
    grant_ids: BTreeMap<GrantId, usize>,
    gate_ids: BTreeMap<GateId, usize>,
    lost_gates: BTreeSet<usize>,
    /// Gates that share an identity, or did. They share their accounts too, so no count is judged.
    clones: BTreeSet<usize>,
    /// By gate and grant.
    permits_issued: BTreeMap<(usize, usize), u64>,
    /// By grant, whatever a restore has forgotten.
    ever_spent: [u64; GRANTS.len()],
    /// The last state that a restore made, or 0.
    restored_at: usize,
    /// While an old copy is being served: the states that it lacks.
    abandoned: Option<Range<usize>>,
    lease: Micros,
    longest_lease: Micros,
    old_leases_end: Micros,
    wall_steady_since: Micros,
}

struct HistoryEntry {
    state: State,
    binds_at: Micros,
    /// That of the entry which made it, or 0.
    revision: u64,
    order: Option<Order>,
    /// The grant that the order named, and gave a new version.
    target: Option<usize>,
}

/// The part of the oracle that goes back in time with a backup.
#[derive(Clone, Default)]
pub(super) struct Memory {
    /// The latest state.
    state: usize,
    /// By the order's id.
    commits: BTreeMap<usize, Commit>,
    /// By gate and grant.
    spent: BTreeMap<(usize, usize), Tally>,
    /// By the revision that began each.
    tasks: BTreeMap<u64, Task>,
    approvals: Approvals,
    /// The gates that the log knows as observers, each with the state in which that began.
    observers: BTreeMap<GateId, usize>,
}

#[derive(Clone, Copy)]
struct Commit {
    attempt: usize,
    revision: u64,
    /// The states that its own entry made, and its last chunk.
    first_state: usize,
    state: usize,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Attempt {
    pub(super) number: usize,
    /// The same for every attempt at one order.
    pub(super) id: usize,
    pub(super) order: Order,
}

/// Where a permit came from.
#[derive(Clone, Copy, Debug)]
pub(super) struct Holder {
    pub(super) key: Key,
    pub(super) grant: usize,
    pub(super) era: Key,
    /// The state that the admitting gate knew.
    pub(super) admitted_in: usize,
    pub(super) has_ticket: bool,
}

impl Oracle {
    pub(super) fn new() -> Self {
        let first = HistoryEntry {
            state: State::default(),
            binds_at: 0,
            revision: 0,
            order: None,
            target: None,
        };
        Self { history: vec![first], ..Self::default() }
    }

    pub(super) fn latest(&self) -> usize {
        self.history.len() - 1
    }

    pub(super) fn state_at(&self, revision: u64) -> usize {
        self.history.iter().rposition(|entry| entry.revision <= revision).unwrap()
    }

    pub(super) fn now(&self) -> &State {
        &self.history[self.latest()].state
    }

    pub(super) fn keys(&self) -> Vec<Key> {
        self.keys.keys().copied().collect()
    }

    pub(super) fn admits(&self, key: Key) -> bool {
        self.admits_in(self.now(), key)
    }

    pub(super) fn would_allow(&self, holder: &Holder) -> bool {
        self.now().allows(holder.grant, holder.era, None)
    }

    pub(super) fn lease(&self) -> Micros {
        self.lease
    }

    /// When the last lease from a control plane that has ended runs out.
    pub(super) fn old_leases_end(&self) -> Micros {
        self.old_leases_end
    }

    pub(super) fn is_on_old_copy(&self) -> bool {
        self.abandoned.is_some()
    }

    pub(super) fn is_of_this_history(&self, memory: &Memory) -> bool {
        memory.state >= self.restored_at
    }

    pub(super) fn was_lost(&self, gate: GateId) -> bool {
        self.gate_ids.get(&gate).is_some_and(|gate| self.lost_gates.contains(gate))
    }

    pub(super) fn cloned(&mut self, original: usize, clone: usize) {
        self.clones.extend([original, clone]);
    }

    pub(super) fn is_clone(&self, gate: usize) -> bool {
        self.clones.contains(&gate)
    }

    pub(super) fn remember(&self) -> Memory {
        self.memory.clone()
    }

    /// Other replicas may have granted the old lease up to `beside_others_at`.
    pub(super) fn started(&mut self, beside_others_at: Option<Micros>, lease: Micros) {
        beside_others_at.into_iter().for_each(|now| self.stopped(now));
        (self.lease, self.longest_lease) = (lease, self.longest_lease.max(lease));
    }

    pub(super) fn stopped(&mut self, now: Micros) {
        self.old_leases_end = self.old_leases_end.max(now + on_a_slow_clock(self.lease));
    }

    /// No more leases are granted on the states before the latest.
    pub(super) fn handed_over(&mut self, now: Micros) {
        let binds_at = (now + on_a_slow_clock(self.lease)).max(self.old_leases_end);
        for entry in &mut self.history[self.handed_over + 1..] {
            entry.binds_at = entry.binds_at.min(binds_at);
        }
        self.handed_over = self.latest();
    }

    pub(super) fn wall_stepped(&mut self, now: Micros) {
        self.wall_steady_since = now;
    }

    /// Returns whether the entry made a new state.
    pub(super) fn committed(&mut self, now: Micros, entry: &Entry, by: Option<Attempt>) -> bool {
        if let Some(attempt) = by {
            self.obey(now, entry, attempt);
            return true;
        }
        let (mut state, mut is_new) = (*self.now(), false);
        for event in entry.events() {
            match event {
                &Event::TaskAdvanced { task, is_last, .. } => {
                    self.apply_chunk(now, entry, task, is_last);
                    return true;
                }
                Event::Evicted { grants } => {
                    for index in Vec::from_iter(grants.iter().map(|id| self.grant_ids[id])) {
                        let has_ended = |level: usize| state.grants[level].unwrap().has_ended;
                        assert!(model::line(index).any(has_ended), "grant {index} is live");
                        state.edit(
                            |it| it == index,
                            |it| (it.is_archived, it.is_evicted) = (true, true),
                        );
                        self.forget_unmetered(|it| it == index);
                    }
                    is_new = true;
                }
                Event::Expired { grant } | Event::ReviewDue { grant } => {
                    let grant = state.grants[self.grant_ids[grant]].as_mut().unwrap();
                    let is_expiry = matches!(event, Event::Expired { .. });
                    let deadline = if is_expiry { &mut grant.expiry } else { &mut grant.review };
                    assert!(deadline.at.unwrap() <= entry.header.at, "{event:?} came early");
                    (deadline.has_passed, is_new) = (true, true);
                }
                Event::Unattended { grant } | Event::Attended { grant } => {
                    let (index, is_late) =
                        (self.grant_ids[grant], matches!(event, Event::Unattended { .. }));
                    if is_late {
                        self.judge_unattended(index, state.grants[index].unwrap(), entry.header.at);
                    }
                    state.edit(|it| it == index, |it| it.is_unattended = is_late);
                    is_new = true;
                }
                Event::GateClosed { gate } | Event::GateForgotten { gate } => {
                    _ = self.memory.observers.remove(gate)
                }
                Event::GateEnrolled { gate, name, token, .. } => {
                    let (latest, observers) = (self.latest(), &mut self.memory.observers);
                    match token.as_str() {
                        "observer" => _ = observers.entry(*gate).or_insert(latest),
                        _ => _ = observers.remove(gate),
                    }
                    self.gate_ids.insert(*gate, gate_number(name));
                }
                Event::GateLost { gate } => _ = self.lost_gates.insert(self.gate_ids[gate]),
                _ => {}
            }
        }
        is_new |= self.memory.approvals.settle(&mut state);
        if is_new {
            self.push(now, entry.header.revision, state, None);
        }
        is_new
    }

    pub(super) fn rolled_back(&mut self, now: Micros, memory: Memory) {
        self.abandoned = Some(memory.state + 1..self.history.len());
        (self.memory.tasks, self.memory.approvals) = (memory.tasks, memory.approvals);
        self.memory.observers = memory.observers;
        self.push(now, 0, self.history[memory.state].state, None);
        self.handed_over(now);
    }

    /// Every old lease has been waited out, so the new state binds at once.
    pub(super) fn restored(&mut self, now: Micros, memory: Memory) {
        let mut state = self.history[memory.state].state;
        state
            .edit(|_| true, |grant| grant.is_quarantined |= !grant.has_ended && !grant.is_archived);
        self.memory = memory;
        self.memory.approvals.restored();
        self.memory.observers.clear();
        self.drop_releases();
        self.forget_unmetered(|_| true);
        self.push(now, 0, state, None);
        self.handed_over(now);
        (self.promised, self.restored_at, self.abandoned) = (self.latest(), self.latest(), None);
    }

    pub(super) fn attached(&mut self, gate: usize, holder: Holder) -> Holder {
        *self.permits_issued.entry((gate, holder.grant)).or_default() += 1;
        // A gate that refuses an old copy still knows the stops that the copy lacks.
        let fork = self.abandoned.as_ref().map_or(usize::MAX, |lacked| lacked.start);
        Holder { has_ticket: true, admitted_in: holder.admitted_in.min(fork), ..holder }
    }

    /// An observer has admitted it.
    pub(super) fn observed(&mut self, gate: usize, key: Key) {
        *self.permits_issued.entry((gate, self.keys[&key].0)).or_default() += 1;
    }

    pub(super) fn judge_admission(
        &mut self,
        now: Micros,
        gate: usize,
        knows: usize,
        key: Key,
    ) -> Holder {
        let is_excused = self.excuses(now, knows).any(|state| self.admits_in(state, key));
        assert!(is_excused, "gate-{gate} admitted {key:?} after it was stopped");
        let (grant, era) = self.keys[&key];
        *self.permits_issued.entry((gate, grant)).or_default() += 1;
        Holder { key, grant, era, admitted_in: knows, has_ticket: false }
    }

    /// `wall` gives the control plane's wall clock at a true time since its last step.
    pub(super) fn judge_allow(
        &self,
        now: Micros,
        wall: impl Fn(Micros) -> Timestamp,
        gate: usize,
        knows: usize,
        holder: &Holder,
    ) {
        let a_lease_ago = now.checked_sub(on_a_slow_clock(self.longest_lease));
        let overdue = a_lease_ago.filter(|then| *then > self.wall_steady_since).map(wall);
        let is_excused =
            self.excuses(now, knows).any(|state| state.allows(holder.grant, holder.era, overdue));
        assert!(is_excused, "gate-{gate} allowed {holder:?} after it was stopped");
        assert!(!self.is_held(gate, holder.grant), "gate-{gate} allowed {holder:?} under a hold");
    }

    /// A gate may always be stale or short of tokens, but it may not invent a stop.
    pub(super) fn judge_refusal(&self, gate: usize, holder: &Holder, reason: Reason) {
        let mut since = self.history[holder.admitted_in..].iter().map(|entry| &entry.state);
        let is_excused = match reason {
            Reason::Stale | Reason::Closed => true,
            Reason::Stopping => {
                self.is_held(gate, holder.grant)
                    || since.any(|it| it.is_overdue(holder.grant, self.latest_wall(gate)))
            }
            Reason::Syncing => holder.has_ticket,
            Reason::Refilling | Reason::Exhausted => {
                since.any(|it| it.is_metered(holder.grant) || it.is_settling(holder.grant))
            }
            Reason::Throttled => {
                since.any(|state| state.any_above(holder.grant, |it| it.rate.is_some()))
            }
            // A lease names it before the log does.
            Reason::Unattended => {
                since.any(|state| state.any_above(holder.grant, |it| it.check_in.is_some()))
            }
            Reason::OutOfScope => since.any(|state| state.may_be_out_of_scope(holder.grant)),
            Reason::Internal | Reason::Forked => false,
            _ => since.any(|state| !state.allows(holder.grant, holder.era, None)),
        };
        assert!(is_excused, "gate-{gate} refused {holder:?} as {reason}, which it never was");
    }

    /// The gate could be cut off at any moment, so its lease must end before anything that it has
    /// not been told binds. This finds a wrong lease even if no check happens to fall inside it.
    pub(super) fn judge_lease(&self, now: Micros, gate: usize, knows: usize, end: Option<Micros>) {
        let (Some(end), Some(unknown)) = (end, self.history.get(knows + 1)) else { return };
        let binds_at = if knows < self.promised { now } else { unknown.binds_at };
        assert!(
            end <= binds_at,
            "gate-{gate} has a lease until {end}, but lacks a write that binds at {binds_at}"
        );
    }

    /// A gate that has seen more than an old copy holds must never follow that copy.
    pub(super) fn judge_move(&self, gate: usize, from: usize, to: usize) {
        let goes_back = |lacked: &Range<_>| lacked.contains(&from) && to >= lacked.end;
        assert!(!self.abandoned.as_ref().is_some_and(goes_back), "gate-{gate} took an old copy");
    }

    /// The states on which a gate that has been told of `knows` may still act.
    fn excuses(&self, now: Micros, knows: usize) -> impl Iterator<Item = &State> + Clone {
        let oldest = knows.max(self.promised);
        let later = self.history[oldest + 1..].iter();
        let oldest = oldest + later.take_while(|entry| entry.binds_at <= now).count();
        self.history[oldest..].iter().map(|entry| &entry.state)
    }

    fn admits_in(&self, state: &State, key: Key) -> bool {
        let (grant, era) = self.keys[&key];
        state.allows(grant, era, None) && state.grants[grant].is_some_and(|it| it.key == key)
    }

    fn obey(&mut self, now: Micros, entry: &Entry, attempt: Attempt) {
        let Attempt { number, id, order } = attempt;
        let (mut state, key, mut target) = (*self.now(), Key(number), None);
        self.judge_commit(number);
        let revision = entry.header.revision;
        let is_applied = entry.plan().is_none() || self.begin_task(revision, attempt, &mut state);
        if is_applied {
            state.obey(order, key);
        }
        if let (true, Order::On(grant, change)) = (is_applied, order) {
            target = Some(grant);
            let Some(model::Grant { key, era, .. }) = state.grants[grant] else { unreachable!() };
            self.keys.insert(key, (grant, era));
            self.grant_ids.insert(entry.changes[0].event.grant().unwrap(), grant);
            match change {
                GrantChange::Resume(Some(version)) if version.state >= self.restored_at => {
                    let mut since = self.history[version.state + 1..].iter();
                    assert!(since.all(|it| it.target != target), "a late resume was obeyed");
                }
                // Gates forget an archived grant, and what they had yet to report of it.
                GrantChange::Archive => {
                    self.forget_unmetered(|below| model::is_within(below, grant))
                }
                _ => {}
            }
        }
        self.push(now, revision, state, Some(order));
        self.history.last_mut().unwrap().target = target;
        let commit =
            Commit { attempt: number, revision, first_state: self.latest(), state: self.latest() };
        assert!(self.memory.commits.insert(id, commit).is_none(), "order {id} was obeyed twice");
    }

    /// Until it is handed over, a lone control plane may go on granting leases, for a while.
    fn push(&mut self, now: Micros, revision: u64, mut state: State, order: Option<Order>) {
        self.memory.approvals.settle(&mut state);
        let last_lease = now + LONGEST_STALL.as_secs() * SECOND;
        let binds_at = (last_lease + on_a_slow_clock(self.lease)).max(self.old_leases_end);
        self.history.push(HistoryEntry { state, binds_at, revision, order, target: None });
        self.memory.state = self.latest();
    }
}

/// How long a lease lasts on a clock that loses 1%.
fn on_a_slow_clock(lease: Micros) -> Micros {
    (lease * 100).div_ceil(99)
}

fn gate_number(name: &str) -> usize {
    name.strip_prefix("gate-").unwrap().parse().unwrap()
}
