//! Where a gate connects, and as whom.

use std::path::{self, Path, PathBuf};
use std::time::Duration;
use std::{env, fmt, fs};

use tonic::transport::Uri;

use crate::error::ConnectError;

/// The settings of a [`Gate`](crate::Gate). Its `Debug` form leaves the token out.
#[derive(Clone)]
#[non_exhaustive]
pub struct Config {
    /// The control plane, such as `http://127.0.0.1:7411`, or its replicas, separated by commas.
    pub url: String,
    /// A token with the role `gate`, or `observer` for a gate that refuses nothing.
    pub token: String,
    /// How receipts name this gate: `host:pid` by default.
    pub name: String,
    /// How long `connect` waits for the first lease: 5 s by default.
    pub timeout: Duration,
    /// How long running requests outlive the lease, releasing nothing, before an engine ends them.
    pub outage_grace: Duration,
    /// Used when the URL is `https`.
    pub tls: Tls,
    /// With the token that was read from it.
    token_file: Option<(PathBuf, String)>,
}

impl Config {
    /// Where `haltgate serve` listens unless told otherwise.
    pub const DEFAULT_URL: &str = "http://127.0.0.1:7411";
    /// Long enough to ride out a restart of the control plane.
    pub const DEFAULT_OUTAGE_GRACE: Duration = Duration::from_secs(3);

    /// The defaults, for this URL and token.
    pub fn new(url: impl Into<String>, token: impl Into<String>) -> Self {
        let host = rustix::system::uname();
        Self {
            url: url.into(),
            // A token read from a file ends in a newline.
            token: token.into().trim().to_owned(),
            name: format!("{}:{}", host.nodename().to_string_lossy(), std::process::id()),
            timeout: Duration::from_secs(5),
            outage_grace: Self::DEFAULT_OUTAGE_GRACE,
            tls: Tls::default(),
            token_file: None,
        }
    }

    /// The same, for a token in a file. The gate reads it again each second, so it can be rotated.
    pub fn with_token_file(
        url: impl Into<String>,
        path: impl Into<PathBuf>,
    ) -> Result<Self, ConnectError> {
        let path = path.into();
        let token = read_token(&path)?;
        // The host may change its directory later.
        let path = path::absolute(&path).unwrap_or(path);
        Ok(Self { token_file: Some((path, token.clone())), ..Self::new(url, token) })
    }

    /// Reads `HALTGATE_URL`, `HALTGATE_TOKEN` or else `HALTGATE_TOKEN_FILE`, `HALTGATE_GATE_NAME`,
    /// `HALTGATE_OUTAGE_GRACE`, and the variables of [`Tls::from_env`].
    pub fn from_env() -> Result<Self, ConnectError> {
        Self::from_env_with(None, None)
    }

    /// [`from_env`](Self::from_env), where a URL or a token that is given takes precedence.
    pub fn from_env_with(url: Option<String>, token: Option<String>) -> Result<Self, ConnectError> {
        let url = url.or_else(|| variable("HALTGATE_URL"));
        let url = url.unwrap_or_else(|| Self::DEFAULT_URL.to_owned());
        let token = token.or_else(|| variable("HALTGATE_TOKEN"));
        let mut config = match (token, variable("HALTGATE_TOKEN_FILE")) {
            (Some(token), _) => Self::new(url, token),
            (None, Some(path)) => Self::with_token_file(url, path)?,
            (None, None) => {
                let message = "no token: set HALTGATE_TOKEN or HALTGATE_TOKEN_FILE; \
                               `haltgate serve` writes admin.token and gate.token to its data folder";
                return Err(ConnectError::Config(message.to_owned()));
            }
        };
        config.name = variable("HALTGATE_GATE_NAME").unwrap_or(config.name);
        if let Some(grace) = variable("HALTGATE_OUTAGE_GRACE") {
            config.outage_grace = humantime::parse_duration(&grace).map_err(|error| {
                ConnectError::Config(format!("HALTGATE_OUTAGE_GRACE is no duration: {error}"))
            })?;
        }
        config.tls = Tls::from_env();
        Ok(config)
    }

    /// Each URL in [`url`](Self::url), with no slash at its end. There is at least one.
    pub fn urls(&self) -> Result<Vec<&str>, ConnectError> {
        let urls = self.url.split(|c: char| matches!(c, ',' | ';') || c.is_whitespace());
        let urls =
            Vec::from_iter(urls.filter(|url| !url.is_empty()).map(|url| url.trim_end_matches('/')));
        let are_plain = !urls.is_empty() && urls.iter().copied().all(is_plain_url);
        are_plain.then_some(urls).ok_or_else(bad_url)
    }

    pub(crate) fn has_files(&self) -> bool {
        self.followed_token_file()
            .or(self.tls.ca_file.as_ref())
            .or(self.tls.cert_file.as_ref())
            .is_some()
    }

    pub(crate) fn latest_token(&self) -> Result<String, ConnectError> {
        self.followed_token_file().map_or_else(|| Ok(self.token.clone()), |path| read_token(path))
    }

    /// None once the caller has set another token.
    fn followed_token_file(&self) -> Option<&PathBuf> {
        self.token_file.as_ref().filter(|(_, read)| *read == self.token).map(|(path, _)| path)
    }
}

impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { url, name, timeout, outage_grace, tls, .. } = self;
        f.debug_struct("Config")
            .field("url", url)
            .field("name", name)
            .field("timeout", timeout)
            .field("outage_grace", outage_grace)
            .field("tls", tls)
            .finish_non_exhaustive()
    }
}

/// The PEM files of a TLS client. A gate reads them again each second.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Tls {
    /// The only authorities to trust. Without it, the system's are.
    pub ca_file: Option<PathBuf>,
    /// This client's certificate chain, for mutual TLS.
    pub cert_file: Option<PathBuf>,
    /// The private key of that certificate.
    pub key_file: Option<PathBuf>,
}

impl Tls {
    /// Reads `HALTGATE_CA_FILE`, `HALTGATE_CERT_FILE` and `HALTGATE_KEY_FILE`.
    pub fn from_env() -> Self {
        Self {
            ca_file: variable("HALTGATE_CA_FILE").map(PathBuf::from),
            cert_file: variable("HALTGATE_CERT_FILE").map(PathBuf::from),
            key_file: variable("HALTGATE_KEY_FILE").map(PathBuf::from),
        }
    }

    /// The contents of `ca_file`.
    pub fn authorities(&self) -> Result<Option<Vec<u8>>, ConnectError> {
        self.ca_file.as_ref().map(read).transpose()
    }

    /// The contents of `cert_file` and `key_file`.
    pub fn identity(&self) -> Result<Option<[Vec<u8>; 2]>, ConnectError> {
        match (&self.cert_file, &self.key_file) {
            (Some(cert), Some(key)) => Ok(Some([read(cert)?, read(key)?])),
            (None, None) => Ok(None),
            _ => Err(ConnectError::Config(
                "mutual TLS needs both HALTGATE_CERT_FILE and HALTGATE_KEY_FILE".to_owned(),
            )),
        }
    }
}

/// The text is not repeated, since it may be a token given in the wrong place.
pub(crate) fn bad_url() -> ConnectError {
    let message = "the URL must look like http://127.0.0.1:7411 or https://host:7411, \
        with commas between those of several replicas";
    ConnectError::Config(message.to_owned())
}

fn is_plain_url(url: &str) -> bool {
    !url.contains(['@', '?', '#'])
        && url.parse::<Uri>().is_ok_and(|uri| matches!(uri.scheme_str(), Some("http" | "https")))
}

/// The path is not repeated, since it may be a token given in the wrong place.
fn read_token(path: &Path) -> Result<String, ConnectError> {
    let text = fs::read_to_string(path).map_err(|error| {
        ConnectError::Config(format!("cannot read the token's file (HALTGATE_TOKEN_FILE): {error}"))
    })?;
    Ok(text.trim().to_owned())
}

fn read(path: &PathBuf) -> Result<Vec<u8>, ConnectError> {
    fs::read(path).map_err(|error| ConnectError::Config(format!("cannot read {path:?}: {error}")))
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}
