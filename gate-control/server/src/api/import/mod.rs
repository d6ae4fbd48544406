//! Creates many grants, all or none, in steps small enough to delay no heartbeat or stop.
//!
//! Rows are first staged, which reserves their names and keys and shows nothing. One entry then
//! accepts them all. The plane publishes what was accepted and discards what was not, after a crash
//! too.

mod apply;
mod body;

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use driver::Handle;
use ledger::{Command, Digest, Ledger, Origin, Permission};
use model::api::{Code, ImportRow, Imported, ImportedGrant, Problem, Receipt, Wait};
use model::limits;
use model::problem::Result;
use model::secret::KEY_PREFIX;
use plane::IMPORT_STEP;
use tokio::sync::{Mutex, oneshot};
use tokio::time::timeout;

pub(super) use self::apply::apply;
use super::caller::{Attempt, Caller};
use super::http::{self, Answer, Query, written};
use crate::present::Done;

const RECHECK: Duration = Duration::from_secs(1);

/// One import runs at a time.
#[derive(Clone, Debug, Default)]
pub(super) struct ImportLock(Arc<Mutex<()>>);

pub(super) async fn import(
    State(lock): State<ImportLock>,
    caller: Caller,
    Query(wait): Query<Wait>,
    body: Body,
) -> Answer<Response> {
    let import = async move |attempt: Attempt, rows: Vec<ImportRow>| {
        let accept = Command::AcceptImport { grants: rows.len() };
        let done = run(&attempt, rows.iter().enumerate(), Origin::Import, accept, wait).await?;
        let grants =
            rows.iter().enumerate().map(|(number, ImportRow { grant, .. })| ImportedGrant {
                name: grant.path(),
                key: grant
                    .key_sha256
                    .is_none()
                    .then(|| attempt.secret(KEY_PREFIX, done.nonce, number)),
            });
        let Receipt { complete, id, .. } = done.receipt;
        Ok(written(
            StatusCode::CREATED,
            complete,
            Imported { complete, receipt: id, grants: grants.collect() },
        ))
    };
    with_rows(lock, caller, body, &[], import).await
}

/// Reads the rows, and has `work` answer. `options` are the rest of what makes it this request.
async fn with_rows(
    ImportLock(lock): ImportLock,
    caller: Caller,
    body: Body,
    options: &[u8],
    work: impl AsyncFnOnce(Attempt, Vec<ImportRow>) -> Result<Response> + Send + 'static,
) -> Answer<Response> {
    caller.may(Permission::Operate).await?;
    // Taken before the body is, so that only one is in memory.
    let only_one = lock.lock_owned().await;
    let (body, options) = (http::read_body(body, limits::IMPORT_BYTES).await?, options.to_vec());
    // Its own thread, since it must run to its end if the client leaves, and parsing is slow.
    let runtime = tokio::runtime::Handle::current();
    let job = in_background(move || {
        let _only_one = only_one;
        let rows = body::parse(&body)?;
        let attempt = caller.attempt_with(&body)?.with_options(&options).repeatable();
        drop(body);
        runtime.block_on(work(attempt, rows))
    });
    let failed = |error| Code::Unavailable.because(format!("cannot start the import: {error}"));
    Ok(job.map_err(failed)?.await.map_err(interrupted)??)
}

/// Runs `work` on a new thread, which yields its core to any that a stop wakes.
fn in_background<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> std::io::Result<oneshot::Receiver<T>> {
    let (reply, outcome) = oneshot::channel();
    std::thread::Builder::new().name("haltgate-import".to_owned()).spawn(move || {
        // Elsewhere, this would lower the whole process.
        if cfg!(target_os = "linux") {
            _ = rustix::process::nice(10);
        }
        _ = reply.send(work());
    })?;
    Ok(outcome)
}

/// Each row comes with the number of its new key.
async fn run<'a>(
    attempt: &Attempt,
    rows: impl Iterator<Item = (usize, &'a ImportRow)>,
    origin: Origin,
    accept: Command,
    wait: Wait,
) -> Result<Done> {
    let (driver, idempotency) = (&attempt.caller.driver, attempt.idempotency);
    until_done(driver, is_staging).await?;
    if driver.read(move |view| view.ledger.earlier_write(idempotency)).await?.is_none() {
        let staged = stage(attempt, rows, origin).await;
        let accepted = driver.end_rows(staged.map(|()| attempt.request(accept.clone()))).await;
        let finished = until_done(driver, is_staging).await;
        accepted?;
        finished.map_err(interrupted)?;
    }
    // As a repeat, this waits until the gates have everything that was published.
    attempt.write(accept, wait).await.map_err(interrupted)
}

async fn stage<'a>(
    attempt: &Attempt,
    rows: impl Iterator<Item = (usize, &'a ImportRow)>,
    origin: Origin,
) -> Result<()> {
    let Caller { driver, credential, .. } = &attempt.caller;
    let digest = |number| Digest::of(attempt.secret(KEY_PREFIX, attempt.nonce, number));
    let mut rows = rows.map(|(number, row)| (row.clone(), digest(number))).peekable();
    let mut earlier = 0;
    while rows.peek().is_some() {
        let step = Vec::from_iter(rows.by_ref().take(IMPORT_STEP));
        driver.stage_rows(*credential, earlier, step, origin).await?;
        earlier += IMPORT_STEP;
    }
    Ok(())
}

fn is_staging(ledger: &Ledger) -> bool {
    ledger.tree().staged().len() > 0
}

async fn until_done(driver: &Handle, is_busy: fn(&Ledger) -> bool) -> Result<()> {
    while let (true, revision) =
        driver.read(move |view| Ok((is_busy(view.ledger), view.ledger.revision()))).await?
    {
        // If the store fails the log stands still, and only another read says so.
        _ = timeout(RECHECK, driver.passed(revision)).await;
    }
    Ok(())
}

fn interrupted(cause: impl std::fmt::Display) -> Problem {
    Code::OutcomeUnknown.because(format!(
        "the import was interrupted ({cause}); repeat it under the same idempotency key"
    ))
}
