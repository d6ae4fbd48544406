//! The probes. Anyone may call them, so they tell nothing but yes or no.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout_at};

use super::Api;
use crate::driver::unavailable;
use crate::problem::Result;

/// Long enough that neither an election nor a flood makes a replica look unready.
const PATIENCE: Duration = Duration::from_secs(5);

/// When it began, and what it found.
type Check = (Instant, Result<()>);

#[derive(Clone, Debug, Default)]
pub(super) struct LastCheck(Arc<Mutex<Option<Check>>>);

/// Leaves the store out, since restarting every replica would not bring a quorum back.
pub(super) async fn alive() -> &'static str {
    "ok\n"
}

/// Callers share any check that began after they arrived, so a crowd costs the driver one read.
pub(super) async fn ready(State(api): State<Api>) -> Result<&'static str> {
    let arrived = Instant::now();
    let check = async {
        let mut last = api.last_check.0.lock().await;
        if let Some((_, found)) = last.as_ref().filter(|(began, _)| *began > arrived) {
            return found.clone();
        }
        let began = Instant::now();
        let found = api
            .driver
            .read(|view| if view.is_stopping { Err(unavailable()) } else { Ok(()) })
            .await;
        *last = Some((began, found.clone()));
        found
    };
    timeout_at(arrived + PATIENCE, check).await.map_err(|_| unavailable())??;
    Ok("ok\n")
}
