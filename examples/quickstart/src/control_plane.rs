//! A control plane in a temporary folder, and what an operator does with it.
//!
//! It shares this process, but the gate and the operator reach it only over loopback, as they
//! would reach `haltgate serve`.

use std::fs::{self, Permissions};
use std::net::Ipv4Addr;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use gate_control::api::types::{Action, ActionRequest, NewGrant, Receipt};
use gate_control::client::Client;
use gate_control::server::{Options, Server};
use gate_core::{Config, Gate};
use tempfile::TempDir;

pub const LEASE: Duration = Duration::from_millis(500);

pub struct ControlPlane {
    // Declared first, so that it stops before its folder is removed.
    server: Server,
    folder: TempDir,
    operator: Client,
}

impl ControlPlane {
    pub fn start() -> Result<Self> {
        let folder = tempfile::Builder::new()
            .prefix("haltgate-")
            .permissions(Permissions::from_mode(0o700))
            .tempdir()
            .context("cannot create a temporary folder; set TMPDIR to a writable one")?;
        let mut options = Options::new(folder.path());
        options.listen = (Ipv4Addr::LOCALHOST, 0).into();
        options.lease = LEASE;
        let server = Server::start(options)?;
        let operator = Client::new(&config(&server, &folder, "admin.token")?)?;
        Ok(Self { server, folder, operator })
    }

    pub fn url(&self) -> &str {
        self.server.url()
    }

    /// Holds `admin.token`. Only its owner can enter it.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// Returns the new grant's key.
    pub fn create_grant(&self, name: &str, model: &str) -> Result<String> {
        let grant = NewGrant {
            name: name.to_owned(),
            owner: Some("quickstart".to_owned()),
            models: vec![model.to_owned()],
            ..NewGrant::default()
        };
        self.operator.create_grant(&grant)?.key.context("the new grant came without a key")
    }

    pub fn connect_gate(&self, outage_grace: Duration) -> Result<Gate> {
        let mut config = config(&self.server, &self.folder, "gate.token")?;
        config.name = "quickstart".to_owned();
        config.outage_grace = outage_grace;
        Ok(Gate::connect(config)?)
    }

    /// The same request as `haltgate revoke NAME`.
    pub fn revoke(&self, name: &str) -> Result<Receipt> {
        let receipt = self.operator.act(name, Action::Revoke, &ActionRequest::default())?;
        ensure!(receipt.complete, "the revocation of {name} is incomplete");
        Ok(receipt)
    }

    /// Stops the server, and hands back its folder so that removing it delays no measurement.
    pub fn stop(self) -> TempDir {
        self.server.stop();
        self.folder
    }
}

fn config(server: &Server, folder: &TempDir, token_file: &str) -> Result<Config> {
    let token = fs::read_to_string(folder.path().join(token_file))
        .with_context(|| format!("cannot read the control plane's {token_file}"))?;
    Ok(Config::new(server.url(), token))
}
