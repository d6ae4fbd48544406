//! Checks the trail's hash chain, a page at a time.

use axum::Json;
use ledger::Permission;
use model::api::{Code, Verification};
use model::problem::Result;
use store::{Head, StoreError};

use crate::api::caller::Caller;
use crate::api::http::Answer;

pub(in crate::api) async fn verify(caller: Caller) -> Answer<Json<Verification>> {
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
