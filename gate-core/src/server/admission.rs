//! A request's key, and the step from a known key to a permit for one model.

use std::fmt;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderValue};

use super::Upgrade;
use super::waiting::{Place, Waiters};
use crate::{Denied, Gate, Permit, Reason, Verdict};

/// What a handler finds in the request's extensions: a key that is good for some model.
///
/// The layer cannot know the model, which is in the body. So the permit is handed over only in
/// exchange for the model's name, and a handler that succeeds without asking for it has its
/// response refused, as `internal`. So has one that charges nothing to a grant with a budget, or
/// that upgrades the connection without an [`Upgrade`].
#[derive(Clone)]
pub struct Admission(Arc<Inner>);

struct Inner {
    permit: Arc<Permit>,
    waiters: Waiters,
    /// Taken if it was held when its model was named.
    place: OnceLock<Place>,
    /// Every access to the flags is Relaxed: whatever carries the handler's response to the layer
    /// orders the two, and a stale reading refuses.
    claimed: AtomicBool,
    runs_no_model: AtomicBool,
    /// Each live [`Upgrade`] holds a clone.
    upgrades: Arc<()>,
}

impl Admission {
    /// The request's permit, provided that its grant covers `model`. Name the model that will
    /// really run, after any alias or default has been resolved. The permit holds while that model
    /// is paused, so [`pay`](Permit::pay) before running it.
    pub fn permit(&self, model: &str) -> Result<Arc<Permit>, Denied> {
        let permit = &self.0.permit;
        let covered = permit.set_model(model);
        match permit.check() {
            Verdict::Deny(reason) => return Err(reason.into()),
            Verdict::Hold(reason) if covered.is_ok() && self.0.place.get().is_none() => {
                _ = self.0.place.set(self.0.waiters.join(permit, reason)?);
            }
            _ => covered?,
        }
        Ok(self.claim())
    }

    /// The permit, for a route that runs no model or whose engine will
    /// [`attach`](Gate::attach) with the model's name. The layer then expects no charge.
    pub fn permit_ignoring_scope(&self) -> Arc<Permit> {
        self.0.runs_no_model.store(true, Relaxed);
        self.claim()
    }

    /// What a WebSocket or a tunnel needs, besides its permit. Take it before answering, and move
    /// it to the task that gets the connection.
    pub fn upgrade(&self) -> Upgrade {
        Upgrade::new(self.clone(), Arc::clone(&self.0.upgrades))
    }

    pub(super) fn new(gate: &Gate, waiters: &Waiters, headers: &HeaderMap) -> Result<Self, Denied> {
        Ok(Self(Arc::new(Inner {
            permit: Arc::new(gate.admit_one_of(&keys(headers))?),
            waiters: waiters.clone(),
            place: OnceLock::new(),
            claimed: AtomicBool::new(false),
            runs_no_model: AtomicBool::new(false),
            upgrades: Arc::default(),
        })))
    }

    /// Its place among those that wait, if it is held.
    pub(super) fn join_if_held(&self) -> Result<Option<Place>, Denied> {
        let Inner { permit, waiters, .. } = &*self.0;
        permit.check().reason().map(|reason| waiters.join(permit, reason)).transpose()
    }

    pub(super) fn unclaimed_permit(&self) -> &Arc<Permit> {
        &self.0.permit
    }

    pub(super) fn require_claim(&self) -> Result<(), Denied> {
        let fault = "the handler took no permit: call `Admission::permit` with the model's name";
        self.require(self.0.claimed.load(Relaxed), fault)
    }

    /// Ask before each output, since a budget can be set while the request runs.
    pub(super) fn require_charge(&self) -> Result<(), Denied> {
        let fault = "the grant has a budget, and the handler charged nothing: call `permit.pay` or \
            `Gated::charging` before any output, pass `permit.ticket()` to the process that \
            charges, or call `Admission::permit_ignoring_scope` on a route that runs no model";
        self.require(!self.0.permit.needs_charge() || self.0.runs_no_model.load(Relaxed), fault)
    }

    pub(super) fn require_gated_upgrade(&self) -> Result<(), Denied> {
        let fault = "a stop could not end the upgraded connection: take `Admission::upgrade` before \
            answering, and pass the socket to its `gate`";
        self.require(Arc::strong_count(&self.0.upgrades) > 1, fault)
    }

    fn claim(&self) -> Arc<Permit> {
        self.0.claimed.store(true, Relaxed);
        Arc::clone(&self.0.permit)
    }

    /// The fault is the server's, so its log gets the advice and the client only `internal`.
    fn require(&self, is_met: bool, fault: &str) -> Result<(), Denied> {
        if is_met || self.0.permit.enforce(Reason::Internal).is_ok() {
            return Ok(());
        }
        tracing::error!("refused a request of grant {:016x}: {fault}", self.0.permit.grant_id());
        Err(Reason::Internal.into())
    }
}

impl fmt::Debug for Admission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Admission")
            .field("grant", &self.0.permit.grant_id())
            .finish_non_exhaustive()
    }
}

fn keys(headers: &HeaderMap) -> Vec<&[u8]> {
    let bearers =
        headers.get_all(AUTHORIZATION).iter().filter_map(|value| bearer(value.as_bytes()));
    let api_keys = headers.get_all("x-api-key").iter().map(HeaderValue::as_bytes);
    bearers.chain(api_keys).map(<[u8]>::trim_ascii).collect()
}

fn bearer(authorization: &[u8]) -> Option<&[u8]> {
    let (scheme, key) = authorization.split_at_checked("bearer ".len())?;
    scheme.eq_ignore_ascii_case(b"bearer ").then_some(key)
}
