//! TLS, and mutual TLS, for the one port.

use std::error::Error;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};
use tokio::sync::{Notify, watch};
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::StartError;

const READ_PERIOD: Duration = Duration::from_secs(1);

type Contents = [Option<Vec<u8>>; 3];

/// The PEM files of a TLS server. They are read again each second.
#[derive(Clone, Debug)]
pub struct TlsFiles {
    /// The certificate chain, leaf first.
    pub cert: PathBuf,
    pub key: PathBuf,
    /// If set, every client must show a certificate from one of these authorities, besides a token.
    pub client_ca: Option<PathBuf>,
}

/// Hands each new connection the latest certificate that could be loaded.
#[derive(Clone, Debug)]
pub(super) struct Certificates {
    files: TlsFiles,
    config: watch::Sender<Arc<ServerConfig>>,
    /// Has the files loaded at once, changed or not.
    pub(super) reload: Arc<Notify>,
}

impl Certificates {
    pub(super) fn load(files: TlsFiles) -> Result<Self, StartError> {
        let config = files.config().map_err(|error| StartError::Tls(error.to_string()))?;
        Ok(Self { files, config: watch::Sender::new(config.into()), reload: Arc::default() })
    }

    pub(super) fn acceptor(&self) -> TlsAcceptor {
        Arc::clone(&self.config.borrow()).into()
    }

    /// Loads the files whenever they change. Connections that are open stay as they are.
    pub(super) async fn follow_files(self) {
        let mut seen = None;
        loop {
            let is_asked = timeout(READ_PERIOD, self.reload.notified()).await.is_ok();
            let (this, before) = (self.clone(), seen.take());
            // On another thread, since a file system can hang.
            seen = spawn_blocking(move || this.load_again(before, is_asked)).await.ok();
        }
    }

    /// Returns what the files hold, which is read first so that no later change is missed.
    fn load_again(&self, before: Option<Contents>, is_asked: bool) -> Contents {
        let TlsFiles { cert, key, client_ca } = &self.files;
        let contents = [Some(cert), Some(key), client_ca.as_ref()].map(|path| fs::read(path?).ok());
        if is_asked || before.as_ref() != Some(&contents) {
            match self.files.config() {
                Ok(config) => {
                    self.config.send_replace(config.into());
                    if is_asked || before.is_some() {
                        tracing::info!("loaded the TLS files again");
                    }
                }
                Err(error) => {
                    tracing::error!(%error, "cannot use the TLS files; keeping the last that worked")
                }
            }
        }
        contents
    }
}

impl TlsFiles {
    fn config(&self) -> Result<ServerConfig, Box<dyn Error>> {
        let provider = provider();
        let clients = match &self.client_ca {
            Some(path) => {
                let mut roots = RootCertStore::empty();
                certificates(path)?
                    .into_iter()
                    .try_for_each(|certificate| roots.add(certificate))?;
                WebPkiClientVerifier::builder_with_provider(roots.into(), Arc::clone(&provider))
                    .build()?
            }
            None => WebPkiClientVerifier::no_client_auth(),
        };
        let key = PrivateKeyDer::from_pem_file(&self.key).map_err(unreadable(&self.key))?;
        let mut config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(clients)
            .with_single_cert(certificates(&self.cert)?, key)?;
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        Ok(config)
    }
}

#[allow(deprecated, reason = "ring has no post-quantum exchange, but is what gates link")]
pub(crate) fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    CertificateDer::pem_file_iter(path).and_then(Iterator::collect).map_err(unreadable(path))
}

fn unreadable(path: &Path) -> impl Fn(pem::Error) -> String {
    move |error| format!("{}: {error}", path.display())
}
