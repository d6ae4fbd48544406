//! The route by which a load balancer learns that a gate refuses every key.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use http::Response;
use http_body_util::Full;

use super::response::{self, GatedBody};
use crate::{Gate, LinkError, Reason};

pub(super) const PATH: &str = "/readyz";

#[derive(Clone, Debug, Default)]
pub(super) struct Readiness {
    has_logged: Arc<AtomicBool>,
}

impl Readiness {
    /// `None` leaves the answer to an app that has the route itself. Only the log is told the cause.
    pub(super) fn answer(&self, gate: &Gate, app_has_route: bool) -> Option<Response<GatedBody>> {
        let status = gate.status();
        // Relaxed: it only keeps one outage to one line.
        let had_logged = self.has_logged.swap(!status.is_ready(), Relaxed);
        if status.is_ready() {
            return (!app_has_route)
                .then(|| response::boxed(Response::new(Full::<Bytes>::from("ok\n"))));
        }
        if !had_logged {
            let cause = status.problem.unwrap_or(LinkError::Silent);
            tracing::error!("the gate has no lease, so it refuses every request: {cause}");
        }
        Some(response::refusal(Reason::Stale.into()))
    }
}
