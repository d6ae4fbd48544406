//! The client's TLS settings, and the failures that are TLS's own.

use std::sync::Arc;

use gate_core::{ConnectError, Tls};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use ureq::tls::{Certificate, ClientCert, PrivateKey, RootCerts, TlsConfig};

use super::error::{Error, invalid};

pub(super) fn config(files: &Tls) -> Result<TlsConfig, Error> {
    let unreadable = |error: ConnectError| Error::Config(error.to_string());
    #[allow(deprecated, reason = "ring has no post-quantum exchange, but is what gates link")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let roots = match files.authorities().map_err(unreadable)? {
        Some(pem) => RootCerts::new_with_certs(&convert(&certificates(&pem, "HALTGATE_CA_FILE")?)),
        None => RootCerts::PlatformVerifier,
    };
    let identity = files.identity().map_err(unreadable)?;
    let identity = identity.map(|[chain, key]| client_cert(&chain, &key, &provider)).transpose()?;
    Ok(TlsConfig::builder()
        .unversioned_rustls_crypto_provider(provider)
        .root_certs(roots)
        .client_cert(identity)
        .build())
}

fn tls_error(error: &ureq::Error) -> Option<&rustls::Error> {
    match error {
        ureq::Error::Rustls(error) => Some(error),
        ureq::Error::Io(error) => error.get_ref()?.downcast_ref(),
        _ => None,
    }
}

/// Under TLS 1.3, a client learns that its certificate was refused only after it has sent.
pub(super) fn is_handshake_failure(error: &ureq::Error) -> bool {
    use rustls::AlertDescription as Alert;
    matches!(
        tls_error(error),
        Some(
            rustls::Error::InvalidCertificate(_)
                | rustls::Error::AlertReceived(
                    Alert::BadCertificate
                        | Alert::CertificateExpired
                        | Alert::CertificateRequired
                        | Alert::CertificateUnknown
                        | Alert::DecryptError
                        | Alert::UnknownCA
                        | Alert::UnsupportedCertificate
                )
        )
    )
}

fn client_cert(chain: &[u8], key: &[u8], provider: &CryptoProvider) -> Result<ClientCert, Error> {
    const NO_KEY: &str = "HALTGATE_KEY_FILE holds no private key; name a PEM file";
    let chain = certificates(chain, "HALTGATE_CERT_FILE")?;
    let der = PrivateKeyDer::from_pem_slice(key).map_err(|_| invalid(NO_KEY))?;
    // ureq would panic on a pair that does not match.
    CertifiedKey::from_der(chain.clone(), der, provider).map_err(|error| {
        invalid(&format!("HALTGATE_KEY_FILE must hold the key of HALTGATE_CERT_FILE ({error})"))
    })?;
    let key = PrivateKey::from_pem(key).map_err(|_| invalid(NO_KEY))?;
    Ok(ClientCert::new_with_certs(&convert(&chain), key))
}

fn certificates(pem: &[u8], variable: &str) -> Result<Vec<CertificateDer<'static>>, Error> {
    (CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>().ok())
        .filter(|found| !found.is_empty())
        .ok_or_else(|| invalid(&format!("{variable} holds no certificate; name a PEM file")))
}

fn convert(certificates: &[CertificateDer]) -> Vec<Certificate<'static>> {
    certificates.iter().map(|der| Certificate::from_der(der).to_owned()).collect()
}
