//! A consistent copy of the store, taken while serving.

use std::path::PathBuf;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use ledger::Permission;
use life_cycle::Location;
use model::api::{Code, Problem};
use tokio::sync::Mutex;
use tokio_util::io::ReaderStream;

use super::caller::Caller;
use super::http::Answer;

pub(super) const MEDIA_TYPE: &str = "application/vnd.sqlite3";

/// The store, and where a backup is built. An erasure locks it too, since a backup or a report of
/// usage that is under way would keep the erased text on disk.
pub(super) type Backups = Arc<Mutex<(Location, PathBuf)>>;

pub(super) async fn download(State(backups): State<Backups>, caller: Caller) -> Answer<Response> {
    caller.read(Permission::Administer, |_, _| Ok(())).await?;
    // So that the copy has all the usage that gates have reported.
    caller.driver.post_usage().await?;
    let paths = backups.lock_owned().await;
    let copied = tokio::task::spawn_blocking(move || paths.0.back_up(&paths.1));
    let file = copied.await.map_err(failed)?.map_err(failed)?;
    let length = file.metadata().map_err(failed)?.len();
    // The length lets a client tell a whole backup from one that was cut short.
    let headers = [
        (header::CONTENT_TYPE, MEDIA_TYPE.to_owned()),
        (header::CONTENT_LENGTH, length.to_string()),
    ];
    Ok((headers, Body::from_stream(ReaderStream::new(tokio::fs::File::from_std(file))))
        .into_response())
}

fn failed(cause: impl std::fmt::Display) -> Problem {
    Code::Unavailable.because(format!(
        "cannot copy the store ({cause}); the data folder needs room for a second copy"
    ))
}
