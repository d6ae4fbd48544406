//! Where a store on etcd is, and how much it keeps. Every build has these, even one without etcd.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use http::Uri;
use model::loopback::is_loopback;

use crate::Retention;

/// All replicas of one control plane need the same cluster and prefix.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EtcdOptions {
    /// The client URL of each member.
    pub urls: Vec<String>,
    /// Every key begins with this and a slash.
    pub prefix: String,
    /// The authority that signed the members' certificates, in PEM. Without it, the system's.
    pub ca: Option<PathBuf>,
    /// A client certificate and its key, in PEM.
    pub identity: Option<(PathBuf, PathBuf)>,
    pub login: Option<EtcdLogin>,
    /// The oldest entries and receipts are deleted once all of them take more than this.
    pub audit_max_bytes: u64,
    /// If set, they are also deleted at this age.
    pub audit_max_age: Option<Duration>,
    /// Whether to compact etcd's own history, which is that of all its users.
    pub compacts: bool,
    /// Permits http:// beyond loopback, where anyone on the path can forge the log.
    pub insecure_allow_plaintext: bool,
}

#[derive(Clone)]
pub struct EtcdLogin {
    pub user: String,
    pub password: String,
}

impl EtcdOptions {
    pub const DEFAULT_PREFIX: &str = "/haltgate";
    /// A quarter of etcd's default quota.
    pub const DEFAULT_AUDIT_MIB: u64 = 512;

    pub fn new(urls: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            urls: urls.into_iter().map(Into::into).collect(),
            prefix: Self::DEFAULT_PREFIX.to_owned(),
            ca: None,
            identity: None,
            login: None,
            audit_max_bytes: Self::DEFAULT_AUDIT_MIB << 20,
            audit_max_age: None,
            compacts: true,
            insecure_allow_plaintext: false,
        }
    }

    pub fn retention(&self) -> Retention {
        Retention { max_bytes: Some(self.audit_max_bytes), max_age: self.audit_max_age }
    }

    /// Why these cannot be used. A URL that might hold a password is not quoted.
    pub fn check(&self) -> Result<(), String> {
        if self.urls.is_empty() {
            return Err("--etcd names no member".to_owned());
        }
        for url in &self.urls {
            if url.contains('@') {
                return Err("a URL cannot hold a user; pass --etcd-user".to_owned());
            }
            let uri = url.parse::<Uri>().unwrap_or_default();
            match (uri.scheme_str(), uri.host(), uri.path()) {
                (Some("https"), Some(_), "/") => {}
                (Some("http"), Some(_), "/") if self.ca.is_some() || self.identity.is_some() => {
                    return Err(format!("{url} must be https:// to use certificates"));
                }
                (Some("http"), Some(host), "/")
                    if self.insecure_allow_plaintext || is_loopback(host) => {}
                (Some("http"), Some(_), "/") => {
                    return Err(format!(
                        "{url} is beyond loopback, where the log could be forged without TLS; \
                         use https://, or accept that with --insecure-allow-plaintext"
                    ));
                }
                _ => return Err(format!("{url:?} is not a URL like https://HOST:2379")),
            }
        }
        Ok(())
    }
}

impl fmt::Debug for EtcdLogin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EtcdLogin").field("user", &self.user).finish_non_exhaustive()
    }
}
