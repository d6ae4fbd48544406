//! The log as an audit trail, read a page at a time in either direction.

mod events;
mod filter;
mod verify;

use std::time::{Duration, Instant};

use axum::Json;
use jiff::Timestamp;
use ledger::{Entry, TrailKey};
use model::api::{AuditEntry, AuditPage, AuditQuery};
use model::problem::Result;
use store::{Found, Reader, Sealed, StoreError};

use self::events::Subjects;
use self::filter::Filter;
pub(super) use self::verify::verify;
use super::caller::Caller;
use super::http::{Answer, MAX_WAIT, Query};
use super::receipts::has_receipt_for;
use crate::present;
use crate::trail::Names;

const SEARCHES_PER_PAGE: usize = 4;
const FEW_ENTRIES: usize = 32;
const LONGEST_SCAN: Duration = Duration::from_millis(100);

/// Following is a long poll. Each page is authorized afresh, so a revoked token stops following.
pub(super) async fn list(
    caller: Caller,
    Query(query): Query<AuditQuery>,
) -> Answer<Json<AuditPage>> {
    let (began, mut found) = (Instant::now(), page(&caller, &query).await?);
    // Where the log has no index, one page scans little of it.
    while query.before.is_some()
        && found.entries.is_empty()
        && found.next > 0
        && began.elapsed() < LONGEST_SCAN
    {
        let head = found.head;
        found = AuditPage {
            head,
            ..page(&caller, &AuditQuery { before: Some(found.next), ..query.clone() }).await?
        };
    }
    if found.head <= query.after && query.wait_ms > 0 {
        let timeout = Duration::from_millis(query.wait_ms).min(MAX_WAIT);
        _ = tokio::time::timeout(timeout, caller.driver.passed(query.after)).await;
        found = page(&caller, &query).await?;
    }
    Ok(Json(found))
}

async fn page(caller: &Caller, query: &AuditQuery) -> Result<AuditPage> {
    let (filter, after, before) = (Filter::new(caller, query).await?, query.after, query.before);
    let (keys, head, until, is_confined) =
        (filter.keys(), filter.head, filter.latest_time(), filter.top.is_some());
    let read = move |store: &dyn Reader| {
        let start = store.start()?.0;
        let Found { entries, through } = match before {
            None => search(store, &keys, after)?,
            Some(before) if before <= head => search_backwards(store, &keys, before)?,
            Some(_) => {
                search_backwards(store, &keys, first_later_than(store, until, start, head)?)?
            }
        };
        let known = entries.into_iter().filter(|it| it.revision > after && it.revision <= head);
        let opened = known.map(|sealed| Ok((sealed.open()?, sealed)));
        let mut opened = opened.collect::<Result<Vec<_>, StoreError>>()?;
        if !is_confined {
            note_chunks(store, opened.iter_mut().map(|(entry, _)| entry))?;
        }
        Ok((opened, through, start))
    };
    let (mut found, through, start) = caller.trail.read(read).await?;
    let creation =
        found.iter().find(|(entry, _)| filter.creates_subject(entry)).map(|it| it.1.revision);
    found.retain(|(_, sealed)| Some(sealed.revision) >= creation);
    let (next, pruned) = match before {
        None => {
            (if through > after { through.min(head) } else { head }, start.saturating_sub(after))
        }
        Some(_)
            if creation.is_some()
                || found.iter().any(|(entry, _)| filter.is_long_before(entry)) =>
        {
            (0, 0)
        }
        Some(_) if through.saturating_sub(1) <= start.max(after) => {
            (0, start.saturating_sub(after))
        }
        Some(_) => (through, 0),
    };
    Ok(AuditPage { entries: show(caller, &filter, found).await?, next, head, pruned })
}

/// Those that the filter wants, as the caller may see them.
async fn show(
    caller: &Caller,
    filter: &Filter<'_>,
    found: Vec<(Entry, Sealed)>,
) -> Result<Vec<AuditEntry>> {
    let named = found.iter().flat_map(|(entry, _)| Names::needed_by(entry));
    let names = caller.trail.names(&caller.driver, named.collect()).await?;
    let wanted = Vec::from_iter(found.into_iter().filter_map(|(mut entry, sealed)| {
        let has_receipt = has_receipt_for(filter.top, &names, &entry);
        if let Some(top) = filter.top.filter(|_| !has_receipt) {
            entry.changes.retain(|it| it.event.grant().is_some_and(|id| names.is_within(id, top)));
            entry.note = None;
        }
        let actor = present::actor_named(&entry.header.actor, |id| names.of(id));
        filter.narrow(&names, &mut entry, &actor).then_some((entry, sealed, actor, has_receipt))
    }));
    let changes = wanted.iter().flat_map(|(entry, ..)| &entry.changes);
    let subjects = Subjects::find(&caller.driver, changes.map(|it| &it.event).collect()).await?;
    let show = |(entry, sealed, actor, has_receipt): (Entry, Sealed, String, bool)| {
        let describe =
            |change| events::describe(&names, &subjects, &entry, change, filter.sees_digests);
        AuditEntry {
            revision: sealed.revision,
            at: entry.header.at,
            actor,
            events: entry.changes.iter().map(describe).collect(),
            reason: entry.note.and_then(|note| note.reason),
            has_receipt,
            // The hash tests no guess without it: a body that depends on a chosen key also holds a
            // random nonce or a salted digest, which nothing else shows.
            body: if filter.sees_digests { sealed.body } else { String::new() },
            hash: sealed.hash.to_string(),
        }
    };
    Ok(wanted.into_iter().map(show).collect())
}

fn search(store: &dyn Reader, keys: &[TrailKey], after: u64) -> Result<Found, StoreError> {
    if keys.is_empty() {
        let entries = store.read(after)?;
        return Ok(Found { through: entries.last().map_or(after, |last| last.revision), entries });
    }
    repeat(after, |after| store.find(keys, after), u64::max)
}

fn search_backwards(
    store: &dyn Reader,
    keys: &[TrailKey],
    before: u64,
) -> Result<Found, StoreError> {
    repeat(before, |before| store.find_before(keys, before), u64::min)
}

/// Goes on a little while it has found few.
fn repeat(
    from: u64,
    find: impl Fn(u64) -> Result<Found, StoreError>,
    further: fn(u64, u64) -> u64,
) -> Result<Found, StoreError> {
    let mut found = Found { entries: Vec::new(), through: from };
    for _ in 0..SEARCHES_PER_PAGE {
        let (from, Found { entries, through }) = (found.through, find(found.through)?);
        found.entries.extend(entries);
        found.through = further(from, through);
        if found.through == from || found.entries.len() >= FEW_ENTRIES {
            break;
        }
    }
    Ok(found)
}

/// Of the revisions after `start`, or one past `head`. It takes the log to be in the order of time, so
/// give it a margin.
fn first_later_than(
    store: &dyn Reader,
    time: Timestamp,
    start: u64,
    head: u64,
) -> Result<u64, StoreError> {
    let (mut earlier, mut later) = (start, head + 1);
    while earlier + 1 < later && time < Timestamp::MAX {
        let middle = earlier.midpoint(later);
        match store.entry(middle)?.is_some_and(|entry| entry.header.at > time) {
            true => later = middle,
            false => earlier = middle,
        }
    }
    Ok(later)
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
