//! The log as an audit trail, and the receipts kept beside it.

use std::time::Duration;

use axum::Json;
use driver::View;
use jiff::Timestamp;
use ledger::{Change, Details, Entry, Event, GrantId, Permission, Principal, TrailKey};
use model::api::{AuditEntry, AuditPage, AuditQuery, Code, Receipt, Role, Verification};
use model::problem::Result;
use model::time;
use serde::Serialize;
use serde_json::Value;
use serde_json::value::RawValue;
use store::records::AsRecord;
use store::{Found, Head, Reader, Sealed, StoreError};

use super::caller::Caller;
use super::http::{Answer, MAX_WAIT, Path, Query};
use crate::present;
use crate::present::Done;
use crate::trail::Names;

/// The fields of events that hold a secret's digest, or a digest that is keyed with a secret. With
/// either, a guess at an adopted key could be tested offline.
const DIGEST_FIELDS: [&str; 2] = ["digest", "process"];
const SEARCHES_PER_PAGE: usize = 4;
const FEW_ENTRIES: usize = 32;

pub(super) async fn receipt(caller: Caller, Path(id): Path<u64>) -> Answer<Json<Receipt>> {
    // Looked at first, since a receipt is handed to the store as its wait ends.
    let waiting = move |view: &View<'_>, principal: Principal| {
        Ok((view.head.0, view.fleet.unfinished(id), principal.top()))
    };
    let (head, waiting, top) = caller.read_view(Permission::ReadActivity, waiting).await?;
    let (entry, stored) =
        caller.trail.read(move |store| Ok((store.entry(id)?, store.receipt(id)?))).await?;
    let within =
        entry.as_ref().and_then(|it| it.header.write.as_ref()?.within).filter(|_| top.is_some());
    let names = caller.trail.names(&caller.driver, within.into_iter().collect()).await?;
    let Some(entry) = entry.filter(|entry| id <= head && has_receipt_for(top, &names, entry))
    else {
        let message = format!(
            "there is no receipt {id}; a receipt's id is its write's revision in `haltgate audit`"
        );
        return Err(Code::NotFound.because(message).into());
    };
    let show = move |view: &View<'_>| Ok(present::stored_receipt(view, &entry, stored.or(waiting)));
    let Done { mut receipt, evicted, .. } = caller.driver.read(show).await?;
    caller.trail.name_evicted(&mut receipt, evicted).await;
    Ok(Json(receipt))
}

/// A write that went beyond a confined token's tree has figures and a reason that are not its own.
fn has_receipt_for(top: Option<GrantId>, names: &Names, entry: &Entry) -> bool {
    entry.header.write.as_ref().is_some_and(|write| {
        top.is_none_or(|top| write.within.is_some_and(|within| names.is_within(within, top)))
    })
}

/// Following is a long poll. Each page is authorized afresh, so a revoked token stops following.
pub(super) async fn list(
    caller: Caller,
    Query(query): Query<AuditQuery>,
) -> Answer<Json<AuditPage>> {
    let mut found = page(&caller, &query).await?;
    if found.head <= query.after && query.wait_ms > 0 {
        let timeout = Duration::from_millis(query.wait_ms).min(MAX_WAIT);
        _ = tokio::time::timeout(timeout, caller.driver.passed(query.after)).await;
        found = page(&caller, &query).await?;
    }
    Ok(Json(found))
}

pub(super) async fn verify(caller: Caller) -> Answer<Json<Verification>> {
    let end = caller.read_view(Permission::ReadFleet, |view, _| Ok(view.head)).await?;
    let start = caller.trail.read(|store| store.start()).await?;
    let (mut verified, mut problem) = (start, None);
    while problem.is_none() && verified.0 < end.0 {
        problem = verify_page(&caller, &mut verified, end).await?;
    }
    if problem.is_some() && caller.trail.read(|store| store.start()).await?.0 > verified.0 {
        return Err(Code::Unavailable.because("the trail was pruned meanwhile; try again").into());
    }
    Ok(Json(Verification {
        valid: problem.is_none(),
        pruned: start.0,
        entries: verified.0 - start.0,
        hash: verified.1.to_string(),
        problem,
    }))
}

/// Moves `verified` along as far as the next page is sound, and says what is wrong after that.
async fn verify_page(caller: &Caller, verified: &mut Head, end: Head) -> Result<Option<String>> {
    caller.read(Permission::ReadFleet, |_, _| Ok(())).await?;
    let after = verified.0;
    let read = caller.trail.read(move |store| match store.read(after) {
        Err(StoreError::Damaged(problem)) => Ok(Err(problem)),
        page => page.map(Ok),
    });
    let page = match read.await? {
        Ok(page) if page.is_empty() => {
            return Ok(Some(format!("revision {} is missing", after + 1)));
        }
        Ok(page) => page,
        Err(problem) => return Ok(Some(problem)),
    };
    // A body that cannot be read fails its check below.
    let textless = page.iter().flat_map(|sealed| sealed.grants_without_text().unwrap_or_default());
    let names = caller.trail.names(&caller.driver, textless.collect()).await?;
    for sealed in page.iter().take_while(|sealed| sealed.revision <= end.0) {
        if let Err(problem) = sealed.verify(*verified, |id| names.is_erased(id)) {
            return Ok(Some(problem.to_string()));
        }
        *verified = (sealed.revision, sealed.hash);
    }
    let ends_elsewhere = verified.0 == after || (verified.0 == end.0 && *verified != end);
    Ok(ends_elsewhere
        .then(|| "the log does not end where the running control plane left it".into()))
}

async fn page(caller: &Caller, query: &AuditQuery) -> Result<AuditPage> {
    let (filter, after) = (Filter::new(caller, query).await?, query.after);
    let key = filter.grant.map(TrailKey::grant).or(filter.kind.map(TrailKey::kind));
    let (head, top) = (filter.head, filter.top);
    let read = move |store: &dyn Reader| {
        let Found { entries, through } = search(store, key, after)?;
        let known = entries.into_iter().filter(|sealed| sealed.revision <= head);
        let opened = known.map(|sealed| Ok((sealed.open()?, sealed)));
        let mut opened = opened.collect::<Result<Vec<_>, StoreError>>()?;
        if top.is_none() {
            note_chunks(store, opened.iter_mut().map(|(entry, _)| entry))?;
        }
        Ok((opened, through, store.start()?.0))
    };
    let (found, through, start) = caller.trail.read(read).await?;
    let named = found.iter().flat_map(|(entry, _)| Names::needed_by(entry));
    let names = caller.trail.names(&caller.driver, named.collect()).await?;
    let show = |(mut entry, sealed): (Entry, Sealed)| {
        let has_receipt = has_receipt_for(top, &names, &entry);
        if let Some(top) = top.filter(|_| !has_receipt) {
            entry.changes.retain(|it| it.event.grant().is_some_and(|id| names.is_within(id, top)));
            entry.note = None;
        }
        let actor = present::actor_named(&entry.header.actor, |id| names.of(id));
        filter.passes(&names, &entry, &actor).then(|| {
            let mut events =
                Vec::from_iter(entry.changes.iter().map(|it| describe(&names, &entry, it)));
            for event in events.iter_mut().filter_map(Value::as_object_mut) {
                event.retain(|field, _| {
                    filter.sees_digests || !DIGEST_FIELDS.contains(&field.as_str())
                });
            }
            AuditEntry {
                revision: sealed.revision,
                at: entry.header.at,
                actor,
                reason: entry.note.and_then(|note| note.reason),
                events,
                has_receipt,
                // The hash tests no guess without it: a body that depends on a chosen key also holds a
                // random nonce or a salted digest, which nothing else shows.
                body: if filter.sees_digests { sealed.body } else { String::new() },
                hash: sealed.hash.to_string(),
            }
        })
    };
    let next = if through > after { through.min(head) } else { head };
    let entries = found.into_iter().filter_map(show).collect();
    Ok(AuditPage { entries, next, head, pruned: start.saturating_sub(after) })
}

/// The next page. With a key, it goes on a little while it has found few.
fn search(store: &dyn Reader, key: Option<TrailKey>, after: u64) -> Result<Found, StoreError> {
    let Some(key) = key else {
        let entries = store.read(after)?;
        return Ok(Found { through: entries.last().map_or(after, |last| last.revision), entries });
    };
    let mut found = Found { entries: Vec::new(), through: after };
    for _ in 0..SEARCHES_PER_PAGE {
        let Found { entries, through } = store.find(key, found.through)?;
        let has_moved = through > found.through;
        found.entries.extend(entries);
        found.through = found.through.max(through);
        if !has_moved || found.entries.len() >= FEW_ENTRIES {
            break;
        }
    }
    Ok(found)
}

/// Gives each chunk of a write that write's reason, which a search by grant would otherwise miss.
fn note_chunks<'a>(
    store: &dyn Reader,
    entries: impl Iterator<Item = &'a mut Entry>,
) -> Result<(), StoreError> {
    let mut last = (0, None);
    for (task, chunk) in entries.filter_map(|entry| Some((entry.continues()?, entry))) {
        if last.0 != task {
            last = (task, store.entry(task)?.and_then(|first| first.note));
        }
        chunk.note.clone_from(&last.1);
    }
    Ok(())
}

struct Filter<'a> {
    head: u64,
    sees_digests: bool,
    /// That of a confined token.
    top: Option<GrantId>,
    grant: Option<GrantId>,
    actor: Option<&'a str>,
    kind: Option<&'a str>,
    times: std::ops::RangeInclusive<Timestamp>,
    shows_routine: bool,
}

impl<'a> Filter<'a> {
    async fn new(caller: &Caller, query: &'a AuditQuery) -> Result<Self> {
        let named = query.grant.clone();
        let look = move |view: &View<'_>, principal| {
            let grant = named.map(|name| view.ledger.find(&principal, &name).map(|it| it.id));
            Ok((view.head.0, view.now, principal, grant))
        };
        let (head, now, principal, grant) =
            caller.read_view(Permission::ReadActivity, look).await?;
        let grant = match grant.zip(query.grant.as_ref()) {
            Some((Err(absent), name)) => Some(caller.find_evicted(name, absent).await?.id),
            found => found.and_then(|(id, _)| id.ok()),
        };
        let time = |field, text: &Option<String>| {
            text.as_ref().map(|text| time::before(now, field, text)).transpose()
        };
        let (since, until) = (time("since", &query.since)?, time("until", &query.until)?);
        Ok(Self {
            head,
            sees_digests: matches!(principal, Principal::Token { role: Role::Admin, .. }),
            top: principal.top(),
            grant: grant.or(principal.top()),
            actor: query.actor.as_deref(),
            kind: query.kind.as_deref(),
            times: since.unwrap_or(Timestamp::MIN)..=until.unwrap_or(Timestamp::MAX),
            shows_routine: query.usage || query.kind.is_some(),
        })
    }

    /// A grant's trail includes the grants below it.
    fn passes(&self, names: &Names, entry: &Entry, actor: &str) -> bool {
        let events = || entry.changes.iter().map(|change| &change.event);
        let is_under = |top| {
            events().filter_map(Event::grant).any(|id| names.is_within(id, top))
                || entry.plan().is_some_and(|plan| plan.top.contains(&top))
        };
        let is_actor = |wanted| {
            actor == wanted || actor.split_once(':').is_some_and(|(_, name)| name == wanted)
        };
        let is_routine =
            |event: &Event| matches!(event, Event::Accounted { .. } | Event::Evicted { .. });
        self.times.contains(&entry.header.at)
            && self.actor.is_none_or(is_actor)
            && self.kind.is_none_or(|kind| events().any(|event| event.kind() == kind))
            && self.grant.is_none_or(is_under)
            && (self.shows_routine || !events().all(is_routine))
    }
}

/// The event as it is stored, with its grant's name and the text that it set.
fn describe(names: &Names, entry: &Entry, change: &Change) -> Value {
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
        name: change.event.grant().map(|id| names.of(id)),
        selector: entry.note.as_ref().and_then(|note| note.selector.as_ref()),
    };
    serde_json::to_value(described).unwrap_or_default()
}
