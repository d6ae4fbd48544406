//! Waits until each gate has confirmed a write or is fenced, and records which.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use gate_protocol::{Instant, MAX_CUT_REQUESTS, MAX_MODEL_BYTES, MAX_REQUEST_ID_BYTES, wire};
use ledger::{Entry, Gate, GateId, GrantId, Ledger, Standing};
use model::api::{GateOutcome, Outcome, State};
use model::secret;

use super::receipts::{ReceiptRecord, spent, tops};
use super::roster::TrackedGate;
use super::{Dismissal, Output, Plane, TICK, Written};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct WaitId(u64);

#[derive(Debug)]
pub(super) struct Wait {
    /// Without its gates.
    record: ReceiptRecord,
    /// The grants whose spending the receipt adds up.
    tops: Vec<GrantId>,
    /// Until the write's last chunk is committed, it waits for no gate.
    is_under_way: bool,
    gates: BTreeMap<GateId, GateOutcome>,
    pending: BTreeSet<GateId>,
    /// They are waited for like any other, but enforce nothing whatever they confirm.
    observers: BTreeSet<GateId>,
    /// How many requests each gate has cut, and how many of those are open.
    impacts: BTreeMap<GateId, (u64, u64)>,
    /// Zero, unless this is a repeat: gates may have told the first attempt what they cut.
    cut_if_unreported: Option<u64>,
    /// Also unknown if requests that an earlier stop cut may still be open.
    open_if_unreported: Option<u64>,
    /// The revision that gates must confirm, or 0.
    pub(super) through: u64,
    arrived: Instant,
    /// When every lease from before the write has run out.
    fence: Instant,
    /// When time alone decides the first gate that is still pending.
    pub(super) review_at: Instant,
}

/// How far time alone has made the log binding: every gate has applied that much, or denies everything.
#[derive(Debug, Default)]
pub(super) struct Settled {
    pub(super) revision: u64,
    /// Later revisions, each with its fence.
    next: VecDeque<(u64, Instant)>,
}

impl Plane {
    /// Starts to wait for a committed write. `now` must have been read after the first
    /// [`poll_outputs`](Self::poll_outputs) since the commit, which ends the leases from before it.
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
        let cut_if_unreported = (!written.is_repeat).then_some(0);
        let (gates, pending, observers, impacts) = Default::default();
        let mut wait = Wait {
            cut_if_unreported,
            open_if_unreported: cut_if_unreported
                .filter(|_| !were_stopped_before(&self.ledger, &tops, revision)),
            record,
            tops,
            is_under_way: self.ledger.is_under_way(revision),
            gates,
            pending,
            observers,
            impacts,
            through: 0,
            arrived,
            fence: now,
            review_at: now,
        };
        if let Some(through) = written.through.filter(|_| !wait.is_under_way) {
            // Its task may have ended in this very step.
            let through = entry.plan().map_or(through, |_| self.ledger.revision());
            self.expect_gates(&mut wait, through, now);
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
        self.waits.values().find(|wait| wait.record.revision == revision).map(Wait::record)
    }

    /// Whether that write binds every gate, for one that has no stored receipt and no wait here.
    pub fn is_binding(&self, entry: &Entry) -> bool {
        let (revision, meta) = (entry.header.revision, self.ledger.meta());
        let last = entry.plan().map_or(revision, |_| meta.task_ended_at);
        let was_awaited_here = !self.is_shared() && revision > self.started_at;
        !self.ledger.is_under_way(revision) && (was_awaited_here || last <= self.settled.revision)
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

    pub(super) fn take_impact(
        &mut self,
        gate: GateId,
        mut impact: wire::Impact,
    ) -> Result<(), Dismissal> {
        let fits = |it: &wire::CutRequest| {
            it.model.len() <= MAX_MODEL_BYTES && it.request_id.len() <= MAX_REQUEST_ID_BYTES
        };
        if impact.requests.len() > MAX_CUT_REQUESTS || !impact.requests.iter().all(fits) {
            return Err(Dismissal::Violation("it named too many requests, or too long a one"));
        }
        // Clients may choose both.
        for text in impact.requests.iter_mut().flat_map(|it| [&mut it.model, &mut it.request_id]) {
            *text = secret::redact(std::mem::take(text));
        }
        if self.is_shared() {
            self.roster.entry(gate).and_modify(|it| it.unsent_impacts.push(impact.clone()));
        }
        self.note_impact(gate, impact);
        Ok(())
    }

    pub(super) fn note_impact(&mut self, gate: GateId, impact: wire::Impact) {
        for wait in self.waits.values_mut().filter(|wait| wait.record.revision == impact.revision) {
            wait.record.name_requests(gate, &impact);
            wait.impacts.insert(gate, (impact.cut, impact.open));
        }
        self.outputs.push_back(Output::Impact(gate, impact));
    }

    /// A gate that has closed denies everything.
    pub(super) fn stop_waiting_for(&mut self, gate: GateId) {
        for wait in self.waits.values_mut() {
            if wait.pending.remove(&gate) {
                wait.gates.remove(&gate);
            }
        }
    }

    /// Has each write whose last chunk is now committed wait for the gates.
    pub(super) fn await_ended_tasks(&mut self, now: Instant) {
        let has_ended = |_: &WaitId, wait: &mut Wait| {
            wait.is_under_way && !self.ledger.is_under_way(wait.record.revision)
        };
        for (id, mut wait) in Vec::from_iter(self.waits.extract_if(.., has_ended)) {
            self.awaited = self.ledger.revision();
            self.expect_gates(&mut wait, self.awaited, now);
            self.waits.insert(id, wait);
            self.alert_peers();
        }
    }

    pub(super) fn finish_waits(&mut self, now: Instant) {
        let is_over = |_: &WaitId, wait: &mut Wait| wait.review(&self.roster, now);
        for (id, wait) in self.waits.extract_if(.., is_over) {
            let tokens_spent = spent(&self.ledger, &wait.tops);
            let record = ReceiptRecord { complete: true, tokens_spent, ..wait.record() };
            self.outputs.push_back(Output::Complete(id, record));
        }
        let (head, fence) = (self.ledger.revision(), self.fence(now));
        let Settled { revision, next } = &mut self.settled;
        while let Some((passed, _)) = next.pop_front_if(|(_, fence)| *fence <= now) {
            *revision = passed;
        }
        match next.back_mut() {
            Some((last, its_fence)) if fence <= *its_fence => *last = head,
            Some((last, _)) if *last == head => {}
            None if *revision == head => {}
            _ => next.push_back((head, fence + TICK)),
        }
    }

    fn expect_gates(&self, wait: &mut Wait, through: u64, now: Instant) {
        (wait.is_under_way, wait.through, wait.fence) = (false, through, self.fence(now));
        wait.record.note_lost_gates(&self.ledger);
        wait.observers = self.ledger.observers().map(|gate| gate.id).collect();
        let is_listed =
            |gate: &&Gate| gate.standing != Standing::Lost || self.ledger.observes(gate);
        for gate in self.ledger.gates().filter(is_listed) {
            let (name, id, outcome) = (gate.name.clone(), gate.id.to_string(), Outcome::Pending);
            let (latency_us, cut, open) = Default::default();
            wait.gates
                .insert(gate.id, GateOutcome { gate: name, id, outcome, latency_us, cut, open });
            wait.pending.extend((gate.standing != Standing::Lost).then_some(gate.id));
            if let Some(tracked) = self.roster.get(&gate.id)
                && tracked.confirmed >= Some(through)
            {
                wait.confirm(gate.id, tracked, 0, now);
            }
        }
    }
}

impl Wait {
    fn record(&self) -> ReceiptRecord {
        let gates = self.gates.iter().map(|(id, outcome)| match self.impacts.get(id) {
            _ if self.observers.contains(id) => GateOutcome {
                outcome: Outcome::Observing,
                cut: None,
                open: None,
                ..outcome.clone()
            },
            Some(&(cut, open)) => {
                GateOutcome { cut: Some(cut), open: Some(open), ..outcome.clone() }
            }
            None => outcome.clone(),
        });
        self.record.clone().with_gates(gates.collect())
    }

    /// A gate reports what it cut before it confirms, so silence on that means none.
    fn confirm(&mut self, id: GateId, tracked: &TrackedGate, lost_to: u64, now: Instant) {
        let Some(gate) = self.gates.get_mut(&id).filter(|it| it.outcome == Outcome::Pending) else {
            return;
        };
        if lost_to < self.record.revision {
            (gate.cut, gate.open) = (self.cut_if_unreported, self.open_if_unreported);
        }
        if now >= tracked.leases.end_unconfirmed(self.through) {
            (gate.outcome, gate.latency_us) = (Outcome::Confirmed, micros(self.arrived, now));
            self.pending.remove(&id);
        }
    }

    /// Decides the gates whose time has come, as far as the first that must still be waited for.
    /// Returns whether the wait is over.
    fn review(&mut self, roster: &BTreeMap<GateId, TrackedGate>, now: Instant) -> bool {
        self.review_at = now + TICK;
        while let Some(&id) = self.pending.first() {
            let tracked = roster.get(&id);
            let at = tracked.map_or(self.fence, |it| it.leases.end_unconfirmed(self.through));
            if now < at.min(self.fence) {
                self.review_at = at.min(self.fence);
                return false;
            }
            let has_confirmed = tracked.is_some_and(|it| it.confirmed >= Some(self.through));
            self.gates.entry(id).and_modify(|gate| {
                gate.outcome = if has_confirmed { Outcome::Confirmed } else { Outcome::Fenced };
                gate.latency_us = micros(self.arrived, now);
            });
            self.pending.remove(&id);
        }
        !self.is_under_way
    }
}

/// Whether a stop before that revision already reached any of these grants.
fn were_stopped_before(ledger: &Ledger, tops: &[GrantId], revision: u64) -> bool {
    let mut above = tops.iter().flat_map(|top| ledger.tree().ancestors(*top));
    above.any(|grant| grant.state() != State::Active && grant.stopped_at < revision)
}

fn micros(from: Instant, to: Instant) -> Option<u64> {
    to.since(from).as_micros().try_into().ok()
}
