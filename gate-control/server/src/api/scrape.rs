//! `/metrics`, for Prometheus. It answers while the store is down too, and says so.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;
use driver::Handle;
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};

use crate::metrics::Metrics;

pub(super) const MEDIA_TYPE: &str = "text/plain; version=0.0.4";
/// Scrapes this close together share a reading, so that strangers cannot keep the driver busy.
const FRESH_FOR: Duration = Duration::from_millis(250);
const TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, Default)]
pub(super) struct LastScrape(Arc<Mutex<Option<Instant>>>);

pub(super) async fn scrape(
    State(driver): State<Handle>,
    State(metrics): State<Metrics>,
    State(LastScrape(read_at)): State<LastScrape>,
) -> impl IntoResponse {
    let mut read_at = read_at.lock().await;
    if read_at.is_none_or(|at| at.elapsed() >= FRESH_FOR) {
        let recorder = metrics.clone();
        let read = driver.read(move |view| {
            recorder.note_state(view);
            Ok(())
        });
        metrics.note_store(matches!(timeout(TIMEOUT, read).await, Ok(Ok(()))));
        *read_at = Some(Instant::now());
    }
    drop(read_at);
    ([(header::CONTENT_TYPE, MEDIA_TYPE)], metrics.render())
}
