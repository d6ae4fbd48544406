//! A consistent copy of the store, taken while serving.

use std::fs::File;
use std::path::Path;

use axum::body::Body;
use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use tokio_util::io::ReaderStream;

use super::Api;
use super::caller::Caller;
use super::types::{Code, Problem};
use crate::ledger::Permission;
use crate::problem::Result;
use crate::store::{Folder, Location, StoreError};

pub(super) const MEDIA_TYPE: &str = "application/vnd.sqlite3";

pub(super) async fn download(State(api): State<Api>, caller: Caller) -> Result<Response> {
    caller.read(Permission::Administer, |_, _| Ok(())).await?;
    // So that the copy has all the usage that gates have reported.
    let log_usage = caller.driver.change(|plane, now| {
        plane.log_usage(now);
        Ok(())
    });
    log_usage.await?;
    let paths = api.backups.lock_owned().await;
    let copied = tokio::task::spawn_blocking(move || copy(&paths.0, &paths.1));
    let (file, length) = copied.await.map_err(failed)?.map_err(failed)?;
    // The length lets a client tell a whole backup from one that was cut short.
    let headers = [
        (header::CONTENT_TYPE, MEDIA_TYPE.to_owned()),
        (header::CONTENT_LENGTH, length.to_string()),
    ];
    Ok((headers, Body::from_stream(ReaderStream::new(tokio::fs::File::from_std(file))))
        .into_response())
}

/// The copy has no name by the time this returns, so it goes when the download ends.
fn copy(store: &Location, scratch: &Path) -> Result<(File, u64), StoreError> {
    Folder::blank(scratch)?;
    let copied = store.back_up(scratch).and_then(|()| Ok(File::open(scratch)?));
    Folder::discard(scratch)?;
    let file = copied?;
    let length = file.metadata()?.len();
    Ok((file, length))
}

fn failed(cause: impl std::fmt::Display) -> Problem {
    Code::Unavailable.because(format!(
        "cannot copy the store ({cause}); the data folder needs room for a second copy"
    ))
}
