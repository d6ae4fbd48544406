//! One signed attempt at a delivery. A receiver's URL can hold a secret, so no message repeats it.

use std::time::Duration;
use std::{fmt, fs};

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use hmac::{Hmac, KeyInit, Mac};
use jiff::Timestamp;
use model::loopback::is_loopback;
use model::secret;
use sha2::Sha256;
use store::Folder;
use ureq::Agent;
use ureq::http::Uri;
use ureq::tls::{RootCerts, TlsConfig};

use super::events::Event;

const SECRET_PREFIX: &str = "whsec_";
const SHORTEST_SECRET_BYTES: usize = 24;
const TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) struct Endpoint {
    url: Uri,
    agent: Agent,
    mac: Hmac<Sha256>,
}

impl Endpoint {
    /// Writes the folder's secret if it has none.
    pub(crate) fn new(url: &str, allow_plaintext: bool, folder: &Folder) -> Result<Self, String> {
        let url = checked(url, allow_plaintext)?;
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(crate::tls::provider())
            .root_certs(RootCerts::PlatformVerifier);
        // A proxy or a redirect would carry events to a host that the user did not name.
        let agent = Agent::config_builder()
            .proxy(None)
            .max_redirects(0)
            .http_status_as_error(false)
            .user_agent(concat!("haltgate/", env!("CARGO_PKG_VERSION")))
            .timeout_global(Some(TIMEOUT))
            .tls_config(tls.build());
        Ok(Self { url, agent: agent.build().into(), mac: signer(folder)? })
    }

    pub(super) fn send(&self, Event { id, body, .. }: &Event) -> Result<(), String> {
        let timestamp = Timestamp::now().as_second();
        let signature =
            self.mac.clone().chain_update(format!("{id}.{timestamp}.{body}")).finalize();
        let sent = (self.agent.post(&self.url))
            .content_type("application/json")
            .header("webhook-id", id)
            .header("webhook-timestamp", timestamp)
            .header("webhook-signature", format!("v1,{}", BASE64.encode(signature.into_bytes())))
            .send(body);
        match sent {
            Ok(response) if response.status().is_success() => Ok(()),
            Ok(response) => Err(format!("HTTP {}", response.status())),
            Err(ureq::Error::BadUri(_)) => Err("the URL is malformed".to_owned()),
            Err(error) => Err(error.to_string()),
        }
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Receiver").finish_non_exhaustive()
    }
}

fn checked(url: &str, allow_plaintext: bool) -> Result<Uri, &'static str> {
    const MALFORMED: &str = "its URL must look like https://host/path";
    let url: Uri = url.trim().parse().map_err(|_| MALFORMED)?;
    let is_local = is_loopback(url.host().ok_or(MALFORMED)?);
    match url.scheme_str() {
        Some("https") => Ok(url),
        Some("http") if is_local || allow_plaintext => Ok(url),
        Some("http") => Err("beyond loopback, use https or pass --insecure-allow-plaintext"),
        _ => Err(MALFORMED),
    }
}

fn signer(folder: &Folder) -> Result<Hmac<Sha256>, String> {
    let path = folder.webhook_secret();
    let read_or_write = || {
        if !path.try_exists()? {
            let fresh = BASE64.encode(secret::random::<32>()?);
            Folder::write_line(&path, &format!("{SECRET_PREFIX}{fresh}"))?;
            tracing::info!(?path, "wrote the secret that signs webhooks");
        }
        fs::read_to_string(&path)
    };
    let text =
        read_or_write().map_err(|error| format!("cannot use {}: {error}", path.display()))?;
    let key = text.trim().strip_prefix(SECRET_PREFIX).and_then(|key| BASE64.decode(key).ok());
    let key = key.filter(|key| key.len() >= SHORTEST_SECRET_BYTES);
    key.and_then(|key| Hmac::new_from_slice(&key).ok()).ok_or_else(|| {
        let wanted =
            format!("{SECRET_PREFIX} and {SHORTEST_SECRET_BYTES} or more bytes in base 64");
        format!("{} must hold {wanted}; delete it to get a new one", path.display())
    })
}
