//! A request's key, and the step from a known key to a permit for one model.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderValue};

use crate::{Denied, Gate, Permit, Reason};

/// What a handler finds in the request's extensions: a key that is good for some model.
///
/// The layer cannot know the model, which is in the body. So the permit is handed over only in
/// exchange for the model's name, and a handler that succeeds without asking for it has its
/// response refused, as `internal`.
#[derive(Clone)]
pub struct Admission(Arc<Shared>);

struct Shared {
    gate: Gate,
    key: Box<[u8]>,
    permit: Arc<Permit>,
    /// Every access is Relaxed: whatever carries the handler's response to the layer orders the
    /// two, and a stale reading refuses.
    claimed: AtomicBool,
}

impl Admission {
    /// The request's permit, provided that its grant covers `model`. Name the model that will
    /// really run, after any alias or default has been resolved.
    pub fn permit(&self, model: &str) -> Result<Arc<Permit>, Denied> {
        // This second permit is dropped at once, so that receipts count the request once.
        self.0.gate.admit(&self.0.key, model)?;
        Ok(self.permit_ignoring_scope())
    }

    /// The permit, for a route that runs no model or whose engine will
    /// [`attach`](Gate::attach) with the model's name.
    pub fn permit_ignoring_scope(&self) -> Arc<Permit> {
        self.0.claimed.store(true, Relaxed);
        Arc::clone(&self.0.permit)
    }

    pub(super) fn new(gate: &Gate, headers: &HeaderMap) -> Result<Self, Denied> {
        let key = only_key(headers).ok_or(Reason::UnknownKey)?;
        let permit = Arc::new(gate.admit_ignoring_scope(key)?);
        let claimed = AtomicBool::new(false);
        Ok(Self(Arc::new(Shared { gate: gate.clone(), key: key.into(), permit, claimed })))
    }

    pub(super) fn unclaimed_permit(&self) -> &Arc<Permit> {
        &self.0.permit
    }

    pub(super) fn is_claimed(&self) -> bool {
        self.0.claimed.load(Relaxed)
    }
}

impl fmt::Debug for Admission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Admission").field("ticket", &self.0.permit.ticket()).finish_non_exhaustive()
    }
}

/// The one key that the request presents. With two, a proxy and the gate could each trust another.
fn only_key(headers: &HeaderMap) -> Option<&[u8]> {
    let bearers =
        headers.get_all(AUTHORIZATION).iter().filter_map(|value| bearer(value.as_bytes()));
    let api_keys = headers.get_all("x-api-key").iter().map(HeaderValue::as_bytes);
    let mut keys = bearers.chain(api_keys).map(<[u8]>::trim_ascii).filter(|key| !key.is_empty());
    let key = keys.next()?;
    keys.all(|other| other == key).then_some(key)
}

fn bearer(authorization: &[u8]) -> Option<&[u8]> {
    let (scheme, key) = authorization.split_at_checked("bearer ".len())?;
    scheme.eq_ignore_ascii_case(b"bearer ").then_some(key)
}
