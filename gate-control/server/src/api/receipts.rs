//! The receipts that are kept beside the log, and the writes behind states.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use axum::Json;
use driver::View;
use ledger::{Entry, GrantId, Permission, Principal};
use model::api::{Cause, Code, Receipt};
use model::problem::Result;
use store::StoreError;
use tokio::time::timeout;

use super::caller::Caller;
use super::http::{Answer, Path};
use crate::present;
use crate::present::Done;
use crate::trail::Names;

/// Each is a read of the store.
const WRITES_PER_ANSWER: usize = 64;
const LOOK_UP_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) async fn show(caller: Caller, Path(id): Path<u64>) -> Answer<Json<Receipt>> {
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
pub(super) fn has_receipt_for(top: Option<GrantId>, names: &Names, entry: &Entry) -> bool {
    entry.header.write.as_ref().is_some_and(|write| {
        top.is_none_or(|top| write.within.is_some_and(|within| names.is_within(within, top)))
    })
}

impl Caller {
    /// Says who made the writes that these name, when and why, as far as the caller may know. If the
    /// store fails or is slow, a state is still worth showing without that.
    pub(super) async fn look_up<'a>(&self, causes: impl IntoIterator<Item = &'a mut Cause>) {
        let causes = Vec::from_iter(causes.into_iter().filter(|it| it.receipt.is_some()));
        let mut revisions = BTreeSet::new();
        for revision in causes.iter().filter_map(|it| it.receipt) {
            if revisions.len() < WRITES_PER_ANSWER {
                revisions.insert(revision);
            }
        }
        if !revisions.is_empty()
            && let Ok(Ok(found)) = timeout(LOOK_UP_TIMEOUT, self.causes_of(revisions)).await
        {
            for cause in causes {
                cause.receipt.and_then(|id| found.get(&id)).inspect(|it| cause.clone_from(it));
            }
        }
    }

    async fn causes_of(&self, revisions: BTreeSet<u64>) -> Result<BTreeMap<u64, Cause>> {
        let principal =
            self.read_even_if_stopped(Permission::Identify, |_, principal| Ok(principal)).await?;
        // The trail is not for agents, and nor is the time of its readers.
        if principal.agent().is_some() {
            return Ok(revisions
                .into_iter()
                .map(|revision| (revision, Cause::default()))
                .collect());
        }
        let entries = self.trail.read(move |store| {
            let without_events = |entry| Entry { changes: Vec::new(), ..entry };
            let read = |revision| Ok(store.entry(revision)?.map(without_events));
            revisions
                .into_iter()
                .map(read)
                .filter_map(Result::transpose)
                .collect::<Result<Vec<_>, StoreError>>()
        });
        let entries = entries.await?;
        let names = self
            .trail
            .names(&self.driver, entries.iter().flat_map(Names::needed_by).collect())
            .await?;
        let describe = |entry: Entry| {
            let (is_theirs, header) =
                (has_receipt_for(principal.top(), &names, &entry), entry.header);
            let mut cause = Cause::at(header.at);
            if let Some(write) = header.write {
                cause.by = Some(present::actor_named(&header.actor, |id| names.of(id)));
                cause.action = Some(write.action);
                cause.receipt = is_theirs.then_some(header.revision);
                cause.reason = entry.note.and_then(|note| note.reason).filter(|_| is_theirs);
            }
            (header.revision, cause)
        };
        Ok(entries.into_iter().map(describe).collect())
    }
}
