//! The probes. Anyone may call them, so they tell nothing but yes or no.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use driver::{Handle, unavailable};
use model::problem::Result;
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout_at};

use super::http::Answer;

/// Long enough that neither an election nor a flood makes a replica look unready.
const TIMEOUT: Duration = Duration::from_secs(5);

/// When it began, and what it found.
type Check = (Instant, Result<()>);

#[derive(Clone, Debug, Default)]
pub(super) struct LastCheck(Arc<Mutex<Option<Check>>>);

/// Leaves the store out, since restarting every replica would not bring a quorum back.
pub(super) async fn alive() -> &'static str {
    "ok\n"
}

/// Callers share any check that began after they arrived, so a crowd costs the driver one read.
pub(super) async fn ready(
    State(driver): State<Handle>,
    State(LastCheck(last)): State<LastCheck>,
) -> Answer<&'static str> {
    let arrived = Instant::now();
    let check = async {
        let mut last = last.lock().await;
        if let Some((_, found)) = last.as_ref().filter(|(began, _)| *began > arrived) {
            return found.clone();
        }
        let began = Instant::now();
        let found =
            driver.read(|view| if view.is_stopping { Err(unavailable()) } else { Ok(()) }).await;
        *last = Some((began, found.clone()));
        found
    };
    timeout_at(arrived + TIMEOUT, check).await.map_err(|_| unavailable())??;
    Ok("ok\n")
}
