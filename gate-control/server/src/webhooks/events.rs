//! Which entries of the log are events, and what a receiver is told. It is never told arguments.

use driver::Handle;
use jiff::{SignedDuration, Timestamp};
use ledger::{ApprovalStep, Entry, GrantId, Header, Ledger};
use model::api::State;
use model::problem::Result;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::present;
use crate::trail::{Names, Trail};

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
pub(super) async fn page(driver: &Handle, trail: &Trail, after: Option<Cursor>) -> Result<Page> {
    let meta = driver.read(|view| Ok(view.ledger.meta().clone())).await?;
    let after = after.filter(|it| it.history == meta.history && it.revision <= meta.revision);
    let (after, head) = (after.map_or(meta.started_at, |cursor| cursor.revision), meta.revision);
    let read = trail.read(move |store| {
        let known = store.read(after)?.into_iter().filter(|sealed| sealed.revision <= head);
        known.map(|sealed| Ok((sealed.open()?, sealed.hash.prefix()))).collect()
    });
    let entries: Vec<(Entry, u64)> = read.await?;
    let revision = entries.last().map_or(head, |(entry, _)| entry.header.revision);
    let stops = entries.iter().map(|(entry, _)| entry).filter(|entry| entry.is_stop());
    let named = stops.flat_map(|entry| stopped(entry).into_iter().chain(Names::needed_by(entry)));
    let at_limits = entries.iter().flat_map(|(entry, _)| &entry.changes);
    let named = named.chain(at_limits.filter_map(|change| Some(at_limit(&change.event)?.0)));
    let names = trail.names(driver, named.collect()).await?;
    let events = driver.read(move |view| {
        let events = entries.iter().flat_map(|(entry, at_hash)| {
            let Header { revision, at, .. } = entry.header;
            describe(view.ledger, &names, entry).map(move |(index, kind, data)| Event {
                id: format!("msg_{revision}_{at_hash:016x}_{index}"),
                body: json!({ "type": kind, "timestamp": at, "data": data }).to_string(),
                revision,
                is_stop: kind == STOP,
                at,
            })
        });
        Ok(events.filter(|event| event.is_worth_sending(view.now)).collect())
    });
    let end = Cursor { history: meta.history, revision };
    Ok(Page { events: events.await?, end, has_more: revision < head })
}

/// With the index of the change behind each.
fn describe(
    ledger: &Ledger,
    names: &Names,
    entry: &Entry,
) -> impl Iterator<Item = (usize, &'static str, Value)> {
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
    let limits = entry.changes.iter().enumerate().filter_map(|(index, change)| {
        let (grant, kind, mut data) = at_limit(&change.event)?;
        // Its key is no longer heard, so its silence is no news.
        let is_barred = ledger.state(grant).0.severity() >= State::Quarantined.severity();
        if is_barred && matches!(change.event, ledger::Event::Unattended { .. }) {
            return None;
        }
        let owner = ledger.tree().get(grant).map(|it| &it.details.owner);
        (data["grant"], data["owner"]) = (json!(names.of(grant)), json!(owner));
        Some((index, kind, data))
    });
    // A withdrawal has a type of its own.
    let is_stop = entry.is_stop() && !entry.events().is_empty();
    is_stop.then(|| (0, STOP, stop(names, entry))).into_iter().chain(approvals).chain(limits)
}

fn at_limit(event: &ledger::Event) -> Option<(GrantId, &'static str, Value)> {
    use ledger::Event::{BudgetExhausted, BudgetLow, Unattended};
    let kind = if matches!(event, BudgetLow { .. }) { "budget.low" } else { "budget.exhausted" };
    match *event {
        BudgetLow { grant, used, budget, resets_at }
        | BudgetExhausted { grant, used, budget, resets_at } => {
            Some((grant, kind, json!({ "used": used, "budget": budget, "resets_at": resets_at })))
        }
        Unattended { grant } => Some((grant, "grant.unattended", json!({}))),
        _ => None,
    }
}

fn stopped(entry: &Entry) -> Vec<GrantId> {
    entry.events().into_iter().flat_map(ledger::Event::subjects).take(NAMED_GRANTS).collect()
}

fn stop(names: &Names, entry: &Entry) -> Value {
    let mut grants = Vec::from_iter(stopped(entry).into_iter().map(|id| names.of(id)));
    grants.sort();
    // A request is a stop when it repeats a rejected action once too often.
    let action = entry.header.write.as_ref().map(|write| write.action.as_str());
    let action = action
        .filter(|_| entry.changes.iter().all(|it| it.event.approval().is_none()))
        .unwrap_or("pause");
    json!({
        "receipt": entry.header.revision,
        "action": action,
        "actor": present::actor_named(&entry.header.actor, |id| names.of(id)),
        "reason": entry.note.as_ref().and_then(|note| note.reason.as_ref()),
        "grants": grants,
        "model": entry.changes.first().and_then(|change| change.event.model()),
    })
}
