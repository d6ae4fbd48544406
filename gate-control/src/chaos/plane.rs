//! A `haltgate serve` process of our own, and a client that keeps it busy.

use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use gate_core::Config;

use super::serving::{self, ANY_PORT};
use super::{Process, Proxy};
use crate::api::types::{Action, ActionRequest, NewGrant};
use crate::client::{self, Client};

/// Each start takes a new port, and a dead one's may be taken by anyone. So all go through proxies.
#[derive(Debug)]
pub(super) struct ControlPlane {
    process: Option<Process>,
    writer: Option<Writer>,
    /// The operators' way in, which has no faults.
    front: Proxy,
    /// The gates' way in.
    pub(super) link: Proxy,
    address: Option<SocketAddr>,
    program: PathBuf,
    folder: PathBuf,
    lease: Duration,
}

/// Creates and revokes grants until it is told to stop, whatever becomes of its calls.
#[derive(Debug)]
struct Writer {
    stop: mpsc::Sender<()>,
    thread: JoinHandle<()>,
}

impl ControlPlane {
    pub(super) fn start(
        program: &Path,
        folder: &Path,
        lease: Duration,
        write_period: Duration,
    ) -> io::Result<Self> {
        let mut plane = Self {
            process: None,
            writer: None,
            front: Proxy::to(None)?,
            link: Proxy::to(None)?,
            address: None,
            program: program.to_owned(),
            folder: folder.to_owned(),
            lease,
        };
        plane.launch()?;
        plane.writer =
            Some(Writer::start(plane.client()?.with_wait(Duration::ZERO), write_period)?);
        Ok(plane)
    }

    pub(super) fn launch(&mut self) -> io::Result<()> {
        self.launch_with_lease(self.lease)
    }

    pub(super) fn launch_with_lease(&mut self, lease: Duration) -> io::Result<()> {
        let options = [format!("--lease={}ms", lease.as_millis())];
        let (process, address) = serving::serve(&self.program, &self.folder, ANY_PORT, &options)?;
        (self.process, self.address) = (Some(process), Some(address));
        self.open();
        Ok(())
    }

    /// Lets new connections through.
    pub(super) fn open(&self) {
        self.front.retarget(self.address);
        self.link.retarget(self.address);
    }

    /// SIGKILL. Returns once it is dead, with an error if it was already.
    pub(super) fn kill(&mut self) -> io::Result<()> {
        self.address = None;
        self.open();
        let survived = self.check_survival();
        self.process = None;
        survived
    }

    /// An error if it has ended without being killed.
    pub(super) fn check_survival(&mut self) -> io::Result<()> {
        match self.process.as_mut().map_or(Ok(None), Process::exit_status)? {
            Some(status) => {
                Err(io::Error::other(format!("its control plane ended by itself ({status})")))
            }
            None => Ok(()),
        }
    }

    pub(super) fn process(&mut self) -> io::Result<&mut Process> {
        self.process.as_mut().ok_or_else(|| io::Error::other("its control plane is not running"))
    }

    pub(super) fn token(&self, role: &str) -> io::Result<String> {
        serving::token(&self.folder, role)
    }

    pub(super) fn client(&self) -> io::Result<Client> {
        Client::new(&Config::new(self.front.url(), self.token("admin")?)).map_err(io::Error::other)
    }
}

impl Drop for ControlPlane {
    fn drop(&mut self) {
        if let Some(Writer { stop, thread }) = self.writer.take() {
            // Its last call must end while the proxy still holds its port.
            _ = self.process().and_then(Process::thaw);
            _ = stop.send(());
            _ = thread.join();
        }
    }
}

impl Writer {
    fn start(client: Client, period: Duration) -> io::Result<Self> {
        let (stop, stopped) = mpsc::channel();
        let goes_on = move || stopped.recv_timeout(period) == Err(RecvTimeoutError::Timeout);
        let thread = thread::Builder::new().spawn(move || {
            for step in (0_u64..).take_while(|_| goes_on()) {
                let name = format!("load-{}", step / 2);
                if step.is_multiple_of(2) {
                    _ = create(&client, &name, None);
                } else {
                    _ = client.act(&name, Action::Revoke, &ActionRequest::default());
                }
            }
        })?;
        Ok(Self { stop, thread })
    }
}

/// Returns the key.
pub(super) fn create(
    client: &Client,
    name: &str,
    budget: Option<u64>,
) -> Result<String, client::Error> {
    let (name, owner) = (name.to_owned(), Some("chaos".to_owned()));
    let created = client.create_grant(&NewGrant { name, owner, budget, ..NewGrant::default() })?;
    Ok(created.key.unwrap_or_default())
}
