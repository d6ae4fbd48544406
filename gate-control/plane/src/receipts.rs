//! What a receipt says of a write: the grants that it reaches, and what gates made of it.

use std::collections::BTreeMap;

use gate_protocol::wire;
use ledger::{Event, GateId, GrantId, Ledger, TaskAction};
use model::api::{GateOutcome, Outcome};

/// How many of the affected grants a receipt names.
const NAMED_GRANTS: usize = 1000;
/// Up to this many gates, a receipt lists them all.
const LISTED_GATES: usize = 32;

const NAMED_LOST_GATES: usize = 8;
/// How many of the requests that were cut.
const NAMED_REQUESTS: usize = 100;

/// The part of a receipt that is not in the log. It names grants by id, so erasure reaches it.
#[derive(Clone, Debug, Default)]
pub struct ReceiptRecord {
    pub revision: u64,
    pub complete: bool,
    pub grants: Vec<GrantId>,
    pub grants_affected: u64,
    pub version: Option<u64>,
    pub tokens_spent: u64,
    /// In a large fleet, only the slowest, and those that did not confirm or that cut something.
    pub gates: Vec<GateOutcome>,
    /// How many more have confirmed.
    pub gates_unlisted: u64,
    /// How many gates enforce nothing, whether they are listed or not.
    pub observers: u64,
    /// How many others were lost already, and the names of the first.
    pub gates_lost: u64,
    pub lost_gates: Vec<String>,
    pub requests: Vec<CutRequest>,
}

/// Its texts are empty if the engine gave none.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CutRequest {
    pub gate: GateId,
    pub grant: GrantId,
    pub model: String,
    pub request_id: String,
}

impl ReceiptRecord {
    /// What these events reach, with nothing yet from any gate.
    pub fn draft(ledger: &Ledger, revision: u64, events: &[&Event]) -> Self {
        Self::draft_under(&tops(ledger, events), ledger, revision, events)
    }

    pub(super) fn draft_under(
        tops: &[GrantId],
        ledger: &Ledger,
        revision: u64,
        events: &[&Event],
    ) -> Self {
        let tree = ledger.tree();
        let mut record = Self { revision, tokens_spent: spent(ledger, tops), ..Self::default() };
        let retiring = events.first().is_some_and(|event| retires(event));
        let reached = |&top: &GrantId| {
            let below = tree.subtree(top).skip(1).filter(move |it| retiring || it.is_current());
            [top].into_iter().chain(below.map(|grant| grant.id))
        };
        // A large tree is not walked. Its running count leaves out those that had ended before.
        let count = |top: &GrantId| match reached(top).take(NAMED_GRANTS + 1).count() {
            few @ ..=NAMED_GRANTS => few as u64,
            many => tree.get(*top).map_or(0, |it| 1 + it.live_below).max(many as u64),
        };
        let (alone, trees): (Vec<&Event>, Vec<&Event>) =
            events.iter().partition(|event| reaches_one_grant(event));
        let trees = if alone.is_empty() { tops } else { &self::tops(ledger, &trees) };
        let alone = || alone.iter().flat_map(|event| event.subjects());
        record.grants = alone().chain(trees.iter().flat_map(reached)).take(NAMED_GRANTS).collect();
        let imported =
            if let [Event::ImportAccepted { grants }, ..] = events { *grants } else { 0 };
        record.grants_affected = match events {
            [Event::TaskBegun { plan }] if retiring => plan.grants.len() as u64,
            _ => imported + alone().count() as u64 + trees.iter().map(count).sum::<u64>(),
        };
        record
    }

    pub(super) fn note_lost_gates(&mut self, ledger: &Ledger) {
        let lost = || ledger.lost_gates().filter(|gate| !ledger.observes(gate));
        self.gates_lost = lost().count() as u64;
        self.lost_gates = lost().take(NAMED_LOST_GATES).map(|gate| gate.name.clone()).collect();
    }

    pub fn note_impacts(&mut self, impacts: impl IntoIterator<Item = (GateId, wire::Impact)>) {
        let impacts =
            BTreeMap::from_iter(impacts.into_iter().map(|(id, it)| (id.to_string(), (id, it))));
        for outcome in &mut self.gates {
            if let Some((_, impact)) = impacts.get(&outcome.id) {
                (outcome.cut, outcome.open) = (Some(impact.cut), Some(impact.open));
            }
        }
        impacts.values().for_each(|(gate, impact)| self.name_requests(*gate, impact));
    }

    /// A gate's list only grows, so a later one replaces an earlier.
    pub(super) fn name_requests(&mut self, gate: GateId, impact: &wire::Impact) {
        if !impact.requests.is_empty() {
            self.requests.retain(|it| it.gate != gate);
            let named =
                impact.requests.iter().take(NAMED_REQUESTS.saturating_sub(self.requests.len()));
            self.requests.extend(named.cloned().map(
                |wire::CutRequest { grant, model, request_id }| CutRequest {
                    gate,
                    grant: GrantId(grant),
                    model,
                    request_id,
                },
            ));
        }
    }

    pub(super) fn with_gates(mut self, mut gates: Vec<GateOutcome>) -> Self {
        let mut observers = 0;
        gates.retain(|it| {
            observers += usize::from(it.outcome == Outcome::Observing);
            it.outcome != Outcome::Observing || observers <= LISTED_GATES
        });
        self.observers = observers as u64;
        let all = gates.len();
        if all > LISTED_GATES {
            let slowest = gates.iter().max_by_key(|it| it.latency_us).map(|it| it.id.clone());
            gates.retain(|it| {
                it.outcome != Outcome::Confirmed
                    || it.cut > Some(0)
                    || slowest.as_ref() == Some(&it.id)
            });
        }
        self.gates = gates;
        self.gates.sort_by(|one, other| one.gate.cmp(&other.gate));
        self.gates_unlisted = (all - self.gates.len()) as u64;
        self
    }
}

/// The topmost grants that the events reach, sorted.
pub(super) fn tops(ledger: &Ledger, events: &[&Event]) -> Vec<GrantId> {
    match events {
        [Event::FleetPaused | Event::FleetResumed] => {
            let roots = ledger.tree().iter().filter(|it| it.parent.is_none() && it.is_current());
            roots.filter(|root| root.ending.is_none()).map(|root| root.id).collect()
        }
        [event @ Event::TaskBegun { plan }] if retires(event) => {
            Vec::from_iter(plan.top.last().copied())
        }
        _ => ledger.tree().topmost(events.iter().flat_map(|event| event.subjects())),
    }
}

pub(super) fn spent(ledger: &Ledger, tops: &[GrantId]) -> u64 {
    let tops = tops.iter().filter_map(|top| ledger.tree().get(*top));
    tops.map(|grant| grant.usage.spent).fold(0, u64::saturating_add)
}

fn retires(event: &Event) -> bool {
    matches!(TaskAction::of(event), Some(TaskAction::Archive | TaskAction::Erase))
}

/// Whether the grants below are left as they were, unless they have events of their own.
fn reaches_one_grant(event: &Event) -> bool {
    matches!(event, Event::Rotated { .. })
        || matches!(TaskAction::of(event), Some(TaskAction::Release | TaskAction::Transfer))
}

/// Keeps the requests that an earlier report named, if the later one leaves them out.
pub fn merge_impact(known: &mut wire::Impact, mut later: wire::Impact) {
    if later.requests.is_empty() {
        later.requests = std::mem::take(&mut known.requests);
    }
    *known = later;
}
