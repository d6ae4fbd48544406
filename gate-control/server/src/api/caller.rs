//! Who is calling. Every read and write goes through a [`Caller`], which names its permission.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::http::{HeaderMap, header};
use driver::{Committed, Handle, View};
use hmac::{Hmac, KeyInit, Mac};
use ledger::{
    Command, Digest, EvictedKey, Grant, Idempotency, Ledger, Permission, Principal, Request,
};
use model::api::{Code, IDEMPOTENCY_KEY, Problem, Wait};
use model::limits::{self, Limit};
use model::problem::{Result, refuse};
use model::secret;
use serde::de::DeserializeOwned;
use sha2::Sha256;
use tokio::sync::OwnedSemaphorePermit;

use super::http::{Answer, Refusal};
use super::{Api, http};
use crate::metrics::Metrics;
use crate::present;
use crate::present::Done;
use crate::trail::Trail;

/// It holds the caller's secret, so it has no `Debug`.
#[derive(Clone)]
pub(super) struct Caller {
    pub(super) driver: Handle,
    pub(super) trail: Trail,
    pub(super) credential: Digest,
    /// It is never stored.
    secret: Arc<str>,
    /// Keyed with the secret.
    mac: Hmac<Sha256>,
    metrics: Metrics,
    path: String,
    idempotency_key: Option<Vec<u8>>,
    /// That key, if it was made here and the caller has yet to learn it.
    supplied_key: Option<String>,
    _open: Arc<Option<OwnedSemaphorePermit>>,
}

/// One write, with what makes it safe to repeat.
///
/// A key that it issues is derived from the caller's secret, the idempotency key and a random nonce
/// in the log. So a repeat returns the same key, though the store never holds it.
pub(super) struct Attempt {
    pub(super) caller: Caller,
    pub(super) idempotency: Option<Idempotency>,
    pub(super) nonce: Digest,
    /// The idempotency key, or random bytes in its place.
    seed: Vec<u8>,
}

pub(crate) fn bearer(headers: &HeaderMap) -> Result<&str> {
    let value = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
    match value.and_then(|value| value.split_once(' ')) {
        Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") => Ok(token.trim()),
        _ => Err(Code::Unauthenticated.because("no token; send `Authorization: Bearer TOKEN`")),
    }
}

impl FromRequestParts<Api> for Caller {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, api: &Api) -> Answer<Self> {
        let secret = bearer(&parts.headers)?;
        let credential = Digest::of(secret);
        let driver = api.driver.identify(&credential).await?;
        let idempotency_key = parts.headers.get(IDEMPOTENCY_KEY).map(|key| key.as_bytes().to_vec());
        limits::IDEMPOTENCY_KEY_BYTES
            .check("the idempotency key", idempotency_key.as_ref().map_or(0, Vec::len))?;
        // Only connections bound stops, so that neither a token's other work nor a rogue sub-agent
        // can use up the room for one.
        let is_write = !parts.method.is_safe();
        let action = parts.uri.path().rsplit('/').next();
        let is_stop = is_write && action.is_some_and(Command::is_stop_named);
        Ok(Self {
            _open: Arc::new((!is_stop).then(|| driver.open_requests(is_write, 1)).transpose()?),
            driver,
            trail: api.trail.clone(),
            credential,
            secret: secret.into(),
            metrics: api.metrics.clone(),
            mac: Hmac::new_from_slice(secret.as_bytes())
                .map_err(|_| Code::Unauthenticated.because("a malformed token"))?,
            path: parts.uri.path().to_owned(),
            idempotency_key: idempotency_key.filter(|key| !key.is_empty()),
            supplied_key: None,
        })
    }
}

impl Caller {
    pub(super) async fn read<T: Send + 'static>(
        &self,
        permission: Permission,
        read: impl FnOnce(&Ledger, Principal) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.read_view(permission, |view, principal| read(view.ledger, principal)).await
    }

    /// For a read that needs more than the ledger: the gates, or the time.
    pub(super) async fn read_view<T: Send + 'static>(
        &self,
        permission: Permission,
        read: impl FnOnce(&View<'_>, Principal) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let credential = self.credential;
        self.driver
            .read(move |view| read(view, view.ledger.authorize(&credential, permission)?))
            .await
    }

    pub(super) async fn read_even_if_stopped<T: Send + 'static>(
        &self,
        permission: Permission,
        read: impl FnOnce(&Ledger, Principal) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let credential = self.credential;
        self.driver
            .read(move |&View { ledger, .. }| {
                read(ledger, ledger.recognize(&credential, permission)?)
            })
            .await
    }

    /// The grant that has left memory under that name, if the caller may see it. Call when the ledger
    /// has no such grant, with what it said.
    pub(super) async fn find_evicted(&self, name: &str, absent: Problem) -> Result<Grant> {
        if !matches!(absent.code, Code::NotFound | Code::Forbidden) {
            return Err(absent);
        }
        let own = self.read(Permission::ReadGrants, |_, principal| Ok(principal.top())).await?;
        let found = self.trail.evicted(vec![EvictedKey::named(name)]).await?.pop();
        let found = found.filter(|it| it.is_visible_from(own));
        found.map(|it| it.grant).ok_or(absent)
    }

    /// An imported key can have any shape, so the caller's own is looked for too.
    pub(super) fn check_for_keys(&self, what: &str, text: &str) -> Result<()> {
        if secret::appears_in(text) || text.contains(&*self.secret) {
            refuse!(Invalid, "{what} holds a Haltgate key or token, which must not be stored");
        }
        Ok(())
    }

    /// For a stop that issues a secret. A failed store keeps the stop for later, and then only a
    /// repeat can fetch that secret, so it needs an idempotency key even if none was sent.
    pub(super) fn with_idempotency_key(mut self) -> Result<Self> {
        if self.idempotency_key.is_none() {
            let key = hex::encode(random()?);
            (self.idempotency_key, self.supplied_key) = (Some(key.clone().into()), Some(key));
        }
        Ok(self)
    }

    /// Begins a write, and parses its body.
    pub(super) async fn attempt<T: DeserializeOwned>(
        self,
        permission: Permission,
        body: Body,
    ) -> Answer<(Attempt, T)> {
        let (attempt, body) = self.attempt_unparsed(limits::BODY_BYTES, permission, body).await?;
        Ok((attempt, http::parse(&body)?))
    }

    pub(super) async fn attempt_unparsed(
        self,
        limit: Limit,
        permission: Permission,
        body: Body,
    ) -> Answer<(Attempt, Bytes)> {
        self.may(permission).await?;
        let body = http::read_body(body, limit).await?;
        Ok((self.attempt_with(&body)?, body))
    }

    /// Call before reading a body. The write itself checks again.
    pub(super) async fn may(&self, permission: Permission) -> Result<()> {
        self.driver.recognize(self.credential, permission).await
    }

    pub(super) fn attempt_with(self, body: &[u8]) -> Result<Attempt> {
        let idempotency = self.idempotency_key.as_ref().map(|key| self.identify(key, body));
        let seed = self.idempotency_key.clone().map_or_else(|| random().map(Vec::from), Ok)?;
        Ok(Attempt { caller: self, idempotency, nonce: Digest(random()?), seed })
    }

    fn name_supplied_key(&self, mut problem: Problem) -> Problem {
        if let (Code::OutcomeUnknown, Some(key)) = (problem.code, &self.supplied_key) {
            problem.message = format!("{problem}, which is {key}, to get the new key");
            problem.idempotency_key = Some(key.clone());
        }
        problem
    }

    fn identify(&self, key: &[u8], body: &[u8]) -> Idempotency {
        Idempotency {
            key: self.sign(&[b"idempotency", key]),
            request: self.sign(&[b"request", key, self.path.as_bytes(), body]),
        }
    }

    pub(super) fn sign(&self, parts: &[&[u8]]) -> Digest {
        let mut mac = self.mac.clone();
        for part in parts {
            mac.update(&(part.len() as u64).to_be_bytes());
            mac.update(part);
        }
        Digest(mac.finalize().into_bytes().into())
    }
}

impl Attempt {
    /// Commits the command, and waits for the gates. The receipt has any secret that it issued.
    pub(super) async fn write(&self, command: Command, wait: Wait) -> Result<Done> {
        Ok(self.write_and_show(command, wait, |_| ()).await?.0)
    }

    /// The same, with what `show` sees once the wait is over.
    pub(super) async fn write_and_show<T: Send + 'static>(
        &self,
        command: Command,
        wait: Wait,
        show: impl FnOnce(&Committed<'_>) -> T + Send + 'static,
    ) -> Result<(Done, T)> {
        let (prefix, wait) = (command.issues(), wait.wait_ms.map(Duration::from_millis));
        let present = |committed: Committed<'_>| (show(&committed), present::done(committed));
        let written = self.caller.driver.write(self.request(command), wait, present).await;
        let (shown, mut done) =
            written.map_err(|problem| self.caller.name_supplied_key(problem))?;
        self.caller.metrics.note_write(done.receipt.action.clone());
        self.caller.trail.name_evicted(&mut done.receipt, std::mem::take(&mut done.evicted)).await;
        done.receipt.key = prefix.map(|prefix| self.secret(prefix, done.nonce, 0));
        Ok((done, shown))
    }

    pub(super) fn request(&self, command: Command) -> Request {
        let fresh = command.issues().map(|prefix| Digest::of(self.secret(prefix, self.nonce, 0)));
        Request {
            credential: self.caller.credential,
            command,
            idempotency: self.idempotency,
            nonce: self.nonce,
            fresh_digest: fresh.unwrap_or_default(),
        }
    }

    /// The write's secret of that number.
    pub(super) fn secret(&self, prefix: &str, nonce: Digest, number: usize) -> String {
        let parts: [&[u8]; 4] = [b"secret", &self.seed, &nonce.0, &(number as u64).to_be_bytes()];
        secret::spell(prefix, self.caller.sign(&parts).0)
    }

    /// For a write that depends on more than its path and its body.
    pub(super) fn with_options(mut self, options: &[u8]) -> Self {
        if let Some(it) = self.idempotency.as_mut().filter(|_| !options.is_empty()) {
            it.request = self.caller.sign(&[&it.request.0, options]);
        }
        self
    }

    /// Makes the write repeatable by this process, even if its caller sent no idempotency key.
    pub(super) fn repeatable(mut self) -> Self {
        self.idempotency = self.idempotency.or_else(|| Some(self.caller.identify(&self.seed, &[])));
        self
    }
}

fn random() -> Result<[u8; 32]> {
    secret::random().map_err(|error| Code::Unavailable.because(format!("no random bytes: {error}")))
}
