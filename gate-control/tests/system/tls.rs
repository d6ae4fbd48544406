//! TLS and mutual TLS, for gates and for the API.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use gate_core::{Config, Gate, Reason, Tls, Verdict};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::TempDir;

use crate::support::*;

#[test]
fn tls_serves_those_who_trust_its_authority() {
    let (authority, stranger) = (Authority::new("ours"), Authority::new("theirs"));
    let mut plane = Plane::new(LONG_LEASE);
    let (cert, key) = authority.issue("127.0.0.1");
    plane.launch(plane.serve().arg("--tls-cert").arg(cert).arg("--tls-key").arg(key));

    assert_shut_out(&plane, &trusting(&stranger, None));
    let mut plaintext = plane.config("gate");
    plaintext.timeout = Duration::from_millis(500);
    assert!(Gate::connect(plaintext).is_err());

    assert_served(&plane, &trusting(&authority, None));
}

#[test]
fn mutual_tls_needs_a_certificate_from_its_authority_and_still_a_token() {
    let (authority, stranger) = (Authority::new("ours"), Authority::new("theirs"));
    let mut plane = Plane::new(LONG_LEASE);
    let ((cert, key), mut serve) = (authority.issue("127.0.0.1"), plane.serve());
    serve.arg("--tls-cert").arg(cert).arg("--tls-key").arg(key);
    plane.launch(serve.arg("--tls-client-ca").arg(authority.certificate()));

    assert_shut_out(&plane, &trusting(&authority, None));
    assert_shut_out(&plane, &trusting(&authority, Some(&stranger)));

    let tls = trusting(&authority, Some(&authority));
    assert_served(&plane, &tls);
    let mut tokenless = config(&plane, &tls);
    tokenless.token = "not-a-token".to_owned();
    assert!(Gate::connect(tokenless).is_err());
}

#[track_caller]
fn assert_served(plane: &Plane, tls: &Tls) {
    let gate = Gate::connect(config(plane, tls)).unwrap();
    let created = cli(plane, tls, &["grant", "create", "agent", "--owner", "ada", "--json"]).json();
    let permit = admit(&gate, created["key"].as_str().unwrap());
    cli(plane, tls, &["revoke", "agent"]).succeeds();
    assert_eq!(permit.check(), Verdict::Deny(Reason::Revoked));
}

#[track_caller]
fn assert_shut_out(plane: &Plane, tls: &Tls) {
    cli(plane, tls, &["gates"]).fails_saying(&[]);
    let gate = Gate::start(config(plane, tls)).unwrap();
    wait_for("a failed dial", || gate.status().problem, Option::is_some);
    assert_eq!(gate.status().lease_remaining, Duration::ZERO);
}

fn config(plane: &Plane, tls: &Tls) -> Config {
    let mut config = plane.config("gate");
    (config.url, config.tls) = (plane.url().to_owned(), tls.clone());
    assert!(config.url.starts_with("https://"), "{}", config.url);
    config
}

fn cli(plane: &Plane, tls: &Tls, arguments: &[&str]) -> Finished {
    let files = [
        ("HALTGATE_CA_FILE", &tls.ca_file),
        ("HALTGATE_CERT_FILE", &tls.cert_file),
        ("HALTGATE_KEY_FILE", &tls.key_file),
    ];
    let variables = files.into_iter().filter_map(|(name, file)| Some((name, file.as_ref()?)));
    run(plane.command(arguments).envs(variables))
}

/// A client that trusts `authority`, and has a certificate from `issuer`.
fn trusting(authority: &Authority, issuer: Option<&Authority>) -> Tls {
    let mut tls = Tls::default();
    tls.ca_file = Some(authority.certificate());
    (tls.cert_file, tls.key_file) = issuer.map(|issuer| issuer.issue("client")).unzip();
    tls
}

pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    folder: TempDir,
}

impl Authority {
    pub fn new(name: &str) -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, name);
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let authority = Self { issuer, folder: tempfile::tempdir().unwrap() };
        fs::write(authority.certificate(), authority.issuer.pem()).unwrap();
        authority
    }

    pub fn certificate(&self) -> PathBuf {
        self.folder.path().join("authority.pem")
    }

    /// The files of a certificate for `name`, and of its key.
    pub fn issue(&self, name: &str) -> (PathBuf, PathBuf) {
        let key = KeyPair::generate().unwrap();
        let params = CertificateParams::new([name.to_owned()]).unwrap();
        let file = |kind| self.folder.path().join(format!("{name}.{kind}"));
        fs::write(file("crt"), params.signed_by(&key, &self.issuer).unwrap().pem()).unwrap();
        fs::write(file("key"), key.serialize_pem()).unwrap();
        (file("crt"), file("key"))
    }
}
