//! The middleware. On a route that is not listed as open, no byte of a response leaves unchecked.

use std::future::ready;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, TryFutureExt};
use http::{Method, Request, Response, StatusCode};
use http_body::Body;
use tower::{Layer, Service};

use super::events::{Api, EventStream};
use super::readiness::{self, Readiness};
use super::response::{self, BoxError, GatedBody};
use super::waiting::{Place, Waiters};
use super::{Admission, keep_alive};
use crate::{Denied, Gate};

/// Admits requests by `Authorization: Bearer` or `x-api-key`, and gives each handler an
/// [`Admission`] in the request's extensions.
///
/// A request for a held grant waits before its handler is polled. The layer holds the response
/// during a pause or an outage, and drops the handler or the body at a stop.
/// An event stream then ends with an `error` event, and any other body is broken off. Add it to the
/// outermost router after the last route, so that it covers them all and sees whole paths. Only a
/// CORS layer goes outside it, since a preflight has no key.
#[derive(Clone, Debug)]
pub struct GateLayer {
    gate: Gate,
    open_paths: Arc<Vec<String>>,
    waiters: Waiters,
    readiness: Readiness,
}

impl GateLayer {
    /// Closes every route, and answers `/readyz` itself: with 503 while the gate is stale.
    pub fn new(gate: Gate) -> Self {
        if gate.is_observing() {
            tracing::warn!("this gate has an observer's token, so it enforces nothing");
        }
        let (open_paths, waiters, readiness) = Default::default();
        Self { gate, open_paths, waiters, readiness }
    }

    /// Lets requests for exactly this path through, with no key and no checks.
    #[must_use]
    pub fn open(mut self, path: impl Into<String>) -> Self {
        Arc::make_mut(&mut self.open_paths).push(path.into());
        self
    }
}

impl<S> Layer<S> for GateLayer {
    type Service = GateService<S>;

    fn layer(&self, inner: S) -> GateService<S> {
        GateService { layer: self.clone(), inner }
    }
}

/// A service behind a [`GateLayer`].
#[derive(Clone, Debug)]
pub struct GateService<S> {
    layer: GateLayer,
    inner: S,
}

impl<S, In, Out> Service<Request<In>> for GateService<S>
where
    S: Service<Request<In>, Response = Response<Out>, Future: Send + 'static>,
    S::Error: Send + 'static,
    Out: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response<GatedBody>;
    type Error = S::Error;
    type Future = BoxFuture<'static, Result<Self::Response, S::Error>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, mut request: Request<In>) -> Self::Future {
        let GateLayer { gate, open_paths, waiters, readiness } = &self.layer;
        let is_open = open_paths.iter().any(|path| path == request.uri().path());
        if request.uri().path() == readiness::PATH
            && let Some(answer) = readiness.answer(gate, is_open)
        {
            return ready(Ok(answer)).boxed();
        }
        if is_open {
            return self.inner.call(request).map_ok(response::boxed).boxed();
        }
        let admitted = Admission::new(gate, waiters, request.headers())
            .and_then(|admission| Ok((admission.join_if_held()?, admission)));
        let (place, admission) = match admitted {
            Ok(admitted) => admitted,
            Err(denied) => return ready(Ok(response::refusal(denied))).boxed(),
        };
        request.extensions_mut().insert(admission.clone());
        let (is_connect, api) =
            (request.method() == Method::CONNECT, Api::of(request.uri().path()));
        let kept_alive = keep_alive::is_wanted(request.headers())
            .then(|| Arc::clone(admission.unclaimed_permit()));
        let handler = self.inner.call(request).map_ok(response::boxed);
        let answer = supervise(admission, place, is_connect, api, handler).boxed();
        match kept_alive {
            Some(permit) => keep_alive::until_answered(permit, api, answer).boxed(),
            None => answer,
        }
    }
}

/// Runs the handler until it answers or the request ends.
async fn supervise<E>(
    admission: Admission,
    place: Option<Place>,
    is_connect: bool,
    api: Api,
    handler: impl Future<Output = Result<Response<GatedBody>, E>>,
) -> Result<Response<GatedBody>, E> {
    if let Some(place) = place
        && let Err(denied) = place.wait().await
    {
        return Ok(response::refusal(denied));
    }
    let response = tokio::select! {
        biased;
        denied = admission.unclaimed_permit().ended() => return Ok(response::refusal(denied)),
        response = handler => response?,
    };
    Ok(release(admission, is_connect, api, response).await.unwrap_or_else(response::refusal))
}

async fn release(
    admission: Admission,
    is_connect: bool,
    api: Api,
    response: Response<GatedBody>,
) -> Result<Response<GatedBody>, Denied> {
    let (permit, status) = (Arc::clone(admission.unclaimed_permit()), response.status());
    if status.is_client_error() || status.is_server_error() {
        // A failure is not worth keeping through a pause, and may itself be that pause's refusal.
        permit.check().into_result()?;
        return Ok(response::gated(permit, api, response, || Ok(())));
    }
    admission.require_claim()?;
    if status.is_success() && EventStream::is_described_by(response.headers()) {
        keep_alive::until_allowed_or_silent(&permit).await?;
    } else {
        permit.pay(0).await?;
    }
    if status == StatusCode::SWITCHING_PROTOCOLS || (is_connect && status.is_success()) {
        admission.require_gated_upgrade()?;
        // Its output is the socket's messages, and it has no body.
        return Ok(response.map(|_| GatedBody::default()));
    }
    // A stream may charge as it goes. A whole body can still be refused with a status.
    if response.body().size_hint().exact().is_some() {
        admission.require_charge()?;
    }
    Ok(response::gated(permit, api, response, move || admission.require_charge()))
}
