//! A blocking client of the JSON API, and the files that it imports. It knows only the API.

mod approvals;
mod error;
mod failure;
#[doc(hidden)]
pub mod import;
mod replicas;
#[cfg(test)]
mod tests;
mod tls;
mod transport;

use std::io::Read;
use std::time::Duration;

use gate_core::Config;
use model::api::{
    Action, ActionRequest, Applied, ApplyOptions, AuditPage, AuditQuery, CheckIn, CreatedGrant,
    Explanation, Fleet, Forgetting, Gates, Grant, GrantPage, GrantQuery, Identity, Import,
    Imported, KeyQuestion, NewGrant, NewToken, Overview, Preview, Receipt, Selection, Tokens,
    UsageQuery, UsageReport, Verification, Wait,
};
use model::time::millis;
use model::{limits, secret};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::error::Error;
pub use self::transport::agent;
use self::transport::{Transport, Write};

/// A write can wait for two of the longest leases: one to strike a gate off, one to outlast it.
const TIMEOUT: Duration = Duration::from_secs(150);
/// For work that grows with the store or with a file.
const LONG_TIMEOUT: Duration = Duration::from_secs(30 * 60);

/// Clones share their connections. Its `Debug` form leaves secrets out.
#[derive(Clone)]
pub struct Client {
    transport: Transport,
    idempotency_key: Option<String>,
    wait: Option<Duration>,
}

impl Client {
    /// Takes the URLs, the token (or an agent's key) and the TLS files. It sends nothing yet.
    pub fn new(config: &Config) -> Result<Self, Error> {
        Ok(Self { transport: Transport::new(config)?, idempotency_key: None, wait: None })
    }

    /// A client for one write and its repeats. Otherwise each write gets a random key.
    pub fn with_idempotency_key(&self, key: impl Into<String>) -> Self {
        Self { idempotency_key: Some(key.into()), ..self.clone() }
    }

    /// A client whose writes return after `wait`, even if some gates are still pending.
    pub fn with_wait(&self, wait: Duration) -> Self {
        Self { wait: Some(wait), ..self.clone() }
    }

    pub fn create_grant(&self, grant: &NewGrant) -> Result<CreatedGrant, Error> {
        self.post("grants", grant, TIMEOUT)
    }

    pub fn grant(&self, name: &str) -> Result<Grant, Error> {
        self.get(&format!("grants/{}", segment(name)?), TIMEOUT)
    }

    /// One page. See also [`Client::all_grants`].
    pub fn grants(&self, query: &GrantQuery) -> Result<GrantPage, Error> {
        self.get(&with_query("grants", query)?, TIMEOUT)
    }

    /// Every page, from `query.after` on.
    pub fn all_grants(&self, query: &GrantQuery) -> Result<Vec<Grant>, Error> {
        let (mut query, mut grants) = (query.clone(), Vec::new());
        loop {
            let page = self.grants(&query)?;
            grants.extend(page.grants);
            query.after = page.next;
            if query.after.is_none() {
                return Ok(grants);
            }
        }
    }

    /// Revokes, pauses, resumes or otherwise changes one grant.
    pub fn act(&self, name: &str, action: Action, body: &ActionRequest) -> Result<Receipt, Error> {
        refuse_dry_run(body.dry_run)?;
        self.post(&format!("grants/{}/{}", segment(name)?, action.as_str()), body, TIMEOUT)
    }

    /// Applies `action` to every grant that matches. For a dry run, use [`Client::preview`].
    pub fn select(&self, action: Action, selection: &Selection) -> Result<Receipt, Error> {
        refuse_dry_run(selection.dry_run)?;
        self.post(&format!("selections/{}", action.as_str()), selection, TIMEOUT)
    }

    /// What [`Client::select`] would affect. It changes nothing, whatever `dry_run` says.
    pub fn preview(&self, action: Action, selection: &Selection) -> Result<Preview, Error> {
        let body = encode(&Selection { dry_run: true, ..selection.clone() })?;
        self.transport.ask(&format!("selections/{}", action.as_str()), Some(&body), TIMEOUT)
    }

    pub fn import(&self, import: &Import) -> Result<Imported, Error> {
        self.post("imports", import, LONG_TIMEOUT)
    }

    /// Brings grants into line with these rows, all or none.
    pub fn apply(&self, rows: &Import, options: ApplyOptions) -> Result<Applied, Error> {
        let route = with_query("apply", &options)?;
        match options.dry_run {
            true => self.transport.ask(&route, Some(&encode(rows)?), LONG_TIMEOUT),
            false => self.post(&route, rows, LONG_TIMEOUT),
        }
    }

    pub fn explain(&self, question: &KeyQuestion) -> Result<Explanation, Error> {
        self.transport.ask("explain", Some(&encode(question)?), TIMEOUT)
    }

    /// With a grant's own key. It is safe to repeat.
    pub fn check_in(&self) -> Result<CheckIn, Error> {
        self.transport.ask("check-in", Some(b"{}"), TIMEOUT)
    }

    pub fn usage(&self, query: &UsageQuery) -> Result<UsageReport, Error> {
        self.get(&with_query("usage", query)?, LONG_TIMEOUT)
    }

    pub fn overview(&self) -> Result<Overview, Error> {
        self.get("overview", TIMEOUT)
    }

    pub fn fleet(&self) -> Result<Fleet, Error> {
        self.get("fleet", TIMEOUT)
    }

    /// Or, with `body.model`, only the requests that run that model.
    pub fn pause_all(&self, body: &ActionRequest) -> Result<Receipt, Error> {
        refuse_dry_run(body.dry_run)?;
        self.post("fleet/pause", body, TIMEOUT)
    }

    pub fn resume_all(&self, body: &ActionRequest) -> Result<Receipt, Error> {
        refuse_dry_run(body.dry_run)?;
        self.post("fleet/resume", body, TIMEOUT)
    }

    pub fn receipt(&self, id: u64) -> Result<Receipt, Error> {
        self.get(&format!("receipts/{id}"), TIMEOUT)
    }

    pub fn gates(&self) -> Result<Gates, Error> {
        self.get("gates", TIMEOUT)
    }

    /// By its name or its id. It must be lost.
    pub fn forget_gate(&self, gate: &str, reason: Option<String>) -> Result<Receipt, Error> {
        self.post(&format!("gates/{}/forget", segment(gate)?), &Forgetting { reason }, TIMEOUT)
    }

    /// The receipt's `key` is the new token.
    pub fn create_token(&self, token: &NewToken) -> Result<Receipt, Error> {
        self.post("tokens", token, TIMEOUT)
    }

    pub fn tokens(&self) -> Result<Tokens, Error> {
        self.get("tokens", TIMEOUT)
    }

    pub fn revoke_token(&self, name: &str, reason: Option<&str>) -> Result<Receipt, Error> {
        let body = serde_json::json!({ "reason": reason });
        self.post(&format!("tokens/{}/revoke", segment(name)?), &body, TIMEOUT)
    }

    pub fn whoami(&self) -> Result<Identity, Error> {
        self.get("whoami", TIMEOUT)
    }

    /// One page.
    pub fn audit(&self, query: &AuditQuery) -> Result<AuditPage, Error> {
        self.get(&with_query("audit", query)?, TIMEOUT)
    }

    pub fn verify_audit(&self) -> Result<Verification, Error> {
        self.get("audit/verify", LONG_TIMEOUT)
    }

    /// The bytes of a backup. Reading fails if the connection ends before the last of them.
    pub fn backup(&self) -> Result<impl Read + use<>, Error> {
        self.transport.download("backup", LONG_TIMEOUT)
    }

    fn get<T: DeserializeOwned>(&self, route: &str, timeout: Duration) -> Result<T, Error> {
        self.transport.ask(route, None, timeout)
    }

    fn post<T: DeserializeOwned>(
        &self,
        route: &str,
        body: &impl Serialize,
        timeout: Duration,
    ) -> Result<T, Error> {
        let body = encode(body)?;
        limits::IMPORT_BYTES.check("the request", body.len())?;
        let key = self.idempotency_key.clone().map_or_else(random_key, checked_key)?;
        let wait_ms = self.wait.map(millis);
        let route = with_query(route, &Wait { wait_ms })?;
        let waits_to_the_end = wait_ms.is_none();
        self.transport.write(&Write {
            route: &route,
            body: &body,
            key: &key,
            timeout,
            waits_to_the_end,
        })
    }
}

impl std::fmt::Debug for Client {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Client").field("url", &self.transport.url()).finish_non_exhaustive()
    }
}

fn refuse_dry_run(dry_run: bool) -> Result<(), Error> {
    if dry_run {
        return Err(Error::Config("a dry run has no receipt; call `preview`".to_owned()));
    }
    Ok(())
}

fn segment(name: &str) -> Result<String, Error> {
    if name.is_empty() {
        return Err(Error::Config("the name is empty; give one".to_owned()));
    }
    Ok(utf8_percent_encode(name, NON_ALPHANUMERIC).to_string())
}

fn with_query(route: &str, query: &impl Serialize) -> Result<String, Error> {
    let query = serde_urlencoded::to_string(query).map_err(unencodable)?;
    let mark = if route.contains('?') { '&' } else { '?' };
    Ok(if query.is_empty() { route.to_owned() } else { format!("{route}{mark}{query}") })
}

fn encode(body: &impl Serialize) -> Result<Vec<u8>, Error> {
    serde_json::to_vec(body).map_err(unencodable)
}

fn unencodable(error: impl std::error::Error) -> Error {
    Error::Config(format!("cannot encode the request: {error}"))
}

fn random_key() -> Result<String, Error> {
    secret::random::<16>().map(hex::encode).map_err(|error| {
        Error::Config(format!("the system gave no random bytes ({error}); give an idempotency key"))
    })
}

fn checked_key(key: String) -> Result<String, Error> {
    limits::IDEMPOTENCY_KEY_BYTES.check("the idempotency key", key.len())?;
    if key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_graphic()) {
        let message = "an idempotency key is printable ASCII without spaces, such as a UUID";
        return Err(Error::Config(message.to_owned()));
    }
    Ok(key)
}
