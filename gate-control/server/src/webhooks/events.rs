//! Which entries of the log are events, and what a receiver is told. It is never told arguments.

use driver::View;
use jiff::{SignedDuration, Timestamp};
use model::problem::Result;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use state::ledger::{self, ApprovalStep, Command, Entry, Ledger};

use crate::present;

const WORTH_SENDING_FOR: SignedDuration = SignedDuration::from_hours(72);
const STOP: &str = "stop.committed";
const NAMED_GRANTS: usize = 100;

#[derive(Clone, Debug)]
pub(super) struct Event {
    /// The same on every attempt, and from every replica.
    pub(super) id: String,
    pub(super) body: String,
    pub(super) revision: u64,
    pub(super) is_stop: bool,
    at: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Cursor {
    pub(super) history: u64,
    pub(super) revision: u64,
}

pub(super) struct Page {
    pub(super) events: Vec<Event>,
    pub(super) end: Cursor,
    pub(super) has_more: bool,
}

impl Event {
    pub(super) fn is_worth_sending(&self, now: Timestamp) -> bool {
        now.duration_since(self.at) < WORTH_SENDING_FOR
    }
}

/// Without a cursor in this history, it begins at the latest start.
pub(super) fn page(view: &View<'_>, after: Option<Cursor>) -> Result<Page> {
    let meta = view.ledger.meta();
    let after = after.filter(|it| it.history == meta.history && it.revision <= meta.revision);
    let (mut events, mut revision) = (Vec::new(), meta.revision);
    for sealed in view.trail.page(after.map_or(meta.started_at, |cursor| cursor.revision))? {
        let (entry, at_hash) = (sealed.open()?, sealed.hash.prefix());
        revision = sealed.revision;
        let at = entry.header.at;
        events.extend(describe(view.ledger, &entry).map(|(index, kind, data)| Event {
            id: format!("msg_{revision}_{at_hash:016x}_{index}"),
            body: json!({ "type": kind, "timestamp": at, "data": data }).to_string(),
            revision,
            is_stop: kind == STOP,
            at,
        }));
    }
    events.retain(|event| event.is_worth_sending(view.now));
    let end = Cursor { history: meta.history, revision };
    Ok(Page { events, end, has_more: revision < meta.revision })
}

/// With the index of the change behind each.
fn describe(ledger: &Ledger, entry: &Entry) -> impl Iterator<Item = (usize, &'static str, Value)> {
    let approvals = entry.changes.iter().enumerate().filter_map(|(index, change)| {
        let ledger::Event::Approval { approval, step, .. } = &change.event else { return None };
        let kind = match step {
            ApprovalStep::Requested(terms) if terms.ask().is_some() => "approval.pending",
            ApprovalStep::Escalated => "approval.escalated",
            ApprovalStep::Reassigned { .. } => "approval.reassigned",
            ApprovalStep::Withdrawn => "approval.withdrawn",
            _ => return None,
        };
        let approval = ledger.approvals().get(*approval)?;
        let it = present::approval(ledger, approval);
        let mut data = json!({
            "id": it.id, "grant": it.grant, "owner": it.owner, "tool": approval.tool(),
            "approver": it.approver, "backup": it.backup, "deadline": it.deadline,
        });
        if *step == ApprovalStep::Withdrawn {
            (data["actor"], data["reason"]) = (json!(it.withdrawn_by), json!(it.reason));
        }
        Some((index, kind, data))
    });
    // A withdrawal has a type of its own.
    let is_stop = entry.is_stop() && !entry.events().is_empty();
    is_stop.then(|| (0, STOP, stop(ledger, entry))).into_iter().chain(approvals)
}

fn stop(ledger: &Ledger, entry: &Entry) -> Value {
    let events = entry.events();
    let named = Vec::from_iter(events.iter().filter_map(|it| it.grant()).take(NAMED_GRANTS));
    // A request is a stop when it repeats a rejected action once too often.
    let action = entry.header.write.as_ref().map(|write| write.action.as_str());
    let action = action.filter(|action| Command::is_stop_named(action)).unwrap_or("pause");
    json!({
        "receipt": entry.header.revision,
        "action": action,
        "actor": present::actor(ledger, &entry.header.actor),
        "reason": entry.note.as_ref().and_then(|note| note.reason.as_ref()),
        "grants": ledger.names_of(&named),
    })
}
