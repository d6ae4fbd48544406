//! A write's receipt: its entry, and what gates made of it.

use std::collections::BTreeSet;

use driver::{Committed, View};
use jiff::Timestamp;
use ledger::{Actor, Digest, Entry, Event, GrantId, Ledger, ScopeChange, TaskAction};
use model::api::{Action, CutRequest, Hold, Receipt, State};
use plane::ReceiptRecord;

use super::approvals::stopped_actions;
use super::{actor, states};

const UNENFORCED: &str = "Gates that only observe enforce nothing, so their requests go on. Give them \
                          a gate's token, or `haltgate gates forget` those that are gone.";

const LOOSENING: [Action; 7] = [
    Action::Resume,
    Action::Extend,
    Action::Renew,
    Action::TopUp,
    Action::SetBudget,
    Action::Edit,
    Action::Release,
];
const NAMED_HOLDS: usize = 10;

/// What a caller learns of a write that is committed.
#[derive(Debug)]
pub struct Done {
    pub receipt: Receipt,
    /// From the write's first attempt.
    pub nonce: Digest,
    /// The grants that it shows by id, since they have left memory.
    pub(crate) evicted: Vec<GrantId>,
}

pub fn done(committed: Committed<'_>) -> Done {
    let now = committed.entry.header.at;
    done_at(committed, now)
}

fn done_at(Committed { ledger, entry, record, nonce }: Committed<'_>, now: Timestamp) -> Done {
    let actor = if let Actor::Grant(id) = entry.header.actor { Some(id) } else { None };
    let named =
        record.grants.iter().copied().chain(actor).chain(record.requests.iter().map(|it| it.grant));
    let evicted = named.filter(|id| ledger.tree().get(*id).is_none()).collect();
    Done { receipt: receipt(ledger, entry, record, now), nonce, evicted }
}

/// A write's receipt as it now stands. If its control plane stopped while it was waiting, no gate's
/// outcome is known, and it is complete once every lease from before it has run out.
pub fn stored_receipt(view: &View<'_>, entry: &Entry, stored: Option<ReceiptRecord>) -> Done {
    let (ledger, revision) = (view.ledger, entry.header.revision);
    let known = stored.or_else(|| view.fleet.unfinished(revision));
    let gates_unknown = known.is_none() && !entry.events().is_empty();
    let record = known.unwrap_or_else(|| ReceiptRecord {
        complete: view.fleet.is_binding(entry),
        observers: ledger.observers().count() as u64,
        ..ReceiptRecord::draft(ledger, revision, &entry.events())
    });
    let done = done_at(Committed { ledger, entry, record, nonce: Digest::default() }, view.now);
    Done { receipt: Receipt { gates_unknown, ..done.receipt }, ..done }
}

fn receipt(ledger: &Ledger, entry: &Entry, record: ReceiptRecord, now: Timestamp) -> Receipt {
    let first = entry.changes.first().map(|change| &change.event);
    let is_unenforced = record.observers > 0 && entry.stops_inference();
    let given = |text: String| Some(text).filter(|text| !text.is_empty());
    let requests = record.requests.into_iter().map(|it| {
        let gate = record.gates.iter().find(|gate| gate.id == it.gate.to_string());
        CutRequest {
            gate: gate.map_or_else(|| it.gate.to_string(), |gate| gate.gate.clone()),
            grant: ledger.name_of(it.grant),
            model: given(it.model),
            request_id: given(it.request_id),
        }
    });
    Receipt {
        requests: requests.collect(),
        model: first.and_then(Event::model).map(str::to_owned),
        id: record.revision,
        action: entry.header.write.as_ref().map(|write| write.action.clone()).unwrap_or_default(),
        at: entry.header.at,
        actor: actor(ledger, &entry.header.actor),
        reason: entry.note.as_ref().and_then(|note| note.reason.clone()),
        complete: record.complete && !is_unenforced,
        observers: record.observers,
        grants: ledger.names_of(&record.grants),
        grants_affected: record.grants_affected,
        version: record.version,
        tokens_spent: record.tokens_spent,
        gates: record.gates,
        gates_unlisted: record.gates_unlisted,
        gates_unknown: false,
        gates_lost: record.gates_lost,
        lost_gates: record.lost_gates,
        still_held: still_held(ledger, entry, &record.grants, now),
        actions: entry.is_stop().then(|| stopped_actions(ledger, entry)),
        notice: if is_unenforced { Some(UNENFORCED) } else { first.and_then(notice) }
            .map(str::to_owned),
        key: None,
    }
}

/// Without this, a resume that has freed nothing would look like a success.
fn still_held(ledger: &Ledger, entry: &Entry, grants: &[GrantId], now: Timestamp) -> Vec<Hold> {
    let action = entry.header.write.as_ref().map_or("", |write| &write.action);
    let paused_models = ledger.meta().paused_models.keys();
    let switches = match action {
        "resume-all" => Vec::from_iter(paused_models.map(|it| Some(it.as_str()))),
        "resume-model" => Vec::from_iter(ledger.meta().fleet_paused.then_some(None)),
        _ if LOOSENING.iter().any(|it| it.as_str() == action) => {
            let own = grants.first().map(|id| ledger.scope_of(*id)).unwrap_or_default();
            paused_models.filter(|model| own.contains(model)).map(|it| Some(it.as_str())).collect()
        }
        _ => return Vec::new(),
    };
    let mut seen = BTreeSet::new();
    let states = grants.iter().map(|id| states::state(ledger, *id, now)).filter(|(state, from)| {
        let runs = matches!(state, State::Active | State::Throttled);
        !runs && !state.is_ended() && seen.insert(from.map(|it| it.id))
    });
    let holds = states.filter_map(|state| states::hold(ledger, state, now));
    switches.into_iter().map(states::switch_hold).chain(holds).take(NAMED_HOLDS).collect()
}

/// What a write does not do, though its name may suggest it.
fn notice(event: &Event) -> Option<&'static str> {
    match (TaskAction::of(event), event) {
        (Some(TaskAction::Pause | TaskAction::Revoke), _)
        | (
            _,
            Event::Completed { .. }
            | Event::Rotated { .. }
            | Event::Edited { scope: ScopeChange::Narrower, .. }
            | Event::FleetPaused
            | Event::ModelPaused { .. },
        ) => Some(
            "Output that was already delivered is not recalled, and output allowed just before \
             this stop may still be on its way.",
        ),
        (Some(TaskAction::Erase), _) => Some(
            "The text remains in earlier backups and exports, and in any replaced-*.db that a \
             restore left in the data folder. The reason for this erasure is kept.",
        ),
        _ => None,
    }
}
