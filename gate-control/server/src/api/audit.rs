//! The log as an audit trail, and the receipts kept beside it.

use std::time::Duration;

use axum::Json;
use driver::{Trail, View};
use jiff::Timestamp;
use model::api::{AuditEntry, AuditPage, AuditQuery, Code, Receipt, Role, Verification};
use model::problem::Result;
use model::time;
use serde::Serialize;
use serde_json::Value;
use serde_json::value::RawValue;
use state::ledger::{Change, Details, Entry, Event, GrantId, Ledger, Permission, Principal};
use store::records::AsRecord;
use store::{Head, StoreError};

use super::caller::Caller;
use super::http::{Answer, MAX_WAIT, Path, Query};
use crate::present;

/// The fields of events that hold a secret's digest, or a digest that is keyed with a secret. With
/// either, a guess at an adopted key could be tested offline.
const DIGEST_FIELDS: [&str; 2] = ["digest", "process"];

pub(super) async fn receipt(caller: Caller, Path(id): Path<u64>) -> Answer<Json<Receipt>> {
    Ok(Json(
        caller
            .read_view(Permission::ReadFleet, move |view, _| {
                present::stored_receipt(view.ledger, view.trail, id)
            })
            .await?,
    ))
}

/// Following is a long poll. Each page is authorized afresh, so a revoked token stops following.
pub(super) async fn list(
    caller: Caller,
    Query(query): Query<AuditQuery>,
) -> Answer<Json<AuditPage>> {
    let read = || {
        let query = query.clone();
        caller
            .read_view(Permission::ReadFleet, move |view, principal| page(view, &principal, &query))
    };
    let mut page = read().await?;
    if page.head <= query.after && query.wait_ms > 0 {
        let timeout = Duration::from_millis(query.wait_ms).min(MAX_WAIT);
        _ = tokio::time::timeout(timeout, caller.driver.passed(query.after)).await;
        page = read().await?;
    }
    Ok(Json(page))
}

pub(super) async fn verify(caller: Caller) -> Answer<Json<Verification>> {
    let span = caller.read_view(Permission::ReadFleet, |view, _| {
        Ok((view.trail.start()?, view.ledger.revision()))
    });
    let (start, end) = span.await?;
    let (mut verified, mut problem) = (start, None);
    while problem.is_none() && verified.0 < end {
        (verified, problem) = caller
            .read_view(Permission::ReadFleet, move |view, _| verify_page(view.trail, verified))
            .await?;
    }
    Ok(Json(Verification {
        valid: problem.is_none(),
        pruned: start.0,
        entries: verified.0 - start.0,
        hash: verified.1.to_string(),
        problem,
    }))
}

fn verify_page(trail: Trail<'_>, mut verified: Head) -> Result<(Head, Option<String>)> {
    let problem = match trail.verify_page(&mut verified) {
        Ok(()) if verified.0 >= trail.head().0 && verified != trail.head() => {
            Some("the log does not end where the running control plane left it".to_owned())
        }
        Ok(()) => None,
        Err(StoreError::Damaged(_)) if trail.start()?.0 > verified.0 => {
            return Err(Code::Unavailable.because("the trail was pruned meanwhile; try again"));
        }
        Err(StoreError::Damaged(problem)) => Some(problem),
        Err(error) => return Err(error.into()),
    };
    Ok((verified, problem))
}

fn page(view: &View<'_>, principal: &Principal, query: &AuditQuery) -> Result<AuditPage> {
    let filter = Filter::new(view, principal, query)?;
    let sees_digests = matches!(principal, Principal::Token { role: Role::Admin, .. });
    let (read, head) = (view.trail.page(query.after)?, view.ledger.revision());
    let pruned = read.first().map_or(head, |first| first.revision - 1).saturating_sub(query.after);
    let mut page = AuditPage { entries: Vec::new(), next: head, head, pruned };
    for sealed in read {
        page.next = sealed.revision;
        let entry = sealed.open()?;
        let actor = present::actor(view.ledger, &entry.header.actor);
        if filter.passes(view.ledger, &entry, &actor) {
            let mut events = Vec::from_iter(
                entry.changes.iter().map(|change| describe(view.ledger, &entry, change)),
            );
            for event in events.iter_mut().filter_map(Value::as_object_mut) {
                event.retain(|field, _| sees_digests || !DIGEST_FIELDS.contains(&field.as_str()));
            }
            if query
                .kind
                .as_ref()
                .is_none_or(|kind| events.iter().any(|event| event["kind"] == **kind))
            {
                page.entries.push(AuditEntry {
                    revision: sealed.revision,
                    at: entry.header.at,
                    actor,
                    reason: entry.note.and_then(|note| note.reason),
                    events,
                    has_receipt: entry.header.write.is_some(),
                    // The hash tests no guess without it: a body that depends on a chosen key also
                    // holds a random nonce or a salted digest, which nothing else shows.
                    body: if sees_digests { sealed.body } else { String::new() },
                    hash: sealed.hash.to_string(),
                });
            }
        }
    }
    Ok(page)
}

struct Filter<'a> {
    grant: Option<GrantId>,
    actor: Option<&'a str>,
    times: std::ops::RangeInclusive<Timestamp>,
    usage: bool,
}

impl<'a> Filter<'a> {
    fn new(view: &View<'_>, principal: &Principal, query: &'a AuditQuery) -> Result<Self> {
        let time = |field, text: &Option<String>| {
            text.as_ref().map(|text| time::before(view.now, field, text)).transpose()
        };
        let (since, until) = (time("since", &query.since)?, time("until", &query.until)?);
        Ok(Self {
            grant: query
                .grant
                .as_ref()
                .map(|name| view.ledger.find(principal, name))
                .transpose()?
                .map(|grant| grant.id),
            actor: query.actor.as_deref(),
            times: since.unwrap_or(Timestamp::MIN)..=until.unwrap_or(Timestamp::MAX),
            usage: query.usage || query.kind.as_deref() == Some("accounted"),
        })
    }

    /// A grant's trail includes the grants below it.
    fn passes(&self, ledger: &Ledger, entry: &Entry, actor: &str) -> bool {
        let events = || entry.changes.iter().map(|change| &change.event);
        let is_under =
            |top| events().filter_map(Event::grant).any(|id| ledger.tree().is_within(id, top));
        let is_actor = |wanted| {
            actor == wanted || actor.split_once(':').is_some_and(|(_, name)| name == wanted)
        };
        self.times.contains(&entry.header.at)
            && self.actor.is_none_or(is_actor)
            && self.grant.is_none_or(is_under)
            && (self.usage || !events().all(|event| matches!(event, Event::Accounted { .. })))
    }
}

/// The event as it is stored, with its grant's name and the text that it set.
fn describe(ledger: &Ledger, entry: &Entry, change: &Change) -> Value {
    #[derive(Serialize)]
    struct Described<'a> {
        #[serde(flatten)]
        event: AsRecord<&'a Event>,
        #[serde(flatten)]
        details: Option<AsRecord<&'a Details>>,
        #[serde(skip_serializing_if = "Option::is_none")]
        action: Option<&'a RawValue>,
        /// What a person said of a decision, or an agent of an outcome.
        #[serde(skip_serializing_if = "Option::is_none")]
        remark: Option<&'a String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        name: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        selector: Option<&'a String>,
    }

    let said = change.approval_text();
    let described = Described {
        event: AsRecord(&change.event),
        details: change.details().map(AsRecord),
        action: said.and_then(|said| serde_json::from_str(&said.request.as_ref()?.json).ok()),
        remark: said.and_then(|said| said.reason.as_ref().or(said.detail.as_ref())),
        name: change.event.grant().map(|id| ledger.name_of(id)),
        selector: entry.note.as_ref().and_then(|note| note.selector.as_ref()),
    };
    serde_json::to_value(described).unwrap_or_default()
}
