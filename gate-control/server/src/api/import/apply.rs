//! Brings grants into line with a file: an import of the rows that are new, whose acceptance also
//! carries every change to the rest.

use std::collections::HashSet;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use driver::View;
use ledger::{
    Command, Digest, Drafter, EvictedKey, Excerpt, Ledger, Origin, Permission, Plan, Principal,
};
use model::api::{Applied, ApplyOptions, ImportRow, ImportedGrant, Wait};
use model::problem::Result;
use model::secret::KEY_PREFIX;

use super::{ImportLock, is_staging, run, until_done, with_rows};
use crate::api::caller::{Attempt, Caller};
use crate::api::http::{Answer, Query, written};

const KEYS_PER_READ: usize = 1000;

pub(in crate::api) async fn apply(
    State(lock): State<ImportLock>,
    caller: Caller,
    Query(options): Query<ApplyOptions>,
    body: Body,
) -> Answer<Response> {
    let work = async move |attempt, rows| {
        let applied = carry_out(&attempt, Arc::new(rows), options).await?;
        Ok(written(StatusCode::OK, applied.complete, applied))
    };
    with_rows(lock, caller, body, &[options.prune.into(), options.revive.into()], work).await
}

async fn carry_out(
    attempt: &Attempt,
    rows: Arc<Vec<ImportRow>>,
    options: ApplyOptions,
) -> Result<Applied> {
    let (driver, idempotency) = (&attempt.caller.driver, attempt.idempotency);
    // An earlier run may not have finished, and this one would find nothing left to do.
    until_done(driver, |ledger| {
        is_staging(ledger) || ledger.next_task().is_some_and(|it| it.plan.action.only_resends())
    })
    .await?;
    let is_repeat = !options.dry_run
        && driver.read(move |view| view.ledger.earlier_write(idempotency)).await?.is_some();
    let Plan { new, edits, differences } =
        if is_repeat { Plan::default() } else { plan(&attempt.caller, &rows, options).await? };
    if options.dry_run || (edits.is_empty() && !is_repeat) {
        return Ok(Applied { complete: true, differences, ..Applied::default() });
    }
    let (command, wait) = (Command::Apply(Arc::new(edits)), Wait { wait_ms: options.wait_ms });
    let done = match new.is_empty() {
        true => attempt.write(command, wait).await?,
        false => {
            run(attempt, new.iter().map(|(place, row)| (*place, row)), Origin::Plan, command, wait)
                .await?
        }
    };
    let places =
        if is_repeat { Vec::from_iter(0..rows.len()) } else { new.iter().map(|it| it.0).collect() };
    let keys =
        places.into_iter().filter(|place| rows[*place].grant.key_sha256.is_none()).map(|place| {
            ImportedGrant {
                name: rows[place].grant.path(),
                key: Some(attempt.secret(KEY_PREFIX, done.nonce, place)),
            }
        });
    let keys = if is_repeat { in_use(&attempt.caller, keys).await? } else { keys.collect() };
    Ok(Applied { complete: done.receipt.complete, receipt: Some(done.receipt), differences, keys })
}

async fn plan(caller: &Caller, rows: &Arc<Vec<ImportRow>>, options: ApplyOptions) -> Result<Plan> {
    let mut excerpt = Excerpt::for_rows(rows, options.prune);
    while excerpt.rows_done < rows.len() {
        let rows = Arc::clone(rows);
        let gather = move |ledger: &Ledger, principal| {
            excerpt.gather(ledger, &principal, &rows).map(|()| excerpt)
        };
        excerpt = caller.read(Permission::Operate, gather).await?;
    }
    let look = |view: &View<'_>, principal: Principal| {
        Ok((principal, view.now, view.ledger.meta().evicted_at > 0))
    };
    let (principal, now, has_evicted) = caller.read_view(Permission::Operate, look).await?;
    let absent = excerpt.absent.iter().filter(|_| has_evicted).map(|path| EvictedKey::named(path));
    let evicted = caller.trail.evicted(absent.collect()).await?.into_iter();
    let evicted = evicted.filter(|it| it.is_visible_from(principal.top()));
    let evicted = HashSet::from_iter(evicted.map(|it| it.grant.details.name));
    Drafter::plan(excerpt, evicted, principal, rows, options, now)
}

/// A repeat no longer knows which rows were new, so it tries the key that each would have been given.
async fn in_use(
    caller: &Caller,
    keys: impl Iterator<Item = ImportedGrant>,
) -> Result<Vec<ImportedGrant>> {
    let (mut keys, mut found) = (keys.peekable(), Vec::new());
    while keys.peek().is_some() {
        let mut some = Vec::from_iter(keys.by_ref().take(KEYS_PER_READ));
        let keep = move |view: &View<'_>| {
            some.retain(|it| {
                it.key
                    .as_ref()
                    .is_some_and(|key| view.ledger.tree().with_digest(&Digest::of(key)).is_some())
            });
            Ok(some)
        };
        found.extend(caller.driver.read(keep).await?);
    }
    Ok(found)
}
