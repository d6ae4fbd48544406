//! `haltgate serve` and `haltgate restore`, the commands that work on a data folder.

use std::io::{self, IsTerminal};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use model::limits;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use server::{Options, Server, TlsFiles};
use tracing_subscriber::EnvFilter;
use tracing_subscriber::filter::LevelFilter;

use super::args::Global;
use super::etcd::Etcd;
use super::outcome::{self, Failure, Report, Status};
use super::render;

#[derive(Args)]
pub(super) struct Serve {
    /// The data folder. The first start writes admin.token and gate.token there
    #[arg(long, value_name = "DIR")]
    pub data: PathBuf,
    /// One port serves the gates and the API
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:7411")]
    pub listen: SocketAddr,
    /// How long a gate may go without hearing from the control plane [default: 500ms, or 5s on etcd]
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    pub lease: Option<Duration>,
    /// Serve TLS with this PEM certificate chain
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,
    /// The certificate's PEM private key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,
    /// Admit only clients with a certificate from this authority
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    pub tls_client_ca: Option<PathBuf>,
    /// Post pending approvals and stops to this URL, signed with DIR/webhook.secret
    #[arg(long, value_name = "URL", env = "HALTGATE_WEBHOOK", hide_env_values = true)]
    pub webhook: Option<String>,
    /// Listen, or reach etcd or a webhook, beyond loopback without TLS, exposing tokens and keys to the network
    #[arg(long)]
    pub insecure_allow_plaintext: bool,
    #[command(flatten)]
    pub etcd: Etcd,
}

#[derive(Args)]
pub(super) struct Restore {
    file: PathBuf,
    /// The data folder, which no control plane may be serving
    #[arg(long, value_name = "DIR")]
    data: PathBuf,
    /// Reach etcd beyond loopback without TLS
    #[arg(long, requires = "etcd")]
    insecure_allow_plaintext: bool,
    #[command(flatten)]
    etcd: Etcd,
}

pub(super) fn serve(serve: Serve) -> Result<Report, Failure> {
    start_logging();
    allow_all_connections();
    let retention = serve.etcd.retention();
    let mut options = match serve.etcd.options(serve.insecure_allow_plaintext)? {
        Some(etcd) => Options::on_etcd(serve.data, etcd),
        None => Options::new(serve.data),
    };
    options.retention = retention;
    options.listen = serve.listen;
    options.lease = serve.lease.unwrap_or(options.lease);
    options.insecure_allow_plaintext = serve.insecure_allow_plaintext;
    options.webhook = serve.webhook;
    let client_ca = serve.tls_client_ca;
    options.tls =
        serve.tls_cert.zip(serve.tls_key).map(|(cert, key)| TlsFiles { cert, key, client_ca });
    let announce = |url: &str| {
        // Gates depend on this process, so it serves even if nobody can be told.
        let _ = outcome::print(&format!("listening on {url}"));
    };
    let served = Server::start(options).and_then(|server| server.run_until_signal(announce));
    served.map_err(|error| Failure::new(Status::Refused, error))?;
    Ok(Report::SILENT)
}

pub(super) fn restore(global: &Global, restore: Restore) -> Result<Report, Failure> {
    let Restore { file, data, insecure_allow_plaintext, etcd } = restore;
    let (restored, place) = match etcd.options(insecure_allow_plaintext)? {
        Some(etcd) => {
            (server::restore_to_etcd(&file, &data, &etcd), format!("{} on etcd", etcd.prefix))
        }
        None => (server::restore(&file, &data), data.display().to_string()),
    };
    global.report(&restored.map_err(|error| Failure::new(Status::Refused, error))?, |restored| {
        let grants = render::count(restored.grants, "grant");
        let mut lines = vec![format!("Restored {grants} to {place}, as a new history.")];
        if let Some(path) = &restored.replaced {
            lines.push(format!("The store that was there is kept as {}.", path.display()));
        }
        if let Some(path) = &restored.admin_token {
            lines.push(format!("An admin token is in {}.", path.display()));
        }
        if !restored.tokens.is_empty() {
            let tokens = restored.tokens.join(", ");
            lines.push(format!(
                "These tokens of the backup work; revoke any that should not: {tokens}."
            ));
        }
        lines.push(
            "Make sure that the old control plane, and every replica of it, has been down for a \
             lease: no new stop reaches a gate that still follows it."
                .to_owned(),
        );
        lines.push(
            "Stops, rotations and spending after the backup are not in it, so every grant is \
             quarantined. Start `haltgate serve`, repeat what is missing, and \
             `haltgate grant release` those that may go on."
                .to_owned(),
        );
        lines.iter().map(|line| render::text(line)).collect::<Vec<_>>().join("\n")
    })
}

/// The usual soft limit is 1,024 descriptors, which idle strangers could use up.
fn allow_all_connections() {
    let wanted = limits::GATES.max + 4 * limits::CONNECTIONS.max;
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let raised = Rlimit { current: Some(wanted.min(maximum.unwrap_or(wanted))), maximum };
    if current.is_some_and(|current| current < wanted)
        && (setrlimit(Resource::Nofile, raised).is_err() || raised.current < Some(wanted))
    {
        tracing::warn!("many connections could shut out a stop; raise `ulimit -Hn` to {wanted}");
    }
}

fn start_logging() {
    let filter = EnvFilter::builder()
        .with_default_directive(LevelFilter::INFO.into())
        .with_env_var("HALTGATE_LOG")
        .from_env_lossy();
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal())
        // Its complaint about a closed stderr would go to stderr, and panic.
        .log_internal_errors(false)
        .init();
}
