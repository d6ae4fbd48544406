//! Waits until each gate has confirmed a write or is fenced, and records which.

use std::collections::BTreeMap;

use gate_protocol::{Instant, wire};
use model::api::{GateOutcome, Outcome, State};

use super::roster::TrackedGate;
use super::{Output, Plane, Written};
use crate::ledger::{Entry, Event, GateId, GrantId, Ledger};

/// How many of the affected grants a receipt names.
const NAMED_GRANTS: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct WaitId(u64);

/// The part of a receipt that is not in the log. It names grants by id, so erasure reaches it.
#[derive(Clone, Debug, Default)]
pub struct ReceiptRecord {
    pub revision: u64,
    pub complete: bool,
    pub grants: Vec<GrantId>,
    pub grants_affected: u64,
    pub version: Option<u64>,
    pub tokens_spent: u64,
    pub gates: Vec<GateOutcome>,
}

#[derive(Debug)]
pub(super) struct Wait {
    record: ReceiptRecord,
    /// The gate behind each of `record.gates`.
    gates: Vec<GateId>,
    /// The grants whose spending the receipt adds up.
    tops: Vec<GrantId>,
    /// Zero, unless this is a repeat: gates may have told the first attempt what they cut.
    cut_if_unreported: Option<u64>,
    /// Also unknown if requests that an earlier stop cut may still be open.
    open_if_unreported: Option<u64>,
    pub(super) through: u64,
    arrived: Instant,
    /// When every lease from before the write has run out.
    fence: Instant,
    /// When time alone decides the first gate that is still pending.
    pub(super) review_at: Instant,
}

impl ReceiptRecord {
    /// What these events reach, with nothing yet from any gate.
    pub fn draft(ledger: &Ledger, revision: u64, events: &[&Event]) -> Self {
        Self::draft_under(&tops(ledger, events), ledger, revision, events)
    }

    fn draft_under(tops: &[GrantId], ledger: &Ledger, revision: u64, events: &[&Event]) -> Self {
        let tree = ledger.tree();
        let mut record = Self { revision, tokens_spent: spent(ledger, tops), ..Self::default() };
        let retiring =
            matches!(events.first(), Some(Event::Archived { .. } | Event::Erased { .. }));
        let reached = |&top: &GrantId| {
            tree.subtree(top).filter(move |grant| retiring || grant.is_current() || grant.id == top)
        };
        // A whole tree has a running count, so that stopping a large one delays no heartbeat.
        let count = |top: &GrantId| match tree.get(*top) {
            Some(root) if root.parent.is_none() && !retiring && tree.staged().len() == 0 => {
                1 + tree.tree_size(*top)
            }
            _ => reached(top).count() as u64,
        };
        let (alone, trees): (Vec<&Event>, Vec<&Event>) =
            events.iter().partition(|event| reaches_one_grant(event));
        let trees = if alone.is_empty() { tops } else { &self::tops(ledger, &trees) };
        let alone = alone.iter().filter_map(|event| event.grant());
        let below = trees.iter().flat_map(reached).map(|grant| grant.id);
        record.grants = alone.clone().chain(below).take(NAMED_GRANTS).collect();
        record.grants_affected = alone.count() as u64 + trees.iter().map(count).sum::<u64>();
        if let [Event::ImportAccepted { grants }] = events {
            record.grants_affected = *grants;
        }
        record
    }

    pub fn note_impacts(&mut self, impacts: impl IntoIterator<Item = (GateId, wire::Impact)>) {
        let impacts = BTreeMap::from_iter(impacts.into_iter().map(|(id, it)| (id.to_string(), it)));
        for outcome in &mut self.gates {
            if let Some(impact) = impacts.get(&outcome.id) {
                (outcome.cut, outcome.open) = (Some(impact.cut), Some(impact.open));
            }
        }
    }
}

impl Entry {
    /// Those that a receipt accounts for. A step of an approval affects no grant.
    pub fn events(&self) -> Vec<&Event> {
        self.changes.iter().map(|it| &it.event).filter(|it| it.approval().is_none()).collect()
    }
}

impl Plane {
    /// Starts to wait for a committed write. `now` must have been read after the commit.
    pub fn await_gates(
        &mut self,
        entry: &Entry,
        written: Written,
        arrived: Instant,
        now: Instant,
    ) -> WaitId {
        let (revision, events) = (entry.header.revision, entry.events());
        let tops = tops(&self.ledger, &events);
        let mut record = ReceiptRecord::draft_under(&tops, &self.ledger, revision, &events);
        record.version = written.version;
        let mut gates =
            Vec::from_iter(self.ledger.leaseholders().filter(|_| written.through.is_some()));
        gates.sort_by_key(|gate| &gate.name);
        record.gates = Vec::from_iter(gates.iter().map(|gate| GateOutcome {
            gate: gate.name.clone(),
            id: gate.id.to_string(),
            outcome: Outcome::Pending,
            latency_us: None,
            cut: None,
            open: None,
        }));
        let cut_if_unreported = (!written.is_repeat).then_some(0);
        let mut wait = Wait {
            cut_if_unreported,
            open_if_unreported: cut_if_unreported
                .filter(|_| !were_stopped_before(&self.ledger, &tops, revision)),
            record,
            gates: gates.iter().map(|gate| gate.id).collect(),
            tops,
            through: written.through.unwrap_or(0),
            arrived,
            fence: self.fence(now),
            review_at: now,
        };
        for gate in gates {
            if let Some(tracked) = self.roster.get(&gate.id)
                && tracked.confirmed >= Some(wait.through)
            {
                wait.confirm(gate.id, tracked, 0, now);
            }
        }
        if written.is_repeat {
            self.alert_peers();
        }
        self.next_wait += 1;
        self.waits.insert(WaitId(self.next_wait), wait);
        WaitId(self.next_wait)
    }

    pub fn waiting_writes(&self) -> usize {
        self.waits.len()
    }

    /// The receipt so far of a write that is still waiting.
    pub fn unfinished(&self, revision: u64) -> Option<ReceiptRecord> {
        self.waits
            .values()
            .map(|wait| &wait.record)
            .find(|record| record.revision == revision)
            .cloned()
    }

    /// `is_latest` says whether it came from the gate's latest stream. Some of what the gate said of
    /// the stops up to `lost_to` may not have arrived.
    pub(super) fn note_confirmation(
        &mut self,
        gate: GateId,
        revision: u64,
        is_latest: bool,
        lost_to: u64,
        now: Instant,
    ) {
        let Some(tracked) = self.roster.get_mut(&gate) else { return };
        tracked.confirmed = tracked.confirmed.max(Some(revision));
        if is_latest {
            tracked.leases.confirm(revision);
        }
        for wait in self.waits.values_mut().filter(|wait| wait.through <= revision) {
            wait.confirm(gate, tracked, lost_to, now);
        }
    }

    pub(super) fn take_impact(&mut self, gate: GateId, impact: wire::Impact) {
        if self.is_shared() {
            self.roster.entry(gate).and_modify(|tracked| tracked.unsent_impacts.push(impact));
        }
        self.note_impact(gate, impact);
    }

    pub(super) fn note_impact(&mut self, gate: GateId, impact: wire::Impact) {
        for wait in self.waits.values_mut().filter(|wait| wait.record.revision == impact.revision) {
            wait.record.note_impacts([(gate, impact)]);
        }
        self.outputs.push_back(Output::Impact(gate, impact));
    }

    /// A gate that has closed denies everything.
    pub(super) fn stop_waiting_for(&mut self, gate: GateId) {
        for wait in self.waits.values_mut() {
            if let Some(index) = wait.pending(gate) {
                wait.gates.remove(index);
                wait.record.gates.remove(index);
            }
        }
    }

    pub(super) fn finish_waits(&mut self, now: Instant) {
        let is_over = |_: &WaitId, wait: &mut Wait| wait.review(&self.roster, now);
        for (id, Wait { mut record, tops, .. }) in self.waits.extract_if(.., is_over) {
            (record.complete, record.tokens_spent) = (true, spent(&self.ledger, &tops));
            self.outputs.push_back(Output::Complete(id, record));
        }
    }
}

impl Wait {
    fn pending(&self, gate: GateId) -> Option<usize> {
        let index = self.gates.iter().position(|id| *id == gate)?;
        (self.record.gates[index].outcome == Outcome::Pending).then_some(index)
    }

    /// A gate reports what it cut before it confirms, so silence on that means none.
    fn confirm(&mut self, gate: GateId, tracked: &TrackedGate, lost_to: u64, now: Instant) {
        let Some(index) = self.pending(gate) else { return };
        let gate = &mut self.record.gates[index];
        if lost_to < self.record.revision {
            (gate.cut, gate.open) =
                (gate.cut.or(self.cut_if_unreported), gate.open.or(self.open_if_unreported));
        }
        if now >= tracked.leases.end_unconfirmed(self.through) {
            (gate.outcome, gate.latency_us) = (Outcome::Confirmed, micros(self.arrived, now));
        }
    }

    /// Decides the gates whose time has come, as far as the first that must still be waited for.
    /// Returns whether none is left.
    fn review(&mut self, roster: &BTreeMap<GateId, TrackedGate>, now: Instant) -> bool {
        let gates = self.gates.iter().zip(&mut self.record.gates);
        for (id, gate) in gates.filter(|(_, gate)| gate.outcome == Outcome::Pending) {
            let tracked = roster.get(id);
            let at = tracked.map_or(self.fence, |it| it.leases.end_unconfirmed(self.through));
            let at = at.min(self.fence);
            if now < at {
                self.review_at = at;
                return false;
            }
            let has_confirmed = tracked.is_some_and(|it| it.confirmed >= Some(self.through));
            gate.outcome = if has_confirmed { Outcome::Confirmed } else { Outcome::Fenced };
            gate.latency_us = micros(self.arrived, now);
        }
        true
    }
}

/// Whether the grants below are left as they were, unless they have events of their own.
fn reaches_one_grant(event: &Event) -> bool {
    matches!(event, Event::Rotated { .. } | Event::Released { .. } | Event::Transferred { .. })
}

/// Whether a stop before that revision already reached any of these grants.
fn were_stopped_before(ledger: &Ledger, tops: &[GrantId], revision: u64) -> bool {
    let mut lineages = tops.iter().flat_map(|top| ledger.tree().ancestors(*top));
    lineages.any(|grant| grant.state() != State::Active && grant.stopped_at < revision)
}

/// The topmost grants that the events reach, sorted.
fn tops(ledger: &Ledger, events: &[&Event]) -> Vec<GrantId> {
    if let [Event::FleetPaused | Event::FleetResumed] = events {
        let roots =
            ledger.tree().iter().filter(|grant| grant.parent.is_none() && grant.is_current());
        return roots.filter(|root| root.ending.is_none()).map(|root| root.id).collect();
    }
    ledger.tree().topmost(events.iter().filter_map(|event| event.grant()))
}

fn spent(ledger: &Ledger, tops: &[GrantId]) -> u64 {
    let tops = tops.iter().filter_map(|top| ledger.tree().get(*top));
    tops.map(|grant| grant.usage.spent).fold(0, u64::saturating_add)
}

fn micros(from: Instant, to: Instant) -> Option<u64> {
    to.since(from).as_micros().try_into().ok()
}
